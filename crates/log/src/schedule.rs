//! Which partition a reader is sent next, and when. No I/O, and no clock of its own.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use ropeway_core::log::SLICES_AHEAD;

use crate::{catalog::Catalog, partition::PerPartition};

/// With no commit for this long, lingering is not going to gather more.
const QUIET: Duration = Duration::from_millis(100);

pub struct Schedule {
    /// `None` until the partition's first seek.
    pub lanes: PerPartition<Option<Lane>>,
    pub linger: Duration,
    pub stopped: bool,
    slice_bytes: u64,
    /// Records before this offset have lingered enough.
    due_before: u64,
}

/// One partition of one reader.
#[derive(Default)]
pub struct Lane {
    pub epoch: u64,
    /// Changes whenever a slice being read would no longer be the right one to send.
    pub revision: u64,
    /// Everything before this has been sent.
    pub position: u64,
    /// The partition's [`Catalog::appended`] less the bytes not yet sent; `None` if those are yet to be counted.
    pub sent_bytes: Option<u64>,
    /// The ends of the slices and gaps that are not finished.
    pub ahead: VecDeque<u64>,
    /// After a read error.
    pub retry_at: Option<Instant>,
}

pub enum Next {
    Read(Turn),
    Wait(Option<Instant>),
}

/// A lane, and its partition, as they were when it was chosen.
pub struct Turn {
    pub partition: usize,
    pub revision: u64,
    pub position: u64,
    pub released: u64,
    pub head: u64,
    pub appended: u64,
    /// Otherwise only a full slice is to be sent.
    pub due: bool,
}

impl Schedule {
    pub fn new(slice_bytes: usize, linger: Duration, head: u64) -> Self {
        Self { lanes: Default::default(), linger, stopped: false, slice_bytes: slice_bytes as u64, due_before: head }
    }

    pub fn next(&mut self, catalog: &mut Catalog, watcher: usize, now: Instant) -> Next {
        let head = catalog.state.head.end;
        let mut deadline = catalog.watchers[watcher].lingering_since.map(|since| {
            let quiet_at = catalog.last_commit.map_or(now, |last_commit| last_commit + QUIET);
            since.checked_add(self.linger).map_or(quiet_at, |lingered_at| lingered_at.min(quiet_at))
        });
        if deadline.take_if(|deadline| *deadline <= now).is_some() {
            catalog.watchers[watcher].lingering_since = None;
            self.due_before = head;
        }

        let mut oldest: Option<Turn> = None;
        let mut shortfall = u64::MAX;
        for (partition, lane) in self.lanes.iter_mut().enumerate() {
            let Some(lane) = lane else { continue };
            let appended = catalog.appended[partition];
            if catalog.ends[partition] <= lane.position {
                (lane.position, lane.sent_bytes) = (lane.position.max(head), Some(appended));
                shortfall = shortfall.min(self.slice_bytes);
                continue;
            }
            if let Some(retry_at) = lane.retry_at.filter(|retry_at| now < *retry_at) {
                deadline = Some(deadline.map_or(retry_at, |deadline| deadline.min(retry_at)));
                continue;
            }
            if lane.ahead.len() >= SLICES_AHEAD {
                continue;
            }
            let due = lane.position < self.due_before;
            let missing =
                lane.sent_bytes.map_or(0, |sent| self.slice_bytes.saturating_sub(appended.wrapping_sub(sent)));
            if !due && missing > 0 {
                shortfall = shortfall.min(missing);
            } else if oldest.as_ref().is_none_or(|oldest| lane.position < oldest.position) {
                let Lane { revision, position, .. } = *lane;
                let released = catalog.state.released[partition];
                oldest = Some(Turn { partition, revision, position, released, head, appended, due });
            }
        }
        // No partition can have a full slice before the whole log has grown by the least shortfall.
        catalog.watchers[watcher].wake_at = catalog.appended.iter().sum::<u64>().saturating_add(shortfall);
        oldest.map_or(Next::Wait(deadline), Next::Read)
    }

    /// The lane that `turn` was for, unless it has been moved since.
    pub fn lane(&mut self, turn: &Turn) -> Option<&mut Lane> {
        self.lanes[turn.partition].as_mut().filter(|lane| lane.revision == turn.revision && !self.stopped)
    }
}
