//! `ropeway query`.

use std::{
    fs,
    io::Read,
    process::{Command, Stdio},
};

use anyhow::Result;
use ropeway_testkit::instance::{Instance, json_lines};
use serde_json::{Value, json};

use crate::support::{BINARY, column, message, ran, stored};

const LIFT: &str = r#"
[streams.lift]
topic = "lift/{device}"
time = { field = "ts", format = "rfc3339" }
period = "day"
"#;

/// Three days, sent out of order, with fields that come and go.
fn three_days() -> Result<Instance> {
    stored(
        LIFT,
        [
            message("lift/g8", r#"{"ts":"2024-03-03T00:00:00Z","door":"open, \"stuck\""}"#),
            message("lift/g7", r#"{"ts":"2024-03-01T06:30:00.25Z","speed":5.5}"#),
            message("lift/g7", r#"{"ts":"2024-03-02T16:00:00.000000001Z","speed":-1}"#),
        ],
    )
}

#[test]
fn every_format_shows_every_field_by_time() -> Result<()> {
    let instance = three_days()?;
    let table = "\
time                            device  speed  door
2024-03-01T06:30:00.250Z        g7      5.5
2024-03-02T16:00:00.000000001Z  g7      -1
2024-03-03T00:00:00.000Z        g8             open, \"stuck\"
";
    let csv = r#"time,device,speed,door
2024-03-01T06:30:00.250Z,g7,5.5,
2024-03-02T16:00:00.000000001Z,g7,-1,
2024-03-03T00:00:00.000Z,g8,,"open, ""stuck"""
"#;
    let jsonl = r#"{"time":"2024-03-01T06:30:00.250Z","device":"g7","speed":5.5}
{"time":"2024-03-02T16:00:00.000000001Z","device":"g7","speed":-1}
{"time":"2024-03-03T00:00:00.000Z","device":"g8","door":"open, \"stuck\""}
"#;
    assert_eq!(instance.stdout(&["query", "lift"])?, table);
    for (format, expected) in [("table", table), ("csv", csv), ("jsonl", jsonl)] {
        assert_eq!(instance.stdout(&["query", "lift", "--format", format])?, expected);
        let file = format!("export.{format}");
        assert_eq!(instance.stdout(&["query", "lift", "-o", &file])?, "");
        assert_eq!(fs::read_to_string(instance.dir().join(file))?, expected);
    }
    Ok(())
}

#[test]
fn readings_are_selected_by_device_and_time_with_the_end_excluded() -> Result<()> {
    let mut instance = three_days()?;
    instance.terminate()?;
    for (flags, expected) in [
        (&["--device", "g7"][..], 2),
        (&["--device", "g7' OR '1'='1"], 0),
        (&["--from", "2024-03-03"], 1),
        (&["--to", "2024-03-03"], 2),
        (&["--from", "2024-03-01 06:30:00.25", "--to", "2024-03-02T16:00:00.000000001Z"], 1),
        (&["--from", "2024-03-03", "--zone", "Asia/Shanghai"], 2),
        (&["--from", "2024-03-03T00:00+08:00", "--device", "g8"], 1),
        (&["--from", "1h"], 0),
        (&["--to", "-1h"], 3),
    ] {
        let query = |extra| instance.stdout(&[&["query", "lift", extra], flags].concat());
        assert_eq!(query("--count")?, format!("{expected}\n"), "{flags:?}");
        assert_eq!(query("--format=jsonl")?.lines().count(), expected, "{flags:?}");
    }
    let local = instance.stdout(&["query", "lift", "--zone", "Asia/Shanghai", "--device=g8", "--format=jsonl"])?;
    assert_eq!(column(&json_lines(&local)?, "time"), json!(["2024-03-03T08:00:00.000+08:00"]));
    Ok(())
}

#[test]
fn text_from_devices_stays_text_in_spreadsheets_and_terminals() -> Result<()> {
    let payload = json!({ "=name": "=1+1", "at": "@cell", "minus": -5, "sent": "-5.5", "clear": "\u{1b}[2J\n\u{9b}" });
    let instance = stored("", [message("-device", payload.to_string())])?;

    let csv = instance.stdout(&["query", "telemetry", "--format", "csv"])?;
    let mut csv = csv::Reader::from_reader(csv.as_bytes());
    assert_eq!(csv.headers()?, vec!["time", "device", "'=name", "at", "minus", "sent", "clear"]);
    let row = csv.records().next().unwrap()?;
    assert_eq!(Vec::from_iter(&row)[1..], ["'-device", "'=1+1", "'@cell", "-5", "-5.5", "\u{1b}[2J\n\u{9b}"]);

    let table = instance.stdout(&["query", "telemetry"])?;
    assert!(table.ends_with("\\u001b[2J\\n\\u009b\n"), "{table:?}");
    Ok(())
}

#[test]
fn a_field_first_seen_in_the_last_reading_has_its_column_and_a_closed_pipe_is_quiet() -> Result<()> {
    let field = |n| if n == 19_999 { "late" } else { "early" };
    let instance = stored("", (0..20_000).map(|n| message("a", json!({ field(n): n }).to_string())))?;
    let csv = instance.stdout(&["query", "telemetry", "--format", "csv"])?;
    assert!(csv.starts_with("time,device,early,late\n") && csv.ends_with(",a,,19999\n"));
    assert_eq!(csv.lines().count(), 20_001);

    for format in ["table", "csv", "jsonl"] {
        let mut command = instance.command(&["query", "telemetry", "--format", format]);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        child.stdout.take().unwrap().read_exact(&mut [0; 10])?;
        let output = child.wait_with_output()?;
        assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]), "{format}");
    }
    Ok(())
}

#[test]
fn a_query_spans_more_collections_than_the_soft_limit_on_open_files() -> Result<()> {
    let config = "[streams.sites]\ntopic = '{device}'\ncollection = 'site_{device}'";
    // Several pages in each, so that no file is closed before the last is open.
    let payload = json!(vec![json!({ "text": "x".repeat(70_000) }); 4]).to_string();
    let instance = stored(config, (0..20).map(|site| message(&site.to_string(), &payload)))?;
    let script = r#"ulimit -Sn 32 && exec "$0" query sites --format jsonl"#;
    let query = ran(Command::new("sh").args(["-c", script, BINARY]).current_dir(instance.dir()))?;
    assert_eq!((query.code, query.stdout.lines().count()), (Some(0), 80), "{}", query.stderr);
    Ok(())
}

#[test]
fn a_stream_that_left_the_config_can_still_be_read() -> Result<()> {
    let instance = three_days()?;
    instance.configure("")?;
    assert_eq!(instance.count("lift")?, 3);
    ran(&mut instance.command(&["query", "lifts"]))?.expect(2, &["`lifts`", "lift, telemetry"]);
    Ok(())
}

#[test]
fn an_empty_store_is_an_empty_answer_and_is_not_created() -> Result<()> {
    let instance = Instance::new(BINARY, LIFT)?;
    assert_eq!(instance.count("lift")?, 0);
    assert_eq!(instance.readings("lift")?, [] as [Value; 0]);
    assert_eq!(instance.stdout(&["query", "lift", "--format", "csv"])?, "time,device\n");
    ran(&mut instance.command(&["query", "lift"]))?.expect(0, &["no readings", "ropeway-data"]);
    assert!(!instance.data_dir().exists());
    Ok(())
}

#[test]
fn a_mistake_is_named_and_leaves_the_output_file_alone() -> Result<()> {
    let instance = Instance::new(BINARY, LIFT)?;
    fs::write(instance.dir().join("kept.csv"), "kept")?;
    for (arguments, phrase) in [
        (&["gondolas"][..], "the streams are: lift"),
        (&["lift", "--from", "01/02/2024"], "2027-01-04"),
        (&["lift", "--from", "1h", "--to", "2h"], "is after --to"),
        (&["lift", "--zone", "Mars/Olympus"], "unknown zone"),
        (&["lift", "--format", "xml"], "jsonl"),
    ] {
        ran(instance.command(&["query", "-o", "kept.csv"]).args(arguments))?.expect(2, &[phrase]);
    }
    assert_eq!(fs::read_to_string(instance.dir().join("kept.csv"))?, "kept");
    ran(&mut instance.command(&["query", "lift", "-o", "no/such.csv"]))?.expect(1, &["cannot write no/such.csv"]);
    Ok(())
}
