//! What every [`Log`] must do. Nothing here assumes a number of partitions, dense offsets or a prompt assignment.

mod consumer;

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

pub use consumer::{Checkpoints, Consumer, options};
use ropeway_core::{
    Attribute, Attributes, Credit, Credits, Offset, Origin, Protocol, Record, RecordIter, Records, Time,
    log::{Backlog, Log, LogError, ReadOptions, SLICES_AHEAD, STORE_READER},
    status::Monitor,
};
use tokio::time::{sleep, timeout};

const DEADLINE: Duration = Duration::from_secs(60);
const OTHER_READER: &str = "uplink";

/// Where one log is kept, such as a directory or a topic.
pub trait Site {
    /// Opens it with these readers, holding whatever it held when last closed.
    fn open(&self, readers: Vec<String>, monitor: Arc<Monitor>) -> impl Future<Output = Arc<dyn Log>>;
}

/// Runs every check side by side, each on an empty log from `fresh`. Panics at the first broken promise.
pub async fn run<S: Site>(fresh: impl AsyncFn() -> S) {
    macro_rules! checks {
        ($($check:ident),* $(,)?) => { tokio::join!($(Box::pin(async { $check(&fresh().await).await })),*) };
    }
    checks!(
        records_come_back_intact,
        each_topic_is_read_once_and_in_order,
        receipts_return_credit_and_count_as_accepted,
        a_reopened_log_resumes_at_the_checkpoints,
        a_seek_starts_again_at_any_record,
        slices_wait_for_the_cursor,
        slices_wait_for_credit_and_a_large_record_passes_alone,
        each_reader_has_its_own_backlog,
        a_quiet_log_does_not_linger,
        closing_completes_earlier_appends_and_refuses_later_ones,
    );
}

/// A record for each of `numbers`, over `topics` topics in turn. Its payload is its number, padded to `payload_bytes`.
pub fn numbered(numbers: Range<u64>, topics: u64, payload_bytes: usize) -> Records {
    let (mut records, arrival) = (Records::default(), Time::now());
    let mut payload = vec![b'.'; payload_bytes.max(8)];
    for number in numbers {
        payload[..8].copy_from_slice(&number.to_be_bytes());
        let topic = format!("lift/{}", number % topics);
        records.push(&Record { arrival, qos: 1, topic: topic.as_bytes(), payload: &payload, ..Record::default() });
    }
    records
}

pub fn number_of(record: &Record<'_>) -> u64 {
    u64::from_be_bytes(*record.payload.first_chunk().expect("a numbered record"))
}

/// The numbers of records made by [`numbered`], sorted. Panics unless each topic's were rising.
pub fn numbers_in_order(records: &Records) -> Vec<u64> {
    let mut last = BTreeMap::new();
    let mut numbers = Vec::new();
    for record in records.iter() {
        let number = number_of(&record);
        let previous = last.insert(record.topic, number);
        assert!(previous < Some(number), "{number} follows {previous:?} in its topic");
        numbers.push(number);
    }
    numbers.sort_unstable();
    numbers
}

pub async fn append(log: &dyn Log, records: Records) {
    let receipt = log.intake("test").append(records, Credit::default());
    timeout(DEADLINE, receipt).await.expect("the receipt resolves").expect("the log accepts");
}

pub async fn eventually(what: &str, condition: impl Fn() -> bool) {
    let waiting = async {
        while !condition() {
            sleep(Duration::from_millis(5)).await;
        }
    };
    assert!(timeout(DEADLINE, waiting).await.is_ok(), "never happened: {what}");
}

async fn open(site: &impl Site) -> Arc<dyn Log> {
    site.open(vec![STORE_READER.into()], Arc::default()).await
}

fn store(log: &dyn Log) -> Consumer {
    Consumer::start(log, options(STORE_READER), Checkpoints::new())
}

fn assert_has(consumer: &Consumer, numbers: Range<u64>) {
    assert_eq!(numbers_in_order(&consumer.records), numbers.collect::<Vec<_>>());
    assert!(consumer.gaps.is_empty(), "{:?}", consumer.gaps);
}

async fn records_come_back_intact(site: &impl Site) {
    let mut attributes = Vec::new();
    Attribute::Origin(Origin { producer: "edge", sequence: 1 << 60 }).encode(&mut attributes);
    Attribute::Stream("gondolas").encode(&mut attributes);
    let every_byte: Vec<u8> = (0..=255).collect();
    let plain = Record { arrival: Time::now(), topic: "téléphérique/7".as_bytes(), ..Record::default() };
    let sent = [
        plain,
        Record { qos: 2, retain: true, payload: &every_byte, ..plain },
        Record { protocol: Protocol::Http, attributes: Attributes(&attributes), payload: b"{}", ..plain },
    ];
    let mut records = Records::default();
    sent.iter().for_each(|record| records.push(&Record { offset: Offset(u64::MAX), ..*record }));

    let log = open(site).await;
    append(&*log, records).await;
    let mut consumer = store(&*log);
    consumer.read(sent.len()).await;
    assert_eq!(consumer.records.iter().map(|record| Record { offset: Offset(0), ..record }).collect::<Vec<_>>(), sent);
    log.close().await;
}

async fn each_topic_is_read_once_and_in_order(site: &impl Site) {
    let log = open(site).await;
    let mut consumer = store(&*log);
    let intake = log.intake("test");
    let publishing = async {
        let mut receipts = Vec::new();
        for batch in 0..200 {
            receipts.push(intake.append(numbered(batch * 25..(batch + 1) * 25, 61, 100), Credit::default()));
            tokio::task::yield_now().await;
        }
        for receipt in receipts {
            assert_eq!(receipt.await, Ok(()));
        }
    };
    tokio::join!(publishing, consumer.read(5000));
    assert!(consumer.is_quiet().await);
    assert_has(&consumer, 0..5000);
    log.close().await;
}

async fn receipts_return_credit_and_count_as_accepted(site: &impl Site) {
    let monitor = Arc::new(Monitor::default());
    let log = site.open(vec![STORE_READER.into()], monitor.clone()).await;
    let credits = Credits::new(1000);
    for records in [numbered(0..7, 3, 10), Records::default()] {
        assert_eq!(log.intake("test").append(records, credits.acquire(600).await).await, Ok(()));
        eventually("the credit returns", || credits.available() == 1000).await;
        assert_eq!(monitor.counters.accepted.load(Relaxed), 7);
    }
    log.close().await;
}

async fn a_reopened_log_resumes_at_the_checkpoints(site: &impl Site) {
    let log = open(site).await;
    append(&*log, numbered(0..300, 20, 50)).await;
    let mut consumer = store(&*log);
    consumer.read(300).await;
    let checkpoints = std::mem::take(&mut consumer.checkpoints);
    append(&*log, numbered(300..500, 20, 50)).await;
    drop(consumer);
    log.close().await;

    let log = open(site).await;
    eventually("the saved cursors give the backlog", || messages(&*log, STORE_READER) == Some(200)).await;
    append(&*log, numbered(500..600, 20, 50)).await;
    let mut consumer = Consumer::start(&*log, options(STORE_READER), checkpoints);
    consumer.read(300).await;
    assert_has(&consumer, 300..600);
    log.close().await;
}

async fn a_seek_starts_again_at_any_record(site: &impl Site) {
    let log = open(site).await;
    append(&*log, numbered(0..100, 1, 20)).await;
    let mut consumer = store(&*log);
    let mut slice = consumer.slice().await;
    while consumer.records.len() < 100 {
        consumer.finish(&slice.partition, slice.end);
        slice = consumer.slice().await;
    }
    let offsets: Vec<_> = consumer.records.iter().map(|record| record.offset).collect();
    for (cursor, first) in [(Some(offsets[37]), 37), (None, 0), (Some(offsets[99]), 99)] {
        consumer.records = Records::default();
        consumer.seek(&slice.partition, cursor);
        consumer.read(100 - first as usize).await;
        assert_has(&consumer, first..100);
    }
    log.close().await;
}

async fn slices_wait_for_the_cursor(site: &impl Site) {
    let log = open(site).await;
    append(&*log, numbered(0..1000, 1, 1000)).await;
    let mut consumer = store(&*log);
    let mut held = Vec::new();
    for _ in 0..SLICES_AHEAD {
        held.push(consumer.slice().await);
    }
    assert!(held.iter().all(|slice| slice.records.len() <= 2 * options(STORE_READER).slice_bytes));
    assert!(consumer.is_quiet().await);

    held.iter().for_each(|slice| consumer.finish(&slice.partition, slice.end));
    consumer.read(1000).await;
    assert_has(&consumer, 0..1000);
    log.close().await;
}

async fn slices_wait_for_credit_and_a_large_record_passes_alone(site: &impl Site) {
    let log = open(site).await;
    append(&*log, numbered(0..50, 5, 1000)).await;
    append(&*log, numbered(50..51, 5, 200_000)).await;
    append(&*log, numbered(51..100, 5, 1000)).await;
    let credits = Credits::new(64 << 10);
    let withheld = credits.acquire(credits.capacity()).await;
    let mut consumer = Consumer::start(&*log, ReadOptions { credits, ..options(STORE_READER) }, Checkpoints::new());
    assert!(consumer.is_quiet().await);

    drop(withheld);
    consumer.read(100).await;
    assert_has(&consumer, 0..100);
    log.close().await;
}

async fn each_reader_has_its_own_backlog(site: &impl Site) {
    let log = site.open(vec![STORE_READER.into(), OTHER_READER.into()], Arc::default()).await;
    eventually("an empty log has no backlog", || log.backlog(STORE_READER) == Some(Backlog::default())).await;
    let before = Time::from_millis(Time::now().millis());
    append(&*log, numbered(0..90, 9, 10)).await;
    let arrivals = before..=Time::now();
    let is_whole = |reader| {
        let backlog = log.backlog(reader).unwrap_or_default();
        backlog.messages == 90 && backlog.oldest.is_some_and(|oldest| arrivals.contains(&oldest))
    };
    eventually("the backlog has every message", || is_whole(STORE_READER)).await;

    let mut consumer = store(&*log);
    let slice = consumer.slice().await;
    eventually("a slice that is sent is still backlog", || is_whole(STORE_READER)).await;
    consumer.finish(&slice.partition, slice.end);
    let left = 90 - RecordIter(&slice.records).count() as u64;
    eventually("a finished slice leaves the backlog", || messages(&*log, STORE_READER) == Some(left)).await;
    consumer.read(90).await;
    eventually("the backlog empties", || log.backlog(STORE_READER) == Some(Backlog::default())).await;
    eventually("the other reader's backlog stays", || is_whole(OTHER_READER)).await;

    let mut other = Consumer::start(&*log, options(OTHER_READER), Checkpoints::new());
    other.read(90).await;
    assert_has(&other, 0..90);
    log.close().await;
}

async fn a_quiet_log_does_not_linger(site: &impl Site) {
    let log = open(site).await;
    let patient = ReadOptions { linger: 100 * DEADLINE, ..options(STORE_READER) };
    let mut consumer = Consumer::start(&*log, patient, Checkpoints::new());
    for number in 0..3 {
        append(&*log, numbered(number..number + 1, 2, 10)).await;
        consumer.read(number as usize + 1).await;
    }
    assert_has(&consumer, 0..3);
    log.close().await;
}

async fn closing_completes_earlier_appends_and_refuses_later_ones(site: &impl Site) {
    let log = open(site).await;
    let intake = log.intake("test");
    let earlier = intake.append(numbered(0..40, 4, 10), Credit::default());
    log.close().await;
    assert_eq!(earlier.await, Ok(()));
    let credits = Credits::new(10);
    assert_eq!(intake.append(numbered(40..41, 4, 10), credits.acquire(10).await).await, Err(LogError::Closed));
    assert_eq!(credits.available(), 10);

    let log = open(site).await;
    let mut consumer = store(&*log);
    consumer.read(40).await;
    assert!(consumer.is_quiet().await);
    assert_has(&consumer, 0..40);
    log.close().await;
}

fn messages(log: &dyn Log, reader: &str) -> Option<u64> {
    log.backlog(reader).map(|backlog| backlog.messages)
}
