//! MQTT over WebSocket (RFC 6455), as a byte stream. A library would hold each whole message outside the budgets.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll, ready},
};

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::{Engine, prelude::BASE64_STANDARD};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

const MAX_REQUEST_BYTES: usize = 16 * 1024;
const MAX_FRAME_BYTES: usize = 16 * 1024;
const KEY_SUFFIX: &str = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";

const FINAL: u8 = 0x80;
const MASKED: u8 = 0x80;
const CONTINUATION: u8 = 0;
const BINARY: u8 = 2;
const CLOSE: u8 = 8;
const PING: u8 = 9;
const PONG: u8 = 10;

pub(crate) struct WebSocket<S> {
    stream: S,
    /// The frame being read: its header so far, and then any control payload.
    head: Vec<u8>,
    frame: Option<Frame>,
    has_ended: bool,
    is_invalid: bool,
    has_said_close: bool,
    unsent: Vec<u8>,
}

struct Frame {
    opcode: u8,
    mask: [u8; 4],
    remaining: u64,
}

impl<S: AsyncRead + AsyncWrite + Unpin> WebSocket<S> {
    /// Browsers let any page open a WebSocket to any address, and name that page's origin. So a request that has an
    /// origin is refused unless it is one of `origins`, or this port itself.
    pub async fn accept(mut stream: S, origins: &[String]) -> io::Result<Self> {
        let mut request = Vec::with_capacity(1024);
        // A client waits for the response, so nothing follows the request.
        while !request.ends_with(b"\r\n\r\n") && request.len() < MAX_REQUEST_BYTES && could_be_get(&request) {
            if stream.read_buf(&mut request).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        match respond(&request, origins) {
            Ok(response) => stream.write_all(response.as_bytes()).await?,
            Err((status, reason)) => {
                let headers = "Connection: close\r\nContent-Type: text/plain\r\nSec-WebSocket-Version: 13";
                stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{reason}\n").as_bytes()).await?;
                stream.shutdown().await?;
                return Err(io::Error::other(reason));
            }
        }
        stream.flush().await?;
        let (head, frame, has_ended, is_invalid, has_said_close, unsent) = Default::default();
        Ok(Self { stream, head, frame, has_ended, is_invalid, has_said_close, unsent })
    }

    /// Turns frames into their data, in place, and returns its length.
    fn unframe(&mut self, bytes: &mut [u8]) -> usize {
        let (mut read, mut kept) = (0, 0);
        while read < bytes.len() && !self.has_ended {
            if let Some(frame) = &mut self.frame {
                let length = frame.remaining.min((bytes.len() - read) as u64) as usize;
                let payload = read..read + length;
                bytes[payload.clone()].iter_mut().zip(frame.mask.iter().cycle()).for_each(|(byte, mask)| *byte ^= mask);
                frame.mask.rotate_left(length % 4);
                frame.remaining -= length as u64;
                read += length;
                if frame.opcode < CLOSE {
                    bytes.copy_within(payload, kept);
                    kept += length;
                } else {
                    self.head.extend_from_slice(&bytes[payload]);
                }
            } else {
                self.head.push(bytes[read]);
                read += 1;
                self.parse_header();
            }
            if let Some(Frame { opcode, .. }) = self.frame.take_if(|frame| frame.remaining == 0) {
                let payload = std::mem::take(&mut self.head);
                self.has_ended |= opcode == CLOSE;
                // A client that sends pings and reads nothing gets no more pongs.
                if opcode == PING && self.unsent.len() < 2 * MAX_FRAME_BYTES {
                    self.queue(PONG, &payload);
                }
            }
        }
        kept
    }

    fn parse_header(&mut self) {
        let [first, second, ref rest @ ..] = self.head[..] else { return };
        let (opcode, length) = (first & !FINAL, second & !MASKED);
        let is_control = matches!(opcode, CLOSE | PING | PONG) && first & FINAL != 0 && length < 126;
        if second & MASKED == 0 || !(is_control || matches!(opcode, CONTINUATION | BINARY)) {
            (self.has_ended, self.is_invalid) = (true, true);
            return;
        }
        let remaining = match (length, rest.split_last_chunk()) {
            (..126, Some(([], &mask))) => Some((length.into(), mask)),
            (126, Some((&[high, low], &mask))) => Some((u16::from_be_bytes([high, low]).into(), mask)),
            (127, Some((length, &mask))) => length.try_into().ok().map(|length| (u64::from_be_bytes(length), mask)),
            _ => None,
        };
        if let Some((remaining, mask)) = remaining {
            self.frame = Some(Frame { opcode, mask, remaining });
            self.head.clear();
        }
    }

    fn queue(&mut self, opcode: u8, payload: &[u8]) {
        match (payload.len() as u16).to_be_bytes() {
            [0, length @ ..126] => self.unsent.extend_from_slice(&[FINAL | opcode, length]),
            [high, low] => self.unsent.extend_from_slice(&[FINAL | opcode, 126, high, low]),
        }
        self.unsent.extend_from_slice(payload);
    }

    fn poll_unsent(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(context, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => _ = self.unsent.drain(..written),
            }
        }
        self.unsent = Vec::new();
        Pin::new(&mut self.stream).poll_flush(context)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for WebSocket<S> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (this, start) = (self.get_mut(), buffer.filled().len());
        while !this.has_ended {
            _ = this.poll_unsent(context);
            ready!(Pin::new(&mut this.stream).poll_read(context, buffer))?;
            this.has_ended = buffer.filled().len() == start;
            let kept = this.unframe(&mut buffer.filled_mut()[start..]);
            buffer.set_filled(start + kept);
            if kept > 0 {
                return Poll::Ready(Ok(()));
            }
        }
        let invalid = || io::Error::other("a WebSocket frame is not masked, or neither binary nor control");
        Poll::Ready(if this.is_invalid { Err(invalid()) } else { Ok(()) })
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for WebSocket<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_unsent(context))?;
        let length = bytes.len().min(MAX_FRAME_BYTES);
        self.queue(BINARY, &bytes[..length]);
        Poll::Ready(Ok(length))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_unsent(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !std::mem::replace(&mut self.has_said_close, true) {
            self.queue(CLOSE, &1000_u16.to_be_bytes());
        }
        ready!(self.poll_unsent(context))?;
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

fn could_be_get(request: &[u8]) -> bool {
    request.iter().zip(b"GET ").all(|(found, expected)| found == expected)
}

/// Client libraries name this very port as their origin, and it serves no page. A host name does not count: another site
/// could point its own at us.
fn is_own(origin: &str, host: &str) -> bool {
    let is_literal = host.parse::<SocketAddr>().is_ok() || host.starts_with("localhost:");
    is_literal && origin.split_once("://").is_some_and(|(_, address)| address == host)
}

/// The response that accepts `request`, or else a status and the reason.
fn respond(request: &[u8], origins: &[String]) -> Result<String, (&'static str, String)> {
    let bad = || ("400 Bad Request", "this port takes only MQTT over WebSocket, version 13".to_owned());
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut parsed = httparse::Request::new(&mut headers);
    parsed.parse(request).ok().filter(httparse::Status::is_complete).ok_or_else(bad)?;
    let values = |name: &'static str| {
        let named = parsed.headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name));
        named.map(|header| str::from_utf8(header.value).unwrap_or_default())
    };
    let host = values("host").next().unwrap_or_default();
    let is_allowed = |origin: &str| origins.iter().any(|own| own.eq_ignore_ascii_case(origin)) || is_own(origin, host);
    if let Some(origin) = values("origin").find(|origin| !is_allowed(origin)) {
        let origin = &origin[..origin.floor_char_boundary(200)];
        return Err(("403 Forbidden", format!("the origin {origin:?} is not in `origins` under [mqtt.websocket]")));
    }
    let is_upgrade = values("upgrade").any(|value| value.eq_ignore_ascii_case("websocket"))
        && values("sec-websocket-version").any(|value| value == "13");
    let key = values("sec-websocket-key").next().filter(|_| is_upgrade).ok_or_else(bad)?;
    let accept = BASE64_STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, format!("{key}{KEY_SUFFIX}").as_bytes()));
    let mut offered = values("sec-websocket-protocol").flat_map(|list| list.split(',')).map(str::trim);
    let protocol = offered.find(|name| ["mqtt", "mqttv3.1"].contains(name));
    let protocol = protocol.map(|name| format!("Sec-WebSocket-Protocol: {name}\r\n")).unwrap_or_default();
    Ok(format!(
        "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
         Sec-WebSocket-Accept: {accept}\r\n{protocol}\r\n"
    ))
}
