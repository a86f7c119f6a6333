//! Measures the log alone, with 150-byte payloads over 10,000 topics, in the system's temporary directory:
//! `cargo run --release -p ropeway-log --example speed [GIB]`. With `GIB`, it times restarts on a log of that size.

use std::{
    collections::VecDeque,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use ropeway_core::{
    Credit, Credits, Record, RecordIter, Records, Time,
    log::{Event, Intake, Log, ReadOptions, STORE_READER},
};
use ropeway_log::{EmbeddedLog, LogOptions};
use tokio::{sync::mpsc, task::JoinSet};

/// Publishers, records in each append, appends in flight for each, and records in all.
#[derive(Clone, Copy)]
struct Load(usize, usize, usize, usize);

#[tokio::main]
async fn main() {
    if let Some(gib) = std::env::args().nth(1) {
        return restart(gib.parse().expect("a size in GiB")).await;
    }
    for load in [Load(8, 250, 4, 6_000_000), Load(1000, 1, 1, 1_000_000), Load(1, 1, 1, 30_000)] {
        let dir = tempfile::tempdir().unwrap();
        let log = open(dir.path());
        println!("{} publishers, {} appends of {} in flight", load.0, load.2, load.1);
        timed("append", load.3, "log-writer", publish(&*log, load)).await;
        for name in ["read from disk", "read from cache"] {
            let (reader, reading) = read(&*log, load.3);
            timed(name, load.3, "log-reader", reading).await;
            drop(reader);
        }
    }
}

async fn restart(gib: usize) {
    let dir = tempfile::tempdir().unwrap();
    let log = open(dir.path());
    publish(&*log, Load(8, 250, 4, (gib << 30) / 190)).await;
    log.close().await;
    for stop in ["a clean stop", "a crash"] {
        if stop == "a crash" {
            // A crash leaves a segment without its index: at worst, a full one.
            let files = std::fs::read_dir(&dir).unwrap().map(|entry| entry.unwrap().path());
            let mut indexes = Vec::from_iter(files.filter(|file| file.extension().is_some_and(|kind| kind == "index")));
            indexes.sort();
            std::fs::remove_file(&indexes[indexes.len() - 2]).unwrap();
        }
        let started = Instant::now();
        let log = open(dir.path());
        let opened = started.elapsed();
        let backlog = log.backlog(STORE_READER).unwrap().messages;
        println!("after {stop}: open in {opened:.1?}, a backlog of {backlog} in {:.1?}", started.elapsed() - opened);
    }
}

fn open(dir: &Path) -> Arc<EmbeddedLog> {
    let options = LogOptions { dir: dir.into(), max_size: 100 << 30, readers: vec![STORE_READER.into()] };
    EmbeddedLog::open(options, Arc::default()).unwrap()
}

async fn timed(name: &str, records: usize, thread: &str, work: impl Future<Output = ()>) {
    let started = Instant::now();
    work.await;
    let rate = records as f64 / started.elapsed().as_secs_f64();
    println!("  {name:16} {rate:9.0} records/s {:7} ns of CPU each", cpu_time(thread).as_nanos() / records as u128);
}

/// User and kernel time of this process's threads called `name`. Linux only.
fn cpu_time(name: &str) -> Duration {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path());
    let named = threads.filter(|thread| std::fs::read_to_string(thread.join("comm")).is_ok_and(|it| it.trim() == name));
    let nanos = named.map(|thread| {
        let statistics = std::fs::read_to_string(thread.join("schedstat")).unwrap();
        statistics.split(' ').next().unwrap().parse::<u64>().unwrap()
    });
    Duration::from_nanos(nanos.sum())
}

async fn publish(log: &dyn Log, load: Load) {
    let topics = Arc::new(Vec::from_iter((0..10_000).map(|device| format!("lift/a/g{device}"))));
    let publishers = (0..load.0).map(|number| publisher(log.intake("speed"), topics.clone(), number, load));
    JoinSet::from_iter(publishers).join_all().await;
}

async fn publisher(intake: Arc<dyn Intake>, topics: Arc<Vec<String>>, number: usize, load: Load) {
    let Load(publishers, per_append, window, total) = load;
    let mut topics = topics.iter().skip(number).step_by(publishers).cycle();
    let mut receipts = VecDeque::new();
    for _ in 0..total / publishers / per_append {
        let (mut records, arrival) = (Records::with_capacity(per_append * 200), Time::now());
        for topic in topics.by_ref().take(per_append) {
            records.push(&Record { arrival, topic: topic.as_bytes(), payload: &[b'7'; 150], ..Record::default() });
        }
        receipts.push_back(intake.append(records, Credit::default()));
        if receipts.len() == window {
            receipts.pop_front().unwrap().await.unwrap();
        }
    }
    for receipt in receipts {
        receipt.await.unwrap();
    }
}

fn read(log: &dyn Log, mut records: usize) -> (impl Sized, impl Future<Output = ()>) {
    let (sender, mut events) = mpsc::unbounded_channel();
    let (credits, linger) = (Credits::new(64 << 20), Duration::from_secs(2));
    let options = ReadOptions { reader: STORE_READER.into(), credits, slice_bytes: 2 << 20, linger };
    let reader = log.read(options, sender).unwrap();
    (reader.clone(), async move {
        while records > 0 {
            match events.recv().await.unwrap() {
                Event::Assigned(partitions) => partitions.iter().for_each(|partition| reader.seek(partition, None, 0)),
                Event::Slice(slice) => {
                    records -= RecordIter(&slice.records).count();
                    reader.finish(&slice.partition, slice.end);
                }
                event => panic!("unexpected {event:?}"),
            }
        }
    })
}
