//! The configs in `examples/gateways`, on their own samples and on real payloads.

use std::{collections::BTreeSet, fs, path::PathBuf, sync::Arc};

use indexmap::IndexMap;
use ropeway_decode::{StreamConfig, Streams};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::{oracle::assert_keeps_every_value, support::*};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Example {
    streams: IndexMap<String, StreamConfig>,
}

fn path(from_root: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../..").join(from_root)
}

fn read(from_root: &str) -> String {
    fs::read_to_string(path(from_root)).unwrap_or_else(|error| panic!("{from_root}: {error}"))
}

fn example(name: &str) -> Arc<Streams> {
    let example: Example = toml::from_str(&read(&format!("examples/gateways/{name}.toml"))).unwrap();
    Arc::new(Streams::compile(&example.streams, &[]).unwrap())
}

/// Each example, with a topic and the readings of its sample.
const SAMPLES: &[(&str, &str, &[&str])] = &[
    (
        "chirpstack",
        "application/1/device/00000000000000a1/event/up",
        &[
            r#"2026-12-14T06:30:00.000Z 00000000000000a1 name="mast 3" fCnt=88 fPort=2 data="AHs=" wind=12.3 rxInfo=[{"rssi":-97,"snr":6.5}]"#,
        ],
    ),
    (
        "ems-esp",
        "boiler_data",
        &[r#"boiler outdoorTemp=-4.5 curFlowTemp=52.0 sysPress_text="?" curBurnPow=35 burnGas=true ServiceCode="-H""#],
    ),
    (
        "kepware",
        "iotgateway",
        &[
            r#"2026-12-14T06:30:00.250Z Lift.Brake channel="Lift" Pressure_bad=0 Pressure_quality=false timestamp=1797229801000"#,
            r#"2026-12-14T06:30:00.250Z Lift.Drive channel="Lift" Speed=5.5 Motor.Amps=212 timestamp=1797229801000"#,
            r#"2026-12-14T06:30:00.750Z Lift.Drive channel="Lift" Speed=5.4 timestamp=1797229801000"#,
        ],
    ),
    (
        "neuron-tags",
        "/neuron/mqtt",
        &[r#"2026-12-14T06:30:00.000Z crusher rpm=740 oil_error=3002 node="crusher" group="fast""#],
    ),
    (
        "neuron-values",
        "/neuron/mqtt",
        &[r#"2026-12-14T06:30:00.000Z crusher node="crusher" group="fast" rpm=740 errors_oil=3002"#],
    ),
    (
        "opcua-pubsub",
        "opcua/json/data/plc/tanks",
        &[
            r#"2026-12-14T06:30:00.123456700Z plc/4 publisher="plc" group="tanks" Level=71.5 Flow_bad=3 Flow_StatusCode={"Symbol":"Uncertain","Code":1073741824} DataSetWriterId=4 Timestamp="2026-12-14T06:30:01Z" MessageId="9""#,
        ],
    ),
    ("senml", "senml/t5", &[r#"t5 bn="tower-5:" name="wind" unit="m/s" value=8.5"#, r#"t5 name="iced" vb=true"#]),
    ("shelly", "shellies/em3/emeter/0/power", &[r#"em3 phase=0 quantity="power" value=1480.0"#]),
    (
        "tasmota",
        "tele/heater/SENSOR",
        &["2026-12-14T06:30:00.000Z heater ENERGY_Total=41.207 ENERGY_Power=612 ENERGY_Factor=0.93 ENERGY_Voltage=231"],
    ),
    (
        "teltonika",
        "teltonika/35001/data",
        &[r#"2026-12-14T06:30:00.000Z 35001 latlng="46.500000,11.350000" sp=18 ignition=true supply_mv=24310 21=3"#],
    ),
    (
        "things-stack",
        "v3/slopes@ttn/devices/snow-2/up",
        &[
            r#"2026-12-14T06:30:00.123456789Z snow-2 application="slopes@ttn" f_port=2 f_cnt=88 frm_payload="AI4=" depth_cm=142"#,
        ],
    ),
    (
        "thingsboard",
        "v1/gateway/telemetry",
        &[
            "2026-12-14T06:30:00.000Z Pump 1 flow=12.5",
            "2026-12-14T06:30:01.000Z Pump 1 flow=12.75",
            r#"2026-12-14T06:30:00.000Z Pump 2 flow=0 fault="dry""#,
        ],
    ),
    (
        "zigbee2mqtt",
        "zigbee2mqtt/Top station",
        &["Top station battery=84 humidity=61.5 linkquality=118 temperature=-3.25"],
    ),
];

#[test]
fn every_example_decodes_its_sample() {
    for (name, topic, expected) in SAMPLES {
        let sample = read(&format!("examples/gateways/samples/{name}.json"));
        assert_readings(&decode_all(&example(name), &[record(topic, &sample)]), expected);
    }
    let files = fs::read_dir(path("examples/gateways")).unwrap().map(|entry| entry.unwrap().file_name());
    let shipped: BTreeSet<_> =
        files.filter_map(|file| Some(file.to_str()?.strip_suffix(".toml")?.to_owned())).collect();
    assert_eq!(shipped, SAMPLES.iter().map(|(name, ..)| name.to_string()).collect());
}

/// Each real payload's file name, topic and text.
fn real_payloads() -> Vec<(String, String, String)> {
    let index = read("../shared/data/json/index.jsonl");
    let payloads = index.lines().map(|line| {
        let entry: Json = serde_json::from_str(line).unwrap();
        let [file, topic] = ["file", "topic"].map(|key| entry[key].as_str().unwrap().to_owned());
        let payload = read(&format!("../shared/data/json/{file}"));
        (file, topic, payload)
    });
    let payloads: Vec<_> = payloads.collect();
    assert!(!payloads.is_empty());
    payloads
}

#[test]
#[ignore = "needs ../shared/data: run cargo xtask test"]
fn shared_data_comes_back_whole_with_no_config() {
    for (_, topic, payload) in real_payloads() {
        let decoded = decode_all(&streams(""), &[record(&topic, &payload)]);
        assert_keeps_every_value(&serde_json::from_str(&payload).unwrap(), &decoded);
        assert!(decoded.readings.iter().all(|reading| reading.device() == topic && reading.head.time == ARRIVAL));
    }
}

#[test]
#[ignore = "needs ../shared/data: run cargo xtask test"]
fn shared_data_has_its_devices_and_times_with_the_example_configs() {
    // The file, its example, how many readings it gives, how the first one starts, and a field of that one.
    let expected = [
        ("tasmota_energy", "tasmota", 1, "2021-10-03T09:05:21.000Z plug1 ", "ENERGY_Power=143"),
        ("tasmota_pzem", "tasmota", 1, "2018-10-26T10:50:09.000Z medidor1000 ", "ENERGY_Factor=0.0"),
        ("kepware_iot_gateway", "kepware", 1, "2020-07-02T14:04:31.342Z Channel1.Device1 ", "Tag1=1121"),
        ("zigbee2mqtt_climate", "zigbee2mqtt", 1, "Temperatur Wohnung ", "temperature=21.58"),
        ("emsesp_boiler", "ems-esp", 1, "boiler ", "outdoorTemp=19.6"),
        ("shelly_3em_bare_value", "shelly", 1, "shellyem3-123456789 ", "value=-2.23"),
        ("shelly_pro3em_em", "shelly", 1, "shellypro3em-aabbccddeeff ", "a_freq=50.0"),
        ("neuron_values", "neuron-values", 1, "2022-04-15T07:06:28.943Z modbus ", "tag0=123"),
        ("neuron_tags", "neuron-tags", 1, "2022-03-17T06:09:49.075Z modbus ", "tag1_error=2014"),
        ("thingsboard_gateway", "thingsboard", 3, "2017-01-01T00:00:00.000Z Device A ", "humidity=80"),
        ("teltonika_codec_json", "teltonika", 1, "2023-11-02T10:59:36.030Z 350000000000001 ", "supply_mv=11922"),
        (
            "opcua_pubsub_deltaframe",
            "opcua-pubsub",
            5,
            "2022-03-18T12:55:20.840935300Z publisher1/1 ",
            "BadFastUInt1_StatusCode=",
        ),
        ("chirpstack_dl_atm22", "chirpstack", 1, "2024-11-10T12:51:50.000Z 0000000000000002 ", "fCnt=20"),
        ("ttn_dl_pyr", "things-stack", 1, "2020-02-06T09:46:05.447941836Z 03022 ", "f_cnt=101"),
        ("senml_multiple_measurements", "senml", 13, "dev1 ", "value=20"),
        ("senml_data_types", "senml", 4, "dev1 ", "value=23.1"),
    ];
    for (file, topic, payload) in real_payloads() {
        let (_, name, count, start, field) =
            expected.iter().find(|row| file == format!("{}.json", row.0)).expect(&file);
        let decoded = decode_all(&example(name), &[record(&topic, &payload)]);
        assert_eq!((&decoded.rejections[..], decoded.readings.len(), decoded.mistyped), (&[][..], *count, 0), "{file}");
        let first = &lines(&decoded)[0];
        assert!(first.starts_with(start) && first.contains(&format!(" {field}")), "{first}");
    }
}
