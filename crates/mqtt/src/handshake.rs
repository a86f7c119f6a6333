//! CONNECT and CONNACK, with the differences between versions ironed out.

use std::{
    num::NonZeroU16,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use bytes::BytesMut;
use rmqtt_codec::{
    error::DecodeError,
    types::{self, QoS},
    v3, v5,
    version::{ProtocolVersion, VersionCodec},
};
use ropeway_core::{Record, Records, Time};
use tokio_util::codec::Decoder;

use crate::{
    access::Credentials,
    broker::Wishes,
    ending::Ending,
    frame::{self, Frame, SizeLimit},
    publish::{MAX_ALIASES, Publish},
};

/// Ample for one connection at any sync time, and well short of the packet ids that a client has. Credits limit bytes.
pub(crate) const RECEIVE_MAXIMUM: u16 = 16_384;

#[derive(Debug)]
pub(crate) struct Connect {
    pub version: ProtocolVersion,
    pub client_id: String,
    is_id_assigned: bool,
    pub clean_start: bool,
    /// How long the client may stay silent.
    pub patience: Option<Duration>,
    /// How long the session outlives the connection.
    pub session_expiry: Duration,
    pub will: Option<Will>,
    pub wishes: Wishes,
    pub credentials: Credentials,
}

#[derive(Debug)]
pub(crate) struct Will {
    message: Records,
    pub delay: Duration,
}

impl Connect {
    /// `packet` is one whole CONNECT. A refusal is written to `output`.
    pub fn parse(packet: &[u8], output: &mut Vec<u8>) -> Result<Self, Ending> {
        let Ok(Some(version)) = VersionCodec.decode(&mut BytesMut::from(packet)) else {
            refuse(ProtocolVersion::MQTT3, &Ending::Version, output);
            return Err(Ending::Version);
        };
        Self::parse_as(version, packet).inspect_err(|ending| refuse(version, ending, output))
    }

    fn parse_as(version: ProtocolVersion, packet: &[u8]) -> Result<Self, Ending> {
        let connect = match decode(version, packet) {
            Err(DecodeError::InvalidClientId) => return Err(Ending::ClientId),
            decoded => decoded?,
        };
        if connect.client_id.contains('\0') {
            return Err(Ending::Malformed("the client id contains NUL"));
        }
        if connect.auth_method.is_some() {
            return Err(Ending::AuthMethod);
        }
        let is_id_assigned = connect.client_id.is_empty();
        Ok(Self {
            version,
            client_id: if is_id_assigned { new_client_id() } else { connect.client_id.to_string() },
            is_id_assigned,
            clean_start: connect.clean_start,
            patience: (connect.keep_alive > 0).then(|| Duration::from_millis(u64::from(connect.keep_alive) * 1500)),
            session_expiry: Duration::from_secs(connect.session_expiry_interval_secs.into()),
            wishes: Wishes {
                is_v5: version == ProtocolVersion::MQTT5,
                receive_maximum: connect.receive_max.map(NonZeroU16::get),
                max_packet_bytes: connect.max_packet_size.map_or(usize::MAX, |bytes| bytes.get() as usize),
                max_aliases: connect.topic_alias_max,
            },
            will: connect.last_will.map(Will::new).transpose()?,
            credentials: Credentials {
                user: connect.username.map(|name| name.to_string()),
                password: connect.password,
            },
        })
    }

    pub fn accept(&self, session_present: bool, is_durable: bool, limit: SizeLimit, output: &mut Vec<u8>) {
        match self.version {
            ProtocolVersion::MQTT3 => acknowledge_v3(v3::ConnectAckReason::ConnectionAccepted, session_present, output),
            ProtocolVersion::MQTT5 => {
                let acknowledgement = v5::ConnectAck {
                    session_present,
                    receive_max: const { NonZeroU16::new(RECEIVE_MAXIMUM).unwrap() },
                    user_properties: Vec::from_iter(
                        (!is_durable).then(|| ("subscriptions".into(), "per instance; end with the connection".into())),
                    ),
                    max_packet_size: Some(limit.packet_bytes() as u32),
                    topic_alias_max: MAX_ALIASES,
                    assigned_client_id: self.is_id_assigned.then(|| self.client_id.as_str().into()),
                    ..Default::default()
                };
                frame::encode(v5::Codec::default(), acknowledgement.into(), output);
            }
        }
    }
}

/// Writes the CONNACK that tells of `ending`, where the version has one.
pub(crate) fn refuse(version: ProtocolVersion, ending: &Ending, output: &mut Vec<u8>) {
    use {v3::ConnectAckReason as Old, v5::ConnectAckReason as New};
    let (old, new) = match ending {
        Ending::Version => (Some(Old::UnacceptableProtocolVersion), New::UnsupportedProtocolVersion),
        Ending::ClientId | Ending::LongClientId(_) => (Some(Old::IdentifierRejected), New::ClientIdentifierNotValid),
        Ending::UnknownUser | Ending::WrongPassword(_) => {
            (Some(Old::BadUserNameOrPassword), New::BadUserNameOrPassword)
        }
        Ending::Anonymous | Ending::Forbidden(_) => (Some(Old::NotAuthorized), New::NotAuthorized),
        Ending::Crowded(_) => (Some(Old::ServiceUnavailable), New::QuotaExceeded),
        Ending::Busy | Ending::PasswordQueue => (Some(Old::ServiceUnavailable), New::ServerBusy),
        Ending::AuthMethod => (None, New::BadAuthenticationMethod),
        Ending::Topic(_) | Ending::TooDeep(_) => (None, New::TopicNameInvalid),
        _ => (None, New::MalformedPacket),
    };
    match (version, old) {
        (ProtocolVersion::MQTT3, Some(reason)) => acknowledge_v3(reason, false, output),
        (ProtocolVersion::MQTT3, None) => {}
        (ProtocolVersion::MQTT5, _) => {
            frame::encode(
                v5::Codec::default(),
                v5::ConnectAck { reason_code: new, ..Default::default() }.into(),
                output,
            );
        }
    }
}

impl Will {
    /// Goes by way of a PUBLISH, so that a will is checked and recorded exactly like any other message.
    fn new(will: v5::LastWill) -> Result<Self, Ending> {
        let publish = types::Publish {
            dup: false,
            retain: will.retain,
            qos: will.qos,
            topic: will.topic,
            packet_id: (will.qos != QoS::AtMostOnce).then_some(NonZeroU16::MIN),
            payload: will.message,
            properties: Some(v5::PublishProperties {
                correlation_data: will.correlation_data,
                message_expiry_interval: will.message_expiry_interval,
                content_type: will.content_type,
                user_properties: will.user_properties,
                is_utf8_payload: will.is_utf8_payload.unwrap_or(false),
                response_topic: will.response_topic,
                ..Default::default()
            }),
        };
        let mut packet = Vec::new();
        frame::encode(v5::Codec::default(), publish.into(), &mut packet);
        let frame = Frame::peek(&packet)?.expect("the codec wrote a whole packet");
        let mut message = Records::default();
        message.push(&Publish::parse(frame, &packet, true)?.record(Time::default(), &mut Vec::new()));
        Ok(Self { message, delay: Duration::from_secs(will.will_delay_interval_sec.unwrap_or(0).into()) })
    }

    pub fn bytes(&self) -> usize {
        self.message.as_bytes().len()
    }

    pub fn records(&self, arrival: Time) -> Records {
        let mut records = Records::default();
        self.message.iter().for_each(|record| records.push(&Record { arrival, ..record }));
        records
    }

    /// Nobody is there to be refused, so a will that cannot be retained is published without that.
    pub fn fit(&mut self, may_retain: impl Fn(&Record<'_>) -> bool) {
        for record in std::mem::take(&mut self.message).iter() {
            self.message.push(&Record { retain: record.retain && may_retain(&record), ..record });
        }
    }
}

fn decode(version: ProtocolVersion, packet: &[u8]) -> Result<v5::Connect, DecodeError> {
    match version {
        ProtocolVersion::MQTT3 => match frame::decode(v3::Codec::default(), packet)? {
            v3::Packet::Connect(connect) => Ok(upgrade(*connect)),
            _ => Err(DecodeError::UnsupportedPacketType),
        },
        ProtocolVersion::MQTT5 => match frame::decode(v5::Codec::default(), packet)? {
            v5::Packet::Connect(connect) => Ok(*connect),
            _ => Err(DecodeError::UnsupportedPacketType),
        },
    }
}

/// The MQTT 5 CONNECT that means the same.
fn upgrade(connect: v3::Connect) -> v5::Connect {
    v5::Connect {
        clean_start: connect.clean_session,
        keep_alive: connect.keep_alive,
        session_expiry_interval_secs: if connect.clean_session { 0 } else { u32::MAX },
        client_id: connect.client_id,
        username: connect.username,
        password: connect.password,
        last_will: connect.last_will.map(|will| v5::LastWill {
            qos: will.qos,
            retain: will.retain,
            topic: will.topic,
            message: will.message,
            will_delay_interval_sec: None,
            correlation_data: None,
            message_expiry_interval: None,
            content_type: None,
            user_properties: Vec::new(),
            is_utf8_payload: None,
            response_topic: None,
        }),
        ..Default::default()
    }
}

fn acknowledge_v3(return_code: v3::ConnectAckReason, session_present: bool, output: &mut Vec<u8>) {
    frame::encode(
        v3::Codec::default(),
        v3::Packet::ConnectAck(v3::ConnectAck { return_code, session_present }),
        output,
    );
}

fn new_client_id() -> String {
    static ASSIGNED: AtomicU64 = AtomicU64::new(0);
    format!("ropeway-{:x}-{}", Time::now().0, ASSIGNED.fetch_add(1, Relaxed))
}
