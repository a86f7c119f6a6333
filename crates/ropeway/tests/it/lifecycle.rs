//! How `run` starts, what it says, and how it ends.

use std::{
    fs,
    net::{TcpListener, TcpStream},
};

use anyhow::Result;
use ropeway_core::status::AlarmKind;
use ropeway_testkit::{
    instance::{Instance, wait_until},
    process::Signal,
    publisher::publish,
};
use serde_json::{Value, json};

use crate::{
    durability::with_full_log,
    support::{BINARY, assert_mentions, message, ran, stored},
};

#[test]
fn the_api_reports_health_readiness_and_status() -> Result<()> {
    let instance = stored("", [message("a", "[{\"v\":1},{\"v\":2}]"), message("b", "{\"v\":")])?;
    instance.wait_for("the counters", |status| status.stored + status.dead_letters == 3)?;
    assert_eq!(instance.get("/healthz")?.0, 200);
    assert_eq!(instance.get("/readyz")?.0, 200);
    assert_eq!(instance.get("/nothing")?.0, 404);
    assert_mentions(&instance.get("/")?.1, &["<title>ropeway</title>", "api/v1/status"]);

    let status: Value = serde_json::from_str(&instance.get("/api/v1/status")?.1)?;
    assert_eq!([&status["accepted"], &status["stored"], &status["dead_letters"]], [2, 2, 1]);
    assert_eq!(status["backlog"], json!({ "messages": 0, "age_seconds": 0.0 }));
    assert_eq!(status["alarms"], json!([]));
    Ok(())
}

#[test]
fn the_addresses_really_bound_are_printed() -> Result<()> {
    let mut instance = Instance::new(BINARY, "")?;
    fs::write(instance.dir().join("ropeway.toml"), "mqtt.listen = \"127.0.0.1:0\"\nhttp.listen = \"127.0.0.1:0\"")?;
    instance.spawn(&["run"])?;
    let printed = |label| {
        wait_until(label, || {
            Ok(instance.logs().split_once(label).and_then(|(_, rest)| rest.split_once('\n')?.0.parse().ok()))
        })
    };
    (instance.mqtt, instance.http) = (printed("MQTT listening on ")?, printed("status on http://")?);
    publish(instance.mqtt, [message("a", "1")])?;
    instance.wait_for("the message", |status| status.accepted == 1)?;
    Ok(())
}

#[test]
fn intake_and_readers_each_run_without_the_other() -> Result<()> {
    let mut instance = Instance::new(BINARY, "")?;
    instance.run(&["--only", "intake"])?;
    publish(instance.mqtt, (0..10).map(|n| message("a", n.to_string())))?;
    instance
        .wait_for("an ageing backlog", |status| status.backlog.messages == 10 && status.backlog.age_seconds > 0.0)?;
    instance.terminate()?;
    assert_eq!(instance.count("telemetry")?, 0);

    instance.run(&["--only", "readers"])?;
    assert!(TcpStream::connect(instance.mqtt).is_err(), "a source is open");
    instance.wait_drained()?;
    assert_eq!(instance.count("telemetry")?, 10);
    Ok(())
}

#[test]
fn a_busy_port_is_named_with_its_setting() -> Result<()> {
    let instance = Instance::new(BINARY, "")?;
    for (address, section) in [(instance.mqtt, "[mqtt]"), (instance.http, "[http]")] {
        let _holder = TcpListener::bind(address)?;
        ran(&mut instance.command(&["run"]))?.expect(1, &[&address.to_string(), "already in use", section]);
    }
    Ok(())
}

#[test]
fn a_second_instance_on_one_data_directory_is_refused() -> Result<()> {
    let first = Instance::start(BINARY, "")?;
    let second = Instance::new(BINARY, &format!("data_dir = {:?}", first.data_dir()))?;
    ran(&mut second.command(&["run"]))?.expect(1, &[first.data_dir().to_str().unwrap(), "another"]);
    publish(first.mqtt, [message("a", "1")])
}

#[test]
fn sigint_stores_what_was_lingering() -> Result<()> {
    let mut instance = Instance::start(BINARY, "store.max_delay = \"1h\"")?;
    publish(instance.mqtt, (0..100).map(|n| message("a", n.to_string())))?;
    instance.signal(Signal::INT)?;
    assert_eq!(instance.wait_exit()?.code(), Some(0));
    assert_eq!(instance.count("telemetry")?, 100);
    Ok(())
}

#[test]
fn sigterm_ends_cleanly_with_a_dead_store_and_the_next_start_stores_the_backlog() -> Result<()> {
    let mut instance = Instance::start(BINARY, "")?;
    // A file in the directory's place stops the store from creating a period, even for root.
    let (store, aside) = (instance.data_dir().join("store"), instance.data_dir().join("aside"));
    fs::rename(&store, &aside)?;
    fs::write(&store, "")?;
    publish(instance.mqtt, (0..100).map(|n| message("a", n.to_string())))?;
    instance.wait_for("the outage", |status| status.alarms.iter().any(|a| a.kind == AlarmKind::StoreUnavailable))?;
    instance.terminate()?;
    assert_mentions(&instance.logs(), &["100 messages kept in the log"]);

    fs::remove_file(&store)?;
    fs::rename(&aside, &store)?;
    instance.run(&[])?;
    instance.wait_drained()?;
    assert_eq!(instance.count("telemetry")?, 100);
    Ok(())
}

#[test]
fn a_second_signal_ends_a_shutdown_that_waits() -> Result<()> {
    let (mut instance, _waiting) = with_full_log()?;
    // Two kinds, since the kernel merges two of one kind.
    instance.signal(Signal::TERM)?;
    instance.signal(Signal::INT)?;
    assert_eq!(instance.wait_exit()?.code(), Some(1));
    assert_mentions(&instance.logs(), &["ending at once"]);
    Ok(())
}

#[test]
fn the_limit_on_open_files_is_raised() -> Result<()> {
    let mut instance = Instance::new("/bin/sh", "")?;
    instance.spawn(&["-c", "ulimit -S -n 100 && exec \"$0\" run", BINARY])?;
    instance.wait_ready()?;
    let _idle = (0..120).map(|_| TcpStream::connect(instance.mqtt)).collect::<Result<Vec<_>, _>>()?;
    let limits = fs::read_to_string(format!("/proc/{}/limits", instance.pid()?))?;
    let line = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
    let soft_and_hard: Vec<_> = line.split_whitespace().collect();
    assert_eq!(soft_and_hard[0], soft_and_hard[1]);
    publish(instance.mqtt, [message("a", "1")])
}
