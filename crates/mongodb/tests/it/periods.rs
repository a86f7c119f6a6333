//! Rolling and dropping, with crashes, rivals and other people's collections in the way.

use std::num::NonZeroU64;

use anyhow::Result;
use futures_util::future::try_join_all;
use ropeway_core::{
    PeriodLength, Time, Value,
    store::{History, Store},
};
use ropeway_mongodb::{Layout, MongoOptions, MongoStore};
use ropeway_testkit::{
    mongodb::{Fault, Mongo, Proxy, doc},
    store_conformance::{MONDAY, read_all},
};

use crate::{FIRST_WEEK, LAYOUTS, WEEK, need, open, options, unwritten, views::wait_for_count, write};

fn rolling(url: &str, layout: Layout, max_readings: u64) -> MongoStore {
    MongoStore::new(MongoOptions { max_readings: NonZeroU64::new(max_readings).unwrap(), ..options(url, layout) })
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn a_full_period_or_a_new_layout_rolls_and_the_count_outlives_a_restart() -> Result<()> {
    let mongo = Mongo::standalone()?;
    let url = mongo.url("plant");
    let store = rolling(&url, Layout::Timeseries, 10);
    assert_eq!([write(&store, 1, 0, 6).await, write(&store, 2, 1, 6).await], [FIRST_WEEK, "gondolas_2027_w02"]);

    let store = rolling(&url, Layout::Timeseries, 10);
    assert_eq!([write(&store, 3, 0, 4).await, write(&store, 4, 0, 1).await], [FIRST_WEEK, "gondolas_2027_w01_2"]);

    let store = rolling(&url, Layout::Documents, 10);
    assert_eq!(write(&store, 5, 0, 1).await, "gondolas_2027_w01_3");
    assert_eq!(read_all(&store).await.len(), 18);
    wait_for_count(&mut mongo.client("plant")?, "gondolas", 18)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn a_months_twelfth_period_does_not_take_the_twelfth_days_name() -> Result<()> {
    let mongo = Mongo::standalone()?;
    let store = rolling(&mongo.url("plant"), Layout::Documents, 1);
    let twelfth = Time(MONDAY.0 + WEEK / 7 * 8);
    assert_eq!(&*store.prepare(&[need("g", PeriodLength::Day, twelfth)]).await?[0], "g_2027_01_12");
    let names = store.prepare(&vec![need("g", PeriodLength::Month, twelfth); 12]).await?;
    assert_eq!([&*names[10], &*names[11]], ["g_2027_01_11", "g_2027_01_13"]);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn instances_that_roll_at_once_agree_on_the_periods() -> Result<()> {
    let mongo = Mongo::standalone()?;
    for (layout, database) in LAYOUTS {
        let stores = [(); 4].map(|()| open(&mongo.url(database), layout));
        let weeks: Vec<_> = (0..6).map(|n| need("gondolas", PeriodLength::Week, Time(MONDAY.0 + n * WEEK))).collect();
        let expected: Vec<_> = (1..=6).map(|week| format!("gondolas_2027_w0{week}").into()).collect();
        for names in try_join_all(stores.iter().map(|store| store.prepare(&weeks))).await? {
            assert_eq!(names, expected);
        }
        for week in 0..6 {
            write(&stores[0], week as u64, week, 1).await;
        }
        let mut client = mongo.client(database)?;
        wait_for_count(&mut client, "gondolas", 6)?;
        assert_eq!(client.collections("gondolas")?.len(), 7);
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn a_roll_or_drop_that_is_cut_short_at_any_step_is_finished_by_the_next_instance() -> Result<()> {
    let mongo = Mongo::standalone()?;
    let proxy = Proxy::start(mongo.servers[0].address)?;
    for ((layout, database), create) in LAYOUTS.into_iter().zip(["create", "createIndexes"]) {
        let mut client = mongo.client(database)?;
        let steps = [("insert", "ropeway.periods"), (create, "gondolas_"), ("findAndModify", "ropeway.periods")];
        let cuts = steps.into_iter().flat_map(|step| [(Fault::Delay, step), (Fault::LoseReply, step)]);
        for (week, (fault, (command, target))) in (0..).zip(cuts) {
            proxy.arm(fault, command, target);
            let needs = [need("gondolas", PeriodLength::Week, Time(MONDAY.0 + week * WEEK))];
            assert!(open(&proxy.url(database), layout).prepare(&needs).await.is_err());
            let next = open(&mongo.url(database), layout);
            assert_eq!(write(&next, week as u64, week, 1).await, format!("gondolas_2027_w0{}", week + 1));
            wait_for_count(&mut client, "gondolas", week as usize + 1)?;
        }

        let next = open(&mongo.url(database), layout);
        for (fault, left) in [(Fault::Delay, 5), (Fault::LoseReply, 4)] {
            let oldest = next.periods().await?.remove(0);
            proxy.arm(fault, "drop", &oldest.name);
            assert!(open(&proxy.url(database), layout).drop_period(&oldest).await.is_err());
            assert_eq!(next.periods().await?[0], oldest);
            next.drop_period(&oldest).await?;
            assert_eq!((next.periods().await?.len(), client.collections("gondolas_")?.len()), (left, left));
        }
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn a_write_to_a_dropped_period_fails_and_its_undo_leaves_no_collection() -> Result<()> {
    let mongo = Mongo::standalone()?;
    for (layout, database) in LAYOUTS {
        let (store, other) = (open(&mongo.url(database), layout), open(&mongo.url(database), layout));
        let mut client = mongo.client(database)?;
        for (number, by_ropeway) in [(1, true), (3, false)] {
            let name = write(&store, number, 0, 1).await;
            if by_ropeway {
                other.drop_period(&other.periods().await?[0]).await?;
            } else {
                client.run(doc! { "drop": &name })?;
            }
            let (writes, intent) = unwritten(number + 1, &name, &[Value::Int(1)]);
            assert!(store.write(&writes).await.unwrap_err().0.contains("dropped"));
            store.undo(&intent).await?;
            assert_eq!(client.collections("gondolas_")?, []);
        }
        assert_eq!(write(&store, 5, 0, 1).await, "gondolas_2027_w01_3");
        assert_eq!((store.periods().await?.len(), read_all(&store).await.len()), (1, 1));
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn a_name_that_ropeway_did_not_create_is_never_written_or_dropped() -> Result<()> {
    let mongo = Mongo::standalone()?;
    for (layout, database) in LAYOUTS {
        let mut client = mongo.client(database)?;
        client.run(doc! { "create": FIRST_WEEK, "timeseries": { "timeField": "time", "metaField": "device" } })?;
        client.run(doc! { "create": "gondolas_2027_w01_2" })?;
        client.run(doc! { "create": "gondolas", "viewOn": FIRST_WEEK, "pipeline": [] })?;
        let store = open(&mongo.url(database), layout);
        let ours = write(&store, 1, 0, 3).await;
        assert_eq!(ours, "gondolas_2027_w01_3");
        wait_for_count(&mut client, "gondolas_all", 3)?;
        for name in [FIRST_WEEK, "gondolas_2027_w01_2", "gondolas"] {
            assert_eq!(client.count(name)?, 0);
        }

        // Nor is one that takes the place of a period.
        client.run(doc! { "drop": &ours })?;
        client.run(doc! { "insert": &ours, "documents": [{ "_id": 1 }] })?;
        let periods = store.periods().await?;
        assert_eq!(periods.len(), 1);
        store.drop_period(&periods[0]).await?;
        assert_eq!((client.count(&ours)?, store.periods().await?.len()), (1, 0));
        wait_for_count(&mut client, "gondolas_all", 0)?;
    }
    Ok(())
}
