//! The fields of a period's file: where each is kept, and the `readings` view that shows each as a column.
//!
//! A column costs every row a byte and some time, even where it is NULL. So once a table is far wider than its
//! readings, as when many kinds of device share a stream, new fields are kept in the JSON column `more` instead.

use std::{collections::HashSet, fmt::Write as _};

use indexmap::IndexMap;
use rusqlite::Connection;

use crate::{
    connection::Result,
    period_file::{ROWS_OF_RUN, RUNS_BY_WINDOW},
};

/// SQLite allows 2,000 columns in a table or view. Further fields, and longer names, are only in `more`.
const MAX_FIELDS: usize = 1990;
const MAX_NAME_BYTES: usize = 255;
/// A table can always grow to this many columns, and beyond that to a multiple of the reading that brings a field.
const FREE_COLUMNS: usize = 128;
const COLUMNS_PER_VALUE: usize = 4;

/// By name, whether the field has a column in the table. That of the field with index `n` is `f{n}`.
#[derive(Default)]
pub struct Fields(IndexMap<String, bool>);

impl Fields {
    pub fn read(connection: &Connection) -> Result<Self> {
        let mut statement = connection.prepare("SELECT name, has_column FROM fields ORDER BY number")?;
        Ok(Self(statement.query_map([], |row| row.try_into())?.collect::<rusqlite::Result<_>>()?))
    }

    /// The number and name of each field that has a column.
    pub fn columns(&self) -> impl Iterator<Item = (usize, &str)> {
        (0..).zip(&self.0).filter(|(_, (_, has_column))| **has_column).map(|(number, (name, _))| (number, &**name))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Forgets the fields that a failed transaction added.
    pub fn truncate(&mut self, length: usize) {
        self.0.truncate(length);
    }

    /// The field's column, or `None` if its values go into `more`. A new field is added, which drops the view.
    pub fn column_of(
        &mut self,
        transaction: &Connection,
        name: &str,
        values_in_reading: usize,
    ) -> Result<Option<usize>> {
        if let Some((number, _, &has_column)) = self.0.get_full(name) {
            return Ok(has_column.then_some(number));
        }
        let number = self.0.len();
        if number == MAX_FIELDS || name.len() > MAX_NAME_BYTES {
            return Ok(None);
        }
        // Older versions of SQLite cannot name such a key in a JSON path.
        let needs_escapes = name.contains(|character: char| matches!(character, '"' | '\\' | ..' '));
        let has_column =
            needs_escapes || self.columns().count() < FREE_COLUMNS.max(values_in_reading * COLUMNS_PER_VALUE);
        // First, or SQLite would parse the view again for each new column.
        transaction.execute_batch("DROP VIEW IF EXISTS readings")?;
        if has_column {
            transaction.execute_batch(&format!("ALTER TABLE rows ADD COLUMN f{number}"))?;
        }
        transaction.execute("INSERT INTO fields VALUES (?, ?, ?)", (number as i64, name, has_column))?;
        self.0.insert(name.to_owned(), has_column);
        Ok(has_column.then_some(number))
    }

    pub fn create_view(&self) -> String {
        // Column names ignore case, so a field that differs from an earlier name only in case gets a number.
        let mut taken: HashSet<_> =
            ["time", "device", "_more", "_ns", "_minute", "true", "false"].map(String::from).into();
        let mut columns = String::new();
        for (number, (field, has_column)) in self.0.iter().enumerate() {
            let mut name = field.clone();
            for suffix in 2.. {
                if (name == *field || !self.0.contains_key(&name)) && taken.insert(name.to_ascii_lowercase()) {
                    break;
                }
                name = format!("{field}_{suffix}");
            }
            let value = match has_column {
                true => format!("f{number}"),
                false => format!("json_extract(more, '$.\"{}\"')", field.replace('\'', "''")),
            };
            write!(columns, "{value} AS \"{}\", ", name.replace('"', "\"\"")).expect("a string takes every write");
        }
        format!(
            "CREATE VIEW readings AS
             SELECT strftime('%Y-%m-%dT%H:%M:%fZ', time_ns / 1000000 / 1000.0, 'unixepoch') AS time, device, {columns}
                 more AS _more, time_ns % 1000000 AS _ns, windows.minute AS _minute
             FROM {RUNS_BY_WINDOW} CROSS JOIN rows ON {ROWS_OF_RUN}"
        )
    }
}
