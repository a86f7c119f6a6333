//! Publishers and a store share a small log through crash after crash, and are checked against what was acknowledged.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use ropeway_core::{
    Credit, Records,
    log::{Intake, Log, STORE_READER},
    status::AlarmKind,
};
use ropeway_log::{OpenError, faults::FaultyDisk};
use ropeway_testkit::log_conformance::{Checkpoints, Consumer, eventually, numbered, numbers_in_order, options};
use tokio::task::JoinSet;

use crate::rig::{Rig, backlog};

const PUBLISHERS: usize = 4;

#[tokio::test(flavor = "multi_thread")]
async fn every_acknowledged_record_survives_power_losses_once_and_in_order() {
    for seed in 0..3 {
        let disk = FaultyDisk::new(seed);
        let outcome = survive(&disk, seed, || ()).await;
        assert!(outcome.lost.is_empty() && outcome.gaps == 0 && outcome.refusal.is_none(), "seed {seed}: {outcome:?}");
        assert!(disk.power_losses() >= 50 && outcome.acknowledged > 2000, "seed {seed} did too little: {outcome:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_checker_notices_when_syncs_do_nothing() {
    let disk = FaultyDisk::new(7);
    let outcome = survive(&disk, 7, || disk.ignore_syncs()).await;
    assert!(!outcome.lost.is_empty(), "{outcome:?}");
}

#[derive(Debug)]
struct Outcome {
    acknowledged: usize,
    lost: Vec<u64>,
    refusal: Option<OpenError>,
    gaps: usize,
}

#[derive(Default)]
struct Ledger {
    sent: u64,
    acknowledged: Vec<u64>,
}

/// What outlives a crash on the store's side.
#[derive(Default)]
struct Stored {
    checkpoints: Checkpoints,
    records: Records,
    gaps: usize,
}

async fn survive(disk: &FaultyDisk, seed: u64, once_created: impl FnOnce()) -> Outcome {
    let mut rng = Rng::with_seed(seed);
    let mut rig = Rig::on(disk, 256 << 10);
    rig.open().close().await;
    once_created();
    let ledger = Arc::new(Mutex::new(Ledger::default()));
    let mut stored = Stored::default();

    for _ in 0..90 {
        rig.monitor = Arc::default();
        let losses = disk.power_losses();
        // A short fuse burns out during recovery.
        disk.lose_power_after(if rng.u8(..5) == 0 { rng.u64(..20) } else { rng.u64(20..200) });
        let log = match rig.try_open() {
            Ok(log) => log,
            Err(_) if disk.power_losses() > losses => continue,
            Err(_) => break,
        };
        let mut publishers = JoinSet::new();
        for _ in 0..PUBLISHERS {
            publishers.spawn(publish(log.intake("test"), ledger.clone(), rng.fork()));
        }
        let mut consumer = stored.resume(&*log);
        let (store_runs, mishap, delay) = (rng.bool(), rng.u8(..8), Duration::from_micros(rng.u64(..4000)));
        let crash = async {
            tokio::time::sleep(delay).await;
            match mishap {
                0 => disk.fail_syncs(1),
                1 => disk.set_capacity(Some(disk.used_bytes())),
                2 => return,
                _ => {}
            }
            let stuck =
                || rig.alarm(AlarmKind::Disk).is_some() || !store_runs && rig.alarm(AlarmKind::LogFull).is_some();
            eventually("the power fails", || disk.power_losses() > losses || stuck()).await;
        };
        tokio::select! {
            () = crash => {}
            _ = publishers.join_next() => {}
            () = consumer.read_until(|_| false), if store_runs => {}
        }
        if disk.power_losses() == losses {
            // A process that is only killed leaves its successor a cache that the disk does not match.
            if rng.u8(..3) == 0 { disk.kill() } else { disk.lose_power() }
        }
        stored.keep(consumer);
        drop(log);
        publishers.join_all().await;
        disk.fail_syncs(0);
        disk.set_capacity(None);
    }

    disk.lose_power();
    let opened = rig.try_open();
    if let Ok(log) = &opened {
        let mut consumer = stored.resume(&**log);
        consumer.step().await;
        consumer.read_until(|_| backlog(&**log) == 0).await;
        stored.keep(consumer);
    }
    let read = BTreeSet::from_iter(numbers_in_order(&stored.records));
    let acknowledged = &ledger.lock().acknowledged;
    let lost = acknowledged.iter().copied().filter(|number| !read.contains(number)).take(10).collect();
    Outcome { acknowledged: acknowledged.len(), lost, gaps: stored.gaps, refusal: opened.err() }
}

async fn publish(intake: Arc<dyn Intake>, ledger: Arc<Mutex<Ledger>>, mut rng: Rng) {
    loop {
        let (count, payload_bytes) = if rng.u8(..40) == 0 { (2, rng.usize(..50_000)) } else { (rng.u64(1..20), 150) };
        let (numbers, receipt) = {
            let mut ledger = ledger.lock();
            let numbers = ledger.sent..ledger.sent + count;
            ledger.sent = numbers.end;
            (numbers.clone(), intake.append(numbered(numbers, 11, payload_bytes), Credit::default()))
        };
        if receipt.await.is_err() {
            return;
        }
        ledger.lock().acknowledged.extend(numbers);
    }
}

impl Stored {
    fn resume(&mut self, log: &dyn Log) -> Consumer {
        let mut consumer = Consumer::start(log, options(STORE_READER), std::mem::take(&mut self.checkpoints));
        consumer.records = std::mem::take(&mut self.records);
        consumer
    }

    fn keep(&mut self, consumer: Consumer) {
        *self = Self {
            checkpoints: consumer.checkpoints,
            records: consumer.records,
            gaps: self.gaps + consumer.gaps.len(),
        };
    }
}
