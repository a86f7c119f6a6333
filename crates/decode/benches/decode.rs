//! Decoding on one core, beside `serde_json` parsing the same payloads into a `Value` and doing nothing with it.
//!
//! `cargo bench -p ropeway-decode`

use std::{
    hint::black_box,
    sync::Arc,
    time::{Duration, Instant},
};

use ropeway_core::{Record, Time};
use ropeway_decode::Streams;

const NOW_MS: u64 = 1_799_044_200_000;
const DEVICES: usize = 10_000;
/// The engine hands over chunks of one of 32 partitions.
const PARTITIONS: usize = 32;
const CHUNK_BYTES: usize = 225_000;
const FIELDS: [&str; 10] = ["speed", "temp", "wind", "load", "volt", "amp", "tilt", "pos", "door", "rssi"];
const TIME: &str = "time = { field = 'ts', format = 'unix_ms' }";

/// The allocator that ropeway runs with.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    let lift = format!("[lift]\ntopic = 'lift/{{line}}/{{device}}'\n{TIME}");
    let topic = |device: usize| format!("lift/l{}/g{device}", device % 8);
    let standard = || format!("{{\"ts\":{NOW_MS},{}}}", numbers(FIELDS));
    println!("{:<24}{:>8}{:>12}{:>10}{:>12}{:>8}", "load", "bytes", "ns/message", "ns/value", "serde_json", "ratio");

    measure("standard", &lift, |device| (topic(device), standard()));
    measure("no config", "", |device| (topic(device), standard()));
    measure("ragged: 10 of 40 keys", &lift, |device| {
        let mut keys: Vec<_> = (0..40).map(|key| format!("{}{key}", FIELDS[key % 10])).collect();
        fastrand::shuffle(&mut keys);
        (topic(device), format!("{{\"ts\":{NOW_MS},{}}}", numbers(&keys[..10])))
    });
    measure("500 fields", &lift, |device| {
        (topic(device), format!("{{\"ts\":{NOW_MS},{}}}", numbers((0..500).map(|key| format!("tag{key}")))))
    });
    measure("nested, RFC 3339", &lift.replace("unix_ms", "rfc3339"), |device| {
        let (drive, cabin) = (numbers(&FIELDS[..5]), numbers(&FIELDS[5..]));
        let rest = format!(r#""drive":{{{drive}}},"cabin":{{{cabin}}},"mode":"auto","alarms":[1,2]"#);
        (topic(device), format!(r#"{{"ts":"2027-01-04T06:30:00.250Z",{rest}}}"#))
    });
    let packets = format!("[lift]\ntopic = 'lift/{{line}}/+'\nsplit = 'cabins'\ndevice = '{{line}}/{{id}}'\n{TIME}");
    measure("split: 120 cabins", &packets, |device| {
        let cabins = join((0..120).map(|id| format!("{{\"id\":{id},{}}}", numbers(FIELDS))));
        (topic(device), format!("{{\"ts\":{NOW_MS},\"cabins\":[{cabins}]}}"))
    });
    let pairs = "[kepware]\npairs = { list = 'values', name = 'id', value = 'v', time = 't', good = 'q', \
                 pattern = '{channel}.{device}.{field}' }";
    measure("pairs: 100 tags", pairs, |_| {
        let tag = |tag: usize| {
            format!(r#"{{"id":"Line.Plc{}.{}",{},"q":true,"t":{NOW_MS}}}"#, tag / 10, FIELDS[tag % 10], numbers(["v"]))
        };
        ("iotgateway".to_owned(), format!("{{\"timestamp\":{NOW_MS},\"values\":[{}]}}", join((0..100).map(tag))))
    });
    let many: String = (0..1200).map(|site| format!("[s{site}]\ntopic = 'iot/f{site}/{{device}}'\n{TIME}\n")).collect();
    measure("1,200 streams", &many, |device| (format!("iot/f{}/g{device}", device % 1200), standard()));
    let templated = format!("[iot]\ntopic = 'iot/{{site}}/{{device}}'\ncollection = 'iot_{{site}}'\n{TIME}");
    measure("1,200 collections", &templated, |device| (format!("iot/f{}/g{device}", device % 1200), standard()));
}

fn measure(name: &str, config: &str, message: impl Fn(usize) -> (String, String)) {
    fastrand::seed(1);
    let per_chunk = CHUNK_BYTES / message(0).1.len();
    let device = |index: usize| index % per_chunk * PARTITIONS % (DEVICES - DEVICES % PARTITIONS) + index / per_chunk;
    let messages: Vec<_> = (0..per_chunk * PARTITIONS).map(|index| message(device(index))).collect();
    let arrival = Time::from_millis(NOW_MS as i64 + 1000);
    let records: Vec<_> = messages
        .iter()
        .map(|(topic, payload)| Record {
            topic: topic.as_bytes(),
            payload: payload.as_bytes(),
            arrival,
            ..Record::default()
        })
        .collect();

    let mut decoder = Arc::new(Streams::compile(&toml::from_str(config).unwrap(), &[]).unwrap()).decoders()();
    let mut values = 0;
    let ours = median_pass(|| {
        values = 0;
        for chunk in records.chunks(per_chunk) {
            let decoded = decoder.decode(chunk, usize::MAX);
            assert_eq!((decoded.messages, decoded.rejections.first()), (chunk.len(), None));
            values += decoded.readings.value_count();
        }
    });
    let theirs = median_pass(|| {
        for record in &records {
            black_box(serde_json::from_slice::<serde_json::Value>(record.payload).unwrap());
        }
    });
    let count = records.len() as f64;
    let bytes = records.iter().map(|record| record.payload.len()).sum::<usize>() / records.len();
    let (per_value, ratio) = (ours / values as f64, theirs / ours);
    println!("{name:<24}{bytes:>8}{:>12.0}{per_value:>10.1}{:>12.0}{ratio:>7.1}x", ours / count, theirs / count);
}

/// In nanoseconds.
fn median_pass(mut pass: impl FnMut()) -> f64 {
    let (start, mut passes) = (Instant::now(), Vec::new());
    while start.elapsed() < Duration::from_millis(500) {
        let start = Instant::now();
        pass();
        passes.push(start.elapsed());
    }
    passes.sort();
    passes[passes.len() / 2].as_nanos() as f64
}

/// Object members with random values: seven decimals to three integers.
fn numbers(keys: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    join(keys.into_iter().enumerate().map(|(index, key)| match index % 10 {
        0..7 => format!("\"{}\":{:.2}", key.as_ref(), fastrand::f64() * 300.0 - 30.0),
        _ => format!("\"{}\":{}", key.as_ref(), fastrand::u32(..20_000)),
    }))
}

fn join(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(",")
}
