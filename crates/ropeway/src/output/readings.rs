//! Readings as a table, JSON Lines or CSV.

use std::{fmt, io::Write};

use anyhow::Result;
use jiff::tz::TimeZone;
use ropeway_core::{Readings, Time, Value};

use super::{Grid, Output};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Jsonl,
    Csv,
}

pub struct ReadingsWriter {
    out: Output,
    /// `None` for JSON Lines, which needs no columns.
    grid: Option<Grid>,
    zone: Option<TimeZone>,
    last_time: Option<Time>,
    /// `last_time` as text: neighbours often share their time.
    time_text: String,
}

const TIME_COLUMN: u32 = 0;
const DEVICE_COLUMN: u32 = 1;

impl ReadingsWriter {
    /// Shows times in `zone`, or else in UTC.
    pub fn new(out: Output, format: Format, zone: Option<TimeZone>) -> Result<Self> {
        let mut grid = match format {
            Format::Table => Some(Grid::table()?),
            Format::Csv => Some(Grid::csv()?),
            Format::Jsonl => None,
        };
        if let Some(grid) = &mut grid {
            grid.column("time");
            grid.column("device");
        }
        Ok(Self { out, grid, zone, last_time: None, time_text: String::new() })
    }

    pub fn write(&mut self, readings: &Readings) -> Result<()> {
        // Filled as names are met, since a page may know names that none of its readings has.
        let mut columns = vec![None; readings.names.len()];
        let mut scratch = Vec::new();
        for reading in readings.iter() {
            if self.last_time.replace(reading.head.time) != Some(reading.head.time) {
                self.time_text.clear();
                write_time(&mut self.time_text, reading.head.time, self.zone.as_ref())?;
            }
            let Some(grid) = &mut self.grid else {
                reading.write_json_at(&self.time_text, &mut self.out)?;
                self.out.write_all(b"\n")?;
                continue;
            };
            grid.trusted(TIME_COLUMN, self.time_text.as_bytes());
            grid.text(DEVICE_COLUMN, reading.device());
            for (name, value) in reading.values() {
                let column = *columns[name as usize].get_or_insert_with(|| grid.column(readings.names.get(name)));
                if let Value::Text(text) | Value::Json(text) = value {
                    grid.text(column, text);
                } else {
                    scratch.clear();
                    value.write_json(&mut scratch)?;
                    grid.trusted(column, &scratch);
                }
            }
            grid.end_row()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        if let Some(grid) = self.grid {
            grid.write(&mut self.out)?;
        }
        Ok(self.out.flush()?)
    }
}

fn write_time(out: &mut impl fmt::Write, time: Time, zone: Option<&TimeZone>) -> fmt::Result {
    let Some(zone) = zone else { return write!(out, "{time}") };
    let (timestamp, decimals) = (time.timestamp(), time.decimals());
    write!(out, "{:.decimals$}", timestamp.display_with_offset(zone.to_offset(timestamp)))
}
