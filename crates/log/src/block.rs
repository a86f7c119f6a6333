//! A block is a run of one partition's records, and the unit of checksums, reading and loss.

use std::ops::Range;

use bytes::{Buf, BufMut};
use ropeway_core::Time;

use crate::partition::{PARTITIONS, PerPartition};

/// A block's entry in its frame's directory and in its segment's index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Block {
    /// The first record's offset.
    pub first: u64,
    /// One past the last record's offset. Other partitions have the offsets in between that this block lacks.
    pub end: u64,
    /// Of the first record.
    pub arrival: Time,
    /// In the segment file.
    pub position: u32,
    /// Zero stands for whatever this partition had in an unreadable part of the file.
    pub length: u32,
    pub checksum: u32,
    /// Records other than control entries.
    pub messages: u16,
    pub partition: u8,
}

/// One segment's blocks, each partition's in order.
pub type Blocks = PerPartition<Vec<Block>>;

impl Block {
    pub const ENTRY_BYTES: usize = 39;

    /// Nothing tells which partitions had records among `offsets`, so each is given a lost block.
    pub fn lost(offsets: Range<u64>, position: u32) -> impl Iterator<Item = Self> {
        let lost = Self { first: offsets.start, end: offsets.end, position, ..Self::default() };
        (0..PARTITIONS as u8).map(move |partition| Self { partition, ..lost })
    }

    pub fn is_lost(&self) -> bool {
        self.length == 0
    }

    pub fn bytes(&self) -> Range<usize> {
        self.position as usize..self.position as usize + self.length as usize
    }

    /// The part of one partition's `blocks` that `cursor` has not passed.
    pub fn unfinished(blocks: &[Self], cursor: u64) -> &[Self] {
        &blocks[blocks.partition_point(|block| block.end <= cursor)..]
    }

    pub fn encode(&self, out: &mut impl BufMut) {
        out.put_u64_le(self.first);
        out.put_u64_le(self.end);
        out.put_i64_le(self.arrival.0);
        out.put_u32_le(self.position);
        out.put_u32_le(self.length);
        out.put_u32_le(self.checksum);
        out.put_u16_le(self.messages);
        out.put_u8(self.partition);
    }

    pub fn decode_all(entries: &[u8]) -> Vec<Self> {
        let decode = |mut entry: &[u8]| Self {
            first: entry.get_u64_le(),
            end: entry.get_u64_le(),
            arrival: Time(entry.get_i64_le()),
            position: entry.get_u32_le(),
            length: entry.get_u32_le(),
            checksum: entry.get_u32_le(),
            messages: entry.get_u16_le(),
            partition: entry.get_u8() % PARTITIONS as u8,
        };
        entries.chunks_exact(Self::ENTRY_BYTES).map(decode).collect()
    }
}
