use crate::support::*;

fn setting(format: &str, zone: &str) -> String {
    let zone = if zone.is_empty() { String::new() } else { format!(", zone = '{zone}'") };
    format!("time = {{ field = 'at.ts', format = '{format}'{zone} }}")
}

fn payload(time: &str) -> String {
    format!(r#"{{"at":{{"ts":{time}}},"v":1}}"#)
}

#[test]
fn every_form_is_exact_to_the_nanosecond() {
    for (format, zone, sent, expected) in [
        ("unix_s", "", "1799040600", "05:30:00.000"),
        ("unix_s", "", "1799040600.123456789", "05:30:00.123456789"),
        ("unix_s", "", r#""1799040600.1""#, "05:30:00.100"),
        ("unix_s", "", "1.799040600000000001e+09", "05:30:00.000000001"),
        ("unix_ms", "", "1799040600250", "05:30:00.250"),
        ("unix_ms", "", r#""1799040600250.5""#, "05:30:00.250500"),
        ("unix_us", "", "1799040600000001", "05:30:00.000001"),
        ("unix_ns", "", "1799040600000000001", "05:30:00.000000001"),
        ("rfc3339", "", r#""2027-01-04T06:30:00.1234567+01:00""#, "05:30:00.123456700"),
        ("rfc3339", "Asia/Shanghai", r#""2027-01-04T05:30:00Z""#, "05:30:00.000"),
        ("rfc3339", "Asia/Shanghai", r#""2027-01-04 13:30:00""#, "05:30:00.000"),
        ("%d.%m.%Y %H:%M:%S%.f", "-03:00", r#""04.01.2027 02:30:00.25""#, "05:30:00.250"),
        ("%Y%m%d%H%M%S", "UTC", "20270104053000", "05:30:00.000"),
        ("%d/%b/%Y:%H:%M:%S %z", "", r#""04/Jan/2027:07:30:00 +0200""#, "05:30:00.000"),
        ("%s", "", "1799040600", "05:30:00.000"),
    ] {
        assert_decodes(&setting(format, zone), payload(sent), &[&format!("2027-01-04T{expected}Z t v=1")]);
    }
}

#[test]
fn without_a_format_numbers_are_milliseconds_and_text_is_rfc_3339() {
    for sent in ["1799040600000", r#""2027-01-04T05:30:00Z""#] {
        assert_decodes("time = 'at_ts'", payload(sent), &["2027-01-04T05:30:00.000Z t v=1"]);
    }
}

#[test]
fn a_doubtful_time_is_rejected_naming_the_setting() {
    for (format, zone, sent, reason) in [
        ("unix_ms", "", "null", "is missing; check `time.field`"),
        ("unix_ms", "", r#""soon""#, "not a unix time; check `time.format`"),
        ("unix_ms", "", "true", "`time.format`"),
        ("unix_ms", "", "1799040600", r#"before 2000; it would fit `time.format = "unix_s"`"#),
        ("unix_s", "", "1799040600000", r#"past the message's arrival; it would fit `time.format = "unix_ms"`"#),
        ("unix_s", "", "946684799", "before 2000"),
        ("unix_s", "", "1799130601", "over a day past"),
        ("unix_s", "", "-9223372036854775808", "before 2000"),
        ("unix_s", "", "1e300", "`time.format`"),
        ("rfc3339", "", r#""9999-01-01T00:00:00Z""#, "over a day past"),
        ("rfc3339", "", r#""2027-01-04T05:30:00""#, "has no zone; set `time.zone`"),
        ("rfc3339", "UTC", r#""2027-02-30T05:30:00""#, "not an RFC 3339 time"),
        ("rfc3339", "Europe/Berlin", r#""2026-03-29T02:30:00""#, "never happens in `time.zone`"),
        ("rfc3339", "Europe/Berlin", r#""2026-10-25T02:30:00""#, "happens twice in `time.zone`"),
        ("%F %T", "", r#""2027-01-04 05:30:00""#, "`time.zone`"),
        ("%F %T", "UTC", r#""04.01.2027""#, "not a time of the form `%F %T`"),
    ] {
        assert_rejects(&setting(format, zone), payload(sent), reason);
    }
}

#[test]
fn the_bounds_follow_arrival_and_are_themselves_allowed() {
    let seconds = setting("unix_s", "");
    assert_decodes(&seconds, payload("946684800"), &["2000-01-01T00:00:00.000Z t v=1"]);
    assert_decodes(&seconds, payload("1799130600"), &["2027-01-05T06:30:00.000Z t v=1"]);
    let kept = format!("{seconds}\nkeep = '1d'");
    assert_decodes(&kept, payload("1798957800"), &["2027-01-03T06:30:00.000Z t v=1"]);
    assert_rejects(&kept, payload("1798957799"), "older than `keep`");
}

#[test]
fn only_the_field_used_as_time_is_left_out() {
    assert_decodes(
        "time = 'time'",
        r#"{"time":1799040600000,"time":7}"#,
        &["2027-01-04T05:30:00.000Z t payload_time=7"],
    );
}

#[test]
fn an_unused_timestamp_is_pointed_out() {
    let notes = |settings, payload| stream(settings).explain("s", &record("t", payload));
    for (payload, advice) in [
        (r#"{"v":1,"m":{"ts":1799040600}}"#, r#"time = { field = "m_ts", format = "unix_s" }"#),
        (r#"{"time":"2027-01-04T05:30:00Z"}"#, r#"time = { field = "time", format = "rfc3339" }"#),
        (r#"{"Time":"2027-01-04T05:30:00"}"#, "zone = "),
    ] {
        assert!(notes("", payload)[0].contains(advice), "{:?}", notes("", payload));
    }
    assert_eq!(notes("", r#"{"counter":1799040600,"time":12}"#), [""; 0]);
    assert_eq!(notes("time = 'ts'", r#"{"ts":1799040600000,"sent_at":1799040600000}"#), [""; 0]);
}
