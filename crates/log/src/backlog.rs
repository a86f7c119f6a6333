//! What a reader has not finished: the segments' summaries, less the finished part of the one that each cursor is in.

use std::io;

use ropeway_core::{RecordIter, RecordKind, Time, log::Backlog};

use crate::{
    block::Block,
    catalog::Shared,
    fetch::{Fetched, Plan},
    partition::PerPartition,
};

/// One reader's cursors as last looked up, so that an index is read again only when a cursor has moved.
#[derive(Default)]
pub struct Places(PerPartition<Option<Place>>);

/// Where the first unfinished message of a partition is.
#[derive(Clone, Copy)]
struct Place {
    cursor: u64,
    segment: u64,
    /// The partition's messages before it in that segment.
    finished: u64,
    arrival: Time,
}

impl Places {
    pub fn backlog(&mut self, shared: &Shared, reader: usize) -> io::Result<Backlog> {
        let mut backlog = Backlog::default();
        for (partition, place) in self.0.iter_mut().enumerate() {
            let mut catalog = shared.catalog.lock();
            let cursor = catalog.state.readers[reader].cursors[partition];
            if place.is_none_or(|place| place.cursor != cursor || catalog.segment(place.segment).is_none()) {
                drop(catalog);
                *place = locate(shared, partition, cursor)?;
                catalog = shared.catalog.lock();
            }
            let Some(place) = place else { continue };
            for segment in catalog.unfinished(partition, cursor) {
                let finished = if segment.first == place.segment { place.finished } else { 0 };
                if segment.first >= place.segment {
                    backlog.messages += u64::from(segment.extents[partition].messages).saturating_sub(finished);
                }
            }
            backlog.oldest = Some(backlog.oldest.map_or(place.arrival, |oldest| oldest.min(place.arrival)));
        }
        Ok(backlog)
    }
}

fn locate(shared: &Shared, partition: usize, cursor: u64) -> io::Result<Option<Place>> {
    let mut from = cursor;
    loop {
        let next = shared.catalog.lock().unfinished(partition, from).next().map(|next| (next.first, next.end));
        let Some((segment, end)) = next else { return Ok(None) };
        let found = shared.with_blocks(segment, partition, |blocks| {
            let at = blocks.iter().position(|block| block.end > from && block.messages > 0)?;
            Some((blocks[at], blocks[..at].iter().map(|block| u64::from(block.messages)).sum::<u64>()))
        })?;
        let Some((block, before)) = found.flatten() else {
            from = end;
            continue;
        };
        if let Some((left, arrival)) = remainder(shared, segment, block, cursor)? {
            return Ok(Some(Place { cursor, segment, finished: before + u64::from(block.messages) - left, arrival }));
        }
        from = block.end;
    }
}

/// How many of a block's messages are at or after `cursor`, and when the first arrived. Slices end where blocks do, so
/// this seldom has to read.
fn remainder(shared: &Shared, segment: u64, block: Block, cursor: u64) -> io::Result<Option<(u64, Time)>> {
    if block.first < cursor
        && let Fetched::Records { records, .. } = Plan::of_block(segment, block, cursor).fetch(shared)?
    {
        let mut messages = RecordIter(&records).filter(|record| record.kind != RecordKind::Control);
        return Ok(messages.next().map(|first| (1 + messages.count() as u64, first.arrival)));
    }
    Ok(Some((block.messages.into(), block.arrival)))
}
