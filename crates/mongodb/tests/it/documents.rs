//! What a reading or dead letter looks like to any other client, and what becomes of one that MongoDB cannot take.

use anyhow::Result;
use proptest::{prelude::*, strategy::ValueTree, test_runner::TestRunner};
use ropeway_core::{
    Value,
    store::{DeadLetter, Intent, Store},
};
use ropeway_mongodb::Layout;
use ropeway_testkit::{
    mongodb::{
        Mongo,
        bson::{DateTime, Decimal128, oid::ObjectId},
        doc,
    },
    store_conformance::{self, MONDAY, dead_letters, read_all},
};
use serde_json::Value as Json;

use crate::{FIRST_WEEK, LAYOUTS, batch, open, unwritten, write};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn a_plain_find_uses_the_index_and_returns_plain_documents() -> Result<()> {
    let mongo = Mongo::standalone()?;
    for (layout, database) in LAYOUTS {
        let store = open(&mongo.url(database), layout);
        let values = vec![
            ("speed", Value::Float(5.5)),
            ("pm2.5", Value::Int(12)),
            ("total", Value::Json("18446744073709551615")),
            ("motor", Value::Json(r#"{"phases":[1,2.5,null],"$state":{"on":true}}"#)),
        ];
        let others: Vec<_> = (0..200).map(|number| format!("other{number}")).collect();
        let mut rows = vec![("g7", 250_000_007, values)];
        rows.extend(others.iter().flat_map(|device| [0, crate::WEEK].map(|time| (device.as_str(), time, vec![]))));
        store_conformance::write(&store, batch(1), "gondolas", &rows).await;
        let expected = doc! {
            "_id": ObjectId::from_bytes(batch(1).id(0).0),
            "time": DateTime::from_millis(MONDAY.millis() + 250),
            "_ns": 7,
            "device": "g7",
            "speed": 5.5,
            "pm2%2E5": 12,
            "total": "18446744073709551615".parse::<Decimal128>()?,
            "motor": { "phases": [1, 2.5, null], "%24state": { "on": true } },
        };

        let mut client = mongo.client(database)?;
        crate::views::wait_for_count(&mut client, "gondolas", rows.len())?;
        client.run(doc! { "profile": 2 })?;
        for name in [FIRST_WEEK, "gondolas"] {
            let filter = doc! { "device": "g7", "time": { "$gte": DateTime::from_millis(MONDAY.millis()) } };
            assert_eq!(client.find(name, filter)?, std::slice::from_ref(&expected));
            let profile = client.find("system.profile", doc! { "command.find": name })?.remove(0);
            assert!(profile.get_i32("docsExamined")? < 20 && profile.get_i32("keysExamined")? > 0, "{profile}");
        }
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn any_json_comes_back_equal() -> Result<()> {
    let leaf = prop_oneof![
        Just(Json::Null),
        any::<bool>().prop_map(Json::from),
        any::<i64>().prop_map(Json::from),
        any::<u64>().prop_map(Json::from),
        any::<i8>().prop_map(Json::from),
        any::<f64>().prop_map(Json::from),
        any::<String>().prop_map(Json::from),
    ];
    let json = leaf.prop_recursive(4, 24, 4, |inner| {
        let entries = prop::collection::vec(("(\\$ref|\\$date|_id|%2E|[.$%\\x00ab0]){0,2}", inner.clone()), 0..4);
        prop_oneof![prop::collection::vec(inner, 0..4).prop_map(Json::from), entries.prop_map(Json::from_iter)]
    });
    let mut runner = TestRunner::deterministic();
    let random = (0..1500).map(|_| json.new_tree(&mut runner).unwrap().current());
    let mut texts: Vec<_> = random.filter(|json| json.is_array() || json.is_object()).map(|j| j.to_string()).collect();
    // These have no BSON form, or only just.
    texts.extend([89, 90, 91, 5000].map(|depth| "[".repeat(depth) + &"]".repeat(depth)));
    texts.extend([34, 35, 400].map(|digits| format!("-{}", "9".repeat(digits))));
    texts.extend([r#"{"a":1,"b":{},"a":2}"#, r#"[1e999,-0.0]"#, r#"["\ud800"]"#].map(String::from));
    let rows: Vec<_> = (0..).zip(&texts).map(|(time, text)| ("g7", time, vec![("v", Value::Json(text))])).collect();

    let mongo = Mongo::standalone()?;
    for (layout, database) in LAYOUTS {
        let store = open(&mongo.url(database), layout);
        let (_, expected) = store_conformance::write(&store, batch(1), "gondolas", &rows).await;
        let stored = read_all(&store).await;
        assert_eq!(stored.len(), expected.len());
        stored.iter().zip(&expected).for_each(|(stored, expected)| assert_eq!(stored, expected, "{database}"));
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn only_a_reading_over_the_limit_is_refused() -> Result<()> {
    let mongo = Mongo::standalone()?;
    for ((layout, database), limit) in LAYOUTS.into_iter().zip([4 << 20, 16 << 20]) {
        let store = open(&mongo.url(database), layout);
        write(&store, 1, 0, 1).await;
        // What `_id`, `time`, `device` and the name take.
        let text = "x".repeat(limit - 59 + 1);
        let values = [Value::Int(1), Value::Text(&text), Value::Text(&text[1..]), Value::Int(2)];
        let refusals = store.write(&unwritten(2, FIRST_WEEK, &values).0).await?;
        assert_eq!(refusals.iter().map(|refusal| (refusal.write, refusal.reading)).collect::<Vec<_>>(), [(0, 1)]);
        let reason = &refusals[0].reason;
        assert!(reason.contains(&format!("{} bytes", limit + 1)) && reason.contains(&limit.to_string()), "{reason}");
        assert_eq!(read_all(&store).await.len(), 4);
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn a_users_unique_index_or_validator_refuses_only_the_readings_that_break_it() -> Result<()> {
    let mongo = Mongo::standalone()?;
    let store = open(&mongo.url("plant"), Layout::Documents);
    write(&store, 1, 0, 1).await;
    let mut client = mongo.client("plant")?;
    client
        .run(doc! { "createIndexes": FIRST_WEEK, "indexes": [{ "name": "v", "key": { "v": 1 }, "unique": true }] })?;
    client.run(doc! { "collMod": FIRST_WEEK, "validator": { "v": { "$ne": -1 } } })?;
    client.run(doc! { "dropIndexes": FIRST_WEEK, "index": "ropeway_device_time" })?;

    // More than one command's worth.
    let values: Vec<_> = (0..12_000).chain([7, -1]).map(Value::Int).collect();
    let refusals = store.write(&unwritten(2, FIRST_WEEK, &values).0).await?;
    assert_eq!(refusals.iter().map(|refusal| refusal.reading).collect::<Vec<_>>(), [12_000, 12_001]);
    assert!(refusals[0].reason.contains("duplicate key"), "{}", refusals[0].reason);
    assert_eq!(read_all(&store).await.len(), 12_001);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn a_value_that_a_users_index_cannot_hold_costs_only_its_reading() -> Result<()> {
    let mongo = Mongo::standalone()?;
    let cases = [
        (Layout::Timeseries, doc! { "v": 1 }, "1", "[1,2]"),
        (Layout::Timeseries, doc! { "v": "2dsphere" }, "[8,47]", "[999,999]"),
        (Layout::Documents, doc! { "v": "hashed" }, "1", "[1,2]"),
        (Layout::Documents, doc! { "v": "2d" }, "[8,47]", "[999,999]"),
        (Layout::Documents, doc! { "v.a": "text" }, r#"{"a":"up"}"#, r#"{"a":"up","language":"zz"}"#),
    ];
    for (number, (layout, key, good, bad)) in cases.into_iter().enumerate() {
        let database = format!("db{number}");
        let store = open(&mongo.url(&database), layout);
        write(&store, 1, 0, 1).await;
        let index = doc! { "name": "v", "key": &key };
        mongo.client(&database)?.run(doc! { "createIndexes": FIRST_WEEK, "indexes": [index] })?;

        // More than one bucket's worth.
        let mut values = vec![Value::Json(good); 1100];
        values[1050] = Value::Json(bad);
        let refusals = store.write(&unwritten(2, FIRST_WEEK, &values).0).await?;
        assert_eq!(refusals.iter().map(|refusal| refusal.reading).collect::<Vec<_>>(), [1050], "{key}");
        assert_eq!(read_all(&store).await.len(), 1100, "{key}");
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn readings_that_overfill_a_bucket_only_together_are_all_stored() -> Result<()> {
    let mongo = Mongo::standalone()?;
    let store = open(&mongo.url("plant"), Layout::Timeseries);
    write(&store, 1, 0, 1).await;
    let texts: Vec<_> = (0..12).map(|key| format!(r#"{{"k{key}":"{}"}}"#, "x".repeat(900_000))).collect();
    let values: Vec<_> = texts.iter().map(|text| Value::Json(text)).collect();
    assert_eq!(store.write(&unwritten(2, FIRST_WEEK, &values).0).await?, []);
    assert_eq!(read_all(&store).await.len(), 13);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn a_dead_letter_of_any_size_is_kept_whole_once_and_undone_whole() -> Result<()> {
    let mongo = Mongo::standalone()?;
    let store = open(&mongo.url("plant"), Layout::Timeseries);
    let letter = |number, sequence, size: usize| DeadLetter {
        id: batch(number).id(sequence),
        arrival: MONDAY,
        topic: "é".repeat(30_000),
        attributes: vec![7; size / 4].into(),
        payload: (0..=250).collect::<Vec<u8>>().repeat(size / 251).into(),
        stream: None,
        reason: "too large".into(),
        parts: Vec::new(),
    };
    let letters = [letter(1, 0, 1000), letter(1, 1, 17 << 20), letter(2, 0, 9 << 20)];
    store.write_dead_letters(&letters).await?;
    store.write_dead_letters(&letters[..2]).await?;
    assert!(dead_letters(&store).await == letters);

    store.undo(&Intent { batch: batch(1), periods: Vec::new() }).await?;
    assert!(dead_letters(&store).await == letters[2..]);
    assert_eq!(mongo.client("plant")?.count("ropeway.dead_letter_chunks")?, 2);
    Ok(())
}
