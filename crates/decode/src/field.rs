//! A value on its way from a message to a reading. Its text lies in one buffer per message, so it is `Copy`.

use std::ops::{Index, Range};

use ropeway_core::Value;

use crate::{names::NameId, rules::RuleId};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Field {
    pub name: NameId,
    /// How settings such as `time` and `device` find the field.
    pub rule: RuleId,
    pub kind: Kind,
    /// A string's content, or any other value as it was written.
    pub text: Place,
}

/// A word-sized tag lets this be copied as two words; a byte leaves odd pieces that stall the CPU.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u64)]
pub(crate) enum Kind {
    Bool(bool),
    Int(i64),
    Float(f64),
    Text,
    Json,
}

impl Field {
    #[inline(always)]
    pub fn value<'a>(&self, buffer: &'a Buffer) -> Value<'a> {
        match self.kind {
            Kind::Bool(value) => Value::Bool(value),
            Kind::Int(value) => Value::Int(value),
            Kind::Float(value) => Value::Float(value),
            Kind::Text => Value::Text(&buffer[self.text]),
            Kind::Json => Value::Json(&buffer[self.text]),
        }
    }
}

/// A range in a [`Buffer`]. The limit on a message's decoded size keeps it within `u32`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Place {
    start: u32,
    end: u32,
}

impl Place {
    #[inline]
    pub fn new(range: Range<usize>) -> Self {
        Self { start: range.start as u32, end: range.end as u32 }
    }

    #[inline]
    pub fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    #[inline]
    pub fn len(self) -> usize {
        (self.end - self.start) as usize
    }

    /// A part of this place, counted from its start.
    #[inline]
    pub fn part(self, range: Range<usize>) -> Self {
        Self { start: self.start + range.start as u32, end: self.start + range.end as u32 }
    }
}

/// All the text of one message: topic, payload, and whatever had to be rewritten.
#[derive(Debug, Default)]
pub(crate) struct Buffer(pub String);

impl Buffer {
    #[inline]
    pub fn push(&mut self, text: &str) -> Place {
        let start = self.0.len();
        self.0.push_str(text);
        Place::new(start..self.0.len())
    }

    #[inline]
    pub fn bytes(&self, place: Place) -> &[u8] {
        &self.0.as_bytes()[place.range()]
    }
}

impl Index<Place> for Buffer {
    type Output = str;

    #[inline]
    fn index(&self, place: Place) -> &str {
        &self.0[place.range()]
    }
}

/// A sender's text as a reason shows it: quoted, short, and with control characters escaped.
pub(crate) fn quoted(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(80)];
    format!("{shown:?}{}", if shown.len() < text.len() { "…" } else { "" })
}

/// A decimal number, in any notation, times `10^shift`: the whole part, and whether that is all of it.
pub(crate) fn scaled_decimal(text: &str, shift: i32) -> Option<(i128, bool)> {
    let (mantissa, exponent) = match text.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => (mantissa, exponent.parse::<i16>().ok()?),
        None => (text, 0),
    };
    let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    if whole.is_empty() && fraction.is_empty() {
        return None;
    }
    let mut whole_digits = whole.len() as i64 + i64::from(exponent) + i64::from(shift);
    let (mut value, mut exact) = (0_i128, true);
    for byte in whole.bytes().chain(fraction.bytes()) {
        let digit = char::from(byte).to_digit(10)?;
        if whole_digits > 0 {
            value = value.checked_mul(10)?.checked_add(digit.into())?;
            whole_digits -= 1;
        } else {
            exact &= digit == 0;
        }
    }
    value = value.checked_mul(10_i128.checked_pow(whole_digits.max(0) as u32)?)?;
    Some((if mantissa.starts_with('-') { -value } else { value }, exact))
}
