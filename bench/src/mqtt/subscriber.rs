//! A QoS 1 subscriber that only counts and acknowledges. A client library would cost the peers part of their cores.

use std::{
    io::{ErrorKind, Read, Write},
    net::{SocketAddr, TcpStream},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

/// MQTT 3.1.1 with a clean session, client id `counter`, and the longest keep-alive; then `lift/#` at QoS 1.
const CONNECT: &[u8] = b"\x10\x13\0\x04MQTT\x04\x02\xff\xff\0\x07counter";
const CONNACK: &[u8] = b"\x20\x02\0\0";
const SUBSCRIBE: &[u8] = b"\x82\x0b\0\x01\0\x06lift/#\x01";
const SUBACK: &[u8] = b"\x90\x03\0\x01\x01";

/// After this much silence, whatever has not come counts as lost.
const SILENCE: Duration = Duration::from_secs(5);

pub struct Subscriber(JoinHandle<Result<(u64, Instant)>>);

impl Subscriber {
    pub fn start(address: SocketAddr, expected: u64) -> Result<Self> {
        let mut stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(SILENCE))?;
        for (request, expected) in [(CONNECT, CONNACK), (SUBSCRIBE, SUBACK)] {
            let mut reply = vec![0; expected.len()];
            stream.write_all(request)?;
            stream.read_exact(&mut reply)?;
            ensure!(reply == expected, "the broker answered the subscriber with {reply:02x?}");
        }
        Ok(Self(thread::spawn(move || count(stream, expected))))
    }

    /// How many messages came, and when the last one did.
    pub fn finish(self) -> Result<(u64, Instant)> {
        self.0.join().expect("counting does not panic")
    }
}

fn count(mut stream: TcpStream, expected: u64) -> Result<(u64, Instant)> {
    let (mut buffer, mut filled) = (vec![0; 256 * 1024], 0);
    let (mut delivered, mut last) = (0, Instant::now());
    let mut acknowledgements = Vec::new();
    while delivered < expected {
        match stream.read(&mut buffer[filled..]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            read => {
                let read = read?;
                ensure!(read > 0, "the broker closed the subscriber after {delivered} messages");
                filled += read;
            }
        }
        last = Instant::now();
        let mut input = &buffer[..filled];
        while let Some((first_byte, body)) = next_packet(&mut input) {
            ensure!(first_byte & 0xF6 == 0x32, "the broker sent {first_byte:#x} in place of a PUBLISH at QoS 1");
            let packet_id_at = 2 + usize::from(u16::from_be_bytes([body[0], body[1]]));
            acknowledgements.extend_from_slice(&[0x40, 2, body[packet_id_at], body[packet_id_at + 1]]);
            delivered += 1;
        }
        let rest = filled - input.len()..filled;
        filled = rest.len();
        buffer.copy_within(rest, 0);
        stream.write_all(&acknowledgements)?;
        acknowledgements.clear();
    }
    Ok((delivered, last))
}

/// The load's packets are small enough for a length of two bytes.
fn next_packet<'a>(input: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let (first_byte, length, rest) = match **input {
        [first_byte, low @ ..0x80, ref rest @ ..] => (first_byte, usize::from(low), rest),
        [first_byte, low, high, ref rest @ ..] => (first_byte, usize::from(low & 0x7F) | usize::from(high) << 7, rest),
        _ => return None,
    };
    let (body, rest) = rest.split_at_checked(length)?;
    *input = rest;
    Some((first_byte, body))
}
