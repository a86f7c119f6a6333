//! Kafka sources.

use anyhow::Result;
use ropeway_core::status::AlarmKind;
use ropeway_testkit::{
    instance::{Instance, wait_until},
    kafka::Kafka,
};

use super::{Site, expect_stored, numbered, wait_alarm};
use crate::support::BINARY;

fn source(name: &str, cluster: &str, topics: &str, more: &str) -> String {
    format!("\n[sources.{name}]\nkind = \"kafka\"\ncluster = \"{cluster}\"\ntopics = [\"{topics}\"]\n{more}\n")
}

/// Sets a stopped mirror's offsets back, as a crash before their commit would leave them.
fn forget_offsets(kafka: &Kafka, group: &str, topic: &str, partitions: usize) -> Result<()> {
    kafka.client()?.join(group, topic, &vec![0; partitions]).map(drop)
}

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn one_machine_stores_a_topic_in_sqlite_once_through_kills_and_repeats() -> Result<()> {
    let (kafka, topic) = (Kafka::shared()?, format!("m{:08x}", fastrand::u32(..)));
    let client = kafka.client()?;
    client.create(&topic, 3, &[])?;
    let config = format!(
        "[streams.plant]\ntopic = \"plant/{topic}\"\ndevice = \"{{key}}\"\n\
         [kafka.plant]\nbrokers = [\"{}\"]\nproperties = {{ \"session.timeout.ms\" = 3000 }}{}",
        kafka.address(),
        source("lifts", "plant", &topic, &format!("group = \"{topic}\"")),
    );
    let mut instance = Instance::new(BINARY, &config)?;
    for round in 0..3 {
        client.write(&topic, numbered(round * 10_000..(round + 1) * 10_000))?;
        instance.run(&[])?;
        instance.wait_for("some copies", |status| status.accepted > 0)?;
        instance.kill();
    }
    instance.restart()?;
    expect_stored(&instance, 0..30_000)?;
    instance.terminate()?;
    assert_eq!(client.committed(&topic, &topic)?.into_iter().flatten().sum::<i64>(), 30_000);

    forget_offsets(&kafka, &topic, &topic, 3)?;
    instance.restart()?;
    instance.wait_for("every record again", |status| status.accepted == 30_000 && status.backlog.messages == 0)?;
    assert_eq!(instance.count("plant")?, 30_000);
    Ok(())
}

#[test]
#[ignore = "needs Kafka and MongoDB: run cargo xtask test"]
fn a_cluster_that_is_down_stalls_only_its_source_and_repeats_are_stored_once() -> Result<()> {
    let (site, mut far) = (Site::new()?, Kafka::start()?);
    let (name, near) = (&site.name, format!("near-{}", site.name));
    site.client.create(&near, 2, &[])?;
    far.client()?.create("lifts", 3, &[])?;
    let keyed = |prefix: &'static str, numbers| {
        numbered(numbers).map(move |mut record| {
            record.key.iter_mut().for_each(|key| key.extend(prefix.bytes()));
            record
        })
    };
    far.client()?.write("lifts", keyed("far", 0..1000))?;
    far.kill();
    let to = format!("to = \"{name}.{{cluster}}.{{topic}}\"");
    let clusters = format!("[kafka.far]\nbrokers = [\"{}\"]", far.address());
    let config =
        [site.config(""), clusters, source("far", "far", "*", &to), source("near", "main", &near, &to)].concat();
    let mut instance = Instance::start(BINARY, &config)?;

    assert_eq!(wait_alarm(&instance, AlarmKind::SourceUnavailable, "Kafka cluster `far`")?.subject, "source far");
    site.client.write(&near, keyed("near", 1000..2000))?;
    expect_stored(&instance, 1000..2000)?;
    far.restart()?;
    expect_stored(&instance, 0..2000)?;
    instance.wait_for("no alarm", |status| status.alarms.is_empty())?;
    instance.terminate()?;

    forget_offsets(&far, &format!("{name}.source.far"), "lifts", 3)?;
    instance.restart()?;
    instance.wait_for("every record again", |status| status.accepted == 1000 && status.backlog.messages == 0)?;
    let copy = format!("{name}.far.lifts");
    assert_eq!((site.client.read(&copy)?.len(), instance.count("plant")?), (2000, 2000));

    // Another deployment mirrors the copy back to where it came from.
    let clusters = format!(
        "[kafka.far]\nbrokers = [\"{}\"]\n[kafka.main]\nbrokers = [\"{}\"]",
        far.address(),
        site.kafka.address()
    );
    let group = format!("{name}-back");
    let config =
        format!("[log]\nkafka = \"far\"\n{clusters}{}", source("back", "main", &copy, &format!("group = \"{group}\"")));
    let mut back = Instance::new(BINARY, &config)?;
    back.run(&["--only", "intake"])?;
    wait_alarm(&back, AlarmKind::SourceUnavailable, "this is a loop")?;
    wait_until("the end of the copy", || {
        Ok((site.client.committed(&group, &copy)?.into_iter().flatten().sum::<i64>() == 2000).then_some(()))
    })?;
    assert_eq!(back.status()?.accepted, 0);
    Ok(())
}
