//! What is appended, and when it is acknowledged.

use ropeway_core::{Attribute, Time, log::LogError};

use crate::{support::*, wire::*};

#[tokio::test]
async fn acknowledgements_wait_for_their_own_receipt_and_all_earlier_ones() {
    let broker = Broker::start().await;
    broker.log.hold();
    let mut client = V4.to(&broker).await;
    for (qos, packet_id) in [(1, 1), (2, 2), (1, 3)] {
        client.send(publish(qos, packet_id, "x")).await;
        broker.log.wait_for(packet_id.into()).await;
    }
    broker.log.answer(1, Ok(()));
    client.ping().await;
    broker.log.answer(0, Ok(()));
    client.expect(ack(PUBACK, 1)).await;
    client.expect(ack(PUBREC, 2)).await;
    client.ping().await;
    broker.log.answer(2, Ok(()));
    client.expect(ack(PUBACK, 3)).await;
}

#[tokio::test]
async fn nothing_is_acknowledged_from_a_failed_append_onwards() {
    let broker = Broker::start().await;
    broker.log.hold();
    let mut client = V5.to(&broker).await;
    for count in 1..=2 {
        client.send(publish_v5("t", &[], "x")).await;
        broker.log.wait_for(count).await;
    }
    broker.log.answer(0, Err(LogError::Failed("disk".into())));
    broker.log.answer(1, Ok(()));
    assert_eq!(client.ending().await, Some(0x80));
}

#[tokio::test]
async fn a_record_keeps_its_topic_flags_and_arrival_time_in_mqtt_3_1_too() {
    let broker = Broker::start().await;
    let before = Time::now();
    let mut client = Connect { level: 3, id: "old", ..V4 }.to(&broker).await;
    client.send(packet(0x33, &[&string("缆车/é"), &[0, 9]])).await;
    client.expect(ack(PUBACK, 9)).await;
    let seen = broker.log.map(|record| {
        assert!((before..=Time::now()).contains(&record.arrival));
        (text(record.topic), record.qos, record.retain, record.payload.len(), record.attributes.count())
    });
    assert_eq!(seen, [("缆车/é".to_owned(), 1, true, 0, 0)]);
}

#[tokio::test]
async fn packets_may_be_cut_anywhere_and_need_not_wait_for_connack() {
    let broker = Broker::start().await;
    let payloads = [0, 1, 117, 118, 2030, 2050, 17_000, 200_000, 3].map(|bytes| "x".repeat(bytes));
    let publishes = payloads.iter().zip(1..).map(|(payload, packet_id)| publish(1, packet_id, payload));
    let bytes: Vec<u8> = [V4.packet()].into_iter().chain(publishes).flatten().collect();
    let chunk_sizes = [1, 7, 1500, 70_000, bytes.len()];
    for chunk_bytes in chunk_sizes {
        let mut client = Client::open(&broker).await;
        let (head, tail) = bytes.split_at(bytes.len().min(5000 * chunk_bytes));
        for chunk in head.chunks(chunk_bytes).chain([tail]) {
            client.send(chunk).await;
            tokio::task::yield_now().await;
        }
        client.expect([0x20, 2, 0, 0]).await;
        for packet_id in 1..=payloads.len() as u16 {
            client.expect(ack(PUBACK, packet_id)).await;
        }
    }
    assert!(broker.log.payloads() == chunk_sizes.map(|_| payloads.clone()).concat());
}

#[tokio::test]
async fn what_was_sent_before_a_close_is_appended_though_credit_comes_later() {
    let broker = Broker::with_credits(4096).await;
    broker.log.hold();
    let mut client = V4.to(&broker).await;
    client.send(numbers(2000).iter().flat_map(|number| publish(1, 1, number)).collect::<Vec<_>>()).await;
    drop(client);
    broker.log.wait_for(1).await;
    broker.log.release();
    broker.wait_for_connections(0).await;
    assert_eq!(broker.log.payloads(), numbers(2000));
    assert_eq!(broker.credits.available(), 4096);
}

#[tokio::test]
async fn aliases_are_resolved_and_other_properties_kept() {
    let broker = Broker::start().await;
    let mut client = V5.to(&broker).await;
    let (no_expiry, alias, unit) = (&b"\x02\0\0\0\0"[..], &b"\x23\0\x07"[..], &b"\x26\0\x04unit\0\x03m/s"[..]);
    for (topic, properties) in [("a", &[no_expiry, alias, unit].concat()[..]), ("", alias), ("b", alias), ("", alias)] {
        client.send(publish_v5(topic, properties, "x")).await;
        client.expect(ack(PUBACK, 1)).await;
    }
    assert_eq!(broker.log.map(|record| text(record.topic)), ["a", "a", "b", "b"]);
    let kept = [no_expiry, unit].concat();
    let has_kept = |record: ropeway_core::Record<'_>| record.attributes.eq([Attribute::MqttProperties(&kept)]);
    assert_eq!(broker.log.map(has_kept), [true, false, false, false]);
    assert_eq!(broker.log.map(|record| record.attributes.count()), [1, 0, 0, 0]);
}

#[tokio::test]
async fn a_shutdown_sends_the_outstanding_acknowledgements_and_then_closes() {
    let broker = Broker::start().await;
    broker.log.hold();
    let (mut busy, mut idle, mut unconnected) =
        (V5.to(&broker).await, V4.to(&broker).await, Client::open(&broker).await);
    busy.send(publish_v5("t", &[], "before")).await;
    broker.log.wait_for(1).await;
    broker.shutdown.cancel();
    assert_eq!((idle.ending().await, unconnected.ending().await), (None, None));
    busy.send(publish_v5("t", &[], "after")).await;
    broker.log.release();
    busy.expect(ack(PUBACK, 1)).await;
    assert_eq!(busy.ending().await, Some(0x8B));
    in_time(broker.task).await.unwrap();
    assert_eq!(broker.log.payloads(), ["before"]);
}

#[tokio::test]
async fn a_shutdown_does_not_wait_for_ever_on_a_full_log() {
    let broker = Broker::start().await;
    broker.log.hold();
    let mut client = V4.to(&broker).await;
    client.send(publish(1, 1, "x")).await;
    broker.log.wait_for(1).await;
    broker.shutdown.cancel();
    in_time(broker.task).await.unwrap();
    assert_eq!(client.next().await, None);
}
