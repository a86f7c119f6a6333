//! The memory and disk alarms: the last resort, for what credits do not count. `docs/flow-control.md` has the marks.

use std::{
    path::PathBuf,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use ropeway_core::status::{AlarmKind, Monitor};
use ropeway_log::EmbeddedLog;
use tokio_util::sync::CancellationToken;

use crate::{config::Config, memory, wiring::log::Opened};

const MEMORY_SUBJECT: &str = "process";
const DISK_SUBJECT: &str = "data_dir";

const LONGEST_PAUSE: Duration = Duration::from_millis(100);
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
/// The disk is looked at again before this rate could use up its room.
const FILL_BYTES_PER_SECOND: f64 = 2e9;

/// Blocking that has freed no memory for this long will free none.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_DEFAULT_RESERVE: u64 = 256 << 20;

/// Looks once before it returns, and then from a thread of its own, which neither load nor a slow disk can starve.
pub fn watch(config: &Config, log: &Opened, monitor: Arc<Monitor>, stop: CancellationToken) -> std::io::Result<()> {
    let mut memory = Memory { limit: config.flow.memory_limit().as_u64(), state: Pressure::Low };
    let mut disk = match log {
        Opened::Kafka(_) => None,
        Opened::Embedded(log) => Some(Disk {
            log: log.clone(),
            dir: config.data_dir.clone(),
            reserve: config.flow.disk_reserve.map(|reserve| reserve.as_u64()),
            holds_store: config.store.mongodb.is_none(),
            is_raised: false,
        }),
    };
    let mut look = move || {
        memory.look(&monitor);
        disk.as_mut().and_then(|disk| disk.look(&monitor)).unwrap_or(LONGEST_PAUSE)
    };
    look();
    let watch = move || {
        while !stop.is_cancelled() {
            thread::sleep(look());
        }
    };
    thread::Builder::new().name("alarms".into()).spawn(watch).map(drop)
}

struct Memory {
    limit: u64,
    state: Pressure,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pressure {
    Low,
    /// Use last fell, to `lowest`, at `since`.
    Blocking {
        lowest: u64,
        since: Instant,
    },
    /// The memory is held by something other than messages, such as connections.
    Standing {
        lowest: u64,
    },
}

impl Memory {
    fn look(&mut self, monitor: &Monitor) {
        let Some(used) = memory::used_bytes() else { return };
        self.step(used, Instant::now());
        let state = || format!("{} of the memory_limit of {} is in use", ByteSize(used), ByteSize(self.limit));
        match self.state {
            Pressure::Low => monitor.clear(AlarmKind::Memory, MEMORY_SUBJECT),
            Pressure::Blocking { .. } => {
                let message = format!("{}; publishers wait until it is under {}", state(), ByteSize(self.percent(70)));
                monitor.block(AlarmKind::Memory, MEMORY_SUBJECT, message);
                // Freed memory would otherwise go back only in the course of later allocations.
                mimalloc::collect(true);
            }
            Pressure::Standing { .. } => {
                let remedy = "blocking publishers freed none, so they run; raise [flow] memory_limit";
                monitor.raise(AlarmKind::Memory, MEMORY_SUBJECT, format!("{}; {remedy}", state()));
            }
        }
    }

    fn step(&mut self, used: u64, now: Instant) {
        let blocking = Pressure::Blocking { lowest: used, since: now };
        let is_high = used >= self.percent(80);
        self.state = match self.state {
            _ if used < self.percent(70) => Pressure::Low,
            Pressure::Low if is_high => blocking,
            Pressure::Blocking { lowest, .. } if used + self.percent(1) < lowest => blocking,
            Pressure::Blocking { since, .. } if now - since >= PATIENCE => Pressure::Standing { lowest: used },
            Pressure::Standing { lowest } if is_high && used >= lowest + self.percent(10) => blocking,
            Pressure::Standing { lowest } => Pressure::Standing { lowest: lowest.min(used) },
            unchanged => unchanged,
        };
    }

    fn percent(&self, percent: u64) -> u64 {
        self.limit / 100 * percent
    }
}

struct Disk {
    log: Arc<EmbeddedLog>,
    dir: PathBuf,
    reserve: Option<u64>,
    /// The backlog then needs room a second time, since it leaves the log only once it is stored.
    holds_store: bool,
    is_raised: bool,
}

impl Disk {
    /// Returns when to look again. A disk that does not answer is the log's to report.
    fn look(&mut self, monitor: &Monitor) -> Option<Duration> {
        let disk = rustix::fs::statvfs(self.dir.join("log")).ok().filter(|disk| disk.f_blocks > 0)?;
        let (free, size) = (disk.f_bavail.saturating_mul(disk.f_frsize), disk.f_blocks.saturating_mul(disk.f_frsize));
        let reserve = self.reserve.unwrap_or((size / 10).min(MAX_DEFAULT_RESERVE));
        let backlog = if self.holds_store { self.log.unfinished_bytes() } else { 0 };
        let raise_mark = reserve.saturating_add(backlog);
        let clear_mark = raise_mark.saturating_add((reserve / 2).min(MAX_DEFAULT_RESERVE));
        self.is_raised = free < if self.is_raised { clear_mark } else { raise_mark };
        if !self.is_raised {
            monitor.clear(AlarmKind::Disk, DISK_SUBJECT);
            let filled_in = Duration::from_secs_f64((free - raise_mark) as f64 / FILL_BYTES_PER_SECOND);
            return Some(filled_in.clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        }
        let message = format!(
            "the disk holding {} has {} free; publishers wait until it has {}, for disk_reserve and for storing a \
             backlog of {}; free some space",
            self.dir.display(),
            ByteSize(free),
            ByteSize(clear_mark),
            ByteSize(backlog),
        );
        monitor.block(AlarmKind::Disk, DISK_SUBJECT, message);
        // The log frees space as it appends, which it now will not.
        self.log.give_way(clear_mark);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether publishers are blocked after each of `(second, percent used)`.
    fn blocks<const N: usize>(samples: [(u64, u64); N]) -> [bool; N] {
        let (mut memory, start) = (Memory { limit: 100, state: Pressure::Low }, Instant::now());
        samples.map(|(second, used)| {
            memory.step(used, start + Duration::from_secs(second));
            matches!(memory.state, Pressure::Blocking { .. })
        })
    }

    #[test]
    fn the_memory_alarm_clears_lower_than_it_is_raised() {
        assert_eq!(blocks([(0, 79), (1, 80), (2, 71), (3, 69), (4, 79)]), [false, true, true, false, false]);
    }

    #[test]
    fn a_block_that_frees_nothing_ends_and_returns_if_memory_grows() {
        let samples = [(0, 95), (20, 85), (49, 85), (50, 85), (51, 94), (52, 95)];
        assert_eq!(blocks(samples), [true, true, true, false, false, true]);
    }
}
