//! Properties, with `serde_json` as the independent reader.

use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};
use ropeway_core::Decoded;
use serde_json::Value as Json;

use crate::support::*;

/// Checks that each object of `sent` is a reading with all its values, under the design's names unless those clash.
#[track_caller]
pub fn assert_keeps_every_value(sent: &Json, decoded: &Decoded) {
    assert_eq!(decoded.rejections, []);
    let objects = match sent {
        Json::Object(_) => vec![sent.clone()],
        Json::Array(elements) if elements.iter().any(Json::is_object) => elements.clone(),
        _ => vec![serde_json::json!({ "value": sent })],
    };
    assert_eq!(decoded.readings.len(), objects.len());
    for (object, reading) in objects.iter().zip(decoded.readings.iter()) {
        let mut stored: serde_json::Map<_, _> = serde_json::from_str(&reading.to_json()).unwrap();
        stored.retain(|name, _| name != "time" && name != "device");
        let mut expected = Vec::new();
        leaves("", object, &mut expected);
        assert_eq!(stored.len(), expected.len(), "{stored:?}");
        expected.retain(|(name, value)| stored.remove(name).inspect(|stored| assert_eq!(stored, value)).is_none());
        for ((name, value), (numbered, stored)) in expected.iter().zip(sorted_as(reading, &stored)) {
            assert!(numbered.strip_prefix(name).is_some_and(|suffix| suffix.starts_with('_')), "{numbered}");
            assert_eq!(stored, value);
        }
    }
}

fn sorted_as<'a>(
    reading: ropeway_core::Reading<'a>,
    stored: &'a serde_json::Map<String, Json>,
) -> impl Iterator<Item = (&'a String, &'a Json)> {
    reading.fields().filter_map(|(name, _)| stored.get_key_value(name))
}

fn leaves(name: &str, value: &Json, out: &mut Vec<(String, Json)>) {
    match value {
        Json::Null => {}
        Json::Object(members) => {
            for (key, member) in members {
                leaves(&if name.is_empty() { key.clone() } else { format!("{name}_{key}") }, member, out);
            }
        }
        _ if ["time", "device", "_id", "_ns"].contains(&name) => out.push((format!("payload_{name}"), value.clone())),
        _ => out.push((name.to_owned(), value.clone())),
    }
}

fn object(value: impl Strategy<Value = Json>) -> impl Strategy<Value = Json> {
    let key = prop_oneof![4 => "a|b|A|a_b|time|device|_id|id|l", 1 => "[a-z温\"\\\\ .\n]{1,12}"];
    vec((key, value), 0..6).prop_map(Json::from_iter)
}

fn message() -> impl Strategy<Value = Json> {
    let scalar = prop_oneof![
        Just(Json::Null),
        any::<bool>().prop_map(Json::from),
        any::<i64>().prop_map(Json::from),
        any::<u64>().prop_map(Json::from),
        any::<f64>().prop_map(Json::from),
        (-99_999..99_999, 0..5).prop_map(|(digits, places)| Json::from(f64::from(digits) / 10_f64.powi(places))),
        vec(any::<char>(), 0..12).prop_map(|text| Json::from(String::from_iter(text))),
    ];
    let value = scalar
        .clone()
        .prop_recursive(4, 30, 5, |inner| prop_oneof![vec(inner.clone(), 0..4).prop_map(Json::from), object(inner)]);
    prop_oneof![1 => scalar, 6 => object(value.clone()), 1 => vec(object(value), 0..4).prop_map(Json::from)]
}

const TOKENS: &[&str] = &[
    "1",
    "-20",
    "0.5",
    "-7.25",
    "1234567890123",
    "true",
    "false",
    "\"\"",
    "\"on\"",
    "\"é, and more\"",
    "\"a\\n\"",
    "null",
    "nan",
    "01",
    "1e999",
    "2e3",
    "18446744073709551615",
    "[1]",
    "{}",
    "1,\"c\":2",
    "\"x\",\"c\":\"y\"",
];

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::with_cases(300) })]

    #[test]
    fn every_value_comes_back(sent in message(), pretty: bool) {
        let payload = if pretty { format!("{sent:#}") } else { sent.to_string() };
        assert_keeps_every_value(&sent, &decode("", payload));
    }

    #[test]
    fn numbers_are_read_as_serde_json_reads_them(number in "-?[0-9]{1,18}(\\.[0-9]{0,18})?([eE][-+]?[0-9]{1,2})?") {
        let payload = format!("{{\"v\":{number}}}");
        match serde_json::from_str(&payload) {
            // serde_json alone makes a float of this integer.
            Ok(_) if number == "-0" => assert_decodes("", payload, &["t v=0"]),
            Ok(sent) => assert_keeps_every_value(&sent, &decode("", payload)),
            Err(_) => assert_rejects("", payload, "invalid JSON"),
        }
    }

    #[test]
    fn a_damaged_object_is_rejected_exactly_when_serde_json_rejects_it(
        sent in object(message()),
        place: prop::sample::Index,
        byte in prop::sample::select(&b"{}[]\",:\\ .-x0\x01\xff"[..]),
    ) {
        let mut payload = sent.to_string().into_bytes();
        let place = 1 + place.index(payload.len() - 1);
        payload[place] = byte;
        let rejected = !decode("", &payload).rejections.is_empty();
        match serde_json::from_slice::<Json>(&payload) {
            Ok(_) => prop_assert!(!rejected),
            Err(error) => prop_assert!(rejected || error.to_string().contains("out of range")),
        }
    }

    #[test]
    fn a_message_much_like_the_last_decodes_as_it_would_alone(
        values in vec((prop::sample::select(TOKENS), prop::sample::select(TOKENS), 0..4), 4),
        settings in prop::sample::select(&["", "omit = ['b']", "flatten = false", "device = '{a}'"][..]),
    ) {
        let payload = |v: Vec<&str>| {
            format!(r#"{{"a":{},"b": {} ,"a rather long name":{{"a":{}}},"a":{}}}"#, v[0], v[1], v[2], v[3])
        };
        let first = payload(values.iter().map(|value| value.0).collect());
        let second = payload(values.iter().map(|value| if value.2 == 0 { value.1 } else { value.0 }).collect());
        let mut used = stream(settings).decoders()();
        used.decode(&[record("t", &first)], usize::MAX);
        let (fresh, again) = (decode(settings, &second), used.decode(&[record("t", &second)], usize::MAX));
        prop_assert_eq!((lines(&fresh), &fresh.rejections), (lines(&again), &again.rejections));
    }

    #[test]
    fn a_result_never_depends_on_earlier_messages(
        messages in vec(message(), 1..6),
        settings in prop::sample::select(&[
            "",
            "split = '.'\ncollection = 'c_{key}'",
            "split = 'a'\nflatten = false\nfields = [{ name = 'b', type = 'int' }]",
            "pairs = { list = '.', name = 'id', value = 'a', good = 'b' }\nomit = ['l']",
        ][..]),
    ) {
        let payloads: Vec<_> = messages.iter().map(Json::to_string).collect();
        let records: Vec<_> = payloads.iter().map(|payload| record("t", payload)).collect();
        let mut used = stream(settings).decoders()();
        let together = lines(&used.decode(&records, usize::MAX));
        let mut apart = Vec::new();
        for (payload, record) in payloads.iter().zip(records) {
            let (fresh, again) = (decode(settings, payload), used.decode(&[record], usize::MAX));
            prop_assert!(!fresh.readings.is_empty() || !fresh.rejections.is_empty());
            prop_assert_eq!((lines(&fresh), &fresh.rejections), (lines(&again), &again.rejections));
            apart.extend(lines(&fresh));
        }
        prop_assert_eq!(together, apart);
    }
}
