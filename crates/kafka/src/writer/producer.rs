//! An idempotent producer that keeps each partition's order, and stops rather than leave a hole.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use rdkafka::{
    ClientContext, Message,
    config::RDKafkaLogLevel,
    error::KafkaError,
    message::{Header, OwnedHeaders},
    producer::{BaseRecord, DeliveryResult, Producer as _, ProducerContext, ThreadedProducer},
};

use super::{Append, Route};
use crate::{Error, Result, admin, ffi, ledger::Ledger, wire::Encoder};

const BATCH_BYTES: usize = 512 << 10;
const FLUSH_WAIT: Duration = Duration::from_millis(200);

pub struct Producer {
    ledger: Arc<Ledger>,
    client: ThreadedProducer<Reports>,
    batch_bytes: usize,
    /// The id and partition count of each topic, as librdkafka knows it.
    topics: HashMap<Arc<str>, (Arc<str>, usize)>,
    /// The size of each record of the round.
    sizes: Vec<u32>,
}

/// Where Kafka put a record.
#[derive(Clone, Copy)]
pub struct Landing {
    partition: i32,
    /// Unknown if the answer to a first attempt was lost.
    offset: Option<u64>,
    bytes: u32,
}

/// What a round added to one partition.
pub struct Written<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub end: u64,
    pub records: u64,
    pub bytes: u64,
}

#[derive(Default)]
struct Reports {
    /// Each record's index in the round, with its partition and offset.
    landed: Mutex<Vec<(usize, i32, i64)>>,
    failure: Mutex<Option<String>>,
    last_error: Mutex<String>,
}

impl Producer {
    /// `batch_limit` is the smallest `max.message.bytes` among the topics.
    pub fn new(ledger: &Arc<Ledger>, batch_limit: usize) -> Result<Self> {
        let cluster = &ledger.scope.cluster;
        let batch_bytes = BATCH_BYTES.min(batch_limit / 2).max(1);
        let config = cluster.client(&[
            ("acks", "all"),
            ("enable.idempotence", "true"),
            ("enable.gapless.guarantee", "true"),
            ("message.timeout.ms", "0"),
            ("partitioner", "murmur2_random"),
            ("compression.type", cluster.compression()),
            ("batch.size", &batch_bytes.to_string()),
            // Each round ends with a flush, so this only keeps a round's batches whole.
            ("linger.ms", "100"),
            // Rounds and the topics' own limits bound these.
            ("queue.buffering.max.messages", "0"),
            ("message.max.bytes", "1000000000"),
        ]);
        let client = config.create_with_context(Reports::default())?;
        Ok(Self { ledger: ledger.clone(), client, batch_bytes, topics: HashMap::default(), sizes: Vec::new() })
    }

    /// False if its batches are too large, or one of the topics has been deleted since it wrote there.
    pub fn suits<'a>(&self, mut routes: impl Iterator<Item = &'a Route>, batch_limit: usize) -> bool {
        let catalog = self.ledger.catalog();
        let is_current = |route: &Route| {
            let current = catalog.track(&route.topic, 0).map(|track| &track.topic_id);
            self.topics.get(&route.topic).is_none_or(|(id, _)| Some(id) == current)
        };
        self.batch_bytes <= (batch_limit / 2).max(1) && routes.all(is_current)
    }

    /// Queues the records that have not landed, and stops at the first that librdkafka refuses.
    pub fn send(&mut self, round: &[Append], landed: &[Option<Landing>], encoder: &mut Encoder) -> Result<()> {
        self.sizes.clear();
        round.iter().try_for_each(|append| self.meet(&append.route.topic))?;
        let records = round.iter().flat_map(|append| append.records.iter().map(|record| (&append.route, record)));
        for (index, (route, record)) in records.enumerate() {
            let outgoing = encoder.encode(&record, &route.topic);
            self.sizes.push(outgoing.size() as u32);
            if landed[index].is_some() {
                continue;
            }
            let headers = outgoing.headers().fold(OwnedHeaders::new_with_capacity(2), |headers, (name, value)| {
                headers.insert(Header { key: &String::from_utf8_lossy(name), value })
            });
            let record = BaseRecord {
                topic: &route.topic,
                partition: route.partition,
                payload: outgoing.value,
                key: outgoing.key,
                timestamp: Some(outgoing.timestamp),
                headers: Some(headers),
                delivery_opaque: index,
            };
            self.client
                .send(record)
                .map_err(|(error, _)| Error(format!("cannot write to {}: {error}", route.topic)))?;
        }
        Ok(())
    }

    /// Waits a little, and says whether every queued record has had its answer.
    pub fn flush(&self) -> bool {
        ffi::flush(self.client.client(), FLUSH_WAIT)
    }

    /// Notes the records that have landed, and fails if any was turned down.
    pub fn collect(&self, landed: &mut [Option<Landing>]) -> Result<()> {
        let reports = self.client.context();
        for (index, partition, offset) in reports.landed.lock().drain(..) {
            landed[index] = Some(Landing { partition, offset: offset.try_into().ok(), bytes: self.sizes[index] });
        }
        let fatal = self.client.client().fatal_error().map(|(_, reason)| reason);
        reports.failure.lock().take().or(fatal).map_or(Ok(()), |reason| Err(Error(reason)))
    }

    pub fn describe_silence(&self) -> String {
        let (cluster, error) = (self.ledger.scope.cluster.name(), self.client.context().last_error.lock());
        let cause = if error.is_empty() { "are enough replicas in sync?" } else { &error };
        format!("Kafka cluster `{cluster}` has not confirmed a write, and senders wait: {cause}")
    }

    /// Tells librdkafka at once of a new topic or new partitions.
    fn meet(&mut self, topic: &Arc<str>) -> Result<()> {
        let catalog = self.ledger.catalog();
        let tracks = catalog.topics.get(topic).filter(|tracks| !tracks.is_empty());
        let tracks = tracks.ok_or_else(|| Error(format!("the topic {topic} has been deleted")))?;
        if self.topics.get(topic).is_none_or(|(_, partitions)| *partitions != tracks.len()) {
            self.client.client().fetch_metadata(Some(topic), admin::TIMEOUT)?;
            self.topics.insert(topic.clone(), (tracks[0].topic_id.clone(), tracks.len()));
        }
        Ok(())
    }
}

pub fn tally<'a>(round: &'a [Append], landed: &[Option<Landing>]) -> Vec<Written<'a>> {
    let mut tally: HashMap<(&str, i32), Written<'a>> = HashMap::default();
    let topics = round.iter().flat_map(|append| std::iter::repeat_n(&*append.route.topic, append.records.len()));
    for (topic, Landing { partition, offset, bytes }) in topics.zip(landed.iter().flatten().copied()) {
        let written =
            tally.entry((topic, partition)).or_insert(Written { topic, partition, end: 0, records: 0, bytes: 0 });
        written.end = written.end.max(offset.map_or(0, |offset| offset + 1));
        written.records += 1;
        written.bytes += u64::from(bytes);
    }
    tally.into_values().collect()
}

impl ClientContext for Reports {
    /// Alarms tell of an outage once, where librdkafka does at every attempt.
    fn log(&self, _: RDKafkaLogLevel, _: &str, message: &str) {
        tracing::debug!("librdkafka: {message}");
    }

    fn error(&self, _: KafkaError, reason: &str) {
        reason.clone_into(&mut self.last_error.lock());
    }
}

impl ProducerContext for Reports {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, index: usize) {
        match result {
            Ok(message) => self.landed.lock().push((index, message.partition(), message.offset())),
            Err((error, message)) => {
                self.failure.lock().get_or_insert_with(|| format!("cannot write to {}: {error}", message.topic()));
            }
        }
    }
}
