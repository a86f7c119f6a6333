//! Plays the other teams: creates topics, writes and reads records, and looks at groups. Every call blocks.

use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use futures_executor::block_on;
use rdkafka::{
    ClientConfig, ClientContext, Message, Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, ResourceSpecifier, TopicReplication, TopicResult},
    client::DefaultClientContext,
    consumer::{BaseConsumer, CommitMode, Consumer},
    error::KafkaError,
    message::{Header, Headers, OwnedHeaders},
    producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext},
};

use crate::instance::{DEADLINE, wait_until};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KafkaRecord {
    /// `None` leaves it to the key, as Java would.
    pub partition: Option<i32>,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
    /// In milliseconds. `None` is now.
    pub timestamp: Option<i64>,
}

impl KafkaRecord {
    pub fn new(key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) -> Self {
        Self { key: Some(key.into()), value: Some(value.into()), ..Self::default() }
    }

    pub fn to(self, partition: i32) -> Self {
        Self { partition: Some(partition), ..self }
    }
}

pub struct Client {
    config: ClientConfig,
    admin: AdminClient<DefaultClientContext>,
}

pub struct Writer(BaseProducer<Failures>);

pub struct Member {
    consumer: BaseConsumer,
    topic: String,
}

#[derive(Default)]
struct Failures(AtomicUsize);

impl Client {
    pub fn connect(address: &str) -> Result<Self> {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", address).set("allow.auto.create.topics", "false");
        config.set("reconnect.backoff.max.ms", "500");
        Ok(Self { admin: config.create()?, config })
    }

    /// Returns once every partition has a leader.
    pub fn create(&self, topic: &str, partitions: i32, settings: &[(&str, &str)]) -> Result<()> {
        self.create_many(&[topic.to_owned()], partitions, settings)
    }

    pub fn create_many(&self, topics: &[String], partitions: i32, settings: &[(&str, &str)]) -> Result<()> {
        for topics in topics.chunks(50) {
            let new = topics.iter().map(|name| NewTopic {
                config: settings.to_vec(),
                ..NewTopic::new(name, partitions, TopicReplication::Fixed(1))
            });
            succeeded(block_on(self.admin.create_topics(&new.collect::<Vec<_>>(), &options()))?)?;
            self.wait_for_partitions(&topics[topics.len() - 1], partitions)?;
        }
        Ok(())
    }

    pub fn widen(&self, topic: &str, partitions: i32) -> Result<()> {
        succeeded(block_on(
            self.admin.create_partitions([&NewPartitions::new(topic, partitions as usize)], &options()),
        )?)?;
        self.wait_for_partitions(topic, partitions)
    }

    pub fn delete(&self, topic: &str) -> Result<()> {
        succeeded(block_on(self.admin.delete_topics(&[topic], &options()))?)?;
        self.wait_for_partitions(topic, 0)
    }

    /// Does what retention does.
    pub fn delete_below(&self, topic: &str, partition: i32, offset: i64) -> Result<()> {
        let list = list(topic, [(partition, Offset::Offset(offset))])?;
        Ok(block_on(self.admin.delete_records(&list, &options()))?.elements()[0].error()?)
    }

    /// 0 if there is no such topic.
    pub fn partitions(&self, topic: &str) -> Result<i32> {
        Ok(self.admin.inner().fetch_metadata(Some(topic), DEADLINE)?.topics()[0].partitions().len() as i32)
    }

    pub fn setting(&self, topic: &str, key: &str) -> Result<Option<String>> {
        let mut topics = block_on(self.admin.describe_configs([&ResourceSpecifier::Topic(topic)], &options()))?;
        Ok(topics.remove(0)?.get(key).and_then(|entry| entry.value.clone()))
    }

    /// The first offset and the end of each partition.
    pub fn watermarks(&self, topic: &str) -> Result<Vec<(i64, i64)>> {
        let consumer = self.consumer("watermarks")?;
        (0..self.partitions(topic)?)
            .map(|partition| Ok(consumer.fetch_watermarks(topic, partition, DEADLINE)?))
            .collect()
    }

    pub fn write(&self, topic: &str, records: impl IntoIterator<Item = KafkaRecord>) -> Result<()> {
        self.writer(&[])?.write(topic, records)
    }

    pub fn writer(&self, properties: &[(&str, &str)]) -> Result<Writer> {
        let mut config = self.config.clone();
        config
            .set("enable.idempotence", "true")
            .set("partitioner", "murmur2_random")
            .set("message.max.bytes", "100000000");
        config.extend(properties.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())));
        let producer: BaseProducer<_> = config.create_with_context(Failures::default())?;
        if config.get("transactional.id").is_some() {
            producer.init_transactions(DEADLINE)?;
        }
        Ok(Writer(producer))
    }

    /// Every committed record, by partition and then offset.
    pub fn read(&self, topic: &str) -> Result<Vec<KafkaRecord>> {
        let (consumer, mut open) = (self.consumer("reading")?, self.partitions(topic)?);
        consumer.assign(&list(topic, (0..open).map(|partition| (partition, Offset::Beginning)))?)?;
        let mut records = Vec::new();
        while open > 0 {
            match consumer.poll(DEADLINE).ok_or_else(|| anyhow!("no end to {topic}"))? {
                Err(KafkaError::PartitionEOF(_)) => open -= 1,
                message => {
                    let message = message?;
                    let headers = message.headers().into_iter().flat_map(Headers::iter);
                    records.push(KafkaRecord {
                        partition: Some(message.partition()),
                        key: message.key().map(Vec::from),
                        value: message.payload().map(Vec::from),
                        headers: headers.map(|header| (header.key.to_owned(), header.value.map(Vec::from))).collect(),
                        timestamp: message.timestamp().to_millis(),
                    });
                }
            }
        }
        records.sort_by_key(|record| record.partition);
        Ok(records)
    }

    /// A group's offset in each partition.
    pub fn committed(&self, group: &str, topic: &str) -> Result<Vec<Option<i64>>> {
        let wanted = list(topic, (0..self.partitions(topic)?).map(|partition| (partition, Offset::Invalid)))?;
        let consumer = self.consumer(group)?;
        // A broker that has just started takes a moment to load its groups.
        let found = wait_until("a group's offsets", || Ok(consumer.committed_offsets(wanted.clone(), DEADLINE).ok()))?;
        Ok(found.elements().iter().map(|entry| entry.offset().to_raw().filter(|&offset| offset >= 0)).collect())
    }

    /// Joins `group`, commits an offset for each partition, and stays a member until the result is dropped.
    pub fn join(&self, group: &str, topic: &str, offsets: &[i64]) -> Result<Member> {
        let consumer = self.consumer(group)?;
        consumer.subscribe(&[topic])?;
        wait_until("an assignment", || {
            consumer.poll(Duration::from_millis(50));
            Ok((consumer.assignment()?.count() > 0).then_some(()))
        })?;
        let member = Member { consumer, topic: topic.to_owned() };
        member.commit(offsets)?;
        Ok(member)
    }

    fn consumer(&self, group: &str) -> Result<BaseConsumer> {
        let mut config = self.config.clone();
        config.set("group.id", group).set("enable.auto.commit", "false").set("enable.partition.eof", "true");
        Ok(config.set("fetch.wait.max.ms", "20").set("fetch.queue.backoff.ms", "10").create()?)
    }

    fn wait_for_partitions(&self, topic: &str, partitions: i32) -> Result<()> {
        wait_until(
            topic,
            || Ok((self.partitions(topic)? == partitions && self.watermarks(topic).is_ok()).then_some(())),
        )
    }
}

impl Writer {
    /// Returns once Kafka has them all.
    pub fn write(&self, topic: &str, records: impl IntoIterator<Item = KafkaRecord>) -> Result<()> {
        self.0.client().fetch_metadata(Some(topic), DEADLINE)?;
        for KafkaRecord { partition, key, value, headers, timestamp } in records {
            let headers = headers.iter().map(|(key, value)| Header { key, value: value.as_ref() });
            let headers = Some(headers.fold(OwnedHeaders::new(), OwnedHeaders::insert));
            let (key, payload) = (key.as_ref(), value.as_ref());
            let record = BaseRecord { topic, partition, key, payload, headers, timestamp, delivery_opaque: () };
            self.0.send(record).map_err(|(error, _)| error)?;
            while self.0.in_flight_count() > 50_000 {
                self.0.poll(Duration::from_millis(1));
            }
        }
        while self.0.in_flight_count() > 0 {
            self.0.poll(Duration::from_millis(1));
        }
        ensure!(self.0.context().0.load(SeqCst) == 0, "Kafka turned records for {topic} down");
        Ok(())
    }

    /// Needs a writer with a `transactional.id`. The transaction stays open until [`Self::end_transaction`].
    pub fn begin_transaction(&self) -> Result<()> {
        Ok(self.0.begin_transaction()?)
    }

    pub fn end_transaction(&self, commit: bool) -> Result<()> {
        Ok(if commit { self.0.commit_transaction(DEADLINE) } else { self.0.abort_transaction(DEADLINE) }?)
    }
}

impl Member {
    pub fn commit(&self, offsets: &[i64]) -> Result<()> {
        let offsets = list(&self.topic, (0..).zip(offsets.iter().copied().map(Offset::Offset)))?;
        Ok(self.consumer.commit(&offsets, CommitMode::Sync)?)
    }
}

impl ClientContext for Failures {}

impl ProducerContext for Failures {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if result.is_err() {
            self.0.fetch_add(1, SeqCst);
        }
    }
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(DEADLINE)).operation_timeout(Some(DEADLINE))
}

fn list(topic: &str, offsets: impl IntoIterator<Item = (i32, Offset)>) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    offsets.into_iter().try_for_each(|(partition, offset)| list.add_partition_offset(topic, partition, offset))?;
    Ok(list)
}

fn succeeded(results: Vec<TopicResult>) -> Result<()> {
    results.into_iter().try_for_each(|result| result.map(drop).map_err(|(topic, code)| anyhow!("{topic}: {code}")))
}
