//! The index of a period's file: where each device's rows are, window by window.

use std::collections::BTreeSet;

use ropeway_core::{BatchId, store::Write};
use rusqlite::{Connection, OptionalExtension, params};

use crate::{connection::Result, period_file::minute_of};

/// A window is a minute, or a part of a busy one. A transaction rewrites a page for each device that it adds to a
/// window, so a window that has grown to about ten pages is left alone.
const MAX_RUNS_PER_WINDOW: i64 = 4096;

#[derive(Default)]
pub struct Runs<'a>(Vec<Run<'a>>);

/// Consecutive rows of one device within one minute, in the order of the table's key.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Run<'a> {
    minute: i64,
    device: &'a str,
    first_row: i64,
    length: i64,
    batch: BatchId,
}

impl<'a> Runs<'a> {
    /// Notes the runs of a write whose rows start at `first_row`.
    pub fn add(&mut self, write: &'a Write, first_row: i64) {
        let mut current = None;
        for (first_row, reading) in (first_row..).zip(write.readings.range(write.range.clone())) {
            let minute = minute_of(reading.head.time);
            if current.replace((minute, reading.head.device)) != current {
                self.0.push(Run { minute, device: reading.device(), first_row, length: 0, batch: write.batch });
            }
            self.0.last_mut().expect("the first reading starts a run").length += 1;
        }
    }

    pub fn insert(mut self, connection: &Connection) -> Result<()> {
        // In key order, each page is changed once.
        self.0.sort_unstable();
        let mut last_part =
            connection.prepare_cached("SELECT part, runs FROM windows WHERE minute = ? ORDER BY part DESC LIMIT 1")?;
        let mut set_window = connection.prepare_cached("REPLACE INTO windows VALUES (?, ?, ?)")?;
        let mut add_run = connection.prepare_cached("INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?)")?;
        let mut add_batch = connection.prepare_cached("INSERT OR IGNORE INTO batches VALUES (?, ?, ?, ?)")?;
        for runs in self.0.chunk_by(|a, b| a.minute == b.minute) {
            let (minute, added) = (runs[0].minute, runs.len() as i64);
            let (part, total) = match last_part.query_row([minute], |row| <(i64, i64)>::try_from(row)).optional()? {
                Some((part, held)) if held + added <= MAX_RUNS_PER_WINDOW => (part, held + added),
                Some((part, _)) => (part + 1, added),
                None => (0, added),
            };
            set_window.execute([minute, part, total])?;
            let mut batches = BTreeSet::new();
            for Run { device, first_row, length, batch, .. } in runs {
                add_run.execute(params![minute, part, device, first_row, length, batch.slot, batch.number as i64])?;
                batches.insert(batch);
            }
            for batch in batches {
                add_batch.execute((batch.number as i64, batch.slot, minute, part))?;
            }
        }
        Ok(())
    }
}
