//! A sealed segment's index: a summary, then each partition's block entries and their checksum. It only repeats the
//! frames' directories, so either can be lost at no cost.

use std::io;

use bytes::{Buf, BufMut, TryGetError};

use crate::{
    block::{Block, Blocks},
    disk::{Directory, PAGE},
    envelope::{self, Magic},
    frame::Marker,
    partition::{PARTITIONS, PerPartition},
    segment::{Extent, Segment, index_name},
};

pub const MAGIC: &Magic = b"ROPEWIDX";

const SUMMARY_BYTES: usize = envelope::OVERHEAD + 24 + 16 * PARTITIONS;
const CHECKSUM_BYTES: usize = 4;

pub fn length(blocks: usize) -> usize {
    SUMMARY_BYTES + blocks * Block::ENTRY_BYTES + PARTITIONS * CHECKSUM_BYTES
}

/// What a segment and its index take from `max_size`.
pub fn disk_bytes(segment: &Segment) -> u64 {
    segment.length + length(segment.block_count()).next_multiple_of(PAGE) as u64
}

/// Moves the segment's blocks from memory to its index file. If the disk refuses, they stay until the next start.
pub fn save(directory: &(dyn Directory + 'static), segment: &mut Segment, marker: Marker) {
    let Some(blocks) = &segment.blocks else { return };
    let file = index_name(segment.first);
    match directory.overwrite(&file, &encode(segment, blocks, marker)) {
        Ok(()) => segment.blocks = None,
        Err(error) => tracing::warn!(file, %error, "cannot write a log index; keeping it in memory"),
    }
}

fn encode(segment: &Segment, blocks: &Blocks, marker: Marker) -> Vec<u8> {
    let mut summary = marker.to_vec();
    summary.put_u64_le(segment.end);
    summary.put_u64_le(segment.length);
    for extent in &segment.extents {
        summary.put_u64_le(extent.end);
        summary.put_u32_le(extent.messages);
        summary.put_u32_le(extent.blocks);
    }
    let mut index = envelope::wrap(MAGIC, &summary);
    for section in blocks {
        let start = index.len();
        section.iter().for_each(|block| block.encode(&mut index));
        index.put_u32_le(crc32fast::hash(&index[start..]));
    }
    index
}

/// `None` if this is not the summary of the segment with `marker`.
pub fn decode_summary(body: &[u8], first: u64, marker: Marker) -> Option<Segment> {
    let decode = |mut body: &[u8]| {
        let (end, length) = (body.try_get_u64_le()?, body.try_get_u64_le()?);
        let mut segment = Segment { end, length, ..Segment::new(first) };
        for extent in &mut segment.extents {
            let end = body.try_get_u64_le()?;
            *extent = Extent { end, messages: body.try_get_u32_le()?, blocks: body.try_get_u32_le()? };
        }
        Ok::<_, TryGetError>(segment)
    };
    decode(body.strip_prefix(&marker)?).ok()
}

/// One partition's blocks, or `None` if the index is damaged or missing.
pub fn read_section(
    directory: &(dyn Directory + 'static),
    first: u64,
    extents: &PerPartition<Extent>,
    partition: usize,
) -> io::Result<Option<Vec<Block>>> {
    let section_length = |extent: &Extent| extent.blocks as usize * Block::ENTRY_BYTES + CHECKSUM_BYTES;
    let position = SUMMARY_BYTES + extents[..partition].iter().map(section_length).sum::<usize>();
    let length = section_length(&extents[partition]);
    let section = directory.read(&index_name(first), position as u64, length)?;
    let intact = section
        .split_last_chunk()
        .filter(|(entries, checksum)| section.len() == length && crc32fast::hash(entries).to_le_bytes() == **checksum);
    Ok(intact.map(|(entries, _)| Block::decode_all(entries)))
}
