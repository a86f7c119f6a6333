//! How every file starts: `magic [8] | checksum u32 | version u32 | length u32 | body`. No later version may change
//! this much, so that a newer file can be told from a damaged one.

use bytes::{Buf, BufMut};

pub const VERSION: u32 = 1;
pub const OVERHEAD: usize = 20;

pub type Magic = [u8; 8];

/// A file is intact, and has this later version.
#[derive(Debug)]
pub struct Newer(pub u32);

pub fn wrap(magic: &Magic, body: &[u8]) -> Vec<u8> {
    let mut checked = Vec::new();
    checked.put_u32_le(VERSION);
    checked.put_u32_le(body.len() as u32);
    checked.put_slice(body);
    [magic.as_slice(), &crc32fast::hash(&checked).to_le_bytes(), &checked].concat()
}

/// The body, or `None` if it is damaged.
pub fn unwrap<'a>(magic: &Magic, bytes: &'a [u8]) -> Result<Option<&'a [u8]>, Newer> {
    match verified(magic, bytes) {
        Some((version, _)) if version > VERSION => Err(Newer(version)),
        found => Ok(found.map(|(_, body)| body)),
    }
}

fn verified<'a>(magic: &Magic, bytes: &'a [u8]) -> Option<(u32, &'a [u8])> {
    let mut rest = bytes.strip_prefix(magic)?;
    let checksum = rest.try_get_u32_le().ok()?;
    let checked = rest;
    let version = rest.try_get_u32_le().ok()?;
    let body = rest.try_get_u32_le().ok().and_then(|length| rest.get(..length as usize))?;
    (crc32fast::hash(&checked[..8 + body.len()]) == checksum).then_some((version, body))
}
