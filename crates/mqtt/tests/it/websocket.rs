//! MQTT over WebSocket, with the frames spelled out from RFC 6455.

use ropeway_mqtt::ListenerOptions;
use tokio::io::AsyncReadExt;

use crate::{support::*, wire::*};

async fn start() -> Broker {
    let mut address = None;
    let broker = Broker::with(ListenerOptions::default(), MIB, |listener| {
        address = listener.bind_websocket(([127, 0, 0, 1], 0).into(), None, &["https://hmi.example".into()]).ok();
    });
    let broker = broker.await;
    Broker { address: address.unwrap(), ..broker }
}

/// Returns the head of the response.
async fn upgrade(client: &mut Client, headers: &str) -> String {
    let request = "GET /mqtt HTTP/1.1\r\nUpgrade: WebSocket\r\nConnection: keep-alive, Upgrade\r\n\
        Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Protocol: a, mqtt";
    client.send(format!("{request}\r\n{headers}\r\n")).await;
    let mut response = Vec::new();
    while !response.ends_with(b"\r\n\r\n") {
        response.push(in_time(client.stream.read_u8()).await.unwrap());
    }
    text(&response)
}

fn frame(first_byte: u8, payload: &[u8]) -> Vec<u8> {
    let length = match payload.len() {
        length @ ..126 => vec![0x80 | length as u8],
        length @ ..65_536 => [&[0xFE][..], &(length as u16).to_be_bytes()].concat(),
        length => [&[0xFF][..], &(length as u64).to_be_bytes()].concat(),
    };
    let mask = [0x37, 0xFA, 0x21, 0x3D];
    let masked = payload.iter().zip(mask.iter().cycle()).map(|(byte, mask)| byte ^ mask);
    [first_byte].into_iter().chain(length).chain(mask).chain(masked).collect()
}

#[tokio::test]
async fn packets_may_be_split_across_frames_of_any_size_with_pings_between() {
    let broker = start().await;
    let mut client = Client::open(&broker).await;
    let response = upgrade(&mut client, "").await;
    assert!(response.contains("Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n") && response.contains("Protocol: mqtt\r\n"));
    let connect = V4.packet();
    for byte in [frame(0x02, &connect[..5]), frame(0x89, b"hi"), frame(0x80, &connect[5..])].concat() {
        client.send([byte]).await;
    }
    client.expect(b"\x8A\x02hi").await;
    client.expect([0x82, 4, 0x20, 2, 0, 0]).await;

    let payloads = [1, 1001, 300_001].map(|length| "abcdefg".repeat(length / 7 + 1));
    for payload in &payloads {
        client.send(frame(0x82, &publish(1, 1, payload))).await;
        client.expect([0x82, 4, PUBACK, 2, 0, 1]).await;
    }
    assert_eq!(broker.log.payloads(), payloads);
    client.send(frame(0x88, &[])).await;
    client.expect([0x88, 2, 0x03, 0xE8]).await;
    assert_eq!(client.next().await, None);
}

#[tokio::test]
async fn only_pages_from_a_listed_origin_may_connect() {
    let broker = start().await;
    for (host, origin, status) in [
        ("broker:8083", "https://hmi.example", 101),
        ("broker:8083", "https://hmi.example.org", 403),
        ("broker:8083", "null", 403),
        ("broker:8083", "", 403),
        ("127.0.0.1:8083", "http://127.0.0.1:8083", 101),
        ("localhost:8083", "http://localhost:8083", 101),
        ("localhost:8083", "http://localhost:3000", 403),
        ("other.example:8083", "http://other.example:8083", 403),
    ] {
        let headers = format!("Host: {host}\r\nOrigin: {origin}\r\n");
        let response = upgrade(&mut Client::open(&broker).await, &headers).await;
        assert!(response.starts_with(&format!("HTTP/1.1 {status}")), "{origin}: {response}");
    }
}
