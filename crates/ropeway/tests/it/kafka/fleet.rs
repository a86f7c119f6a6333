//! Several instances on one log.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use ropeway_core::status::AlarmKind;
use ropeway_testkit::{
    instance::{Instance, wait_until},
    kafka::Kafka,
    ledger::{self, Ledger},
    mongodb::Mongo,
    process::Signal,
    publisher::{Publisher, publish},
};

use super::{Site, wait_alarm};
use crate::support::{BINARY, message};

const FREEZE: Duration = Duration::from_secs(60);
/// Acknowledgements on each side of a fault.
const BURST: usize = 4000;

struct Fleet {
    instances: [Instance; 3],
    kafka: Kafka,
    ledger: Ledger,
}

impl Fleet {
    /// The fault strikes while messages are arriving at `target` and being stored by all.
    fn under_load(&mut self, target: usize, fault: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let load = self.ledger.start(self.instances[target].mqtt);
        load.wait_acknowledged(BURST)?;
        let process = self.instances[target].pid()?;
        fault(self)?;
        let target = &self.instances[target];
        if target.pid()? == process {
            load.wait_acknowledged(load.acknowledged() + BURST)?;
        }
        self.ledger.record(load)?;
        // Unacknowledged messages still inside this instance must not land after the next one's.
        target.wait_for("the publishers to leave", |status| status.connections == 0)?;
        publish(target.mqtt, [message("barrier", "")])
    }

    fn load_until_it_stores(&mut self, index: usize) -> Result<()> {
        let before = self.instances[index].status()?.stored;
        wait_until("an instance to store its share", || {
            self.under_load(0, |_| Ok(()))?;
            Ok((self.instances[index].wait_drained()?.stored > before).then_some(()))
        })
    }
}

#[test]
#[ignore = "needs Kafka and MongoDB: run cargo xtask test"]
fn joins_a_kill_a_long_freeze_and_a_broker_restart_leave_every_message_once_and_in_order() -> Result<()> {
    let (kafka, mongo) = (Kafka::start()?, Mongo::standalone()?);
    let (broker, url, stream) = (kafka.address(), mongo.url("fleet"), ledger::STREAM);
    let config = format!(
        "ignore = [\"barrier\"]\n[kafka.main]\nbrokers = [\"{broker}\"]\n[log]\nkafka = \"main\"\npartitions = 12\n\
         [store]\nurl = \"{url}\"\nmax_delay = \"100ms\"\n{stream}"
    );
    let instances =
        [Instance::start(BINARY, &config)?, Instance::new(BINARY, &config)?, Instance::new(BINARY, &config)?];
    let mut fleet = Fleet { instances, kafka, ledger: Ledger::default() };
    for joining in [1, 2] {
        fleet.under_load(0, |fleet| fleet.instances[joining].run(&[]))?;
        fleet.load_until_it_stores(joining)?;
    }

    fleet.under_load(1, |fleet| fleet.instances[2].signal(Signal::STOP))?;
    let frozen_at = Instant::now();
    fleet.under_load(0, |fleet| fleet.instances[0].restart())?;
    fleet.instances[1].wait_drained()?;
    fleet.load_until_it_stores(0)?;
    thread::sleep(FREEZE.saturating_sub(frozen_at.elapsed()));
    fleet.under_load(0, |fleet| fleet.instances[2].signal(Signal::CONT))?;
    fleet.load_until_it_stores(2)?;
    fleet.under_load(2, |fleet| fleet.kafka.restart())?;

    (0..3).try_for_each(|index| fleet.load_until_it_stores(index))?;
    for instance in &fleet.instances {
        instance.wait_for("calm", |status| status.backlog.messages == 0 && status.alarms.is_empty())?;
    }
    // What a frozen owner wrote on waking is visible until it is undone.
    wait_until("the end of any copies", || match fleet.ledger.verify(&fleet.instances[0]) {
        Err(error) if error.to_string().starts_with("stored twice") => Ok(None),
        verdict => verdict.map(Some),
    })
}

#[test]
#[ignore = "needs Kafka and MongoDB: run cargo xtask test"]
fn intake_and_readers_run_apart_and_a_full_log_holds_publishers_back() -> Result<()> {
    let site = Site::new()?;
    let config = site.config("max_size = \"4MiB\"\npartitions = 4").replace("device = \"{key}\"", "");
    let without_store = config.replace(&format!("url = \"{}\"", site.mongo.url(&site.name)), "");
    let mut intake = Instance::new(BINARY, &without_store)?;
    intake.run(&["--only", "intake"])?;

    // As large as the listener takes by default, and not to be compressed.
    let topic = format!("{}/camera", site.name);
    let image: String = std::iter::repeat_with(fastrand::alphanumeric).take((1 << 20) - 100).collect();
    publish(intake.mqtt, [message(&topic, format!(r#"{{"image":"{image}"}}"#))])?;
    assert_eq!(intake.status()?.backlog.messages, 1);
    let messages = (0..6000).map(move |number| message(&topic, format!(r#"{{"number":{number:<1000}}}"#)));
    let publisher = Publisher::start(intake.mqtt, messages);
    wait_alarm(&intake, AlarmKind::LogFull, "the reader `store`")?;
    assert!(publisher.acknowledged() < 3200, "{}", publisher.acknowledged());

    let mut readers = Instance::new(BINARY, &config)?;
    readers.run(&["--only", "readers"])?;
    assert!(std::net::TcpStream::connect(readers.mqtt).is_err());
    publisher.finish()?;
    let status = intake.wait_drained()?;
    assert_eq!((status.accepted, status.stored, status.alarms.len()), (6001, 0, 0));
    assert_eq!(readers.count("plant")?, 6001);
    Ok(())
}
