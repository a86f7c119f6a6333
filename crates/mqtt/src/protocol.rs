//! What a connected client's packets mean: bytes in, records and replies out.

use std::time::Duration;

use foldhash::HashSet;
use rmqtt_codec::{v3, v5, version::ProtocolVersion};
use ropeway_core::{Records, Time};

use crate::{
    access::Access,
    broker::Link,
    budget::FREE_BYTES,
    ending::Ending,
    frame::{self, Frame, SizeLimit},
    handshake::{RECEIVE_MAXIMUM, Will},
    publish::{Aliases, Publish},
};

const PACKET_ID_NOT_FOUND: u8 = 0x92;

pub(crate) struct Protocol {
    pub link: Link,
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
    /// How many QoS 1 messages it has, and how many earlier ones wait for the log.
    pub at_least_once: usize,
    pub earlier_unanswered: usize,
    /// What its messages add to the retained ones.
    pub retained_bytes: usize,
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
        let Publish { qos, packet_id, .. } = publish;
        if qos == 2 && self.unreleased.contains(&packet_id) {
            batch.acknowledgements.extend_from_slice(&frame::acknowledgement(frame::PUBREC, packet_id));
            return Ok(());
        }
        let unanswered = batch.earlier_unanswered + batch.at_least_once + self.unreleased.len();
        if unanswered >= RECEIVE_MAXIMUM.into() && qos > 0 && self.version == ProtocolVersion::MQTT5 {
            return Err(Ending::ReceiveMaximum(RECEIVE_MAXIMUM));
        }
        let sign = |attributes: &mut _| self.link.sign(qos, packet_id, attributes, &mut batch.records);
        let record = publish.signed_record(now, attributes, sign);
        if record.retain
            && let Err(limit) = self.link.broker.check_retained(&record, &mut batch.retained_bytes)
        {
            return self.refuse(Ending::RetainedQuota(limit), qos, packet_id, batch);
        }
        batch.records.push(&record);
        match qos {
            0 => {}
            1 => {
                batch.acknowledgements.extend_from_slice(&frame::acknowledgement(frame::PUBACK, packet_id));
                batch.at_least_once += 1;
            }
            _ => {
                batch.acknowledgements.extend_from_slice(&frame::acknowledgement(frame::PUBREC, packet_id));
                self.unreleased.insert(packet_id);
                batch.exactly_once.push(packet_id);
            }
        }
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
        let reason_code = ending.reason_code().unwrap_or(v5::DisconnectReasonCode::UnspecifiedError);
        batch.acknowledgements.extend_from_slice(&[kind, 3, high, low, reason_code as u8]);
        Ok(())
    }

    fn control(&mut self, packet: &[u8], batch: &mut Batch, output: &mut Vec<u8>) -> Result<(), Ending> {
        match (packet, self.version) {
            (&[frame::PUBREL, 2, high, low], _) if [high, low] != [0, 0] => {
                self.release(u16::from_be_bytes([high, low]), batch);
                Ok(())
            }
            (&[first_byte @ (frame::PUBACK | frame::PUBREC | frame::PUBCOMP), 2, high, low], _) => {
                self.link.answer(first_byte, u16::from_be_bytes([high, low]), false)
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
            Packet::Subscribe { packet_id, topic_filters } => reply(self.subscribe_v3(packet_id, &topic_filters)?),
            Packet::Unsubscribe { packet_id, topic_filters } => {
                self.unsubscribe(&topic_filters)?;
                reply(Packet::UnsubscribeAck { packet_id });
            }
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
            Packet::PublishAck(answer) => self.link.answer(frame::PUBACK, answer.packet_id.get(), false)?,
            Packet::PublishReceived(answer) => {
                self.link.answer(frame::PUBREC, answer.packet_id.get(), answer.reason_code as u8 >= 0x80)?;
            }
            Packet::PublishComplete(answer) => self.link.answer(frame::PUBCOMP, answer.packet_id.get(), false)?,
            Packet::Subscribe(subscribe) => reply(self.subscribe_v5(&subscribe)?),
            Packet::Unsubscribe(unsubscribe) => reply(Packet::UnsubscribeAck(v5::UnsubscribeAck {
                packet_id: unsubscribe.packet_id,
                properties: Vec::new(),
                reason_string: None,
                status: self.unsubscribe(&unsubscribe.topic_filters)?,
            })),
            Packet::Disconnect(disconnect) => return Err(self.disconnect(&disconnect)),
            other => return Err(unexpected(other.packet_type())),
        }
        Ok(())
    }

    fn release(&mut self, packet_id: u16, batch: &mut Batch) {
        let was_unreleased = self.unreleased.remove(&packet_id);
        if was_unreleased {
            self.link.release(packet_id, &mut batch.records);
        }
        if was_unreleased || self.version == ProtocolVersion::MQTT3 {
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
