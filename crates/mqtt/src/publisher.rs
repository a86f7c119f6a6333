//! A fast MQTT 3.1.1 client that only publishes, at QoS 1, with a window of unacknowledged messages.

use std::{io, time::Duration};

use rmqtt_codec::v3;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, ToSocketAddrs},
    time::timeout,
};

use crate::frame;

const CONNECT_TIME: Duration = Duration::from_secs(30);

/// Messages are written once this much is queued.
const WRITE_BYTES: usize = 64 * 1024;
const ACKNOWLEDGEMENT_BYTES: usize = 4;

/// It has a clean session, may idle for a day, and never resends: after an error, the first
/// [`acknowledged`](Self::acknowledged) messages are known to have arrived.
#[derive(Debug)]
pub struct Publisher {
    stream: TcpStream,
    window: u64,
    unwritten: Vec<u8>,
    unparsed: Vec<u8>,
    published: u64,
    acknowledged: u64,
}

impl Publisher {
    /// At most `window` messages, and at least one, are unacknowledged at a time.
    pub async fn connect(address: impl ToSocketAddrs, client_id: &str, window: u16) -> io::Result<Self> {
        if client_id.len() > usize::from(u16::MAX) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "the client id is too long for MQTT"));
        }
        let mut request = Vec::new();
        // Some brokers refuse a keep-alive of 0.
        let connect = v3::Connect {
            clean_session: true,
            keep_alive: u16::MAX,
            client_id: client_id.into(),
            ..Default::default()
        };
        frame::encode(v3::Codec::default(), connect.into(), &mut request);
        let mut reply = [0; 4];
        let handshake = async {
            let mut stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            stream.write_all(&request).await?;
            stream
                .read_exact(&mut reply)
                .await
                .map_err(|error| io::Error::new(error.kind(), format!("no answer to CONNECT: {error}")))?;
            io::Result::Ok(stream)
        };
        let stream = timeout(CONNECT_TIME, handshake).await??;
        match frame::decode(v3::Codec::new(2), &reply) {
            Ok(v3::Packet::ConnectAck(reply)) if reply.return_code == v3::ConnectAckReason::ConnectionAccepted => {}
            Ok(v3::Packet::ConnectAck(reply)) => return Err(io::Error::other(reply.return_code.reason())),
            _ => return Err(io::Error::other("the answer to CONNECT is not MQTT")),
        }
        let window = window.max(1);
        let unparsed = Vec::with_capacity(usize::from(window) * ACKNOWLEDGEMENT_BYTES + 1);
        Ok(Self { stream, window: window.into(), unwritten: Vec::new(), unparsed, published: 0, acknowledged: 0 })
    }

    /// Queues a message, first waiting for room in the window. Call [`flush`](Self::flush) before a pause.
    #[inline]
    pub async fn publish(&mut self, topic: &str, payload: &[u8]) -> io::Result<()> {
        if self.published - self.acknowledged >= self.window || self.unwritten.len() >= WRITE_BYTES {
            self.exchange(self.window - 1).await?;
        }
        let length = 2 + topic.len() + 2 + payload.len();
        let (Ok(topic_length), ..=frame::MAX_LENGTH) = (u16::try_from(topic.len()), length) else {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "the topic or payload is too long for MQTT"));
        };
        self.unwritten.push(frame::PUBLISH | 1 << 1);
        frame::write_length(length, &mut self.unwritten);
        self.unwritten.extend_from_slice(&topic_length.to_be_bytes());
        self.unwritten.extend_from_slice(topic.as_bytes());
        self.unwritten.extend_from_slice(&packet_id(self.published).to_be_bytes());
        self.unwritten.extend_from_slice(payload);
        self.published += 1;
        Ok(())
    }

    /// Writes what is queued.
    pub async fn flush(&mut self) -> io::Result<()> {
        self.exchange(self.window).await
    }

    /// Waits until every message is acknowledged.
    pub async fn drain(&mut self) -> io::Result<()> {
        self.exchange(0).await
    }

    /// Drains, then disconnects.
    pub async fn close(mut self) -> io::Result<()> {
        self.drain().await?;
        self.stream.write_all(&[frame::DISCONNECT, 0]).await
    }

    pub fn published(&self) -> u64 {
        self.published
    }

    /// Messages are acknowledged in the order published.
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// Writes everything, and reads until no more than `unacknowledged` remain. Both at once, since a broker may stop
    /// reading from a client that does not.
    async fn exchange(&mut self, unacknowledged: u64) -> io::Result<()> {
        while !self.unwritten.is_empty() || self.published - self.acknowledged > unacknowledged {
            let (mut reader, mut writer) = self.stream.split();
            tokio::select! {
                biased;
                read = reader.read_buf(&mut self.unparsed) => self.count_acknowledgements(read?)?,
                written = writer.write(&self.unwritten), if !self.unwritten.is_empty() => drop(self.unwritten.drain(..written?)),
            }
        }
        Ok(())
    }

    fn count_acknowledgements(&mut self, bytes_read: usize) -> io::Result<()> {
        if bytes_read == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the broker closed the connection"));
        }
        let (packets, rest) = self.unparsed.as_chunks::<ACKNOWLEDGEMENT_BYTES>();
        for packet in packets {
            if self.acknowledged == self.published
                || *packet != frame::acknowledgement(frame::PUBACK, packet_id(self.acknowledged))
            {
                return Err(io::Error::other(format!("the broker sent {packet:02x?} in place of the next PUBACK")));
            }
            self.acknowledged += 1;
        }
        self.unparsed.drain(..self.unparsed.len() - rest.len());
        Ok(())
    }
}

fn packet_id(sequence: u64) -> u16 {
    (sequence % u64::from(u16::MAX)) as u16 + 1
}
