use std::sync::atomic::Ordering::Relaxed;

use ropeway_core::{
    Credit, Credits,
    log::{Log, LogError},
    status::AlarmKind,
};
use ropeway_log::faults::FaultyDisk;
use ropeway_testkit::log_conformance::{append, eventually, numbered};

use crate::rig::{MIB, Rig, append_frames, assert_read, backlog, read_all, store};

#[tokio::test]
async fn a_failed_sync_refuses_its_appends_raises_the_alarm_and_heals() {
    for seed in 0..4 {
        let disk = FaultyDisk::new(seed);
        let rig = Rig::on(&disk, MIB);
        let log = rig.open();
        append(&*log, numbered(0..10, 3, 40)).await;

        disk.fail_syncs(u64::MAX);
        let credits = Credits::new(100);
        for numbers in [10..20, 20..30] {
            let refusal = log.intake("test").append(numbered(numbers, 3, 40), credits.acquire(100).await).await;
            assert!(matches!(refusal, Err(LogError::Failed(why)) if why.contains("sync failure")));
        }
        assert!(rig.alarm(AlarmKind::Disk).unwrap().message.contains("sync failure"));
        assert_eq!((credits.available(), backlog(&*log), rig.monitor.counters.accepted.load(Relaxed)), (100, 10, 10));

        disk.fail_syncs(0);
        eventually("the alarm clears", || rig.alarm(AlarmKind::Disk).is_none()).await;
        append(&*log, numbered(30..40, 3, 40)).await;
        disk.lose_power();
        assert_read(&read_all(&*rig.open()).await, (0..10).chain(30..40));
    }
}

#[tokio::test]
async fn a_full_disk_makes_publishers_wait_until_there_is_room() {
    let disk = FaultyDisk::new(1);
    disk.set_capacity(Some(MIB));
    let rig = Rig::on(&disk, 100 * MIB);
    let log = rig.open();
    let intake = log.intake("test");
    let receipts =
        Vec::from_iter((0..20).map(|n| intake.append(numbered(n * 100..n * 100 + 100, 5, 1000), Credit::default())));
    eventually("the alarm is raised", || rig.alarm(AlarmKind::Disk).is_some()).await;
    assert!(backlog(&*log) < 1000);

    disk.set_capacity(None);
    for receipt in receipts {
        assert_eq!(receipt.await, Ok(()));
    }
    assert_eq!(rig.alarm(AlarmKind::Disk), None);
    disk.lose_power();
    assert_read(&read_all(&*rig.open()).await, 0..2000);
}

#[tokio::test]
async fn a_disk_smaller_than_max_size_takes_back_finished_segments() {
    let disk = FaultyDisk::new(2);
    disk.set_capacity(Some(MIB / 2));
    let rig = Rig::on(&disk, 100 * MIB);
    let log = rig.open();
    let mut consumer = store(&*log);
    // All in one append, which is ten times the disk.
    tokio::join!(append(&*log, numbered(0..5000, 5, 1000)), consumer.read(5000));
    assert_read(&consumer, 0..5000);
}

#[tokio::test]
async fn a_log_opens_and_drains_on_a_disk_with_no_room_at_all() {
    let disk = FaultyDisk::new(3);
    let rig = Rig::on(&disk, 100 * MIB);
    let log = rig.open();
    append_frames(&*log, 0..100, 10, 5, 100).await;
    disk.lose_power();
    disk.set_capacity(Some(0));
    let log = rig.open();
    let waiting = log.intake("test").append(numbered(100..101, 5, 100), Credit::default());
    eventually("the alarm is raised", || rig.alarm(AlarmKind::Disk).is_some()).await;

    let mut consumer = store(&*log);
    consumer.read(101).await;
    assert_eq!(waiting.await, Ok(()));
    assert_read(&consumer, 0..101);
}

#[tokio::test]
async fn a_read_error_is_an_outage_and_not_a_gap() {
    let disk = FaultyDisk::new(4);
    let rig = Rig::on(&disk, MIB);
    let log = rig.open();
    append(&*log, numbered(0..100, 5, 100)).await;
    disk.fail_reads(true);
    let mut consumer = store(&*log);
    consumer.step().await;
    eventually("the alarm is raised", || rig.alarm(AlarmKind::Disk).is_some()).await;

    disk.fail_reads(false);
    consumer.read(100).await;
    assert_read(&consumer, 0..100);
    assert!(consumer.gaps.is_empty());
    eventually("the alarm clears", || rig.alarm(AlarmKind::Disk).is_none()).await;
}
