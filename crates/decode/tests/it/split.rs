use crate::support::*;

#[test]
fn outer_fields_and_time_go_to_each_element() {
    let settings = "topic = 'lift/{line}/all'\nsplit = 'cabins'\ndevice = '{line}/{id}'\ntime = 'ts'";
    let payload = r#"{"ts":1799040600000,"cabins":[{"id":7,"v":1},{"id":"x","ts":1799040601000,"wind":0}],"wind":3}"#;
    assert_readings(
        &decode_all(&stream(settings), &[record("lift/a/all", payload)]),
        &[
            r#"2027-01-04T05:30:00.000Z a/7 line="a" id=7 v=1 wind=3"#,
            r#"2027-01-04T05:30:01.000Z a/x line="a" id="x" wind=0 ts=1799040600000 wind_2=3"#,
        ],
    );
}

#[test]
fn one_bad_element_costs_that_element() {
    let payload = r#"{"data":{"cabins":[{"id":1},{"lost":1},7,{"id":[2]},{"id":""},{"id":5}]}}"#;
    let decoded = decode("split = 'data.cabins'\ndevice = '{id}'", payload);
    assert_eq!(lines(&decoded), ["1 id=1", "5 id=5"]);
    assert_rejection(
        &decoded,
        "4 of 6 elements failed; element 1: `device` needs {id}, which is missing",
        &[1, 2, 3, 4],
    );
    assert_eq!(decoded.readings.iter().map(|reading| reading.head.part).collect::<Vec<_>>(), [0, 5]);
    assert_eq!(decoded.readings.names.iter().collect::<Vec<_>>(), ["id"]);
}

#[test]
fn a_packet_that_gives_no_reading_fails_whole() {
    let settings = "split = 'cabins'\ndevice = '{id}'";
    assert_rejects(settings, r#"{"cabins":[{},{}]}"#, "2 of 2 elements failed");
    assert_rejects(settings, r#"{"cabins":[],"wind":3}"#, "`split` names `cabins`, which is empty");
    for payload in [r#"{"wind":3}"#, r#"{"cabins":3}"#, "ON"] {
        assert_rejects(settings, payload, "`split` names `cabins`, which is missing");
    }
}

#[test]
fn the_keys_of_an_object_are_devices() {
    let payload = r#"{"site":1,"cabins":{"c1":{"v":1},"c2":[{"v":2},{"v":3}],"c3":4}}"#;
    let expected = ["c1 v=1 site=1", "c2 v=2 site=1", "c2 v=3 site=1", "c3 value=4 site=1"];
    assert_decodes("split = 'cabins'", payload, &expected);

    let payload = r#"{"site":1,"cabins":{"c1":{"v":1}}}"#;
    assert_decodes("split = 'cabins'\ndevice = '{site}/{key}'", payload, &["1/c1 v=1 site=1"]);
    assert_decodes("split = 'cabins'\ndevice = '{site}'", payload, &[r#"1 v=1 site=1 key="c1""#]);
}

#[test]
fn the_top_level_can_be_split() {
    assert_decodes("split = '.'", r#"{"c1":{"v":1},"wind":3,"c2":{"v":2}}"#, &["c1 v=1 wind=3", "c2 v=2 wind=3"]);
    assert_decodes("split = '.'", r#"{"c1":1,"c2":2}"#, &["c1 value=1", "c2 value=2"]);
    assert_decodes("split = '.'", r#"[{"v":1},{"v":2}]"#, &["t v=1", "t v=2"]);
}

#[test]
fn each_packet_of_a_top_level_array_is_split() {
    let decoded = decode("split = 'l'", r#"[{"o":1,"l":[{"v":1},{"v":2}]},{"o":2},{"l":[{"v":3}]}]"#);
    assert_eq!(lines(&decoded), ["t v=1 o=1", "t v=2 o=1", "t v=3"]);
    assert_rejection(&decoded, "`split`", &[2]);
}
