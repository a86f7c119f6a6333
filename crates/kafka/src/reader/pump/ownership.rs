//! Which partitions the pump has: the seats that the group granted, as the catalog names them today.

use std::{
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use foldhash::HashSet;
use ropeway_core::log::{Event, Partition};
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::Pump;
use crate::reader::{
    Seat,
    lane::{Lane, Phase},
};

/// The rest of the group waits meanwhile. Going over it is safe: the store's checkpoints fence a late owner.
const RELEASE_LIMIT: Duration = Duration::from_secs(5);

/// Revoked partitions that the reader has not let go of.
pub struct Release {
    partitions: Vec<Partition>,
    released: oneshot::Receiver<()>,
    deadline: Instant,
    /// The member waits until this is dropped.
    _member: mpsc::Sender<()>,
}

impl Pump {
    pub(super) fn grant(&mut self, seats: Vec<Seat>) {
        let catalog = self.ledger.catalog();
        if seats.iter().any(|(topic, number)| catalog.track(topic, *number).is_none()) {
            self.ledger.request_refresh();
        }
        self.granted.extend(seats);
        self.catalog = None;
    }

    /// With no member waiting, the partitions are lost rather than handed over.
    pub(super) fn revoke(&mut self, seats: Vec<Seat>, member: Option<mpsc::Sender<()>>) {
        seats.iter().for_each(|seat| _ = self.granted.remove(seat));
        let seats: HashSet<(&str, i32)> = seats.iter().map(|(topic, number)| (&**topic, *number)).collect();
        let lanes = self.lanes.values().filter(|lane| seats.contains(&(&*lane.track.topic, lane.track.number)));
        let partitions: Vec<_> = lanes.map(|lane| lane.track.partition.clone()).collect();
        self.leave(&partitions);
        match member {
            Some(member) if !partitions.is_empty() => {
                let (sender, released) = oneshot::channel();
                self.send(Event::Revoked { partitions: partitions.clone(), released: sender });
                self.releases.push(Release {
                    partitions,
                    released,
                    deadline: Instant::now() + RELEASE_LIMIT,
                    _member: member,
                });
            }
            _ => self.lose(partitions),
        }
    }

    pub(super) fn take_released(&mut self) -> Vec<Release> {
        let is_over = |release: &mut Release| {
            release.released.try_recv() != Err(TryRecvError::Empty) || Instant::now() > release.deadline
        };
        self.releases.extract_if(.., is_over).collect()
    }

    pub(super) fn complete(&mut self, release: Release) {
        self.forget(&release.partitions);
    }

    /// Opens a lane for each granted seat, and closes those of deleted topics.
    pub(super) fn match_catalog(&mut self) {
        let catalog = self.ledger.catalog();
        if self.catalog.as_ref().is_some_and(|matched| Arc::ptr_eq(matched, &catalog)) {
            return;
        }
        let deleted = self.lanes.values().filter(|lane| !catalog.holds(&lane.track));
        let deleted: Vec<_> = deleted.map(|lane| lane.track.partition.clone()).collect();
        self.leave(&deleted);
        // What was fetched before the deletion is the only copy, so it is finished first.
        self.lose(deleted.into_iter().filter(|partition| self.lanes[partition].sent.is_empty()).collect());
        self.outbox.cursors.lock().retain(|_, (track, _)| catalog.holds(track));

        let tracks = self.granted.iter().filter_map(|(topic, number)| catalog.track(topic, *number));
        let mut new: Vec<_> = tracks.filter(|track| !self.lanes.contains_key(&track.partition)).cloned().collect();
        new.sort_unstable_by(|a, b| (&a.topic, a.number).cmp(&(&b.topic, b.number)));
        if !new.is_empty() {
            self.send(Event::Assigned(new.iter().map(|track| track.partition.clone()).collect()));
            self.lanes.extend(new.into_iter().map(|track| (track.partition.clone(), Lane::new(track))));
        }
        self.catalog = Some(catalog);
    }

    fn leave(&mut self, partitions: &[Partition]) {
        partitions.iter().for_each(|partition| self.lanes[partition].phase = Phase::Leaving);
        self.cancel_turns();
    }

    fn lose(&mut self, partitions: Vec<Partition>) {
        if !partitions.is_empty() {
            self.forget(&partitions);
            partitions.iter().for_each(|partition| _ = self.outbox.cursors.lock().remove(partition));
            self.send(Event::Lost(partitions));
        }
    }

    fn forget(&mut self, partitions: &[Partition]) {
        for lane in partitions.iter().filter_map(|partition| self.lanes.swap_remove(partition)) {
            lane.track.progress(self.reader).local = false;
        }
        self.catalog = None;
    }
}
