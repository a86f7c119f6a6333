//! The broker that the cases share, its backlogs, and instances that read them.

use std::{
    cell::{Cell, RefCell},
    collections::HashSet,
    iter, thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use ropeway_core::status::Status;
use ropeway_mqtt::load::{Load, Message};
use ropeway_testkit::{
    instance::Instance,
    kafka::{Client, Kafka, KafkaOptions, KafkaRecord, Writer},
    mongodb::Mongo,
};

use super::meter::{Meter, Usage};
use crate::Setup;

pub const PARTITIONS: i32 = 64;
pub const DATABASE: &str = "plant";
pub const STREAM: &str = "lifts";
pub const TIME: &str = r#"time = { field = "ts", format = "unix_ms" }"#;
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Whatever makes no progress for this long has failed.
pub const STALL: Duration = Duration::from_secs(300);

const BROKER_HEAP_MIB: usize = 2048;
const MONGODB_CACHE_GB: f64 = 4.0;

pub struct Site<'a> {
    pub setup: &'a Setup,
    pub kafka: Kafka,
    pub client: Client,
    pub records: u64,
    pub load: Load,
    backlogs: RefCell<HashSet<String>>,
    groups: Cell<u32>,
}

/// An instance on a Kafka log, with a group and a `mongod` of its own.
pub struct Deployment {
    pub instance: Instance,
    pub mongo: Mongo,
    /// Also the name of the log's own topic.
    pub group: String,
}

impl<'a> Site<'a> {
    pub fn start(setup: &'a Setup, records: u64, devices: u32) -> Result<Self> {
        let (kafka, load) = (start_broker()?, Load::ending_now(devices, records));
        let client = kafka.client()?;
        // The first question about a group makes the broker create its offsets topic, which no figure should include.
        client.create("first", 1, &[])?;
        client.committed("first", "first")?;
        Ok(Self { setup, kafka, client, records, load, backlogs: RefCell::default(), groups: Cell::new(0) })
    }

    /// The name of a topic that holds the standard load. It is filled on first use.
    pub fn backlog(&self, partitions: i32) -> Result<String> {
        let topic = format!("lifts.{partitions}");
        if self.backlogs.borrow_mut().insert(topic.clone()) {
            self.client.create(&topic, partitions, &[])?;
            self.writer()?.write(&topic, keyed_records(self.load).take(self.records as usize))?;
        }
        Ok(topic)
    }

    pub fn writer(&self) -> Result<Writer> {
        self.client.writer(&[("compression.type", "lz4"), ("linger.ms", "20")])
    }

    pub fn new_group(&self) -> String {
        format!("bench{}", self.groups.replace(self.groups.get() + 1))
    }

    pub fn start_mongodb(&self) -> Result<Mongo> {
        Mongo::standalone_in(&self.setup.dir, MONGODB_CACHE_GB)
    }

    /// Reads `topics` in place. `more` is the rest of the config. The instance is not started.
    pub fn deploy(&self, topics: &[&str], more: &str) -> Result<Deployment> {
        let (mongo, group) = (self.start_mongodb()?, self.new_group());
        let (broker, url) = (self.kafka.address(), mongo.url(DATABASE));
        let config = format!(
            r#"
            kafka.main.brokers = ["{broker}"]
            log = {{ kafka = "main", group = "{group}", topic = "{group}", read = {topics:?} }}
            store.url = "{url}"
            {more}
            "#
        );
        Ok(Deployment { instance: Instance::new_in(&self.setup.dir, &self.setup.ropeway, &config)?, mongo, group })
    }

    /// The stream for [`Site::backlog`]'s topics.
    pub fn standard_stream() -> String {
        format!("[streams.{STREAM}]\ntopic = \"lifts/+\"\ndevice = \"{{key}}\"\n{TIME}\n")
    }

    /// Starts the instance, and a meter on it and both servers that includes starting up.
    pub fn start_reading(&self, deployment: &mut Deployment) -> Result<Meter> {
        let mut meter = self.meter(&deployment.mongo)?;
        deployment.instance.run(&["--only", "readers"])?;
        meter.include("ropeway", deployment.instance.pid()?);
        Ok(meter)
    }

    /// Stores the whole backlog, and checks the count with a query.
    pub fn drain(&self, deployment: &mut Deployment) -> Result<Usage> {
        let meter = self.start_reading(deployment)?;
        deployment.wait_stored(self.records)?;
        let usage = meter.read(self.records)?;
        deployment.expect_count(STREAM, self.records)?;
        Ok(usage)
    }

    pub fn meter(&self, mongo: &Mongo) -> Result<Meter> {
        Meter::start(&[("the broker", broker_pid(&self.kafka)?), ("mongod", mongo.servers[0].process.id())])
    }
}

impl Deployment {
    pub fn wait_stored(&self, readings: u64) -> Result<()> {
        wait_counted(&self.instance, readings, |status| Ok(status.stored))
    }

    pub fn expect_count(&self, stream: &str, readings: u64) -> Result<()> {
        let count = self.instance.count(stream)?;
        ensure!(count == readings, "Kafka has {readings} readings, and a query counts {count}");
        Ok(())
    }
}

/// Polls until `count` reaches `goal`, for as long as it keeps rising.
pub fn wait_counted(instance: &Instance, goal: u64, mut count: impl FnMut(&Status) -> Result<u64>) -> Result<()> {
    let (mut reached, mut since) = (0, Instant::now());
    while reached < goal {
        thread::sleep(POLL_INTERVAL);
        let status = instance.status()?;
        let counted = count(&status)?;
        if counted > reached {
            (reached, since) = (counted, Instant::now());
        }
        let is_sound = status.dead_letters == 0 && since.elapsed() < STALL;
        ensure!(is_sound, "stuck at {reached} of {goal}: {status:?}\n{}", instance.logs());
    }
    Ok(())
}

/// Keyed by device, and endless.
pub fn keyed_records(load: Load) -> impl Iterator<Item = KafkaRecord> {
    let mut generator = load.generator();
    iter::repeat_with(move || {
        let Message { topic, payload } = generator.next_message();
        KafkaRecord::new(topic.rsplit_once('/').map_or(topic, |(_, device)| device), payload)
    })
}

pub fn start_broker() -> Result<Kafka> {
    // The tests' broker looks for logs to compact twice a second. This is Kafka's default.
    let properties = vec!["log.cleaner.backoff.ms=15000".into()];
    Kafka::start_with(KafkaOptions { full_speed_heap_mib: Some(BROKER_HEAP_MIB), properties, secure: false })
}

pub fn broker_pid(kafka: &Kafka) -> Result<u32> {
    kafka.process_id().context("the broker is not running")
}
