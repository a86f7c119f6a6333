//! A message that cannot become readings is acknowledged and kept whole.

use anyhow::Result;
use serde_json::json;

use crate::support::{assert_mentions, column, message, stored};

const LIFT: &str = "[streams.lift]\ntopic = \"lift/{device}\"";

#[test]
fn undecodable_too_deep_and_unmatched_messages_are_kept_and_cost_nothing_else() -> Result<()> {
    let deep = "{\"a\":".repeat(10_000) + "1" + &"}".repeat(10_000);
    let bad = [
        message("lift/cut", "{\"speed\":"),
        message("lift/binary", b"{\xff\x00\x1b[2J"),
        message("lift/deep", deep),
        message("mine/pump", "{\"flow\":1}"),
    ];
    let good = |speed: u8| [message("lift/g7", json!({ "speed": speed }).to_string())];
    let mut instance = stored(LIFT, good(1).into_iter().chain(bad.clone()).chain(good(2)))?;
    instance.wait_for("the counters", |status| (status.accepted, status.stored, status.dead_letters) == (6, 2, 4))?;
    instance.terminate()?;
    assert_eq!(column(&instance.readings("lift")?, "speed"), json!([1, 2]));

    let letters = instance.dead_letters()?;
    assert_eq!(letters.len(), bad.len());
    let letter = |topic: &str| letters.iter().find(|letter| letter["topic"] == topic).unwrap();
    for (topic, payload) in &bad {
        assert_eq!(letter(topic)["payload_hex"], hex::encode(payload));
        assert_eq!(letter(topic)["payload"].as_str(), str::from_utf8(payload).ok());
        letter(topic)["time"].as_str().unwrap().parse::<jiff::Timestamp>()?;
    }
    assert_eq!([&letter("lift/cut")["stream"], &letter("mine/pump")["stream"]], [&json!("lift"), &json!(null)]);
    assert_mentions(letter("lift/deep")["reason"].as_str().unwrap(), &["nested"]);
    assert_mentions(letter("mine/pump")["reason"].as_str().unwrap(), &["no stream"]);

    let table = instance.stdout(&["dead-letters", "list"])?;
    assert_eq!(table.lines().count(), 1 + bad.len());
    assert_mentions(&table, &["reason", "mine/pump", "{\"speed\":", "hex 7bff001b5b324a", "60001 bytes"]);
    Ok(())
}

#[test]
fn one_bad_cabin_costs_that_cabin() -> Result<()> {
    let config = "streams.lift = { topic = \"lift\", split = \"cabins\", device = \"{id}\" }";
    let instance = stored(config, [message("lift", r#"{"cabins":[{"id":1,"v":1},{"v":2},{"id":3,"v":3}]}"#)])?;
    assert_eq!(column(&instance.readings("lift")?, "v"), json!([1, 3]));
    assert_eq!(column(&instance.dead_letters()?, "parts"), json!([[1]]));
    Ok(())
}

#[test]
fn an_ignored_topic_is_acknowledged_and_leaves_no_trace() -> Result<()> {
    let config = format!("ignore = [\"cmd/#\", \"lift/test\"]\n{LIFT}");
    let instance = stored(&config, [message("cmd/stop", "{"), message("lift/test", "1"), message("lift/g7", "2")])?;
    assert_eq!(column(&instance.readings("lift")?, "device"), json!(["g7"]));
    assert!(instance.dead_letters()?.is_empty());
    assert_eq!(instance.stdout(&["dead-letters", "list"])?, "");
    Ok(())
}
