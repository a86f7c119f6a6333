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

#[test]
#[ignore = "needs Kafka and MongoDB: run cargo xtask test"]
fn joins_a_kill_a_long_freeze_and_a_broker_restart_leave_every_message_once_and_in_order() -> Result<()> {
    let (mut kafka, mongo) = (Kafka::start()?, Mongo::standalone()?);
    let (broker, url, stream) = (kafka.address(), mongo.url("fleet"), ledger::STREAM);
    let config = format!(
        "[kafka.main]\nbrokers = [\"{broker}\"]\n[log]\nkafka = \"main\"\npartitions = 12\n\
         [store]\nurl = \"{url}\"\nmax_delay = \"100ms\"\n{stream}"
    );
    let mut ledger = Ledger::default();
    // The fault strikes while messages are arriving at `target` and being stored by all.
    let mut under_load = |target, fault: &mut dyn FnMut() -> Result<()>| {
        let load = ledger.start(target);
        load.wait_acknowledged(BURST)?;
        fault()?;
        // Its connections end if the fault was a kill of that very instance.
        let _ = load.wait_acknowledged(load.acknowledged() + BURST);
        ledger.record(load)
    };
    let has_stored = |instance: &Instance, before| Ok::<_, anyhow::Error>(instance.status()?.stored > before);

    let mut a = Instance::start(BINARY, &config)?;
    let (mut b, mut c) = (Instance::new(BINARY, &config)?, Instance::new(BINARY, &config)?);
    for joining in [&mut b, &mut c] {
        under_load(a.mqtt, &mut || joining.run(&[]))?;
        wait_until("the new member to store", || {
            under_load(a.mqtt, &mut || Ok(()))?;
            Ok(has_stored(joining, 0)?.then_some(()))
        })?;
    }

    under_load(b.mqtt, &mut || c.signal(Signal::STOP))?;
    let frozen_at = Instant::now();
    under_load(a.mqtt, &mut || {
        a.kill();
        Ok(())
    })?;
    b.wait_drained()?;
    under_load(b.mqtt, &mut || a.restart())?;
    thread::sleep(FREEZE.saturating_sub(frozen_at.elapsed()));
    under_load(a.mqtt, &mut || c.signal(Signal::CONT))?;
    under_load(c.mqtt, &mut || kafka.restart())?;

    for instance in [&a, &b, &c] {
        let before = instance.status()?.stored;
        wait_until("every instance to store again", || {
            under_load(b.mqtt, &mut || Ok(()))?;
            a.wait_drained()?;
            Ok(has_stored(instance, before)?.then_some(()))
        })?;
    }
    for instance in [&a, &b, &c] {
        instance
            .wait_for("no backlog and no alarm", |status| status.backlog.messages == 0 && status.alarms.is_empty())?;
    }
    ledger.verify(&a)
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
