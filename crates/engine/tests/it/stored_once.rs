use ropeway_core::{Attribute, Attributes, Origin, Record, RecordKind, status::AlarmKind};
use ropeway_testkit::store_conformance::dead_letters;

use crate::{
    faulty_store::{Call, Fault},
    rig::{Rig, message},
    scripted_log::PARTITIONS,
};

fn upto(end: i64) -> Vec<i64> {
    (0..end).collect()
}

#[tokio::test]
async fn refused_calls_and_lost_replies_cause_no_loss_and_no_repeat() {
    for seed in 0..4 {
        let rig = Rig::new();
        rig.log.limit_slices(20);
        for partition in 0..PARTITIONS {
            for n in 0..150 {
                let payload = if n % 10 == 0 { format!("{n} bad") } else { n.to_string() };
                rig.log.append(partition, message(&format!("c{}/d{partition}", n % 2), &payload));
            }
        }
        let instance = rig.start();
        let (mut rng, mut left) = (fastrand::Rng::with_seed(seed), 12);
        instance.store.set(move |_| {
            let fault = [Fault::Refuse, Fault::LoseReply].get(rng.usize(..16)).copied().filter(|_| left > 0);
            fault.inspect(|_| left -= 1)
        });
        rig.drained().await;

        for partition in 0..PARTITIONS {
            assert_eq!(rig.numbers(&format!("d{partition}")).await, upto(150), "seed {seed}");
        }
        assert_eq!(dead_letters(&*rig.store).await.len(), 60, "seed {seed}");
        assert_eq!(instance.counts(), (600, 60), "seed {seed}");
    }
}

#[tokio::test]
async fn a_batch_written_before_a_crash_is_undone_and_stored_again() {
    let rig = Rig::new();
    rig.publish(0, "c/d", 0..12);
    let first = rig.start();
    let mut has_written = false;
    first.store.set(move |call| {
        has_written |= call == Call::Write;
        has_written.then_some(if call == Call::Write { Fault::LoseReply } else { Fault::Refuse })
    });
    rig.until("the batch has landed", async || rig.numbers("d").await.len() == 12).await;
    first.reader.stop().await;
    assert_eq!(rig.log.finished(0), 0);

    let _second = rig.start();
    rig.drained().await;
    assert_eq!(rig.numbers("d").await, upto(12));
}

#[tokio::test]
async fn a_write_that_lands_after_its_undo_is_swept_away() {
    let rig = Rig::new();
    rig.publish(0, "c/d", 0..5);
    let instance = rig.start();
    let mut delay = Some(Fault::Delay);
    instance.store.set(move |call| delay.take_if(|_| call == Call::Write));
    rig.drained().await;

    let late = instance.store.delayed.lock().clone();
    assert_eq!(late.len(), 1);
    rig.store.write(&late).await.unwrap();
    rig.until("the copies are gone", async || rig.numbers("d").await == upto(5)).await;
}

#[tokio::test]
async fn a_frozen_owner_deletes_what_it_lands_after_being_replaced() {
    let rig = Rig::new();
    rig.publish(0, "c/d", 0..5);
    let frozen = rig.start();
    let gate = frozen.store.gate.write().await;
    rig.until("the first owner writes", async || !frozen.store.seen.lock().is_empty()).await;
    let released = rig.log.revoke(0);

    let successor = rig.start();
    rig.drained().await;
    successor.reader.stop().await;
    drop(gate);
    released.await.unwrap_err();
    assert_eq!(rig.numbers("d").await, upto(5));
    assert_eq!(frozen.counts(), (0, 0));
}

#[tokio::test]
async fn a_revoked_partition_is_released_once_its_write_is_committed() {
    let rig = Rig::new();
    rig.log.limit_slices(40);
    rig.publish(0, "c/d", 0..100);
    let first = rig.start();
    let gate = first.store.gate.write().await;
    rig.until("the first owner writes", async || !first.store.seen.lock().is_empty()).await;
    let mut released = rig.log.revoke(0);
    tokio::task::yield_now().await;
    assert_eq!(released.try_recv(), Err(tokio::sync::oneshot::error::TryRecvError::Empty));
    assert_eq!(rig.log.finished(0), 0);
    drop(gate);
    released.await.unwrap_err();
    assert_eq!(rig.log.finished(0), 40);

    let second = rig.start();
    rig.drained().await;
    assert_eq!(rig.numbers("d").await, upto(100));
    assert_eq!(second.counts(), (60, 0));
}

#[tokio::test]
async fn a_repeated_origin_is_stored_once_across_restarts() {
    let rig = Rig::new();
    for (producer, sequences) in [("a", 0..4), ("a", 2..6), ("b", 1..2), ("a", 5..7)] {
        for sequence in sequences {
            let mut attributes = Vec::new();
            Attribute::Origin(Origin { producer, sequence }).encode(&mut attributes);
            let (topic, payload) = (format!("c/{producer}"), sequence.to_string());
            rig.log.append(0, Record { attributes: Attributes(&attributes), ..message(&topic, &payload) });
        }
        rig.log.append(0, Record { kind: RecordKind::Tombstone, ..message("c/a", "") });
        let instance = rig.start();
        rig.drained().await;
        instance.reader.stop().await;
    }
    assert_eq!((rig.numbers("a").await, rig.numbers("b").await), (upto(7), vec![1]));
    assert_eq!(dead_letters(&*rig.store).await, []);
}

#[tokio::test]
async fn an_outage_is_named_until_it_ends() {
    let rig = Rig::new();
    let instance = rig.start();
    for (failing, numbers) in [(Call::Checkpoints, 0..0), (Call::Write, 0..5)] {
        instance.store.set(move |call| (call == failing).then_some(Fault::Refuse));
        rig.publish(0, "c/d", numbers);
        rig.until("the alarm is raised", async || instance.alarm(AlarmKind::StoreUnavailable).is_some()).await;
        assert!(instance.alarm(AlarmKind::StoreUnavailable).unwrap().contains("the cable is cut"));
        instance.store.set(|_| None);
        rig.until("the alarm is cleared", async || instance.alarm(AlarmKind::StoreUnavailable).is_none()).await;
    }
    rig.drained().await;
    assert_eq!((rig.numbers("d").await, instance.counts()), (upto(5), (5, 0)));
}

#[tokio::test]
async fn a_gap_is_passed_and_its_alarm_outlasts_a_restart() {
    let rig = Rig::new();
    rig.publish(0, "c/d", 0..10);
    rig.log.delete_before(0, 8);
    for _ in 0..2 {
        let instance = rig.start();
        rig.until("the loss is reported", async || instance.alarm(AlarmKind::DataLost).is_some()).await;
        rig.drained().await;
        assert_eq!(instance.alarm(AlarmKind::DataLost).unwrap(), "offsets 0 to 7 were deleted");
        instance.reader.stop().await;
    }
    assert_eq!(rig.numbers("d").await, [8, 9]);
}
