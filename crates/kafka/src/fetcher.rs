//! A consumer that belongs to no group and fetches just the partitions that it is told to, for as long as it is told to.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use rdkafka::consumer::{BaseConsumer, Consumer};
use ropeway_core::Time;

use crate::{
    Result,
    admin::{self, partition_list},
    cluster::Quiet,
    ffi::{self, Fetched},
    ledger::{Ledger, Track},
    wire,
};

const SAMPLE_FETCH_BYTES: usize = 16 << 10;
const SAMPLE_LIMIT: Duration = Duration::from_secs(1);
/// An answer that is being unpacked when its partition ends is left in that partition's own queue, megabytes of it,
/// until the partition begins again. It is thrown out after these times: the first is nearly always enough.
const SWEEP_DELAYS: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(500)];

pub struct Fetcher {
    consumer: BaseConsumer<Quiet>,
    /// The id of each topic that librdkafka has met.
    topics: HashMap<Arc<str>, Arc<str>>,
    /// For each of [`SWEEP_DELAYS`], the partitions that have ended, and when.
    unswept: [VecDeque<(Instant, Arc<str>, i32)>; 2],
}

impl Fetcher {
    /// librdkafka holds about two answers of `fetch_bytes` from each broker, unpacked.
    pub fn new(ledger: &Ledger, fetch_bytes: usize) -> Result<Self> {
        let fetch_bytes = &*fetch_bytes.to_string();
        let settings = [
            ("enable.auto.offset.store", "false"),
            ("auto.offset.reset", "error"),
            ("isolation.level", "read_committed"),
            ("enable.partition.eof", "true"),
            ("check.crcs", "true"),
            ("fetch.max.bytes", fetch_bytes),
            ("max.partition.fetch.bytes", fetch_bytes),
            ("queued.min.messages", "5000"),
            ("queued.max.messages.kbytes", "2048"),
            ("fetch.queue.backoff.ms", "1"),
            // Records are known to be there, and a waiting request holds up the next partition's.
            ("fetch.wait.max.ms", "5"),
            ("fetch.error.backoff.ms", "100"),
            // A batch is returned whole, however large. This is librdkafka's largest.
            ("receive.message.max.bytes", "2147483647"),
        ];
        // librdkafka assigns nothing without a group.
        let mut config = ledger.scope.cluster.lone_consumer(ledger.scope.first_group(), &settings);
        // This one limits only what is sent, but librdkafka refuses a smaller `fetch.max.bytes`.
        config.set("message.max.bytes", config.get("fetch.max.bytes").unwrap_or(fetch_bytes).to_owned());
        Ok(Self {
            consumer: config.create_with_context(Quiet)?,
            topics: HashMap::default(),
            unswept: Default::default(),
        })
    }

    /// False if it has met another topic of that name, whose leaders and epochs librdkafka may still remember.
    pub fn suits(&self, track: &Track) -> bool {
        self.topics.get(&track.topic).is_none_or(|id| *id == track.topic_id)
    }

    pub fn begin(&mut self, places: &[(Arc<Track>, u64)]) -> Result<()> {
        for (track, _) in places {
            if !self.topics.contains_key(&track.topic) {
                // Left to itself, librdkafka looks for a new topic's leaders only once a second.
                self.consumer.fetch_metadata(Some(&track.topic), admin::TIMEOUT)?;
                self.topics.insert(track.topic.clone(), track.topic_id.clone());
            }
        }
        Ok(self.consumer.incremental_assign(&partition_list(places.iter().map(|(track, at)| (&**track, *at))))?)
    }

    /// Whatever was fetched ahead for these is discarded, and never mixes with a later [`Self::begin`].
    pub fn end<'a>(&mut self, tracks: impl Iterator<Item = &'a Track> + Clone) -> Result<()> {
        let now = Instant::now();
        for unswept in &mut self.unswept {
            unswept.extend(tracks.clone().map(|track| (now, track.topic.clone(), track.number)));
        }
        Ok(self.consumer.incremental_unassign(&partition_list(tracks.map(|track| (track, 0))))?)
    }

    pub fn poll(&mut self, timeout: Duration, mut take: impl FnMut(Fetched<'_>)) {
        ffi::consume(self.consumer.client(), None, timeout, &mut take);
        let now = Instant::now();
        for (unswept, delay) in self.unswept.iter_mut().zip(SWEEP_DELAYS) {
            while let Some((_, topic, number)) = unswept.pop_front_if(|(ended, ..)| *ended + delay <= now) {
                // If the partition has begun again, its queue leads to the common one, whose records count.
                ffi::consume(self.consumer.client(), Some((&topic, number)), Duration::ZERO, &mut take);
            }
        }
    }
}

impl Fetched<'_> {
    pub fn is_from(&self, track: &Track) -> bool {
        self.partition() == track.number && self.topic() == track.topic.as_bytes()
    }
}

/// The first few records at some offset.
#[derive(Clone, Copy)]
pub struct Sample {
    pub first_arrival: Time,
    pub records: u64,
    pub bytes: u64,
}

/// Looks at records to estimate what Kafka does not tell: the age of a backlog and the size of a topic.
#[derive(Default)]
pub struct Sampler(Option<Fetcher>);

impl Sampler {
    /// A sample from each place that gives one in time.
    pub fn sample(&mut self, ledger: &Ledger, places: &[(Arc<Track>, u64)]) -> Vec<Option<Sample>> {
        let mut samples = vec![None; places.len()];
        if let Some(fetcher) = &mut self.0 {
            // Errors queue up until they are polled.
            fetcher.poll(Duration::ZERO, |_| {});
        }
        if !places.is_empty()
            && let Err(error) = self.fill(ledger, places, &mut samples)
        {
            tracing::debug!(%error, "cannot sample Kafka records");
        }
        samples
    }

    fn fill(&mut self, ledger: &Ledger, places: &[(Arc<Track>, u64)], samples: &mut [Option<Sample>]) -> Result<()> {
        let usable = self.0.take().filter(|fetcher| places.iter().all(|(track, _)| fetcher.suits(track)));
        let mut fetcher = usable.map_or_else(|| Fetcher::new(ledger, SAMPLE_FETCH_BYTES), Ok)?;
        fetcher.begin(places)?;
        let deadline = Instant::now() + SAMPLE_LIMIT;
        let mut open: Vec<usize> = (0..places.len()).collect();
        while !open.is_empty() {
            let mut answered = vec![Instant::now() > deadline; places.len()];
            fetcher.poll(Duration::from_millis(50), |fetched| {
                let Some(&index) = open.iter().find(|&&index| fetched.is_from(&places[index].0)) else { return };
                answered[index] = true;
                if fetched.error().is_none() {
                    let first = || Sample { first_arrival: wire::arrival(&fetched), records: 0, bytes: 0 };
                    let sample = samples[index].get_or_insert_with(first);
                    sample.records += 1;
                    sample.bytes += wire::size(fetched.key(), fetched.value(), fetched.headers()) as u64;
                }
            });
            let done: Vec<usize> = open.extract_if(.., |index| answered[*index]).collect();
            fetcher.end(done.iter().map(|&index| &*places[index].0))?;
        }
        self.0 = Some(fetcher);
        Ok(())
    }
}
