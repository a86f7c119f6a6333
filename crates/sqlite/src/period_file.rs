//! One period's file: its tables, its growing set of columns, and the `readings` view over them.
//!
//! `rows` is only ever appended to, which is SQLite's fastest path. The key (minute, device, first row) is in `runs`,
//! and so is paid for once per run of a device rather than once per reading.

use std::{
    collections::HashSet,
    fmt::Write as _,
    path::{Path, PathBuf},
};

use indexmap::IndexSet;
use ropeway_core::{BatchId, Time, store::Write};
use rusqlite::{Connection, TransactionBehavior};

use crate::{
    connection::{Result, open_to_write},
    insert::insert,
};

/// SQLite allows 2,000 columns. Further fields go into `more`, as one JSON object.
const MAX_FIELDS: usize = 1990;

// Field columns have no declared type, so SQLite converts nothing and "007" stays text. STRICT with ANY does the same,
// but then each ADD COLUMN checks every row of the table.
const SCHEMA: &str = "
    CREATE TABLE fields (number INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);
    CREATE TABLE rows (row INTEGER PRIMARY KEY, time_ns, sequence, marks, more);
    CREATE TABLE minutes (minute INTEGER PRIMARY KEY);
    CREATE TABLE runs (
        minute INTEGER, device TEXT, first_row INTEGER, length INTEGER, slot INTEGER, batch INTEGER,
        PRIMARY KEY (minute, device, first_row)
    ) WITHOUT ROWID;
    CREATE TABLE batches (batch INTEGER, slot INTEGER, minute INTEGER, PRIMARY KEY (batch, slot, minute)) WITHOUT ROWID";

/// CROSS JOIN fixes the order, which makes the planner seek each minute's runs by device.
pub const RUNS_BY_MINUTE: &str = "minutes CROSS JOIN runs ON runs.minute = minutes.minute";
pub const ROWS_OF_RUN: &str = "rows.row BETWEEN first_row AND first_row + length - 1";

/// The field with index `n` is in column `f{n}`.
pub type Fields = IndexSet<String>;

pub struct PeriodFile {
    connection: Connection,
    fields: Fields,
}

/// The start of the minute that holds `time`, in seconds since 1970.
#[inline]
pub fn minute_of(time: Time) -> i64 {
    time.0.div_euclid(60_000_000_000) * 60
}

pub fn read_fields(connection: &Connection) -> Result<Fields> {
    let mut statement = connection.prepare("SELECT name FROM fields ORDER BY number")?;
    Ok(statement.query_map([], |row| row.get(0))?.collect::<rusqlite::Result<_>>()?)
}

impl PeriodFile {
    pub fn path(dir: &Path, period: &str) -> PathBuf {
        dir.join(format!("{period}.sqlite"))
    }

    pub fn open(path: &Path) -> Result<Self> {
        let connection = open_to_write(path, &format!("{SCHEMA}; {}", view(&Fields::new())))?;
        connection.set_prepared_statement_cache_capacity(8);
        Ok(Self { fields: read_fields(&connection)?, connection })
    }

    /// After an error, open the file again: `fields` may be ahead of it.
    pub fn write(&mut self, writes: &[&Write]) -> Result<()> {
        let transaction = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let known = self.fields.len();
        insert(&transaction, writes, |name| {
            if let Some(number) = self.fields.get_index_of(name) {
                return Ok(Some(number));
            }
            let number = self.fields.len();
            if number == MAX_FIELDS {
                return Ok(None);
            }
            if number == known {
                // SQLite parses the view again for each new column.
                transaction.execute_batch("DROP VIEW IF EXISTS readings")?;
            }
            transaction.execute_batch(&format!("ALTER TABLE rows ADD COLUMN f{number}"))?;
            transaction.execute("INSERT INTO fields VALUES (?, ?)", (number as i64, name))?;
            self.fields.insert(name.to_owned());
            Ok(Some(number))
        })?;
        if self.fields.len() > known {
            transaction.execute_batch(&view(&self.fields))?;
        }
        transaction.commit()?;
        // Hundreds of files can be open, and the next write needs almost none of this one's pages.
        Ok(self.connection.release_memory()?)
    }

    pub fn undo(&mut self, batch: BatchId) -> Result<()> {
        let of_batch =
            "minute IN (SELECT minute FROM batches WHERE batch = ?1 AND slot = ?2) AND batch = ?1 AND slot = ?2";
        let transaction = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for sql in [
            format!(
                "DELETE FROM rows WHERE row IN (SELECT row FROM runs CROSS JOIN rows ON {ROWS_OF_RUN} WHERE {of_batch})"
            ),
            format!("DELETE FROM runs WHERE {of_batch}"),
            "DELETE FROM batches WHERE batch = ?1 AND slot = ?2".to_owned(),
        ] {
            transaction.execute(&sql, (batch.number as i64, batch.slot))?;
        }
        Ok(transaction.commit()?)
    }
}

fn view(fields: &Fields) -> String {
    // Column names ignore case, so a field that differs from an earlier name only in case gets a number.
    let mut taken: HashSet<String> = ["time", "device", "_minute", "_ns", "_more"].map(String::from).into();
    let mut columns = String::new();
    for (number, field) in fields.iter().enumerate() {
        let mut name = field.clone();
        for suffix in 2.. {
            if (name == *field || !fields.contains(&name)) && taken.insert(name.to_ascii_lowercase()) {
                break;
            }
            name = format!("{field}_{suffix}");
        }
        write!(columns, "f{number} AS \"{}\", ", name.replace('"', "\"\"")).expect("a string takes every write");
    }
    if fields.len() == MAX_FIELDS {
        columns.push_str("more AS _more, ");
    }
    format!(
        "CREATE VIEW readings AS
         SELECT strftime('%Y-%m-%dT%H:%M:%fZ', time_ns / 1000000 / 1000.0, 'unixepoch') AS time, device, {columns}
             time_ns % 1000000 AS _ns, minutes.minute AS _minute
         FROM {RUNS_BY_MINUTE} CROSS JOIN rows ON {ROWS_OF_RUN}"
    )
}
