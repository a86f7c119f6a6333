//! The topics that ropeway manages.

use std::collections::HashMap;

use anyhow::Result;
use ropeway_core::{
    Credit, Record, Records, Time,
    log::{Log, LogError, STORE_READER},
    status::AlarmKind,
};
use ropeway_kafka::{Cluster, ClusterConfig, Compression, KafkaLogOptions, Start, probe};
use ropeway_testkit::{instance::wait_until, kafka::Kafka};

use crate::support::{Opened, Site, config, options};

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn java_clients_read_plain_records_in_every_compression_and_agree_on_partitions() -> Result<()> {
    use Compression::*;
    let site = Site::new()?;
    let mut expected = Vec::new();
    for (number, compression) in [None, Gzip, Snappy, Lz4, Zstd].into_iter().enumerate() {
        let cluster = Cluster::new("main", ClusterConfig { compression, ..config(site.kafka.address()) })?;
        let opened = Opened::new(KafkaLogOptions { cluster, partitions: 7, ..site.options() })?;
        let mut records = Records::default();
        for cabin in 0..20 {
            let (topic, payload) = (format!("lift/ü/{cabin}"), format!("{number} {}", "compressible ".repeat(20)));
            let (arrival, topic, payload) = (Time(1_700_000_000_123_456_789), topic.as_bytes(), payload.as_bytes());
            records.push(&Record { arrival, topic, payload, ..Record::default() });
            expected.push(format!(
                "CreateTime:1700000000123\t{}\t{}",
                str::from_utf8(topic)?,
                str::from_utf8(payload)?
            ));
        }
        opened.confirm(opened.log.intake("mqtt").append(records, Credit::default()))?;
    }
    let print = ["--formatter-property", "print.key=true", "--formatter-property", "print.timestamp=true"];
    let arguments = [&["--topic", &site.name, "--from-beginning", "--max-messages", "100"], &print[..]].concat();
    let printed = site.kafka.tool("consumer.ConsoleConsumer", &arguments, "")?;
    let mut lines: Vec<_> = printed.lines().collect();
    lines.sort_unstable();
    expected.sort_unstable();
    assert_eq!(lines, expected);

    let keys: String = (0..20).map(|cabin| format!("lift/ü/{cabin}\tfrom Java\n")).collect();
    let arguments = ["--topic", &site.name, "--reader-property", "parse.key=true", "--compression-codec", "snappy"];
    site.kafka.tool("ConsoleProducer", &arguments, &keys)?;
    let (records, mut partitions) = (site.client.read(&site.name)?, HashMap::new());
    assert_eq!(records.len(), 120);
    assert!(
        records.iter().all(|record| *partitions.entry(&record.key).or_insert(record.partition) == record.partition)
    );
    assert_eq!(partitions.len(), 20);

    let opened = Opened::new(site.options())?;
    let mut follower = opened.follow(HashMap::new())?;
    follower.until_read(120)?;
    assert_eq!(follower.records().filter(|record| record.arrival == Time(1_700_000_000_123_456_789)).count(), 100);
    Ok(())
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn only_finished_records_are_trimmed_and_only_for_room() -> Result<()> {
    let site = Site::new()?;
    let options = KafkaLogOptions { max_size: 1 << 20, ..site.options() };
    let hundred_kb = |opened: &Opened, batch: u32| {
        let payloads = (batch * 100..batch * 100 + 100).map(|number| format!("{number:<930}"));
        opened.send(&format!("lift/{batch}"), payloads)
    };
    let lows = || Ok::<_, anyhow::Error>(site.client.watermarks(&site.name)?.iter().map(|(low, _)| low).sum::<i64>());

    // Intake and the reader are different instances, and intake restarts on a log that already holds records.
    let (intake, reading) = (Opened::new(options.clone())?, Opened::new(options.clone())?);
    (0..5).try_for_each(|batch| intake.confirm(hundred_kb(&intake, batch)))?;
    assert_eq!(intake.log.backlog(STORE_READER).map(|backlog| backlog.messages), Some(500));
    for (key, value) in [("retention.ms", "-1"), ("retention.bytes", "-1"), ("cleanup.policy", "delete")] {
        assert_eq!(site.client.setting(&site.name, key)?.as_deref(), Some(value));
    }
    let mut follower = reading.follow(HashMap::new())?;
    follower.until_read(500)?;
    intake.wait_backlog(0)?;
    drop(intake);
    let intake = Opened::new(options)?;
    (5..10).try_for_each(|batch| intake.confirm(hundred_kb(&intake, batch)))?;
    assert_eq!(lows()?, 0, "there was room");

    let receipts: Vec<_> = (10..30).map(|batch| hundred_kb(&intake, batch)).collect();
    intake.wait_alarm(AlarmKind::LogFull, "the reader `store`")?;
    assert_eq!(lows()?, 500, "all that is finished, and no more");
    intake.wait_backlog(1000)?;

    follower.until_read(3000)?;
    receipts.into_iter().try_for_each(|receipt| intake.confirm(receipt))?;
    assert_eq!(follower.numbers(), Vec::from_iter(0..3000));
    assert!(follower.gaps.is_empty() && intake.monitor.alarms().is_empty());
    assert!((1900..=2300).contains(&lows()?), "the log should stay nearly full: {:?}", lows());
    Ok(())
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn a_message_too_large_for_its_topic_is_refused_and_the_next_is_not() -> Result<()> {
    let site = Site::new()?;
    let random = |bytes| std::iter::repeat_with(|| fastrand::u8(..)).take(bytes).collect::<Vec<_>>();
    let opened = Opened::new(site.options())?;
    opened.confirm(opened.send("camera", [random(1 << 20), random(3 << 20)]))?;
    let mut follower = opened.follow(HashMap::new())?;
    follower.until_read(2)?;
    assert_eq!(follower.records().map(|record| record.payload.len()).collect::<Vec<_>>(), [1 << 20, 3 << 20]);

    let topic = format!("{}-narrow", site.name);
    site.client.create(&topic, 1, &[("max.message.bytes", "20000")])?;
    let options = KafkaLogOptions { topic: topic.clone(), ..site.options() };
    let warnings = probe(&options.cluster, &[], &Start::Earliest, Some(&options))?.warnings.join("\n");
    for expected in ["min.insync.replicas of 1", "set its retention.ms to -1", "max.message.bytes of 20000"] {
        assert!(warnings.contains(expected), "{warnings}");
    }
    let opened = Opened::new(options)?;
    let (refused, accepted) = (opened.send("a", [random(30_000)]), opened.send("a", (0..50).map(|_| random(5000))));
    let refusal = opened.confirm(refused).unwrap_err().downcast::<LogError>()?.to_string();
    assert!(refusal.contains("max.message.bytes is 20000"), "{refusal}");
    opened.confirm(accepted)?;
    assert_eq!(site.client.read(&topic)?.len(), 50);
    Ok(())
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn a_deleted_topic_is_made_again() -> Result<()> {
    let site = Site::new()?;
    let opened = Opened::new(site.options())?;
    opened.confirm(opened.send("a", ["before"]))?;
    site.client.delete(&site.name)?;
    opened.confirm(opened.send("a", ["1", "2"]))?;
    let mut follower = opened.follow(HashMap::new())?;
    follower.until_read(2)?;
    assert_eq!(follower.numbers(), [1, 2]);
    assert_eq!(site.client.setting(&site.name, "retention.ms")?.as_deref(), Some("-1"));
    Ok(())
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn an_outage_is_an_alarm_and_loses_repeats_and_reorders_nothing() -> Result<()> {
    let mut kafka = Kafka::start()?;
    kafka.kill();
    let opened = Opened::new(options(config(kafka.address()), "outage"))?;
    let mut follower = opened.follow(HashMap::new())?;
    let send = |batch: u32| opened.send("a", (batch * 10..batch * 10 + 10).map(|number| number.to_string()));
    let first = send(0);
    opened.wait_alarm(AlarmKind::LogUnavailable, "Connection refused")?;
    assert_eq!(opened.log.backlog(STORE_READER), None);
    kafka.restart()?;
    opened.confirm(first)?;

    let mut receipts: Vec<_> = (1..50).map(send).collect();
    kafka.kill();
    receipts.extend((50..100).map(send));
    kafka.restart()?;
    receipts.into_iter().try_for_each(|receipt| opened.confirm(receipt))?;
    follower.until_read(1000)?;
    opened.wait_backlog(0)?;
    assert!(
        follower.records().map(|record| record.payload.to_vec()).eq((0..1000).map(|it| it.to_string().into_bytes()))
    );
    wait_until("no alarm", || {
        follower.step();
        Ok(opened.monitor.alarms().is_empty().then_some(()))
    })
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn three_brokers_carry_on_without_one_and_acknowledge_nothing_without_two() -> Result<()> {
    let [first, mut second, mut third] = Kafka::cluster()?;
    let client = first.client()?;
    let options = KafkaLogOptions { partitions: 6, ..options(config(first.address()), "replicated") };
    let warnings = || probe(&options.cluster, &[], &Start::Earliest, Some(&options)).map(|probe| probe.warnings);
    wait_until("three brokers", || Ok(warnings()?.is_empty().then_some(())))?;
    let opened = Opened::new(options.clone())?;
    let mut follower = opened.follow(HashMap::new())?;
    let send = |batches: std::ops::Range<u32>| -> Vec<_> {
        let numbers = |batch| (batch * 10..batch * 10 + 10).map(|number: u32| number.to_string());
        batches.map(|batch| opened.send(&format!("lift/{}", batch % 20), numbers(batch))).collect()
    };
    let mut receipts = send(0..100);
    follower.until_read(1000)?;
    assert_eq!(client.setting("replicated", "min.insync.replicas")?.as_deref(), Some("2"));
    assert_eq!(warnings()?, [""; 0]);

    receipts.extend(send(100..200));
    third.kill();
    receipts.extend(send(200..300));
    receipts.drain(..).try_for_each(|receipt| opened.confirm(receipt))?;
    follower.until_read(3000)?;

    second.kill();
    receipts.extend(send(300..400));
    opened.wait_alarm(AlarmKind::LogUnavailable, "senders wait")?;
    assert_eq!(opened.monitor.counters.accepted.load(std::sync::atomic::Ordering::Relaxed), 3000);
    second.restart()?;
    receipts.drain(..).try_for_each(|receipt| opened.confirm(receipt))?;
    follower.until_read(4000)?;
    assert_eq!(follower.numbers(), Vec::from_iter(0..4000));
    let mut latest = HashMap::new();
    for record in follower.records() {
        let number: u32 = str::from_utf8(record.payload)?.parse()?;
        assert!(latest.insert(record.topic, number) < Some(number));
    }
    wait_until("no alarm", || {
        follower.step();
        Ok(opened.monitor.alarms().is_empty().then_some(()))
    })
}
