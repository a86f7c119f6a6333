//! Time and processor time of the programs that do one job together.

use std::{fmt, time::Instant};

use anyhow::{Context, Result};
use ropeway_testkit::process::peak_resident_bytes;

use crate::{
    report::{mebibytes, rate},
    usage::{machine_micros, processor_micros},
};

pub struct Meter {
    started: Instant,
    machine_micros: f64,
    /// Each one's name, process, and processor time at the start.
    programs: Vec<(&'static str, u32, f64)>,
}

pub struct Usage {
    pub records: u64,
    pub seconds: f64,
    /// Of the program under test.
    pub peak_bytes: u64,
    micros: Vec<(&'static str, f64)>,
    /// Shows whether anything else ran meanwhile.
    machine_cores: f64,
}

impl Meter {
    pub fn start(servers: &[(&'static str, u32)]) -> Result<Self> {
        let programs = servers.iter().map(|&(name, pid)| Ok((name, pid, processor_micros(pid)?)));
        Ok(Self {
            programs: programs.collect::<Result<_>>()?,
            started: Instant::now(),
            machine_micros: machine_micros()?,
        })
    }

    /// Adds the program under test, with all that it has used so far.
    pub fn include(&mut self, name: &'static str, pid: u32) {
        self.programs.insert(0, (name, pid, 0.0));
    }

    /// Leaves out everything until now.
    pub fn restart(&self) -> Result<Self> {
        Self::start(&Vec::from_iter(self.programs.iter().map(|&(name, pid, _)| (name, pid))))
    }

    pub fn read(&self, records: u64) -> Result<Usage> {
        let seconds = self.started.elapsed().as_secs_f64();
        let micros = self.programs.iter().map(|&(name, pid, before)| Ok((name, processor_micros(pid)? - before)));
        let peak_bytes = peak_resident_bytes(self.programs.first().context("nothing is metered")?.1)?;
        let machine_cores = (machine_micros()? - self.machine_micros) / 1e6 / seconds;
        Ok(Usage { records, seconds, peak_bytes, machine_cores, micros: micros.collect::<Result<_>>()? })
    }
}

impl Usage {
    pub fn per_second(&self) -> f64 {
        self.records as f64 / self.seconds
    }

    /// How many the programs kept busy between them.
    pub fn cores(&self) -> f64 {
        self.micros.iter().map(|(_, micros)| micros).sum::<f64>() / 1e6 / self.seconds
    }

    /// The same for the program under test.
    pub fn own_cores(&self) -> f64 {
        self.micros[0].1 / 1e6 / self.seconds
    }
}

/// Microseconds for each record are also processor seconds for each million.
impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each = |(name, micros): &(&str, f64)| format!("{:.2} in {name}", micros / self.records as f64);
        let micros = Vec::from_iter(self.micros.iter().map(each)).join(", ");
        write!(f, "{}; µs each: {micros}; peak {}", rate(self.per_second()), mebibytes(self.peak_bytes))?;
        write!(
            f,
            "; {:.2} cores busy, {:.2} more elsewhere",
            self.cores(),
            (self.machine_cores - self.cores()).max(0.0)
        )
    }
}
