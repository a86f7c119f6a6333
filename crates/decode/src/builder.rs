//! Turns the fields that a format finds in one message into readings.
//!
//! For each reading a format calls [`Builder::begin`], adds fields, and passes what [`Builder::finish`] returns to
//! [`Builder::settle`]. Where two fields want one name, or a setting could mean either, the one added first wins.

use std::{mem, ops::Range};

use ropeway_core::{Collection, Decoded, Head, Interner, Record, Rejection, Time, Value};

use crate::{
    field::{Buffer, Field, Kind, Place},
    names::{Label, NameId, Names, Roots},
    rules::RuleId,
    stream::Stream,
    template::{Scope, push_bytes},
};

/// What one message may expand to. Outer fields count for each element, and an object's name for each member.
pub(crate) const MAX_DECODED_BYTES: usize = 32 << 20;
const BYTES_PER_FIELD: usize = 16;
const BYTES_PER_READING: usize = 32;

/// What outlives a message, so that the next one allocates nothing.
#[derive(Debug, Default)]
pub(crate) struct Workspace {
    pub buffer: Buffer,
    pub names: Names,
    /// The reading under construction, captures first.
    pub fields: Vec<Field>,
    clashes: Vec<(Label, Field)>,
    device: String,
    collection: String,
    /// `collection/stream` for each of the batch's collections.
    collections: Interner,
    /// The last stream with a constant collection, and that collection's number.
    last_collection: Option<(usize, u32)>,
}

impl Workspace {
    pub fn start_batch(&mut self) {
        self.names.start_batch();
        self.collections = Interner::default();
        self.last_collection = None;
    }

    #[inline]
    pub fn size_bytes(&self) -> usize {
        let text = self.buffer.0.capacity() + self.device.capacity() + self.collection.capacity();
        text + self.names.size_bytes() + (self.fields.capacity() + self.clashes.capacity()) * size_of::<Field>()
    }

    /// Frees all but what the batch still needs.
    pub fn release(&mut self) {
        *self = Self { collections: mem::take(&mut self.collections), ..Self::default() };
    }
}

pub(crate) struct Builder<'a> {
    pub stream: &'a Stream,
    pub record: &'a Record<'a>,
    pub work: &'a mut Workspace,
    pub roots: Roots,
    out: &'a mut Decoded,
    topic: Place,
    topic_captures: usize,
    captures: usize,
    key: Option<Place>,
    spent_bytes: usize,
    readings_before: usize,
    mistyped: u64,
    failed_parts: Vec<u32>,
    first_failure: Option<(u32, String)>,
    parts: u32,
}

impl<'a> Builder<'a> {
    #[inline]
    pub fn new(
        stream: &'a Stream,
        record: &'a Record<'a>,
        topic: &str,
        captures: &[Range<usize>],
        work: &'a mut Workspace,
        out: &'a mut Decoded,
    ) -> Self {
        work.buffer.0.clear();
        work.fields.clear();
        let mut builder = Self {
            stream,
            record,
            roots: work.names.roots(stream),
            topic: work.buffer.push(topic),
            work,
            topic_captures: captures.len(),
            captures: 0,
            key: None,
            spent_bytes: 0,
            readings_before: out.readings.len(),
            out,
            mistyped: 0,
            failed_parts: Vec::new(),
            first_failure: None,
            parts: 0,
        };
        for (name, range) in stream.captures.iter().zip(captures) {
            builder.capture(name, builder.topic.part(range.clone()));
        }
        builder
    }

    /// Starts a reading that has only the topic's captures. `key` is its key in an object that is split.
    #[inline]
    pub fn begin(&mut self, key: Option<Place>) {
        self.work.fields.truncate(self.topic_captures);
        self.captures = self.topic_captures;
        self.key = key;
    }

    /// Adds a capture, before any field.
    #[inline]
    pub fn capture(&mut self, name: &str, text: Place) {
        let name = self.fixed_name(self.roots.captures, name);
        self.work.fields.push(Field { name, rule: self.work.names.get(name).rule, kind: Kind::Text, text });
        self.captures += 1;
    }

    /// The name of a key in the message.
    #[inline(always)]
    pub fn name(&mut self, parent: NameId, key: Place) -> Result<NameId, String> {
        let name = self.work.names.child(self.stream, parent, &self.work.buffer.0, key.range());
        self.spend(BYTES_PER_FIELD + self.work.names.get(name).length as usize)?;
        Ok(name)
    }

    /// The name of a key that the format supplies.
    pub fn fixed_name(&mut self, parent: NameId, key: &str) -> NameId {
        self.work.names.child(self.stream, parent, key, 0..key.len())
    }

    /// Whether a field of this name would be stored, or looked at by some setting.
    #[inline]
    pub fn wants(&self, name: NameId) -> bool {
        let name = self.work.names.get(name);
        name.label.is_some() || name.rule != RuleId::NONE
    }

    #[inline(always)]
    pub fn add(&mut self, name: NameId, kind: Kind, text: Place) {
        if self.wants(name) {
            self.spent_bytes += text.len();
            self.work.fields.push(Field { name, rule: self.work.names.get(name).rule, kind, text });
        }
    }

    /// Those added since [`Builder::begin`].
    pub fn fields(&self) -> &[Field] {
        &self.work.fields[self.captures..]
    }

    pub fn spent_bytes(&self) -> usize {
        self.spent_bytes
    }

    /// Moves the fields added since [`Builder::begin`] to `fields`, for [`Builder::add_all`].
    pub fn set_aside(&mut self, fields: &mut Vec<Field>) {
        fields.clear();
        fields.extend(self.work.fields.drain(self.captures..));
    }

    #[inline]
    pub fn add_all(&mut self, fields: &[Field]) -> Result<(), String> {
        if fields.is_empty() {
            return Ok(());
        }
        self.work.fields.extend_from_slice(fields);
        let size = |field: &Field| BYTES_PER_FIELD + self.work.names.get(field.name).length as usize + field.text.len();
        self.spend(fields.iter().map(size).sum())
    }

    /// Adds the reading to the batch. Without `time`, the stream's setting decides.
    pub fn finish(&mut self, part: u32, time: Option<Time>) -> Result<(), String> {
        let captured: usize = self.work.fields[..self.captures].iter().map(|field| field.text.len()).sum();
        self.spend(BYTES_PER_READING + self.captures * BYTES_PER_FIELD + captured)?;
        let (time, time_field) = match time {
            Some(time) => (time, None),
            None => self.time()?,
        };
        let (device, collection) = self.identify()?;
        if let Some(key) = self.key.filter(|_| !self.stream.device_uses_key) {
            let name = self.fixed_name(self.roots.payload, "key");
            self.add(name, Kind::Text, key);
        }
        self.push_values(time_field);
        let message = self.out.messages as u32;
        self.out.readings.push_head(Head { time, device, collection, message, part, sequence: 0 });
        Ok(())
    }

    /// Numbers, finishes and settles an element that is one reading.
    #[inline]
    pub fn finish_part(&mut self) -> Result<(), String> {
        let part = self.next_part();
        let result = self.finish(part, None);
        self.settle(part, result)
    }

    /// Numbers the next element of the message.
    #[inline]
    pub fn next_part(&mut self) -> u32 {
        self.parts += 1;
        self.parts - 1
    }

    /// Notes how an element went. An error means that the whole message is too large.
    #[inline]
    pub fn settle(&mut self, part: u32, result: Result<(), String>) -> Result<(), String> {
        if let Err(reason) = result {
            self.failed_parts.push(part);
            if self.first_failure.as_ref().is_none_or(|(first, _)| part < *first) {
                self.first_failure = Some((part, reason));
            }
        }
        self.spend(0)
    }

    /// Ends the message. After an error it has no readings.
    #[inline]
    pub fn close(mut self, result: Result<(), String>) {
        if result.is_err() {
            self.out.readings.truncate(self.readings_before);
        } else {
            self.out.mistyped += self.mistyped;
        }
        let has_readings = self.out.readings.len() > self.readings_before;
        let reason = match (result, self.first_failure) {
            (Err(reason), _) => reason,
            (Ok(()), None) => return,
            (Ok(()), Some((_, reason))) if self.parts == 1 => reason,
            (Ok(()), Some((part, reason))) => {
                format!("{} of {} elements failed; element {part}: {reason}", self.failed_parts.len(), self.parts)
            }
        };
        self.failed_parts.sort_unstable();
        self.out.rejections.push(Rejection {
            message: self.out.messages as u32,
            stream: Some(self.stream.name.clone()),
            reason,
            parts: if has_readings { self.failed_parts } else { Vec::new() },
        });
    }

    /// Counts towards the limit on the message's decoded size.
    #[inline]
    pub fn spend(&mut self, bytes: usize) -> Result<(), String> {
        self.spent_bytes += bytes;
        if self.spent_bytes > MAX_DECODED_BYTES { Err(too_large()) } else { Ok(()) }
    }

    /// The reading's time, and which field it came from.
    #[inline]
    fn time(&self) -> Result<(Time, Option<usize>), String> {
        let Some(setting) = &self.stream.time else { return Ok((self.record.arrival, None)) };
        let fields = &self.work.fields;
        let index = fields.iter().position(|field| field.rule == setting.rule).ok_or_else(|| setting.missing())?;
        Ok((setting.read(fields[index], &self.work.buffer, self.record.arrival)?, Some(index)))
    }

    /// The numbers of the reading's device and collection. Neither joins the batch unless both are valid.
    #[inline]
    fn identify(&mut self) -> Result<(u32, u32), String> {
        let Workspace { buffer, fields, device, collection, collections, last_collection, .. } = &mut *self.work;
        let (stream, readings) = (self.stream, &mut self.out.readings);
        let (captures, fields) = fields.split_at(self.captures);
        let scope = Scope { captures, key: self.key, attributes: self.record.attributes, fields, buffer };
        // Each element pays for its key and for the search among headers, whether or not it then fails.
        self.spent_bytes += self.key.map_or(0, Place::len) + scope.attributes.0.len() / 4;

        device.clear();
        let captured = captures.iter().find(|capture| capture.rule == stream.device_capture);
        let device = match (&stream.device, captured.map(|capture| capture.text).or(self.key)) {
            (Some(template), _) => {
                let rendered = template.render("device", scope, device, |_, _, _| {});
                self.spent_bytes += device.len();
                rendered.map(|()| device.as_str())?
            }
            (None, Some(place)) => &buffer[place],
            (None, None) => {
                device.push_str(&buffer[self.topic]);
                if let Some(key) = scope.attributes.key().filter(|key| !key.is_empty()) {
                    device.push('/');
                    push_bytes(key, device);
                }
                self.spent_bytes += device.len();
                device
            }
        };
        if device.is_empty() {
            return Err("the device's name is empty; check `device`".to_owned());
        }

        let collection = match *last_collection {
            Some((index, number)) if index == stream.index => number,
            _ => {
                collection.clear();
                let rendered = stream.collection.render(scope, collection);
                let length = collection.len();
                rendered.inspect_err(|_| self.spent_bytes += length)?;
                collection.extend(["/", &stream.name]);
                let number = collections.intern(collection);
                if number as usize == readings.collections.len() {
                    let name = collection[..length].into();
                    readings.collections.push(Collection { name, stream: stream.name.clone(), period: stream.period });
                }
                *last_collection = stream.collection.is_constant().then_some((stream.index, number));
                number
            }
        };
        Ok((readings.devices.intern(device), collection))
    }

    #[inline(never)]
    fn push_values(&mut self, time_field: Option<usize>) {
        let Workspace { buffer, names, fields, clashes, .. } = &mut *self.work;
        let readings = &mut self.out.readings;
        names.start_reading();
        if let Some(index) = time_field {
            // A root has no label, so the field is not stored.
            fields[index].name = self.roots.payload;
        }
        for field in fields.iter() {
            let name = names.get(field.name);
            let Some(mut label) = name.label else { continue };
            let pushed = if name.declared.is_none() {
                names.try_push(label, field.value(buffer), readings)
            } else {
                let value = typed(field, names, buffer).unwrap_or_else(|text| {
                    self.mistyped += 1;
                    label = names.suffixed(label, "text");
                    text
                });
                names.try_push(label, value, readings)
            };
            if !pushed {
                clashes.push((label, *field));
            }
        }
        // Last, so that a numbered name never displaces a field that was sent with that name.
        for (label, field) in clashes.drain(..) {
            let (Ok(value) | Err(value)) = typed(&field, names, buffer);
            names.push_repeat(label, value, readings);
        }
    }
}

/// The field's value in its declared type, or else its text.
fn typed<'a>(field: &Field, names: &Names, buffer: &'a Buffer) -> Result<Value<'a>, Value<'a>> {
    let value = field.value(buffer);
    match names.get(field.name).declared {
        None => Ok(value),
        Some(declared) => declared.convert(value, &buffer[field.text]).ok_or(Value::Text(&buffer[field.text])),
    }
}

#[cold]
pub(crate) fn too_large() -> String {
    format!("the message would decode to more than the limit of {} MiB; send it in parts", MAX_DECODED_BYTES >> 20)
}
