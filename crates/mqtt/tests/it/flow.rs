//! Credits, pressure and time limits.

use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    task::JoinSet,
    time::timeout,
};

use crate::{support::*, wire::*};

/// Far more than the kernel's buffers hold.
const FLOOD_BYTES: usize = 256 * MIB;

/// Repeats `packet` until the socket takes no more, and returns how many were written whole.
async fn flood(client: &mut Client, packet: &[u8]) -> usize {
    let packets = packet.repeat(1 + 65_536 / packet.len());
    let mut bytes = 0;
    let patience = Duration::from_millis(500);
    while let Ok(written) = timeout(patience, client.stream.write(&packets[bytes % packet.len()..])).await {
        bytes += written.unwrap();
        assert!(bytes < FLOOD_BYTES, "the listener never pushed back");
    }
    bytes / packet.len()
}

#[tokio::test]
async fn a_full_log_pushes_back_to_the_socket_and_loses_nothing() {
    for (qos, payload_bytes) in [(0, 1000), (1, 1000), (1, 300_000)] {
        let broker = Broker::with_credits(MIB).await;
        broker.log.hold();
        let mut client = V4.to(&broker).await;
        let sent = flood(&mut client, &publish(qos, 1, vec![0; payload_bytes])).await;
        assert!(broker.log.bytes() <= MIB / 2, "{} bytes are in flight", broker.log.bytes());
        broker.log.release();
        client.finish().await;
        assert_eq!(broker.log.count(), sent);
    }
}

#[tokio::test]
async fn a_flooding_client_leaves_credit_for_a_quiet_one() {
    let broker = Broker::with_credits(MIB).await;
    broker.log.hold();
    let mut flooder = V4.to(&broker).await;
    flood(&mut flooder, &publish(0, 0, [b'x'; 1000])).await;
    V4.to(&broker).await.send(publish(0, 0, "quiet")).await;
    wait_until(|| broker.log.payloads().last().is_some_and(|payload| payload == "quiet")).await;
}

#[tokio::test]
async fn clients_that_wait_for_credit_get_it_in_turn() {
    let broker = Broker::with_credits(MIB).await;
    let everything = broker.credits.acquire(MIB).await;
    let mut clients = Vec::new();
    for number in numbers(5) {
        let mut client = V4.to(&broker).await;
        // The answer to the ping shows that the message before it has been read.
        client.send([publish(1, 1, number), vec![0xC0, 0]].concat()).await;
        client.expect([0xD0, 0]).await;
        clients.push(client);
    }
    assert_eq!(broker.log.count(), 0);
    drop(everything);
    broker.log.wait_for(5).await;
    assert_eq!(broker.log.payloads(), numbers(5));
}

#[tokio::test]
async fn aliases_cannot_multiply_a_read_past_the_credits() {
    let broker = Broker::with_credits(MIB).await;
    broker.log.hold();
    let mut client = V5.to(&broker).await;
    client.send(publish_v5(&"t".repeat(60_000), b"\x23\0\x01", "")).await;
    client.send(publish_v5("", b"\x23\0\x01", "").repeat(200)).await;
    broker.log.wait_for(2).await;
    V4.to(&broker).await.ping().await;
    assert!(broker.log.bytes() <= MIB / 2, "{} bytes are in flight", broker.log.bytes());
    broker.log.release();
    broker.log.wait_for(201).await;
}

#[tokio::test]
async fn a_client_that_never_reads_its_acknowledgements_stops_being_read_until_it_does() {
    let broker = Broker::start().await;
    let mut client = V4.to(&broker).await;
    let sent = flood(&mut client, &packet(0x32, &[&string("t"), &[0, 1]])).await;
    assert!(broker.log.count() < sent);
    assert_eq!(broker.credits.available(), broker.credits.capacity());
    V4.to(&broker).await.ping().await;

    let mut acknowledgements = vec![0; 4 * sent];
    in_time(client.stream.read_exact(&mut acknowledgements)).await.unwrap();
    assert!(acknowledgements == ack(PUBACK, 1).repeat(sent));
    assert_eq!(broker.log.count(), sent);
}

#[tokio::test(flavor = "multi_thread")]
async fn many_senders_of_packets_larger_than_the_credits_all_get_through() {
    let broker = Broker::with_credits(64 * 1024).await;
    let mut senders = JoinSet::new();
    for sender in 0..12 {
        let mut client = V4.to(&broker).await;
        senders.spawn(async move {
            let sizes = [MIB, 10, 3000, 100_000, 20_000];
            client.send(sizes.map(|bytes| publish(1, 1, vec![sender; bytes])).concat()).await;
            for _ in sizes {
                client.expect(ack(PUBACK, 1)).await;
            }
        });
    }
    senders.join_all().await;
    assert_eq!(broker.log.count(), 60);
    assert_eq!(broker.credits.available(), broker.credits.capacity());
}

#[tokio::test]
async fn a_sender_stalled_in_a_large_packet_blocks_no_small_message_and_yields_to_a_large_one() {
    let broker = Broker::with_credits(4 * MIB).await;
    let large = publish_v5("t", &[], &"x".repeat(MIB));
    let mut stalled = V5.to(&broker).await;
    stalled.send(&large[..MIB / 2]).await;

    let mut other = V5.to(&broker).await;
    for payload_bytes in [10, 50_000] {
        other.send(publish_v5("t", &[], &"x".repeat(payload_bytes))).await;
        other.expect(ack(PUBACK, 1)).await;
    }
    broker.wait_for_connections(2).await;
    other.send(&large).await;
    other.expect(ack(PUBACK, 1)).await;
    assert_eq!(stalled.ending().await, Some(0x97));
    assert_eq!(broker.log.map(|record| record.payload.len()), [10, 50_000, MIB]);
}

#[tokio::test]
async fn a_slow_sender_of_a_large_packet_is_left_alone_while_nobody_waits() {
    let broker = Broker::with_credits(MIB).await;
    let large = publish(1, 1, vec![0; MIB]);
    let mut slow = V4.to(&broker).await;
    slow.send(&large[..100]).await;
    // Six seconds, by the listener's own clock.
    assert_eq!(Connect { keep_alive: 4, ..V4 }.to(&broker).await.ending().await, None);
    slow.send(&large[100..]).await;
    slow.expect(ack(PUBACK, 1)).await;
}

#[tokio::test]
async fn silence_ends_a_connection_unless_we_are_the_cause() {
    let broker = Broker::with_credits(MIB).await;
    let everything = broker.credits.acquire(MIB).await;
    let mut paused = Connect { keep_alive: 1, ..V4 }.to(&broker).await;
    paused.send(publish(1, 1, "x")).await;
    assert_eq!(Connect { keep_alive: 2, ..V5 }.to(&broker).await.ending().await, Some(0x8D));
    drop(everything);
    paused.expect(ack(PUBACK, 1)).await;
    paused.ping().await;
    assert_eq!(paused.ending().await, None);
}

#[tokio::test]
async fn pings_keep_a_connection_open() {
    let broker = Broker::start().await;
    let mut pinging = Connect { keep_alive: 2, ..V4 }.to(&broker).await;
    for _ in 0..3 {
        Connect { keep_alive: 1, ..V4 }.to(&broker).await.ending().await;
        pinging.ping().await;
    }
}
