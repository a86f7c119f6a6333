//! Finding and reading a partition's next blocks.

use std::{io, ops::Range};

use ropeway_core::{Record, RecordIter};

use crate::{block::Block, catalog::Shared, disk::File, segment::segment_name};

/// Reading this much of other partitions' data costs about as much as another system call.
const MAX_SKIPPED_BYTES: usize = 8 << 10;
/// Small enough to stay in the processor's cache between the read, the checksum and the copy.
const MAX_READ_BYTES: usize = 128 << 10;

/// The blocks for one slice.
pub struct Plan {
    from: u64,
    /// By segment, each with its first offset.
    runs: Vec<(u64, Vec<Block>)>,
    pub bytes: usize,
    /// The first offset of the block that did not fit, if there is one.
    pub more: Option<u64>,
}

pub enum Fetched {
    Records { records: Vec<u8>, end: u64 },
    Gap { offsets: Range<u64>, description: String },
}

impl Plan {
    /// Takes blocks that end in `offsets`: at least one, and more while they fit in `limit` bytes.
    pub fn new(shared: &Shared, partition: usize, offsets: Range<u64>, limit: usize) -> io::Result<Self> {
        let mut plan = Self { from: offsets.start, runs: Vec::new(), bytes: 0, more: None };
        let mut cursor = offsets.start;
        while plan.more.is_none() && cursor < offsets.end {
            let next = shared.catalog.lock().unfinished(partition, cursor).next().map(|next| (next.first, next.end));
            let Some((segment, end)) = next else { break };
            let run = shared.with_blocks(segment, partition, |blocks| {
                let wanted = Block::unfinished(blocks, cursor).iter().take_while(|block| block.end <= offsets.end);
                wanted.take_while(|block| plan.admit(block, limit)).copied().collect::<Vec<_>>()
            })?;
            plan.runs.extend(run.filter(|run| !run.is_empty()).map(|run| (segment, run)));
            cursor = end;
        }
        Ok(plan)
    }

    pub fn of_block(segment: u64, block: Block, from: u64) -> Self {
        Self::of_blocks(segment, vec![block], from)
    }

    /// `blocks` are one partition's, in order.
    pub fn of_blocks(segment: u64, blocks: Vec<Block>, from: u64) -> Self {
        let bytes = blocks.iter().map(|block| block.length as usize).sum();
        Self { from, runs: vec![(segment, blocks)], bytes, more: None }
    }

    fn admit(&mut self, block: &Block, limit: usize) -> bool {
        let bytes = self.bytes + block.length as usize;
        if bytes > limit && self.bytes > 0 {
            self.more = Some(block.first);
        } else {
            self.bytes = bytes;
        }
        self.more.is_none()
    }

    /// One past the last offset planned, if any is.
    pub fn end(&self) -> Option<u64> {
        Some(self.runs.last()?.1.last()?.end)
    }

    /// The records up to the first damaged block or, if the plan starts with damage, the gap that it makes.
    pub fn fetch(&self, shared: &Shared) -> io::Result<Fetched> {
        let mut records = Vec::with_capacity(self.bytes);
        let mut buffer = Vec::new();
        let mut end = self.from;
        for (segment, blocks) in &self.runs {
            let name = segment_name(*segment);
            let file = shared.directory.open_existing(&name)?;
            if let Some(file) = &file {
                // Asked for together, so that each read does not wait its turn behind the writer's syncs.
                stretches(blocks).for_each(|bytes| file.prefetch(bytes));
            }
            let mut source = Source { file, buffer: &mut buffer, loaded: 0..0, cache_forgotten: false };
            for (at, block) in blocks.iter().enumerate() {
                if let Some(bytes) = source.verified(&blocks[at..])? {
                    records.extend_from_slice(if block.first < end { skip_to(bytes, end) } else { bytes });
                    end = block.end;
                    continue;
                }
                if end > self.from {
                    return Ok(Fetched::Records { records, end });
                }
                let mut damaged = at + 1;
                while damaged < blocks.len() && source.verified(&blocks[damaged..])?.is_none() {
                    damaged += 1;
                }
                let offsets = block.first.max(end)..blocks[damaged - 1].end;
                let path = shared.dir.join(&name).display().to_string();
                let description = describe(&path, source.file.is_some(), &blocks[at..damaged]);
                return Ok(Fetched::Gap { offsets, description });
            }
        }
        Ok(Fetched::Records { records, end })
    }
}

/// The file's bytes that hold `blocks`, with neighbours joined into one read.
fn stretches(blocks: &[Block]) -> impl Iterator<Item = Range<usize>> {
    let mut blocks = blocks.iter().filter(|block| !block.is_lost()).map(Block::bytes).peekable();
    std::iter::from_fn(move || {
        let Range { start, mut end } = blocks.next()?;
        while let Some(next) =
            blocks.next_if(|next| next.start <= end + MAX_SKIPPED_BYTES && next.end <= start + MAX_READ_BYTES)
        {
            end = end.max(next.end);
        }
        Some(start..end)
    })
}

fn skip_to(records: &[u8], cursor: u64) -> &[u8] {
    let skipped = RecordIter(records).take_while(|record| record.offset.0 < cursor);
    &records[skipped.map(|record| Record::encoded_len(&record)).sum()..]
}

fn describe(path: &str, exists: bool, damaged: &[Block]) -> String {
    let position = damaged[0].position;
    let cause = if exists { format!("is damaged at byte {position}") } else { format!("is missing (byte {position})") };
    match damaged.iter().map(|block| u64::from(block.messages)).sum::<u64>() {
        _ if damaged.iter().any(Block::is_lost) => format!("{path} {cause}: an unknown number of messages are lost"),
        1 => format!("{path} {cause}: 1 message is lost"),
        messages => format!("{path} {cause}: {messages} messages are lost"),
    }
}

/// A segment file, read a run of neighbouring blocks at a time.
struct Source<'a> {
    file: Option<Box<dyn File>>,
    buffer: &'a mut Vec<u8>,
    /// Which of the file's bytes `buffer` holds.
    loaded: Range<usize>,
    cache_forgotten: bool,
}

impl Source<'_> {
    /// The bytes of the first of `blocks`, unless they are damaged.
    fn verified(&mut self, blocks: &[Block]) -> io::Result<Option<&[u8]>> {
        let Some(file) = self.file.as_ref().filter(|_| !blocks[0].is_lost()) else { return Ok(None) };
        let wanted = blocks[0].bytes();
        loop {
            if wanted.start < self.loaded.start || wanted.end > self.loaded.end {
                let end = stretches(blocks).next().map_or(wanted.end, |stretch| stretch.end);
                self.buffer.resize(self.buffer.len().max(end - wanted.start), 0);
                let read = file.read_at(&mut self.buffer[..end - wanted.start], wanted.start as u64)?;
                self.loaded = wanted.start..wanted.start + read;
            }
            let bytes = wanted.start - self.loaded.start..wanted.end - self.loaded.start;
            if wanted.end <= self.loaded.end && crc32fast::hash(&self.buffer[bytes.clone()]) == blocks[0].checksum {
                return Ok(Some(&self.buffer[bytes]));
            }
            // Writes bypass the cache, so only the disk itself can say that a block is bad.
            if std::mem::replace(&mut self.cache_forgotten, true) {
                return Ok(None);
            }
            file.forget_cache()?;
            self.loaded = 0..0;
        }
    }
}
