//! Reads documents back into a flat batch.

use bson::{RawBsonRef, RawDocument, spec::BinarySubtype};
use ropeway_core::{Head, Id, Readings, Value, store::Page};

use super::{JSON_SUBTYPE, names};
use crate::{
    Layout,
    error::{Error, Result},
};

pub struct PageBuilder {
    page: Page,
    /// A time-series collection returns fields in an order of its own, which can differ from bucket to bucket.
    sorts_fields: bool,
    json: Vec<u8>,
}

impl PageBuilder {
    pub fn new(layout: Layout) -> Self {
        Self { page: Page::default(), sorts_fields: layout == Layout::Timeseries, json: Vec::new() }
    }

    pub fn readings(&self) -> &Readings {
        &self.page.readings
    }

    pub fn take(&mut self) -> Page {
        std::mem::take(&mut self.page)
    }

    pub fn push(&mut self, document: &RawDocument) -> Result<()> {
        let readings = &mut self.page.readings;
        let (mut id, mut date, mut nanos, mut device) = (None, None, 0, None);
        let mut fields = Vec::with_capacity(16);
        for element in document {
            let (name, value) = element?;
            match (name.as_str(), value) {
                ("_id", _) => id = value.as_object_id(),
                ("time", _) => date = value.as_datetime(),
                ("_ns", _) => nanos = value.as_i32().unwrap_or(0),
                ("device", _) => device = value.as_str(),
                (_, RawBsonRef::Null) => {}
                field => fields.push(field),
            }
        }
        let (Some(id), Some(date), Some(device)) = (id, date, device) else {
            return Err(Error::new("a period holds a document with no ObjectId, time or device; remove it"));
        };
        if self.sorts_fields {
            fields.sort_unstable_by_key(|(name, _)| *name);
        }
        for (name, value) in fields {
            let name = readings.names.intern(&names::unescape(name));
            readings.push_value(name, to_value(value, &mut self.json)?);
        }
        let device = readings.devices.intern(device);
        readings.push_head(Head { time: super::time(date, nanos), device, ..Head::default() });
        self.page.ids.push(Id(id.bytes()));
        Ok(())
    }
}

fn to_value<'a>(value: RawBsonRef<'a>, json: &'a mut Vec<u8>) -> Result<Value<'a>> {
    if let Some(value) = scalar(value) {
        return Ok(value);
    }
    json.clear();
    write_json(value, json)?;
    str::from_utf8(json).map(Value::Json).map_err(|_| Error::new("a stored value is not UTF-8"))
}

fn scalar(value: RawBsonRef<'_>) -> Option<Value<'_>> {
    match value {
        RawBsonRef::Boolean(value) => Some(Value::Bool(value)),
        RawBsonRef::Int32(value) => Some(Value::Int(value.into())),
        RawBsonRef::Int64(value) => Some(Value::Int(value)),
        RawBsonRef::Double(value) if value.is_finite() => Some(Value::Float(value)),
        RawBsonRef::String(text) => Some(Value::Text(text)),
        _ => None,
    }
}

/// The server bounds the depth.
fn write_json(value: RawBsonRef<'_>, out: &mut Vec<u8>) -> Result<()> {
    let write = |value: Value<'_>, out: &mut Vec<u8>| value.write_json(out).expect("a vector takes every write");
    match value {
        RawBsonRef::Null => out.extend(b"null"),
        RawBsonRef::Document(document) => {
            out.push(b'{');
            for (index, element) in document.iter().enumerate() {
                let (name, value) = element?;
                out.extend((index > 0).then_some(b','));
                write(Value::Text(&names::unescape(name.as_str())), out);
                out.push(b':');
                write_json(value, out)?;
            }
            out.push(b'}');
        }
        RawBsonRef::Array(array) => {
            out.push(b'[');
            for (index, element) in array.into_iter().enumerate() {
                out.extend((index > 0).then_some(b','));
                write_json(element?, out)?;
            }
            out.push(b']');
        }
        RawBsonRef::Binary(binary) if binary.subtype == BinarySubtype::from(JSON_SUBTYPE) => out.extend(binary.bytes),
        RawBsonRef::Decimal128(decimal) => {
            let text = decimal.to_string();
            let is_number = !text.contains(['N', 'I']);
            write(if is_number { Value::Json(&text) } else { Value::Text(&text) }, out);
        }
        _ => match scalar(value) {
            Some(value) => write(value, out),
            // A user's update put it there.
            None => write(Value::Text(&bson::Bson::try_from(value)?.to_string()), out),
        },
    }
    Ok(())
}
