//! Reading other people's topics.

use std::{collections::HashMap, fs, os::unix::fs::FileExt, time::Duration};

use anyhow::Result;
use ropeway_core::{
    Attribute, Offset, Protocol, RecordKind, Time,
    log::{Log, STORE_READER},
    status::AlarmKind,
};
use ropeway_kafka::{Cluster, ClusterConfig, KafkaLogOptions, Secret, Start};
use ropeway_testkit::{instance::wait_until, kafka::KafkaRecord};

use crate::support::{Opened, SLICE_BYTES, Site, config, numbered};

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn records_keep_their_key_headers_time_and_null_value() -> Result<()> {
    let site = Site::new()?;
    let topic = site.topic("lift", 1)?;
    // As a stream processor would copy it from the record that it derived this one from.
    let copied = b"other.topic 7 producer";
    let headers = [("unit", Some(&b"m/s"[..])), ("null", None), ("ropeway.origin", Some(copied))];
    let full = KafkaRecord {
        headers: headers.map(|(name, value)| (name.to_owned(), value.map(Vec::from))).into(),
        timestamp: Some(1_700_000_000_123),
        ..KafkaRecord::new("cabin 7", "{}")
    };
    let tombstone = KafkaRecord { value: None, ..KafkaRecord::new("cabin 7", "") };
    site.client.write(&topic, [full, tombstone, KafkaRecord { value: Some(Vec::new()), ..KafkaRecord::default() }])?;

    let opened = Opened::new(site.reading(Start::Earliest))?;
    let mut follower = opened.follow(HashMap::new())?;
    follower.until_read(3)?;
    let records: Vec<_> = follower.records().collect();
    assert_eq!(
        (records[0].protocol, records[0].topic, records[0].payload),
        (Protocol::Kafka, topic.as_bytes(), &b"{}"[..])
    );
    assert_eq!(records[0].arrival, Time::from_millis(1_700_000_000_123));
    let expected = headers.map(|(name, value)| Attribute::Header { name: name.as_bytes(), value });
    assert_eq!(records[0].attributes.collect::<Vec<_>>(), [&expected[..], &[Attribute::Key(b"cabin 7")]].concat());
    assert_eq!((records[1].kind, records[2].kind), (RecordKind::Tombstone, RecordKind::Message));
    assert_eq!(records[2].attributes.key(), None);
    assert_eq!(site.client.partitions(&site.name)?, 0, "nothing was published, so ropeway's own topic is not made");
    Ok(())
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn aborted_and_open_transactions_are_not_read_and_the_backlog_reaches_zero() -> Result<()> {
    let site = Site::new()?;
    let topic = site.topic("orders", 1)?;
    let writer = site.client.writer(&[("transactional.id", &site.name)])?;
    for (numbers, commit) in [(100..110, false), (0..10, true), (110..120, false)] {
        writer.begin_transaction()?;
        writer.write(&topic, numbered(0, numbers))?;
        writer.end_transaction(commit)?;
    }
    writer.begin_transaction()?;
    writer.write(&topic, numbered(0, 10..20))?;

    let opened = Opened::new(site.reading(Start::Earliest))?;
    let mut follower = opened.follow(HashMap::new())?;
    follower.until("cursor past three markers", |it| it.cursors.values().eq([&Offset(33)]))?;
    opened.wait_backlog(0)?;
    assert_eq!(follower.numbers(), Vec::from_iter(0..10));

    writer.end_transaction(true)?;
    follower.until("cursor past the last marker", |it| it.cursors.values().eq([&Offset(44)]))?;
    opened.wait_backlog(0)?;
    assert_eq!(follower.numbers(), Vec::from_iter(0..20));
    assert!(follower.gaps.is_empty());
    wait_until("group offsets", || Ok((site.client.committed(&site.name, &topic)? == [Some(44)]).then_some(())))
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn holes_left_by_compaction_are_no_loss() -> Result<()> {
    let site = Site::new()?;
    let topic = format!("{}.in.state", site.name);
    let settings = [("cleanup.policy", "compact"), ("segment.ms", "100"), ("min.cleanable.dirty.ratio", "0")];
    site.client.create(&topic, 1, &settings)?;
    let opened = Opened::new(site.reading(Start::Earliest))?;
    let mut before = opened.follow(HashMap::new())?;
    before.until("a checkpoint at 0", |it| it.cursors.len() == 1)?;
    let cursors = std::mem::take(&mut before.cursors);
    drop(before);

    site.client
        .write(&topic, (0..100).map(|number| KafkaRecord::new(format!("{}", number % 2), number.to_string())))?;
    wait_until("compaction", || {
        site.client.write(&topic, [KafkaRecord::new("rolls the segment", "")])?;
        Ok((site.client.read(&topic)?[0].value == Some(b"98".into())).then_some(()))
    })?;
    let mut follower = opened.follow(cursors)?;
    follower.until_read(3)?;
    assert_eq!(follower.numbers(), [98, 99]);
    assert!(follower.gaps.is_empty());
    Ok(())
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn latest_skips_only_what_was_there_at_the_first_start() -> Result<()> {
    let site = Site::new()?;
    let first = site.topic("first", 1)?;
    site.client.write(&first, numbered(0, 900..950))?;
    let opened = Opened::new(site.reading(Start::Latest))?;
    opened.wait_backlog(0)?;
    site.client.write(&first, numbered(0, 0..10))?;
    let mut follower = opened.follow(HashMap::new())?;
    follower.until_read(10)?;

    site.client.widen(&first, 2)?;
    site.client.write(&first, numbered(1, 10..20))?;
    follower.until_read(20)?;
    site.client.write(&site.topic("second", 1)?, numbered(0, 20..30))?;
    follower.until_read(30)?;
    assert_eq!(follower.numbers(), Vec::from_iter(0..30));

    drop(opened);
    site.client.write(&site.topic("while-stopped", 1)?, numbered(0, 30..40))?;
    let opened = Opened::new(site.reading(Start::Latest))?;
    let mut follower = opened.follow(follower.cursors)?;
    follower.until_read(10)?;
    opened.wait_backlog(0)?;
    assert_eq!(follower.numbers(), Vec::from_iter(30..40));
    Ok(())
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn a_start_time_is_found_in_each_partition() -> Result<()> {
    let site = Site::new()?;
    let topic = site.topic("timed", 2)?;
    let start = Time::now().millis() - 60_000;
    let timed = |partition, numbers| {
        numbered(partition, numbers)
            .zip(start - 5..)
            .map(|(record, time)| KafkaRecord { timestamp: Some(time), ..record })
    };
    site.client.write(&topic, timed(0, 0..10).chain(timed(1, 100..103)))?;
    let opened = Opened::new(site.reading(Time::from_millis(start).to_string().parse()?))?;
    opened.wait_backlog(5)?;
    let mut follower = opened.follow(HashMap::new())?;
    follower.until("both pinned", |it| it.cursors.len() == 2 && it.records().count() >= 5)?;
    assert_eq!(follower.numbers(), Vec::from_iter(5..10));
    Ok(())
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn a_mistyped_old_group_is_named_and_nothing_is_read() -> Result<()> {
    let site = Site::new()?;
    site.client.write(&site.topic("lift", 1)?, numbered(0, 0..10))?;
    let opened = Opened::new(site.reading("group:mistyped".parse()?))?;
    let mut follower = opened.follow(HashMap::new())?;
    follower.until("an assignment", |it| !it.assigned.is_empty())?;
    opened.wait_alarm(AlarmKind::LogUnavailable, "the group mistyped has no offsets")?;
    assert!(!follower.step());
    Ok(())
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn a_recreated_topic_is_another_partition_read_from_its_start() -> Result<()> {
    let site = Site::new()?;
    let topic = site.topic("again", 1)?;
    site.client.write(&topic, numbered(0, 0..10))?;
    let opened = Opened::new(site.reading(Start::Earliest))?;
    let mut follower = opened.follow(HashMap::new())?;
    follower.until_read(10)?;
    // With more records than the cursor, as many, and fewer.
    for numbers in [10..40, 40..70, 70..75] {
        opened.wait_backlog(0)?;
        site.client.delete(&topic)?;
        site.client.create(&topic, 1, &[])?;
        site.client.write(&topic, numbered(0, numbers.clone()))?;
        follower.until_read(numbers.end as usize)?;
    }
    opened.wait_backlog(0)?;
    assert_eq!(follower.numbers(), Vec::from_iter(0..75));
    assert_eq!((follower.cursors.len(), follower.gaps.len()), (4, 0));
    assert!(opened.monitor.alarms().iter().all(|alarm| alarm.kind != AlarmKind::DataLost));

    drop(follower);
    site.client.write(&topic, numbered(0, 75..80))?;
    opened.wait_backlog(5)?;
    site.client.delete(&topic)?;
    opened.wait_alarm(AlarmKind::DataLost, "offsets 5..9 unfinished").map(drop)
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn a_cursor_beyond_the_end_is_reported_and_comes_back() -> Result<()> {
    let site = Site::new()?;
    let topic = site.topic("cut", 1)?;
    site.client.write(&topic, numbered(0, 0..10))?;
    let opened = Opened::new(site.reading(Start::Earliest))?;
    let mut before = opened.follow(HashMap::new())?;
    before.until_read(10)?;
    let cursors = before.cursors.keys().map(|partition| (partition.clone(), Offset(25))).collect();
    drop(before);

    let mut follower = opened.follow(cursors)?;
    follower.until("a gap", |it| !it.gaps.is_empty())?;
    assert!(follower.gaps[0].description.contains("back to offset 10 after it was read up to 25"));
    site.client.write(&topic, numbered(0, 10..12))?;
    follower.until_read(2)?;
    assert_eq!(follower.numbers(), [10, 11]);
    Ok(())
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn a_damaged_batch_holds_its_partition_and_is_never_skipped() -> Result<()> {
    let site = Site::new()?;
    let topic = site.topic("damaged", 2)?;
    let writer = site.client.writer(&[("linger.ms", "200")])?;
    for (partition, numbers) in [(0, 0..10), (0, 10..20), (0, 20..30), (1, 30..40)] {
        writer.write(&topic, numbered(partition, numbers))?;
    }
    let path = site.kafka.data_dir().join(format!("{topic}-0/00000000000000000000.log"));
    let at = fs::read(&path)?.windows(5).position(|bytes| bytes == b"key10").unwrap() as u64;
    let segment = fs::File::options().write(true).open(path)?;
    segment.write_all_at(b"K", at)?;

    let opened = Opened::new(site.reading(Start::Earliest))?;
    let mut follower = opened.follow(HashMap::new())?;
    follower.until("an alarm", |it| it.records().count() >= 20 && !opened.monitor.alarms().is_empty())?;
    opened.wait_alarm(AlarmKind::LogUnavailable, &format!("cannot read {topic}-0 at offset 10"))?;
    assert_eq!(follower.numbers(), Vec::from_iter((0..10).chain(30..40)));

    segment.write_all_at(b"k", at)?;
    follower.until_read(40)?;
    assert_eq!(follower.numbers(), Vec::from_iter(0..40));
    wait_until("no alarm", || Ok(opened.monitor.alarms().is_empty().then_some(())))
}

/// Scenarios 21 and 22.
#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn an_instance_that_reads_nothing_knows_the_backlog_and_its_age() -> Result<()> {
    let site = Site::new()?;
    let topic = site.topic("lag", 3)?;
    site.client.write(&topic, numbered(0, 0..20))?;
    let reading = Opened::new(site.reading(Start::Earliest))?;
    reading.follow(HashMap::new())?.until_read(20)?;
    drop(reading);
    let old = Time::now().minus(Duration::from_secs(900)).millis();
    site.client
        .write(&topic, numbered(2, 0..9).zip(old..).map(|(it, time)| KafkaRecord { timestamp: Some(time), ..it }))?;

    let watching = Opened::new(site.reading(Start::Earliest))?;
    watching.wait_backlog(9)?;
    let oldest = || watching.log.backlog(STORE_READER).and_then(|backlog| backlog.oldest);
    wait_until("the oldest record's time", || Ok(oldest().filter(|&oldest| oldest == Time::from_millis(old))))?;

    let reading = Opened::new(site.reading(Start::Earliest))?;
    let mut follower = reading.follow(HashMap::new())?;
    follower.until_read(29)?;
    assert_eq!(watching.wait_backlog(0)?.oldest, None);
    Ok(())
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn a_backlog_comes_in_deep_slices_from_each_partition_in_turn() -> Result<()> {
    let site = Site::new()?;
    let topic = site.topic("deep", 16)?;
    let padding = "x".repeat(1000);
    let records = (0..16_000).map(|number| KafkaRecord::new("", format!("{number} {padding}")).to(number % 16));
    site.client.write(&topic, records)?;
    let opened = Opened::new(site.reading(Start::Earliest))?;
    let mut follower = opened.follow(HashMap::new())?;
    follower.until_read(16_000)?;

    assert_eq!(follower.numbers(), Vec::from_iter(0..16_000));
    let slices: Vec<_> = follower.slices.iter().filter(|(_, records)| !records.is_empty()).collect();
    assert!(slices.iter().all(|(_, records)| records.len() <= SLICE_BYTES));
    assert!(slices.len() <= 16 * 6, "4.1 slices' worth in each partition came as {} in all", slices.len());
    let early: std::collections::HashSet<_> =
        slices[..slices.len() / 2].iter().map(|(partition, _)| partition).collect();
    assert_eq!(early.len(), 16);
    Ok(())
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn a_new_member_takes_some_partitions_and_the_others_never_stop() -> Result<()> {
    let site = Site::new()?;
    let topic = site.topic("shared", 4)?;
    site.client.write(&topic, (0..4).flat_map(|partition| numbered(partition, 0..10)))?;
    for protocol in ["classic", "consumer"] {
        let properties = [("group.protocol".to_owned(), Secret(protocol.to_owned()))].into();
        let cluster = Cluster::new("main", ClusterConfig { properties, ..config(site.kafka.address()) })?;
        let options =
            KafkaLogOptions { cluster, group: format!("{}-{protocol}", site.name), ..site.reading(Start::Earliest) };
        let (one, two) = (Opened::new(options.clone())?, Opened::new(options)?);
        let mut first = one.follow(HashMap::new())?;
        first.until_read(40)?;

        let mut second = two.follow(first.cursors.clone())?;
        second.until("a share", |it| {
            first.step();
            assert!(first.assigned.len() >= 2, "the {protocol} protocol took every partition away");
            it.assigned.len() == 2
        })?;
        assert!(first.assigned.iter().all(|partition| !second.assigned.contains(partition)));
        drop(second);
        first.until("every partition back", |it| it.assigned.len() == 4)?;
    }
    Ok(())
}
