//! The Kafka source into a Kafka log. Two clusters, kills and the embedded log are tested through the binary.

use std::collections::HashMap;

use anyhow::Result;
use ropeway_core::{Protocol, status::AlarmKind};
use ropeway_kafka::{Cluster, Destination, KafkaLogOptions, Mirror, MirrorOptions, MirroredTopics, Start};
use ropeway_testkit::{instance::wait_until, kafka::KafkaRecord};
use tokio_util::sync::CancellationToken;

use crate::support::{Opened, Site, config, numbered};

/// Copies `SITE.in.NAME*` to `copy.SITE.in.NAME*`.
fn source(site: &Site, name: &str) -> MirrorOptions {
    MirrorOptions {
        name: name.to_owned(),
        cluster: Cluster::new("copy", config(site.kafka.address())).unwrap(),
        topics: vec![format!("{}.in.{name}*", site.name).parse().unwrap()],
        to: Default::default(),
        group: format!("{}.{name}", site.name),
        start: Start::Earliest,
        memory_bytes: 1 << 20,
    }
}

/// Runs the mirrors, each with its `max_size`, until the result is dropped.
fn mirroring(site: &Site, sources: Vec<(MirrorOptions, u64)>) -> Result<Opened> {
    let mirrored = sources.iter().map(|(source, max_size)| MirroredTopics {
        source: source.name.clone(),
        topics: source.to.patterns("copy", &source.topics),
        max_size: *max_size,
    });
    let opened = Opened::new(KafkaLogOptions { mirrored: mirrored.collect(), ..site.options() })?;
    for (source, _) in sources {
        let mirror = Mirror::start(source, Destination::Kafka(opened.log.clone()), opened.monitor.clone())?;
        opened.runtime.spawn(mirror.run(CancellationToken::new()));
    }
    Ok(opened)
}

fn wait_committed(site: &Site, source: &str, topic: &str, offsets: &[i64]) -> Result<()> {
    let (group, offsets) = (format!("{}.{source}", site.name), offsets.iter().copied().map(Some).collect::<Vec<_>>());
    wait_until("the source's offsets", || Ok((site.client.committed(&group, topic)? == offsets).then_some(())))
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn copies_keep_partition_order_key_headers_timestamp_and_tombstones() -> Result<()> {
    let site = Site::new()?;
    let topic = site.topic("lift", 3)?;
    let record = |number: i32, partitions: i32| KafkaRecord {
        partition: Some(number % partitions),
        key: (number % 5 > 0).then(|| format!("cabin {number}").into()),
        value: (number % 7 > 0).then(|| number.to_string().into()),
        headers: vec![("unit".into(), Some(b"m/s".into())), ("null".into(), None), ("unit".into(), Some(Vec::new()))],
        timestamp: Some(1_700_000_000_000 - i64::from(number)),
    };
    // The last partition stays empty, and must exist all the same.
    site.client.write(&topic, (0..3000).map(|number| record(number, 2)))?;
    let opened = mirroring(&site, vec![(source(&site, "lift"), 1 << 30)])?;
    wait_committed(&site, "lift", &topic, &[1500, 1500, 0])?;
    assert_eq!(site.client.partitions(&format!("copy.{topic}"))?, 3);
    site.client.widen(&topic, 4)?;
    site.client.write(&topic, (0..40).map(|number| record(number, 4)))?;
    wait_committed(&site, "lift", &topic, &[1510, 1510, 10, 10])?;

    let mut copies = site.client.read(&format!("copy.{topic}"))?;
    assert!(copies.iter_mut().all(|copy| copy.headers.pop().is_some_and(|(name, _)| name == "ropeway.origin")));
    assert!(copies == site.client.read(&topic)?);

    let mut follower = opened.follow(HashMap::new())?;
    follower.until_read(3040)?;
    assert!(follower.records().all(|it| it.attributes.origin().is_some_and(|origin| origin.sequence == it.offset.0)));
    Ok(())
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn another_ropeways_topic_is_mirrored_with_its_mqtt_topics() -> Result<()> {
    let site = Site::new()?;
    let edge = KafkaLogOptions { topic: format!("{}.in.edge", site.name), group: "unused".into(), ..site.options() };
    let edge = Opened::new(edge)?;
    edge.confirm(edge.send("lift/a/7", ["1"]))?;
    let centre = mirroring(&site, vec![(source(&site, "edge"), 1 << 30)])?;
    let mut follower = centre.follow(HashMap::new())?;
    follower.until_read(1)?;
    let record = follower.records().next().unwrap();
    assert_eq!((record.protocol, record.topic, record.qos), (Protocol::Mqtt, &b"lift/a/7"[..], 1));
    Ok(())
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn a_source_past_its_max_size_stalls_alone_and_its_offsets_wait() -> Result<()> {
    let site = Site::new()?;
    let (flood, calm) = (site.topic("flood", 1)?, site.topic("calm", 1)?);
    site.client.write(&flood, (0..4000).map(|number| KafkaRecord::new("", format!("{number:<1000}"))))?;
    // Other teams' topics, with names that the copies could have.
    let others = [("kept", "-1"), ("expiring", "86400000")].map(|(name, ms)| (format!("copy.{flood}-{name}"), ms));
    for (topic, retention) in &others {
        site.client.create(topic, 1, &[("retention.ms", retention)])?;
        site.client.write(topic, [KafkaRecord::new("", "theirs")])?;
    }
    let opened = mirroring(&site, vec![(source(&site, "flood"), 1 << 20), (source(&site, "calm"), 1 << 20)])?;
    assert_eq!(opened.wait_alarm(AlarmKind::LogFull, "the reader `store`")?.subject, "source flood");

    site.client.write(&calm, numbered(0, 4000..4010))?;
    wait_committed(&site, "calm", &calm, &[10])?;
    opened.confirm(opened.send("mqtt", ["4010"]))?;
    let copied = site.client.watermarks(&format!("copy.{flood}"))?[0].1;
    assert!(copied < 1050, "{copied}");
    wait_committed(&site, "flood", &flood, &[copied])?;

    let mut follower = opened.follow(HashMap::new())?;
    follower.until_read(4013)?;
    assert!(site.client.watermarks(&format!("copy.{flood}"))?[0].0 > 2900);
    for (topic, _) in &others {
        assert_eq!(site.client.watermarks(topic)?, [(0, 1)]);
    }
    assert_eq!(follower.numbers(), Vec::from_iter(0..4011));
    Ok(())
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn a_record_too_large_for_the_copy_holds_its_partition_until_the_limit_is_raised() -> Result<()> {
    let site = Site::new()?;
    let topic = site.topic("big", 2)?;
    let copy = format!("copy.{topic}");
    site.client.create(&copy, 2, &[("max.message.bytes", "10000")])?;
    let large = KafkaRecord::new("", format!("{:<20000}", 10)).to(0);
    site.client
        .write(&topic, numbered(0, 0..10).chain([large]).chain(numbered(0, 11..20)).chain(numbered(1, 20..30)))?;
    let opened = mirroring(&site, vec![(source(&site, "big"), 1 << 30)])?;
    opened.wait_alarm(AlarmKind::SourceUnavailable, "-0 waits at offset 10: a record of 20")?;
    wait_committed(&site, "big", &topic, &[0, 10])?;
    assert_eq!(site.client.watermarks(&copy)?, [(0, 10), (0, 10)]);

    let raise = ["--alter", "--topic", &copy, "--add-config", "max.message.bytes=100000"];
    site.kafka.tool("ConfigCommand", &raise, "")?;
    wait_committed(&site, "big", &topic, &[20, 10])?;
    let mut follower = opened.follow(HashMap::new())?;
    follower.until_read(30)?;
    assert_eq!(follower.numbers(), Vec::from_iter(0..30));
    assert_eq!(opened.monitor.alarms(), []);
    Ok(())
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn a_loop_under_another_clusters_name_is_refused_while_running() -> Result<()> {
    let site = Site::new()?;
    let topic = site.topic("loop", 1)?;
    site.client.write(&topic, numbered(0, 0..10))?;
    let looping = MirrorOptions { to: "{topic}.again".parse()?, ..source(&site, "loop") };
    let opened = mirroring(&site, vec![(looping, 1 << 30)])?;
    opened.wait_alarm(AlarmKind::SourceUnavailable, "this is a loop")?;
    assert_eq!(site.client.partitions(&format!("{topic}.again"))?, 0);
    Ok(())
}
