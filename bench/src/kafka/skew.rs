//! Partitions that are not alike.

use std::{iter, thread};

use anyhow::{Result, ensure};
use ropeway_mqtt::load::Load;
use ropeway_testkit::kafka::KafkaRecord;

use super::{
    meter::{Meter, Usage},
    site::{Deployment, PARTITIONS, STREAM, Site, TIME, keyed_records, wait_counted},
};
use crate::report::{Report, rate};

const PACKETS: &str = "packets";
/// Standard readings in each of the slow partition's records. All of them are decoded and stored. It takes more than a
/// hundred to cost a hundred times as much, since they share what Kafka costs for each record.
const CABINS: u64 = 150;
const TARGET_KEPT: f64 = 0.9;
/// The rest is the benchmark's own polling, and starting up.
const TARGET_BUSY: f64 = 0.9;

/// Streams are chosen by topic, so the 64th partition is a topic of its own: of single readings, and then of packets.
pub fn slow(site: &Site, report: &Report) -> Result<()> {
    let (others, ordinary) = (site.backlog(PARTITIONS - 1)?, "lifts.ordinary");
    let share = site.records / (PARTITIONS as u64 - 1);
    let (writer, packets) = (site.writer()?, share / 20);
    // As many devices as any other partition has.
    let devices = (site.load.devices / (PARTITIONS as u32 - 1)).max(1);
    let last_partition = || keyed_records(Load { devices, ..site.load });
    site.client.create_many(&[ordinary.into(), PACKETS.into()], 1, &[])?;
    writer.write(ordinary, last_partition().take(share as usize))?;
    writer.write(PACKETS, in_packets(last_partition()).take(packets as usize))?;

    let streams = format!(
        "{}[streams.{PACKETS}]\ntopic = \"{PACKETS}\"\nsplit = \"cabins\"\ndevice = \"{{id}}\"\n{TIME}",
        Site::standard_stream()
    );
    let (.., usual) = drain_others(site, &others, ordinary, &streams)?;
    report.figure("63 partitions beside an ordinary one", usual.to_string());
    let (deployment, meter, beside) = drain_others(site, &others, PACKETS, &streams)?;
    report.figure(&format!("63 partitions beside one of packets of {CABINS} readings"), beside.to_string());
    report.ratio("The rate that they keep", beside.per_second(), Some(usual.per_second()), TARGET_KEPT);

    let (meter, all) = (meter.restart()?, site.records + packets * CABINS);
    let left = (all - deployment.instance.status()?.stored) / CABINS;
    ensure!(left > 0, "the slow partition ran out before the others did: use more records");
    deployment.wait_stored(all)?;
    let alone = meter.read(left)?.per_second();
    deployment.expect_count(STREAM, site.records)?;
    deployment.expect_count(PACKETS, packets * CABINS)?;
    let figure = format!("{left} of {packets} left, at {}: {:.0}× slower", rate(alone), usual.per_second() / alone);
    report.figure("The packets, once the others are done", figure);
    Ok(())
}

pub fn hot(site: &Site, report: &Report) -> Result<()> {
    let usage = site.drain(&mut site.deploy(&[&site.backlog(1)?], &Site::standard_stream())?)?;
    report.figure("One partition", usage.to_string());
    let (busy, target) = (usage.cores(), TARGET_BUSY * thread::available_parallelism()?.get() as f64);
    report.judged("Cores that it keeps busy", format!("{busy:.2}"), format!("{target:.1}"), busy >= target);
    Ok(())
}

/// Reads both topics until the group's offsets show that `others` is stored.
fn drain_others(site: &Site, others: &str, last: &str, streams: &str) -> Result<(Deployment, Meter, Usage)> {
    let mut deployment = site.deploy(&[others, last], streams)?;
    let meter = site.start_reading(&mut deployment)?;
    deployment.wait_stored(site.records)?;
    let committed = || Ok(site.client.committed(&deployment.group, others)?.into_iter().flatten().sum::<i64>() as u64);
    wait_counted(&deployment.instance, site.records, |_| committed())?;
    let usage = meter.read(site.records)?;
    Ok((deployment, meter, usage))
}

/// `{"cabins":[{"id":"d00007","ts":…},…]}`
fn in_packets(mut records: impl Iterator<Item = KafkaRecord>) -> impl Iterator<Item = KafkaRecord> {
    let cabin = |KafkaRecord { key, value, .. }| Some([br#"{"id":""#, &key?[..], br#"","#, &value?[1..]].concat());
    iter::repeat_with(move || {
        let cabins = Vec::from_iter(records.by_ref().take(CABINS as usize).filter_map(cabin));
        KafkaRecord::new("line", [br#"{"cabins":["#, &cabins.join(&b',')[..], b"]}"].concat())
    })
}
