//! One slice in the making.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use rdkafka::error::RDKafkaErrorCode;
use ropeway_core::{Credit, Credits, Time};

use super::lane::Lane;
use crate::{ffi::Fetched, ledger::Track, wire};

pub struct Turn {
    pub track: Arc<Track>,
    pub records: Vec<u8>,
    pub count: usize,
    pub credit: Credit,
    /// The offset after those that `records` covers.
    pub position: u64,
    pub arrivals: Option<(Time, Time)>,
    pub ending: Option<Ending>,
    /// The partition's end when the turn began.
    goal: u64,
    slice_bytes: usize,
    patience: Duration,
    /// A position, and since when the turn has stood there.
    standing: (u64, Instant),
    reviewed_bytes: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Ending {
    CaughtUp,
    /// The next record has this many bytes, if it has been seen.
    Full(usize),
    Silent,
    OutOfRange,
    Failed(String),
}

impl Turn {
    pub fn new(lane: &Lane, credit: Credit, slice_bytes: usize, now: Instant) -> Self {
        Self {
            track: lane.track.clone(),
            records: Vec::with_capacity(credit.bytes()),
            count: 0,
            credit,
            position: lane.position,
            arrivals: None,
            ending: None,
            goal: lane.track.end(),
            slice_bytes,
            patience: lane.patience(),
            standing: (lane.position, now),
            reviewed_bytes: 0,
        }
    }

    /// Once a turn has ended it takes nothing more, so that whatever it left out is fetched again.
    #[inline]
    pub fn take(&mut self, fetched: &Fetched<'_>, credits: &Credits, attributes: &mut Vec<u8>) {
        if self.ending.is_some() {
            return;
        }
        if let Some(code) = fetched.error() {
            return self.take_error(code, fetched);
        }
        if fetched.offset() < self.position {
            return;
        }
        let record = wire::decode(fetched, &self.track.topic, attributes);
        let (length, held) = (record.encoded_len(), self.credit.bytes());
        let needed = self.records.len() + length;
        if needed > held {
            // An estimate was too low, or one record is larger than a slice.
            let wanted = (held * 2).min(self.slice_bytes).max(needed).min(credits.capacity());
            let fits = self.count == 0 || needed <= self.slice_bytes.min(wanted);
            match fits.then(|| credits.try_acquire(wanted - held)).flatten() {
                Some(more) => self.credit.merge(more),
                None => return self.ending = Some(Ending::Full(length)),
            }
            self.records.reserve_exact(wanted.max(needed) - self.records.len());
        }
        record.encode(&mut self.records);
        self.count += 1;
        self.position = record.offset.0 + 1;
        self.arrivals.get_or_insert((record.arrival, record.arrival)).1 = record.arrival;
    }

    /// Called between polls. Says whether the turn has ended.
    pub fn review(&mut self, now: Instant) -> bool {
        if self.standing.0 != self.position {
            self.standing = (self.position, now);
        }
        let bytes = self.records.len();
        let last_answer = bytes - std::mem::replace(&mut self.reviewed_bytes, bytes);
        if self.ending.is_some() {
            return true;
        }
        if self.position >= self.goal {
            self.ending = Some(Ending::CaughtUp);
        } else if bytes + last_answer.min(self.slice_bytes / 4) > self.slice_bytes {
            // Of one more answer like that, some would have to be thrown away and fetched again.
            self.ending = Some(Ending::Full(0));
        } else if now > self.standing.1 + self.patience {
            self.ending = Some(Ending::Silent);
        }
        self.ending.is_some()
    }

    #[cold]
    fn take_error(&mut self, code: RDKafkaErrorCode, fetched: &Fetched<'_>) {
        self.ending = Some(match code {
            RDKafkaErrorCode::PartitionEOF => {
                // This passes transaction markers and aborted records, which are never handed over.
                self.position = self.position.max(fetched.offset());
                Ending::CaughtUp
            }
            RDKafkaErrorCode::AutoOffsetReset | RDKafkaErrorCode::OffsetOutOfRange => Ending::OutOfRange,
            // librdkafka goes on after a batch that it cannot read. Going with it would skip records in silence.
            _ => Ending::Failed(fetched.value().map_or(code.to_string(), |text| String::from_utf8_lossy(text).into())),
        });
    }
}
