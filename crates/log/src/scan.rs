//! Rebuilds a segment's index from its frames.

use std::io;

use memchr::memmem;

use crate::{
    block::Block,
    disk::{Directory, File, PAGE},
    frame::{self, Marker},
    segment::{Segment, segment_name},
};

const WINDOW_BYTES: usize = 1 << 20;

/// What other files say about where a segment ends.
#[derive(Clone, Copy, Debug)]
pub enum End {
    /// A frame beyond this was never acknowledged.
    Exactly(u64),
    /// Whole frames beyond this are kept, and a torn one is left out.
    AtLeast(u64),
}

/// Synced offsets that no frame accounts for become lost blocks. Damage within a block is left for its reader to find.
pub fn scan(directory: &(dyn Directory + 'static), first: u64, marker: Marker, end: End) -> io::Result<Segment> {
    let (End::Exactly(synced) | End::AtLeast(synced)) = end;
    let mut segment = Segment::new(first);
    let mut position = 0;
    if let Some(file) = directory.open_existing(&segment_name(first))? {
        // After a killed process or a failed sync, the cache may hold frames that the disk does not.
        file.sync()?;
        file.forget_cache()?;
        let mut window = Window { file, start: 0, bytes: Vec::new() };
        position = PAGE;
        let mut next = window.next_frame(position, marker)?;
        while let Some(frame) = next {
            next = window.next_frame(frame.bytes_end, marker)?;
            // Each frame is synced before the next is written, so only the last can be torn.
            if frame.end > synced && (matches!(end, End::Exactly(_)) || next.is_none() && !window.is_whole(&frame)?) {
                tracing::info!(file = segment_name(first), position, "cut an unacknowledged frame from the log");
                break;
            }
            if frame.first > segment.end {
                segment.add(Block::lost(segment.end..frame.first, position as u32));
            }
            position = frame.bytes_end;
            segment.add(frame.blocks);
        }
    }
    if synced > segment.end {
        segment.add(Block::lost(segment.end..synced, position as u32));
    }
    Ok(segment)
}

struct Frame {
    blocks: Vec<Block>,
    first: u64,
    end: u64,
    bytes_end: usize,
}

/// Reads a file in large steps, whatever the size of its frames.
struct Window {
    file: Box<dyn File>,
    start: usize,
    bytes: Vec<u8>,
}

impl Window {
    /// The first frame at or after `position` whose directory is intact.
    fn next_frame(&mut self, mut position: usize, marker: Marker) -> io::Result<Option<Frame>> {
        loop {
            if let Some(length) = frame::directory_length(self.get(position, frame::HEADER_BYTES)?, marker)
                && let Some(blocks) = frame::directory(self.get(position, length)?, position)
            {
                let first = blocks.iter().map(|block| block.first).fold(u64::MAX, u64::min);
                let end = blocks.iter().map(|block| block.end).fold(0, u64::max);
                let bytes_end = blocks.iter().map(|block| block.bytes().end).fold(position + length, usize::max);
                return Ok(Some(Frame { blocks, first, end, bytes_end }));
            }
            let rest = self.get(position + 1, WINDOW_BYTES / 16)?;
            if rest.len() < frame::HEADER_BYTES {
                return Ok(None);
            }
            position += 1 + memmem::find(rest, &marker).unwrap_or(rest.len() - marker.len());
        }
    }

    fn is_whole(&mut self, frame: &Frame) -> io::Result<bool> {
        let mut blocks = frame.blocks.clone();
        blocks.sort_unstable_by_key(|block| block.position);
        for block in blocks {
            if crc32fast::hash(self.get(block.bytes().start, block.bytes().len())?) != block.checksum {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Shorter than `length` only at the end of the file.
    fn get(&mut self, position: usize, length: usize) -> io::Result<&[u8]> {
        if position < self.start || position + length > self.start + self.bytes.len() {
            self.bytes.resize(length.max(WINDOW_BYTES), 0);
            let read = self.file.read_at(&mut self.bytes, position as u64)?;
            self.bytes.truncate(read);
            self.start = position;
        }
        let rest = &self.bytes[position - self.start..];
        Ok(&rest[..length.min(rest.len())])
    }
}
