//! Log records in one flat encoding, shared by intake, the embedded log's blocks and readers' slices, so that no
//! stage re-encodes them. It is stored on disk: changing it changes the log's format version.
//!
//! ```text
//! record:    offset u64 | arrival i64 | payload length u32 | topic length u16 | flags u16
//!            | attributes length u32, only if flagged | topic | attributes | payload
//! flags:     bit 0 has attributes | 1 control | 2-3 QoS | 4 retain | 5-7 protocol | 8 tombstone
//! ```
//! Integers are little-endian.

use std::{borrow::Cow, fmt};

use serde::{Deserialize, Serialize};

use crate::{Attributes, Time};

const HEADER_BYTES: usize = 24;
const HAS_ATTRIBUTES: u16 = 1;
const CONTROL: u16 = 1 << 1;
const QOS_SHIFT: u16 = 2;
const RETAIN: u16 = 1 << 4;
const PROTOCOL_SHIFT: u16 = 5;
const TOMBSTONE: u16 = 1 << 8;

/// A position in a log. Offsets rise within a partition and may have holes. As a cursor: the first one unfinished.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Offset(pub u64);

impl fmt::Display for Offset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RecordKind {
    #[default]
    Message,
    /// An entry that a source keeps for itself, such as a QoS 2 release. Never stored.
    Control,
    /// A Kafka record with a null value. Mirrored as such, never stored.
    Tombstone,
}

/// Whose spelling the topic has: Kafka topics and AMQP routing keys separate levels with `.`, the others with `/`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Protocol {
    #[default]
    Mqtt = 0,
    Kafka = 1,
    Amqp = 2,
    Http = 3,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record<'a> {
    /// Set by the log; whatever a source puts here is ignored.
    pub offset: Offset,
    pub arrival: Time,
    pub kind: RecordKind,
    pub protocol: Protocol,
    pub qos: u8,
    pub retain: bool,
    /// UTF-8, which the source has checked; at most 65,535 bytes.
    pub topic: &'a [u8],
    pub attributes: Attributes<'a>,
    pub payload: &'a [u8],
}

impl<'a> Record<'a> {
    /// The first record in `bytes` and its encoded length, or `None` if `bytes` ends before the record does.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<(Self, usize)> {
        let (offset, rest) = bytes.split_first_chunk()?;
        let (arrival, rest) = rest.split_first_chunk()?;
        let (payload_length, rest) = rest.split_first_chunk()?;
        let (topic_length, rest) = rest.split_first_chunk()?;
        let (flags, rest) = rest.split_first_chunk()?;
        let flags = u16::from_le_bytes(*flags);
        let (attributes_length, rest) =
            if flags & HAS_ATTRIBUTES == 0 { (&[0; 4], rest) } else { rest.split_first_chunk()? };
        let (topic, rest) = rest.split_at_checked(u16::from_le_bytes(*topic_length).into())?;
        let (attributes, rest) = rest.split_at_checked(u32::from_le_bytes(*attributes_length) as usize)?;
        let (payload, rest) = rest.split_at_checked(u32::from_le_bytes(*payload_length) as usize)?;
        let record = Self {
            offset: Offset(u64::from_le_bytes(*offset)),
            arrival: Time(i64::from_le_bytes(*arrival)),
            kind: match flags & (CONTROL | TOMBSTONE) {
                0 => RecordKind::Message,
                TOMBSTONE => RecordKind::Tombstone,
                _ => RecordKind::Control,
            },
            protocol: match flags >> PROTOCOL_SHIFT & 7 {
                1 => Protocol::Kafka,
                2 => Protocol::Amqp,
                3 => Protocol::Http,
                _ => Protocol::Mqtt,
            },
            qos: (flags >> QOS_SHIFT & 3) as u8,
            retain: flags & RETAIN != 0,
            topic,
            attributes: Attributes(attributes),
            payload,
        };
        Some((record, bytes.len() - rest.len()))
    }

    #[inline]
    pub fn encoded_len(&self) -> usize {
        let attributes = if self.attributes.0.is_empty() { 0 } else { 4 + self.attributes.0.len() };
        HEADER_BYTES + self.topic.len() + attributes + self.payload.len()
    }

    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let has_attributes = !self.attributes.0.is_empty();
        let kind = match self.kind {
            RecordKind::Message => 0,
            RecordKind::Control => CONTROL,
            RecordKind::Tombstone => TOMBSTONE,
        };
        let flags = kind
            | u16::from(has_attributes)
            | u16::from(self.qos & 3) << QOS_SHIFT
            | if self.retain { RETAIN } else { 0 }
            | (self.protocol as u16) << PROTOCOL_SHIFT;
        let topic_length = u16::try_from(self.topic.len()).expect("sources limit topics");
        let payload_length = u32::try_from(self.payload.len()).expect("sources limit payloads");

        let mut header = [0; HEADER_BYTES];
        header[..8].copy_from_slice(&self.offset.0.to_le_bytes());
        header[8..16].copy_from_slice(&self.arrival.0.to_le_bytes());
        header[16..20].copy_from_slice(&payload_length.to_le_bytes());
        header[20..22].copy_from_slice(&topic_length.to_le_bytes());
        header[22..].copy_from_slice(&flags.to_le_bytes());
        out.reserve(self.encoded_len());
        out.extend_from_slice(&header);
        if has_attributes {
            out.extend_from_slice(&(self.attributes.0.len() as u32).to_le_bytes());
            out.extend_from_slice(self.topic);
            out.extend_from_slice(self.attributes.0);
        } else {
            out.extend_from_slice(self.topic);
        }
        out.extend_from_slice(self.payload);
    }

    /// The topic as streams match it, with `/` between levels whatever the protocol.
    pub fn topic_path(&self) -> Cow<'a, str> {
        let topic = String::from_utf8_lossy(self.topic);
        match self.protocol {
            Protocol::Mqtt | Protocol::Http => topic,
            Protocol::Kafka | Protocol::Amqp => topic.replace('.', "/").into(),
        }
    }

    /// Sets the offset of the encoded record at the start of `encoded`.
    #[inline]
    pub fn stamp(encoded: &mut [u8], offset: Offset) {
        encoded[..8].copy_from_slice(&offset.0.to_le_bytes());
    }
}

/// Encoded records, end to end.
#[derive(Clone, Debug, Default)]
pub struct Records {
    bytes: Vec<u8>,
    count: usize,
}

impl Records {
    pub fn with_capacity(bytes: usize) -> Self {
        Self { bytes: Vec::with_capacity(bytes), count: 0 }
    }

    #[inline]
    pub fn push(&mut self, record: &Record<'_>) {
        record.encode(&mut self.bytes);
        self.count += 1;
    }

    #[inline]
    pub fn iter(&self) -> RecordIter<'_> {
        RecordIter(&self.bytes)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.count
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}

/// Walks encoded records. The field is what has not been read yet.
#[derive(Clone, Debug)]
pub struct RecordIter<'a>(pub &'a [u8]);

impl<'a> Iterator for RecordIter<'a> {
    type Item = Record<'a>;

    #[inline]
    fn next(&mut self) -> Option<Record<'a>> {
        let (record, length) = Record::parse(self.0)?;
        self.0 = &self.0[length..];
        Some(record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Attribute, Origin};

    #[test]
    fn records_and_attributes_survive_encoding() {
        let attributes = [
            Attribute::Key(b"cabin 7"),
            Attribute::Header { name: b"unit", value: Some(b"m/s") },
            Attribute::Header { name: b"empty", value: Some(b"") },
            Attribute::Header { name: b"null", value: None },
            Attribute::LeaderEpoch(9),
            Attribute::Origin(Origin { producer: "edge", sequence: u64::MAX }),
            Attribute::Stream("gondolas"),
            Attribute::Client("plc"),
            Attribute::PacketId(513),
            Attribute::MqttProperties(&[1, 1]),
        ];
        let mut encoded = Vec::new();
        attributes.iter().for_each(|attribute| attribute.encode(&mut encoded));
        let full = Record {
            offset: Offset(7),
            arrival: Time(-5),
            kind: RecordKind::Tombstone,
            protocol: Protocol::Kafka,
            qos: 2,
            retain: true,
            topic: b"a.b",
            attributes: Attributes(&encoded),
            payload: b"{}",
        };
        let mut records = Records::default();
        records.push(&full);
        records.push(&Record::default());

        assert_eq!(records.iter().collect::<Vec<_>>(), [full, Record::default()]);
        assert_eq!(full.attributes.collect::<Vec<_>>(), attributes);
        assert!((0..full.encoded_len()).all(|length| Record::parse(&records.as_bytes()[..length]).is_none()));
    }
}
