//! Views over periods, families and included collections.

use anyhow::Result;
use ropeway_core::{PeriodLength, Value, store::Store};
use ropeway_mongodb::{Layout, MongoOptions, MongoStore};
use ropeway_testkit::{
    instance::wait_until,
    mongodb::{Client, Mongo, doc},
    store_conformance::MONDAY,
};

use crate::{need, open, options, unwritten, write};

pub fn wait_for_count(client: &mut Client, view: &str, count: usize) -> Result<()> {
    wait_until(&format!("{count} documents in {view}"), || Ok((client.count(view)? == count).then_some(())))
}

fn including(url: &str, names: Vec<String>) -> MongoStore {
    MongoStore::new(MongoOptions { include: [("gondolas".into(), names)].into(), ..options(url, Layout::Timeseries) })
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn included_collections_join_the_view_even_one_with_the_streams_name() -> Result<()> {
    let mongo = Mongo::standalone()?;
    let mut client = mongo.client("plant")?;
    for name in ["gondolas", "archive"] {
        client.run(doc! { "insert": name, "documents": [{ "device": "old" }] })?;
    }
    let store = including(&mongo.url("plant"), ["gondolas", "archive", "archive", "misspelt"].map(From::from).into());
    let notes = store.check().await?.notes;
    assert!(notes.len() == 2 && notes[0].contains("misspelt") && notes[1].contains("gondolas_all"), "{notes:?}");
    write(&store, 1, 0, 3).await;
    wait_for_count(&mut client, "gondolas_all", 5)?;
    assert_eq!((client.count("gondolas")?, client.count("archive")?), (1, 1));

    // A changed setting takes effect with no new reading.
    drop(store);
    let store = including(&mongo.url("plant"), vec!["archive".into()]);
    store.checkpoints(&[]).await?;
    wait_for_count(&mut client, "gondolas_all", 4)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn a_view_spans_thousands_of_collections_and_fails_loudly_past_its_limit() -> Result<()> {
    let mongo = Mongo::standalone()?;
    let mut client = mongo.client("plant")?;
    let names = |count| (0..count).map(|number| format!("old{number}")).collect();
    // The first and last of groups in the view.
    for number in [0, 98, 99, 198, 199, 2099] {
        client.run(doc! { "insert": format!("old{number}"), "documents": [{}] })?;
    }
    let store = including(&mongo.url("plant"), names(2100));
    write(&store, 1, 0, 1).await;
    wait_for_count(&mut client, "gondolas", 7)?;

    drop(store);
    let store = including(&mongo.url("plant"), names(5000));
    write(&store, 2, 0, 1).await;
    let error = wait_until("the view to fail", || Ok(client.count("gondolas").err()))?;
    assert!(error.to_string().contains("over 5000 collections"), "{error}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn each_family_has_a_view_and_open_periods_are_prepared_without_the_server() -> Result<()> {
    let mut mongo = Mongo::standalone()?;
    let mut client = mongo.client("plant")?;
    let store = open(&mongo.url("plant"), Layout::Timeseries);
    let needs: Vec<_> = (0..120).map(|line| need(&format!("line{line}"), PeriodLength::Week, MONDAY)).collect();
    let names = store.prepare(&needs).await?;
    let writes: Vec<_> = (0..).zip(&names).flat_map(|(n, name)| unwritten(n, name, &[Value::Int(1)]).0).collect();
    store.write(&writes).await?;
    wait_for_count(&mut client, "gondolas", 120)?;
    wait_for_count(&mut client, "line99", 1)?;

    mongo.servers[0].process.kill();
    assert_eq!(store.prepare(&needs).await?, names);
    Ok(())
}
