//! What a process has used, from `/proc`.

use std::{
    collections::HashSet,
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

/// The unit of processor time in `/proc`, on every Linux.
const TICK_MICROS: f64 = 10_000.0;

pub fn processor_micros(pid: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let (_, fields) = stat.rsplit_once(')').context("not a process's stat")?;
    let user_and_system = fields.split_whitespace().skip(11).take(2).map(str::parse::<f64>);
    Ok(user_and_system.sum::<Result<f64, _>>()? * TICK_MICROS)
}

/// The time that all cores together were not idle, what a hypervisor took included.
pub fn machine_micros() -> Result<f64> {
    let stat = fs::read_to_string("/proc/stat")?;
    let ticks = stat.split_whitespace().skip(1).take(8).map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    let [user, nice, system, _idle, _iowait, irq, softirq, steal] = ticks[..] else { bail!("not the kernel's stat") };
    Ok((user + nice + system + irq + softirq + steal) * TICK_MICROS)
}

/// The process's open TCP connections to the port of `server`.
pub fn connections_to(pid: u32, server: SocketAddr) -> Result<usize> {
    // A file can be closed between the listing and the look at it.
    let files = fs::read_dir(format!("/proc/{pid}/fd"))?.filter_map(|file| fs::read_link(file.ok()?.path()).ok());
    let files: HashSet<PathBuf> = files.collect();
    let port = format!(":{:04X}", server.port());
    let is_counted = |line: &&str| match Vec::from_iter(line.split_whitespace())[..] {
        [_, _, remote, _, _, _, _, _, _, inode, ..] => {
            remote.ends_with(&port) && files.contains(Path::new(&format!("socket:[{inode}]")))
        }
        _ => false,
    };
    Ok(fs::read_to_string(format!("/proc/{pid}/net/tcp"))?.lines().filter(is_counted).count())
}
