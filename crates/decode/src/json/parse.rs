//! Payload bytes to a [`Document`]: JSON, and what gateways send in its place.

use std::mem;

use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, LinePosition, NumberAny, NumberInt, Peek};

use super::{
    document::{Document, Node, Shape},
    scan,
};
use crate::{
    builder::{MAX_DECODED_BYTES, too_large},
    field::{Buffer, Kind, Place},
};

/// MongoDB allows 100 levels, of which its own wrappers take some.
const MAX_DEPTH: usize = 64;
const MAX_VALUES: usize = 1 << 20;
/// Follows the payload, so that reading a whole word at its last token needs no special case.
const PADDING: &str = "\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
/// How C, Python, JavaScript and Microsoft's runtimes print what is not a number. Longer spellings come first.
const NOT_FINITE: [&str; 10] =
    ["infinity", "inf", "nan(ind)", "nan(snan)", "nanq", "nan", "1.#inf", "1.#ind", "1.#qnan", "1.#snan"];

/// Copies the payload to `buffer`, and returns its place without a byte-order mark, outer white space or trailing NULs.
#[inline]
pub(super) fn load(payload: &[u8], buffer: &mut Buffer) -> Result<Place, String> {
    if payload.len() > MAX_DECODED_BYTES {
        return Err(too_large());
    }
    let text = str::from_utf8(payload).map_err(|error| {
        let at = error.valid_up_to();
        format!("not UTF-8 text: 0x{:02x} at {}", payload[at], place(payload, at))
    })?;
    let end = trimmed_len(payload);
    let text = &text[..end];
    let start = end - text.strip_prefix('\u{feff}').unwrap_or(text).trim_ascii_start().len();
    if start == end {
        return Err("the payload is empty".to_owned());
    }
    let copy = buffer.push(text);
    buffer.push(PADDING);
    Ok(copy.part(start..end))
}

/// `json` is what [`load`] has just returned for `payload`.
pub(super) fn parse(payload: &[u8], json: Place, document: &mut Document, buffer: &mut Buffer) -> Result<(), String> {
    document.nodes.clear();
    document.unescaped.clear();
    let mut parser = Parser { bytes: buffer.0.as_bytes(), end: json.range().end, document };
    let Err(Fault { problem, at }) = parser.whole(json.range().start) else {
        buffer.push(&document.unescaped);
        return Ok(());
    };
    if is_bare_text(&buffer[json]) {
        document.nodes.clear();
        document.nodes.push(Node { key: Place::default(), text: json, shape: Shape::Value(Kind::Text) });
        return Ok(());
    }
    let problem = match problem {
        Problem::Syntax(_) if at >= json.range().end => "invalid JSON: it ends too soon".to_owned(),
        Problem::Syntax(error) => format!("invalid JSON: {error}"),
        Problem::TooDeep => format!("JSON nested deeper than the limit of {MAX_DEPTH} levels"),
        Problem::TooMany => format!("more values than the limit of {MAX_VALUES}"),
    };
    Err(format!("{problem} at {}", place(payload, at + trimmed_len(payload) - json.range().end)))
}

#[inline]
fn trimmed_len(payload: &[u8]) -> usize {
    payload.iter().rposition(|&byte| byte != 0 && !byte.is_ascii_whitespace()).map_or(0, |last| last + 1)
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

struct Fault {
    problem: Problem,
    at: usize,
}

enum Problem {
    Syntax(JiterErrorType),
    TooDeep,
    TooMany,
}

impl Fault {
    fn syntax(error: JsonErrorType, at: usize) -> Self {
        Self { problem: Problem::Syntax(JiterErrorType::JsonError(error)), at }
    }

    /// `start` is where jiter began to read.
    fn of_token(error: JiterError, start: usize) -> Self {
        Self { problem: Problem::Syntax(error.error_type), at: start + error.index }
    }
}

/// Each method takes the position of what it reads, and returns the position after it.
struct Parser<'a> {
    /// The whole buffer, with the padding.
    bytes: &'a [u8],
    /// Where the payload ends.
    end: usize,
    document: &'a mut Document,
}

impl Parser<'_> {
    fn whole(&mut self, at: usize) -> Result<(), Fault> {
        let at = self.value(Place::default(), at, 0)?;
        let (_, at) = self.peek(at);
        if at == self.end { Ok(()) } else { Err(Fault::syntax(JsonErrorType::TrailingCharacters, at)) }
    }

    /// The next byte that is not white space, and its position. The padding ends the search.
    #[inline(always)]
    fn peek(&self, mut at: usize) -> (u8, usize) {
        while self.bytes[at] <= b' ' && matches!(self.bytes[at], b' ' | b'\t' | b'\r' | b'\n') {
            at += 1;
        }
        (self.bytes[at], at)
    }

    #[inline(always)]
    fn value(&mut self, key: Place, at: usize, depth: usize) -> Result<usize, Fault> {
        let (first, at) = self.peek(at);
        if self.document.nodes.len() == MAX_VALUES {
            return Err(Fault { problem: Problem::TooMany, at });
        }
        if first == b'"' {
            let (text, end) = self.string(at)?;
            self.document.nodes.push(Node { key, text, shape: Shape::Value(Kind::Text) });
            return Ok(end);
        }
        match scan::short_number(self.bytes, at) {
            Some((kind, end)) => {
                self.document.nodes.push(Node { key, text: Place::new(at..end), shape: Shape::Value(kind) });
                Ok(end)
            }
            None if matches!(first, b'{' | b'[') => self.container(key, at, depth + 1),
            None => self.other_value(key, at),
        }
    }

    fn container(&mut self, key: Place, start: usize, depth: usize) -> Result<usize, Fault> {
        if depth > MAX_DEPTH {
            return Err(Fault { problem: Problem::TooDeep, at: start });
        }
        let node = self.document.nodes.len();
        self.document.nodes.push(Node { key, text: Place::default(), shape: Shape::Absent });
        let is_object = self.bytes[start] == b'{';
        let closer = if is_object { b'}' } else { b']' };
        let (first, mut at) = self.peek(start + 1);
        if first != closer {
            loop {
                let (key, value) = if is_object { self.key(at)? } else { (Place::default(), at) };
                let end = self.value(key, value, depth)?;
                let next;
                (next, at) = self.peek(end);
                match next {
                    b',' => at += 1,
                    _ if next == closer => break,
                    _ if is_object => return Err(Fault::syntax(JsonErrorType::ExpectedObjectCommaOrEnd, at)),
                    _ => return Err(Fault::syntax(JsonErrorType::ExpectedListCommaOrEnd, at)),
                }
            }
        }
        let end = self.document.nodes.len() as u32;
        let shape = if is_object { Shape::Object { end } } else { Shape::Array { end } };
        self.document.nodes[node] = Node { key, text: Place::new(start..at + 1), shape };
        Ok(at + 1)
    }

    /// A key and its colon.
    #[inline(always)]
    fn key(&mut self, at: usize) -> Result<(Place, usize), Fault> {
        let (key, end) = match self.peek(at) {
            (b'"', at) => self.string(at)?,
            (_, at) => return Err(Fault::syntax(JsonErrorType::KeyMustBeAString, at)),
        };
        match self.peek(end) {
            (b':', at) => Ok((key, at + 1)),
            (_, at) => Err(Fault::syntax(JsonErrorType::ExpectedColon, at)),
        }
    }

    #[inline(always)]
    fn string(&mut self, at: usize) -> Result<(Place, usize), Fault> {
        match scan::plain_string_end(self.bytes, at + 1) {
            Some(end) => Ok((Place::new(at + 1..end), end + 1)),
            None => self.escaped_string(at),
        }
    }

    /// The content is placed where it will be once `unescaped` has been appended to the buffer.
    #[cold]
    fn escaped_string(&mut self, at: usize) -> Result<(Place, usize), Fault> {
        let Document { unescaped, tape, .. } = self.document;
        let mut jiter = Jiter::with_tape(&self.bytes[at..self.end], mem::take(tape));
        let start = self.bytes.len() + unescaped.len();
        unescaped.push_str(jiter.known_str().map_err(|error| Fault::of_token(error, at))?);
        let end = at + jiter.current_index();
        *tape = jiter.into_tape();
        Ok((Place::new(start..self.bytes.len() + unescaped.len()), end))
    }

    #[inline(never)]
    fn other_value(&mut self, key: Place, at: usize) -> Result<usize, Fault> {
        let rest = &self.bytes[at..self.end];
        let mut jiter = Jiter::new(rest);
        let shape = match Peek::new(self.bytes[at]) {
            peek @ (Peek::True | Peek::False) => jiter.known_bool(peek).map(|value| Shape::Value(Kind::Bool(value))),
            Peek::Null => jiter.known_null().map(|()| Shape::Absent),
            _ => jiter.next_number().map(|number| match number {
                NumberAny::Int(NumberInt::Int(value)) => Shape::Value(Kind::Int(value)),
                NumberAny::Float(value) if value.is_finite() => Shape::Value(Kind::Float(value)),
                NumberAny::Float(_) => Shape::Overflow,
            }),
        };
        let (shape, length) = match shape {
            Ok(shape) => (shape, jiter.current_index()),
            Err(error) => unusual_number(rest).ok_or_else(|| Fault::of_token(error, at))?,
        };
        self.document.nodes.push(Node { key, text: Place::new(at..at + length), shape });
        Ok(at + length)
    }
}

/// What jiter refuses, with its length: `nan` in its many spellings, and integers beyond 64 bits.
fn unusual_number(bytes: &[u8]) -> Option<(Shape, usize)> {
    let sign = usize::from(matches!(bytes.first()?, b'-' | b'+'));
    let rest = &bytes[sign..];
    let is_next = |word: &&str| rest.get(..word.len()).is_some_and(|next| next.eq_ignore_ascii_case(word.as_bytes()));
    if let Some(word) = NOT_FINITE.into_iter().find(is_next) {
        // `printf` pads some to the precision, as in `1.#INF00`.
        let zeros = rest[word.len()..].iter().take_while(|&&byte| byte == b'0' && word.starts_with('1')).count();
        return Some((Shape::Absent, sign + word.len() + zeros));
    }
    let digits = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
    (digits >= 19 && bytes[0] != b'+' && rest[0] != b'0').then_some((Shape::Value(Kind::Json), sign + digits))
}
