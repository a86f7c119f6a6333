use std::{fs, ops::Range, path::Path};

use memchr::memmem;
use ropeway_core::{Record, Records, log::Log};
use ropeway_testkit::log_conformance::{Consumer, append, numbered, numbers_in_order};

use crate::rig::{MIB, Rig, append_frames, assert_read, backlog, edit, read_all, store};

const PAGE: usize = 4096;
/// From the start of a one-record frame to its payload: frame header, block entry, record header and topic.
const PAYLOAD_AT: usize = 16 + 39 + 24 + "lift/0".len();

/// A log that was stopped cleanly after a frame for each of 500 records, and what a crash would have left instead.
async fn five_hundred() -> (Rig, Rig) {
    let rig = Rig::new(16 * MIB);
    let log = rig.open();
    append_frames(&*log, 0..500, 1, 1, 40).await;
    let crashed = rig.copy();
    log.close().await;
    (rig, crashed)
}

/// Three runs of 100 records, and so three segments.
async fn three_segments() -> Rig {
    let rig = Rig::new(16 * MIB);
    for run in 0..3 {
        append_frames(&*rig.open(), run * 100..(run + 1) * 100, 10, 7, 40).await;
    }
    rig
}

fn payload_position(segment: &Path, number: u64) -> usize {
    let payload = [&number.to_be_bytes()[..], b"...."].concat();
    memmem::find(&fs::read(segment).unwrap(), &payload).unwrap()
}

fn flip(file: &Path, position: usize) {
    edit(file, |bytes| bytes[position] ^= 0x10);
}

fn all_but(count: u64, lost: Range<u64>) -> impl Iterator<Item = u64> {
    (0..count).filter(move |number| !lost.contains(number))
}

/// Reads until the gaps have come too, which a backlog of unknown size does not wait for.
async fn read_with_gaps(rig: &Rig, gaps: usize) -> Consumer {
    let log = rig.open();
    let mut consumer = read_all(&*log).await;
    consumer.read_until(|consumer| consumer.gaps.len() >= gaps).await;
    assert_eq!(consumer.gaps.len(), gaps);
    consumer
}

#[track_caller]
fn assert_gaps_say(consumer: &Consumer, file: &Path, what: &str) {
    let expected = format!("{} {what}", file.display());
    assert!(consumer.gaps.iter().all(|gap| gap.description.contains(&expected)), "{expected}: {:?}", consumer.gaps);
}

#[tokio::test]
async fn half_a_record_after_a_stop_is_cut() {
    let (rig, _) = five_hundred().await;
    let segment = &rig.files("segment")[0];
    let length = fs::metadata(segment).unwrap().len();
    edit(segment, |bytes| bytes.extend_from_within(PAGE..PAGE + 70));
    assert_read(&read_with_gaps(&rig, 0).await, 0..500);
    assert_eq!(fs::metadata(segment).unwrap().len(), length);
}

#[tokio::test]
async fn a_torn_frame_is_cut_and_its_offsets_are_not_reused() {
    let rig = Rig::new(16 * MIB);
    let log = rig.open();
    append(&*log, numbered(0..10, 1, 40)).await;
    let states = rig.copy();
    append(&*log, numbered(10..20, 1, 40)).await;
    let crashed = rig.copy();
    for state in states.files("state") {
        fs::copy(&state, crashed.options.dir.join(state.file_name().unwrap())).unwrap();
    }
    let segment = &crashed.files("segment")[0];
    let torn_at = payload_position(segment, 15);
    edit(segment, |bytes| bytes.truncate(torn_at));

    append(&*crashed.open(), numbered(20..21, 1, 40)).await;
    let consumer = read_with_gaps(&crashed, 0).await;
    assert_read(&consumer, all_but(21, 10..20));
    assert!(consumer.records.iter().last().unwrap().offset.0 >= 20);
}

#[tokio::test]
async fn a_flipped_record_is_reported_with_its_place_and_the_others_are_delivered() {
    let (stopped, crashed) = five_hundred().await;
    for (rig, number) in [(stopped.copy(), 200), (crashed, 200), (stopped, 499)] {
        let segment = &rig.files("segment")[0];
        let position = payload_position(segment, number);
        flip(segment, position + 20);
        let consumer = read_with_gaps(&rig, 1).await;
        assert_read(&consumer, all_but(500, number..number + 1));
        let block = position - 24 - "lift/0".len();
        assert_gaps_say(&consumer, segment, &format!("is damaged at byte {block}: 1 message is lost"));
    }
}

#[tokio::test]
async fn a_flip_in_a_large_frame_costs_one_small_block() {
    let rig = Rig::new(16 * MIB);
    append(&*rig.open(), numbered(0..1000, 1, 1000)).await;
    let segment = &rig.files("segment")[0];
    flip(segment, payload_position(segment, 500));
    let consumer = read_with_gaps(&rig, 1).await;
    assert_read(&consumer, all_but(1000, 497..504));
    assert!(consumer.gaps[0].description.ends_with("7 messages are lost"));
}

#[tokio::test]
async fn a_damaged_directory_costs_nothing_while_there_is_an_index_and_otherwise_its_frame() {
    let (stopped, _) = five_hundred().await;
    for (number, byte) in [(0, 0), (200, 9), (200, 13), (499, 30)] {
        let rig = stopped.copy();
        let segment = &rig.files("segment")[0];
        let frame = payload_position(segment, number) - PAYLOAD_AT;
        flip(segment, frame + byte);
        assert_read(&read_with_gaps(&rig, 0).await, 0..500);

        fs::remove_file(&rig.files("index")[0]).unwrap();
        let consumer = read_with_gaps(&rig, 32).await;
        assert_read(&consumer, all_but(500, number..number + 1));
        assert_gaps_say(&consumer, segment, &format!("is damaged at byte {frame}"));
    }
}

#[tokio::test]
async fn a_loss_found_while_rebuilding_an_index_troubles_only_its_partition_and_is_let_go() {
    let rig = Rig::new(MIB);
    append_frames(&*rig.open(), 0..100, 1, 1, 40).await;
    let (segment, index) = (&rig.files("segment")[0], &rig.files("index")[0]);
    flip(segment, payload_position(segment, 50) - PAYLOAD_AT);
    flip(index, fs::read(index).unwrap().len() / 2);

    let log = rig.open();
    let mut consumer = store(&*log);
    tokio::join!(append_frames(&*log, 100..3000, 100, 1, 1000), consumer.read(2999));
    assert_read(&consumer, all_but(3000, 50..51));
    assert_eq!(consumer.gaps.len(), 1);
    assert!(!segment.exists());
}

#[tokio::test]
async fn damage_to_an_index_a_header_or_a_state_file_costs_nothing() {
    let whole = three_segments().await;
    for kind in ["index", "segment", "state"] {
        let length = if kind == "segment" { 68 } else { fs::read(&whole.files(kind)[1]).unwrap().len() };
        // Byte 12 is the version, which must not be taken for a newer one.
        for position in [0, 12, length / 3, length * 2 / 3, length - 1] {
            let rig = whole.copy();
            flip(&rig.files(kind)[1], position);
            assert_read(&read_with_gaps(&rig, 0).await, 0..300);
        }
    }
}

#[tokio::test]
async fn the_segments_alone_give_back_the_log_and_its_identity() {
    let rig = three_segments().await;
    let before = read_with_gaps(&rig, 0).await;
    [rig.files("index"), rig.files("state")].concat().iter().for_each(|file| fs::remove_file(file).unwrap());
    let after = read_with_gaps(&rig, 0).await;
    assert_read(&after, 0..300);
    assert_eq!(after.checkpoints, before.checkpoints);
}

#[tokio::test]
async fn a_missing_segment_is_reported_wherever_it_was_and_can_be_put_back() {
    let whole = three_segments().await;
    let partitions = read_with_gaps(&whole.copy(), 0).await.checkpoints.len();
    for run in 0..3 {
        let rig = whole.copy();
        let (segment, lost) = (&rig.files("segment")[run], run as u64 * 100..(run as u64 + 1) * 100);
        fs::remove_file(segment).unwrap();
        for gaps in [partitions, 32] {
            let consumer = read_with_gaps(&rig, gaps).await;
            assert_read(&consumer, all_but(300, lost.clone()));
            assert_gaps_say(&consumer, segment, "is missing");
            let _ = fs::remove_file(segment.with_extension("index"));
        }
        fs::copy(&whole.files("segment")[run], segment).unwrap();
        assert_read(&read_with_gaps(&rig, 0).await, 0..300);
    }
}

#[tokio::test]
async fn a_truncated_segment_loses_only_its_end() {
    let (rig, _) = five_hundred().await;
    let segment = &rig.files("segment")[0];
    let length = payload_position(segment, 400);
    edit(segment, |bytes| bytes.truncate(length));
    let consumer = read_with_gaps(&rig, 1).await;
    assert_read(&consumer, 0..400);
    assert!(consumer.gaps[0].description.ends_with("100 messages are lost"));
}

#[tokio::test]
async fn frames_inside_a_payload_are_never_taken_for_frames() {
    let rig = Rig::new(16 * MIB);
    let log = rig.open();
    append_frames(&*log, 0..3, 1, 1, 40).await;
    let segment = &rig.files("segment")[0];
    let payload = [&3u64.to_be_bytes()[..], b"....", &fs::read(segment).unwrap()[PAGE..2 * PAGE]].concat();
    let mut records = Records::default();
    records.push(&Record { topic: b"lift/0", payload: &payload, ..Record::default() });
    append(&*log, records).await;
    append(&*log, numbered(4..5, 1, 40)).await;
    log.close().await;

    fs::remove_file(&rig.files("index")[0]).unwrap();
    flip(segment, payload_position(segment, 3) - PAYLOAD_AT);
    assert_read(&read_with_gaps(&rig, 32).await, [0, 1, 2, 4]);
}

#[tokio::test]
async fn frames_left_in_a_recycled_segment_stay_dead() {
    let rig = Rig::new(128 << 10);
    let log = rig.open();
    let mut consumer = store(&*log);
    // Frames of one size, so that stale ones lie exactly where the next would.
    for number in 0..420 {
        append(&*log, numbered(number..number + 1, 1, 300)).await;
        if number % 50 == 0 {
            consumer.read(number as usize + 1).await;
        }
    }
    let crashed = rig.copy();
    let newest = fs::read(crashed.files("segment").last().unwrap()).unwrap();
    assert!(memmem::find_iter(&newest, b"lift/0").count() > 10, "the newest segment is a recycled one");

    let numbers = numbers_in_order(&read_with_gaps(&crashed, 0).await.records);
    assert!(numbers[0] > 0);
    assert_eq!(numbers, Vec::from_iter(numbers[0]..420));
}

#[tokio::test]
async fn random_damage_is_never_delivered_and_never_silent() {
    let whole = three_segments().await;
    let intact = read_with_gaps(&whole.copy(), 0).await.records;
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..40 {
        let rig = whole.copy();
        for _ in 0..3 {
            edit(&rng.choice(rig.files("0000")).unwrap(), |bytes| {
                let start = rng.usize(..bytes.len());
                let end = bytes.len().min(start + rng.usize(1..600));
                rng.fill(&mut bytes[start..end]);
            });
        }
        let log = rig.open();
        let mut consumer = read_all(&*log).await;
        let accounted_for = |consumer: &Consumer, record: Record<'_>| {
            consumer.gaps.iter().any(|gap| gap.offsets.contains(&record.offset))
                || consumer.records.iter().any(|read| read.offset == record.offset)
        };
        while intact.iter().any(|record| !accounted_for(&consumer, record)) {
            consumer.step().await;
        }
        assert!(consumer.records.iter().all(|read| intact.iter().any(|record| record == read)), "round {round}");
        assert_eq!(backlog(&*log), 0);
    }
}
