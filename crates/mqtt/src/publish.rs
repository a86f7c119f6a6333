//! PUBLISH, parsed in place. The codec would allocate for each one, and checks neither topics nor aliases.

use std::time::Duration;

use foldhash::HashMap;
use ropeway_core::{Attribute, Attributes, Record, Time};

use crate::{
    access::check_depth,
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
pub(crate) const TOPIC_ALIAS: u8 = 0x23;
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
        check_depth(topic)?;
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
        self.signed_record(arrival, attributes, |_| {})
    }

    /// `sign` may add attributes after the properties.
    #[inline]
    pub fn signed_record(
        &self,
        arrival: Time,
        attributes: &'a mut Vec<u8>,
        sign: impl FnOnce(&mut Vec<u8>),
    ) -> Record<'a> {
        attributes.clear();
        match self.properties {
            [[], []] => {}
            [only, []] | [[], only] => Attribute::MqttProperties(only).encode(attributes),
            both => Attribute::MqttProperties(&both.concat()).encode(attributes),
        }
        sign(attributes);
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

/// Takes `waited` off the expiry interval in a record's properties. `false` if the message has expired.
pub(crate) fn age(properties: &mut [u8], waited: Duration) -> bool {
    let at = find_expiry(properties);
    let Some(interval) = properties[at..].first_chunk_mut() else { return true };
    let (seconds, waited) = (u32::from_be_bytes(*interval), waited.as_secs().try_into().unwrap_or(u32::MAX));
    *interval = seconds.saturating_sub(waited).max(1).to_be_bytes();
    waited < seconds.max(1)
}

/// When `record` expires, in nanoseconds, if it does.
pub(crate) fn expires(record: &Record<'_>) -> Option<i64> {
    let Some(Attribute::MqttProperties(properties)) = { record.attributes }.next() else { return None };
    let seconds = u32::from_be_bytes(*properties[find_expiry(properties)..].first_chunk()?);
    Some(record.arrival.0.saturating_add(i64::from(seconds.max(1)) * 1_000_000_000))
}

/// Where the expiry interval starts, or else the end.
fn find_expiry(properties: &[u8]) -> usize {
    let mut fields = Fields(properties);
    while let Ok(&[id]) = fields.take(1) {
        _ = match id {
            MESSAGE_EXPIRY => break,
            PAYLOAD_FORMAT => fields.take(1),
            USER_PROPERTY => fields.binary().and_then(|_| fields.binary()),
            _ => fields.binary(),
        };
    }
    properties.len() - fields.0.len()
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

#[cfg(test)]
mod tests {
    use std::num::{NonZeroU16, NonZeroU32};

    use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};
    use rmqtt_codec::{types, v3, v5};

    use super::*;

    fn properties() -> impl Strategy<Value = v5::PublishProperties> {
        let text = "[a-zé]{0,6}";
        let numbers = (option::of(1..=u16::MAX), option::of(1..=u32::MAX), any::<bool>());
        let texts = (option::of(text), option::of(text), vec((text, text), 0..3));
        (numbers, texts, option::of(vec(any::<u8>(), 0..200))).prop_map(|(numbers, texts, correlation_data)| {
            v5::PublishProperties {
                topic_alias: numbers.0.and_then(NonZeroU16::new),
                message_expiry_interval: numbers.1.and_then(NonZeroU32::new),
                is_utf8_payload: numbers.2,
                content_type: texts.0.map(Into::into),
                response_topic: texts.1.map(Into::into),
                user_properties: texts.2.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
                correlation_data: correlation_data.map(Into::into),
                subscription_ids: Vec::new(),
            }
        })
    }

    /// A PUBLISH as the codec writes it, and whether it is MQTT 5.
    fn packets() -> impl Strategy<Value = (Vec<u8>, bool)> {
        let header = (0..3_u8, any::<bool>(), any::<bool>(), 1..=u16::MAX);
        (header, "[a-z/ $é缆]{1,40}", vec(any::<u8>(), 0..300), option::of(properties())).prop_map(
            |((qos, dup, retain, packet_id), topic, payload, properties)| {
                let is_v5 = properties.is_some();
                let publish = types::Publish {
                    dup,
                    retain,
                    qos: qos.try_into().unwrap(),
                    topic: topic.into(),
                    packet_id: NonZeroU16::new(packet_id).filter(|_| qos > 0),
                    payload: payload.into(),
                    properties,
                };
                let mut packet = Vec::new();
                match is_v5 {
                    true => frame::encode(v5::Codec::default(), publish.into(), &mut packet),
                    false => frame::encode(v3::Codec::default(), publish.into(), &mut packet),
                }
                (packet, is_v5)
            },
        )
    }

    fn decode(packet: &[u8], is_v5: bool) -> Option<types::Publish> {
        if is_v5 {
            let Ok(v5::Packet::Publish(publish)) = frame::decode(v5::Codec::default(), packet) else { return None };
            Some(*publish)
        } else {
            let Ok(v3::Packet::Publish(publish)) = frame::decode(v3::Codec::default(), packet) else { return None };
            Some(*publish)
        }
    }

    /// Reads a record's attribute back through the codec, inside a PUBLISH made for the purpose.
    fn kept_properties(record: Record<'_>) -> v5::PublishProperties {
        let Some(Attribute::MqttProperties(properties)) = { record.attributes }.next() else {
            return Default::default();
        };
        let mut body = b"\0\x01t".to_vec();
        frame::write_length(properties.len(), &mut body);
        body.extend_from_slice(properties);
        let mut packet = vec![frame::PUBLISH];
        frame::write_length(body.len(), &mut packet);
        decode(&[packet, body].concat(), true).unwrap().properties.unwrap()
    }

    fn assert_same(ours: &Publish<'_>, theirs: types::Publish) {
        let mut attributes = Vec::new();
        let record = ours.record(Time(1), &mut attributes);
        assert_eq!((record.topic, record.payload), (&theirs.topic.as_bytes()[..], &theirs.payload[..]));
        assert_eq!((record.qos, record.retain), (theirs.qos.value(), theirs.retain));
        assert_eq!(NonZeroU16::new(ours.packet_id), theirs.packet_id);
        let mut properties = theirs.properties.unwrap_or_default();
        assert_eq!(ours.alias, properties.topic_alias.take().map(NonZeroU16::get));
        assert_eq!(kept_properties(record), properties);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 1000,
            rng_seed: RngSeed::Fixed(1883),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn every_valid_publish_reads_as_the_codec_reads_it((packet, is_v5) in packets()) {
            let frame = Frame::peek(&packet).unwrap().unwrap();
            assert_eq!(frame.bytes, packet.len());
            assert_same(&Publish::parse(frame, &packet, is_v5).unwrap(), decode(&packet, is_v5).unwrap());
        }

        /// The codec wrongly refuses an expiry of 0, and leaves an alias of 0 no chance of its own reason code.
        #[test]
        fn a_damaged_publish_is_refused_or_reads_as_the_codec_reads_it(
            (mut packet, is_v5) in packets(),
            damage in vec((0..80_usize, any::<u8>()), 1..4),
        ) {
            for (at, byte) in damage {
                let at = at % packet.len();
                packet[at] = byte;
            }
            if let Ok(Some(frame)) = Frame::peek(&packet)
                && let Some(packet) = packet.get(..frame.bytes).filter(|_| frame.is_publish())
                && let Ok(ours) = Publish::parse(frame, packet, is_v5)
                && ours.alias != Some(0)
                && !packet.windows(5).any(|bytes| bytes == [MESSAGE_EXPIRY, 0, 0, 0, 0])
            {
                assert_same(&ours, decode(packet, is_v5).expect("we accept only what the codec does"));
            }
        }
    }
}
