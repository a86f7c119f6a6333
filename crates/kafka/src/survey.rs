//! The thread that keeps a ledger fresh. Its pauses grow with the number of partitions, so that its share of a core
//! does not.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use ropeway_core::{Time, log::Partition, status::AlarmKind};

use crate::{
    Error, Result,
    admin::Edge,
    fetcher::Sampler,
    ledger::{Catalog, Ledger, Track},
    start,
    worker::Workers,
};

/// Between looks at the partitions' ends: this much, and this much more for each partition.
const PAUSE: (Duration, Duration) = (Duration::from_millis(100), Duration::from_micros(200));
/// Between listings of the cluster's topics, likewise, counting every partition that the cluster has.
const LISTING_PAUSE: (Duration, Duration) = (Duration::from_secs(2), Duration::from_millis(1));
/// Keeps a run of requests for a refresh, or an outage, from becoming a busy loop.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(500);
/// A backlog estimated to be older than this is dated by fetching its first record, in a few partitions at a time.
const DATING_AGE: Duration = Duration::from_secs(5);
const DATING_PAUSE: Duration = Duration::from_secs(2);
/// A new topic or leader takes a moment to answer.
const USUAL_SILENCE: Duration = Duration::from_secs(1);
const DATED_AT_ONCE: usize = 16;

pub fn spawn(ledger: &Arc<Ledger>, workers: &Workers) -> Result<()> {
    let now = Instant::now();
    let survey = Survey {
        ledger: ledger.clone(),
        sampler: Sampler::default(),
        tracks: Vec::new(),
        seen_ends: Vec::new(),
        silent_since: None,
        next_listing: now,
        next_dating: now,
    };
    workers.spawn("survey", move || survey.run())
}

struct Survey {
    ledger: Arc<Ledger>,
    sampler: Sampler,
    /// The catalog's tracks, with each topic's together.
    tracks: Vec<Arc<Track>>,
    /// What Kafka last gave as the end of each.
    seen_ends: Vec<Option<u64>>,
    silent_since: Option<Instant>,
    next_listing: Instant,
    next_dating: Instant,
}

impl Survey {
    fn run(mut self) {
        let ledger = self.ledger.clone();
        let mut outage = ledger.outage("");
        let mut pause = Duration::ZERO;
        loop {
            let orders = ledger.wait_for_orders(pause);
            if orders.stop {
                return;
            }
            let cluster = ledger.scope.cluster.name();
            let outcome =
                self.look(orders.refresh).map_err(|error| Error(format!("Kafka cluster `{cluster}`: {error}")));
            pause = PAUSE.0 + PAUSE.1 * self.tracks.len() as u32 - SHORTEST_PAUSE;
            if outage.follow(outcome).is_none() {
                // A listing also tells librdkafka of new leaders.
                (self.next_listing, pause) = (Instant::now(), pause.max(PAUSE_AFTER_FAILURE));
            }
            std::thread::sleep(SHORTEST_PAUSE);
        }
    }

    fn look(&mut self, refresh: bool) -> Result<()> {
        let version = self.ledger.version();
        if refresh || Instant::now() >= self.next_listing {
            self.list_topics()?;
            self.read_lows()?;
        }
        if !self.ledger.is_known() {
            start::pin(&self.ledger, &self.tracks)?;
        }
        let silent = self.read_ends()?;
        for reader in 0..self.ledger.scope.groups.len() {
            let elsewhere = |track: &&Arc<Track>| {
                let progress = track.progress(reader);
                !progress.local && track.waiting(&progress) > 0
            };
            self.ledger.read_progress(reader, &self.tracks.iter().filter(elsewhere).cloned().collect::<Vec<_>>())?;
        }
        self.ledger.settle(version);
        if Instant::now() >= self.next_dating {
            (0..self.ledger.scope.groups.len()).for_each(|reader| self.date_backlog(reader));
            self.next_dating = Instant::now() + DATING_PAUSE;
        }
        self.ledger.set_known();
        self.silent_since = (!silent.is_empty()).then(|| self.silent_since.unwrap_or_else(Instant::now));
        match silent.first().filter(|_| self.silent_since.is_some_and(|since| since.elapsed() > USUAL_SILENCE)) {
            Some(track) => Err(Error(format!("{} partitions do not answer, such as {}", silent.len(), track.label()))),
            None => Ok(()),
        }
    }

    fn list_topics(&mut self) -> Result<()> {
        let Ledger { scope, admin, .. } = &*self.ledger;
        let metadata = admin.metadata()?;
        let names = metadata.topics().iter().map(|topic| topic.name());
        let wanted = |name: &&str| scope.managed.iter().chain(&scope.foreign).any(|pattern| pattern.matches(name));
        let described = admin.describe(names.filter(wanted))?;
        let partitions: usize = metadata.topics().iter().map(|topic| topic.partitions().len()).sum();
        self.next_listing = Instant::now() + LISTING_PAUSE.0 + LISTING_PAUSE.1 * partitions as u32;

        let (old, brokers) = (self.ledger.catalog(), metadata.brokers().len());
        let known = |name: &str, id: &str| {
            old.topics.get(name).filter(|tracks| tracks.first().is_some_and(|first| *first.topic_id == *id))
        };
        let is_known =
            |(name, (id, count)): (&String, &(String, usize))| known(name, id).is_some_and(|it| it.len() >= *count);
        if (brokers, described.len()) == (old.brokers, old.topics.len()) && described.iter().all(is_known) {
            return Ok(());
        }

        let mut new = Catalog { cluster_id: admin.cluster_id()?, brokers, topics: HashMap::default() };
        for (name, (id, count)) in &described {
            let mut tracks = known(name, id).cloned().unwrap_or_default();
            let (name, id): (Arc<str>, Arc<str>) = ((**name).into(), (**id).into());
            let track = |number| Arc::new(Track::new(scope, &new.cluster_id, name.clone(), id.clone(), number as i32));
            tracks.extend((tracks.len()..*count).map(track));
            new.topics.insert(name, tracks);
        }
        old.tracks().filter(|track| !new.holds(track)).for_each(|track| self.report_deletion(track));
        let ends: HashMap<&Partition, _> =
            self.tracks.iter().map(|track| &track.partition).zip(&self.seen_ends).collect();
        self.seen_ends = new.tracks().map(|track| ends.get(&track.partition).and_then(|end| **end)).collect();
        self.tracks = new.tracks().cloned().collect();
        self.ledger.publish(new);
        Ok(())
    }

    fn report_deletion(&self, track: &Track) {
        let cursors = (0..self.ledger.scope.groups.len()).map(|reader| track.cursor(&track.progress(reader)));
        if let Some(cursor) = cursors.min().filter(|&cursor| cursor < track.end()) {
            let (label, last) = (track.label(), track.end() - 1);
            let message = format!("{label} was deleted from Kafka with offsets {cursor}..{last} unfinished");
            self.ledger.scope.monitor.raise(AlarmKind::DataLost, &track.partition.0, message);
        }
    }

    /// A partition's start matters only where some reader has no cursor, and in topics that ropeway trims.
    fn read_lows(&self) -> Result<()> {
        let readers = 0..self.ledger.scope.groups.len();
        let matters = |(track, seen): &(&Arc<Track>, &Option<u64>)| {
            let unread = readers.clone().any(|reader| track.progress(reader).finished.is_none());
            seen.is_none() || (track.low() < track.end() && (track.managed || unread))
        };
        let tracks = self.tracks.iter().zip(&self.seen_ends).filter(matters);
        let tracks: Vec<_> = tracks.map(|(track, _)| track.clone()).collect();
        for (track, low) in tracks.iter().zip(self.ledger.admin.offsets(&tracks, Edge::Start)?) {
            track.low.fetch_max(low.unwrap_or(0), SeqCst);
        }
        Ok(())
    }

    /// Returns the tracks that did not answer.
    fn read_ends(&mut self) -> Result<Vec<Arc<Track>>> {
        let ends = self.ledger.admin.offsets(&self.tracks, Edge::End)?;
        self.tracks.iter().zip(&ends).for_each(|(track, end)| track.is_silent.store(end.is_none(), SeqCst));
        let changed: Vec<usize> = (0..ends.len()).filter(|&index| ends[index] != self.seen_ends[index]).collect();
        // Offsets are asked for by name, so they may be those of a new topic with the old one's name.
        let ids = self.ledger.admin.describe(changed.iter().map(|&index| &*self.tracks[index].topic))?;
        let silent = (0..ends.len()).filter(|&index| ends[index].is_none());
        let silent = silent.map(|index| self.tracks[index].clone()).collect();
        let now = Time::now();
        for index in changed {
            let track = &self.tracks[index];
            let same_topic = ids.get(&*track.topic).is_some_and(|(id, _)| **id == *track.topic_id);
            let seen = std::mem::replace(&mut self.seen_ends[index], ends[index].filter(|_| same_topic));
            match self.seen_ends[index] {
                Some(end) if seen.is_some_and(|seen| end < seen) => self.ledger.shrink(track, end),
                Some(end) => self.ledger.grow(track, end, now),
                None => self.next_listing = Instant::now(),
            }
        }
        Ok(silent)
    }

    fn date_backlog(&mut self, reader: usize) {
        let recent = Time::now().minus(DATING_AGE);
        let undated = self.tracks.iter().filter_map(|track| {
            let progress = track.progress(reader);
            let doubtful = !progress.dated && track.waiting(&progress) > 0 && progress.oldest < Some(recent);
            doubtful.then(|| (progress.oldest, track.clone(), track.cursor(&progress).max(track.low())))
        });
        let mut undated: Vec<_> = undated.collect();
        undated.sort_unstable_by_key(|(oldest, ..)| *oldest);
        let places: Vec<_> =
            undated.into_iter().take(DATED_AT_ONCE).map(|(_, track, cursor)| (track, cursor)).collect();
        for ((track, cursor), sample) in places.iter().zip(self.sampler.sample(&self.ledger, &places)) {
            let mut progress = track.progress(reader);
            if track.cursor(&progress) <= *cursor {
                // Where there is no record to be had, the others get their turn first.
                progress.dated = sample.is_some();
                progress.oldest = Some(sample.map_or(recent, |sample| sample.first_arrival));
            }
        }
    }
}
