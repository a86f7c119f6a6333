//! What the writer and the readers share: the synced part of the log, and how far each reader has finished.

use std::{collections::VecDeque, io, path::PathBuf, sync::Arc, thread::Thread, time::Instant};

use parking_lot::Mutex;
use ropeway_core::status::Monitor;

use crate::{
    block::Block,
    disk::Directory,
    following::Following,
    index,
    partition::{PARTITIONS, PerPartition},
    queue::Queue,
    scan::{End, scan},
    segment::{Head, Identity, Segment, index_name},
    state::State,
};

pub struct Shared {
    pub dir: PathBuf,
    pub directory: Box<dyn Directory>,
    pub identity: Identity,
    pub monitor: Arc<Monitor>,
    pub queue: Queue,
    /// Never held across I/O.
    pub catalog: Mutex<Catalog>,
    /// Taken before `catalog`, and held while a frame enters it, so that the follower sees each frame once.
    pub following: Mutex<Option<Following>>,
}

pub struct Catalog {
    pub state: State,
    /// Oldest first, none empty.
    pub segments: VecDeque<Segment>,
    /// The first offset of this run.
    pub opened_at: u64,
    /// One past each partition's last offset.
    pub ends: PerPartition<u64>,
    /// Bytes of records since the log was opened.
    pub appended: PerPartition<u64>,
    /// `None` when there is no reason to expect more soon.
    pub last_commit: Option<Instant>,
    pub watchers: Vec<Watcher>,
    /// The log has been read in sequence since the last segment was started.
    pub was_reread: bool,
    pub closed: bool,
}

/// A reader's thread, and when it wants waking.
pub struct Watcher {
    pub thread: Thread,
    /// A total of [`Catalog::appended`].
    pub wake_at: u64,
    /// When the oldest record that is lingering arrived.
    pub lingering_since: Option<Instant>,
}

impl Shared {
    /// Shows `visit` a partition's blocks in the segment that begins at `first`; `None` if retention has taken it.
    pub fn with_blocks<T>(
        &self,
        first: u64,
        partition: usize,
        visit: impl FnOnce(&[Block]) -> T,
    ) -> io::Result<Option<T>> {
        let mut catalog = self.catalog.lock();
        let Some(segment) = catalog.segment(first) else { return Ok(None) };
        if let Some(blocks) = &segment.blocks {
            return Ok(Some(visit(&blocks[partition])));
        }
        let Segment { extents, end, length, .. } = *segment;
        drop(catalog);
        if let Some(blocks) = index::read_section(&*self.directory, first, &extents, partition)? {
            return Ok(Some(visit(&blocks)));
        }

        let marker = self.identity.marker(first);
        let scanned = scan(&*self.directory, first, marker, End::Exactly(end))?;
        // The summary knows where each partition ends. A loss beyond that would lie behind readers' positions, never
        // be sent or finished, and so hold retention for ever.
        let mut rebuilt = Segment { length, end, ..Segment::new(first) };
        for (blocks, extent) in scanned.blocks.into_iter().flat_map(|blocks| *blocks).zip(extents) {
            let within = blocks.into_iter().filter(|block| block.first < extent.end);
            rebuilt.add(within.map(|block| Block { end: block.end.min(extent.end), ..block }));
        }
        if self.catalog.lock().segment(first).is_none() {
            return Ok(None);
        }
        tracing::warn!(file = index_name(first), "a log index is damaged or missing; rebuilt it from its segment");
        let visited = rebuilt.blocks.as_ref().map(|blocks| visit(&blocks[partition]));
        index::save(&*self.directory, &mut rebuilt, marker);
        self.catalog.lock().replace(rebuilt);
        Ok(visited)
    }
}

impl Catalog {
    pub fn new(state: State, segments: VecDeque<Segment>, opened_at: u64) -> Self {
        let end = |partition: usize| {
            segments.iter().map(|segment| segment.extents[partition].end).fold(state.released[partition], u64::max)
        };
        let ends = std::array::from_fn(end);
        Self {
            state,
            segments,
            opened_at,
            ends,
            appended: [0; PARTITIONS],
            last_commit: None,
            watchers: Vec::new(),
            was_reread: false,
            closed: false,
        }
    }

    /// One past the last synced offset, or where this run starts.
    pub fn head(&self) -> u64 {
        self.segments.back().map_or(0, |last| last.end).max(self.opened_at)
    }

    pub fn reader(&self, name: &str) -> Option<usize> {
        self.state.readers.iter().position(|cursors| cursors.reader == name)
    }

    pub fn segment(&mut self, first: u64) -> Option<&mut Segment> {
        let at = self.segments.binary_search_by_key(&first, |segment| segment.first).ok()?;
        self.segments.get_mut(at)
    }

    /// The segments in which `partition` has something at or after `cursor`.
    pub fn unfinished(&self, partition: usize, cursor: u64) -> impl Iterator<Item = &Segment> {
        let start = self.segments.partition_point(|segment| segment.end <= cursor);
        self.segments.range(start..).filter(move |segment| segment.extents[partition].end > cursor)
    }

    /// Shows readers a synced frame, whose oldest record has waited since `queued`.
    pub fn publish(&mut self, first: u64, blocks: &[Block], queued: Instant) {
        let mut segment = self.segments.pop_back_if(|last| last.first == first).unwrap_or_else(|| Segment::new(first));
        segment.add(blocks.iter().copied());
        self.state.head = Head { segment: first, end: segment.end };
        self.segments.push_back(segment);
        for block in blocks {
            self.ends[usize::from(block.partition)] = block.end;
            self.appended[usize::from(block.partition)] += u64::from(block.length);
        }
        self.last_commit = Some(Instant::now());
        let appended = self.appended.iter().sum();
        for watcher in &mut self.watchers {
            if watcher.lingering_since.is_none() || watcher.wake_at <= appended {
                watcher.lingering_since.get_or_insert(queued);
                watcher.wake_at = u64::MAX;
                watcher.thread.unpark();
            }
        }
    }

    /// Puts `segment` in the place of the one with its first offset, if that is still here.
    pub fn replace(&mut self, segment: Segment) {
        if let Some(old) = self.segment(segment.first) {
            *old = segment;
        }
    }

    /// Tells readers that lingering will bring them no more.
    pub fn fall_quiet(&mut self) {
        self.last_commit = None;
        self.watchers.iter().for_each(|watcher| watcher.thread.unpark());
    }

    /// The readers that have not finished the oldest segment.
    pub fn holding_back(&self) -> Vec<String> {
        let Some(oldest) = self.segments.front() else { return Vec::new() };
        let behind = self.state.readers.iter().filter(|reader| !oldest.is_finished_by(&reader.cursors));
        behind.map(|cursors| cursors.reader.clone()).collect()
    }

    /// Gives up the oldest segment, if every reader has finished it.
    pub fn release(&mut self) -> Option<Segment> {
        let finished = self.holding_back().is_empty();
        let segment = self.segments.pop_front_if(|_| finished)?;
        self.state.start = segment.end;
        for (released, extent) in self.state.released.iter_mut().zip(&segment.extents) {
            *released = extent.end.max(*released);
        }
        Some(segment)
    }
}
