//! Questions and orders to a cluster. Each call blocks for a bounded time and covers many topics or partitions.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use rdkafka::{
    Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, ResourceSpecifier, TopicResult},
    client::DefaultClientContext,
    error::RDKafkaErrorCode,
    metadata::Metadata,
};

use crate::{Cluster, Error, Result, ffi, ledger::Track};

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

type Client = AdminClient<DefaultClientContext>;

pub struct Admin {
    cluster: Cluster,
    /// And when it was made.
    client: Mutex<(Arc<Client>, Instant)>,
    /// Why connecting last failed. A request only learns that it timed out.
    last_failure: Mutex<Option<String>>,
}

impl Admin {
    pub fn new(cluster: &Cluster) -> Result<Self> {
        let client = Mutex::new((Arc::new(cluster.client(&[]).create()?), Instant::now()));
        Ok(Self { cluster: cluster.clone(), client, last_failure: Mutex::default() })
    }

    pub fn metadata(&self) -> Result<Metadata> {
        self.explain(self.client().inner().fetch_metadata(None, TIMEOUT).map_err(Error::from))
    }

    /// Each call leaks the id, in the `rdkafka` crate, so it is not for polling.
    pub fn cluster_id(&self) -> Result<String> {
        self.client().inner().fetch_cluster_id(TIMEOUT).ok_or_else(|| Error("the cluster has no id".into()))
    }

    /// The id and partition count of each of `names` that exists.
    pub fn describe<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<HashMap<String, (String, usize)>> {
        let mut names: Vec<&str> = names.into_iter().collect();
        names.sort_unstable();
        names.dedup();
        let lists: Vec<_> = names.chunks(LIST_LENGTH).collect();
        let descriptions = self.explain(ffi::describe_topics(self.client().inner(), &lists, TIMEOUT))?;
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
        let found = ffi::list_offsets(self.client().inner(), &lists(tracks, wanted), edge != Edge::WrittenEnd, TIMEOUT);
        Ok(in_order(tracks, &self.explain(found)?, |position| position.offset))
    }

    /// What `group` has committed for each track, if anything.
    pub fn committed(&self, group: &str, tracks: &[Arc<Track>]) -> Result<Vec<Option<Committed>>> {
        let found = ffi::group_offsets(self.client().inner(), group, &lists(tracks, Offset::Invalid), TIMEOUT);
        let found = self.explain(found.map_err(|error| Error(format!("group {group}: {error}"))))?;
        Ok(in_order(tracks, &found, |position| Committed { offset: position.offset, note: position.note.clone() }))
    }

    pub fn members(&self, group: &str) -> Result<usize> {
        self.explain(ffi::group_members(self.client().inner(), group, TIMEOUT))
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

    fn order<T, F>(&self, send: impl FnOnce(&Client, &AdminOptions) -> F) -> Result<T>
    where
        F: Future<Output = rdkafka::error::KafkaResult<T>>,
    {
        let options = AdminOptions::new().request_timeout(Some(ORDER_TIMEOUT)).operation_timeout(Some(ORDER_TIMEOUT));
        let client = self.client();
        self.explain(futures_executor::block_on(send(&client, &options)).map_err(Error::from))
    }

    fn client(&self) -> Arc<Client> {
        self.client.lock().0.clone()
    }

    /// Once every broker has been down, librdkafka's requests to a group's coordinator can time out for good.
    fn renew_client(&self) {
        let mut client = self.client.lock();
        if client.1.elapsed() > TIMEOUT
            && let Ok(new) = self.cluster.client(&[]).create()
        {
            let old = std::mem::replace(&mut *client, (Arc::new(new), Instant::now()));
            // Dropping a client waits for its threads.
            drop(client);
            drop(old);
        }
    }

    fn explain<T>(&self, outcome: Result<T>) -> Result<T> {
        let logged = ffi::take_log(self.client().inner());
        if outcome.is_err() {
            self.renew_client();
        }
        let mut last_failure = self.last_failure.lock();
        // Each line starts with the name of a thread, in brackets; those about a broker go on with its address.
        let mut failures = logged.iter().filter_map(|line| line.rsplit_once("]: ")).map(|(_, failure)| failure);
        if let Some(failure) = failures.rfind(|failure| !failure.contains("brokers are down")) {
            *last_failure = Some(failure.to_owned());
        }
        match (outcome, &*last_failure) {
            (Err(error), Some(failure)) => Err(Error(format!("{failure}; {error}"))),
            (outcome, _) => {
                *last_failure = None;
                outcome
            }
        }
    }
}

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

fn in_order<T>(tracks: &[Arc<Track>], found: &[ffi::Position], take: impl Fn(&ffi::Position) -> T) -> Vec<Option<T>> {
    let found: HashMap<_, _> =
        found.iter().map(|position| ((&*position.topic, position.partition), position)).collect();
    tracks.iter().map(|track| found.get(&(&*track.topic, track.number)).map(|position| take(position))).collect()
}

fn first_fault(results: Vec<TopicResult>, harmless: RDKafkaErrorCode, verb: &str) -> Result<()> {
    match results.into_iter().filter_map(TopicResult::err).find(|(_, code)| *code != harmless) {
        Some((topic, code)) => Err(Error(format!("cannot {verb} the topic {topic}: {code}"))),
        None => Ok(()),
    }
}
