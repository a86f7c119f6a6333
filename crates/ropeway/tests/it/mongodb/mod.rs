//! The binary with MongoDB as its store.

mod faults;

use anyhow::Result;
use ropeway_testkit::{
    instance::{Instance, wait_until},
    mongodb::{Mongo, doc},
    publisher::publish,
};
use serde_json::{Value, json};

use crate::support::{BINARY, assert_mentions, column, message, ran, stored};

const LAYOUTS: [&str; 2] = ["timeseries", "documents"];

/// `rest` continues `[store]`. The short delay keeps the store writing, so that faults land inside its batches.
fn config(url: &str, layout: &str, rest: &str) -> String {
    format!("[store]\nurl = \"{url}\"\nlayout = \"{layout}\"\nmax_delay = \"20ms\"\n{rest}")
}

#[test]
fn a_mistake_in_the_store_settings_is_shown_at_its_line_without_the_password() -> Result<()> {
    for (config, phrases) in [
        ("[store]\nurl = \"mongodb://me:s3cret/x@127.0.0.1/plant\"", ["url =", "percent-encode"]),
        ("[store]\nurl = \"postgres://me:s3cret@127.0.0.1/plant\"", ["url =", "mongodb://"]),
        ("[store]\nlayout = \"document\"", ["layout =", "`documents`"]),
        ("[store]\nlayout = \"documents\"", ["layout =", "needs MongoDB"]),
        ("[store]\nmax_readings = 5", ["max_readings =", "needs MongoDB"]),
        ("[streams.lift]\ninclude = [\"old\"]", ["include =", "needs MongoDB"]),
        (
            "store.url = \"mongodb://127.0.0.1:1\"\n[streams.lift]\ninclude = [\"a$b\"]",
            ["include =", "not a collection"],
        ),
    ] {
        let ran = ran(&mut Instance::new(BINARY, config)?.command(&["try", "lift", "--topic", "a", "--hex", "00"]))?
            .expect(2, &phrases);
        assert!(!ran.stderr.contains("s3cret"), "{}", ran.stderr);
    }
    Ok(())
}

#[test]
#[ignore = "needs MongoDB: run cargo xtask test"]
fn check_says_what_the_server_is_or_what_is_wrong_and_changes_nothing() -> Result<()> {
    let mut mongo = Mongo::standalone()?;
    let instance = Instance::new(BINARY, &config(&mongo.url("plant"), "timeseries", ""))?;
    assert_mentions(&instance.stdout(&["check"])?, &["MongoDB", "standalone", "/plant", "timeseries"]);
    assert_eq!(instance.count("telemetry")?, 0);
    assert_eq!(mongo.client("plant")?.collections("")?, []);

    mongo.servers[0].process.kill();
    ran(&mut instance.command(&["check"]))?.expect(1, &[&mongo.servers[0].address.to_string(), "refused"]);
    Ok(())
}

#[test]
#[ignore = "needs MongoDB: run cargo xtask test"]
fn a_teams_nested_documents_old_collections_and_retention_carry_over() -> Result<()> {
    let mongo = Mongo::standalone()?;
    let mut client = mongo.client("plant")?;
    for name in ["history", "lift_2020_w01"] {
        client.run(doc! { "insert": name, "documents": [{ "device": "g7", "motor": { "rpm": 1 } }] })?;
    }
    let stream = r#"
        [streams.lift]
        topic = "lift/{device}"
        time = { field = "ts", format = "rfc3339" }
        flatten = false
        include = ["history"]
    "#;
    let now = ropeway_core::Time::now().to_string();
    let times = [now.as_str(), "2020-01-01T00:00:00.000000001Z", "2021-06-01T00:00:00.000Z"];
    let motor = json!({ "rpm": 1480, "hours": u64::MAX, "phases": [1.5, null] });
    let messages = times.map(|time| message("lift/g7", json!({ "ts": time, "motor": motor }).to_string()));
    let mut instance = stored(&config(&mongo.url("plant"), "timeseries", stream), messages)?;
    let readings = instance.readings("lift")?;
    assert_eq!(column(&readings, "time"), json!([times[1], times[2], times[0]]));
    assert_eq!(readings[0]["motor"], motor);
    let mut in_view = || Ok::<_, anyhow::Error>(client.find("lift", doc! { "motor.rpm": { "$gt": 0 } })?.len());
    wait_until("the view", || Ok((in_view()? == 4).then_some(())))?;

    instance.configure(&config(&mongo.url("plant"), "timeseries", &format!("{stream}keep = \"400d\"")))?;
    instance.restart()?;
    wait_until("old periods to go", || Ok((instance.count("lift")? == 1 && in_view()? == 2).then_some(())))?;
    assert_eq!((client.collections("lift_")?.len(), client.count("lift_2020_w01")?), (2, 1));
    Ok(())
}

/// Scenario 14.
#[test]
#[ignore = "needs MongoDB: run cargo xtask test"]
fn a_clash_on_a_users_unique_index_is_a_dead_letter() -> Result<()> {
    let mongo = Mongo::standalone()?;
    let stream = "[streams.lift]\ntime = { field = \"ts\", format = \"unix_s\" }";
    let numbered = |n: i32| message("g7", json!({ "ts": 1_700_000_000, "n": n }).to_string());
    let instance = stored(&config(&mongo.url("plant"), "documents", stream), [numbered(0)])?;
    let index = doc! { "name": "n", "key": { "n": 1 }, "unique": true };
    mongo.client("plant")?.run(doc! { "createIndexes": "lift_2023_w46", "indexes": [index] })?;

    publish(instance.mqtt, [1, 0, 2].map(numbered))?;
    let status = instance.wait_drained()?;
    assert_eq!((status.stored, status.dead_letters, status.alarms), (3, 1, vec![]));
    assert_eq!(column(&instance.readings("lift")?, "n"), json!([0, 1, 2]));
    assert_mentions(&instance.dead_letters()?[0].to_string(), &["duplicate key"]);
    Ok(())
}

/// Scenario 16.
#[test]
#[ignore = "needs MongoDB: run cargo xtask test"]
fn an_oversized_reading_is_one_dead_letter_with_all_its_bytes() -> Result<()> {
    let mongo = Mongo::standalone()?;
    let large = format!("{{\"note\":\"{}\"}}", "x".repeat(17 << 20));
    for (layout, limit) in LAYOUTS.into_iter().zip(["4 MiB", "16 MiB"]) {
        let config = config(&mongo.url(layout), layout, "[mqtt]\nmax_packet_size = \"32MiB\"");
        let instance = stored(&config, [r#"{"n":1}"#, &large, r#"{"n":2}"#].map(|payload| message("g7", payload)))?;
        assert_eq!(column(&instance.readings("telemetry")?, "n"), json!([1, 2]));
        let letters = instance.dead_letters()?;
        assert!(letters.len() == 1 && letters[0]["payload"] == large);
        assert_mentions(letters[0]["reason"].as_str().unwrap(), &["17825", limit]);
    }
    Ok(())
}

/// Scenario 17.
#[test]
#[ignore = "needs MongoDB: run cargo xtask test"]
fn updates_at_one_time_read_back_in_arrival_order_across_a_roll() -> Result<()> {
    let mongo = Mongo::standalone()?;
    let rest =
        "max_readings = 400\n[workers]\nmax = 8\n[streams.doors]\ntime = { field = \"ts\", format = \"unix_s\" }";
    let update = |step: usize| {
        let door = ["open", "closing", "locked"][step % 3];
        message("14", json!({ "ts": 1_700_000_000, "door": door, "step": step }).to_string())
    };
    for layout in LAYOUTS {
        let instance = stored(&config(&mongo.url(layout), layout, rest), (0..1500).map(update))?;
        publish(instance.mqtt, (1500..3000).map(update))?;
        instance.wait_drained()?;
        assert_eq!(column(&instance.readings("doors")?, "step"), Value::from_iter(0..3000));

        let mut client = mongo.client(layout)?;
        assert!(client.collections("doors_")?.len() > 1);
        wait_until("the view", || Ok((client.count("doors")? == 3000).then_some(())))?;
        let latest = client.aggregate("doors", &[doc! { "$sort": { "time": -1, "_id": -1 } }, doc! { "$limit": 1 }])?;
        assert_eq!((latest[0].get_str("door")?, latest[0].get_i32("step")?), ("locked", 2999));
    }
    Ok(())
}
