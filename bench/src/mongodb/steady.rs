//! Load at a steady pace into a whole instance, watched from outside.

use std::{
    collections::HashMap,
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use ropeway_core::Time;
use ropeway_mqtt::{
    load::{Load, Message, STANDARD_DEVICES},
    publisher::Publisher,
};
use ropeway_testkit::mongodb::{bson::DateTime, doc};

use super::{DATABASE, STREAM, Settings, block_on};
use crate::Setup;

const STEADY_PER_SECOND: u64 = 250_000;
/// The last third's backlog may exceed the middle third's by this factor, since it is a sawtooth.
const LEVEL: f64 = 1.15;

const PACE: Duration = Duration::from_millis(2);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Every so-manyth device is watched, which covers every partition and every moment of a second.
const WATCHED_STEP: usize = 79;
/// A reading that is not found within this long counts as never found.
const LOOK_BACK: Duration = Duration::from_secs(6);

pub struct Backlog {
    pub offered_per_second: f64,
    /// Mean messages.
    pub thirds: [f64; 3],
}

impl Backlog {
    /// It only counts if the publisher was not held back.
    pub fn levels_off(&self) -> bool {
        self.thirds[2] <= self.thirds[1] * LEVEL && self.offered_per_second >= STEADY_PER_SECOND as f64 * 0.99
    }
}

/// The 99th percentile of the time from publishing a reading to a `find` on the view returning it.
pub fn latency(setup: &Setup, seconds: u64) -> Result<Duration> {
    let (mongo, mut instance) = Settings::DEFAULT.deploy(setup)?;
    instance.run(&[])?;
    let mut client = mongo.client(DATABASE)?;
    // At one reading per device and second, each reading's own time is when it is due to be published.
    let load = Load { devices: STANDARD_DEVICES, start: Time::now() };
    let mut generator = load.generator();
    let devices = (0..STANDARD_DEVICES).map(|_| generator.next_message().topic.rsplit('/').take(1).collect::<String>());
    let watched: Vec<String> = devices.collect::<Vec<_>>().into_iter().step_by(WATCHED_STEP).collect();
    let address = instance.mqtt;
    let publisher = thread::spawn(move || publish(address, load, STANDARD_DEVICES.into(), seconds));

    let mut delays = HashMap::new();
    let (expected, end) = (watched.len() * seconds as usize, load.start.plus(Duration::from_secs(seconds) + LOOK_BACK));
    while delays.len() < expected && Time::now() < end {
        thread::sleep(POLL_INTERVAL);
        let from = DateTime::from_millis(Time::now().minus(LOOK_BACK).millis());
        let filter = doc! { "device": { "$in": &watched }, "time": { "$gte": from } };
        let found = client.list(doc! { "find": STREAM, "filter": filter, "projection": { "time": 1 } })?;
        let now = Time::now();
        for reading in found {
            let due = Time::from_millis(reading.get_datetime("time")?.timestamp_millis());
            delays.entry(reading.get_object_id("_id")?).or_insert(now.since(due));
        }
    }
    publisher.join().expect("the publisher does not panic")?;
    let mut delays: Vec<Duration> = delays.into_values().collect();
    delays.resize(expected, LOOK_BACK);
    delays.sort_unstable();
    Ok(delays[expected * 99 / 100])
}

pub fn backlog(setup: &Setup, seconds: u64) -> Result<Backlog> {
    let (_mongo, mut instance) = Settings::DEFAULT.deploy(setup)?;
    instance.run(&[])?;
    let (address, messages) = (instance.mqtt, STEADY_PER_SECOND * seconds);
    let load = Load::ending_now(STANDARD_DEVICES, messages);
    let publisher = thread::spawn(move || publish(address, load, STEADY_PER_SECOND, seconds));
    let mut samples = Vec::new();
    while !publisher.is_finished() {
        samples.push(instance.status()?.backlog.messages as f64);
        thread::sleep(POLL_INTERVAL);
    }
    let elapsed = publisher.join().expect("the publisher does not panic")?;
    instance.wait_drained()?;
    let count = instance.count(STREAM)?;
    ensure!(count == messages, "sent {messages} readings, and a query counts {count}");
    let third = samples.len() / 3;
    let thirds = [0, 1, 2].map(|index| samples[index * third..][..third].iter().sum::<f64>() / third as f64);
    Ok(Backlog { offered_per_second: messages as f64 / elapsed.as_secs_f64(), thirds })
}

/// Returns the time until the last acknowledgement.
fn publish(address: SocketAddr, load: Load, per_second: u64, seconds: u64) -> Result<Duration> {
    block_on(async {
        let mut publisher = Publisher::connect(address, "steady", u16::MAX).await?;
        let (mut generator, started) = (load.generator(), Instant::now());
        while publisher.published() < per_second * seconds {
            let due = (started.elapsed().as_secs_f64().min(seconds as f64) * per_second as f64) as u64;
            for _ in publisher.published()..due {
                let Message { topic, payload } = generator.next_message();
                publisher.publish(topic, payload).await?;
            }
            publisher.flush().await?;
            tokio::time::sleep(PACE).await;
        }
        publisher.close().await?;
        Ok(started.elapsed())
    })
}
