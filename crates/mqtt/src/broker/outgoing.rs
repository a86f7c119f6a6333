//! A record as a PUBLISH for one connection.

use foldhash::HashMap;
use ropeway_core::{Attribute, Record, Time};

use super::delivery::Stop;
use crate::{frame, publish};

const SUBSCRIPTION_ID: u8 = 0x0B;

/// Aliases go to the first topics sent, while they fit in this.
const ALIAS_BYTES: usize = 4096;
const ALIAS_OVERHEAD_BYTES: usize = 32;

/// What a client's CONNECT says about what it is sent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wishes {
    pub is_v5: bool,
    pub receive_maximum: Option<u16>,
    pub max_packet_bytes: usize,
    pub max_aliases: u16,
}

pub(super) struct Outgoing {
    pub prefetch: u16,
    wishes: Wishes,
    aliases: HashMap<Box<[u8]>, u16>,
    alias_bytes: usize,
    properties: Vec<u8>,
}

#[derive(Clone, Copy)]
pub(super) struct Header<'a> {
    pub qos: u8,
    pub retain: bool,
    pub is_resend: bool,
    pub packet_id: u16,
    pub subscription_ids: &'a [u32],
}

impl Outgoing {
    /// `prefetch` is for versions in which the client cannot say.
    pub fn new(wishes: Wishes, prefetch: u16) -> Self {
        let prefetch = if wishes.is_v5 { wishes.receive_maximum.unwrap_or(u16::MAX) } else { prefetch };
        Self { prefetch, wishes, aliases: HashMap::default(), alias_bytes: 0, properties: Vec::new() }
    }

    /// `false` for a message that has expired, or is larger than the client takes.
    #[inline]
    pub fn write(
        &mut self,
        record: &Record<'_>,
        header: Header<'_>,
        now: Time,
        output: &mut Vec<u8>,
        limit: usize,
    ) -> Result<bool, Stop> {
        let properties = &mut self.properties;
        properties.clear();
        properties.shrink_to(256);
        if let Some(Attribute::MqttProperties(original)) = { record.attributes }.next() {
            properties.extend_from_slice(original);
            // One whose delivery has begun is finished, however late.
            if !publish::age(properties, now.since(record.arrival)) && !header.is_resend {
                return Ok(false);
            }
        }
        let (mut topic, mut new_alias) = (record.topic, None);
        if self.wishes.is_v5 {
            for &id in header.subscription_ids {
                properties.push(SUBSCRIPTION_ID);
                frame::write_length(id as usize, properties);
            }
            let known = if self.aliases.is_empty() { None } else { self.aliases.get(topic).copied() };
            if known.is_some() {
                topic = &[];
            } else if self.aliases.len() < self.wishes.max_aliases.into()
                && self.alias_bytes + topic.len() < ALIAS_BYTES
            {
                new_alias = Some(self.aliases.len() as u16 + 1);
            }
            if let Some(alias) = known.or(new_alias) {
                properties.push(publish::TOPIC_ALIAS);
                properties.extend_from_slice(&alias.to_be_bytes());
            }
        }

        let properties_bytes = if self.wishes.is_v5 { with_length(properties.len()) } else { 0 };
        let length = 2 + topic.len() + if header.qos > 0 { 2 } else { 0 } + properties_bytes + record.payload.len();
        let bytes = 1 + with_length(length);
        if length > frame::MAX_LENGTH || bytes > self.wishes.max_packet_bytes {
            return Ok(false);
        }
        if output.len() + bytes > limit {
            return Err(Stop::Room(bytes));
        }
        if let Some(alias) = new_alias {
            self.aliases.insert(topic.into(), alias);
            self.alias_bytes += topic.len() + ALIAS_OVERHEAD_BYTES;
        }
        output.reserve(bytes);
        output.push(frame::PUBLISH | u8::from(header.is_resend) << 3 | header.qos << 1 | u8::from(header.retain));
        frame::write_length(length, output);
        output.extend_from_slice(&(topic.len() as u16).to_be_bytes());
        output.extend_from_slice(topic);
        if header.qos > 0 {
            output.extend_from_slice(&header.packet_id.to_be_bytes());
        }
        if self.wishes.is_v5 {
            frame::write_length(properties.len(), output);
            output.extend_from_slice(properties);
        }
        output.extend_from_slice(record.payload);
        Ok(true)
    }
}

/// `bytes`, and the variable byte integer that counts them.
#[inline]
fn with_length(bytes: usize) -> usize {
    bytes + 1 + (bytes | 1).ilog2() as usize / 7
}
