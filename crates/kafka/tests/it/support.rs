//! A log on a broker, and a reader that stands in for the engine.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use ropeway_core::{
    Credit, Credits, Offset, Record, RecordIter, Records, Time,
    log::{Backlog, Event, Gap, Log, Partition, ReadOptions, Reader, Receipt, STORE_READER},
    status::{Alarm, AlarmKind, Monitor},
};
use ropeway_kafka::{Cluster, ClusterConfig, KafkaLog, KafkaLogOptions, Start};
use ropeway_testkit::{
    instance::{DEADLINE, wait_until},
    kafka::{Client, Kafka, KafkaRecord},
};
use tokio::{runtime::Runtime, sync::mpsc};

pub const SLICE_BYTES: usize = 256 << 10;

/// The shared broker, and a name that no other test's topics and groups start with.
pub struct Site {
    pub kafka: Arc<Kafka>,
    pub client: Client,
    pub name: String,
}

impl Site {
    pub fn new() -> Result<Self> {
        let kafka = Kafka::shared()?;
        Ok(Self { client: kafka.client()?, kafka, name: format!("t{:08x}", fastrand::u32(..)) })
    }

    /// Creates a topic that [`Self::reading`] reads.
    pub fn topic(&self, name: &str, partitions: i32) -> Result<String> {
        let topic = format!("{}.in.{name}", self.name);
        self.client.create(&topic, partitions, &[])?;
        Ok(topic)
    }

    pub fn options(&self) -> KafkaLogOptions {
        options(config(self.kafka.address()), &self.name)
    }

    pub fn reading(&self, start: Start) -> KafkaLogOptions {
        KafkaLogOptions { read: vec![format!("{}.in.*", self.name).parse().unwrap()], start, ..self.options() }
    }
}

pub fn config(address: String) -> ClusterConfig {
    ClusterConfig { brokers: vec![address], ..ClusterConfig::default() }
}

pub fn options(config: ClusterConfig, name: &str) -> KafkaLogOptions {
    KafkaLogOptions {
        cluster: Cluster::new("main", config).unwrap(),
        topic: name.to_owned(),
        partitions: 4,
        max_size: 1 << 30,
        max_message_bytes: 1 << 20,
        mirrored: Vec::new(),
        read: Vec::new(),
        start: Start::Earliest,
        group: name.to_owned(),
        readers: vec![STORE_READER.to_owned()],
    }
}

/// Records of one partition whose values are these numbers.
pub fn numbered(partition: i32, numbers: std::ops::Range<u32>) -> impl Iterator<Item = KafkaRecord> {
    numbers.map(move |number| KafkaRecord::new(format!("key{number}"), number.to_string()).to(partition))
}

/// Closed on drop.
pub struct Opened {
    pub log: Arc<KafkaLog>,
    pub monitor: Arc<Monitor>,
    pub runtime: Runtime,
}

impl Opened {
    pub fn new(options: KafkaLogOptions) -> Result<Self> {
        let monitor = Arc::new(Monitor::default());
        Ok(Self { log: KafkaLog::open(options, monitor.clone())?, monitor, runtime: Runtime::new()? })
    }

    pub fn send(&self, topic: &str, payloads: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Receipt {
        let mut records = Records::default();
        for payload in payloads {
            let (topic, payload) = (topic.as_bytes(), payload.as_ref());
            records.push(&Record { arrival: Time::now(), qos: 1, topic, payload, ..Record::default() });
        }
        self.log.intake("mqtt").append(records, Credit::default())
    }

    pub fn confirm(&self, receipt: Receipt) -> Result<()> {
        Ok(self.runtime.block_on(async { tokio::time::timeout(DEADLINE, receipt).await })??)
    }

    pub fn wait_backlog(&self, messages: u64) -> Result<Backlog> {
        let wanted = || self.log.backlog(STORE_READER).filter(|backlog| backlog.messages == messages);
        wait_until(&format!("a backlog of {messages}"), || Ok(wanted()))
    }

    pub fn wait_alarm(&self, kind: AlarmKind, text: &str) -> Result<Alarm> {
        let wanted = |alarm: &Alarm| alarm.kind == kind && alarm.message.contains(text);
        let found = wait_until(text, || Ok(self.monitor.alarms().into_iter().find(wanted)));
        found.map_err(|error| error.context(format!("{:?}", self.monitor.alarms())))
    }

    pub fn follow(&self, cursors: HashMap<Partition, Offset>) -> Result<Follower> {
        let (sender, events) = mpsc::unbounded_channel();
        let (credits, linger) = (Credits::new(8 * SLICE_BYTES), Duration::from_millis(50));
        let options = ReadOptions { reader: STORE_READER.into(), credits, slice_bytes: SLICE_BYTES, linger };
        let (reader, monitor) = (self.log.read(options, sender)?, self.monitor.clone());
        let (assigned, slices, gaps) = Default::default();
        Ok(Follower { reader, events, monitor, cursors, assigned, slices, gaps })
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        self.runtime.block_on(self.log.close());
    }
}

/// Finishes whatever it is sent while [`Self::until`] runs.
pub struct Follower {
    reader: Arc<dyn Reader>,
    events: mpsc::UnboundedReceiver<Event>,
    monitor: Arc<Monitor>,
    /// The store's checkpoints.
    pub cursors: HashMap<Partition, Offset>,
    pub assigned: Vec<Partition>,
    pub slices: Vec<(Partition, Vec<u8>)>,
    pub gaps: Vec<Gap>,
}

impl Follower {
    pub fn until(&mut self, what: &str, mut condition: impl FnMut(&Self) -> bool) -> Result<()> {
        let deadline = Instant::now() + DEADLINE;
        while !condition(self) {
            ensure!(Instant::now() < deadline, "no {what}: {:?} {:?}", self.cursors, self.monitor.alarms());
            if !self.step() {
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        Ok(())
    }

    pub fn until_read(&mut self, count: usize) -> Result<()> {
        self.until(&format!("{count} records"), |follower| follower.records().count() >= count)
    }

    /// Handles one event, if there is one.
    pub fn step(&mut self) -> bool {
        let Ok(event) = self.events.try_recv() else { return false };
        match event {
            Event::Assigned(partitions) => {
                partitions.iter().for_each(|it| self.reader.seek(it, self.cursors.get(it).copied(), 1));
                self.assigned.extend(partitions);
            }
            Event::Revoked { partitions, .. } | Event::Lost(partitions) => {
                self.assigned.retain(|partition| !partitions.contains(partition));
            }
            Event::Gap(gap) => {
                self.finish(&gap.partition, gap.offsets.end);
                self.gaps.push(gap);
            }
            Event::Slice(slice) => {
                self.finish(&slice.partition, slice.end);
                self.slices.push((slice.partition, slice.records.to_vec()));
            }
        }
        true
    }

    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        self.slices.iter().flat_map(|(_, records)| RecordIter(records))
    }

    /// The payloads that start with a number, sorted.
    pub fn numbers(&self) -> Vec<u32> {
        let number = |record: Record<'_>| str::from_utf8(record.payload).ok()?.split(' ').next()?.parse().ok();
        let mut numbers: Vec<u32> = self.records().filter_map(number).collect();
        numbers.sort_unstable();
        numbers
    }

    fn finish(&mut self, partition: &Partition, cursor: Offset) {
        self.cursors.insert(partition.clone(), cursor);
        self.reader.finish(partition, cursor);
    }
}
