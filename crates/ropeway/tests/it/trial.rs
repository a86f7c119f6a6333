//! `ropeway try`.

use std::fs;

use anyhow::Result;
use ropeway_testkit::instance::{Instance, json_lines};
use serde_json::json;

use crate::support::{BINARY, Ran, column, ran};

const CONFIG: &str = r#"
mqtt.max_packet_size = "1KiB"
streams.timed = { topic = "lift/{line}/{device}", time = { field = "ts", format = "unix_ms" } }
streams.plain = { topic = "mast/{device}" }
"#;

fn trial(arguments: &[&str], files: &[(&str, &str)]) -> Result<Ran> {
    let instance = Instance::new(BINARY, CONFIG)?;
    for (name, content) in files {
        fs::write(instance.dir().join(name), content)?;
    }
    let ran = ran(instance.command(&["try"]).args(arguments))?;
    assert!(!instance.data_dir().exists(), "try is offline");
    Ok(ran)
}

#[test]
fn files_are_decoded_in_the_order_given() -> Result<()> {
    let files = [("a", r#"{"ts":1709274600250,"speed":5.5}"#), ("b", r#"{"ts":1709274700000,"speed":6}"#)];
    let ran = trial(&["timed", "--topic", "lift/a/g7", "b", "a"], &files)?.expect(0, &[]);
    let expected = [
        json!({ "time": "2024-03-01T06:31:40.000Z", "device": "g7", "line": "a", "speed": 6 }),
        json!({ "time": "2024-03-01T06:30:00.250Z", "device": "g7", "line": "a", "speed": 5.5 }),
    ];
    assert_eq!(json_lines(&ran.stdout)?, expected);
    assert_eq!(ran.stderr, "");
    Ok(())
}

#[test]
fn hex_is_taken_as_people_paste_it() -> Result<()> {
    let ran = trial(&["plain", "--topic", "mast/1", "--hex", "3231", "32 2e 35", "0x2D, 0x33", "34:34"], &[])?;
    assert_eq!(column(&json_lines(&ran.expect(0, &[]).stdout)?, "value"), json!([21, 2.5, -3, 44]));
    Ok(())
}

#[test]
fn a_failure_is_named_and_the_other_messages_are_still_decoded() -> Result<()> {
    let large = format!("{:<2000}", 1);
    let files = [("cut", "{\"v\":"), ("large", &large), ("good", "{\"v\":1}")];
    let ran = trial(&["plain", "--topic", "mast/1", "cut", "missing", "large", "good"], &files)?
        .expect(1, &["cut: ", "missing: cannot open", "large: larger than [mqtt] max_packet_size", "3 of 4"]);
    assert_eq!(column(&json_lines(&ran.stdout)?, "v"), json!([1]));
    Ok(())
}

#[test]
fn an_unused_timestamp_is_pointed_out_once() -> Result<()> {
    let files = [("a", r#"{"timestamp":1709274600250,"v":1}"#)];
    let ran = trial(&["plain", "--topic", "mast/1", "a", "a"], &files)?.expect(0, &["note: ", "timestamp"]);
    assert_eq!((json_lines(&ran.stdout)?.len(), ran.stderr.lines().count()), (2, 1));
    Ok(())
}

#[test]
fn bad_usage_exits_with_2() -> Result<()> {
    trial(&["other", "--topic", "a", "--hex", "31"], &[])?.expect(2, &["timed, plain"]);
    trial(&["plain", "--topic", "mast/+", "--hex", "31"], &[])?.expect(2, &["wildcards"]);
    trial(&["plain", "--topic", "mast/1", "--hex", "3 1"], &[])?.expect(2, &["hexadecimal"]);
    trial(&["plain", "--topic", "mast/1"], &[])?.expect(2, &["FILE"]);
    Ok(())
}
