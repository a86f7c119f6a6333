//! The parts of the log that are in memory for all subscribers, within a fixed size.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use ropeway_core::{Record, RecordIter};

use super::delivery::Stop;

const CHUNK_OVERHEAD_BYTES: usize = 192;

/// Every record among `offsets` that a subscriber may want, in order.
pub(super) struct Chunk {
    pub offsets: Range<u64>,
    pub has_gap: bool,
    records: Vec<u8>,
    /// Where each record starts.
    positions: Vec<u32>,
}

impl Chunk {
    pub fn new(offsets: Range<u64>, mut records: Vec<u8>, has_gap: bool) -> Arc<Self> {
        records.shrink_to_fit();
        let place =
            |next: &mut u32, record: Record<'_>| Some(std::mem::replace(next, *next + record.encoded_len() as u32));
        let positions = RecordIter(&records).scan(0, place).collect();
        Arc::new(Self { offsets, has_gap, records, positions })
    }

    pub fn records_from(&self, offset: u64) -> RecordIter<'_> {
        let from = |&position: &u32| RecordIter(&self.records[position as usize..]);
        let at = self.positions.partition_point(|at| from(at).next().is_some_and(|record| record.offset.0 < offset));
        self.positions.get(at).map_or(RecordIter(&[]), from)
    }

    fn bytes(&self) -> usize {
        self.records.len() + 4 * self.positions.capacity() + CHUNK_OVERHEAD_BYTES
    }
}

/// The newest chunks that fit, and always one.
#[derive(Default)]
pub(super) struct Chunks {
    chunks: VecDeque<Arc<Chunk>>,
    bytes: usize,
}

impl Chunks {
    pub fn push(&mut self, chunk: Arc<Chunk>, max_bytes: usize) {
        self.bytes += chunk.bytes();
        while self.bytes > max_bytes
            && let Some(oldest) = self.chunks.pop_front()
        {
            self.bytes -= oldest.bytes();
        }
        self.chunks.push_back(chunk);
    }

    pub fn end(&self) -> Option<u64> {
        self.chunks.back().map(|last| last.offsets.end)
    }
}

/// Where one subscriber looks for records.
pub(super) struct Passages<'a> {
    /// End to end, up to the last message that anyone subscribes to.
    pub recent: &'a Chunks,
    /// Read back from the log, in no order.
    pub reread: &'a Chunks,
    /// Just read for this subscriber, and so usable even if others have pushed it out.
    pub own: Option<&'a Chunk>,
}

impl<'a> Passages<'a> {
    /// A chunk with the first of `offsets`, or else what to read.
    pub fn find(&self, offsets: Range<u64>) -> Result<&'a Chunk, Stop> {
        let recent = &self.recent.chunks;
        let later =
            recent.get(recent.partition_point(|chunk| chunk.offsets.end <= offsets.start)).map(|chunk| &**chunk);
        let mut chunks = later.into_iter().chain(self.own).chain(self.reread.chunks.iter().rev().map(|chunk| &**chunk));
        let end = later.map_or(offsets.end, |later| offsets.end.min(later.offsets.start));
        chunks.find(|chunk| chunk.offsets.contains(&offsets.start)).ok_or(Stop::Read(offsets.start..end))
    }
}
