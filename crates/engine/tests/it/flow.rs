use std::{
    collections::HashSet,
    sync::{
        Arc, Barrier,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::RwLock;
use ropeway_core::{Decoded, Decoder, DecoderFactory, Record, Time, store::Selection};
use ropeway_testkit::store_conformance::MONDAY;

use crate::{
    rig::{NumberDecoder, Rig, message},
    scripted_log::PARTITIONS,
};

/// Decoders that call `before` with each chunk.
fn watched(before: impl Fn(&[Record<'_>]) + Send + Sync + 'static) -> DecoderFactory {
    struct Watched<F>(Arc<F>);
    impl<F: Fn(&[Record<'_>]) + Send + Sync> Decoder for Watched<F> {
        fn decode(&mut self, messages: &[Record<'_>], max_bytes: usize) -> Decoded {
            self.0(messages);
            NumberDecoder.decode(messages, max_bytes)
        }
    }
    let before = Arc::new(before);
    Arc::new(move || Box::new(Watched(before.clone())))
}

#[tokio::test]
async fn a_deep_slice_is_written_in_runs_and_read_back_by_time_then_arrival() {
    let rig = Rig::new();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut expected = Vec::new();
    for n in 0..20_000 {
        let arrival = MONDAY.plus(Duration::from_secs(rng.u64(..10) * 20_000));
        let (topic, payload) = (format!("c{}/d{}", rng.u8(..2), rng.u8(..50)), n.to_string());
        rig.log.append(0, Record { arrival, ..message(&topic, &payload) });
        expected.push((arrival, n));
    }
    expected.sort_by_key(|&(time, _): &(Time, i64)| time);
    let instance = rig.start();
    rig.drained().await;

    assert!(rig.query("lift", Selection::ALL).await == expected);
    for write in instance.store.seen.lock().iter() {
        let heads: Vec<_> = write.readings.range(write.range.clone()).map(|reading| *reading.head).collect();
        let mut devices = HashSet::new();
        for run in heads.chunk_by(|a, b| a.device == b.device) {
            assert!(devices.insert(run[0].device) && run.is_sorted_by_key(|head| (head.time, head.sequence)));
        }
    }
}

#[tokio::test]
async fn one_hot_partition_uses_every_worker() {
    let rig = Rig::new();
    // Three chunks, none of which can end until all have begun.
    let padded = format!("c/{}", "d".repeat(1000));
    rig.publish(0, &padded, 0..600);
    let all_workers = Barrier::new(3);
    let instance = rig.start_with(|options| options.decoders = watched(move |_| _ = all_workers.wait()));
    rig.drained().await;
    assert_eq!(instance.counts(), (600, 0));
}

#[tokio::test]
#[expect(clippy::await_holding_lock, reason = "the lock is what stalls the worker")]
async fn a_stuck_partition_holds_up_no_other() {
    let rig = Rig::new();
    rig.log.limit_slices(10);
    rig.publish(0, "c/stuck", 0..100);
    rig.publish(1, "c/free", 0..100);
    let lock = Arc::new(RwLock::new(()));
    let stuck = lock.write();
    let waiter = lock.clone();
    let decoders = watched(move |messages| drop((messages[0].topic == b"c/stuck").then(|| waiter.read())));
    let _instance = rig.start_with(|options| options.decoders = decoders);

    rig.until("the other partition is stored", async || rig.log.finished(1) == 100).await;
    assert_eq!(rig.log.finished(0), 0);
    drop(stuck);
    rig.drained().await;
    assert_eq!(rig.numbers("stuck").await.len(), 100);
}

#[tokio::test]
async fn messages_that_expand_greatly_are_stored_in_batches_that_fit_the_budget() {
    let rig = Rig::new();
    (0..60).for_each(|n| rig.log.append(0, message("c/d", &format!("{}..{}", n * 1000, n * 1000 + 999))));
    let instance = rig.start_with(|options| options.memory_bytes = 3 << 20);
    rig.drained().await;

    assert!(rig.numbers("d").await == (0..60_000).collect::<Vec<_>>());
    let largest = instance.store.seen.lock().iter().map(|write| write.readings.size_bytes()).max().unwrap();
    assert!(largest < 1 << 19, "{largest}");
}

#[tokio::test]
async fn decoding_waits_while_messages_that_outgrew_their_credit_are_unwritten() {
    struct Inflating(Arc<AtomicUsize>);
    impl Decoder for Inflating {
        fn decode(&mut self, messages: &[Record<'_>], max_bytes: usize) -> Decoded {
            self.0.fetch_add(1, Relaxed);
            let mut decoded = NumberDecoder.decode(messages, max_bytes);
            decoded.readings.names.intern(&"x".repeat(4 << 20));
            decoded
        }
    }
    let rig = Rig::new();
    (0..PARTITIONS).for_each(|partition| rig.publish(partition, "c/d", [1]));
    let decodes = Arc::<AtomicUsize>::default();
    let counted = decodes.clone();
    let instance = rig.start_with(|options| {
        (options.memory_bytes, options.workers) = (12 << 20, 1);
        options.decoders = Arc::new(move || Box::new(Inflating(counted.clone())));
    });

    let stalled = instance.store.gate.write().await;
    rig.until("the store is asked to write", async || !instance.store.seen.lock().is_empty()).await;
    assert_eq!(decodes.load(Relaxed), 1);
    drop(stalled);
    rig.drained().await;
    assert_eq!(instance.counts(), (PARTITIONS as u64, 0));
}
