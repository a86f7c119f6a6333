//! Existing topics, read in place into MongoDB.

use std::{thread, time::Duration};

use anyhow::Result;
use ropeway_core::status::AlarmKind;
use ropeway_testkit::{
    instance::Instance,
    kafka::KafkaRecord,
    mongodb::{Fault, Mongo, Proxy},
    process::Signal,
};
use serde_json::json;

use super::{Site, expect_stored, numbered, wait_alarm};
use crate::support::{BINARY, column};

#[test]
#[ignore = "needs Kafka and MongoDB: run cargo xtask test"]
fn one_stream_serves_many_topics_with_the_device_from_key_header_or_payload() -> Result<()> {
    let site = Site::new()?;
    let headers = vec![("serial".to_owned(), Some(b"h1".to_vec()))];
    let record = KafkaRecord { headers, ..KafkaRecord::new("k1", r#"{"id":"p1","speed":5.5}"#) };
    for topic in ["f1.lift", "f1.pump", "f2.lift"] {
        let tombstone = KafkaRecord { value: None, ..record.clone() };
        site.client.write(&site.topic(topic, 2)?, [record.clone(), tombstone])?;
    }
    let stream = "/{factory}/{kind}\"\ndevice = \"{key}-{header.serial}-{id}\"\ncollection = \"{factory}_{kind}\"\n#";
    let config = site.config("").replace("/#\"\n            device", stream);
    let instance = Instance::start(BINARY, &config)?;
    instance.wait_drained()?;

    assert_eq!(column(&instance.readings("plant")?, "device"), json!(["k1-h1-p1", "k1-h1-p1", "k1-h1-p1"]));
    assert_eq!(instance.dead_letters()?.len(), 0);
    for view in ["f1_lift", "f1_pump", "f2_lift"] {
        assert_eq!(site.mongo.client(&site.name)?.count(view)?, 1);
    }
    Ok(())
}

/// Scenario 10.
#[test]
#[ignore = "needs Kafka and MongoDB: run cargo xtask test"]
fn an_offset_that_is_fetched_but_not_stored_is_never_committed() -> Result<()> {
    let site = Site::new()?;
    let topic = site.topic("lift", 1)?;
    let proxy = Proxy::start(site.mongo.servers[0].address)?;
    site.client.write(&topic, numbered(0..40))?;
    let mut first =
        Instance::start(BINARY, &site.config("").replace(&site.mongo.url(&site.name), &proxy.url(&site.name)))?;
    site.wait_committed(&topic, 40)?;

    proxy.arm(Fault::HangBefore, "insert", "plant");
    site.client.write(&topic, numbered(40..100))?;
    proxy.wait_struck()?;
    first.terminate()?;
    assert_eq!(site.client.committed(&site.name, &topic)?, [Some(40)]);

    expect_stored(&Instance::start(BINARY, &site.config(""))?, 0..100)?;
    site.wait_committed(&topic, 100)
}

/// Scenario 11.
#[test]
#[ignore = "needs Kafka and MongoDB: run cargo xtask test"]
fn a_stalled_store_causes_no_rebalance_and_holds_no_more_memory() -> Result<()> {
    let (site, mut mongo) = (Site::new()?, Mongo::standalone()?);
    let topic = site.topic("lift", 3)?;
    let config = site.config("").replace(&site.mongo.url(&site.name), &mongo.url(&site.name));
    let limits = "properties = { \"max.poll.interval.ms\" = 8000 }\n[flow]\nmemory_limit = \"64MiB\"";
    let instance = Instance::start(BINARY, &format!("{config}{limits}"))?;
    site.client.write(&topic, numbered(0..1))?;
    site.wait_committed(&topic, 1)?;
    let member = || {
        let arguments = ["--describe", "--members", "--group", &site.name];
        let members = site.kafka.tool("consumer.group.ConsumerGroupCommand", &arguments, "")?;
        Ok::<_, anyhow::Error>(members.split_whitespace().find(|word| word.starts_with("ropeway-")).map(String::from))
    };
    let (before, memory) = (member()?, instance.peak_resident_bytes()?);
    assert!(before.is_some());

    // 120 MB wait in Kafka. The time is the scenario itself: three poll limits.
    mongo.servers[0].process.signal(Signal::STOP);
    let padded = |mut record: KafkaRecord| {
        record.value.iter_mut().for_each(|value| value.resize(40_000, b' '));
        record
    };
    site.client.write(&topic, numbered(1..3000).map(padded))?;
    thread::sleep(Duration::from_secs(25));
    assert_eq!(instance.status()?.backlog.messages, 2999);
    let growth = instance.peak_resident_bytes()? - memory;
    assert!(growth < 48 << 20, "{growth}");
    mongo.servers[0].process.signal(Signal::CONT);

    expect_stored(&instance, 0..3000)?;
    assert_eq!(member()?, before);
    let log = instance.logs();
    assert_eq!(
        (log.matches("partitions assigned").count(), log.matches("partitions given up").count()),
        (1, 0),
        "{log}"
    );
    Ok(())
}

/// Scenario 12.
#[test]
#[ignore = "needs Kafka and MongoDB: run cargo xtask test"]
fn a_second_instance_and_a_kill_store_nothing_twice() -> Result<()> {
    let site = Site::new()?;
    let topic = site.topic("lift", 6)?;
    let writer = site.client.writer(&[])?;
    let mut first = Instance::start(BINARY, &site.config(""))?;
    writer.write(&topic, numbered(0..10_000))?;
    first.wait_for("some readings", |status| status.stored > 0)?;

    let second = Instance::start(BINARY, &site.config(""))?;
    let mut next = 10_000;
    while next < 18_000 && second.status()?.stored == 0 {
        writer.write(&topic, numbered(next..next + 100))?;
        next += 100;
        thread::sleep(Duration::from_millis(100));
    }
    let stored = first.status()?.stored;
    writer.write(&topic, numbered(next..20_000))?;
    first.wait_for("more readings", |status| status.stored > stored || status.backlog.messages == 0)?;
    first.kill();
    writer.write(&topic, numbered(20_000..30_000))?;
    expect_stored(&second, 0..30_000)
}

/// Scenario 13.
#[test]
#[ignore = "needs Kafka and MongoDB: run cargo xtask test"]
fn retention_overtaking_the_cursor_leaves_a_lasting_alarm_with_the_offsets() -> Result<()> {
    let site = Site::new()?;
    let topic = site.topic("lift", 1)?;
    site.client.write(&topic, numbered(0..300))?;
    let mut instance = Instance::start(BINARY, &site.config(""))?;
    site.wait_committed(&topic, 300)?;
    instance.terminate()?;

    site.client.write(&topic, numbered(300..1000))?;
    site.client.delete_below(&topic, 0, 800)?;
    instance.restart()?;
    expect_stored(&instance, (0..300).chain(800..1000))?;
    let lost = format!("500 offsets of {topic}-0, 300..799");
    wait_alarm(&instance, AlarmKind::DataLost, &lost)?;
    instance.terminate()?;
    wait_alarm(&Instance::start(BINARY, &site.config(""))?, AlarmKind::DataLost, &lost).map(drop)
}

/// As docs/kafka.md tells it.
#[test]
#[ignore = "needs Kafka and MongoDB: run cargo xtask test"]
fn ropeway_takes_over_from_a_consumer_and_hands_back() -> Result<()> {
    let site = Site::new()?;
    let (topic, old) = (site.topic("lift", 2)?, format!("{}-old", site.name));
    let write = |partition, numbers| {
        let keyed =
            |record: KafkaRecord| KafkaRecord { key: Some(format!("{partition}").into()), ..record.to(partition) };
        site.client.write(&topic, numbered(numbers).map(keyed))
    };
    write(0, 0..100)?;
    write(1, 100..200)?;
    let consumer = site.client.join(&old, &topic, &[10, 20])?;
    let mut instance = Instance::start(BINARY, &site.config(&format!("start = \"group:{old}\"")))?;
    wait_alarm(&instance, AlarmKind::LogUnavailable, &format!("waiting for the group {old} to stop"))?;
    assert_eq!(instance.status()?.stored, 0);

    consumer.commit(&[60, 70])?;
    drop(consumer);
    expect_stored(&instance, (60..100).chain(170..200))?;
    assert_eq!(instance.status()?.alarms, []);
    write(0, 200..210)?;
    instance.wait_for("the new records", |status| status.stored == 80)?;
    instance.terminate()?;
    write(1, 210..220)?;

    let groups = |arguments: &[&str]| {
        site.kafka.tool("consumer.group.ConsumerGroupCommand", &[&["--reset-offsets"], arguments].concat(), "")
    };
    let offsets = groups(&["--group", &site.name, "--topic", &topic, "--to-current", "--dry-run", "--export"])?;
    let file = instance.dir().join("offsets.csv");
    std::fs::write(&file, offsets)?;
    groups(&["--group", &old, "--from-file", &file.to_string_lossy(), "--execute"])?;
    assert_eq!(site.client.committed(&old, &topic)?, [Some(110), Some(100)]);
    Ok(())
}
