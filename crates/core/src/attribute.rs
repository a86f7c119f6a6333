//! A record's optional attributes, each `tag u8 | length u32 | value`, little-endian. Stored on disk: a tag is never
//! reused, and an unknown one is skipped.

/// Who first sent a record. A partition stores it only if `sequence` is above that producer's last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin<'a> {
    pub producer: &'a str,
    pub sequence: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attribute<'a> {
    /// A Kafka record's key.
    Key(&'a [u8]),
    /// A Kafka record's header.
    Header {
        name: &'a [u8],
        value: Option<&'a [u8]>,
    },
    /// The epoch of the Kafka leader that wrote the record, if above 0. An offset is used again only in a later one.
    LeaderEpoch(u32),
    Origin(Origin<'a>),
    /// The stream that takes this message, whatever its topic.
    Stream(&'a str),
    Client(&'a str),
    PacketId(u16),
    /// MQTT 5 publish properties, as on the wire.
    MqttProperties(&'a [u8]),
}

impl<'a> Attribute<'a> {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut put = |tag: u8, parts: &[&[u8]]| {
            out.push(tag);
            out.extend_from_slice(&(parts.iter().map(|part| part.len()).sum::<usize>() as u32).to_le_bytes());
            parts.iter().for_each(|part| out.extend_from_slice(part));
        };
        match *self {
            Self::Key(key) => put(1, &[key]),
            Self::Header { name, value: Some(value) } => put(2, &[&(name.len() as u32).to_le_bytes(), name, value]),
            Self::Header { name, value: None } => put(3, &[name]),
            Self::LeaderEpoch(epoch) => put(4, &[&epoch.to_le_bytes()]),
            Self::Origin(origin) => put(5, &[&origin.sequence.to_le_bytes(), origin.producer.as_bytes()]),
            Self::Stream(name) => put(6, &[name.as_bytes()]),
            Self::Client(id) => put(7, &[id.as_bytes()]),
            Self::PacketId(id) => put(8, &[&id.to_le_bytes()]),
            Self::MqttProperties(properties) => put(9, &[properties]),
        }
    }

    fn parse(tag: u8, value: &'a [u8]) -> Option<Self> {
        Some(match tag {
            1 => Self::Key(value),
            2 => {
                let (length, rest) = value.split_first_chunk()?;
                let (name, value) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
                Self::Header { name, value: Some(value) }
            }
            3 => Self::Header { name: value, value: None },
            4 => Self::LeaderEpoch(u32::from_le_bytes(value.try_into().ok()?)),
            5 => {
                let (sequence, producer) = value.split_first_chunk()?;
                Self::Origin(Origin {
                    producer: str::from_utf8(producer).ok()?,
                    sequence: u64::from_le_bytes(*sequence),
                })
            }
            6 => Self::Stream(str::from_utf8(value).ok()?),
            7 => Self::Client(str::from_utf8(value).ok()?),
            8 => Self::PacketId(u16::from_le_bytes(value.try_into().ok()?)),
            9 => Self::MqttProperties(value),
            _ => return None,
        })
    }
}

/// Encoded attributes, and an iterator over them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    #[inline]
    pub fn key(mut self) -> Option<&'a [u8]> {
        self.find_map(|attribute| if let Attribute::Key(key) = attribute { Some(key) } else { None })
    }

    pub fn leader_epoch(mut self) -> u32 {
        self.find_map(|attribute| if let Attribute::LeaderEpoch(epoch) = attribute { Some(epoch) } else { None })
            .unwrap_or(0)
    }

    #[inline]
    pub fn origin(mut self) -> Option<Origin<'a>> {
        self.find_map(|attribute| if let Attribute::Origin(origin) = attribute { Some(origin) } else { None })
    }
}

impl<'a> Iterator for Attributes<'a> {
    type Item = Attribute<'a>;

    #[inline]
    fn next(&mut self) -> Option<Attribute<'a>> {
        loop {
            let (&tag, rest) = self.0.split_first()?;
            let (length, rest) = rest.split_first_chunk()?;
            let (value, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            self.0 = rest;
            if let Some(attribute) = Attribute::parse(tag, value) {
                return Some(attribute);
            }
        }
    }
}
