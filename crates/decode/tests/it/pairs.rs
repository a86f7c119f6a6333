use crate::support::*;

const KEPWARE: &str = "pairs = { list = 'values', name = 'id', value = 'v', time = 't', good = 'q', pattern = '{channel}.{device}.{field}' }";

fn tags(tags: &[(&str, &str, &str, u64)]) -> String {
    let tags = tags.iter().map(|(id, v, q, t)| format!(r#"{{"id":"{id}","v":{v},"q":{q},"t":{t}}}"#));
    format!(r#"{{"values":[{}]}}"#, join(tags))
}

const T: u64 = 1_799_044_200_000;

#[test]
fn tags_make_one_reading_for_each_device_and_time() {
    let payload = tags(&[
        ("c.d1.a", "1", "true", T),
        ("c.d2.a", "2", "true", T),
        ("c.d1.a", "3", "true", T + 1),
        ("c.d1.group.b", r#"{"x":4}"#, "true", T),
        ("c.d1.a", "5", "true", T),
        ("e.d1.time", "6", "true", T),
    ]);
    let expected = [
        r#"d1 channel="c" a=1 group.b={"x":4} a_2=5"#,
        r#"2027-01-04T06:30:00.001Z d1 channel="c" a=3"#,
        r#"d2 channel="c" a=2"#,
        r#"d1 channel="e" payload_time=6"#,
    ];
    assert_decodes(KEPWARE, payload, &expected);
}

#[test]
fn a_value_of_bad_or_unknown_quality_is_never_stored_as_good() {
    for good in ["true", "1", "192", r#""Good""#] {
        assert_decodes(KEPWARE, tags(&[("c.d.a", "1", good, T)]), &[r#"d channel="c" a=1"#]);
    }
    for bad in ["false", "0", "64", r#""false""#, r#""Uncertain""#] {
        let expected = format!(r#"d channel="c" a_bad=1 a_quality={bad}"#);
        assert_decodes(KEPWARE, tags(&[("c.d.a", "1", bad, T)]), &[&expected]);
    }
    assert_decodes(KEPWARE, tags(&[("c.d.a", "1", "null", T)]), &[r#"d channel="c" a_bad=1"#]);
    assert_decodes(
        "pairs = { list = '.', name = 'n', value = 'v', bad = 'error' }",
        r#"[{"n":"a","v":1,"error":0},{"n":"b","v":2,"error":9},{"n":"c","v":3,"unit":"V"}]"#,
        &[r#"t a=1 a_error=0 b_bad=2 b_error=9 c=3 c_unit="V""#],
    );
}

#[test]
fn one_bad_tag_costs_that_tag() {
    let payload = tags(&[("c.d.a", "1", "true", T), ("_System", "2", "true", T), ("c.d.b", "3", "true", 0)]);
    let decoded = decode(KEPWARE, payload.replace("]}", r#",4,{"v":5},{"id":"c.d.e","v":6,"q":true}]}"#));
    assert_eq!(lines(&decoded), [r#"d channel="c" a=1"#]);
    assert_rejection(&decoded, r#"the tag "_System" does not match `pairs.pattern`"#, &[1, 2, 3, 4, 5]);
}

#[test]
fn every_tag_of_a_failed_reading_is_reported() {
    let decoded =
        decode(KEPWARE, tags(&[("c..a", "1", "true", T), ("c.d.a", "2", "true", T), ("c..b", "3", "true", T)]));
    assert_eq!(lines(&decoded), [r#"d channel="c" a=2"#]);
    assert_rejection(&decoded, "the device's name is empty", &[0, 2]);
}

#[test]
fn a_tag_without_a_time_takes_the_message_time() {
    assert_decodes(
        "time = { field = 'ts', format = 'unix_s' }\npairs = { list = 'tags', value = 'v', time = 't' }",
        r#"{"ts":1799040600,"tags":{"ts":{"v":1},"b":2,"c":{"v":3,"t":1799040601}}}"#,
        &["2027-01-04T05:30:00.000Z t ts=1 b=2", "2027-01-04T05:30:01.000Z t c=3 ts=1799040600"],
    );
}

#[test]
fn tags_are_chosen_renamed_and_typed_like_other_fields() {
    let settings = format!("{KEPWARE}\nonly = ['b']\nfields = [{{ from = 'a', name = 'amps', type = 'float' }}]");
    let payload = tags(&[("c.d.a", r#""1.5""#, "true", T), ("c.d.b", "2", "false", T), ("c.d.c", "3", "true", T)]);
    assert_decodes(&settings, payload, &[r#"d channel="c" amps=1.5 b_bad=2 b_quality=false"#]);
}
