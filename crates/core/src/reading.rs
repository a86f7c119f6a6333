//! Readings in a flat batch: a few vectors, with names and devices interned, however many readings there are.

use std::{fmt, io, ops::Range};

use crate::{Collection, Interner, Time};

/// One value. Null has no variant: it is absent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Bool(bool),
    Int(i64),
    /// Always finite.
    Float(f64),
    Text(&'a str),
    /// Valid, compact JSON for what has no variant above: an array, an object, or an integer outside `i64`.
    Json(&'a str),
}

impl Value<'_> {
    pub fn write_json(self, out: &mut impl io::Write) -> io::Result<()> {
        match self {
            Self::Bool(value) => serde_json::to_writer(out, &value)?,
            Self::Int(value) => serde_json::to_writer(out, &value)?,
            Self::Float(value) => serde_json::to_writer(out, &value)?,
            Self::Text(text) => serde_json::to_writer(out, text)?,
            Self::Json(json) => out.write_all(json.as_bytes())?,
        }
        Ok(())
    }
}

/// What a reading has beside its values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    pub time: Time,
    /// A number in [`Readings::devices`].
    pub device: u32,
    /// An index into [`Readings::collections`].
    pub collection: u32,
    /// Which message gave the reading, counted from the first one decoded into this batch.
    pub message: u32,
    /// Which element of a split message gave it.
    pub part: u32,
    /// Arrival order within the batch, and the end of the reading's id. Set by regrouping.
    pub sequence: u32,
}

/// Build one with [`Readings::push_value`] for each value, then [`Readings::push_head`]. Within a reading names are
/// distinct, hold no NUL, and are none of `time`, `device`, `_id` and `_ns`.
#[derive(Clone, Debug, Default)]
pub struct Readings {
    pub names: Interner,
    pub devices: Interner,
    pub collections: Vec<Collection>,
    rows: Vec<Row>,
    cells: Vec<Cell>,
    text: String,
}

#[derive(Clone, Copy, Debug)]
struct Row {
    head: Head,
    cells_end: u32,
}

/// 16 bytes, where a name beside an enum would take 24. Text is a start and an end in `Readings::text`.
#[derive(Clone, Copy, Debug)]
struct Cell {
    name: u32,
    kind: CellKind,
    bits: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum CellKind {
    Bool,
    Int,
    Float,
    Text,
    Json,
}

impl Readings {
    /// Adds a value to the reading under construction. `name` is a number in [`Readings::names`].
    #[inline]
    pub fn push_value(&mut self, name: u32, value: Value<'_>) {
        let (kind, bits) = match value {
            Value::Bool(value) => (CellKind::Bool, value.into()),
            Value::Int(value) => (CellKind::Int, value as u64),
            Value::Float(value) => (CellKind::Float, value.to_bits()),
            Value::Text(text) => (CellKind::Text, self.push_text(text)),
            Value::Json(json) => (CellKind::Json, self.push_text(json)),
        };
        self.cells.push(Cell { name, kind, bits });
    }

    /// Ends the reading under construction.
    #[inline]
    pub fn push_head(&mut self, head: Head) {
        self.rows.push(Row { head, cells_end: self.cells.len() as u32 });
    }

    /// Adds a reading of another batch. `names` maps that batch's name numbers to this one's.
    #[inline]
    pub fn push_copy(&mut self, reading: Reading<'_>, names: &[u32], head: Head) {
        let start = self.cells.len();
        self.cells.extend(reading.cells.iter().map(|cell| Cell { name: names[cell.name as usize], ..*cell }));
        if !reading.batch.text.is_empty() {
            for index in start..self.cells.len() {
                let cell = self.cells[index];
                if matches!(cell.kind, CellKind::Text | CellKind::Json) {
                    self.cells[index].bits = self.push_text(reading.batch.text_at(cell.bits));
                }
            }
        }
        self.push_head(head);
    }

    /// Keeps the first `readings`, and drops the rest and any under construction.
    pub fn truncate(&mut self, readings: usize) {
        self.rows.truncate(readings);
        let end = self.rows.last().map_or(0, |row| row.cells_end as usize);
        let first_text = self.cells.drain(end..).find(|cell| matches!(cell.kind, CellKind::Text | CellKind::Json));
        if let Some(cell) = first_text {
            self.text.truncate((cell.bits >> 32) as usize);
        }
    }

    pub fn reserve(&mut self, readings: usize, values: usize) {
        self.rows.reserve(readings);
        self.cells.reserve(values);
    }

    #[inline]
    pub fn get(&self, index: usize) -> Reading<'_> {
        let start = index.checked_sub(1).map_or(0, |previous| self.rows[previous].cells_end);
        let row = &self.rows[index];
        Reading { head: &row.head, cells: &self.cells[start as usize..row.cells_end as usize], batch: self }
    }

    #[inline]
    pub fn range(&self, indices: Range<usize>) -> impl ExactSizeIterator<Item = Reading<'_>> + Clone {
        indices.map(|index| self.get(index))
    }

    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Reading<'_>> + Clone {
        self.range(0..self.len())
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn value_count(&self) -> usize {
        self.cells.len()
    }

    /// The memory in use, for credits.
    #[inline]
    pub fn size_bytes(&self) -> usize {
        size_of_val(&self.rows[..])
            + size_of_val(&self.cells[..])
            + self.text.len()
            + self.names.size_bytes()
            + self.devices.size_bytes()
    }

    fn push_text(&mut self, text: &str) -> u64 {
        let start = self.text.len() as u64;
        self.text.push_str(text);
        start << 32 | self.text.len() as u64
    }

    #[inline]
    fn text_at(&self, bits: u64) -> &str {
        &self.text[(bits >> 32) as usize..bits as u32 as usize]
    }
}

/// One device at one time with named values.
#[derive(Clone, Copy)]
pub struct Reading<'a> {
    pub head: &'a Head,
    cells: &'a [Cell],
    batch: &'a Readings,
}

impl<'a> Reading<'a> {
    #[inline]
    pub fn device(self) -> &'a str {
        self.batch.devices.get(self.head.device)
    }

    /// Each value with its number in [`Readings::names`].
    #[inline]
    pub fn values(self) -> impl ExactSizeIterator<Item = (u32, Value<'a>)> + Clone {
        self.cells.iter().map(move |cell| {
            let value = match cell.kind {
                CellKind::Bool => Value::Bool(cell.bits != 0),
                CellKind::Int => Value::Int(cell.bits as i64),
                CellKind::Float => Value::Float(f64::from_bits(cell.bits)),
                CellKind::Text => Value::Text(self.batch.text_at(cell.bits)),
                CellKind::Json => Value::Json(self.batch.text_at(cell.bits)),
            };
            (cell.name, value)
        })
    }

    pub fn fields(self) -> impl ExactSizeIterator<Item = (&'a str, Value<'a>)> + Clone {
        self.values().map(move |(name, value)| (self.batch.names.get(name), value))
    }

    /// `{"time":"2027-01-04T06:30:00.250Z","device":"g7","speed":5.5}`, with no line end.
    pub fn write_json(self, out: &mut impl io::Write) -> io::Result<()> {
        self.write_json_at(self.head.time, out)
    }

    /// [`Reading::write_json`] with the caller's spelling of the time, such as in another zone.
    pub fn write_json_at(self, time: impl fmt::Display, out: &mut impl io::Write) -> io::Result<()> {
        write!(out, "{{\"time\":\"{time}\",\"device\":")?;
        Value::Text(self.device()).write_json(out)?;
        for (name, value) in self.fields() {
            out.write_all(b",")?;
            Value::Text(name).write_json(out)?;
            out.write_all(b":")?;
            value.write_json(out)?;
        }
        out.write_all(b"}")
    }

    pub fn to_json(self) -> String {
        let mut json = Vec::new();
        self.write_json(&mut json).expect("a vector takes every write");
        String::from_utf8(json).expect("JSON is UTF-8")
    }
}
