//! Every acknowledged message is stored once and in order, whatever happens.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use ropeway_core::status::AlarmKind;
use ropeway_testkit::{
    instance::{Instance, wait_until},
    ledger::{self, Ledger},
    publisher::{Message, Publisher, publish},
};
use serde_json::{Value, json};

use crate::support::{BINARY, assert_mentions, column, message, stored};

const SMALL_LOG: &str = "[log]\nmax_size = \"1MiB\"";

#[test]
fn fifty_kills_under_load_lose_and_repeat_nothing() -> Result<()> {
    // A short delay keeps the store writing, so that kills land inside its batches too.
    let mut instance = Instance::start(BINARY, &format!("[store]\nmax_delay = \"20ms\"\n{}", ledger::STREAM))?;
    ledger::survive_kills(&mut instance, 50, 2027)
}

#[test]
fn sigterm_under_load_stores_everything_acknowledged_before_it_exits() -> Result<()> {
    let mut instance = Instance::start(BINARY, &format!("[store]\nmax_delay = \"1h\"\n{}", ledger::STREAM))?;
    let mut ledger = Ledger::default();
    let load = ledger.start(instance.mqtt);
    load.wait_acknowledged(5000)?;
    instance.terminate()?;
    ledger.record(load)?;
    ledger.verify(&instance)
}

/// Scenario 2.
#[test]
fn a_full_log_withholds_acknowledgements_and_drops_nothing() -> Result<()> {
    let (mut instance, publisher) = with_full_log()?;
    assert_mentions(&instance.stdout(&["status"])?, &["log_full", "store"]);
    instance.terminate()?;
    let acknowledged = publisher.stop()?.acknowledged;
    assert!((1..=1024).contains(&acknowledged), "{acknowledged} KiB were acknowledged into 1 MiB");

    instance.run(&[])?;
    instance.wait_drained()?;
    let kept = instance.count("telemetry")? as usize;
    assert!(kept >= acknowledged, "{kept} stored of {acknowledged} acknowledged");

    // With the store running, the same small log carries the rest.
    publish(instance.mqtt, (kept..4000).map(kibibyte))?;
    instance.wait_for("all to clear", |status| status.backlog.messages == 0 && status.alarms.is_empty())?;
    assert_eq!(column(&instance.readings("telemetry")?, "n"), Value::from_iter(0..4000));
    Ok(())
}

/// Scenario 5.
#[test]
fn a_torn_tail_is_cut_and_everything_before_it_is_stored() -> Result<()> {
    let (mut instance, segment) = with_500_logged()?;
    let mut bytes = fs::read(&segment)?;
    let (last_record, end) = (find(&bytes, 499)?, bytes.iter().rposition(|&byte| byte != 0).context("empty")? + 1);
    let half_a_record = bytes[last_record - 40..last_record].to_vec();
    bytes.splice(end..(end + half_a_record.len()).min(bytes.len()), half_a_record);
    fs::write(&segment, bytes)?;

    instance.run(&[])?;
    publish(instance.mqtt, [marked(500)])?;
    assert_eq!(instance.wait_drained()?.alarms, []);
    assert_eq!(column(&instance.readings("telemetry")?, "n"), Value::from_iter(0..=500));
    instance.terminate()
}

/// Scenario 5.
#[test]
fn a_damaged_record_is_reported_with_its_place_and_never_stored() -> Result<()> {
    let (mut instance, segment) = with_500_logged()?;
    let mut bytes = fs::read(&segment)?;
    // Still valid JSON, so that only the checksum can tell.
    let letter = find(&bytes, 200)? + 1;
    bytes[letter] ^= 0x20;
    fs::write(&segment, bytes)?;

    instance.run(&[])?;
    let status = instance.wait_for("the loss", |status| status.backlog.messages == 0 && !status.alarms.is_empty())?;
    assert_eq!(status.alarms[0].kind, AlarmKind::DataLost);
    assert_mentions(
        &status.alarms[0].message,
        &[segment.file_name().unwrap().to_str().unwrap(), "at byte", "1 message"],
    );
    assert_eq!(column(&instance.readings("telemetry")?, "n"), Value::from_iter((0..500).filter(|&n| n != 200)));
    instance.terminate()
}

/// Scenario 17.
#[test]
fn updates_at_one_time_read_back_in_arrival_order_with_many_workers() -> Result<()> {
    const DOORS: [&str; 3] = ["open", "closing", "locked"];
    let config = r#"
        workers.max = 8
        streams.doors = { topic = "cabin/{device}", time = { field = "ts", format = "unix_s" } }
    "#;
    let updates = (0..3000).flat_map(|step| {
        let payload = json!({ "ts": 1_700_000_000, "door": DOORS[step % 3], "step": step }).to_string();
        [message("cabin/14", &payload), message(&format!("cabin/{}", 100 + step % 50), &payload)]
    });
    let mut instance = stored(config, updates)?;
    let history = |instance: &Instance| {
        ropeway_testkit::instance::json_lines(&instance.stdout(&["query", "doors", "--device=14", "--format=jsonl"])?)
    };
    let first = history(&instance)?;
    assert_eq!(column(&first, "step"), Value::from_iter(0..3000));
    assert_eq!(first[2999]["door"], "locked");

    instance.restart()?;
    instance.wait_drained()?;
    assert_eq!(history(&instance)?, first);
    Ok(())
}

/// An instance that stores nothing, with a publisher waiting on its full log.
pub fn with_full_log() -> Result<(Instance, Publisher)> {
    let mut instance = Instance::new(BINARY, SMALL_LOG)?;
    instance.run(&["--only", "intake"])?;
    let publisher = Publisher::start(instance.mqtt, (0..4000).map(kibibyte));
    instance.wait_for("a full log", |status| status.alarms.iter().any(|alarm| alarm.kind == AlarmKind::LogFull))?;
    wait_until("an acknowledgement", || Ok((publisher.acknowledged() > 0).then_some(())))?;
    Ok((instance, publisher))
}

/// A killed instance with 500 messages in its log, record 200 in a commit of its own, and the file that holds them.
fn with_500_logged() -> Result<(Instance, PathBuf)> {
    let mut instance = Instance::new(BINARY, "log.max_size = \"16MiB\"")?;
    instance.run(&["--only", "intake"])?;
    for numbers in [0..200, 200..201, 201..499, 499..500] {
        publish(instance.mqtt, numbers.map(marked))?;
    }
    instance.kill();
    let mut files = fs::read_dir(instance.data_dir().join("log"))?.map(|entry| entry.unwrap().path());
    let segment = files.find(|path| fs::read(path).is_ok_and(|bytes| find(&bytes, 200).is_ok()));
    Ok((instance, segment.context("no file of the log holds record 200")?))
}

fn kibibyte(n: usize) -> Message {
    message("mine/pump", format!("{:<1024}", json!({ "n": n }).to_string()))
}

fn marked(n: usize) -> Message {
    message("mine/pump", json!({ "n": n, "mark": format!("<record {n}>") }).to_string())
}

fn find(bytes: &[u8], n: usize) -> Result<usize> {
    let mark = format!("<record {n}>");
    bytes.windows(mark.len()).position(|window| window == mark.as_bytes()).context("no such record")
}
