use ropeway_core::Value;

use crate::support::*;

#[test]
fn nested_keys_join_arrays_stay_and_null_is_absent() {
    assert_decodes(
        "",
        r#"{"a":{"b":{"c":1},"d":[1, {"e": "x \" y"} ]},"n":null,"o":{},"温度":-2.5,"s":"\u00e9\n","z":"007"}"#,
        &[r#"t a_b_c=1 a_d=[1,{"e":"x \" y"}] 温度=-2.5 s="é\n" z="007""#],
    );
}

#[test]
fn a_bare_nan_costs_only_its_own_value() {
    let spellings = "nan NaN -nan NAN inf -inf +Inf Infinity -Infinity -nan(ind) 1.#INF -1.#IND00 1.#QNAN";
    for nan in spellings.split(' ') {
        let odd = format!(r#"{{"bearing":{nan},"motor":58.25,"note":"nan","list":[1, {nan}, "{nan}"],"end":{nan}}}"#);
        let decoded = decode_all(&streams(""), &[record("t", &odd), record("t", nan), record("t", r#"{"bearing":7}"#)]);
        assert_readings(&decoded, &[&format!(r#"t motor=58.25 note="nan" list=[1,null,"{nan}"]"#), "t", "t bearing=7"]);
    }
}

#[test]
fn a_bare_value_is_called_value() {
    for (payload, value) in [
        ("21.5", "21.5"),
        (" -3\r\n", "-3"),
        ("true", "true"),
        ("\"ON\"", "\"ON\""),
        ("ON", "\"ON\""),
        ("007", "\"007\""),
        ("info", "\"info\""),
        ("21.5 °C [ok]", "\"21.5 °C [ok]\""),
        ("[1, 2]", "[1,2]"),
        ("[]", "[]"),
    ] {
        assert_decodes("", payload, &[&format!("t value={value}")]);
    }
}

#[test]
fn a_top_level_array_gives_a_reading_for_each_object() {
    assert_decodes("", r#"[{"a":1},{"b":2}]"#, &["t a=1", "t b=2"]);
    let mixed = decode("", r#"[{"a":1},5,{"b":2}]"#);
    assert_eq!(lines(&mixed), ["t a=1", "t b=2"]);
    assert_rejection(&mixed, "element 1: not an object", &[1]);
}

#[test]
fn a_byte_order_mark_and_trailing_nuls_are_ignored() {
    assert_decodes("", "\u{feff}{\"a\":1}\n\0\0", &["t a=1"]);
    assert_decodes("", "\u{feff}ON\0", &["t value=\"ON\""]);
}

#[test]
fn integers_of_any_size_stay_exact() {
    let payload = r#"[{"v":9223372036854775807},{"v":-9223372036854775808},{"v":9007199254740993},
        {"v":18446744073709551615},{"v":-123456789012345678901234567890},{"v":[18446744073709551617]},
        {"v":1e999},{"v":[-1e999]}]"#;
    let decoded = decode("", payload);
    let values: Vec<_> = decoded.readings.iter().flat_map(|reading| reading.values()).map(|(_, value)| value).collect();
    let expected = [
        Value::Int(i64::MAX),
        Value::Int(i64::MIN),
        Value::Int(9_007_199_254_740_993),
        Value::Json("18446744073709551615"),
        Value::Json("-123456789012345678901234567890"),
        Value::Json("[18446744073709551617]"),
        Value::Text("1e999"),
        Value::Json(r#"["-1e999"]"#),
    ];
    assert_eq!(values, expected);
}

#[test]
fn broken_payloads_are_rejected_with_the_place() {
    for (payload, reason) in [
        (&b""[..], "empty"),
        (b"\xef\xbb\xbf \0", "empty"),
        (b"{\"a\":\"\xff\"}", "0xff at line 1 column 7 (byte 6)"),
        (b"{\"a\":1,\n\"b\":", "line 2"),
        (b"\xef\xbb\xbf{\"a\":nan,\"b\":x}", "(byte 16)"),
        (b"{\"a\":1}{\"a\":2}", "trailing characters"),
        (b"{\"a\":nano}", "invalid JSON"),
        (b"{\"a\":12345678901234567890123.}", "invalid JSON"),
        (b"5,\"b\":2", "invalid JSON"),
        (b"2,3]", "invalid JSON"),
        (b"\x01\x03\x02", "invalid JSON"),
    ] {
        assert_rejects("", payload, reason);
    }
}

#[test]
fn no_truncation_of_a_message_passes_as_a_value() {
    let payload = r#"{"a":[1,{"b":"é"}],"c":nan,"d":true}"#.as_bytes();
    for length in 1..payload.len() {
        assert_rejects("", &payload[..length], "byte");
        assert_rejects("", &payload[length..], "byte");
    }
}

#[test]
fn without_flattening_objects_stay_whole_and_settings_still_reach_inside() {
    assert_decodes(
        "flatten = false\ntime = 'meta.ts'\ndevice = '{meta.id}'",
        r#"{"meta":{"id":"g7", "ts":1799044100000},"drive":{"a":{"b":nan}},"empty":{},"n":1}"#,
        &[r#"2027-01-04T06:28:20.000Z g7 meta={"id":"g7","ts":1799044100000} drive={"a":{"b":null}} empty={} n=1"#],
    );
    assert_decodes(
        "flatten = false\nsplit = 'data.list'",
        r#"{"data":{"site":{"x":1},"list":[{"a":{"b":2}}]}}"#,
        &[r#"t a={"b":2} data_site={"x":1}"#],
    );
}
