//! Log records as Kafka records.
//!
//! A mirrored Kafka record keeps its key, value, headers and timestamp. Any other has its topic as the key, its payload
//! as the value and its arrival as the timestamp. The rest goes in headers:
//!
//! ```text
//! ropeway.message     KAFKA_TOPIC PROTOCOL QOS RETAIN KIND ARRIVAL_NS     ropeway mqtt 1 0 message 1799044200250000000
//! ropeway.attributes  the record's other attributes, if any, as `Attribute::encode` writes them
//! ropeway.origin      KAFKA_TOPIC SEQUENCE PRODUCER
//! ```
//!
//! Stream processors copy headers onto the records that they derive. A header therefore names the Kafka topic that it
//! was written to, and is an ordinary header anywhere else: a derived record must not be taken for a repeat.

use std::io::Write;

use ropeway_core::{Attribute, Attributes, Offset, Origin, Protocol, Record, RecordKind, Time};

use crate::ffi::Fetched;

const MESSAGE: &[u8] = b"ropeway.message";
const ATTRIBUTES: &[u8] = b"ropeway.attributes";
const ORIGIN: &[u8] = b"ropeway.origin";

const PROTOCOLS: [(Protocol, &str); 4] =
    [(Protocol::Mqtt, "mqtt"), (Protocol::Kafka, "kafka"), (Protocol::Amqp, "amqp"), (Protocol::Http, "http")];
const KINDS: [(RecordKind, &str); 3] =
    [(RecordKind::Message, "message"), (RecordKind::Control, "control"), (RecordKind::Tombstone, "tombstone")];

/// Lengths, offset and time of a record in a Kafka batch, and the lengths of a header, at their usual sizes.
const RECORD_OVERHEAD: usize = 10;
const HEADER_OVERHEAD: usize = 2;

pub type Header<'a> = (&'a [u8], Option<&'a [u8]>);

/// Turns records into Kafka's parts, reusing its buffers.
#[derive(Default)]
pub struct Encoder {
    message: Vec<u8>,
    attributes: Vec<u8>,
    origin: Vec<u8>,
}

pub struct Outgoing<'a> {
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub timestamp: i64,
    /// Holds the headers that a mirrored record came with.
    own: Attributes<'a>,
    encoder: &'a Encoder,
}

impl Encoder {
    pub fn encode<'a>(&'a mut self, record: &Record<'a>, kafka_topic: &str) -> Outgoing<'a> {
        let plain = record.protocol == Protocol::Kafka && record.topic == kafka_topic.as_bytes();
        [&mut self.message, &mut self.attributes, &mut self.origin].into_iter().for_each(Vec::clear);
        for attribute in record.attributes {
            match attribute {
                Attribute::Origin(Origin { producer, sequence }) => {
                    write!(self.origin, "{kafka_topic} {sequence} {producer}").expect("a vector takes every write");
                }
                other if !plain => other.encode(&mut self.attributes),
                _ => {}
            }
        }
        if !plain {
            let (protocol, kind) = (word(&PROTOCOLS, record.protocol), word(&KINDS, record.kind));
            let (qos, retain, arrival) = (record.qos, u8::from(record.retain), record.arrival.0);
            write!(self.message, "{kafka_topic} {protocol} {qos} {retain} {kind} {arrival}")
                .expect("a vector takes every write");
        }
        Outgoing {
            key: if plain { record.attributes.key() } else { Some(record.topic) },
            value: (record.kind != RecordKind::Tombstone).then_some(record.payload),
            // librdkafka takes 0 to mean now.
            timestamp: record.arrival.millis().max(1),
            own: if plain { record.attributes } else { Attributes::default() },
            encoder: self,
        }
    }
}

impl<'a> Outgoing<'a> {
    pub fn headers(&self) -> impl Iterator<Item = Header<'a>> + use<'a> {
        let own = self.own.filter_map(|attribute| match attribute {
            Attribute::Header { name, value } => Some((name, value)),
            _ => None,
        });
        let Encoder { message, attributes, origin } = self.encoder;
        let added = [(ORIGIN, origin), (MESSAGE, message), (ATTRIBUTES, attributes)];
        own.chain(added.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| (name, Some(&**value))))
    }

    pub fn size(&self) -> usize {
        size(self.key, self.value, self.headers())
    }
}

/// About what a record takes in Kafka before compression.
pub fn size<'a>(key: Option<&[u8]>, value: Option<&[u8]>, headers: impl Iterator<Item = Header<'a>>) -> usize {
    let length = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len);
    let headers: usize = headers.map(|(name, value)| HEADER_OVERHEAD + name.len() + length(value)).sum();
    RECORD_OVERHEAD + length(key) + length(value) + headers
}

pub fn arrival(fetched: &Fetched<'_>) -> Time {
    fetched.timestamp().map_or_else(Time::now, Time::from_millis)
}

/// The log record for a Kafka record of `kafka_topic`. Its attributes are written to `attributes`.
#[inline]
pub fn decode<'a>(fetched: &Fetched<'a>, kafka_topic: &'a str, attributes: &'a mut Vec<u8>) -> Record<'a> {
    let (key, value) = (fetched.key(), fetched.value());
    let mut wrapped = None;
    attributes.clear();
    for (name, value) in fetched.headers() {
        let fields = || str::from_utf8(value?).ok()?.strip_prefix(kafka_topic)?.strip_prefix(' ');
        if name == MESSAGE
            && let Some(record) = fields().and_then(|fields| parse_message(fields, key?))
        {
            wrapped = Some(record);
        } else if name == ORIGIN
            && let Some(origin) = fields().and_then(parse_origin)
        {
            Attribute::Origin(origin).encode(attributes);
        } else if name == ATTRIBUTES && wrapped.is_some() {
            Attributes(value.unwrap_or_default()).for_each(|attribute| attribute.encode(attributes));
        } else {
            Attribute::Header { name, value }.encode(attributes);
        }
    }
    if let epoch @ 1.. = fetched.leader_epoch() {
        Attribute::LeaderEpoch(epoch).encode(attributes);
    }
    let record = wrapped.unwrap_or_else(|| {
        key.into_iter().for_each(|key| Attribute::Key(key).encode(attributes));
        Record {
            arrival: arrival(fetched),
            kind: if value.is_some() { RecordKind::Message } else { RecordKind::Tombstone },
            protocol: Protocol::Kafka,
            topic: kafka_topic.as_bytes(),
            ..Record::default()
        }
    });
    Record {
        offset: Offset(fetched.offset()),
        attributes: Attributes(attributes),
        payload: value.unwrap_or_default(),
        ..record
    }
}

fn parse_message<'a>(fields: &str, key: &'a [u8]) -> Option<Record<'a>> {
    let mut fields = fields.split(' ');
    Some(Record {
        protocol: meaning(&PROTOCOLS, fields.next()?)?,
        qos: fields.next()?.parse().ok()?,
        retain: fields.next()? == "1",
        kind: meaning(&KINDS, fields.next()?)?,
        arrival: Time(fields.next()?.parse().ok()?),
        topic: Some(key).filter(|key| key.len() <= u16::MAX.into() && str::from_utf8(key).is_ok())?,
        ..Record::default()
    })
}

fn parse_origin(fields: &str) -> Option<Origin<'_>> {
    let (sequence, producer) = fields.split_once(' ')?;
    Some(Origin { producer, sequence: sequence.parse().ok()? })
}

fn word<T: PartialEq>(words: &[(T, &'static str)], meaning: T) -> &'static str {
    words.iter().find(|(candidate, _)| *candidate == meaning).expect("every variant has a word").1
}

fn meaning<T: Copy>(words: &[(T, &str)], word: &str) -> Option<T> {
    words.iter().find(|(_, candidate)| *candidate == word).map(|(meaning, _)| *meaning)
}
