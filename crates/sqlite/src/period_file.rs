//! One period's file: its tables, and the transactions that change them.
//!
//! `rows` is only ever appended to, which is SQLite's fastest path. The key (window, device, first row) is in `runs`,
//! and so is paid for once per run of a device rather than once per reading.

use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use ropeway_core::{BatchId, Time, store::Write};
use rusqlite::{Connection, TransactionBehavior};

use crate::{
    connection::{Result, open_to_write},
    fields::Fields,
    insert::insert,
    wal::Wal,
};

// Field columns have no declared type, so SQLite converts nothing and "007" stays text. STRICT with ANY does the same,
// but then each ADD COLUMN checks every row of the table.
const SCHEMA: &str = "
    CREATE TABLE fields (number INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, has_column INTEGER NOT NULL);
    CREATE TABLE rows (row INTEGER PRIMARY KEY, time_ns, sequence, marks, more);
    CREATE TABLE windows (minute INTEGER, part INTEGER, runs INTEGER, PRIMARY KEY (minute, part)) WITHOUT ROWID;
    CREATE TABLE runs (
        minute INTEGER, part INTEGER, device TEXT, first_row INTEGER, length INTEGER, slot INTEGER, batch INTEGER,
        PRIMARY KEY (minute, part, device, first_row)
    ) WITHOUT ROWID;
    CREATE TABLE batches (
        batch INTEGER, slot INTEGER, minute INTEGER, part INTEGER, PRIMARY KEY (batch, slot, minute, part)
    ) WITHOUT ROWID";

/// CROSS JOIN fixes the order, which makes the planner seek each window's runs by device.
pub const RUNS_BY_WINDOW: &str = "windows CROSS JOIN runs ON runs.minute = windows.minute AND runs.part = windows.part";
pub const ROWS_OF_RUN: &str = "rows.row BETWEEN first_row AND first_row + length - 1";

pub struct PeriodFile {
    writer: Mutex<(Connection, Fields)>,
    wal: Wal,
}

/// The start of the minute that holds `time`, in seconds since 1970.
#[inline]
pub fn minute_of(time: Time) -> i64 {
    time.0.div_euclid(60_000_000_000) * 60
}

impl PeriodFile {
    pub fn path(dir: &Path, period: &str) -> PathBuf {
        dir.join(format!("{period}.sqlite"))
    }

    pub fn open(path: &Path) -> Result<Self> {
        let connection = open_to_write(path, &format!("{SCHEMA}; {}", Fields::default().create_view()))?;
        connection.set_prepared_statement_cache_capacity(12);
        let (fields, wal) = (Fields::read(&connection)?, Wal::take_over(&connection, path)?);
        Ok(Self { writer: Mutex::new((connection, fields)), wal })
    }

    pub fn write(&self, writes: &[&Write]) -> Result<()> {
        self.commit(|transaction, fields| {
            let known = fields.len();
            insert(transaction, writes, fields)?;
            if fields.len() > known {
                transaction.execute_batch(&fields.create_view())?;
            }
            Ok(())
        })
    }

    pub fn undo(&self, batch: BatchId) -> Result<()> {
        let of_batch = "(minute, part) IN (SELECT minute, part FROM batches WHERE batch = ?1 AND slot = ?2)
            AND batch = ?1 AND slot = ?2";
        let rows = format!("SELECT row FROM runs CROSS JOIN rows ON {ROWS_OF_RUN} WHERE {of_batch}");
        self.commit(|transaction, _| {
            for sql in [
                format!("DELETE FROM rows WHERE row IN ({rows})"),
                format!("DELETE FROM runs WHERE {of_batch}"),
                "DELETE FROM batches WHERE batch = ?1 AND slot = ?2".to_owned(),
            ] {
                transaction.execute(&sql, (batch.number as i64, batch.slot))?;
            }
            Ok(())
        })
    }

    /// Durable on return. The next change can start while this one waits for the disk.
    fn commit(&self, change: impl FnOnce(&Connection, &mut Fields) -> Result<()>) -> Result<()> {
        let mut writer = self.writer.lock();
        let (connection, fields) = &mut *writer;
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let known = fields.len();
        change(&transaction, fields)
            .and_then(|()| Ok(transaction.commit()?))
            .inspect_err(|_| fields.truncate(known))?;
        // Hundreds of files can be open, and the next change needs almost none of this one's pages.
        connection.release_memory()?;
        let commit = self.wal.committed(connection)?;
        drop(writer);
        self.wal.make_durable(commit)
    }
}
