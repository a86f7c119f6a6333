//! Gives lanes their turns in rotation, fetches, and sends the slices.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use ropeway_core::{
    Offset, Time,
    log::{Event, ReadOptions, Slice},
};

use super::{BUSY_TICK, IDLE_TICK, Pump};
use crate::{
    Result,
    admin::LIST_LENGTH,
    fetcher::Fetcher,
    ledger::{Ledger, Track},
    reader::{
        lane::{Due, Phase, Sent},
        turn::{Ending, Turn},
    },
};

/// Few deep turns at once, so that the first slice is early and credit is left for those being stored.
const DEEP_TURNS: usize = 3;
/// Looking at a lane takes some tens of nanoseconds. This keeps looking to a small share of the pump's time.
const PAUSE_PER_LANE: Duration = Duration::from_nanos(500);

/// Unpacked, with librdkafka's 300 bytes or so for each record, an answer can take fifty times its size.
pub fn new_fetcher(ledger: &Ledger, options: &ReadOptions) -> Result<Fetcher> {
    Fetcher::new(ledger, (options.credits.capacity() / 128).clamp(64 << 10, 1 << 20))
}

impl Pump {
    pub(super) fn look_through_lanes(&mut self) {
        let (now, version) = (Instant::now(), self.ledger.version());
        if version != self.looked.0 {
            self.look_at(now);
        }
        let earliest = self.looked.1 + PAUSE_PER_LANE * self.lanes.len() as u32;
        self.next_look = self.next_look.map(|planned| planned.max(earliest));
        if self.next_look.take_if(|planned| *planned <= now).is_none() {
            return;
        }
        self.looked = (version, now);

        let ReadOptions { credits, slice_bytes, linger, .. } = self.options.clone();
        let linger = if self.ledger.is_quiet() { Duration::ZERO } else { linger };
        let mut reserved: usize = self.turns.iter().map(|turn| turn.credit.bytes()).sum();
        let (first_new, first_lane) = (self.turns.len(), self.next_lane);
        let (mut starting, mut doubted) = (Vec::new(), Vec::new());
        // Nobody overtakes the first lane that is due and cannot begin.
        let mut is_held_up = false;
        for step in 0..self.lanes.len() {
            let index = (first_lane + step) % self.lanes.len();
            let lane = &mut self.lanes[index];
            let end = lane.track.end();
            let is_beyond_end = lane.phase == Phase::Paused && lane.position > end && lane.doubted_end != Some(end);
            if is_beyond_end || matches!(lane.phase, Phase::FindingStart | Phase::OutOfRange) {
                match lane.phase {
                    _ if lane.is_resting(now) => self.look_at(now + IDLE_TICK * 5),
                    Phase::FindingStart => starting.push(lane.track.clone()),
                    _ => doubted.push(lane.track.clone()),
                }
                continue;
            }
            match lane.due(now, slice_bytes, linger) {
                Due::Idle => {}
                Due::At(time) => self.look_at(time),
                Due::Now(_) if is_held_up => {}
                Due::Now(_) if self.turns.len() >= LIST_LENGTH || reserved >= DEEP_TURNS * slice_bytes => {
                    is_held_up = true
                }
                Due::Now(bytes) => match credits.try_acquire(bytes) {
                    Some(credit) => {
                        (lane.phase, reserved, self.next_lane) = (Phase::Fetching, reserved + bytes, index + 1);
                        self.turns.push(Turn::new(lane, credit, slice_bytes, now));
                    }
                    None => {
                        // Credit comes back without notice.
                        self.look_at(now + BUSY_TICK * 5);
                        is_held_up = true;
                    }
                },
            }
        }
        if first_new < self.turns.len() {
            let begun = self.begin_turns(first_new);
            if self.fetch_outage.follow(begun).is_none() {
                self.drop_fetcher();
            }
        }
        if !starting.is_empty() || !doubted.is_empty() {
            self.place(starting, doubted);
        }
    }

    fn begin_turns(&mut self, mut first_new: usize) -> Result<()> {
        let suitable = |fetcher: &Fetcher| self.turns[first_new..].iter().all(|turn| fetcher.suits(&turn.track));
        let fetcher = match self.fetcher.take().filter(suitable) {
            Some(fetcher) => fetcher,
            None => {
                first_new = 0;
                new_fetcher(&self.ledger, &self.options)?
            }
        };
        let places: Vec<_> = self.turns[first_new..].iter().map(|turn| (turn.track.clone(), turn.position)).collect();
        self.fetcher.insert(fetcher).begin(&places)
    }

    pub(super) fn fetch(&mut self) {
        let Some(fetcher) = &mut self.fetcher else { return };
        let (turns, credits, attributes) = (&mut self.turns, &self.options.credits, &mut self.attributes);
        // Records come in runs from one partition.
        let mut current = 0;
        fetcher.poll(if turns.is_empty() { Duration::ZERO } else { BUSY_TICK }, |fetched| {
            if !turns.get(current).is_some_and(|turn| fetched.is_from(&turn.track)) {
                current = turns.iter().position(|turn| fetched.is_from(&turn.track)).unwrap_or(usize::MAX);
            }
            if let Some(turn) = turns.get_mut(current) {
                turn.take(&fetched, credits, attributes);
            }
        });
        let now = Instant::now();
        let ended: Vec<Turn> = self.turns.extract_if(.., |turn| turn.review(now)).collect();
        if ended.is_empty() {
            return;
        }
        self.stop_fetching(&ended);
        if self.turns.is_empty() && ended.iter().all(|turn| turn.ending == Some(Ending::Silent)) {
            // Whatever librdkafka is waiting for, a new client is not.
            self.drop_fetcher();
        }
        let exist = self.still_exist(ended.iter().map(|turn| &turn.track)).unwrap_or_else(|_| vec![false; ended.len()]);
        ended.into_iter().zip(exist).for_each(|(turn, exists)| self.end_turn(turn, exists));
        self.look_at(now);
    }

    /// Abandons the turns of lanes that have been sought again or are leaving.
    pub(super) fn cancel_turns(&mut self) {
        let is_void = |turn: &mut Turn| self.lanes[&turn.track.partition].phase != Phase::Fetching;
        let void: Vec<Turn> = self.turns.extract_if(.., is_void).collect();
        self.stop_fetching(&void);
    }

    fn stop_fetching(&mut self, turns: &[Turn]) {
        let tracks = turns.iter().map(|turn| &*turn.track);
        if !turns.is_empty() && self.fetcher.as_mut().is_some_and(|fetcher| fetcher.end(tracks).is_err()) {
            self.drop_fetcher();
        }
    }

    /// After an error it is not known what librdkafka is fetching, so every turn starts over with a new one.
    fn drop_fetcher(&mut self) {
        self.fetcher = None;
        for turn in self.turns.drain(..) {
            let lane = &mut self.lanes[&turn.track.partition];
            lane.phase = Phase::Paused;
            lane.rest();
        }
        self.look_at(Instant::now());
    }

    fn end_turn(&mut self, turn: Turn, topic_exists: bool) {
        let Turn { track, mut records, count, mut credit, position, arrivals, ending, .. } = turn;
        let lane = &mut self.lanes[&track.partition];
        lane.phase = if ending == Some(Ending::OutOfRange) { Phase::OutOfRange } else { Phase::Paused };
        lane.needed_bytes = if let Some(Ending::Full(bytes)) = ending { bytes } else { 0 };
        if !topic_exists || position == lane.position {
            if let Some(Ending::Failed(reason)) = &ending {
                let outage = lane.outage.get_or_insert_with(|| Box::new(self.ledger.outage(&track.label())));
                outage.raise(format!("cannot read {} at offset {position}: {reason}", track.label()));
            }
            if !topic_exists || !matches!(ending, Some(Ending::Full(_) | Ending::OutOfRange)) {
                lane.rest();
            }
            return;
        }
        if let Some(record_bytes) = records.len().checked_div(count) {
            lane.record_bytes = record_bytes + 1;
        }
        let is_first = lane.sent.iter().all(|sent| sent.arrivals.is_none());
        lane.advance(Sent { end: position, arrivals }, ending == Some(Ending::CaughtUp));
        let (partition, epoch) = (track.partition.clone(), lane.epoch);
        self.note_fetched(&track, position, arrivals.filter(|_| is_first).map(|(first, _)| first));
        records.shrink_to_fit();
        credit.shrink_to(records.len());
        self.send(Event::Slice(Slice { partition, epoch, records: records.into(), end: Offset(position), credit }));
    }

    fn note_fetched(&self, track: &Arc<Track>, end: u64, oldest: Option<Time>) {
        self.ledger.grow(track, end, Time::now());
        if oldest.is_some() {
            let mut progress = track.progress(self.reader);
            (progress.oldest, progress.dated) = (oldest, true);
        }
    }
}
