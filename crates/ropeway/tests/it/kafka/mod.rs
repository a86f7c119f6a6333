//! The Kafka log and the mirror, with real brokers and a real MongoDB.

mod config;
mod fleet;
mod mirror;
mod reading;
mod subscribing;

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, Mutex, Weak},
};

use anyhow::{Context, Result};
use ropeway_core::status::{Alarm, AlarmKind};
use ropeway_testkit::{
    instance::{Instance, wait_until},
    kafka::{Client, Kafka, KafkaRecord},
    mongodb::Mongo,
};

const KEYS: u64 = 60;

/// Servers, and a name that no other test's topics, groups and database have.
struct Site {
    kafka: Arc<Kafka>,
    mongo: Arc<Mongo>,
    client: Client,
    name: String,
}

impl Site {
    fn new() -> Result<Self> {
        static MONGO: Mutex<Weak<Mongo>> = Mutex::new(Weak::new());
        let kafka = Kafka::shared()?;
        let mut shared = MONGO.lock().unwrap();
        let mongo = shared.upgrade().map_or_else(|| Mongo::standalone().map(Arc::new), Ok)?;
        *shared = Arc::downgrade(&mongo);
        Ok(Self { client: kafka.client()?, kafka, mongo, name: format!("t{:08x}", fastrand::u32(..)) })
    }

    /// Creates a topic that [`Self::config`] reads.
    fn topic(&self, name: &str, partitions: i32) -> Result<String> {
        let topic = format!("{}.{name}", self.name);
        self.client.create(&topic, partitions, &[])?;
        Ok(topic)
    }

    /// Reads this site's topics in place, into the stream `plant`. `log` is more lines for that section.
    fn config(&self, log: &str) -> String {
        let (broker, name, url) = (self.kafka.address(), &self.name, self.mongo.url(&self.name));
        format!(
            r#"
            [log]
            kafka = "main"
            read = ["{name}.*"]
            topic = "{name}"
            group = "{name}"
            {log}

            [store]
            url = "{url}"
            max_delay = "100ms"

            [streams.plant]
            topic = "{name}/#"
            device = "{{key}}"

            [kafka.main]
            brokers = ["{broker}"]
            "#
        )
    }

    fn wait_committed(&self, topic: &str, total: i64) -> Result<()> {
        let sum = || Ok::<i64, anyhow::Error>(self.client.committed(&self.name, topic)?.into_iter().flatten().sum());
        wait_until(&format!("group offsets of {total}"), || Ok((sum()? == total).then_some(())))
    }
}

/// They share one timestamp, so that only the order of arrival can put a key's records in order.
fn numbered(numbers: Range<u64>) -> impl Iterator<Item = KafkaRecord> {
    numbers.map(|number| KafkaRecord {
        timestamp: Some(shared_timestamp()),
        ..KafkaRecord::new(format!("cabin{}", number % KEYS), format!(r#"{{"number":{number}}}"#))
    })
}

fn shared_timestamp() -> i64 {
    static START: std::sync::LazyLock<i64> =
        std::sync::LazyLock::new(|| ropeway_core::Time::now().millis() - 3_600_000);
    *START
}

/// Waits until `plant` holds exactly `numbers`, then checks that each device's are in order.
fn expect_stored(instance: &Instance, numbers: impl IntoIterator<Item = u64>) -> Result<()> {
    let expected = Vec::from_iter(numbers);
    let mut count = 0;
    let is_whole = wait_until("every reading", || {
        count = if instance.status()?.backlog.messages == 0 { instance.count("plant")? } else { count };
        Ok((count == expected.len() as u64).then_some(()))
    });
    is_whole.with_context(|| format!("{count} of {}: {:?}\n{}", expected.len(), instance.status(), instance.logs()))?;
    let (mut stored, mut latest) = (Vec::new(), HashMap::new());
    for reading in instance.readings("plant")? {
        let number = reading["number"].as_u64().context("no number")?;
        assert!(latest.insert(reading["device"].to_string(), number) < Some(number), "out of order: {reading}");
        stored.push(number);
    }
    stored.sort_unstable();
    assert!(stored == expected, "as many readings as expected, but not those");
    assert_eq!(instance.dead_letters()?.len(), 0);
    Ok(())
}

fn wait_alarm(instance: &Instance, kind: AlarmKind, text: &str) -> Result<Alarm> {
    let wanted = |alarm: &Alarm| alarm.kind == kind && alarm.message.contains(text);
    let status = instance.wait_for(text, |status| status.alarms.iter().any(wanted))?;
    Ok(status.alarms.into_iter().find(wanted).expect("just seen"))
}
