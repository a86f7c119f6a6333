//! Packets spelled out from the specification, sharing no code with the listener, and a client that sends them.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::{Broker, in_time};

pub const PUBACK: u8 = 0x40;
pub const PUBREC: u8 = 0x50;
pub const PUBREL: u8 = 0x62;
pub const PUBCOMP: u8 = 0x70;
pub const DISCONNECT: [u8; 2] = [0xE0, 0];

#[derive(Clone, Copy)]
pub struct Connect<'a> {
    /// 3 is MQTT 3.1, and 4 is 3.1.1.
    pub level: u8,
    pub id: &'a str,
    pub clean: bool,
    pub keep_alive: u16,
    pub properties: &'a [u8],
    /// Topic and MQTT 5 properties. The payload is `gone`.
    pub will: Option<(&'a str, &'a [u8])>,
}

pub const V4: Connect = Connect { level: 4, id: "", clean: true, keep_alive: 0, properties: &[], will: None };
pub const V5: Connect = Connect { level: 5, ..V4 };

impl Connect<'_> {
    pub fn packet(self) -> Vec<u8> {
        let if_v5 = |properties| if self.level == 5 { sized(properties) } else { Vec::new() };
        let flags = u8::from(self.clean) << 1 | if self.will.is_some() { 0b1100 } else { 0 };
        let will = self.will.map(|(topic, properties)| [if_v5(properties), string(topic), string("gone")].concat());
        let name = string(if self.level == 3 { "MQIsdp" } else { "MQTT" });
        let header = [&name[..], &[self.level, flags], &self.keep_alive.to_be_bytes()].concat();
        packet(0x10, &[&header, &if_v5(self.properties), &string(self.id), &will.unwrap_or_default()])
    }

    pub async fn to(self, broker: &Broker) -> Client {
        let mut client = Client::open(broker).await;
        client.send(self.packet()).await;
        let connack = client.next().await.unwrap();
        assert_eq!([connack[0], connack[3]], [0x20, 0]);
        client.session_present = connack[2] == 1;
        client
    }
}

pub struct Client {
    pub stream: TcpStream,
    pub session_present: bool,
}

impl Client {
    pub async fn open(broker: &Broker) -> Self {
        let stream = TcpStream::connect(broker.address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self { stream, session_present: false }
    }

    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        in_time(self.stream.write_all(bytes.as_ref())).await.unwrap();
    }

    /// The next packet, or `None` once the listener has closed.
    pub async fn next(&mut self) -> Option<Vec<u8>> {
        let mut packet = vec![0; 2];
        in_time(self.stream.read_exact(&mut packet)).await.ok()?;
        while packet[packet.len() - 1] >= 0x80 {
            packet.push(in_time(self.stream.read_u8()).await.unwrap());
        }
        let (start, length) =
            (packet.len(), packet[1..].iter().rfold(0, |high, &low| high << 7 | usize::from(low & 0x7F)));
        packet.resize(start + length, 0);
        in_time(self.stream.read_exact(&mut packet[start..])).await.unwrap();
        Some(packet)
    }

    pub async fn expect(&mut self, packet: impl AsRef<[u8]>) {
        assert_eq!(self.next().await.as_deref(), Some(packet.as_ref()));
    }

    /// Also shows that nothing else was waiting to be sent.
    pub async fn ping(&mut self) {
        self.send([0xC0, 0]).await;
        self.expect([0xD0, 0]).await;
    }

    /// Stops sending, and waits for the listener to close.
    pub async fn finish(&mut self) {
        self.stream.shutdown().await.unwrap();
        while self.next().await.is_some() {}
    }

    /// Expects the end of the connection, and returns the reason code of a DISCONNECT before it.
    pub async fn ending(&mut self) -> Option<u8> {
        let disconnect = self.next().await?;
        assert_eq!((disconnect[0], self.next().await), (0xE0, None));
        Some(disconnect[2])
    }
}

/// For MQTT 3.
pub fn publish(qos: u8, packet_id: u16, payload: impl AsRef<[u8]>) -> Vec<u8> {
    let packet_id = if qos == 0 { &[][..] } else { &packet_id.to_be_bytes() };
    packet(0x30 | qos << 1, &[&string("lift/a"), packet_id, payload.as_ref()])
}

/// At QoS 1 with packet id 1.
pub fn publish_v5(topic: &str, properties: &[u8], payload: &str) -> Vec<u8> {
    packet(0x32, &[&string(topic), &[0, 1], &sized(properties), payload.as_bytes()])
}

pub fn ack(first_byte: u8, packet_id: u16) -> Vec<u8> {
    packet(first_byte, &[&packet_id.to_be_bytes()])
}

pub fn packet(first_byte: u8, parts: &[&[u8]]) -> Vec<u8> {
    [vec![first_byte], sized(&parts.concat())].concat()
}

pub fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

fn sized(body: &[u8]) -> Vec<u8> {
    let shifts = (0..4).map(|digit| 7 * digit).filter(|&shift| shift == 0 || body.len() >> shift > 0);
    let length = shifts.map(|shift| (body.len() >> shift) as u8 & 0x7F | u8::from(body.len() >> shift > 0x7F) << 7);
    [&length.collect::<Vec<_>>(), body].concat()
}
