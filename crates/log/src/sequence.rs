//! The log in arrival order: the partitions' blocks, merged by offset.

use std::{io, ops::Range, sync::Arc};

use ropeway_core::{
    Offset, Record,
    log::{Follower, LogError, Passage, Sequence},
};

use crate::{
    block::Block,
    catalog::Shared,
    fetch::{Fetched, Plan},
    following::Following,
    partition::PARTITIONS,
};

impl Sequence for Shared {
    fn follow(&self, follower: Arc<dyn Follower>) -> Result<(), LogError> {
        let mut following = self.following.lock();
        *following = Some(Following::start(self, follower).map_err(|error| self.read_error(&error))?);
        Ok(())
    }

    fn read(&self, offsets: Range<Offset>, bytes: usize) -> Result<Passage, LogError> {
        self.passage(offsets.start.0..offsets.end.0, bytes).map_err(|error| self.read_error(&error))
    }
}

impl Shared {
    fn passage(&self, Range { start, mut end }: Range<u64>, bytes: usize) -> io::Result<Passage> {
        let empty = |end, has_gap| Ok(Passage { records: Vec::new(), end: Offset(end), has_gap });
        let mut catalog = self.catalog.lock();
        catalog.was_reread = true;
        if start < catalog.state.start {
            return empty(end.min(catalog.state.start), true);
        }
        let next = catalog.segments.get(catalog.segments.partition_point(|segment| segment.end <= start));
        let Some(segment) = next.filter(|segment| segment.first < end) else { return empty(end, false) };
        end = end.min(segment.end);
        let segment = segment.first;
        drop(catalog);

        let mut blocks = self.blocks_among(segment, start..end, bytes)?;
        let mut room = bytes;
        let fitting = blocks.iter().take_while(|block| {
            let fits = room > 0 || block.first <= start;
            room = room.saturating_sub(if block.first < start { 0 } else { block.length as usize });
            fits
        });
        let fitting = fitting.count();
        end = blocks.get(fitting).map_or(end, |block| block.first);
        blocks.truncate(fitting);
        blocks.sort_by_key(|block| block.partition);

        let (mut runs, mut has_gap) = (Vec::new(), false);
        for mut unread in blocks.chunk_by(|one, next| one.partition == next.partition) {
            while !unread.is_empty() {
                let reached = match Plan::of_blocks(segment, unread.to_vec(), start).fetch(self)? {
                    Fetched::Records { records, end } => {
                        runs.push(records);
                        end
                    }
                    Fetched::Gap { offsets, .. } => {
                        has_gap = true;
                        offsets.end
                    }
                };
                unread = Block::unfinished(&unread[1..], reached);
            }
        }
        // Retention may have taken the segment meanwhile.
        has_gap |= self.catalog.lock().segment(segment).is_none();
        Ok(Passage { records: merge(&runs, end), end: Offset(end), has_gap })
    }

    /// By first offset. Each partition gives enough of its blocks to exceed `bytes` alone.
    fn blocks_among(&self, segment: u64, offsets: Range<u64>, bytes: usize) -> io::Result<Vec<Block>> {
        let mut found = Vec::new();
        for partition in 0..PARTITIONS {
            self.with_blocks(segment, partition, |blocks| {
                let mut taken = 0;
                for block in Block::unfinished(blocks, offsets.start).iter().take_while(|at| at.first < offsets.end) {
                    found.push(*block);
                    if taken >= bytes {
                        break;
                    }
                    taken += if block.first < offsets.start { 0 } else { block.length as usize };
                }
            })?;
        }
        found.sort_by_key(|block| block.first);
        Ok(found)
    }

    fn read_error(&self, error: &io::Error) -> LogError {
        LogError::Failed(format!("cannot read the log in {}: {error}", self.dir.display()))
    }
}

/// The records of `runs` before `end`, by offset.
fn merge(runs: &[Vec<u8>], end: u64) -> Vec<u8> {
    let mut found = Vec::new();
    for mut run in runs.iter().map(Vec::as_slice) {
        while let Some((record, length)) = Record::parse(run).filter(|(record, _)| record.offset.0 < end) {
            found.push((record.offset, &run[..length]));
            run = &run[length..];
        }
    }
    found.sort_by_key(|&(offset, _)| offset);
    let mut merged = Vec::with_capacity(found.iter().map(|(_, record)| record.len()).sum());
    found.iter().for_each(|(_, record)| merged.extend_from_slice(record));
    merged
}
