use crate::support::*;

#[test]
fn reserved_names_are_prefixed() {
    assert_decodes(
        "",
        r#"{"time":1,"device":2,"_id":3,"_ns":4,"payload_time":5,"Time":6}"#,
        &["t payload_time=1 payload_device=2 payload__id=3 payload__ns=4 Time=6 payload_time_2=5"],
    );
}

#[test]
fn no_clash_loses_a_value() {
    assert_decodes("", r#"{"a":1,"a":2,"a_2":3,"a":4,"A":5}"#, &["t a=1 a_2=3 A=5 a_3=2 a_4=4"]);
    assert_decodes("", r#"{"a":{"b":1},"a_b":2,"a.b":3}"#, &["t a_b=1 a.b=3 a_b_2=2"]);
    assert_decodes("", r#"{"":1,"_":2,"a\u0000b":3,"o":{"":4}}"#, &["t _=1 a␀b=3 o__=4 __2=2"]);
}

#[test]
fn captures_become_fields_and_keep_their_names() {
    let message = [record("lift/a/g7", r#"{"line":"b"}"#)];
    let decode = |settings| decode_all(&stream(&format!("topic = 'lift/{{line}}/{{device}}'\n{settings}")), &message);
    assert_readings(&decode(""), &[r#"g7 line="a" payload_line="b""#]);
    assert_readings(&decode("device = '{line}/{device}'"), &[r#"a/g7 line="a" payload_line="b""#]);
    assert_readings(&decode("device = '{line}'"), &[r#"a line="a" topic_device="g7" payload_line="b""#]);
}

#[test]
fn fields_may_come_go_and_change_type() {
    let payloads = [r#"{"a":1,"b":2}"#, r#"{"b":"x"}"#, r#"{"a":{"b":true},"c":1.5}"#, r#"{"b":1,"a":[2]}"#];
    let decoded = decode_all(&streams(""), &payloads.map(|payload| record("t", payload)));
    assert_readings(&decoded, &["t a=1 b=2", "t b=\"x\"", "t a_b=true c=1.5", "t b=1 a=[2]"]);
}

#[test]
fn fields_are_chosen_and_renamed() {
    let payload = r#"{"id":"g7","E":{"P":1,"V":2},"debug":{"x":3},"n":4}"#;
    assert_decodes("only = ['E']\nomit = ['E.V']\ndevice = '{id}'", payload, &["g7 E_P=1"]);
    assert_decodes("omit = ['debug', 'id']", payload, &["t E_P=1 E_V=2 n=4"]);
    assert_decodes("only = ['n']\nfields = [{ from = 'E_P', name = 'power' }]", payload, &["t power=1 n=4"]);
    assert_decodes("only = ['n']\nfields = [{ from = 'E', name = '' }]", payload, &["t P=1 V=2 n=4"]);
    assert_decodes("only = ['n']\nfields = [{ from = 'E.V', name = 'n' }]", payload, &["t n=2 n_2=4"]);
    assert_decodes("fields = [{ from = 'time', name = 'uptime' }]", r#"{"time":9}"#, &["t uptime=9"]);
}

#[test]
fn a_value_that_does_not_fit_its_type_is_kept_as_text_and_counted() {
    for (declared, sent, stored) in [
        ("int", r#"" 047""#, "v=47"),
        ("int", "4.0e1", "v=40"),
        ("int", r#""9007199254740993.0""#, "v=9007199254740993"),
        ("int", r#""18446744073709551615""#, "v=18446744073709551615"),
        ("int", "4.5", r#"v_text="4.5""#),
        ("int", r#""""#, r#"v_text="""#),
        ("int", r#"{"a": 1}"#, r#"v_text="{\"a\":1}""#),
        ("float", r#""19.6""#, "v=19.6"),
        ("float", "3", "v=3.0"),
        ("float", "9007199254740993", r#"v_text="9007199254740993""#),
        ("float", r#""nan""#, r#"v_text="nan""#),
        ("bool", r#""OFF""#, "v=false"),
        ("bool", "1", "v=true"),
        ("bool", "2", r#"v_text="2""#),
        ("text", "1.50", r#"v="1.50""#),
    ] {
        let decoded = decode(&format!("fields = [{{ name = 'v', type = '{declared}' }}]"), format!("{{\"v\":{sent}}}"));
        assert_readings(&decoded, &[&format!("t {stored}")]);
        assert_eq!(decoded.mistyped, u64::from(stored.starts_with("v_text")));
    }
}
