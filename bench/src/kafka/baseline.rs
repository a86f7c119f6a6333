//! Runs the Java programs in `bench/baseline`. Their clock starts at their first stored document, so that starting a
//! JVM does not count against them.

use std::{
    fs,
    path::Path,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use ropeway_testkit::{
    mongodb::{Client, Mongo, doc},
    process::{Process, free_port},
};
use tempfile::TempDir;

use super::{
    meter::Usage,
    site::{DATABASE, POLL_INTERVAL, STALL, STREAM, Site},
};

/// The heap and collector that Kafka's own `connect-standalone.sh` gives a worker.
const JVM: [&str; 3] = ["-Xms256m", "-Xmx2g", "-XX:+UseG1GC"];

#[derive(Clone, Copy, ValueEnum)]
pub enum Baseline {
    /// One consumer, executors by partition, and a latch for each poll of 500
    Plain,
    /// The same with polls of 10,000
    Large,
    /// The same with polls of 50,000
    Huge,
    /// Kafka Connect with MongoDB's sink connector
    Connect,
}

impl Baseline {
    pub fn title(self) -> String {
        let (threads, poll) = (threads(), self.poll_records());
        match self {
            Self::Connect => format!("Kafka Connect, {threads} tasks, polls of {poll}"),
            _ => format!("Java, {threads} executors, polls of {poll}"),
        }
    }

    /// Also returns how many records it had stored when it finished or `limit` stopped it.
    pub fn drain(self, site: &Site, topic: &str, mongo: &Mongo, limit: Option<Duration>) -> Result<(Usage, u64)> {
        let mut client = mongo.client(DATABASE)?;
        let index = doc! { "name": "device_time", "key": { "device": 1, "time": 1 } };
        client.run(doc! { "createIndexes": STREAM, "indexes": [index] })?;
        let url = format!("{}?w=majority&journal=true", mongo.url(DATABASE));
        let dir = TempDir::with_prefix_in("ropeway-baseline-", &site.setup.dir)?;
        let mut java = Process::spawn(&mut self.command(site, topic, &url, dir.path())?, &dir.path().join("java.log"))?;
        java.wait_until(STALL, || count(&mut client).is_ok_and(|stored| stored > 0))?;

        let mut meter = site.meter(mongo)?;
        meter.include("Java", java.id());
        let (meter, started, before) = (meter.restart()?, Instant::now(), count(&mut client)?);
        let mut stored = before;
        while stored < site.records && limit.is_none_or(|limit| started.elapsed() < limit) {
            thread::sleep(POLL_INTERVAL * 4);
            java.wait_until(STALL, || count(&mut client).is_ok_and(|now| now > stored || now >= site.records))?;
            stored = count(&mut client)?;
        }
        let usage = meter.read(stored - before)?;
        if stored >= site.records {
            let counted = client.count(STREAM)? as u64;
            ensure!(counted == site.records, "Kafka has {} records, and {counted} are stored", site.records);
        }
        Ok((usage, stored))
    }

    /// A poll is filled from one partition before the next, so only a large one gives several executors work. Each of
    /// Connect's tasks is a consumer of its own.
    fn poll_records(self) -> usize {
        match self {
            Self::Plain => 500,
            Self::Large | Self::Connect => 10_000,
            Self::Huge => 50_000,
        }
    }

    fn command(self, site: &Site, topic: &str, url: &str, dir: &Path) -> Result<Command> {
        let built = Path::new(env!("CARGO_MANIFEST_DIR")).join("baseline/target");
        ensure!(built.join("classes").is_dir(), "the baselines are not built: run `cargo xtask bench kafka`");
        let mut java = Command::new("java");
        java.args(JVM).arg("-cp").arg(std::env::join_paths([built.join("classes"), built.join("dependency/*")])?);
        let (broker, group, threads) = (site.kafka.address(), site.new_group(), threads().to_string());
        let poll = self.poll_records().to_string();
        match self {
            Self::Plain | Self::Large | Self::Huge => {
                java.args(["ropeway.baseline.LatchConsumer", &broker, topic, &group, url, STREAM, &threads, &poll]);
            }
            Self::Connect => {
                let worker = format!(
                    "bootstrap.servers={broker}
                     listeners=http://127.0.0.1:{port}
                     offset.storage.file.filename=offsets
                     key.converter=org.apache.kafka.connect.storage.StringConverter
                     value.converter=org.apache.kafka.connect.storage.StringConverter
                     consumer.max.poll.records={poll}",
                    port = free_port(),
                );
                // By default it upserts, in order, which is slower.
                let connector = format!(
                    "name={group}
                     connector.class=com.mongodb.kafka.connect.MongoSinkConnector
                     tasks.max={threads}
                     topics={topic}
                     connection.uri={url}
                     database={DATABASE}
                     collection={STREAM}
                     post.processor.chain=ropeway.baseline.ToReading
                     writemodel.strategy=com.mongodb.kafka.connect.sink.writemodel.strategy.InsertOneDefaultStrategy
                     bulk.write.ordered=false"
                );
                java.current_dir(dir).arg("org.apache.kafka.connect.cli.ConnectStandalone");
                for (file, properties) in [("worker.properties", worker), ("connector.properties", connector)] {
                    fs::write(dir.join(file), properties)?;
                    java.arg(file);
                }
            }
        }
        Ok(java)
    }
}

/// Two for each core, since they spend much of their time waiting for the server.
fn threads() -> usize {
    2 * thread::available_parallelism().map_or(1, usize::from)
}

/// From the collection's own tally, which costs the server nothing.
fn count(client: &mut Client) -> Result<u64> {
    Ok(client.run(doc! { "count": STREAM })?.get_i32("n")? as u64)
}
