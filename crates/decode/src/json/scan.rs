//! The tokens that make up nearly all telemetry, read eight bytes at a time: plain strings and short decimals.
//!
//! Each function declines whatever else it meets, valid or not, and leaves that to jiter.

use crate::field::Kind;

const ONES: u64 = u64::from_ne_bytes([1; 8]);
const POWERS_OF_TEN: [u64; 16] = {
    let (mut powers, mut index) = ([1; 16], 1);
    while index < powers.len() {
        powers[index] = powers[index - 1] * 10;
        index += 1;
    }
    powers
};
/// An integer of this many digits is exact as a float, so dividing it by a power of ten rounds correctly.
const MAX_DIGITS: usize = 15;

/// The closing quote of a string whose content starts at `at` and has no escape.
#[inline(always)]
pub(super) fn plain_string_end(bytes: &[u8], mut at: usize) -> Option<usize> {
    loop {
        let word = word(bytes, at)?;
        let below = |word: u64, limit: u8| word.wrapping_sub(ONES * u64::from(limit)) & !word;
        let equal = |byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
        let stops = (equal(b'"') | equal(b'\\') | below(word, b' ')) & (ONES * 0x80);
        if stops != 0 {
            let end = at + stops.trailing_zeros() as usize / 8;
            return (bytes[end] == b'"').then_some(end);
        }
        at += 8;
    }
}

/// A number of up to 15 digits with no exponent, and where it ends.
#[inline(always)]
pub(super) fn short_number(bytes: &[u8], start: usize) -> Option<(Kind, usize)> {
    let negative = *bytes.get(start)? == b'-';
    let first = start + usize::from(negative);
    let (whole, whole_digits) = digits(bytes, first)?;
    let end = first + whole_digits;
    if whole_digits > 1 && bytes[first] == b'0' {
        return None;
    }
    match *bytes.get(end)? {
        b'.' => {
            let (fraction, decimals) = digits(bytes, end + 1)?;
            let end = end + 1 + decimals;
            if whole_digits + decimals > MAX_DIGITS || matches!(bytes.get(end)?, b'e' | b'E') {
                return None;
            }
            let scale = POWERS_OF_TEN[decimals];
            let magnitude = (whole * scale + fraction) as i64 as f64 / scale as i64 as f64;
            Some((Kind::Float(f64::from_bits(magnitude.to_bits() | u64::from(negative) << 63)), end))
        }
        b'e' | b'E' => None,
        _ => Some((Kind::Int(if negative { -(whole as i64) } else { whole as i64 }), end)),
    }
}

#[inline(always)]
pub(super) fn boolean(bytes: &[u8], at: usize) -> Option<(Kind, usize)> {
    match bytes.get(at..)? {
        [b't', b'r', b'u', b'e', ..] => Some((Kind::Bool(true), at + 4)),
        [b'f', b'a', b'l', b's', b'e', ..] => Some((Kind::Bool(false), at + 5)),
        _ => None,
    }
}

/// The value and length of a run of 1 to 15 digits.
#[inline(always)]
fn digits(bytes: &[u8], at: usize) -> Option<(u64, usize)> {
    let (high, count) = leading_digits(word(bytes, at)?);
    if count < 8 {
        return (count > 0).then_some((high, count));
    }
    let (low, more) = leading_digits(word(bytes, at + 8)?);
    (more < 8).then(|| (high * POWERS_OF_TEN[more] + low, 8 + more))
}

#[inline(always)]
fn leading_digits(word: u64) -> (u64, usize) {
    let values = word ^ (ONES * u64::from(b'0'));
    let others = (values.wrapping_add(ONES * (0x80 - 10)) | values) & (ONES * 0x80);
    let count = others.trailing_zeros() / 8;
    // Shifting the other bytes out leaves leading zeros. Neighbours then merge: into pairs, fours and all eight.
    let value = values.unbounded_shl(64 - 8 * count);
    let value = (value.wrapping_mul(10 << 8 | 1) >> 8) & 0x00ff_00ff_00ff_00ff;
    let value = (value.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_ffff_0000_ffff;
    (value.wrapping_mul(10_000 << 32 | 1) >> 32, count as usize)
}

#[inline(always)]
fn word(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_le_bytes(bytes.get(at..at + 8)?.try_into().ok()?))
}
