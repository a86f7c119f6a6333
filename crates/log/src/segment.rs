//! A segment is a file of frames after a one-page header, named by its first offset.

use bytes::{Buf, BufMut, TryGetError};
use ropeway_core::Time;

use crate::{
    block::{Block, Blocks},
    envelope::Magic,
    frame::Marker,
    partition::PerPartition,
};

pub const MAGIC: &Magic = b"ROPEWSEG";

pub fn segment_name(first: u64) -> String {
    format!("{first:020}.segment")
}

pub fn index_name(first: u64) -> String {
    format!("{first:020}.index")
}

/// The first offset in a segment's or index's name.
pub fn parse_name(name: &str) -> Option<u64> {
    let first = name.split_once('.')?.0.parse().ok()?;
    (name == segment_name(first) || name == index_name(first)).then_some(first)
}

/// What stays in memory about a segment: about a kilobyte, however many frames it has.
#[derive(Clone, Debug, Default)]
pub struct Segment {
    pub first: u64,
    /// One past its last offset.
    pub end: u64,
    /// Of the file up to the end of its last frame, in whole pages.
    pub length: u64,
    pub extents: PerPartition<Extent>,
    /// Only until they are in the index file.
    pub blocks: Option<Box<Blocks>>,
}

/// One partition's share of a segment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    /// One past its last offset, or zero.
    pub end: u64,
    pub messages: u32,
    pub blocks: u32,
}

impl Segment {
    pub fn new(first: u64) -> Self {
        Self { first, end: first, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.end == self.first
    }

    pub fn add(&mut self, blocks: impl IntoIterator<Item = Block>) {
        let kept = self.blocks.get_or_insert_default();
        for block in blocks {
            let extent = &mut self.extents[usize::from(block.partition)];
            extent.end = block.end;
            extent.messages += u32::from(block.messages);
            extent.blocks += 1;
            self.end = self.end.max(block.end);
            self.length = self.length.max(block.bytes().end.next_multiple_of(crate::disk::PAGE) as u64);
            kept[usize::from(block.partition)].push(block);
        }
    }

    pub fn block_count(&self) -> usize {
        self.extents.iter().map(|extent| extent.blocks as usize).sum()
    }

    /// A partition with nothing here holds nothing back, wherever its cursor is.
    pub fn is_finished_by(&self, cursors: &PerPartition<u64>) -> bool {
        self.extents.iter().zip(cursors).all(|(extent, &cursor)| extent.end <= cursor)
    }
}

/// Chosen when a log is created, and repeated in every segment header and state file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Appears in the partitions' names.
    pub name: u64,
    /// Never leaves the directory.
    secret: u64,
    pub created: Time,
}

impl Identity {
    pub fn random() -> Self {
        use std::hash::{BuildHasher, RandomState};
        // The standard library keys these hashers from the operating system's random source.
        let created = Time::now();
        let random = || RandomState::new().hash_one(created);
        Self { name: random(), secret: random(), created }
    }

    pub fn marker(&self, segment: u64) -> Marker {
        (self.secret ^ segment).to_le_bytes()
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.name);
        out.put_u64_le(self.secret);
        out.put_i64_le(self.created.0);
    }

    pub fn decode(body: &mut &[u8]) -> Result<Self, TryGetError> {
        Ok(Self { name: body.try_get_u64_le()?, secret: body.try_get_u64_le()?, created: Time(body.try_get_i64_le()?) })
    }
}

/// How far the log has been synced. Written down elsewhere, it tells damage from a torn tail, and names a missing file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    /// The first offset of the last segment with records.
    pub segment: u64,
    pub end: u64,
}

impl Head {
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.segment);
        out.put_u64_le(self.end);
    }

    pub fn decode(body: &mut &[u8]) -> Result<Self, TryGetError> {
        Ok(Self { segment: body.try_get_u64_le()?, end: body.try_get_u64_le()? })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub identity: Identity,
    pub first: u64,
    /// Where the log ended when this segment was started.
    pub previous: Head,
}

impl Header {
    pub fn encode(&self) -> Vec<u8> {
        let mut body = Vec::new();
        self.identity.encode(&mut body);
        body.put_u64_le(self.first);
        self.previous.encode(&mut body);
        crate::envelope::wrap(MAGIC, &body)
    }

    pub fn decode(mut body: &[u8]) -> Result<Self, TryGetError> {
        let body = &mut body;
        Ok(Self { identity: Identity::decode(body)?, first: body.try_get_u64_le()?, previous: Head::decode(body)? })
    }
}
