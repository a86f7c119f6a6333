//! Reads readings back from a period's file, a minute at a time, so that only one minute is ever sorted.

use std::{fmt::Write as _, mem};

use indexmap::IndexMap;
use ropeway_core::{
    BatchId, Head, Readings, Time, Value,
    store::{Page, Selection},
};
use rusqlite::{Connection, Row, named_params, types::ValueRef};
use serde_json::value::RawValue;

use crate::{
    connection::Result,
    fields::Fields,
    period_file::{ROWS_OF_RUN, RUNS_BY_WINDOW, minute_of},
};

/// Small, because a query over a thousand collections holds pages of each.
const PAGE_BYTES: usize = 64 << 10;
const FIXED_COLUMNS: usize = 7;
const IN_SPAN: &str = "time_ns >= :start AND time_ns < :end";

/// Stops when `take` returns false.
pub fn read(connection: &mut Connection, selection: &Selection, mut take: impl FnMut(Page) -> bool) -> Result<()> {
    // One snapshot, so that no row has a column that `fields` lacks.
    let snapshot = connection.transaction()?;
    let fields = Fields::read(&snapshot)?;
    let mut sql = String::from("SELECT time_ns, slot, batch, sequence, device, marks, more");
    fields.columns().for_each(|(column, _)| write!(sql, ", f{column}").expect("a string takes every write"));
    let mut of_minute = snapshot.prepare(&format!(
        "{sql} FROM {RUNS_BY_WINDOW} CROSS JOIN rows ON {ROWS_OF_RUN}
         WHERE windows.minute = :minute AND {} AND {IN_SPAN} ORDER BY 1, 2, 3, 4",
        of_device(selection)
    ))?;
    let mut minutes =
        snapshot.prepare("SELECT DISTINCT minute FROM windows WHERE minute BETWEEN ? AND ? ORDER BY minute")?;

    let Selection { device, span } = selection;
    let mut builder = PageBuilder::new(&fields);
    for minute in minutes.query_map([minute_of(span.start), minute_of(span.end)], |row| row.get::<_, i64>(0))? {
        let parameters =
            named_params! { ":minute": minute?, ":device": device, ":start": span.start.0, ":end": span.end.0 };
        let mut rows = of_minute.query(parameters)?;
        while let Some(row) = rows.next()? {
            builder.push(row)?;
            if builder.page.readings.size_bytes() >= PAGE_BYTES && !take(builder.take()) {
                return Ok(());
            }
        }
    }
    take(builder.take());
    Ok(())
}

/// Looks at rows only in the first and last minute.
pub fn count(connection: &Connection, selection: &Selection) -> Result<u64> {
    let sql = format!(
        "SELECT coalesce(sum(
             CASE WHEN runs.minute IN (:first, :last) THEN (SELECT count(*) FROM rows WHERE {ROWS_OF_RUN} AND {IN_SPAN})
             ELSE length END), 0)
         FROM {RUNS_BY_WINDOW} WHERE windows.minute BETWEEN :first AND :last AND {}",
        of_device(selection)
    );
    let Selection { device, span } = selection;
    let parameters = named_params! {
        ":first": minute_of(span.start), ":last": minute_of(span.end), ":device": device,
        ":start": span.start.0, ":end": span.end.0,
    };
    Ok(connection.query_row(&sql, parameters, |row| row.get::<_, i64>(0))? as u64)
}

fn of_device(selection: &Selection) -> &'static str {
    if selection.device.is_some() { "device = :device" } else { ":device IS NULL" }
}

struct PageBuilder<'a> {
    page: Page,
    /// Each column's number, its field, and that name's number in the page once it has had a value there.
    columns: Vec<(usize, &'a str, Option<u32>)>,
}

impl<'a> PageBuilder<'a> {
    fn new(fields: &'a Fields) -> Self {
        Self { page: Page::default(), columns: fields.columns().map(|(column, field)| (column, field, None)).collect() }
    }

    fn push(&mut self, row: &Row<'_>) -> Result<()> {
        let readings = &mut self.page.readings;
        let marks = row.get_ref(5)?.as_blob_or_null().map_err(rusqlite::Error::from)?.unwrap_or_default();
        for (index, &mut (column, field, ref mut name)) in (FIXED_COLUMNS..).zip(&mut self.columns) {
            let is_marked = marks.get(column / 8).is_some_and(|byte| byte >> (column % 8) & 1 == 1);
            let value = match row.get_ref(index)? {
                ValueRef::Null => continue,
                ValueRef::Integer(value) if is_marked => Value::Bool(value != 0),
                ValueRef::Integer(value) => Value::Int(value),
                ValueRef::Real(value) => Value::Float(value),
                value if is_marked => Value::Json(text(value)?),
                value => Value::Text(text(value)?),
            };
            let name = *name.get_or_insert_with(|| readings.names.intern(field));
            readings.push_value(name, value);
        }
        if let more @ ValueRef::Text(_) = row.get_ref(6)? {
            push_more(readings, text(more)?)?;
        }
        let device = readings.devices.intern(text(row.get_ref(4)?)?);
        readings.push_head(Head { time: Time(row.get(0)?), device, ..Head::default() });
        let batch = BatchId { slot: row.get(1)?, number: row.get::<_, i64>(2)? as u64 };
        self.page.ids.push(batch.id(row.get(3)?));
        Ok(())
    }

    fn take(&mut self) -> Page {
        self.columns.iter_mut().for_each(|(_, _, name)| *name = None);
        mem::take(&mut self.page)
    }
}

fn text(value: ValueRef<'_>) -> rusqlite::Result<&str> {
    Ok(value.as_str()?)
}

fn push_more(readings: &mut Readings, more: &str) -> Result<()> {
    for (name, json) in serde_json::from_str::<IndexMap<String, &RawValue>>(more)? {
        let json = json.get();
        let unescaped: String;
        let value = match json.as_bytes()[0] {
            b'"' => {
                unescaped = serde_json::from_str(json)?;
                Value::Text(&unescaped)
            }
            b't' | b'f' => Value::Bool(json == "true"),
            b'[' | b'{' => Value::Json(json),
            _ if json.contains(['.', 'e']) => Value::Float(serde_json::from_str(json)?),
            _ => json.parse().map_or(Value::Json(json), Value::Int),
        };
        let name = readings.names.intern(&name);
        readings.push_value(name, value);
    }
    Ok(())
}
