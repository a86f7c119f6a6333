//! Writes BSON straight from a flat batch into one buffer.

use std::ops::Range;

use bson::{Decimal128, spec::ElementType};
use jiter::{Jiter, Peek};
use ropeway_core::{Id, Interner, Reading, Value};

use super::{JSON_SUBTYPE, names};

/// MongoDB documents 100 levels, and a time-series bucket adds some of its own.
const MAX_DEPTH: usize = 90;
const DECIMAL_DIGITS: usize = 34;

/// A batch's names as they start an element: a byte for the type, the escaped name and its NUL.
pub struct Keys {
    bytes: Vec<u8>,
    ranges: Vec<Range<usize>>,
}

impl Keys {
    pub fn new(names: &Interner) -> Self {
        let mut writer = Writer::default();
        let ranges = names.iter().map(|name| writer.key(name)..writer.bytes.len()).collect();
        Self { bytes: writer.bytes, ranges }
    }
}

#[derive(Default)]
pub struct Writer {
    pub bytes: Vec<u8>,
    /// The keys of the nested objects under way, to find one that repeats.
    keys: Vec<Range<usize>>,
}

impl Writer {
    pub fn reading(&mut self, id: Id, reading: Reading<'_>, keys: &Keys) {
        let time = reading.head.time;
        let start = self.open();
        self.put(b"\x07_id\0");
        self.put(&id.0);
        self.put(b"\x09time\0");
        self.put(&time.millis().to_le_bytes());
        self.put(b"\x02device\0");
        self.text(reading.device());
        for (name, value) in reading.values() {
            let element = self.bytes.len();
            self.put(&keys.bytes[keys.ranges[name as usize].clone()]);
            self.bytes[element] = self.value(value) as u8;
        }
        if super::nanos(time) != 0 {
            self.put(b"\x10_ns\0");
            self.put(&super::nanos(time).to_le_bytes());
        }
        self.close(start);
    }

    /// Starts a document or array, for [`Writer::close`] to end.
    #[inline]
    pub fn open(&mut self) -> usize {
        self.put(&[0; 4]);
        self.bytes.len() - 4
    }

    #[inline]
    pub fn close(&mut self, start: usize) {
        self.bytes.push(0);
        let length = (self.bytes.len() - start) as u32;
        self.bytes[start..start + 4].copy_from_slice(&length.to_le_bytes());
    }

    /// Starts an element of an array, and returns where its type goes.
    #[inline]
    pub fn index(&mut self, index: usize) -> usize {
        let element = self.bytes.len();
        self.bytes.push(0);
        self.put(itoa::Buffer::new().format(index).as_bytes());
        self.bytes.push(0);
        element
    }

    /// Starts an element of a document, and returns where its type goes.
    pub fn key(&mut self, name: &str) -> usize {
        let element = self.bytes.len();
        self.bytes.push(0);
        names::escape(name, &mut self.bytes);
        self.bytes.push(0);
        element
    }

    #[inline]
    fn value(&mut self, value: Value<'_>) -> ElementType {
        match value {
            Value::Bool(value) => self.typed(ElementType::Boolean, &[value.into()]),
            Value::Int(value) => match i32::try_from(value) {
                Ok(small) => self.typed(ElementType::Int32, &small.to_le_bytes()),
                Err(_) => self.typed(ElementType::Int64, &value.to_le_bytes()),
            },
            Value::Float(value) => self.typed(ElementType::Double, &value.to_le_bytes()),
            Value::Text(text) => self.text(text),
            Value::Json(json) => self.json(json),
        }
    }

    fn json(&mut self, json: &str) -> ElementType {
        let start = self.bytes.len();
        let mut parser = Jiter::new(json.as_bytes());
        let converted = parser.peek().ok().and_then(|first| self.nested(&mut parser, first, 0));
        converted.unwrap_or_else(|| {
            self.bytes.truncate(start);
            self.keys.clear();
            self.verbatim(json)
        })
    }

    /// `None` if BSON cannot hold it: too deep, a repeated key, or text that is not Unicode.
    fn nested(&mut self, parser: &mut Jiter<'_>, peek: Peek, depth: usize) -> Option<ElementType> {
        Some(match peek {
            Peek::Object | Peek::Array if depth == MAX_DEPTH => return None,
            Peek::Object => self.object(parser, depth)?,
            Peek::Array => self.array(parser, depth)?,
            Peek::Null => parser.known_null().ok().map(|()| ElementType::Null)?,
            Peek::True | Peek::False => self.value(Value::Bool(parser.known_bool(peek).ok()?)),
            Peek::String => self.text(parser.known_str().ok()?),
            _ => self.number(str::from_utf8(parser.known_number_bytes(peek).ok()?).ok()?),
        })
    }

    fn object(&mut self, parser: &mut Jiter<'_>, depth: usize) -> Option<ElementType> {
        let (start, first_key) = (self.open(), self.keys.len());
        let mut key = parser.known_object().ok()?;
        while let Some(name) = key {
            let element = self.key(name);
            self.keys.push(element + 1..self.bytes.len());
            let peek = parser.peek().ok()?;
            self.bytes[element] = self.nested(parser, peek, depth + 1)? as u8;
            key = parser.next_key().ok()?;
        }
        self.close(start);
        let name = |key: &Range<usize>| &self.bytes[key.clone()];
        let keys = &mut self.keys[first_key..];
        keys.sort_unstable_by_key(name);
        let repeats = keys.windows(2).any(|pair| name(&pair[0]) == name(&pair[1]));
        self.keys.truncate(first_key);
        (!repeats).then_some(ElementType::EmbeddedDocument)
    }

    fn array(&mut self, parser: &mut Jiter<'_>, depth: usize) -> Option<ElementType> {
        let start = self.open();
        let mut next = parser.known_array().ok()?;
        let mut index = 0;
        while let Some(peek) = next {
            let element = self.index(index);
            self.bytes[element] = self.nested(parser, peek, depth + 1)? as u8;
            next = parser.array_step().ok()?;
            index += 1;
        }
        self.close(start);
        Some(ElementType::Array)
    }

    fn number(&mut self, text: &str) -> ElementType {
        if text.contains(['.', 'e', 'E']) {
            if let Some(float) = text.parse().ok().filter(|float: &f64| float.is_finite()) {
                return self.value(Value::Float(float));
            }
        } else if let Ok(integer) = text.parse() {
            return self.value(Value::Int(integer));
        } else if text.trim_start_matches('-').len() <= DECIMAL_DIGITS
            && let Ok(decimal) = text.parse::<Decimal128>()
        {
            return self.typed(ElementType::Decimal128, &decimal.bytes());
        }
        self.verbatim(text)
    }

    fn verbatim(&mut self, json: &str) -> ElementType {
        self.put(&(json.len() as u32).to_le_bytes());
        self.bytes.push(JSON_SUBTYPE);
        self.typed(ElementType::Binary, json.as_bytes())
    }

    #[inline]
    fn text(&mut self, text: &str) -> ElementType {
        self.put(&(text.len() as u32 + 1).to_le_bytes());
        self.put(text.as_bytes());
        self.typed(ElementType::String, &[0])
    }

    #[inline]
    fn typed(&mut self, kind: ElementType, bytes: &[u8]) -> ElementType {
        self.put(bytes);
        kind
    }

    #[inline]
    fn put(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }
}
