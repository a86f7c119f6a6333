//! PUBLISH, parsed in place. The codec would allocate for each one, and checks neither topics nor aliases.

use foldhash::HashMap;
use ropeway_core::{Attribute, Attributes, Record, Time};

use crate::{
    ending::Ending,
    frame::{self, Frame},
};

pub(crate) const MAX_ALIASES: u16 = 1024;
const MAX_ALIAS_BYTES: usize = 256 * 1024;

const PAYLOAD_FORMAT: u8 = 0x01;
const MESSAGE_EXPIRY: u8 = 0x02;
const CONTENT_TYPE: u8 = 0x03;
const RESPONSE_TOPIC: u8 = 0x08;
const CORRELATION_DATA: u8 = 0x09;
const TOPIC_ALIAS: u8 = 0x23;
const USER_PROPERTY: u8 = 0x26;

#[derive(Debug)]
pub(crate) struct Publish<'a> {
    pub qos: u8,
    pub retain: bool,
    /// Zero at QoS 0.
    pub packet_id: u16,
    /// Empty only beside an alias.
    pub topic: &'a [u8],
    pub alias: Option<u16>,
    /// The properties before and after the alias, which means nothing beyond its connection.
    properties: [&'a [u8]; 2],
    pub payload: &'a [u8],
}

impl<'a> Publish<'a> {
    /// `packet` is the whole of `frame`.
    #[inline]
    pub fn parse(frame: Frame, packet: &'a [u8], has_properties: bool) -> Result<Self, Ending> {
        let mut fields = Fields(&packet[frame.header_bytes..]);
        let qos = frame.first_byte >> 1 & 3;
        if qos == 3 {
            return Err(Ending::Malformed("PUBLISH with QoS 3"));
        }
        let topic = fields.binary()?;
        check_topic(topic)?;
        let packet_id = if qos == 0 { 0 } else { fields.u16()? };
        if qos > 0 && packet_id == 0 {
            return Err(Ending::Malformed("PUBLISH with packet id 0"));
        }
        let (alias, properties) =
            if has_properties { parse_properties(fields.properties()?)? } else { (None, [&[][..]; 2]) };
        if topic.is_empty() && alias.is_none() {
            return Err(Ending::Topic("it is empty"));
        }
        Ok(Self { qos, retain: frame.first_byte & 1 != 0, packet_id, topic, alias, properties, payload: fields.0 })
    }

    /// `attributes` is scratch space.
    #[inline]
    pub fn record(&self, arrival: Time, attributes: &'a mut Vec<u8>) -> Record<'a> {
        attributes.clear();
        match self.properties {
            [[], []] => {}
            [only, []] | [[], only] => Attribute::MqttProperties(only).encode(attributes),
            both => Attribute::MqttProperties(&both.concat()).encode(attributes),
        }
        Record {
            arrival,
            qos: self.qos,
            retain: self.retain,
            topic: self.topic,
            attributes: Attributes(attributes),
            payload: self.payload,
            ..Record::default()
        }
    }
}

/// One connection's topic aliases.
#[derive(Debug, Default)]
pub(crate) struct Aliases {
    topics: HashMap<u16, Box<[u8]>>,
    bytes: usize,
}

impl Aliases {
    /// The topic that `alias` stands for, after setting it to `topic` unless that is empty.
    pub fn resolve(&mut self, alias: u16, topic: &[u8]) -> Result<&[u8], Ending> {
        if !(1..=MAX_ALIASES).contains(&alias) {
            return Err(Ending::Alias(alias));
        }
        if !topic.is_empty() {
            self.bytes += topic.len();
            self.bytes -= self.topics.insert(alias, topic.into()).map_or(0, |replaced| replaced.len());
            if self.bytes > MAX_ALIAS_BYTES {
                return Err(Ending::AliasQuota(MAX_ALIAS_BYTES));
            }
        }
        self.topics
            .get(&alias)
            .map(|topic| &**topic)
            .ok_or(Ending::Violation("a topic alias was used before it was set"))
    }
}

#[inline]
fn check_topic(topic: &[u8]) -> Result<(), Ending> {
    // No early exit, so that the usual topic, plain ASCII, takes one branch.
    let is_plain = topic.iter().fold(true, |plain, &byte| plain & (byte as i8 > 0) & (byte != b'+') & (byte != b'#'));
    if is_plain {
        Ok(())
    } else if topic.contains(&b'+') || topic.contains(&b'#') {
        Err(Ending::Topic("it contains a wildcard, + or #"))
    } else if topic.contains(&0) {
        Err(Ending::Topic("it contains NUL"))
    } else {
        str::from_utf8(topic).map(drop).map_err(|_| Ending::Topic("it is not UTF-8"))
    }
}

fn parse_properties(properties: &[u8]) -> Result<(Option<u16>, [&[u8]; 2]), Ending> {
    let mut parsed = (None, [properties, &[]]);
    let mut fields = Fields(properties);
    let mut seen = 0_u64;
    while !fields.0.is_empty() {
        let before = &properties[..properties.len() - fields.0.len()];
        let id = fields.take(1)?[0];
        match id {
            PAYLOAD_FORMAT => {
                if fields.take(1)?[0] > 1 {
                    return Err(Ending::Violation("a payload format other than 0 or 1"));
                }
            }
            MESSAGE_EXPIRY => _ = fields.take(4)?,
            CONTENT_TYPE => fields.text()?,
            RESPONSE_TOPIC => check_topic(fields.binary()?)?,
            CORRELATION_DATA => _ = fields.binary()?,
            TOPIC_ALIAS => parsed = (Some(fields.u16()?), [before, fields.0]),
            USER_PROPERTY => fields.text().and_then(|()| fields.text())?,
            _ => return Err(Ending::Malformed("a property that a client's PUBLISH cannot have")),
        }
        if id != USER_PROPERTY && seen & 1 << id != 0 {
            return Err(Ending::Violation("a property is repeated"));
        }
        seen |= 1 << id;
    }
    Ok(parsed)
}

/// What is left of a packet.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    const SHORT: &'static str = "PUBLISH ends within one of its fields";

    #[inline]
    fn take(&mut self, bytes: usize) -> Result<&'a [u8], Ending> {
        match self.0.split_off(..bytes) {
            Some(taken) => Ok(taken),
            None => Err(Ending::Malformed(Self::SHORT)),
        }
    }

    #[inline]
    fn u16(&mut self) -> Result<u16, Ending> {
        self.take(2).map(|bytes| u16::from_be_bytes([bytes[0], bytes[1]]))
    }

    #[inline]
    fn binary(&mut self) -> Result<&'a [u8], Ending> {
        let length = self.u16()?;
        self.take(length.into())
    }

    fn text(&mut self) -> Result<(), Ending> {
        match str::from_utf8(self.binary()?) {
            Ok(text) if !text.contains('\0') => Ok(()),
            _ => Err(Ending::Malformed("a property's text is not UTF-8 or contains NUL")),
        }
    }

    #[inline]
    fn properties(&mut self) -> Result<&'a [u8], Ending> {
        let Some((length, width)) = frame::read_length(self.0)? else { return Err(Ending::Malformed(Self::SHORT)) };
        Ok(&self.take(width + length)?[width..])
    }
}
