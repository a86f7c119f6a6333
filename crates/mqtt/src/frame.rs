//! Where packets begin and end, and how large they may be.

use bytes::BytesMut;
use rmqtt_codec::error::{DecodeError, EncodeError};
use tokio_util::codec::{Decoder, Encoder};

use crate::ending::Ending;

// First bytes of packets. PUBLISH carries flags in its low four bits.
pub(crate) const CONNECT: u8 = 0x10;
pub(crate) const PUBLISH: u8 = 0x30;
pub(crate) const PUBACK: u8 = 0x40;
pub(crate) const PUBREC: u8 = 0x50;
pub(crate) const PUBREL: u8 = 0x62;
pub(crate) const PUBCOMP: u8 = 0x70;
pub(crate) const DISCONNECT: u8 = 0xE0;

/// The largest number that a variable byte integer holds.
pub(crate) const MAX_LENGTH: usize = (1 << 28) - 1;

/// Room for the header, topic and properties beside a payload of the largest size.
const HEADROOM_BYTES: usize = 1024;

/// Other packets are decoded into structures many times their size, and a will is kept as long as its connection.
const CONTROL_BYTES: usize = 256 * 1024;

/// A packet's fixed header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frame {
    pub first_byte: u8,
    pub header_bytes: usize,
    /// The whole packet, header included.
    pub bytes: usize,
}

impl Frame {
    /// `None` if `input` ends within the fixed header.
    #[inline]
    pub fn peek(input: &[u8]) -> Result<Option<Self>, Ending> {
        let Some((&first_byte, rest)) = input.split_first() else { return Ok(None) };
        Ok(read_length(rest)?.map(|(length, width)| Self {
            first_byte,
            header_bytes: 1 + width,
            bytes: 1 + width + length,
        }))
    }

    #[inline]
    pub fn is_publish(self) -> bool {
        self.first_byte & 0xF0 == PUBLISH
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SizeLimit {
    pub payload_bytes: usize,
}

impl SizeLimit {
    #[inline]
    pub fn packet_bytes(self) -> usize {
        self.payload_bytes.saturating_add(HEADROOM_BYTES).min(MAX_LENGTH)
    }

    #[inline]
    pub fn check(self, frame: Frame) -> Result<(), Ending> {
        if frame.bytes > self.packet_bytes() {
            Err(Ending::TooLarge { what: "packet", bytes: frame.bytes, limit: self.payload_bytes })
        } else if frame.bytes > CONTROL_BYTES && !frame.is_publish() {
            Err(Ending::ControlTooLarge { bytes: frame.bytes, limit: CONTROL_BYTES })
        } else {
            Ok(())
        }
    }
}

/// A variable byte integer and its width, or `None` if `input` ends within it.
#[inline]
pub(crate) fn read_length(input: &[u8]) -> Result<Option<(usize, usize)>, Ending> {
    let mut length = 0;
    for index in 0..4 {
        let Some(&byte) = input.get(index) else { return Ok(None) };
        length |= usize::from(byte & 0x7F) << (7 * index);
        if byte < 0x80 {
            return Ok(Some((length, index + 1)));
        }
    }
    Err(Ending::Malformed("a length runs over four bytes"))
}

#[inline]
pub(crate) fn write_length(mut length: usize, out: &mut Vec<u8>) {
    while length >= 0x80 {
        out.push(length as u8 | 0x80);
        length >>= 7;
    }
    out.push(length as u8);
}

/// A successful PUBACK, PUBREC or PUBCOMP, which every version spells alike.
#[inline]
pub(crate) fn acknowledgement(first_byte: u8, packet_id: u16) -> [u8; 4] {
    let [high, low] = packet_id.to_be_bytes();
    [first_byte, 2, high, low]
}

/// Decodes one whole packet with the codec, which serves everything off the hot path.
pub(crate) fn decode<P>(
    mut codec: impl Decoder<Item = (P, u32), Error = DecodeError>,
    packet: &[u8],
) -> Result<P, DecodeError> {
    codec.decode(&mut BytesMut::from(packet))?.map(|(packet, _)| packet).ok_or(DecodeError::InvalidLength)
}

pub(crate) fn encode<P>(mut codec: impl Encoder<P, Error = EncodeError>, packet: P, out: &mut Vec<u8>) {
    let mut encoded = BytesMut::new();
    codec.encode(packet, &mut encoded).expect("our own packets are well formed");
    out.extend_from_slice(&encoded);
}
