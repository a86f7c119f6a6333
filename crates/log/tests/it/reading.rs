use std::time::Duration;

use ropeway_core::{
    Offset, Record, RecordIter, RecordKind, Records, Time,
    log::{Backlog, Log, ReadOptions, SLICES_AHEAD, STORE_READER},
};
use ropeway_testkit::log_conformance::{Checkpoints, Consumer, append, number_of, numbered, options};

use crate::rig::{MIB, Rig, append_frames, assert_read, read_all, store};

#[tokio::test]
async fn a_deep_backlog_comes_in_full_slices_oldest_first_and_around_a_stalled_partition() {
    let rig = Rig::new(8 * MIB);
    let log = rig.open();
    append_frames(&*log, 0..10_000, 50, 4, 200).await;
    let slice_bytes = 64 << 10;
    let mut consumer = Consumer::start(&*log, ReadOptions { slice_bytes, ..options(STORE_READER) }, Checkpoints::new());
    let stalled = consumer.slice().await.partition;
    let (mut stalled_slices, mut short_slices, mut firsts) = (1, 0, Vec::new());
    let others = 7500;
    let mut read = 0;
    while read < others {
        let slice = consumer.slice().await;
        if slice.partition == stalled {
            stalled_slices += 1;
            continue;
        }
        assert!(slice.records.len() <= slice_bytes);
        short_slices += usize::from(slice.records.len() < slice_bytes * 7 / 8);
        read += RecordIter(&slice.records).count();
        firsts.push(RecordIter(&slice.records).next().unwrap().offset.0);
        consumer.finish(&slice.partition, slice.end);
    }
    assert_eq!((stalled_slices, short_slices), (SLICES_AHEAD, 3));
    // A partition can be passed over only while it has its two slices, of 1,140 offsets each, out.
    assert!(firsts.windows(2).all(|pair| pair[0] < pair[1] + 2500), "{firsts:?}");
}

#[tokio::test]
async fn under_steady_traffic_a_slice_leaves_when_it_is_full_or_has_lingered_or_is_hurried() {
    let (hour, huge) = (Duration::from_secs(3600), 8 << 20);
    for (slice_bytes, linger, hurry) in
        [(4096, hour, false), (huge, Duration::from_millis(20), false), (huge, hour, true)]
    {
        let rig = Rig::new(64 * MIB);
        let log = rig.open();
        let options = ReadOptions { slice_bytes, linger, ..options(STORE_READER) };
        let mut consumer = Consumer::start(&*log, options, Checkpoints::new());
        if hurry {
            consumer.reader.hurry();
        }
        tokio::select! {
            () = append_frames(&*log, 0..100_000, 1, 1, 20) => panic!("the slice waited for the log to go quiet"),
            slice = consumer.slice() => assert_eq!(number_of(&RecordIter(&slice.records).next().unwrap()), 0),
        }
    }
}

#[tokio::test]
async fn the_backlog_is_exact_at_any_cursor_and_leaves_out_control_entries() {
    let rig = Rig::new(MIB);
    let mut sent = Vec::new();
    for run in 0..3 {
        let log = rig.open();
        let mut records = Records::default();
        for n in run * 30..run * 30 + 30 {
            let kind = if n % 10 > 6 { RecordKind::Control } else { RecordKind::Message };
            records.push(&Record { arrival: Time(n), kind, topic: b"a", payload: &[0; 1500], ..Record::default() });
            sent.push((Time(n), kind));
        }
        append(&*log, records).await;
    }
    let log = rig.open();
    let mut consumer = read_all(&*log).await;
    consumer.read(sent.len()).await;
    let partition = consumer.checkpoints.keys().next().unwrap().clone();
    let offsets: Vec<Offset> = consumer.records.iter().map(|record| record.offset).collect();
    for (at, offset) in offsets.into_iter().enumerate() {
        consumer.seek(&partition, Some(offset));
        let mut left = sent[at..].iter().filter(|(_, kind)| *kind == RecordKind::Message).map(|(time, _)| *time);
        let expected = Backlog { messages: left.clone().count() as u64, oldest: left.next() };
        assert_eq!(log.backlog(STORE_READER), Some(expected), "at record {at}");
    }
}

#[tokio::test]
async fn offsets_give_the_order_of_arrival_across_partitions() {
    let rig = Rig::new(MIB);
    let log = rig.open();
    append(&*log, numbered(0..1000, 100, 10)).await;
    let mut consumer = store(&*log);
    consumer.read(1000).await;
    assert_read(&consumer, 0..1000);
    assert!(consumer.checkpoints.len() > 24);
    assert!(consumer.records.iter().all(|record| record.offset.0 == number_of(&record)));
}
