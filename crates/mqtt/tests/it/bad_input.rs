//! A bad packet costs its own connection, and nothing that came before it.

use crate::{support::*, wire::*};

#[tokio::test]
async fn a_bad_packet_closes_its_connection_alone_with_a_reason_after_acknowledging_earlier_ones() {
    let broker = Broker::start().await;
    let mut bystander = V4.to(&broker).await;
    let cases = [
        (0x81, vec![0x30, 0xFF, 0xFF, 0xFF, 0xFF, 1]),
        (0x81, vec![0x00, 0]),
        (0x81, packet(0x36, &[b"\0\x01t\0\x01\0"])),
        (0x81, packet(0x32, &[b"\0\x01t\0\0\0"])),
        (0x81, packet(0x30, &[b"\0\x09t"])),
        (0x81, packet(0x30, &[b"\0\x01t\x09"])),
        (0x81, publish_v5("t", b"\x0b\x01", "")),
        (0x81, publish_v5("t", b"\x03\0\x01\xff", "")),
        (0x82, publish_v5("t", b"\x01\0\x01\0", "")),
        (0x82, publish_v5("", b"\x23\0\x01", "")),
        (0x82, V5.packet()),
        (0x82, ack(PUBACK, 1)),
        (0x90, publish_v5("", &[], "")),
        (0x90, publish_v5("lift/+", &[], "")),
        (0x90, publish_v5("lift/#", &[], "")),
        (0x90, publish_v5("li\0ft", &[], "")),
        (0x90, packet(0x30, &[b"\0\x01\xff\0"])),
        (0x94, publish_v5("t", b"\x23\0\0", "")),
        (0x94, publish_v5("t", b"\x23\x04\x01", "")),
    ];
    for (reason, bad) in &cases {
        let mut client = V5.to(&broker).await;
        client.send([&publish_v5("t", &[], "good"), &bad[..], &publish_v5("t", &[], "late")].concat()).await;
        client.expect(ack(PUBACK, 1)).await;
        assert_eq!(client.ending().await, Some(*reason), "{bad:02x?}");
    }
    bystander.ping().await;
    assert_eq!(broker.log.payloads(), vec!["good"; cases.len()]);
}

#[tokio::test]
async fn a_bad_first_packet_is_refused_in_the_clients_own_version() {
    let broker = Broker::start().await;
    let cases = [
        (Some(0x01), Connect { level: 6, ..V4 }.packet()),
        (Some(0x01), vec![0x10, 0]),
        (Some(0x02), Connect { clean: false, ..V4 }.packet()),
        (Some(0x8C), Connect { properties: b"\x15\0\x05SCRAM", ..V5 }.packet()),
        (Some(0x81), Connect { properties: b"\x7f", ..V5 }.packet()),
        (Some(0x81), Connect { id: "a\0b", ..V5 }.packet()),
        (Some(0x90), Connect { will: Some(("status/#", &[])), ..V5 }.packet()),
        (None, Connect { will: Some(("", &[])), ..V4 }.packet()),
        (None, publish(0, 0, "x")),
        (None, b"GET / HTTP/1.1\r\n\r\n".to_vec()),
    ];
    for (reason, bad) in cases {
        let mut client = Client::open(&broker).await;
        client.send(&bad).await;
        assert_eq!(client.next().await.map(|connack| connack[3]), reason, "{bad:02x?}");
        assert_eq!(client.next().await, None);
    }
    assert_eq!(broker.log.count(), 0);
}

#[tokio::test]
async fn every_cut_and_damaged_byte_of_a_conversation_leaves_the_listener_whole() {
    let broker = Broker::start().await;
    for connect in [V4, Connect { level: 3, ..V4 }, V5] {
        let connect = Connect { id: "a", will: Some(("w", b"\x01\x01")), ..connect };
        let subscribe = packet(0x82, &[&[0, 5, 0], &string("#"), &[1]]);
        let conversation = [connect.packet(), publish_v5("t", b"\x23\0\x01", "x"), ack(PUBREL, 1), subscribe].concat();
        for at in 0..conversation.len() {
            for damage in [&[0x00][..], &[0x0A], &[0x7F], &[0xFF], &[]] {
                let rest = if damage.is_empty() { &[] } else { &conversation[at + 1..] };
                let mut client = Client::open(&broker).await;
                client.send([&conversation[..at], damage, rest].concat()).await;
                client.finish().await;
            }
        }
    }
    broker.wait_for_connections(0).await;
    assert_eq!(broker.credits.available(), broker.credits.capacity());
    V4.to(&broker).await.ping().await;
}

#[tokio::test]
async fn a_payload_of_the_limit_passes_and_a_byte_more_does_not() {
    let broker = Broker::start().await;
    let mut client = V5.to(&broker).await;
    client.send(publish_v5("lift/a", &[], &"x".repeat(MIB))).await;
    client.expect(ack(PUBACK, 1)).await;
    client.send(publish_v5("lift/a", &[], &"x".repeat(MIB + 1))).await;
    assert_eq!(client.ending().await, Some(0x95));
    assert_eq!(broker.log.map(|record| record.payload.len()), [MIB]);
}

#[tokio::test]
async fn an_oversized_packet_is_refused_from_its_fixed_header() {
    let broker = Broker::start().await;
    for header in [&[0x30, 0xFF, 0xFF, 0xFF, 0x7F][..], &[0x30, 0x80, 0x88, 0x40], &[0x82, 0x80, 0x80, 0x20]] {
        let mut client = V5.to(&broker).await;
        client.send(header).await;
        assert_eq!(client.ending().await, Some(0x95));
    }
}

#[tokio::test]
async fn aliases_cannot_hold_unlimited_memory() {
    let broker = Broker::start().await;
    let mut client = V5.to(&broker).await;
    let topic = "t".repeat(60_000);
    for alias in [1, 1, 1, 2, 3, 4] {
        client.send(publish_v5(&topic, &[0x23, 0, alias], "")).await;
        client.expect(ack(PUBACK, 1)).await;
    }
    client.send(publish_v5(&topic, &[0x23, 0, 5], "")).await;
    assert_eq!(client.ending().await, Some(0x97));
}

#[tokio::test]
async fn a_client_that_never_finishes_connect_is_closed() {
    let broker = Broker::start().await;
    let mut client = Client::open(&broker).await;
    client.send(&V4.packet()[..5]).await;
    assert_eq!(client.next().await, None);
}
