//! Where each lane stands: seeking, finishing, finding a start, and finding out what Kafka no longer has.

use std::{sync::Arc, time::Instant};

use ropeway_core::{
    Credit, Offset, Time,
    log::{Event, Gap, Partition, SLICES_AHEAD, Slice},
};

use super::Pump;
use crate::{
    Result,
    admin::Edge,
    ledger::Track,
    reader::lane::{Lane, Phase, Sent},
    start,
};

impl Pump {
    pub(super) fn seek(&mut self, partition: &Partition, cursor: Option<Offset>, epoch: u64) {
        let Some(lane) = self.lanes.get_mut(partition).filter(|lane| lane.phase != Phase::Leaving) else { return };
        let was_fetching = lane.phase == Phase::Fetching;
        *lane = Lane::new(lane.track.clone());
        lane.epoch = epoch;
        lane.phase = Phase::FindingStart;
        if let Some(Offset(cursor)) = cursor {
            (lane.phase, lane.position) = (Phase::Paused, cursor);
            let track = lane.track.clone();
            self.set_cursor(&track, cursor, None);
            self.outbox.cursors.lock().insert(partition.clone(), (track, cursor));
        }
        if was_fetching {
            self.cancel_turns();
        }
    }

    pub(super) fn finish(&mut self, partition: &Partition, cursor: u64) {
        let is_sought = |lane: &&mut Lane| !matches!(lane.phase, Phase::AwaitingSeek | Phase::FindingStart);
        let Some(lane) = self.lanes.get_mut(partition).filter(is_sought) else { return };
        let (oldest, track) = (lane.finish(cursor), lane.track.clone());
        let is_leaving = lane.phase == Phase::Leaving;
        self.set_cursor(&track, cursor, oldest);
        if is_leaving && !self.ledger.catalog().holds(&track) {
            self.catalog = None;
        } else {
            self.outbox.cursors.lock().insert(partition.clone(), (track, cursor));
        }
    }

    /// Asks Kafka about the lanes that cannot be fetched until it has answered.
    pub(super) fn place(&mut self, starting: Vec<Arc<Track>>, doubted: Vec<Arc<Track>>) {
        if !starting.is_empty() {
            let starts = start::resolve(&self.ledger, self.reader, self.resume_from_group, &starting);
            let starts = self.start_outage.follow(starts).unwrap_or_else(|| vec![None; starting.len()]);
            starting.iter().zip(starts).for_each(|(track, start)| self.start_at(track, start));
        }
        if !doubted.is_empty() {
            let ranges = self.ranges(&doubted).unwrap_or_else(|_| vec![None; doubted.len()]);
            doubted.iter().zip(ranges).for_each(|(track, range)| self.bring_into(track, range));
        }
        self.look_at(Instant::now());
    }

    fn start_at(&mut self, track: &Arc<Track>, start: Option<u64>) {
        let lane = &mut self.lanes[&track.partition];
        let Some(start) = start else { return lane.rest() };
        lane.phase = Phase::Paused;
        lane.advance(Sent { end: start, arrivals: None }, true);
        // The empty slice gives the partition a checkpoint, so that `start` is never looked at again.
        let (partition, epoch, end) = (track.partition.clone(), lane.epoch, Offset(start));
        self.set_cursor(track, start, None);
        self.send(Event::Slice(Slice {
            partition,
            epoch,
            records: Default::default(),
            end,
            credit: Credit::default(),
        }));
    }

    fn ranges(&self, tracks: &[Arc<Track>]) -> Result<Vec<Option<(u64, u64)>>> {
        let lows = self.ledger.admin.offsets(tracks, Edge::Start)?;
        let highs = self.ledger.admin.offsets(tracks, Edge::WrittenEnd)?;
        let edges = lows.into_iter().zip(highs).zip(self.still_exist(tracks.iter())?);
        Ok(edges.map(|((low, high), exists)| low.zip(high).filter(|_| exists)).collect())
    }

    fn bring_into(&mut self, track: &Arc<Track>, range: Option<(u64, u64)>) {
        let lane = &mut self.lanes[&track.partition];
        let (label, position) = (track.label(), lane.position);
        let (offsets, description) = match range {
            Some((low, _)) if position < low && lane.sent.len() < SLICES_AHEAD => (
                position..low,
                format!(
                    "Kafka deleted {} offsets of {label}, {position}..{}, before they were read; lengthen the topic's \
                     retention",
                    low - position,
                    low - 1
                ),
            ),
            // A cursor that goes back must be the only one under way.
            Some((_, high)) if position > high && lane.sent.is_empty() => (
                high..high,
                format!(
                    "Kafka cut {label} back to offset {high} after it was read up to {position}, as an unclean leader \
                     election does; what was written in place of those offsets before now is not read"
                ),
            ),
            Some((low, high)) if (low..=high).contains(&position) => {
                if lane.phase == Phase::OutOfRange {
                    lane.rest();
                }
                return (lane.phase, lane.doubted_end) = (Phase::Paused, Some(track.end()));
            }
            _ => return lane.rest(),
        };
        lane.phase = Phase::Paused;
        lane.advance(Sent { end: offsets.end, arrivals: None }, false);
        let (partition, epoch) = (track.partition.clone(), lane.epoch);
        self.send(Event::Gap(Gap {
            partition,
            epoch,
            offsets: Offset(offsets.start)..Offset(offsets.end),
            description,
        }));
    }

    /// Whether each track's topic is still the one that has its name. librdkafka follows a name to a recreated topic
    /// without saying so: only an answer given after a fetch shows which of the two the records came from.
    pub(super) fn still_exist<'a>(&self, tracks: impl Iterator<Item = &'a Arc<Track>> + Clone) -> Result<Vec<bool>> {
        let topics = self.ledger.admin.describe(tracks.clone().map(|track| &*track.topic))?;
        let exists = |track: &Arc<Track>| topics.get(&*track.topic).is_some_and(|(id, _)| **id == *track.topic_id);
        let exist: Vec<bool> = tracks.map(exists).collect();
        if exist.contains(&false) {
            self.ledger.request_refresh();
        }
        Ok(exist)
    }

    fn set_cursor(&self, track: &Track, cursor: u64, oldest: Option<Time>) {
        let mut progress = track.progress(self.reader);
        if oldest.is_some() || track.cursor(&progress) != cursor {
            (progress.oldest, progress.dated) = (oldest, oldest.is_some());
        }
        (progress.finished, progress.local) = (Some(cursor), true);
    }
}
