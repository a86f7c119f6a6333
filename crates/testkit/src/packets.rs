//! MQTT 3.1.1 packets spelled out, for loads that a client library would make too slow or too large.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
};

use anyhow::{Result, ensure};

pub const ACCEPTED: [u8; 4] = [0x20, 2, 0, 0];
pub const DISCONNECT: [u8; 2] = [0xE0, 0];

/// Connects with a CONNECT packet, which must be accepted.
pub fn open(address: SocketAddr, connect: &[u8]) -> Result<TcpStream> {
    let (mut stream, mut reply) = (TcpStream::connect(address)?, [0; 4]);
    stream.set_nodelay(true)?;
    stream.write_all(connect)?;
    stream.read_exact(&mut reply)?;
    ensure!(reply == ACCEPTED, "refused with code {}", reply[3]);
    Ok(stream)
}

/// A clean session with no keep-alive. `login` is a user and password; `will` a topic and payload.
pub fn connect(client_id: &str, login: Option<[&str; 2]>, will: Option<[&str; 2]>) -> Vec<u8> {
    let flags = 0b10 | login.map_or(0, |_| 0b1100_0000) | will.map_or(0, |_| 0b100);
    let texts = [client_id].into_iter().chain(will.into_iter().chain(login).flatten());
    packet(0x10, &[&string("MQTT"), &[4, flags, 0, 0], &texts.flat_map(string).collect::<Vec<_>>()])
}

pub fn publish(topic: &str, qos: u8, packet_id: u16, payload: &[u8]) -> Vec<u8> {
    let packet_id = if qos == 0 { &[][..] } else { &packet_id.to_be_bytes() };
    packet(0x30 | qos << 1, &[&string(topic), packet_id, payload])
}

fn packet(first_byte: u8, parts: &[&[u8]]) -> Vec<u8> {
    let (mut packet, mut length) = (vec![first_byte], parts.iter().map(|part| part.len()).sum::<usize>());
    while length > 0x7F {
        packet.push(length as u8 | 0x80);
        length >>= 7;
    }
    packet.push(length as u8);
    parts.iter().for_each(|part| packet.extend_from_slice(part));
    packet
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}
