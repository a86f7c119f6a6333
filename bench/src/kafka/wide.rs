//! A whole platform's topics, read by one instance through one stream block.

use std::{thread, time::Duration};

use anyhow::{Result, ensure};
use ropeway_mqtt::load::Load;

use super::site::{DATABASE, Deployment, STREAM, Site, TIME, keyed_records, wait_counted};
use crate::{
    report::{Report, mebibytes},
    usage::connections_to,
};

const PARTITIONS_PER_TOPIC: i32 = 16;
const KINDS: u32 = 12;
/// Each topic has about this many devices, so that most of its partitions have one.
const DEVICES_PER_TOPIC: u32 = 50;
/// The default.
const MEMORY_LIMIT: u64 = 512 << 20;
const MAX_IDLE_CORES: f64 = 0.05;
const SETTLE_TIME: Duration = Duration::from_secs(5);
const IDLE_TIME: Duration = Duration::from_secs(30);

pub fn run(site: &Site, report: &Report, topics: u32) -> Result<()> {
    let names = Vec::from_iter((0..topics).map(|topic| format!("iot.f{}.k{}", topic / KINDS, topic % KINDS)));
    site.client.create_many(&names, PARTITIONS_PER_TOPIC, &[])?;
    let each = site.records / u64::from(topics);
    let (writer, load) =
        (site.client.writer(&[("compression.type", "lz4")])?, Load::ending_now(DEVICES_PER_TOPIC, each));
    names.iter().try_for_each(|topic| writer.write(topic, keyed_records(load).take(each as usize)))?;
    drop(writer);

    let stream = format!(
        r#"[streams.{STREAM}]
        topic = "iot/{{factory}}/{{kind}}"
        device = "{{key}}"
        collection = "{{factory}}_{{kind}}"
        {TIME}"#
    );
    let mut narrow = site.deploy(&[&names[0]], &stream)?;
    site.start_reading(&mut narrow)?;
    let few = most_connections_until_stored(site, &narrow, each)?;
    thread::sleep(SETTLE_TIME);
    let few = few.max(connections(site, &narrow)?);
    drop(narrow);

    let (records, partitions) = (each * u64::from(topics), topics * PARTITIONS_PER_TOPIC as u32);
    let mut wide = site.deploy(&["iot.*"], &stream)?;
    let meter = site.start_reading(&mut wide)?;
    let many = most_connections_until_stored(site, &wide, records)?;
    report.figure(&format!("{topics} topics, {partitions} partitions"), meter.read(records)?.to_string());

    thread::sleep(SETTLE_TIME);
    let meter = meter.restart()?;
    thread::sleep(IDLE_TIME);
    let idle = meter.read(0)?;
    let (peak, cores) = (idle.peak_bytes, idle.own_cores());
    let figure = format!("{}; {} when idle", mebibytes(peak), mebibytes(wide.instance.resident_bytes()?));
    report.judged("Peak memory", figure, format!("within {} MiB", MEMORY_LIMIT >> 20), peak <= MEMORY_LIMIT);
    let figure = format!("{:.1}% of a core; the servers {:.1}%", cores * 100.0, (idle.cores() - cores) * 100.0);
    report.judged("Idle", figure, format!("under {}%", MAX_IDLE_CORES * 100.0), cores < MAX_IDLE_CORES);
    let many = many.max(connections(site, &wide)?);
    let target = format!("{few}, as with {PARTITIONS_PER_TOPIC} partitions");
    report.judged("Most connections to the broker", many.to_string(), target, many <= few);

    wide.expect_count(STREAM, records)?;
    let mut client = wide.mongo.client(DATABASE)?;
    for family in names.iter().map(|topic| topic["iot.".len()..].replace('.', "_")) {
        let count = client.count(&family)? as u64;
        ensure!(count == each, "{family} has {count} readings of {each}");
    }
    Ok(())
}

fn most_connections_until_stored(site: &Site, deployment: &Deployment, records: u64) -> Result<usize> {
    let mut most = 0;
    wait_counted(&deployment.instance, records, |status| {
        most = most.max(connections(site, deployment)?);
        Ok(status.stored)
    })?;
    Ok(most)
}

fn connections(site: &Site, deployment: &Deployment) -> Result<usize> {
    connections_to(deployment.instance.pid()?, site.kafka.address().parse()?)
}
