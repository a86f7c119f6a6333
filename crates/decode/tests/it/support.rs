use std::{collections::HashSet, sync::Arc};

use ropeway_core::{Attribute, Attributes, Decoded, Protocol, Record, Rejection, Time};
use ropeway_decode::Streams;

/// 2027-01-04T06:30:00Z.
pub const ARRIVAL: Time = Time::from_millis(1_799_044_200_000);

/// `config` is what follows `[streams]`.
pub fn streams(config: &str) -> Arc<Streams> {
    Arc::new(Streams::compile(&toml::from_str(config).unwrap(), &[]).unwrap())
}

/// One stream, `s`, with these settings.
pub fn stream(settings: &str) -> Arc<Streams> {
    streams(&format!("[s]\n{settings}"))
}

pub fn record<'a>(topic: &'a str, payload: &'a (impl AsRef<[u8]> + ?Sized)) -> Record<'a> {
    Record { arrival: ARRIVAL, topic: topic.as_bytes(), payload: payload.as_ref(), ..Record::default() }
}

/// Also checks what `Readings` promises of names.
pub fn decode_all(streams: &Arc<Streams>, records: &[Record<'_>]) -> Decoded {
    let decoded = streams.decoders()().decode(records, usize::MAX);
    assert_eq!(decoded.messages, records.len());
    for reading in decoded.readings.iter() {
        let mut seen = HashSet::from(["", "time", "device", "_id", "_ns"]);
        for (name, _) in reading.fields() {
            assert!(seen.insert(name) && !name.contains('\0'), "bad name {name:?}");
        }
    }
    decoded
}

/// Decodes one message on the topic `t`.
pub fn decode(settings: &str, payload: impl AsRef<[u8]>) -> Decoded {
    decode_all(&stream(settings), &[record("t", &payload)])
}

pub fn decode_kafka(settings: &str, topic: &str, attributes: &[Attribute<'_>], payload: &str) -> Decoded {
    let mut encoded = Vec::new();
    attributes.iter().for_each(|attribute| attribute.encode(&mut encoded));
    let record = Record { protocol: Protocol::Kafka, attributes: Attributes(&encoded), ..record(topic, payload) };
    decode_all(&stream(settings), &[record])
}

/// Each reading as `TIME DEVICE FIELDS`, without the time if that is the arrival.
pub fn lines(decoded: &Decoded) -> Vec<String> {
    let lines = decoded.readings.iter().map(|reading| {
        let fields = reading.fields().map(|(name, value)| {
            let mut json = Vec::new();
            value.write_json(&mut json).unwrap();
            format!(" {name}={}", String::from_utf8(json).unwrap())
        });
        let time = if reading.head.time == ARRIVAL { String::new() } else { format!("{} ", reading.head.time) };
        format!("{time}{}{}", reading.device(), fields.collect::<String>())
    });
    lines.collect()
}

#[track_caller]
pub fn assert_readings(decoded: &Decoded, expected: &[&str]) {
    assert_eq!(decoded.rejections, []);
    assert_eq!(lines(decoded), expected);
}

#[track_caller]
pub fn assert_decodes(settings: &str, payload: impl AsRef<[u8]>, expected: &[&str]) {
    assert_readings(&decode(settings, payload), expected);
}

#[track_caller]
pub fn assert_rejection(decoded: &Decoded, reason: &str, parts: &[u32]) {
    let [Rejection { reason: actual, parts: actual_parts, .. }] = &decoded.rejections[..] else {
        panic!("expected one rejection, got {:?}", decoded.rejections);
    };
    assert!(actual.contains(reason), "{actual:?} lacks {reason:?}");
    assert_eq!(actual_parts, parts);
}

#[track_caller]
pub fn assert_rejects(settings: &str, payload: impl AsRef<[u8]>, reason: &str) {
    let decoded = decode(settings, payload);
    assert_rejection(&decoded, reason, &[]);
    assert_eq!((decoded.readings.len(), decoded.readings.value_count(), decoded.mistyped), (0, 0, 0));
}

pub fn join(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(",")
}
