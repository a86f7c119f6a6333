//! Creates the topics that a writer needs, and knows how large a record each takes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use rdkafka::admin::{NewPartitions, NewTopic, TopicReplication};

use crate::{Error, Result, admin, ledger::Ledger, probe};

/// What a topic of ours takes at least. A mirrored record can be many times its source's limit once unpacked.
const MESSAGE_LIMIT: usize = 32 << 20;
/// For a key, our headers and the batch around a record.
const ENVELOPE_BYTES: usize = 256 << 10;
/// Kafka topics have no labels, so this setting, a millisecond below its default, tells that ropeway created one.
pub const MARK: (&str, &str) = ("message.timestamp.before.max.ms", "9223372036854775806");
const BATCH_OVERHEAD: usize = 128;
const REPLICAS: usize = 3;
const CATALOG_POLL: Duration = Duration::from_millis(10);
const RECHECK_PAUSE: Duration = Duration::from_secs(1);

/// Where an append goes.
#[derive(Clone, Debug)]
pub struct Route {
    pub topic: Arc<str>,
    /// How many partitions to create the topic with.
    pub partitions: usize,
    /// A mirror keeps each record's partition, and so widens the topic as its source grows. Otherwise the key decides.
    pub partition: Option<i32>,
}

pub struct Topics {
    ledger: Arc<Ledger>,
    message_limit: usize,
    /// Each topic's `max.message.bytes`, and when it was read.
    limits: HashMap<Arc<str>, (usize, Instant)>,
    smallest_limit: usize,
}

impl Topics {
    pub fn new(ledger: Arc<Ledger>, max_message_bytes: usize) -> Self {
        let message_limit = MESSAGE_LIMIT.max(max_message_bytes + ENVELOPE_BYTES);
        Self { ledger, message_limit, limits: HashMap::default(), smallest_limit: usize::MAX }
    }

    /// Returns once the catalog has every route's topic, wide enough.
    pub fn ensure<'a>(&mut self, routes: impl Iterator<Item = &'a Route> + Clone) -> Result<()> {
        let deadline = Instant::now() + admin::TIMEOUT;
        while !self.ledger.is_known() {
            self.pause(deadline, "the cluster has not answered yet")?;
        }
        let lacking = self.lacking(routes.clone());
        if !lacking.is_empty() {
            self.create(&lacking)?;
            let deadline = Instant::now() + admin::TIMEOUT;
            while !self.lacking(routes.clone()).is_empty() {
                self.ledger.request_refresh();
                self.pause(deadline, "a new topic has not appeared yet")?;
            }
        }
        let mut unknown: Vec<_> =
            routes.map(|route| &route.topic).filter(|topic| !self.limits.contains_key(*topic)).collect();
        unknown.sort_unstable();
        unknown.dedup();
        self.read_settings(&unknown)
    }

    /// Why `topic` can never take a record of `bytes`, if so.
    pub fn refusal(&mut self, topic: &Arc<str>, bytes: usize) -> Option<String> {
        let is_too_small = |&&(limit, _): &&(usize, Instant)| bytes + BATCH_OVERHEAD > limit;
        if self.limits.get(topic).filter(is_too_small)?.1.elapsed() > RECHECK_PAUSE {
            // The operator may have raised it since. If Kafka does not say, the old limit stands.
            let _ = self.read_settings(&[topic]);
        }
        let (limit, _) = self.limits.get(topic).filter(is_too_small)?;
        Some(format!(
            "a record of {bytes} bytes is too large for the Kafka topic {topic}, whose max.message.bytes is {limit}; \
             raise that to at least {}",
            bytes + BATCH_OVERHEAD
        ))
    }

    pub fn smallest_limit(&self) -> usize {
        self.smallest_limit
    }

    pub fn forget(&mut self) {
        self.limits.clear();
    }

    /// The topics to create or widen, each with the partitions that it needs.
    fn lacking<'a>(&self, routes: impl Iterator<Item = &'a Route>) -> HashMap<&'a str, usize> {
        let catalog = self.ledger.catalog();
        let mut lacking = HashMap::default();
        for route in routes {
            let needed = if route.partition.is_some() { route.partitions } else { 1 };
            if catalog.topics.get(&route.topic).map_or(0, Vec::len) < needed {
                let partitions = lacking.entry(&*route.topic).or_default();
                *partitions = route.partitions.max(*partitions);
            }
        }
        lacking
    }

    fn create(&self, lacking: &HashMap<&str, usize>) -> Result<()> {
        let catalog = self.ledger.catalog();
        let replicas = catalog.brokers.min(REPLICAS);
        let in_sync = if replicas == REPLICAS { "2" } else { "1" };
        // Kafka frees disk a segment at a time, and a segment must hold the largest record.
        let (limit, segment) = (self.message_limit.to_string(), (self.message_limit * 2).to_string());
        let (mut new, mut wider) = (Vec::new(), Vec::new());
        for (&topic, &partitions) in lacking {
            if catalog.topics.contains_key(topic) {
                wider.push(NewPartitions::new(topic, partitions));
                continue;
            }
            let config = vec![
                ("cleanup.policy", "delete"),
                ("retention.ms", "-1"),
                ("retention.bytes", "-1"),
                ("min.insync.replicas", in_sync),
                ("unclean.leader.election.enable", "false"),
                ("max.message.bytes", &limit),
                ("segment.bytes", &segment),
                ("message.timestamp.type", "CreateTime"),
                // A sender's wrong clock is for a stream's `time` rules to judge.
                ("message.timestamp.after.max.ms", "9223372036854775807"),
                MARK,
            ];
            let replication = TopicReplication::Fixed(replicas as i32);
            new.push(NewTopic { name: topic, num_partitions: partitions as i32, replication, config });
        }
        // A controller takes a limited number of partitions in one request.
        new.chunks(50).try_for_each(|topics| self.ledger.admin.create(topics))?;
        wider.chunks(50).try_for_each(|topics| self.ledger.admin.widen(topics))
    }

    fn read_settings(&mut self, topics: &[&Arc<str>]) -> Result<()> {
        let names: Vec<&str> = topics.iter().map(|topic| &***topic).collect();
        for (&topic, settings) in topics.iter().zip(self.ledger.admin.settings(&names)?) {
            let limit = settings.get("max.message.bytes").and_then(|limit| limit.parse().ok());
            let limit = limit.ok_or_else(|| Error(format!("cannot read the settings of the topic {topic}")))?;
            self.smallest_limit = self.smallest_limit.min(limit);
            if self.limits.insert(topic.clone(), (limit, Instant::now())).is_none()
                && let Some(warning) = probe::retention_warning(topic, &settings)
            {
                tracing::warn!("{warning}");
            }
        }
        Ok(())
    }

    fn pause(&self, deadline: Instant, complaint: &str) -> Result<()> {
        if Instant::now() > deadline {
            return Err(Error(format!("Kafka cluster `{}`: {complaint}", self.ledger.scope.cluster.name())));
        }
        std::thread::sleep(CATALOG_POLL);
        Ok(())
    }
}
