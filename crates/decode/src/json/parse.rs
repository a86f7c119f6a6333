//! Payload bytes to a [`Document`]: JSON, and what gateways send in its place.

use std::mem;

use jiter::{Jiter, JiterError, LinePosition, NumberAny, NumberInt, Peek};

use super::document::{Document, Node, Shape};
use crate::{
    builder::{MAX_DECODED_BYTES, too_large},
    field::{Buffer, Kind, Place},
};

/// MongoDB allows 100 levels, of which its own wrappers take some.
const MAX_DEPTH: usize = 64;
const MAX_VALUES: usize = 1 << 20;
/// How C, Python, JavaScript and Microsoft's runtimes print what is not a number. Longer spellings come first.
const NOT_FINITE: [&str; 10] =
    ["infinity", "inf", "nan(ind)", "nan(snan)", "nanq", "nan", "1.#inf", "1.#ind", "1.#qnan", "1.#snan"];

pub(super) fn parse(payload: &[u8], document: &mut Document, buffer: &mut Buffer) -> Result<(), String> {
    if payload.len() > MAX_DECODED_BYTES {
        return Err(too_large());
    }
    let text = str::from_utf8(payload).map_err(|error| {
        let at = error.valid_up_to();
        format!("not UTF-8 text: 0x{:02x} at {}", payload[at], place(payload, at))
    })?;
    let text = text.trim_end_matches(['\0', ' ', '\t', '\r', '\n']);
    let start = text.len() - text.strip_prefix('\u{feff}').unwrap_or(text).trim_ascii_start().len();
    if start == text.len() {
        return Err("the payload is empty".to_owned());
    }
    document.nodes.clear();
    let mut parser = Parser {
        jiter: Jiter::with_tape(&payload[start..text.len()], mem::take(&mut document.tape)),
        skipped: start,
        text,
        place: buffer.push(text),
        nodes: &mut document.nodes,
        buffer,
    };
    let result = parser.whole();
    let whole = parser.place.part(start..text.len());
    document.tape = parser.jiter.into_tape();
    match result {
        Ok(()) => Ok(()),
        Err(_) if is_bare_text(&text[start..]) => {
            document.nodes.clear();
            document.nodes.push(Node { key: Place::default(), text: whole, shape: Shape::Value(Kind::Text) });
            Ok(())
        }
        Err(Fault::Syntax(error)) => {
            Err(format!("invalid JSON: {} at {}", error.error_type, place(payload, parser.skipped + error.index)))
        }
        Err(Fault::TooDeep(at)) => {
            Err(format!("JSON nested deeper than the limit of {MAX_DEPTH} levels at {}", place(payload, at)))
        }
        Err(Fault::TooMany) => Err(format!("more values than the limit of {MAX_VALUES}; send the message in parts")),
    }
}

/// Whether `text` is a value such as `ON`, rather than binary data or JSON that has lost its start or end.
fn is_bare_text(text: &str) -> bool {
    let is_json = text.starts_with(['{', '[', '"']) || text.contains("\":") || text.ends_with('}');
    let is_array_end = text.ends_with(']') && !text.contains('[');
    !is_json && !is_array_end && !text.contains(|character: char| character.is_control() && !character.is_whitespace())
}

fn place(payload: &[u8], at: usize) -> String {
    format!("{} (byte {at})", LinePosition::find(payload, at))
}

enum Fault {
    Syntax(JiterError),
    TooDeep(usize),
    TooMany,
}

impl From<JiterError> for Fault {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

struct Parser<'a> {
    jiter: Jiter<'a>,
    /// How much of `text` lies before what `jiter` was given.
    skipped: usize,
    text: &'a str,
    /// Where `buffer` has its copy of `text`.
    place: Place,
    nodes: &'a mut Vec<Node>,
    buffer: &'a mut Buffer,
}

impl Parser<'_> {
    fn whole(&mut self) -> Result<(), Fault> {
        let peek = self.jiter.peek()?;
        self.value(Place::default(), peek, 0)?;
        Ok(self.jiter.finish()?)
    }

    #[inline(always)]
    fn value(&mut self, key: Place, peek: Peek, depth: usize) -> Result<(), Fault> {
        if self.nodes.len() == MAX_VALUES {
            return Err(Fault::TooMany);
        }
        let start = self.at();
        let shape = match peek {
            Peek::Object | Peek::Array => return self.container(key, peek, depth + 1),
            Peek::String => {
                let text = locate(self.jiter.known_str()?, self.text, self.place, self.buffer);
                self.nodes.push(Node { key, text, shape: Shape::Value(Kind::Text) });
                return Ok(());
            }
            Peek::True | Peek::False => self.jiter.known_bool(peek).map(|value| Shape::Value(Kind::Bool(value))),
            Peek::Null => self.jiter.known_null().map(|()| Shape::Absent),
            _ => self.jiter.known_number(peek).map(|number| match number {
                NumberAny::Int(NumberInt::Int(value)) => Shape::Value(Kind::Int(value)),
                NumberAny::Float(value) if value.is_finite() => Shape::Value(Kind::Float(value)),
                NumberAny::Float(_) => Shape::Overflow,
            }),
        };
        let shape = shape.or_else(|error| self.unusual_number(start, error))?;
        self.nodes.push(Node { key, text: self.place.part(start..self.at()), shape });
        Ok(())
    }

    fn container(&mut self, key: Place, peek: Peek, depth: usize) -> Result<(), Fault> {
        let (start, node) = (self.at(), self.nodes.len());
        if depth > MAX_DEPTH {
            return Err(Fault::TooDeep(start));
        }
        self.nodes.push(Node { key, text: Place::default(), shape: Shape::Absent });
        let shape = if peek == Peek::Object {
            let mut next = self.jiter.known_object()?;
            while let Some(key) = next {
                let key = locate(key, self.text, self.place, self.buffer);
                let peek = self.jiter.peek()?;
                self.value(key, peek, depth)?;
                next = self.jiter.next_key()?;
            }
            Shape::Object { end: self.nodes.len() as u32 }
        } else {
            let mut next = self.jiter.known_array()?;
            while let Some(peek) = next {
                self.value(Place::default(), peek, depth)?;
                next = self.jiter.array_step()?;
            }
            Shape::Array { end: self.nodes.len() as u32 }
        };
        self.nodes[node] = Node { key, text: self.place.part(start..self.at()), shape };
        Ok(())
    }

    /// Steps over what jiter refuses: `nan` in its many spellings, and integers beyond 64 bits.
    #[cold]
    fn unusual_number(&mut self, start: usize, error: JiterError) -> Result<Shape, JiterError> {
        let rest = &self.text.as_bytes()[start..];
        let sign = usize::from(matches!(rest.first(), Some(b'-' | b'+')));
        let count = |from: usize, wanted: fn(&u8) -> bool| rest[from..].iter().take_while(|byte| wanted(byte)).count();
        let is_next = |word: &str| {
            rest.get(sign..sign + word.len()).is_some_and(|next| next.eq_ignore_ascii_case(word.as_bytes()))
        };
        let digits = count(sign, u8::is_ascii_digit);
        let (length, shape) = match NOT_FINITE.into_iter().find(|word| is_next(word)) {
            // `printf` pads these to the precision, as in `1.#INF00`.
            Some(word) if word.starts_with('1') => {
                (word.len() + count(sign + word.len(), |&byte| byte == b'0'), Shape::Absent)
            }
            Some(word) => (word.len(), Shape::Absent),
            None if digits >= 19 && rest[0] != b'+' && rest[sign] != b'0' => (digits, Shape::Value(Kind::Json)),
            None => return Err(error),
        };
        self.skipped = start + sign + length;
        let tape = mem::replace(&mut self.jiter, Jiter::new(&[])).into_tape();
        self.jiter = Jiter::with_tape(&rest[sign + length..], tape);
        Ok(shape)
    }

    #[inline]
    fn at(&self) -> usize {
        self.skipped + self.jiter.current_index()
    }
}

/// Where `buffer` has `string`: within its copy of `text` at `place`, unless jiter had to unescape it.
#[inline]
fn locate(string: &str, text: &str, place: Place, buffer: &mut Buffer) -> Place {
    let start = string.as_ptr().addr().wrapping_sub(text.as_ptr().addr());
    if start < text.len() { place.part(start..start + string.len()) } else { buffer.push(string) }
}
