//! A frame is what one commit writes: `marker u64 | checksum u32 | block count u32 | directory | blocks`.
//!
//! The marker is secret and differs for every segment, and the checksum covers the frame's position, the count and the
//! directory. So neither a frame left in a recycled file nor bytes in a payload can pass for a frame.

use bytes::{Buf, BufMut};
use ropeway_core::{Offset, Record, RecordKind};

use crate::{
    block::Block,
    partition::{PARTITIONS, partition_of},
};

pub const HEADER_BYTES: usize = 16;

/// Only a single record makes a longer frame.
pub const MAX_FRAME_BYTES: usize = 4 << 20;

/// Only a single record makes a longer block. This is what one flipped bit can cost.
const MAX_BLOCK_BYTES: usize = 8 << 10;

pub type Marker = [u8; 8];

/// Lays out one frame: [`Self::plan`] and then [`Self::write`], given the same records.
#[derive(Default)]
pub struct FrameBuilder {
    blocks: Vec<Block>,
    /// For each record, its block and length.
    placements: Vec<(u32, u32)>,
    first: u64,
    length: usize,
}

impl FrameBuilder {
    /// Takes records, numbered from `first`, while the frame and its index entries fit in `room` bytes.
    /// Returns how many of the records' bytes it took.
    pub fn plan<'a>(&mut self, appends: impl Iterator<Item = &'a [u8]>, first: u64, room: usize) -> usize {
        self.blocks.clear();
        self.placements.clear();
        self.first = first;
        let mut open = [usize::MAX; PARTITIONS];
        let mut taken = 0;
        'full: for mut records in appends {
            while let Some((record, length)) = Record::parse(records) {
                let needed = Self::room_for(taken + length) + 2 * Block::ENTRY_BYTES * self.blocks.len();
                if needed > room || (needed > MAX_FRAME_BYTES && taken > 0) {
                    break 'full;
                }
                let offset = self.end();
                let partition = partition_of(record.topic);
                if self.blocks.get(open[partition]).is_none_or(|block| block.length as usize + length > MAX_BLOCK_BYTES)
                {
                    open[partition] = self.blocks.len();
                    let (arrival, partition) = (record.arrival, partition as u8);
                    self.blocks.push(Block { first: offset, arrival, partition, ..Block::default() });
                }
                let block = &mut self.blocks[open[partition]];
                block.end = offset + 1;
                block.length += length as u32;
                block.messages += u16::from(record.kind != RecordKind::Control);
                self.placements.push((open[partition] as u32, length as u32));
                taken += length;
                records = &records[length..];
            }
        }
        self.length = directory_end(self.blocks.len()) + taken;
        taken
    }

    /// The room that one block of `length` bytes needs.
    pub fn room_for(length: usize) -> usize {
        HEADER_BYTES + 2 * Block::ENTRY_BYTES + length
    }

    pub fn length(&self) -> usize {
        self.length
    }

    /// One past the last offset planned.
    pub fn end(&self) -> u64 {
        self.first + self.placements.len() as u64
    }

    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// Fills `frame`, which will lie at `position` in its segment.
    pub fn write<'a>(
        &mut self,
        appends: impl Iterator<Item = &'a [u8]>,
        frame: &mut [u8],
        marker: Marker,
        position: usize,
    ) {
        // A partition's blocks lie together, so that one read fetches them.
        let directory_end = directory_end(self.blocks.len());
        let mut starts = [0; PARTITIONS];
        self.blocks.iter().for_each(|block| starts[usize::from(block.partition)] += block.length as usize);
        starts.iter_mut().fold(directory_end, |start, bytes| start + std::mem::replace(bytes, start));

        let mut next = starts;
        let mut placements = self.placements.iter().zip(self.first..);
        'placed: for mut records in appends {
            while !records.is_empty() {
                let Some((&(block, length), offset)) = placements.next() else { break 'placed };
                let next = &mut next[usize::from(self.blocks[block as usize].partition)];
                let record;
                (record, records) = records.split_at(length as usize);
                let target = &mut frame[*next..*next + record.len()];
                target.copy_from_slice(record);
                Record::stamp(target, Offset(offset));
                *next += record.len();
            }
        }

        for block in &mut self.blocks {
            let start = &mut starts[usize::from(block.partition)];
            block.position = (position + *start) as u32;
            block.checksum = crc32fast::hash(&frame[*start..][..block.length as usize]);
            *start += block.length as usize;
        }
        let (mut header, checked) = frame[..directory_end].split_at_mut(HEADER_BYTES - 4);
        let mut directory = &mut *checked;
        directory.put_u32_le(self.blocks.len() as u32);
        self.blocks.iter().for_each(|block| block.encode(&mut directory));
        header.put_slice(&marker);
        header.put_u32_le(checksum(position, checked));
    }
}

/// How many bytes [`directory`] needs, if `header` can start a frame.
pub fn directory_length(header: &[u8], marker: Marker) -> Option<usize> {
    let count = header.strip_prefix(&marker)?.get(4..8)?.get_u32_le() as usize;
    (1..=MAX_FRAME_BYTES / Block::ENTRY_BYTES).contains(&count).then(|| directory_end(count))
}

/// The blocks of the frame at `position`, if its header and directory are intact.
pub fn directory(bytes: &[u8], position: usize) -> Option<Vec<Block>> {
    let (header, checked) = bytes.split_at_checked(HEADER_BYTES - 4)?;
    let intact = checked.len() > 4 && (&header[8..]).get_u32_le() == checksum(position, checked);
    intact.then(|| Block::decode_all(&checked[4..]))
}

fn directory_end(blocks: usize) -> usize {
    HEADER_BYTES + blocks * Block::ENTRY_BYTES
}

fn checksum(position: usize, checked: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(position as u32);
    hasher.update(checked);
    hasher.finalize()
}
