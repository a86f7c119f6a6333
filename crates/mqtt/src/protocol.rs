//! What a connected client's packets mean: bytes in, records and replies out.

use std::time::Duration;

use foldhash::HashSet;
use rmqtt_codec::{v3, v5, version::ProtocolVersion};
use ropeway_core::{Records, Time};

use crate::{
    access::Access,
    budget::FREE_BYTES,
    ending::Ending,
    frame::{self, Frame, SizeLimit},
    handshake::Will,
    publish::{Aliases, Publish},
};

const PACKET_ID_NOT_FOUND: u8 = 0x92;
const NOT_AUTHORIZED: u8 = 0x87;

#[derive(Debug)]
pub(crate) struct Protocol {
    pub version: ProtocolVersion,
    pub limit: SizeLimit,
    pub access: Access,
    /// Only the first refused message of a connection is logged.
    pub has_been_refused: bool,
    pub aliases: Aliases,
    /// QoS 2 packet ids whose messages have gone to the log and whose PUBREL has not come.
    pub unreleased: HashSet<u16>,
    pub session_expiry: Duration,
    pub will: Option<Will>,
}

/// What one run of packets asks of the log.
#[derive(Debug, Default)]
pub(crate) struct Batch {
    pub records: Records,
    /// Due once these records and all earlier ones are durable.
    pub acknowledgements: Vec<u8>,
    /// The packet ids that these records added to [`Protocol::unreleased`].
    pub exactly_once: Vec<u16>,
}

impl Protocol {
    /// Takes whole packets from the front of `input`. Replies that need not wait for the log go to `output`. After an
    /// error, `batch` still holds everything that came before it.
    ///
    /// Stops early when the batch is twice the size of `input`, as aliases and tiny messages can make it.
    pub fn receive(
        &mut self,
        input: &mut &[u8],
        now: Time,
        batch: &mut Batch,
        output: &mut Vec<u8>,
    ) -> Result<(), Ending> {
        let batch_limit = 2 * input.len().max(FREE_BYTES);
        batch.records = Records::with_capacity(input.len() + input.len() / 8 + 32);
        let mut attributes = Vec::new();
        while batch.records.as_bytes().len() <= batch_limit
            && let Some(frame) = Frame::peek(input)?
        {
            self.limit.check(frame)?;
            let Some(packet) = input.split_off(..frame.bytes) else { break };
            if frame.is_publish() {
                self.publish(frame, packet, now, &mut attributes, batch)?;
            } else {
                self.control(packet, batch, output)?;
            }
        }
        Ok(())
    }

    /// Tells the client why we are closing, where its version can.
    pub fn farewell(&self, ending: &Ending, output: &mut Vec<u8>) {
        if let (ProtocolVersion::MQTT5, Some(reason_code)) = (self.version, ending.reason_code()) {
            let disconnect = v5::Disconnect { reason_code, ..Default::default() };
            frame::encode(v5::Codec::default(), disconnect.into(), output);
        }
    }

    #[inline]
    fn publish(
        &mut self,
        frame: Frame,
        packet: &[u8],
        now: Time,
        attributes: &mut Vec<u8>,
        batch: &mut Batch,
    ) -> Result<(), Ending> {
        let mut publish = Publish::parse(frame, packet, self.version == ProtocolVersion::MQTT5)?;
        if publish.payload.len() > self.limit.payload_bytes {
            return Err(Ending::TooLarge {
                what: "payload",
                bytes: publish.payload.len(),
                limit: self.limit.payload_bytes,
            });
        }
        if let Some(alias) = publish.alias {
            publish.topic = self.aliases.resolve(alias, publish.topic)?;
        }
        if !self.access.may_publish(publish.topic) {
            let (ending, qos, packet_id) = (Ending::forbidden(publish.topic), publish.qos, publish.packet_id);
            return self.refuse(ending, qos, packet_id, batch);
        }
        match publish.qos {
            0 => {}
            1 => batch.acknowledgements.extend_from_slice(&frame::acknowledgement(frame::PUBACK, publish.packet_id)),
            _ => {
                batch.acknowledgements.extend_from_slice(&frame::acknowledgement(frame::PUBREC, publish.packet_id));
                let is_resend = !self.unreleased.insert(publish.packet_id);
                if is_resend {
                    return Ok(());
                }
                batch.exactly_once.push(publish.packet_id);
            }
        }
        batch.records.push(&publish.record(now, attributes));
        Ok(())
    }

    /// Only MQTT 5 can refuse one message. Otherwise an acknowledgement would claim that it is durable, and silence would
    /// hide its loss, so the connection ends.
    #[cold]
    fn refuse(&mut self, ending: Ending, qos: u8, packet_id: u16, batch: &mut Batch) -> Result<(), Ending> {
        if self.version == ProtocolVersion::MQTT3 || qos == 0 {
            return Err(ending);
        }
        if !std::mem::replace(&mut self.has_been_refused, true) {
            tracing::warn!("refusing a client's message: {ending}");
        }
        let (kind, [high, low]) = (if qos == 1 { frame::PUBACK } else { frame::PUBREC }, packet_id.to_be_bytes());
        batch.acknowledgements.extend_from_slice(&[kind, 3, high, low, NOT_AUTHORIZED]);
        Ok(())
    }

    fn control(&mut self, packet: &[u8], batch: &mut Batch, output: &mut Vec<u8>) -> Result<(), Ending> {
        match (packet, self.version) {
            (&[frame::PUBREL, 2, high, low], _) if [high, low] != [0, 0] => {
                self.release(u16::from_be_bytes([high, low]), batch);
                Ok(())
            }
            (_, ProtocolVersion::MQTT3) => self.control_v3(frame::decode(v3::Codec::default(), packet)?, batch, output),
            (_, ProtocolVersion::MQTT5) => self.control_v5(frame::decode(v5::Codec::default(), packet)?, batch, output),
        }
    }

    fn control_v3(&mut self, packet: v3::Packet, batch: &mut Batch, output: &mut Vec<u8>) -> Result<(), Ending> {
        use v3::Packet;
        let mut reply = |packet| frame::encode(v3::Codec::default(), packet, output);
        match packet {
            Packet::PublishRelease { packet_id } => self.release(packet_id.get(), batch),
            Packet::PingRequest => reply(Packet::PingResponse),
            Packet::Subscribe { packet_id, topic_filters } => {
                reply(Packet::SubscribeAck {
                    packet_id,
                    status: vec![v3::SubscribeReturnCode::Failure; topic_filters.len()],
                });
            }
            Packet::Unsubscribe { packet_id, .. } => reply(Packet::UnsubscribeAck { packet_id }),
            Packet::Disconnect => return Err(self.disconnect(&v5::Disconnect::default())),
            other => return Err(unexpected(other.packet_type())),
        }
        Ok(())
    }

    fn control_v5(&mut self, packet: v5::Packet, batch: &mut Batch, output: &mut Vec<u8>) -> Result<(), Ending> {
        use v5::Packet;
        let mut reply = |packet| frame::encode(v5::Codec::default(), packet, output);
        match packet {
            Packet::PublishRelease(release) => self.release(release.packet_id.get(), batch),
            Packet::PingRequest => reply(Packet::PingResponse),
            Packet::Subscribe(subscribe) => reply(Packet::SubscribeAck(v5::SubscribeAck {
                packet_id: subscribe.packet_id,
                properties: Vec::new(),
                reason_string: None,
                status: (subscribe.topic_filters.iter())
                    .map(|(filter, _)| match self.access.may_subscribe(filter) {
                        true => v5::SubscribeAckReason::ImplementationSpecificError,
                        false => v5::SubscribeAckReason::NotAuthorized,
                    })
                    .collect(),
            })),
            Packet::Unsubscribe(unsubscribe) => reply(Packet::UnsubscribeAck(v5::UnsubscribeAck {
                packet_id: unsubscribe.packet_id,
                properties: Vec::new(),
                reason_string: None,
                status: vec![v5::UnsubscribeAckReason::NoSubscriptionExisted; unsubscribe.topic_filters.len()],
            })),
            Packet::Disconnect(disconnect) => return Err(self.disconnect(&disconnect)),
            other => return Err(unexpected(other.packet_type())),
        }
        Ok(())
    }

    fn release(&mut self, packet_id: u16, batch: &mut Batch) {
        if self.unreleased.remove(&packet_id) || self.version == ProtocolVersion::MQTT3 {
            batch.acknowledgements.extend_from_slice(&frame::acknowledgement(frame::PUBCOMP, packet_id));
        } else {
            let [high, low] = packet_id.to_be_bytes();
            batch.acknowledgements.extend_from_slice(&[frame::PUBCOMP, 3, high, low, PACKET_ID_NOT_FOUND]);
        }
    }

    fn disconnect(&mut self, disconnect: &v5::Disconnect) -> Ending {
        if let Some(seconds) = disconnect.session_expiry_interval_secs {
            if self.session_expiry.is_zero() && seconds > 0 {
                return Ending::Violation("DISCONNECT asks to keep a session that CONNECT did not");
            }
            self.session_expiry = Duration::from_secs(seconds.into());
        }
        if disconnect.reason_code == v5::DisconnectReasonCode::NormalDisconnection {
            self.will = None;
        }
        Ending::Disconnected
    }
}

fn unexpected(first_byte: u8) -> Ending {
    Ending::Violation(if first_byte == frame::CONNECT {
        "a second CONNECT"
    } else {
        "a packet that answers nothing we sent"
    })
}
