//! The shortcut for a message that differs from an earlier one of its stream only in its values, as most do.
//!
//! A precedent is that earlier payload with its fields cut out. If a new message has the same bytes between its values,
//! it has the same structure and names, and only the values need reading. This is only a cache: it gives the same
//! fields as parsing and flattening would, or declines.

use super::scan;
use crate::field::{Buffer, Field, Kind, Place};

/// Small enough that neither a precedent nor a message that follows it can come near a limit.
const MAX_BYTES: usize = 256 << 10;
/// A stream whose messages all differ should not pay for learning each of them.
const MISSES_PER_LESSON: u32 = 16;
const STEP_BYTES: usize = size_of::<u128>();

/// One for each stream that has had a message.
#[derive(Debug, Default)]
pub(super) struct Precedents {
    streams: Vec<Precedent>,
    size_bytes: usize,
}

#[derive(Debug, Default)]
struct Precedent {
    steps: Vec<Step>,
    misses: u32,
}

/// Up to 16 bytes that must be the same, and the field that follows them.
#[derive(Debug)]
struct Step {
    bytes: u128,
    mask: u128,
    length: usize,
    field: Option<Field>,
}

impl Precedents {
    /// Adds the fields of the JSON at `json`, which padding follows, if it is like the stream's precedent.
    #[inline]
    pub fn follow(&self, stream: usize, buffer: &Buffer, json: Place, fields: &mut Vec<Field>) -> bool {
        let Some(precedent) = self.streams.get(stream).filter(|_| json.len() <= MAX_BYTES) else { return false };
        let before = fields.len();
        let followed = precedent.follow(buffer.0.as_bytes(), json.range().start, fields) == Some(json.range().end);
        if !followed {
            fields.truncate(before);
        }
        followed
    }

    /// Offers the object at `json`, which was flattened into `fields` at a cost of `decoded_bytes`.
    pub fn learn(&mut self, stream: usize, buffer: &Buffer, json: Place, fields: &[Field], decoded_bytes: usize) {
        self.streams.resize_with(self.streams.len().max(stream + 1), Precedent::default);
        let precedent = &mut self.streams[stream];
        let is_due = precedent.misses == 0;
        precedent.misses = (precedent.misses + 1) % MISSES_PER_LESSON;
        let bytes = buffer.0.as_bytes();
        // Arrays and strings with escapes were rewritten elsewhere in the buffer, and `1e999` is text without quotes.
        let is_in_place = |field: &Field| {
            let text = field.text.range();
            text.end < json.range().end && (field.kind != Kind::Text || bytes[text.end] == b'"')
        };
        if !is_due || json.len().max(decoded_bytes) > MAX_BYTES || !fields.iter().all(is_in_place) {
            return;
        }
        let capacity = precedent.steps.capacity();
        precedent.steps.clear();
        let mut at = json.range().start;
        for &field in fields {
            precedent.expect(&bytes[at..field.text.range().start], Some(field));
            at = field.text.range().end;
        }
        precedent.expect(&bytes[at..json.range().end], None);
        self.size_bytes += (precedent.steps.capacity() - capacity) * size_of::<Step>();
    }

    #[inline]
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }
}

impl Precedent {
    /// Where the likeness ends.
    fn follow(&self, bytes: &[u8], mut at: usize, fields: &mut Vec<Field>) -> Option<usize> {
        for step in &self.steps {
            if u128::from_le_bytes(*bytes.get(at..)?.first_chunk()?) & step.mask != step.bytes {
                return None;
            }
            at += step.length;
            let Some(field) = &step.field else { continue };
            let (kind, end) = match field.kind {
                Kind::Text => (Kind::Text, scan::plain_string_end(bytes, at)?),
                Kind::Bool(_) => scan::boolean(bytes, at)?,
                _ => scan::short_number(bytes, at)?,
            };
            fields.push(Field { kind, text: Place::new(at..end), ..*field });
            at = end;
        }
        Some(at)
    }

    /// `between` is never empty: it has at least a key or the closing brace.
    fn expect(&mut self, between: &[u8], field: Option<Field>) {
        let mut chunks = between.chunks(STEP_BYTES).peekable();
        while let Some(chunk) = chunks.next() {
            let mut bytes = [0; STEP_BYTES];
            bytes[..chunk.len()].copy_from_slice(chunk);
            self.steps.push(Step {
                bytes: u128::from_le_bytes(bytes),
                mask: u128::MAX >> (8 * (STEP_BYTES - chunk.len())),
                length: chunk.len(),
                field: field.filter(|_| chunks.peek().is_none()),
            });
        }
    }
}
