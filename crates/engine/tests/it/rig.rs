//! A store reader between a scripted log and a real SQLite store.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use ropeway_core::{
    Collection, Decoded, Decoder, Head, PeriodLength, Record, Rejection, Time, Value,
    log::{Log, STORE_READER},
    status::{AlarmKind, Monitor},
    store::{Selection, Store},
};
use ropeway_engine::{StoreReader, StoreReaderOptions, history};
use ropeway_sqlite::SqliteStore;
use ropeway_testkit::store_conformance::MONDAY;
use tempfile::TempDir;

use crate::{faulty_store::FaultyStore, scripted_log::ScriptedLog};

pub struct Rig {
    pub log: ScriptedLog,
    pub store: Arc<dyn Store>,
    _dir: TempDir,
}

pub struct Instance {
    pub reader: StoreReader,
    pub store: Arc<FaultyStore>,
    pub monitor: Arc<Monitor>,
}

/// The topic is `COLLECTION/DEVICE` and the time is the arrival. Each number in the payload is a reading, `A..B` is
/// many, and any other word is a bad part.
pub struct NumberDecoder;

impl Decoder for NumberDecoder {
    fn decode(&mut self, messages: &[Record<'_>], max_bytes: usize) -> Decoded {
        let mut out = Decoded::default();
        let name = out.readings.names.intern("n");
        for (message, record) in (0..).zip(messages) {
            let readings = &mut out.readings;
            let (collection, device) = str::from_utf8(record.topic).unwrap().split_once('/').unwrap();
            let collection = Collection { name: collection.into(), stream: "lift".into(), period: PeriodLength::Day };
            let known = readings.collections.iter().position(|known| *known == collection);
            let collection = known.unwrap_or_else(|| {
                readings.collections.push(collection);
                readings.collections.len() - 1
            }) as u32;
            let head = Head {
                time: record.arrival,
                device: readings.devices.intern(device),
                collection,
                message,
                ..Head::default()
            };
            let mut parts = Vec::new();
            for (part, word) in (0..).zip(str::from_utf8(record.payload).unwrap().split(' ')) {
                let (first, last) = word.split_once("..").unwrap_or((word, word));
                let (Ok(first), Ok(last)) = (first.parse(), last.parse()) else {
                    parts.push(part);
                    continue;
                };
                for n in first..=last {
                    readings.push_value(name, Value::Int(n));
                    readings.push_head(Head { part, ..head });
                }
            }
            if !parts.is_empty() {
                out.rejections.push(Rejection { message, stream: None, reason: "not a number".into(), parts });
            }
            out.messages += 1;
            if out.readings.size_bytes() > max_bytes {
                break;
            }
        }
        out
    }
}

pub fn message<'a>(topic: &'a str, payload: &'a str) -> Record<'a> {
    Record { arrival: MONDAY, topic: topic.as_bytes(), payload: payload.as_bytes(), ..Record::default() }
}

pub async fn until(what: &str, condition: impl AsyncFn() -> bool) {
    let deadline = tokio::time::Instant::now() + Duration::from_secs(120);
    while !condition().await {
        assert!(tokio::time::Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

impl Rig {
    pub fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self { log: ScriptedLog::default(), store: Arc::new(SqliteStore::open(dir.path()).unwrap()), _dir: dir }
    }

    /// The reader does nothing until the test next awaits, so faults can be scripted first.
    pub fn start(&self) -> Instance {
        self.start_with(|_| {})
    }

    pub fn start_with(&self, adjust: impl FnOnce(&mut StoreReaderOptions)) -> Instance {
        let (store, monitor) = (FaultyStore::new(self.store.clone()), Arc::<Monitor>::default());
        let mut options = StoreReaderOptions {
            log: Arc::new(self.log.clone()),
            store: store.clone(),
            decoders: Arc::new(|| Box::new(NumberDecoder)),
            monitor: monitor.clone(),
            memory_bytes: 64 << 20,
            max_delay: Duration::ZERO,
            workers: 3,
            keep: HashMap::new(),
            max_collections: 100,
        };
        adjust(&mut options);
        Instance { reader: StoreReader::start(options).unwrap(), store, monitor }
    }

    /// Appends one message for each number, all at one time, so that a query shows their order of arrival.
    pub fn publish(&self, partition: usize, topic: &str, numbers: impl IntoIterator<Item = i64>) {
        numbers.into_iter().for_each(|n| self.log.append(partition, message(topic, &n.to_string())));
    }

    pub async fn until(&self, what: &str, condition: impl AsyncFn() -> bool) {
        until(what, async || {
            self.log.pump();
            condition().await
        })
        .await;
    }

    pub async fn drained(&self) {
        self.until("the backlog is empty", async || self.log.backlog(STORE_READER).unwrap().messages == 0).await;
    }

    pub async fn query(&self, stream: &str, selection: Selection) -> Vec<(Time, i64)> {
        let mut pages = history::query(self.store.clone(), stream, selection).await.unwrap();
        let mut all = Vec::new();
        while let Some(page) = pages.next().await.unwrap() {
            all.extend(page.iter().map(|reading| match reading.fields().collect::<Vec<_>>()[..] {
                [("n", Value::Int(n))] => (reading.head.time, n),
                _ => panic!("unexpected {}", reading.to_json()),
            }));
        }
        all
    }

    pub async fn numbers(&self, device: &str) -> Vec<i64> {
        let selection = Selection { device: Some(device.into()), ..Selection::ALL };
        self.query("lift", selection).await.into_iter().map(|(_, n)| n).collect()
    }
}

impl Instance {
    pub fn alarm(&self, kind: AlarmKind) -> Option<String> {
        self.monitor.alarms().into_iter().find(|alarm| alarm.kind == kind).map(|alarm| alarm.message)
    }

    /// Readings stored and dead letters.
    pub fn counts(&self) -> (u64, u64) {
        (self.monitor.counters.stored.load(Relaxed), self.monitor.counters.dead_letters.load(Relaxed))
    }
}
