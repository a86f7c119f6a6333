//! The two ways into a Kafka log.

use anyhow::{Result, ensure};
use ropeway_mqtt::load::TOPIC_FILTER;
use ropeway_testkit::{instance::Instance, kafka::Client};

use super::{
    meter::Meter,
    site::{PARTITIONS, STREAM, Site, TIME, broker_pid, start_broker, wait_counted},
};
use crate::{block_on, report::Report};

pub fn intake(site: &Site, report: &Report) -> Result<()> {
    let mut deployment = site.deploy(&[], &format!("[streams.{STREAM}]\ntopic = \"{TOPIC_FILTER}\"\n{TIME}"))?;
    let instance = &mut deployment.instance;
    instance.run(&["--only", "intake"])?;
    let mut meter = Meter::start(&[("the broker", broker_pid(&site.kafka)?)])?;
    meter.include("ropeway", instance.pid()?);
    block_on(site.load.publish(instance.mqtt, 8, 1000, site.records))?;
    report.figure("Intake: MQTT, 8 clients × window 1,000, into Kafka", meter.read(site.records)?.to_string());
    instance.terminate()?;
    expect_records(&site.client, &deployment.group, site.records)?;
    report.figure("Those messages from Kafka into MongoDB", site.drain(&mut deployment)?.to_string());
    Ok(())
}

pub fn mirror(site: &Site, report: &Report) -> Result<()> {
    let (topic, target) = (site.backlog(PARTITIONS)?, start_broker()?);
    let (from, to) = (site.kafka.address(), target.address());
    let config = format!(
        r#"
        kafka = {{ messaging.brokers = ["{from}"], persistence.brokers = ["{to}"] }}
        log.kafka = "persistence"
        sources.messaging = {{ kind = "kafka", cluster = "messaging", topics = ["{topic}"] }}
        "#
    );
    let mut instance = Instance::new_in(&site.setup.dir, &site.setup.ropeway, &config)?;
    let brokers = [("the source's broker", broker_pid(&site.kafka)?), ("the log's", broker_pid(&target)?)];
    let mut meter = Meter::start(&brokers)?;
    instance.run(&["--only", "intake"])?;
    meter.include("ropeway", instance.pid()?);
    wait_counted(&instance, site.records, |status| Ok(status.accepted))?;
    report.figure("The mirror, from one cluster to another", meter.read(site.records)?.to_string());
    instance.terminate()?;
    expect_records(&target.client()?, &format!("messaging.{topic}"), site.records)
}

fn expect_records(client: &Client, topic: &str, records: u64) -> Result<()> {
    let written = client.watermarks(topic)?.iter().map(|&(_, end)| end as u64).sum::<u64>();
    ensure!(written == records, "{records} messages were accepted, and {topic} has {written}");
    Ok(())
}
