use std::fs;

use ropeway_core::{
    Offset, RecordIter,
    log::{Event, Log, STORE_READER},
};
use ropeway_log::OpenError;
use ropeway_testkit::log_conformance::{Consumer, append, number_of, numbered, options};
use tokio::sync::mpsc;

use crate::rig::{MIB, Rig, assert_read, edit, read_all};

#[tokio::test]
async fn the_directory_is_locked_until_the_log_is_closed() {
    let rig = Rig::new(MIB);
    let log = rig.open();
    let refusal = rig.try_open().err().unwrap().to_string();
    assert!(refusal.starts_with(&format!("{} is in use by another ropeway", rig.options.dir.display())), "{refusal}");
    log.close().await;
    rig.open();
}

#[tokio::test]
async fn a_newer_file_is_refused_and_nothing_is_touched() {
    let whole = Rig::new(MIB);
    append(&*whole.open(), numbered(0..10, 3, 40)).await;
    for kind in ["state", "segment", "index"] {
        let rig = whole.copy();
        edit(&rig.files(kind)[0], |bytes| {
            bytes[12] = 2;
            let length = u32::from_le_bytes(*bytes[16..].first_chunk().unwrap()) as usize;
            let checksum = crc32fast::hash(&bytes[12..20 + length]);
            bytes[8..12].copy_from_slice(&checksum.to_le_bytes());
        });
        let contents = || Vec::from_iter(rig.files("").into_iter().map(|file| (fs::read(&file).unwrap(), file)));
        let before = contents();
        assert!(matches!(rig.try_open(), Err(OpenError::Newer { version: 2, file }) if file == rig.files(kind)[0]));
        assert!(contents() == before);
    }
}

#[tokio::test]
async fn two_logs_share_no_partition_and_no_segment() {
    let (one, other) = (Rig::new(MIB), Rig::new(MIB));
    let mut partitions = Vec::new();
    for rig in [&one, &other] {
        let log = rig.open();
        append(&*log, numbered(0..1, 1, 40)).await;
        partitions.push(read_all(&*log).await.checkpoints.pop_first().unwrap().0);
    }
    assert_ne!(partitions[0], partitions[1]);

    fs::copy(&other.files("segment")[0], &one.files("segment")[0]).unwrap();
    assert!(matches!(one.try_open(), Err(OpenError::Foreign { .. })));
}

#[tokio::test]
async fn a_log_restored_from_a_backup_skips_no_new_record() {
    let rig = Rig::new(MIB);
    append(&*rig.open(), numbered(0..10, 1, 40)).await;
    let restored = rig.copy();
    for run in 1..4 {
        append(&*rig.open(), numbered(run * 10..run * 10 + 10, 1, 40)).await;
    }
    let checkpoints = read_all(&*rig.open()).await.checkpoints;

    // Intake alone takes the restored log past the store's count of records before the store returns.
    append(&*restored.open(), numbered(100..200, 1, 40)).await;
    let log = restored.open();
    let mut consumer = Consumer::start(&*log, options(STORE_READER), checkpoints);
    consumer.read(100).await;
    assert_read(&consumer, 100..200);
}

#[tokio::test]
async fn a_cursor_beyond_every_offset_resumes_from_the_saved_one() {
    let rig = Rig::new(MIB);
    let log = rig.open();
    append(&*log, numbered(0..10, 1, 40)).await;
    let (partition, _) = read_all(&*log).await.checkpoints.pop_first().unwrap();
    append(&*log, numbered(10..20, 1, 40)).await;

    let (sender, mut events) = mpsc::unbounded_channel();
    let reader = log.read(options(STORE_READER), sender).unwrap();
    assert!(matches!(events.recv().await, Some(Event::Assigned(_))));
    reader.seek(&partition, Some(Offset(u64::MAX)), 0);
    let Some(Event::Slice(slice)) = events.recv().await else { panic!("expected a slice") };
    assert_eq!(Vec::from_iter(RecordIter(&slice.records).map(|record| number_of(&record))), Vec::from_iter(10..20));
}

#[tokio::test]
async fn an_unknown_reader_is_refused() {
    let rig = Rig::new(MIB);
    let log = rig.open();
    let refusal = log.read(options("stranger"), mpsc::unbounded_channel().0).err().unwrap();
    assert!(refusal.to_string().contains("`stranger`"));
    assert_eq!(log.backlog("stranger"), None);
}
