//! Appends readings to a period's file, many rows to a statement.
//!
//! SQLite has no boolean and no array, so a boolean is stored as 0 or 1 and JSON as text, where other tools can use
//! them. A row's `marks` has a bit for each column in which that was done.

use std::{fmt::Write as _, mem};

use ropeway_core::{Reading, Value, store::Write};
use rusqlite::{Connection, Statement, types::Null};

use crate::{connection::Result, fields::Fields, runs::Runs};

/// `time_ns`, `sequence`, `marks` and `more`.
const FIXED_COLUMNS: usize = 4;
/// Larger statements are no faster.
const PARAMETERS_PER_STATEMENT: usize = 512;
const UNUSED: usize = usize::MAX;
const NO_COLUMN: usize = usize::MAX - 1;

pub fn insert(connection: &Connection, writes: &[&Write], fields: &mut Fields) -> Result<()> {
    let mut next_row = connection.query_row("SELECT coalesce(max(row), 0) + 1 FROM rows", [], |row| row.get(0))?;
    let mut runs = Runs::default();
    for write in writes {
        insert_rows(connection, write, &mut Binder::new(connection, write, fields)?)?;
        runs.add(write, next_row);
        next_row += write.range.len() as i64;
    }
    runs.insert(connection)
}

fn insert_rows(connection: &Connection, write: &Write, binder: &mut Binder) -> Result<()> {
    let width = FIXED_COLUMNS + binder.columns.len();
    let mut readings = write.readings.range(write.range.clone());
    for rows in [(PARAMETERS_PER_STATEMENT / width).max(1), 1] {
        if readings.len() < rows {
            continue;
        }
        let mut statement = connection.prepare_cached(&binder.sql(rows))?;
        while readings.len() >= rows {
            for (row, reading) in readings.by_ref().take(rows).enumerate() {
                binder.bind(&mut statement, 1 + row * width, reading)?;
            }
            statement.raw_execute()?;
        }
    }
    Ok(())
}

/// Binds the readings of one write to statements that list only the columns it uses.
struct Binder {
    /// In rising order, so that writes with the same fields share a statement.
    columns: Vec<usize>,
    /// For each name of the batch: an index into `columns`, `NO_COLUMN` or `UNUSED`.
    place_of_name: Vec<usize>,
    is_bound: Vec<bool>,
    marks: Vec<u8>,
    more: Vec<u8>,
}

impl Binder {
    fn new(connection: &Connection, write: &Write, fields: &mut Fields) -> Result<Self> {
        let names = &write.readings.names;
        let mut column_of_name = vec![UNUSED; names.len()];
        let mut unseen = names.len();
        for reading in write.readings.range(write.range.clone()) {
            for (name, _) in reading.values() {
                if column_of_name[name as usize] == UNUSED {
                    let column = fields.column_of(connection, names.get(name), reading.values().len())?;
                    column_of_name[name as usize] = column.unwrap_or(NO_COLUMN);
                    unseen -= 1;
                }
            }
            if unseen == 0 {
                break;
            }
        }
        let mut columns: Vec<usize> = column_of_name.iter().copied().filter(|&column| column < NO_COLUMN).collect();
        columns.sort_unstable();
        let place_of_name =
            column_of_name.iter().map(|column| columns.binary_search(column).unwrap_or(*column)).collect();
        Ok(Self { is_bound: vec![false; columns.len()], columns, place_of_name, marks: Vec::new(), more: Vec::new() })
    }

    fn sql(&self, rows: usize) -> String {
        // OR ROLLBACK spares SQLite the journal that would undo half a statement.
        let mut sql = String::from("INSERT OR ROLLBACK INTO rows (time_ns, sequence, marks, more");
        self.columns.iter().for_each(|column| write!(sql, ", f{column}").expect("a string takes every write"));
        let row = format!("(?{})", ",?".repeat(FIXED_COLUMNS + self.columns.len() - 1));
        format!("{sql}) VALUES {}", vec![row; rows].join(","))
    }

    #[inline]
    fn bind(&mut self, statement: &mut Statement<'_>, first: usize, reading: Reading<'_>) -> Result<()> {
        for (name, value) in reading.values() {
            let place = self.place_of_name[name as usize];
            if place == NO_COLUMN {
                continue;
            }
            self.is_bound[place] = true;
            let parameter = first + FIXED_COLUMNS + place;
            match value {
                Value::Bool(value) => statement.raw_bind_parameter(parameter, value)?,
                Value::Int(value) => statement.raw_bind_parameter(parameter, value)?,
                Value::Float(value) => statement.raw_bind_parameter(parameter, value)?,
                Value::Text(text) | Value::Json(text) => statement.raw_bind_parameter(parameter, text)?,
            }
            if let Value::Bool(_) | Value::Json(_) = value {
                let column = self.columns[place];
                self.marks.resize(self.marks.len().max(column / 8 + 1), 0);
                self.marks[column / 8] |= 1 << (column % 8);
            }
        }
        let mut absent = 0;
        for (place, is_bound) in self.is_bound.iter_mut().enumerate() {
            if !mem::take(is_bound) {
                statement.raw_bind_parameter(first + FIXED_COLUMNS + place, Null)?;
                absent += 1;
            }
        }
        if reading.values().len() > self.columns.len() - absent {
            self.gather_more(reading)?;
        }
        let more = (!self.more.is_empty()).then(|| str::from_utf8(&self.more).expect("JSON is UTF-8"));
        statement.raw_bind_parameter(first, reading.head.time.0)?;
        statement.raw_bind_parameter(first + 1, reading.head.sequence)?;
        statement.raw_bind_parameter(first + 2, (!self.marks.is_empty()).then_some(&self.marks))?;
        statement.raw_bind_parameter(first + 3, more)?;
        self.marks.clear();
        self.more.clear();
        Ok(())
    }

    #[cold]
    fn gather_more(&mut self, reading: Reading<'_>) -> Result<()> {
        for ((number, _), (name, value)) in reading.values().zip(reading.fields()) {
            if self.place_of_name[number as usize] == NO_COLUMN {
                self.more.push(if self.more.is_empty() { b'{' } else { b',' });
                Value::Text(name).write_json(&mut self.more)?;
                self.more.push(b':');
                value.write_json(&mut self.more)?;
            }
        }
        self.more.push(b'}');
        Ok(())
    }
}
