//! The store against real servers. Faults in the whole pipeline are tested with the binary, in `crates/ropeway`.

mod access;
mod checkpoints;
mod documents;
mod periods;
mod views;

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use anyhow::Result;
use ropeway_core::{
    BatchId, Collection, Head, PeriodLength, Readings, Time, Value,
    store::{Intent, PeriodNeed, Store, Write},
};
use ropeway_mongodb::{Layout, MongoOptions, MongoStore};
use ropeway_testkit::{
    mongodb::Mongo,
    store_conformance::{self, MONDAY},
};

const LAYOUTS: [(Layout, &str); 2] = [(Layout::Timeseries, "timeseries"), (Layout::Documents, "documents")];
const FIRST_WEEK: &str = "gondolas_2027_w01";
const WEEK: i64 = 7 * 86_400 * 1_000_000_000;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn a_standalone_server_conforms() -> Result<()> {
    conforms(Mongo::standalone()?).await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn a_sharded_cluster_conforms() -> Result<()> {
    conforms(Mongo::sharded()?).await
}

async fn conforms(mongo: Mongo) -> Result<()> {
    let databases = AtomicU32::new(0);
    for (layout, _) in LAYOUTS {
        let fresh = async || {
            Arc::new(open(&mongo.url(&format!("db{}", databases.fetch_add(1, Relaxed))), layout)) as Arc<dyn Store>
        };
        store_conformance::run(fresh).await;
    }
    Ok(())
}

fn options(url: &str, layout: Layout) -> MongoOptions {
    MongoOptions { layout, ..MongoOptions::new(url.parse().unwrap()) }
}

fn open(url: &str, layout: Layout) -> MongoStore {
    MongoStore::new(options(url, layout))
}

fn batch(number: u64) -> BatchId {
    BatchId { slot: 1, number }
}

/// Stores `count` readings of stream `gondolas` in the week that is `week` after the first, and names their period.
async fn write(store: &dyn Store, number: u64, week: i64, count: i64) -> String {
    let rows: Vec<_> = (0..count).map(|n| ("g7", week * WEEK + n, vec![("n", Value::Int(n))])).collect();
    store_conformance::write(store, batch(number), "gondolas", &rows).await.0.periods.remove(0).0
}

fn need(family: &str, period: PeriodLength, time: Time) -> PeriodNeed {
    let collection = Collection { name: family.into(), stream: "gondolas".into(), period };
    PeriodNeed { collection, span: period.span(time), readings: 1 }
}

/// One reading for each value, all at [`MONDAY`], for a test that writes them itself.
fn unwritten(number: u64, period: &str, values: &[Value<'_>]) -> ([Write; 1], Intent) {
    let mut readings = Readings::default();
    let (name, device) = (readings.names.intern("v"), readings.devices.intern("g7"));
    for (sequence, &value) in (0..).zip(values) {
        readings.push_value(name, value);
        readings.push_head(Head { time: MONDAY, device, sequence, ..Head::default() });
    }
    let intent = Intent { batch: batch(number), periods: vec![(period.into(), PeriodLength::Day.span(MONDAY))] };
    ([Write { batch: batch(number), period: period.into(), readings: readings.into(), range: 0..values.len() }], intent)
}
