//! Keeps one source's topics within `max_size`, by trimming what every reader has finished.
//!
//! librdkafka cannot ask for a partition's size, and Kafka's figure would include segments that are only waiting to be
//! deleted. So sizes are counted here, before compression: exactly for what this instance writes, and at the same bytes
//! per record for what others write. What was there at the start is sampled.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use foldhash::HashMap;
use ropeway_core::log::Partition;

use super::{WriterOptions, producer::Written};
use crate::{
    Error, Result, TopicPattern,
    fetcher::Sampler,
    ledger::{Catalog, Ledger, Track},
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
    partitions: HashMap<Partition, (Arc<Track>, Sizes)>,
    used: u64,
    next_recount: Instant,
    /// Over all of the last round.
    record_bytes: Option<u64>,
}

/// The bytes in each run of a partition's offsets, taken to be spread evenly within the run.
#[derive(Debug, Default)]
struct Sizes {
    start: u64,
    /// Each run's end and bytes.
    runs: VecDeque<(u64, u64)>,
    record_bytes: Option<u64>,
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
            used: 0,
            next_recount: Instant::now(),
            record_bytes: None,
        }
    }

    /// An append larger than the whole log passes alone.
    pub fn has(&self, bytes: u64) -> bool {
        self.used + bytes <= self.max_size
    }

    /// Says whether `bytes` can be written, trimming if need be. More than `max_size` passes once the log is empty.
    pub fn make(&mut self, bytes: u64) -> Result<bool> {
        if !self.ledger.is_known() {
            return Ok(false);
        }
        if Instant::now() >= self.next_recount || !Arc::ptr_eq(&self.catalog, &self.ledger.catalog()) {
            self.recount();
        }
        if !self.has(bytes) && self.finished_bytes() > 0 {
            self.trim(self.used + bytes - self.max_size + self.max_size / HEADROOM_SHARE)?;
            self.recount();
        }
        Ok(self.has(bytes) || self.used == 0)
    }

    pub fn add(&mut self, track: &Track, written: &Written<'_>) {
        let run_bytes = self.run_bytes();
        self.record_bytes = Some(written.bytes.div_ceil(written.records));
        if let Some((_, sizes)) = self.partitions.get_mut(&track.partition) {
            sizes.record_bytes = self.record_bytes;
            self.used += sizes.extend(written.end, written.bytes.div_ceil(written.records), run_bytes);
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

    fn recount(&mut self) {
        let catalog = self.ledger.catalog();
        if !Arc::ptr_eq(&catalog, &self.catalog) {
            self.adopt(catalog);
        }
        let run_bytes = self.run_bytes();
        self.used = 0;
        for (track, sizes) in self.partitions.values_mut() {
            sizes.cut(track.low());
            sizes.extend(
                track.end(),
                sizes.record_bytes.or(self.record_bytes).unwrap_or(GUESSED_RECORD_BYTES),
                run_bytes,
            );
            self.used += sizes.below(u64::MAX);
        }
        self.next_recount = Instant::now() + RECOUNT_PAUSE;
    }

    fn adopt(&mut self, catalog: Arc<Catalog>) {
        self.partitions.retain(|_, (track, _)| catalog.holds(track));
        let ours = catalog.topics.iter().filter(|(topic, _)| self.topics.iter().any(|pattern| pattern.matches(topic)));
        let new = ours.flat_map(|(_, tracks)| tracks).filter(|track| !self.partitions.contains_key(&track.partition));
        let mut new: Vec<_> = new.cloned().collect();
        new.sort_by_cached_key(|track| std::cmp::Reverse(track.end().saturating_sub(track.low())));
        let fullest = new.iter().take(SAMPLED_PARTITIONS).filter(|track| track.low() < track.end());
        let places: Vec<_> = fullest.map(|track| (track.clone(), track.low())).collect();
        let mut samples = Sampler::default().sample(&self.ledger, &places).into_iter();
        for track in new {
            let record_bytes = samples.next().flatten().map(|sample| sample.bytes.div_ceil(sample.records));
            self.record_bytes = record_bytes.or(self.record_bytes);
            self.partitions.insert(track.partition.clone(), (track, Sizes { record_bytes, ..Sizes::default() }));
        }
        self.catalog = catalog;
    }

    /// Deletes the same share of every partition's finished records, oldest first.
    fn trim(&mut self, bytes: u64) -> Result<()> {
        // A reader that was given a new store starts over, and only its group shows that.
        let tracks: Vec<_> = self.tracks().filter(|track| self.finished(track) > track.low()).cloned().collect();
        (0..self.readers.len()).try_for_each(|reader| self.ledger.read_progress(reader, &tracks))?;

        let share = (bytes as f64 / self.finished_bytes().max(1) as f64).min(1.0);
        let cuts = self.partitions.values().filter_map(|(track, sizes)| {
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
        self.partitions.values().map(|(track, sizes)| sizes.below(self.finished(track))).sum()
    }

    fn tracks(&self) -> impl Iterator<Item = &Arc<Track>> {
        self.partitions.values().map(|(track, _)| track)
    }

    fn run_bytes(&self) -> u64 {
        self.max_size / RUNS_PER_PARTITION / self.partitions.len().max(1) as u64
    }
}

impl Sizes {
    /// Returns the bytes added. The last run grows until it has `run_bytes`.
    fn extend(&mut self, end: u64, record_bytes: u64, run_bytes: u64) -> u64 {
        let bytes = end.saturating_sub(self.runs.back().map_or(self.start, |(end, _)| *end)) * record_bytes;
        match self.runs.back_mut() {
            _ if bytes == 0 => {}
            Some(last) if last.1 < run_bytes => *last = (end, last.1 + bytes),
            _ => self.runs.push_back((end, bytes)),
        }
        bytes
    }

    /// Forgets what is below `low`.
    fn cut(&mut self, low: u64) {
        while let Some((end, _)) = self.runs.pop_front_if(|(end, _)| *end <= low) {
            self.start = end;
        }
        let gone = self.below(low);
        self.start = self.start.max(low);
        self.runs.front_mut().into_iter().for_each(|(_, bytes)| *bytes -= gone);
    }

    fn below(&self, offset: u64) -> u64 {
        let within = |(start, end, bytes): (u64, u64, u64)| part(bytes, offset.clamp(start, end) - start, end - start);
        self.spans().map(within).sum()
    }

    /// The first offset with at least `bytes` below it, or else the end.
    fn after(&self, mut bytes: u64) -> u64 {
        let mut offset = self.start;
        for (start, end, run_bytes) in self.spans() {
            if bytes < run_bytes {
                return end - part(end - start, run_bytes - bytes, run_bytes);
            }
            (bytes, offset) = (bytes - run_bytes, end);
        }
        offset
    }

    fn spans(&self) -> impl Iterator<Item = (u64, u64, u64)> {
        self.runs.iter().scan(self.start, |start, &(end, bytes)| Some((std::mem::replace(start, end), end, bytes)))
    }
}

fn part(whole: u64, numerator: u64, denominator: u64) -> u64 {
    (u128::from(whole) * u128::from(numerator) / u128::from(denominator)) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_follow_runs_of_small_and_large_records() {
        let mut sizes = Sizes::default();
        sizes.cut(100);
        assert_eq!(sizes.extend(200, 10, 500), 1000);
        assert_eq!(sizes.extend(210, 1000, 500), 10_000);
        assert_eq!(sizes.extend(205, 1000, 500), 0);
        assert_eq!([0, 150, 200, 205, 999].map(|offset| sizes.below(offset)), [0, 500, 1000, 6000, 11_000]);
        assert_eq!([0, 1, 1000, 1001, 99_999].map(|bytes| sizes.after(bytes)), [100, 101, 200, 201, 210]);
        sizes.cut(202);
        assert_eq!(sizes.below(u64::MAX), 8000);
        sizes.cut(300);
        assert_eq!((sizes.below(u64::MAX), sizes.extend(301, 7, 500)), (0, 7));
    }
}
