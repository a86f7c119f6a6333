//! Questions and orders to a cluster. Each call blocks for a bounded time and covers many topics or partitions.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use rdkafka::{
    ClientContext, Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, ResourceSpecifier, TopicResult},
    consumer::{BaseConsumer, Consumer, ConsumerContext},
    error::{KafkaError, RDKafkaErrorCode},
    metadata::Metadata,
};

use crate::{
    Cluster, Error, Result,
    cluster::{Quiet, silenced},
    ffi,
    ledger::Track,
};

pub const TIMEOUT: Duration = Duration::from_secs(5);
/// Creating hundreds of partitions takes a cluster longer than answering a question.
const ORDER_TIMEOUT: Duration = Duration::from_secs(30);
/// librdkafka's work on a list of partitions grows with the square of its length.
pub const LIST_LENGTH: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    Start,
    /// Where a `read_committed` consumer stops.
    End,
    /// Past open transactions too.
    WrittenEnd,
    /// The first record at or after this many milliseconds, if there is one.
    Time(i64),
}

pub struct Committed {
    pub offset: u64,
    /// ropeway notes the topic's id here.
    pub note: String,
}

pub struct Admin {
    cluster: Cluster,
    /// The group whose consumer asks the questions that concern no group.
    group: String,
    clients: Mutex<Clients>,
    failure: LastFailure,
}

/// Each is made when it is first needed.
struct Clients {
    /// By group. They never join. librdkafka's admin client would do for any group, but crashes if the coordinator moves.
    consumers: HashMap<String, Arc<BaseConsumer<LastFailure>>>,
    orders: Option<Arc<AdminClient<Quiet>>>,
    since: Instant,
}

/// Why connecting last failed. A request only learns that it timed out.
#[derive(Clone, Default)]
struct LastFailure(Arc<Mutex<Option<String>>>);

impl Admin {
    /// Fails only for settings that cannot work, such as a missing certificate file.
    pub fn new(cluster: &Cluster, group: &str) -> Result<Self> {
        let (clients, failure) = (Mutex::new(Clients::none()), LastFailure::default());
        let admin = Self { cluster: cluster.clone(), group: group.to_owned(), clients, failure };
        admin.consumer(group)?;
        Ok(admin)
    }

    pub fn metadata(&self) -> Result<Metadata> {
        self.explain(self.consumer(&self.group)?.client().fetch_metadata(None, TIMEOUT).map_err(Error::from))
    }

    /// Each call leaks the id, in the `rdkafka` crate, so it is not for polling.
    pub fn cluster_id(&self) -> Result<String> {
        self.consumer(&self.group)?
            .client()
            .fetch_cluster_id(TIMEOUT)
            .ok_or_else(|| Error("the cluster has no id".into()))
    }

    /// The id and partition count of each of `names` that exists.
    pub fn describe<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<HashMap<String, (String, usize)>> {
        let mut names: Vec<&str> = names.into_iter().collect();
        names.sort_unstable();
        names.dedup();
        let lists: Vec<_> = names.chunks(LIST_LENGTH).collect();
        let descriptions = self.explain(ffi::describe_topics(self.consumer(&self.group)?.client(), &lists, TIMEOUT))?;
        let existing = descriptions.into_iter().filter_map(|topic| match topic.found {
            Ok(found) => Some(Ok((topic.name, found))),
            Err(RDKafkaErrorCode::UnknownTopicOrPartition) => None,
            Err(code) => Some(Err(Error(format!("topic {}: {code}", topic.name)))),
        });
        existing.collect()
    }

    /// The offset at `edge` of each track, or `None` where its leader gave none.
    pub fn offsets(&self, tracks: &[Arc<Track>], edge: Edge) -> Result<Vec<Option<u64>>> {
        let wanted = match edge {
            Edge::Start => Offset::Beginning,
            Edge::End | Edge::WrittenEnd => Offset::End,
            Edge::Time(millis) => Offset::Offset(millis.max(0)),
        };
        let found = ffi::list_offsets(
            self.consumer(&self.group)?.client(),
            &lists(tracks, wanted),
            edge != Edge::WrittenEnd,
            TIMEOUT,
        );
        let found = self.explain(found)?;
        let found: HashMap<_, _> = found.iter().map(|it| ((&*it.topic, it.partition), it.offset)).collect();
        Ok(tracks.iter().map(|track| found.get(&(&*track.topic, track.number)).copied()).collect())
    }

    /// What `group` has committed for each track, if anything.
    pub fn committed(&self, group: &str, tracks: &[Arc<Track>]) -> Result<Vec<Option<Committed>>> {
        let mut committed = Vec::with_capacity(tracks.len());
        let mut ask = |tracks: &[Arc<Track>], list| -> Result<()> {
            let found = self.consumer(group)?.committed_offsets(list, TIMEOUT)?;
            for entry in tracks.iter().map(|track| found.find_partition(&track.topic, track.number)) {
                let entry = entry.ok_or_else(|| Error("an answer lacks a partition".into()))?;
                entry.error()?;
                let offset = entry.offset().to_raw().and_then(|offset| offset.try_into().ok());
                committed.push(offset.map(|offset| Committed { offset, note: entry.metadata().to_owned() }));
            }
            Ok(())
        };
        for (tracks, list) in tracks.chunks(LIST_LENGTH).zip(lists(tracks, Offset::Invalid)) {
            self.explain(ask(tracks, list).map_err(|error| Error(format!("group {group}: {error}"))))?;
        }
        Ok(committed)
    }

    pub fn members(&self, group: &str) -> Result<usize> {
        self.explain(ffi::group_members(self.consumer(&self.group)?.client(), group, TIMEOUT))
    }

    /// The settings of each topic, in order.
    pub fn settings(&self, topics: &[&str]) -> Result<Vec<HashMap<String, String>>> {
        let mut settings = Vec::new();
        for topics in topics.chunks(LIST_LENGTH) {
            let topics: Vec<_> = topics.iter().map(|topic| ResourceSpecifier::Topic(topic)).collect();
            for topic in self.order(|client, options| client.describe_configs(&topics, options))? {
                let entries = topic.map_err(|code| Error(code.to_string()))?.entries;
                settings.push(entries.into_iter().filter_map(|entry| Some((entry.name, entry.value?))).collect());
            }
        }
        Ok(settings)
    }

    /// It is no fault if another instance was first.
    pub fn create(&self, topics: &[NewTopic<'_>]) -> Result<()> {
        let results = self.order(|client, options| client.create_topics(topics, options))?;
        first_fault(results, RDKafkaErrorCode::TopicAlreadyExists, "create")
    }

    /// It is no fault if another instance was first.
    pub fn widen(&self, topics: &[NewPartitions<'_>]) -> Result<()> {
        let results = self.order(|client, options| client.create_partitions(topics, options))?;
        first_fault(results, RDKafkaErrorCode::InvalidPartitions, "add partitions to")
    }

    /// Deletes the records below each offset.
    pub fn trim(&self, cuts: &[(Arc<Track>, u64)]) -> Result<()> {
        for cuts in cuts.chunks(LIST_LENGTH) {
            let list = partition_list(cuts.iter().map(|(track, offset)| (&**track, *offset)));
            for partition in self.order(|client, options| client.delete_records(&list, options))?.elements() {
                partition.error().map_err(|error| Error(format!("cannot trim {}: {error}", partition.topic())))?;
            }
        }
        Ok(())
    }

    fn order<T, F>(&self, send: impl FnOnce(&AdminClient<Quiet>, &AdminOptions) -> F) -> Result<T>
    where
        F: Future<Output = rdkafka::error::KafkaResult<T>>,
    {
        let options = AdminOptions::new().request_timeout(Some(ORDER_TIMEOUT)).operation_timeout(Some(ORDER_TIMEOUT));
        let client = match &mut self.clients.lock().orders {
            Some(client) => client.clone(),
            none => none.insert(Arc::new(silenced(self.cluster.client(&[])).create_with_context(Quiet)?)).clone(),
        };
        self.explain(futures_executor::block_on(send(&client, &options)).map_err(Error::from))
    }

    fn consumer(&self, group: &str) -> Result<Arc<BaseConsumer<LastFailure>>> {
        let consumers = &mut self.clients.lock().consumers;
        if !consumers.contains_key(group) {
            let consumer = self.cluster.lone_consumer(group, &[]).create_with_context(self.failure.clone())?;
            consumers.insert(group.to_owned(), Arc::new(consumer));
        }
        Ok(consumers[group].clone())
    }

    fn explain<T>(&self, outcome: Result<T>) -> Result<T> {
        let mut clients = self.clients.lock();
        for consumer in clients.consumers.values() {
            while consumer.poll(Duration::ZERO).is_some() {}
        }
        // Once every broker has been down, librdkafka can go on waiting for one that it has itself discarded.
        let is_suspect = outcome.is_err() && clients.since.elapsed() > TIMEOUT;
        let suspects = is_suspect.then(|| std::mem::replace(&mut *clients, Clients::none()));
        // Dropping a client waits for its threads.
        drop((clients, suspects));

        let mut failure = self.failure.0.lock();
        match (outcome, &*failure) {
            (Err(error), Some(failure)) => Err(Error(format!("{failure}; {error}"))),
            (outcome, _) => {
                *failure = None;
                outcome
            }
        }
    }
}

impl Clients {
    fn none() -> Self {
        Self { consumers: HashMap::default(), orders: None, since: Instant::now() }
    }
}

impl ClientContext for LastFailure {
    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            *self.0.lock() = Some(reason.to_owned());
        }
    }
}

impl ConsumerContext for LastFailure {}

/// A list for librdkafka with an offset for each track.
pub fn partition_list<'a>(offsets: impl Iterator<Item = (&'a Track, u64)>) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for (track, offset) in offsets {
        add(&mut list, track, Offset::Offset(offset.try_into().unwrap_or(i64::MAX)));
    }
    list
}

fn lists(tracks: &[Arc<Track>], offset: Offset) -> Vec<TopicPartitionList> {
    let list = |tracks: &[Arc<Track>]| {
        let mut list = TopicPartitionList::with_capacity(tracks.len());
        tracks.iter().for_each(|track| add(&mut list, track, offset));
        list
    };
    tracks.chunks(LIST_LENGTH).map(list).collect()
}

fn add(list: &mut TopicPartitionList, track: &Track, offset: Offset) {
    list.add_partition(&track.topic, track.number).set_offset(offset).expect("no offset here is negative");
}

fn first_fault(results: Vec<TopicResult>, harmless: RDKafkaErrorCode, verb: &str) -> Result<()> {
    match results.into_iter().filter_map(TopicResult::err).find(|(_, code)| *code != harmless) {
        Some((topic, code)) => Err(Error(format!("cannot {verb} the topic {topic}: {code}"))),
        None => Ok(()),
    }
}
