//! What real clients and gateways send comes back with all its values.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use ropeway_testkit::instance::{Instance, json_lines};
use serde_json::{Value, json};

use crate::support::{BINARY, column, message, mosquitto_pub, stored};

#[test]
#[ignore = "needs mosquitto_pub and ../shared/data: run cargo xtask test"]
fn every_gateway_payload_in_shared_data_comes_back_with_all_its_values() -> Result<()> {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data/json");
    let index = json_lines(&fs::read_to_string(dir.join("index.jsonl")).context("../shared/data is missing")?)?;
    assert_eq!(index.len() + 1, fs::read_dir(&dir)?.count(), "a payload is not in the index");

    for entry in &index {
        let (file, topic) = (dir.join(entry["file"].as_str().unwrap()), entry["topic"].as_str().unwrap());
        let mut instance = Instance::start(BINARY, "")?;
        mosquitto_pub(instance.mqtt, &["-q", "1", "-t", topic, "-f", file.to_str().unwrap()])?;
        instance.terminate()?;
        assert_eq!(instance.dead_letters()?, [] as [Value; 0], "{file:?}");

        let mut readings = instance.readings("telemetry")?;
        for reading in readings.iter_mut().filter_map(Value::as_object_mut) {
            assert_eq!(reading.remove("device"), Some(topic.into()));
            reading.remove("time");
        }
        let sent: Value = serde_json::from_slice(&fs::read(&file)?)?;
        assert_eq!(leaves(&readings.into()), leaves(&sent), "{file:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs mosquitto_pub: run cargo xtask test"]
fn mosquitto_pub_is_stored_at_every_version_and_qos() -> Result<()> {
    let instance = Instance::start(BINARY, "")?;
    for version in ["mqttv311", "mqttv5"] {
        for qos in ["0", "1", "2"] {
            mosquitto_pub(instance.mqtt, &["-V", version, "-q", qos, "-t", &format!("{version}/{qos}"), "-m", "21.5"])?;
        }
    }
    instance.wait_for("six readings", |status| status.stored == 6)?;
    assert_eq!(column(&instance.readings("telemetry")?, "value"), Value::from([21.5; 6]));
    Ok(())
}

/// Scenario 6.
#[test]
fn a_nan_is_absent_and_costs_no_other_value() -> Result<()> {
    let packets = [r#"{"bearing":nan,"motor":58.25,"note":"nan"}"#, r#"{"bearing":41.5,"motor":58.5}"#];
    let readings = stored("", packets.map(|packet| message("mill", packet)))?.readings("telemetry")?;
    assert_eq!(readings[0], json!({ "time": readings[0]["time"], "device": "mill", "motor": 58.25, "note": "nan" }));
    assert_eq!(column(&readings, "bearing"), json!([null, 41.5]));
    Ok(())
}

#[test]
fn values_keep_their_type_and_every_digit() -> Result<()> {
    let values = json!({
        "largest": u64::MAX, "smallest": i64::MIN, "odd": 9_007_199_254_740_993_u64, "tenth": 320.8, "whole": 50.0,
        "code": "007", "on": true, "list": [1, "a", { "b": 2.5 }], "温度": "零下", "empty": "",
    });
    let mut reading = stored("", [message("a", values.to_string())])?.readings("telemetry")?.remove(0);
    reading.as_object_mut().unwrap().retain(|name, _| name != "time" && name != "device");
    assert_eq!(reading, values);
    Ok(())
}

/// Every value that is not null, as JSON, sorted.
fn leaves(value: &Value) -> Vec<String> {
    let mut leaves: Vec<String> = match value {
        Value::Null => Vec::new(),
        Value::Array(items) => items.iter().flat_map(leaves).collect(),
        Value::Object(members) => members.values().flat_map(leaves).collect(),
        scalar => vec![scalar.to_string()],
    };
    leaves.sort();
    leaves
}
