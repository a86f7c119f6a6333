use crate::support::*;

#[test]
fn nesting_is_limited() {
    let nested = |depth| format!("{}1{}", "{\"a\":".repeat(depth), "}".repeat(depth));
    assert_eq!(decode("", nested(64)).readings.value_count(), 1);
    assert_rejects("", nested(65), "limit of 64 levels");
    assert_rejects("", "[".repeat(1_000_000), "limit of 64 levels");
}

#[test]
fn what_one_message_expands_to_is_limited() {
    let (long, empties) = ("x".repeat(200_000), join((0..50_000).map(|_| "{}".to_owned())));
    let leaves = join((0..50_000).map(|n| format!("\"{n}\":1")));
    let tags = join((0..10_000).map(|n| format!(r#"{{"n":"{n}.a","v":1}}"#)));
    for (settings, payload) in [
        ("split = 'l'", format!(r#"{{"outer":"{long}","l":[{empties}]}}"#)),
        ("split = 'l'\ntime = 'outer'", format!(r#"{{"outer":"{long}","l":[{empties}]}}"#)),
        ("split = 'l'", format!(r#"{{{leaves},"l":[{empties}]}}"#)),
        ("split = '.'\ndevice = '{key}{missing}'", format!(r#"{{"{long}":[{empties}]}}"#)),
        ("omit = ['a']", format!(r#"{{"a":{{"{long}":{{{leaves}}}}}}}"#)),
        (
            "pairs = { list = 'l', name = 'n', value = 'v', pattern = '{device}.{field}' }",
            format!(r#"{{"outer":"{long}","l":[{tags}]}}"#),
        ),
        ("", "x".repeat(33 << 20)),
    ] {
        assert_rejects(settings, payload, "limit of 32 MiB");
    }
    assert_rejects("", format!("[{}1]", "1,".repeat(1 << 20)), "more values than the limit");
}

#[test]
fn a_message_over_the_limit_leaves_its_neighbours_alone() {
    let huge = format!(r#"{{"o":"{}","l":[{}{{}}]}}"#, "x".repeat(100_000), "{},".repeat(1000));
    let small = r#"{"o":"y","l":[{"v":1}]}"#;
    let decoded = decode_all(&stream("split = 'l'"), &[record("t", small), record("t", &huge), record("t", small)]);
    assert_eq!(lines(&decoded), [r#"t v=1 o="y""#; 2]);
    assert_rejection(&decoded, "limit", &[]);
}

#[test]
fn a_hundred_thousand_keys_all_survive_whether_distinct_or_repeated() {
    let distinct = format!("{{{}}}", join((0..100_000).map(|n| format!("\"a_{n}\":{n}"))));
    let repeated = format!("{{{}}}", join((0..100_000).map(|n| format!("\"a\":{n}"))));
    let decoded =
        decode_all(&streams(""), &[record("t", &distinct), record("t", &repeated), record("t", r#"{"a":1}"#)]);
    let counts: Vec<_> = decoded.readings.iter().map(|reading| reading.values().len()).collect();
    assert_eq!(counts, [100_000, 100_000, 1]);
    assert_eq!(lines(&decoded)[2], "t a=1");
    assert_eq!(decoded.readings.collections.len(), 1);
}

#[test]
fn decoding_stops_after_the_message_that_passes_max_bytes() {
    for payload in [r#"{"a":1}"#, "{"] {
        let mut decoder = streams("").decoders()();
        let records = [record("t", payload); 1000];
        assert_eq!(decoder.decode(&records, 0).messages, 1);
        assert!((2..100).contains(&decoder.decode(&records, 2000).messages));
        assert_eq!(decoder.decode(&[], 0).messages, 0);
    }
}
