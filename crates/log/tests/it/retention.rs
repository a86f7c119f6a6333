use std::{fs, sync::atomic::Ordering::Relaxed};

use ropeway_core::{
    Credit, Offset,
    log::{Log, LogError, Receipt, STORE_READER},
    status::AlarmKind,
};
use ropeway_testkit::log_conformance::{
    Checkpoints, Consumer, append, eventually, numbered, numbers_in_order, options,
};

use crate::rig::{MIB, Rig, append_frames, assert_read, backlog, read_all, store};

fn size(rig: &Rig) -> u64 {
    rig.files("0000").iter().map(|file| fs::metadata(file).unwrap().len()).sum()
}

/// Queues 4,000 messages of 1 KiB, and waits for a log of 1 MiB to fill.
async fn overfill(rig: &Rig, log: &dyn Log) -> Vec<Receipt> {
    let intake = log.intake("test");
    let receipts = (0..4000).map(|n| intake.append(numbered(n..n + 1, 9, 1024), Credit::default())).collect();
    eventually("the log fills", || rig.alarm(AlarmKind::LogFull).is_some()).await;
    receipts
}

#[tokio::test]
async fn a_full_log_withholds_receipts_and_names_the_reader() {
    let rig = Rig::new(MIB);
    let log = rig.open();
    let receipts = overfill(&rig, &*log).await;
    assert_eq!(rig.alarm(AlarmKind::LogFull).unwrap().subject, STORE_READER);
    assert!((800..1000).contains(&backlog(&*log)));
    assert_eq!(rig.monitor.counters.accepted.load(Relaxed), backlog(&*log));
    assert!(size(&rig) <= MIB);

    let mut consumer = store(&*log);
    consumer.read(4000).await;
    for receipt in receipts {
        assert_eq!(receipt.await, Ok(()));
    }
    assert_read(&consumer, 0..4000);
    assert_eq!(rig.monitor.alarms(), []);
    log.close().await;
    assert!((MIB / 2..=MIB).contains(&size(&rig)), "finished segments stay for replay");
}

#[tokio::test]
async fn closing_a_full_log_refuses_exactly_what_it_does_not_hold() {
    let rig = Rig::new(MIB);
    let log = rig.open();
    let receipts = overfill(&rig, &*log).await;
    log.close().await;
    let accepted = rig.monitor.counters.accepted.load(Relaxed);
    for (number, receipt) in (0..).zip(receipts) {
        assert_eq!(receipt.await, if number < accepted { Ok(()) } else { Err(LogError::Closed) });
    }
    assert_read(&read_all(&*rig.open()).await, 0..accepted);
}

#[tokio::test]
async fn a_reader_that_is_not_running_holds_the_log_until_it_is_removed() {
    let mut rig = Rig::new(MIB);
    rig.options.readers.push("uplink".into());
    let log = rig.open();
    let _receipts = overfill(&rig, &*log).await;
    read_all(&*log).await;
    let subjects = || Vec::from_iter(rig.monitor.alarms().into_iter().map(|alarm| alarm.subject));
    eventually("only the absent reader is named", || subjects() == ["uplink"]).await;
    log.close().await;

    // With no reader running, as under `--only intake`, the saved cursors let go of what the store had finished.
    rig.options.readers.pop();
    let log = rig.open();
    assert_eq!(backlog(&*log), 0);
    append(&*log, numbered(0..700, 9, 1024)).await;
    assert_eq!(backlog(&*log), 700);
}

#[tokio::test]
async fn a_message_larger_than_a_segment_or_the_log_passes() {
    let rig = Rig::new(MIB);
    let log = rig.open();
    let mut consumer = store(&*log);
    let publishing = async {
        for (number, bytes) in (0..).zip([100, 300_000, 100, 5 << 20, 100, 2 << 20, 2 << 20, 10_000]) {
            append(&*log, numbered(number..number + 1, 2, bytes)).await;
        }
    };
    tokio::join!(publishing, consumer.read(8));
    assert_read(&consumer, 0..8);
    assert!(size(&rig) <= MIB);
}

#[tokio::test]
async fn an_idle_partition_holds_nothing_back_and_misses_nothing() {
    let rig = Rig::new(MIB);
    let log = rig.open();
    let mut consumer = store(&*log);
    append(&*log, numbered(0..100, 100, 100)).await;
    tokio::join!(append_frames(&*log, 100..4000, 100, 1, 1024), consumer.read(4000));
    log.close().await;

    let log = rig.open();
    let mut consumer = Consumer::start(&*log, options(STORE_READER), consumer.checkpoints);
    append(&*log, numbered(4000..4100, 100, 100)).await;
    consumer.read(100).await;
    assert_read(&consumer, 4000..4100);
    assert!(consumer.gaps.is_empty());
}

#[tokio::test]
async fn only_a_cursor_behind_retention_is_given_a_gap() {
    let rig = Rig::new(MIB);
    let log = rig.open();
    let mut consumer = store(&*log);
    tokio::join!(append_frames(&*log, 0..3000, 100, 1, 1024), consumer.read(3000));
    log.close().await;

    let log = rig.open();
    let fresh = read_all(&*log).await;
    let oldest = numbers_in_order(&fresh.records)[0];
    assert!(oldest > 2000 && fresh.gaps.is_empty());
    assert_read(&fresh, oldest..3000);

    let behind = Checkpoints::from_iter(fresh.checkpoints.into_keys().map(|partition| (partition, Offset(300))));
    let mut late = Consumer::start(&*log, options(STORE_READER), behind);
    late.read(fresh.records.len()).await;
    assert_eq!(Vec::from_iter(late.gaps.into_iter().map(|gap| gap.offsets)), [Offset(300)..Offset(oldest)]);
}

#[tokio::test]
async fn cursors_are_saved_without_a_clean_stop() {
    let rig = Rig::new(MIB);
    let log = rig.open();
    append(&*log, numbered(0..100, 9, 100)).await;
    read_all(&*log).await;
    append(&*log, numbered(100..130, 9, 100)).await;
    eventually("a crash would find the cursors", || backlog(&*rig.copy().open()) == 30).await;
}
