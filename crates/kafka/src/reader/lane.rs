//! What the pump knows about one partition that it owns, and when that partition is due for a turn.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use ropeway_core::{Time, log::SLICES_AHEAD};

use crate::{ledger::Track, worker::Outage};

/// Until a partition has been read.
const GUESSED_RECORD_BYTES: usize = 256;
const FIRST_REST: Duration = Duration::from_millis(100);
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
const MOST_DOUBLINGS: u32 = 5;

pub struct Lane {
    pub track: Arc<Track>,
    pub phase: Phase,
    pub epoch: u64,
    /// The next offset to fetch.
    pub position: u64,
    /// Slices and gaps that are not finished.
    pub sent: VecDeque<Sent>,
    /// Encoded bytes for each offset, as last seen.
    pub record_bytes: usize,
    /// The size of the next record, if a turn had no credit for it.
    pub needed_bytes: usize,
    /// The end at which `position` was last found to be beyond it, and Kafka was asked why.
    pub doubted_end: Option<u64>,
    pub outage: Option<Box<Outage>>,
    waiting_since: Option<Instant>,
    resting_until: Option<Instant>,
    /// Turns in a row that brought nothing.
    setbacks: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    AwaitingSeek,
    /// Sought without a cursor: the configured start has to be looked up.
    FindingStart,
    /// Kafka does not have `position`, and has to be asked what it has.
    OutOfRange,
    Paused,
    Fetching,
    /// Revoked or deleted: what was sent may still be finished.
    Leaving,
}

pub struct Sent {
    pub end: u64,
    /// When its first and last records arrived.
    pub arrivals: Option<(Time, Time)>,
}

pub enum Due {
    /// Fetch about this many bytes.
    Now(usize),
    At(Instant),
    /// Not until the partition grows or the reader finishes something.
    Idle,
}

impl Lane {
    pub fn new(track: Arc<Track>) -> Self {
        Self {
            track,
            phase: Phase::AwaitingSeek,
            epoch: 0,
            position: 0,
            sent: VecDeque::new(),
            record_bytes: GUESSED_RECORD_BYTES,
            needed_bytes: 0,
            doubted_end: None,
            outage: None,
            waiting_since: None,
            resting_until: None,
            setbacks: 0,
        }
    }

    pub fn due(&mut self, now: Instant, slice_bytes: usize, linger: Duration) -> Due {
        let waiting = self.track.end().saturating_sub(self.position);
        if self.phase != Phase::Paused || waiting == 0 {
            return Due::Idle;
        }
        let since = *self.waiting_since.get_or_insert(now);
        if self.sent.len() >= SLICES_AHEAD {
            return Due::Idle;
        }
        if self.track.is_silent.load(SeqCst) {
            return Due::At(now + FIRST_REST);
        }
        let bytes = usize::try_from(waiting).unwrap_or(usize::MAX).saturating_mul(self.record_bytes);
        let lingers_until = if bytes >= slice_bytes { now } else { since + linger };
        match lingers_until.max(self.resting_until.unwrap_or(now)) {
            later if later > now => Due::At(later),
            _ => Due::Now(bytes.saturating_add(bytes / 8).min(slice_bytes).max(self.needed_bytes)),
        }
    }

    pub fn is_resting(&self, now: Instant) -> bool {
        self.resting_until.is_some_and(|until| until > now)
    }

    /// How long a turn may bring nothing. It grows, since a long run of aborted records passes in silence.
    pub fn patience(&self) -> Duration {
        FIRST_PATIENCE * 2u32.pow(self.setbacks.min(MOST_DOUBLINGS))
    }

    pub fn advance(&mut self, sent: Sent, caught_up: bool) {
        self.position = sent.end;
        self.sent.push_back(sent);
        (self.setbacks, self.resting_until, self.outage) = (0, None, None);
        if caught_up {
            self.waiting_since = None;
        }
    }

    pub fn rest(&mut self) {
        self.resting_until = Some(Instant::now() + FIRST_REST * 2u32.pow(self.setbacks.min(MOST_DOUBLINGS)));
        self.setbacks = self.setbacks.saturating_add(1);
    }

    /// Drops what ends at or before `cursor`, and returns about when the first unfinished record arrived.
    pub fn finish(&mut self, cursor: u64) -> Option<Time> {
        let mut last_finished = None;
        while let Some(sent) = self.sent.pop_front_if(|sent| sent.end <= cursor) {
            last_finished = sent.arrivals.map(|(_, last)| last).or(last_finished);
        }
        if self.sent.is_empty() {
            self.sent.shrink_to_fit();
        }
        self.sent.iter().find_map(|sent| sent.arrivals).map(|(first, _)| first).or(last_finished)
    }
}
