//! Reaching the server: outages, hung connections, logins, rights and formats.

use std::time::{Duration, Instant};

use anyhow::Result;
use ropeway_core::{
    Span, Value,
    log::Partition,
    store::{History, Period, Selection, Store},
};
use ropeway_mongodb::{Layout, MongoOptions, MongoStore};
use ropeway_testkit::{
    instance::DEADLINE,
    mongodb::{Fault, Mongo, Proxy, doc},
    store_conformance::read_all,
};

use crate::{FIRST_WEEK, open, options, unwritten, write};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn an_absent_server_is_named_and_used_once_it_is_back() -> Result<()> {
    let mut mongo = Mongo::standalone()?;
    mongo.servers[0].process.kill();
    let store = open(&mongo.url("plant"), Layout::Timeseries);
    let partitions = [Partition("log/0".into())];
    let error = store.checkpoints(&partitions).await.unwrap_err().0;
    assert!(error.contains(&format!("{}/plant", mongo.servers[0].address)) && error.contains("refused"), "{error}");

    mongo.servers[0].restart()?;
    assert_eq!(store.checkpoints(&partitions).await?.len(), 1);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn a_hung_connection_is_given_up_and_a_failed_write_is_never_resent() -> Result<()> {
    let mongo = Mongo::standalone()?;
    let proxy = Proxy::start(mongo.servers[0].address)?;
    // With one connection, a hung one that was kept would block every later command.
    let url = format!("{}&maxPoolSize=1&retryWrites=true", proxy.url("plant"));
    let store = MongoStore::new(MongoOptions { patience: Duration::from_secs(8), ..options(&url, Layout::Timeseries) });
    write(&store, 1, 0, 1).await;

    for (number, fault, total) in [(2, Fault::HangAfter, 2), (3, Fault::LoseReply, 3)] {
        proxy.arm(fault, "insert", FIRST_WEEK);
        assert!(store.write(&unwritten(number, FIRST_WEEK, &[Value::Int(1)]).0).await.is_err());
        assert_eq!(read_all(&store).await.len(), total);
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn every_write_is_majority_and_journaled_whatever_the_url_says() -> Result<()> {
    let mongo = Mongo::standalone()?;
    let mut client = mongo.client("plant")?;
    client.run(doc! { "profile": 2 })?;
    let store = open(&format!("{}?w=1&journal=false", mongo.url("plant")), Layout::Documents);
    store.checkpoints(&[Partition("log/0".into())]).await?;
    write(&store, 1, 0, 1).await;

    let is_write = ["insert", "findAndModify", "createIndexes"]
        .map(|verb| doc! { format!("command.{verb}"): { "$exists": true } });
    let writes = client.find("system.profile", doc! { "$or": is_write.to_vec() })?;
    assert!(writes.iter().any(|write| write.get_str("ns").unwrap().ends_with(FIRST_WEEK)));
    for write in writes {
        let concern = write.get_document("command")?.get_document("writeConcern")?;
        assert_eq!((concern.get_str("w")?, concern.get_bool("j")?), ("majority", true), "{write}");
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn logins_work_over_tls_and_check_names_each_remedy_but_no_password() -> Result<()> {
    let mongo = Mongo::secured(
        "plant",
        &[
            ("owner", "s3cret", &["readWrite", "dbAdmin"]),
            ("writer", "s3cret@/", &["readWrite"]),
            ("reader", "s3cret", &["read"]),
        ],
    )?;
    let login = |user: &str| open(&mongo.url("plant").replace("://", &format!("://{user}")), Layout::Timeseries);

    let report = login("owner:s3cret@").check().await?;
    assert!(report.server.ends_with("standalone") && report.notes.is_empty(), "{report:?}");
    let writer = login("writer:s3cret%40%2F@");
    assert!(writer.check().await?.notes[0].contains("dbAdmin"));
    write(&writer, 1, 0, 2).await;
    write(&writer, 2, 1, 2).await;
    // `readWrite` is enough to keep the view whole, and `read` is enough to query.
    let reader = login("reader:s3cret@");
    assert_eq!(read_all(&reader).await.len(), 4);
    let view = Period { name: "gondolas".into(), span: Span::ALL, ..reader.periods().await?.remove(0) };
    let deadline = Instant::now() + DEADLINE;
    while reader.count(&view, &Selection::ALL).await? != 4 {
        assert!(Instant::now() < deadline, "the view lacks a period");
    }

    let untrusted = mongo.url("plant").split('&').next().unwrap().replace("://", "://owner:s3cret@");
    for (store, remedy) in [
        (reader, "grantRolesToUser(\"reader\", [{role: \"readWrite\", db: \"plant\"}])"),
        (login("owner:s3cret2@"), "authentication failed"),
        (login(""), "requires a login"),
        (open(&untrusted, Layout::Timeseries), "certificate"),
    ] {
        let error = store.check().await.unwrap_err().0;
        assert!(error.contains(remedy) && !error.contains("s3cret"), "{error}");
        let error = store.checkpoints(&[Partition("log/0".into())]).await.unwrap_err().0;
        assert!(!error.contains("s3cret"), "{error}");
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn a_newer_format_or_a_foreign_collection_of_ropeways_own_name_is_left_alone() -> Result<()> {
    let mongo = Mongo::standalone()?;
    let partitions = [Partition("log/0".into())];
    let running = open(&mongo.url("newer"), Layout::Timeseries);
    write(&running, 1, 0, 1).await;
    let upgrade = doc! { "update": "ropeway.meta", "updates": [{ "q": {}, "u": { "$inc": { "format": 1 } } }] };
    mongo.client("newer")?.run(upgrade)?;
    for store in [running, open(&mongo.url("newer"), Layout::Timeseries)] {
        assert!(store.checkpoints(&partitions).await.unwrap_err().0.contains("upgrade ropeway"));
        assert!(store.periods().await.unwrap_err().0.contains("upgrade ropeway"));
    }

    let mut client = mongo.client("foreign")?;
    client.run(doc! { "insert": "ropeway.checkpoints", "documents": [{ "_id": 1 }] })?;
    let error = open(&mongo.url("foreign"), Layout::Timeseries).checkpoints(&partitions).await.unwrap_err().0;
    assert!(error.contains("ropeway.checkpoints") && error.contains("another database"), "{error}");
    assert_eq!((client.collections("")?.len(), client.count("ropeway.checkpoints")?), (1, 1));
    Ok(())
}
