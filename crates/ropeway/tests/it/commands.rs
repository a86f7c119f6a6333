//! `init`, `status`, `simulate`, and the command line itself.

use std::{
    collections::HashSet,
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
};

use anyhow::Result;
use ropeway_mqtt::load::TOPIC_FILTER;
use ropeway_testkit::{
    instance::{Instance, json_lines},
    publisher::publish,
};

use crate::{
    durability::with_full_log,
    support::{BINARY, assert_mentions, message, ran, stored},
};

#[test]
fn help_succeeds_and_bad_usage_exits_with_2() -> Result<()> {
    let instance = Instance::new(BINARY, "")?;
    let commands = ["demo", "run", "init", "check", "status", "query", "try", "dead-letters", "simulate"];
    assert_mentions(&instance.stdout(&["--help"])?, &commands);
    for arguments in [&[][..], &["serve"], &["run", "--only", "store"], &["query"], &["simulate", "--qos", "3"]] {
        assert_eq!(ran(&mut instance.command(arguments))?.expect(2, &["--help"]).stdout, "");
    }
    Ok(())
}

#[test]
fn init_writes_a_valid_config_and_never_overwrites() -> Result<()> {
    let instance = Instance::new(BINARY, "")?;
    let path = instance.dir().join("ropeway.toml");
    let mine = fs::read_to_string(&path)?;
    ran(&mut instance.command(&["init"]))?.expect(1, &["ropeway.toml already exists"]);
    assert_eq!(fs::read_to_string(&path)?, mine);

    assert_mentions(&instance.stdout(&["init", "-c", "new.toml"])?, &["wrote new.toml"]);
    assert_mentions(&instance.stdout(&["check", "-c", "new.toml"])?, &["telemetry", "ok"]);

    let written = fs::read_to_string(instance.dir().join("new.toml"))?;
    let is_setting = |line: &&str| line.starts_with('[') || line.split(' ').nth(1) == Some("=");
    let uncommented = written.lines().map(|line| line.strip_prefix("# ").filter(is_setting).unwrap_or(line));
    fs::write(&path, uncommented.collect::<Vec<_>>().join("\n"))?;
    // `try` validates all of it offline, where `check` would probe the example addresses.
    let packet = hex::encode(r#"{"cabins":[{"id":1,"v":1}]}"#);
    let trial = ran(&mut instance.command(&["try", "line_packets", "--topic", "lift/a/all/state", "--hex", &packet]))?;
    assert_mentions(&trial.expect(0, &[]).stdout, &["\"a/1\""]);
    Ok(())
}

#[test]
fn status_shows_the_running_instance_and_fails_without_one() -> Result<()> {
    let mut instance = stored("", [message("a", "[1,2]"), message("a", "{")])?;
    let status = instance.wait_for("a quiet instance", |status| status.dead_letters == 1 && status.connections == 0)?;
    assert_eq!(json_lines(&instance.stdout(&["status", "--json"])?)?, [serde_json::to_value(status)?]);
    let lines = ["accepted      2 messages", "dead letters  1", "backlog       0 messages", "alarms        none"];
    assert_mentions(&instance.stdout(&["status"])?, &lines);

    instance.terminate()?;
    ran(&mut instance.command(&["status"]))?.expect(1, &["no ropeway answers", &instance.http.to_string()]);
    Ok(())
}

#[test]
fn a_watch_follows_the_counters_until_its_reader_leaves() -> Result<()> {
    let instance = Instance::start(BINARY, "")?;
    let mut watch = instance.command(&["status", "--watch"]).stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines().map_while(Result::ok).take(500);
    assert_eq!(lines.next().unwrap(), "accepted      0 messages");
    publish(instance.mqtt, [message("a", "1")])?;
    assert!(lines.any(|line| line.starts_with("accepted      1 messages (") && line.ends_with("/s)")));
    drop(lines);
    assert_eq!(watch.wait()?.code(), Some(0));
    Ok(())
}

#[test]
fn simulate_publishes_exactly_its_count_at_every_qos() -> Result<()> {
    let config =
        format!("[streams.lift]\ntopic = \"{TOPIC_FILTER}\"\ntime = {{ field = \"ts\", format = \"unix_ms\" }}");
    for (qos, verb) in [("0", "sent"), ("1", "acknowledged"), ("2", "acknowledged")] {
        let instance = Instance::start(BINARY, &config)?;
        let flags = ["--count=1001", "--devices=10", "--clients=3", "--window=50", "--qos", qos];
        let report = instance.stdout(&[&["simulate"], &flags[..]].concat())?;
        assert_mentions(&report, &[&format!("1001 messages {verb} in "), "/s"]);
        instance.wait_for("every message", |status| status.stored == 1001)?;
        let readings = instance.readings("lift")?;
        assert_eq!(readings.iter().map(|reading| reading["device"].as_str()).collect::<HashSet<_>>().len(), 10);
        assert_eq!(instance.stdout(&["query", "lift", "--count", "--to", "now"])?, "1001\n");
    }
    Ok(())
}

#[test]
fn simulate_ends_by_itself_after_its_duration() -> Result<()> {
    let (instance, elsewhere) = (Instance::start(BINARY, "")?, Instance::new(BINARY, "")?);
    let address = instance.mqtt.to_string();
    let mut total = 0;
    for (pace, most) in [("--rate=200", 60), ("--window=1", u64::MAX)] {
        let report = elsewhere.stdout(&["simulate", "--address", &address, "--duration=300ms", pace])?;
        let acknowledged: u64 = report.split(' ').next().unwrap().parse()?;
        assert!((1..=most).contains(&acknowledged), "{report}");
        total += acknowledged;
        instance.wait_for("the same count", |status| status.accepted == total)?;
    }
    Ok(())
}

#[test]
fn simulate_fails_when_nothing_listens_or_messages_go_unacknowledged() -> Result<()> {
    let (mut instance, _waiting) = with_full_log()?;
    let mut simulate = instance.command(&["simulate", "--count=50000", "--clients=1"]);
    let waiting = simulate.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    instance.wait_for("its connection", |status| status.connections == 2)?;
    instance.terminate()?;
    assert_eq!(waiting.wait_with_output()?.status.code(), Some(1));

    ran(&mut instance.command(&["simulate", "--count=1"]))?.expect(1, &["cannot connect", &instance.mqtt.to_string()]);
    Ok(())
}
