//! Keeps one source's topics within `max_size`, by trimming what every reader has finished.
//!
//! librdkafka cannot ask for a partition's size, and Kafka's figure would include segments that are only waiting to be
//! deleted. So sizes are counted here, before compression: exactly for what this instance writes, and at the same bytes
//! per record for what others write. What was there at the start is sampled.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use foldhash::HashMap;
use ropeway_core::log::Partition;

use super::{WriterOptions, producer::Written, sizes::Sizes, topics::MARK};
use crate::{
    Error, Result, TopicPattern,
    fetcher::Sampler,
    ledger::{Catalog, Ledger, Track},
    probe,
};

const RECOUNT_PAUSE: Duration = Duration::from_millis(100);
/// A trim frees this share of `max_size` beyond what is needed, so that trims are rare.
const HEADROOM_SHARE: u64 = 10;
/// About how many runs a full log's partitions have each.
const RUNS_PER_PARTITION: u64 = 16;
const SAMPLED_PARTITIONS: usize = 64;
const GUESSED_RECORD_BYTES: u64 = 256;

pub struct Room {
    ledger: Arc<Ledger>,
    topics: Vec<TopicPattern>,
    readers: Vec<String>,
    max_size: u64,
    /// What `partitions` was made from.
    catalog: Arc<Catalog>,
    partitions: HashMap<Partition, Counted>,
    /// By the topic's first partition.
    keepers: HashMap<Partition, Keeper>,
    used: u64,
    next_recount: Instant,
    /// Over all of the last round.
    record_bytes: Option<u64>,
}

struct Counted {
    track: Arc<Track>,
    sizes: Sizes,
    /// As last written or sampled.
    record_bytes: Option<u64>,
}

/// A source's patterns can also match other people's topics, which must never be trimmed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Keeper {
    Ropeway,
    /// Created by someone else with retention off. It becomes ours once we write to it.
    Nobody,
    Kafka,
}

impl Room {
    pub fn new(ledger: Arc<Ledger>, options: &WriterOptions) -> Self {
        Self {
            ledger,
            topics: options.topics.clone(),
            readers: options.readers.clone(),
            max_size: options.max_size,
            catalog: Arc::default(),
            partitions: HashMap::default(),
            keepers: HashMap::default(),
            used: 0,
            next_recount: Instant::now(),
            record_bytes: None,
        }
    }

    pub fn has(&self, bytes: u64) -> bool {
        self.used + bytes <= self.max_size
    }

    /// Says whether `bytes` can be written, trimming if need be. More than `max_size` passes once the log is empty.
    pub fn make(&mut self, bytes: u64) -> Result<bool> {
        if Instant::now() >= self.next_recount || !Arc::ptr_eq(&self.catalog, &self.ledger.catalog()) {
            self.recount()?;
        }
        if !self.has(bytes) && self.finished_bytes() > 0 {
            self.trim(self.used + bytes - self.max_size + self.max_size / HEADROOM_SHARE)?;
            self.recount()?;
        }
        Ok(self.has(bytes) || self.used == 0)
    }

    pub fn add(&mut self, track: &Track, written: &Written<'_>) {
        let run_bytes = self.run_bytes();
        self.record_bytes = Some(written.bytes.div_ceil(written.records));
        if let Some(counted) = self.partitions.get_mut(&track.partition) {
            counted.record_bytes = self.record_bytes;
            self.used += counted.sizes.extend(written.end, written.bytes.div_ceil(written.records), run_bytes);
        } else if let Some(first) = self.catalog.track(&track.topic, 0)
            && let Some(keeper @ Keeper::Nobody) = self.keepers.get_mut(&first.partition)
        {
            (*keeper, self.catalog) = (Keeper::Ropeway, Arc::default());
        }
    }

    pub fn describe_fullness(&self) -> String {
        let waiting = |reader| self.tracks().map(|track| track.waiting(&track.progress(reader))).sum::<u64>();
        let slowest = self.readers.iter().enumerate().map(|(reader, name)| (waiting(reader), name)).max();
        let (waiting, reader) = slowest.map_or((0, ""), |(waiting, name)| (waiting, name));
        let (used, limit) = (ByteSize(self.used), ByteSize(self.max_size));
        format!(
            "the log holds {used} of its max_size of {limit}, and senders wait until the reader `{reader}` has finished \
             some of its {waiting} messages; restore that reader, or raise max_size"
        )
    }

    fn recount(&mut self) -> Result<()> {
        let catalog = self.ledger.catalog();
        if !Arc::ptr_eq(&catalog, &self.catalog) {
            self.adopt(catalog)?;
        }
        let run_bytes = self.run_bytes();
        self.used = 0;
        for Counted { track, sizes, record_bytes } in self.partitions.values_mut() {
            sizes.cut(track.low());
            sizes.extend(track.end(), record_bytes.or(self.record_bytes).unwrap_or(GUESSED_RECORD_BYTES), run_bytes);
            self.used += sizes.below(u64::MAX);
        }
        self.next_recount = Instant::now() + RECOUNT_PAUSE;
        Ok(())
    }

    fn adopt(&mut self, catalog: Arc<Catalog>) -> Result<()> {
        self.partitions.retain(|_, counted| catalog.holds(&counted.track));
        self.find_keepers(&catalog)?;
        let is_ours = |first: &Arc<Track>| self.keepers.get(&first.partition) == Some(&Keeper::Ropeway);
        let ours = catalog.topics.values().filter(|tracks| tracks.first().is_some_and(is_ours));
        let new = ours.flatten().filter(|track| !self.partitions.contains_key(&track.partition));
        let mut new: Vec<_> = new.cloned().collect();
        new.sort_by_cached_key(|track| std::cmp::Reverse(track.end().saturating_sub(track.low())));
        let fullest = new.iter().take(SAMPLED_PARTITIONS).filter(|track| track.low() < track.end());
        let places: Vec<_> = fullest.map(|track| (track.clone(), track.low())).collect();
        let mut samples = Sampler::default().sample(&self.ledger, &places).into_iter();
        for track in new {
            let record_bytes = samples.next().flatten().map(|sample| sample.bytes.div_ceil(sample.records));
            self.record_bytes = record_bytes.or(self.record_bytes);
            self.partitions.insert(track.partition.clone(), Counted { track, sizes: Sizes::default(), record_bytes });
        }
        self.catalog = catalog;
        Ok(())
    }

    fn find_keepers(&mut self, catalog: &Catalog) -> Result<()> {
        let firsts = catalog.topics.values().filter_map(|tracks| tracks.first());
        let matching = firsts.filter(|first| self.topics.iter().any(|pattern| pattern.matches(&first.topic)));
        let new: Vec<_> = matching.filter(|first| !self.keepers.contains_key(&first.partition)).collect();
        let settings = self.ledger.admin.settings(&new.iter().map(|first| &*first.topic).collect::<Vec<_>>())?;
        for (first, settings) in new.into_iter().zip(settings) {
            let keeper = match settings.get(MARK.0) {
                Some(value) if value == MARK.1 => Keeper::Ropeway,
                _ if probe::retention_warning(&first.topic, &settings).is_some() => Keeper::Kafka,
                _ => Keeper::Nobody,
            };
            self.keepers.insert(first.partition.clone(), keeper);
        }
        Ok(())
    }

    /// Deletes the same share of every partition's finished records, oldest first.
    fn trim(&mut self, bytes: u64) -> Result<()> {
        // A reader that was given a new store starts over, and only its group shows that.
        let tracks: Vec<_> = self.tracks().filter(|track| self.finished(track) > track.low()).cloned().collect();
        (0..self.readers.len()).try_for_each(|reader| self.ledger.read_progress(reader, &tracks))?;

        let share = (bytes as f64 / self.finished_bytes().max(1) as f64).min(1.0);
        let cuts = self.partitions.values().filter_map(|Counted { track, sizes, .. }| {
            let finished = self.finished(track);
            let cut = sizes.after((sizes.below(finished) as f64 * share).ceil() as u64).min(finished);
            (cut > track.low()).then(|| (track.clone(), cut))
        });
        let cuts: Vec<_> = cuts.collect();
        self.ledger.admin.trim(&cuts).map_err(|error| Error(format!("the log is at its max_size: {error}")))?;
        cuts.iter().for_each(|(track, cut)| _ = track.low.fetch_max(*cut, SeqCst));
        Ok(())
    }

    /// The offset below which every reader has finished.
    fn finished(&self, track: &Track) -> u64 {
        (0..self.readers.len()).map(|reader| track.progress(reader).finished.unwrap_or(0)).min().unwrap_or(track.end())
    }

    fn finished_bytes(&self) -> u64 {
        self.partitions.values().map(|counted| counted.sizes.below(self.finished(&counted.track))).sum()
    }

    fn tracks(&self) -> impl Iterator<Item = &Arc<Track>> {
        self.partitions.values().map(|counted| &counted.track)
    }

    fn run_bytes(&self) -> u64 {
        self.max_size / RUNS_PER_PARTITION / self.partitions.len().max(1) as u64
    }
}
