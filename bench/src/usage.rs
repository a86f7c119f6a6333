//! What a process has used, from `/proc`.

use std::fs;

use anyhow::{Context, Result};

/// The unit of processor time in `/proc`, on every Linux.
const TICK_MICROS: f64 = 10_000.0;

pub fn processor_micros(pid: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let (_, fields) = stat.rsplit_once(')').context("not a process's stat")?;
    let user_and_system = fields.split_whitespace().skip(11).take(2).map(str::parse::<f64>);
    Ok(user_and_system.sum::<Result<f64, _>>()? * TICK_MICROS)
}
