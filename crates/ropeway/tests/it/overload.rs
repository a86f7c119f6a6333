//! Senders that are faster than everything behind them. `cargo xtask bench flow` has the long runs.

use std::{env, fs, io::Write, time::Duration};

use anyhow::Result;
use ropeway_core::{
    flow::FlowState,
    status::{AlarmKind, Status},
};
use ropeway_testkit::{
    instance::Instance,
    overload::{MEMORY_LIMIT_BYTES, Overload, SmallDisk},
    packets,
    publisher::{Publisher, publish},
};

use crate::support::{BINARY, assert_mentions, message};

const MIB: u64 = 1 << 20;
const SHORT: Overload = Overload { qos: 1, payload_bytes: 500, max_size: 2 * MIB, duration: Duration::from_secs(1) };

#[test]
fn floods_stop_at_max_size_within_the_memory_limit_and_lose_nothing() -> Result<()> {
    let large = Overload { payload_bytes: MIB as usize, max_size: 16 * MIB, ..SHORT };
    for case in [SHORT, Overload { qos: 0, ..SHORT }, large] {
        let outcome = case.run(BINARY.as_ref(), &env::temp_dir())?;
        assert_eq!(outcome.alarm, AlarmKind::LogFull);
        assert!(outcome.peak_resident_bytes < MEMORY_LIMIT_BYTES && outcome.log_bytes <= case.max_size, "{outcome:?}");
        assert!(outcome.stored > 0 && (outcome.acknowledged > 0) == (case.qos > 0), "{outcome:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn as_root_a_filling_disk_stops_intake_while_the_store_still_has_room_to_drain() -> Result<()> {
    let disk = SmallDisk::mount(48 * MIB)?;
    let outcome = Overload { max_size: 10_240 * MIB, ..SHORT }.run(BINARY.as_ref(), disk.path())?;
    assert_eq!(outcome.alarm, AlarmKind::Disk);
    assert!(outcome.acknowledged > 0 && outcome.log_bytes < 40 * MIB, "{outcome:?}");
    Ok(())
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn as_root_the_disk_alarm_clears_by_giving_up_finished_segments() -> Result<()> {
    let disk = SmallDisk::mount(32 * MIB)?;
    let mut instance = Instance::new_in(disk.path(), BINARY, "")?;
    instance.run(&[])?;
    publish(instance.mqtt, (0..200).map(|_| message("mine/pump", format!("{{\"n\":1}}{}", " ".repeat(500_000)))))?;
    assert_eq!(instance.wait_drained()?.stored, 200);
    assert_mentions(&instance.logs(), &["disk_reserve", "alarm cleared"]);
    Ok(())
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn as_root_publishers_stay_blocked_until_both_alarms_clear_and_the_store_drains_throughout() -> Result<()> {
    let disk = SmallDisk::mount(64 * MIB)?;
    let config = "flow = { memory_limit = \"48MiB\", disk_reserve = \"32MiB\" }";
    let mut instance = Instance::new_in(disk.path(), BINARY, config)?;
    let messages = |count| (0..count).map(|n| message("mine/pump", format!("{{\"n\":{n}}}")));
    let blocking = |status: &Status| Vec::from_iter(status.alarms.iter().filter(|it| it.blocks).map(|it| it.kind));
    instance.run(&["--only", "intake"])?;
    publish(instance.mqtt, messages(1000))?;
    instance.terminate()?;
    let ballast = disk.path().join("ballast");
    fs::write(&ballast, vec![1; 36 << 20])?;
    instance.run(&[])?;

    // Wills are memory that no credit counts.
    let heavy = packets::connect("", None, Some(["gone", &"x".repeat(60_000)]));
    let holders = (0..700).map(|_| packets::open(instance.mqtt, &heavy)).collect::<Result<Vec<_>>>()?;
    instance.wait_for("both alarms", |status| blocking(status) == [AlarmKind::Memory, AlarmKind::Disk])?;
    let publisher = Publisher::start(instance.mqtt, messages(10));
    let status =
        instance.wait_for("a blocked publisher", |it| it.flow.connections.contains_key(&FlowState::Blocked))?;
    assert_eq!(status.flow.connections, [(FlowState::Blocking, 700), (FlowState::Blocked, 1)].into());
    assert_mentions(&instance.stdout(&["status"])?, &["700 blocking, 1 blocked", "mqtt: blocked", "disk_reserve"]);
    let (code, body) = instance.get(&format!("/api/v1/connections/{}", status.flow.most_waiting[0].name))?;
    assert!(code == 200 && body.contains("\"blocked\""), "{body}");
    assert_eq!(instance.wait_drained()?.stored, 1000);

    holders.into_iter().try_for_each(|mut holder| holder.write_all(&packets::DISCONNECT))?;
    let status = instance.wait_for("the memory alarm to clear", |status| status.alarms.len() == 1)?;
    assert_eq!((blocking(&status), status.accepted, publisher.acknowledged()), (vec![AlarmKind::Disk], 0, 0));

    fs::remove_file(ballast)?;
    publisher.finish()?;
    assert_eq!(instance.wait_drained()?.stored, 1010);
    Ok(())
}
