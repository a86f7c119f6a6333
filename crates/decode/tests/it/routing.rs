use std::{collections::HashMap, sync::Arc};

use ropeway_core::{Attribute, PeriodLength, Record, RecordKind};
use ropeway_decode::Streams;

use crate::support::*;

fn with_ignore(config: &str, ignore: &str) -> Arc<Streams> {
    Arc::new(Streams::compile(&toml::from_str(config).unwrap(), &[ignore.parse().unwrap()]).unwrap())
}

/// MQTT's rules, stated as plainly as can be.
fn matches(filter: &[&str], topic: &[&str]) -> bool {
    match (filter, topic) {
        (["#"], _) | ([], []) => true,
        ([level, filter @ ..], [actual, topic @ ..]) => {
            let fits = level.split_once(['{', '+']).map_or(level == actual, |(start, _)| actual.starts_with(start));
            fits && matches(filter, topic)
        }
        _ => false,
    }
}

#[test]
fn the_first_matching_stream_takes_the_message() {
    let mut random = fastrand::Rng::with_seed(2);
    let mut path = |words: &[&str]| -> Vec<String> {
        (0..random.usize(1..5)).map(|depth| random.choice(words).unwrap().replace('N', &format!("c{depth}"))).collect()
    };
    for round in 0..300 {
        let filters: Vec<_> = (0..1 + round % 12)
            .map(|_| {
                let filter = path(&["a", "ab", "b", "$s", "+", "{N}", "a{N}", "#"]).join("/");
                filter.split_inclusive('#').next().unwrap().to_owned()
            })
            .collect();
        let config = filters.iter().enumerate().map(|(n, filter)| format!("s{n}.topic = '{filter}'\n"));
        let streams = streams(&config.collect::<String>());
        for _ in 0..30 {
            let topic = path(&["a", "ab", "abc", "b", "$s", ""]).join("/") + ["", "/"][round % 2];
            let expected = filters.iter().position(|filter| {
                let hidden = topic.starts_with('$') && filter.starts_with(['+', '#', '{']);
                !hidden && matches(&filter.split('/').collect::<Vec<_>>(), &topic.split('/').collect::<Vec<_>>())
            });
            if !topic.is_empty() {
                let decoded = decode_all(&streams, &[record(&topic, "1")]);
                let taker = decoded.readings.collections.first().map(|collection| collection.stream.to_string());
                assert_eq!(taker, expected.map(|n| format!("s{n}")), "{topic} among {filters:?}");
            }
        }
    }
}

#[test]
fn a_capture_can_be_part_of_a_level() {
    let streams =
        streams("a.topic = 'x/{n}.old'\nb.topic = 'x/f{site}-{device}.up/#'\nc.topic = 'y'\nd.topic = '+/{n}'");
    let decoded = decode_all(&streams, &[record("x/f12-g-7.up", "1"), record("x/f12", "1")]);
    assert_readings(&decoded, &[r#"g-7 site="12" value=1"#, r#"x/f12 n="f12" value=1"#]);
}

#[test]
fn with_no_stream_every_topic_goes_to_telemetry() {
    let streams = streams("");
    assert_eq!(streams.names().collect::<Vec<_>>(), ["telemetry"]);
    assert_readings(&decode_all(&streams, &[record("$SYS/a", "1")]), &["$SYS/a value=1"]);
}

#[test]
fn ignored_topics_and_other_records_give_nothing_and_unmatched_ones_are_rejected() {
    let other = |kind| Record { kind, ..record("a/1", "{") };
    let records = [
        record("a/cmd/x", "{"),
        other(RecordKind::Control),
        other(RecordKind::Tombstone),
        record("b", "1"),
        record("a/1", "1"),
    ];
    let decoded = decode_all(&with_ignore("s.topic = 'a/#'", "+/cmd/#"), &records);
    assert_rejection(&decoded, "no stream matches the topic \"b\"", &[]);
    assert_eq!((decoded.rejections[0].message, &decoded.rejections[0].stream), (3, &None));
    assert_eq!(decoded.readings.iter().map(|reading| reading.head.message).collect::<Vec<_>>(), [4]);
}

#[test]
fn a_record_that_names_its_stream_goes_there() {
    let send = |topic, name| decode_kafka("topic = 'a/{device}'", topic, &[Attribute::Stream(name)], "1");
    assert_readings(&send("a.g7", "s"), &["g7 value=1"]);
    assert_readings(&send("a.g7.x", "s"), &["a/g7/x value=1"]);
    assert_rejection(&send("a.g7", "gone"), "no stream named \"gone\"", &[]);
}

#[test]
fn explain_says_where_a_topic_really_goes() {
    let streams = with_ignore("first.topic = 'a/1'\ns.topic = 'a/+'", "a/cmd");
    let notes = |topic| streams.explain("s", &record(topic, "1")).join("\n");
    assert_eq!(notes("a/2"), "");
    assert!(notes("a/1").ends_with("goes to the stream `first`"));
    assert!(notes("a/cmd").contains("`ignore`"));
    assert!(notes("b").ends_with("dead letter; `s` takes `a/+`"));
}

#[test]
fn a_kafka_device_comes_from_the_key_a_header_or_the_payload() {
    let attributes = [Attribute::Key(b"k1"), Attribute::Header { name: b"unit", value: Some(b"u2") }];
    let device = |settings, attributes| {
        let decoded = decode_kafka(settings, "iot.f12.lift", attributes, r#"{"key":"p","header":{"unit":3}}"#);
        decoded.readings.get(0).device().to_owned()
    };
    assert_eq!(device("", &attributes), "iot/f12/lift/k1");
    assert_eq!(device("", &[]), "iot/f12/lift");
    assert_eq!(device("topic = 'iot/{device}/+'", &attributes), "f12");
    assert_eq!(device("topic = 'iot/f{n}/+'\ndevice = '{n}:{key}:{header.unit}'", &attributes), "12:k1:u2");
    assert_eq!(device("device = '{key}:{header.unit}'", &[]), "p:3");
    assert_eq!(device("device = '{key}'", &[Attribute::Key(&[0, 0, 1, 0x41])]), "0x00000141");
}

#[test]
fn each_stream_has_its_collection_period_and_keep() {
    let streams =
        streams("a = { topic = 'a', period = 'day', keep = '2h' }\nb = { topic = '{x}', collection = 'b_{x}' }");
    let decoded = decode_all(&streams, &["a", "l_1", "a", "温A", "l_1", "a.b"].map(|topic| record(topic, "1")));
    let collections = &decoded.readings.collections;
    let names = decoded.readings.iter().map(|reading| &*collections[reading.head.collection as usize].name);
    assert_eq!(names.collect::<Vec<_>>(), ["a", "b_l_1", "a", "b_温A+8", "b_l_1", "b_a~2eb"]);
    assert_eq!(collections.len(), 4);
    assert_eq!((collections[0].period, collections[1].period), (PeriodLength::Day, PeriodLength::Week));
    assert_eq!(streams.keep(), HashMap::from([("a".to_owned(), std::time::Duration::from_secs(7200))]));
}

#[test]
fn collection_names_are_safe_and_distinct_even_ignoring_case() {
    let pieces = ["a", "A", "_", "-", "+1", "~5f", "..", "/", "$", "\0", "é", "É", " "];
    let values: Vec<_> = pieces.iter().flat_map(|a| ["", "a", "A", "_", "+1"].map(|b| format!("{a}{b}"))).collect();
    let pairs = values.iter().flat_map(|x| values.iter().map(move |y| serde_json::json!({ "x": x, "y": y })));
    let decoded = decode("collection = '{x}_{y}'", serde_json::Value::from_iter(pairs).to_string());
    let names = decoded.readings.collections.iter().map(|collection| collection.name.to_lowercase());
    let names: std::collections::HashSet<_> = names.collect();
    assert_eq!(names.len(), values.len() * values.len());
    for name in names {
        assert!(name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-~+".contains(&byte)), "{name}");
        assert!(!name.starts_with('-'));
    }
    for long in ["a".repeat(121), ".".repeat(41), "A".repeat(120)] {
        assert_rejects("collection = '{x}'", format!(r#"{{"x":"{long}"}}"#), "limit of 120 bytes");
    }
}
