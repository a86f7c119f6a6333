//! The whole path from append to query, with the log on a disk that loses and tears whatever was not synced. The store
//! is cut off at the same moment, between or within its calls.

use std::{ops::Range, sync::Arc};

use ropeway_core::{
    Credit, Records,
    log::{Intake, Log},
};
use ropeway_log::{EmbeddedLog, LogOptions, faults::FaultyDisk};

use crate::{
    faulty_store::Fault,
    rig::{Rig, message},
};

const POWER_LOSSES: u64 = 50;
const DEVICES: usize = 6;

/// Appends rising numbers until one is refused. Returns those acknowledged, and the next unused.
async fn publish(intake: Arc<dyn Intake>, device: usize, first: i64, mut rng: fastrand::Rng) -> (Range<i64>, i64) {
    let mut next = first;
    loop {
        let (mut records, end) = (Records::default(), next + rng.i64(1..30));
        (next..end).for_each(|n| records.push(&message(&format!("c{}/d{device}", device % 2), &n.to_string())));
        if intake.append(records, Credit::default()).await.is_err() {
            return (first..next, end);
        }
        next = end;
    }
}

#[tokio::test]
async fn every_acknowledged_message_is_stored_once_in_order_through_power_losses() {
    let (rig, disk, mut rng) = (Rig::new(), FaultyDisk::new(3), fastrand::Rng::with_seed(3));
    let mut devices: [(Vec<i64>, i64); DEVICES] = Default::default();
    for boot in 0..=POWER_LOSSES {
        // So small that publishers wait for the store, and segments are recycled as soon as they are finished.
        let options = LogOptions { dir: "log".into(), max_size: 128 << 10, readers: vec!["store".into()] };
        let log = EmbeddedLog::open_on(&disk, options, Arc::default()).unwrap();
        let instance = rig.start_with(|options| options.log = log.clone());
        if boot == POWER_LOSSES {
            instance.reader.drain().await;
            break;
        }
        let (machine, mut last_call) = (disk.clone(), rng.bool().then_some(Fault::LoseReply));
        instance.store.set(move |_| (machine.power_losses() > boot).then(|| last_call.take().unwrap_or(Fault::Refuse)));
        disk.lose_power_after(rng.u64(..120));

        let publishers: Vec<_> = (devices.iter().enumerate())
            .map(|(device, (_, next))| tokio::spawn(publish(log.intake("test"), device, *next, rng.fork())))
            .collect();
        for (publisher, (acknowledged, next)) in publishers.into_iter().zip(&mut devices) {
            let (numbers, unused) = publisher.await.unwrap();
            acknowledged.extend(numbers);
            *next = unused;
        }
        instance.reader.stop().await;
    }

    assert_eq!(disk.power_losses(), POWER_LOSSES);
    for (device, (acknowledged, _)) in devices.iter().enumerate() {
        let stored = rig.numbers(&format!("d{device}")).await;
        assert!(acknowledged.len() > 1000, "too little load to prove anything");
        assert!(stored.is_sorted_by(|a, b| a < b), "device {device} has a repeat or is out of order");
        assert_eq!(acknowledged.iter().find(|n| stored.binary_search(n).is_err()), None, "device {device} lost one");
    }
}
