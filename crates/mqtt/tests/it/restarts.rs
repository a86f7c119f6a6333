//! What survives a restart, and what a log that is full or has moved on does to subscribers.

use std::sync::atomic::Ordering::Relaxed;

use ropeway_core::{log::Log, status::AlarmKind};
use ropeway_mqtt::BrokerOptions;

use crate::{site::*, support::*, wire::*};

const PERSISTENT: Connect = Connect { id: "plc", clean: false, ..V4 };

fn padded(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{number:0500}")).collect()
}

/// Little enough for subscribers that fall behind to be served from the log.
fn little_memory() -> BrokerOptions {
    BrokerOptions { memory_bytes: 64 * 1024, ..Default::default() }
}

#[tokio::test]
async fn a_qos_2_id_is_remembered_across_power_losses_until_it_is_released() {
    let mut site = Site::with(64 * MIB, &["store"], BrokerOptions::default()).await;
    for (release, appended) in [(false, 1), (false, 1), (true, 1), (true, 2), (false, 3), (false, 3)] {
        let mut client = PERSISTENT.to(&site.broker).await;
        client.send(publish(2, 7, "x")).await;
        client.expect(ack(PUBREC, 7)).await;
        if release {
            client.send(ack(PUBREL, 7)).await;
            client.expect(ack(PUBCOMP, 7)).await;
        }
        site = site.lose_power().await;
        assert_eq!(site.log.backlog("store").unwrap().messages, appended);
    }
    Connect { clean: true, ..PERSISTENT }.to(&site.broker).await;
    site = site.lose_power().await;
    assert!(!PERSISTENT.to(&site.broker).await.session_present);
}

#[tokio::test]
async fn sessions_and_retained_messages_outlive_the_segments_that_held_them() {
    let site = Site::with(MIB / 4, &[], BrokerOptions::default()).await;
    let mut client = PERSISTENT.to(&site.broker).await;
    client.subscribe("cmd/#", 1).await;
    client.send([retained("state", "on"), publish(2, 7, "x")].concat()).await;
    client.expect(ack(PUBACK, 1)).await;
    client.expect(ack(PUBREC, 7)).await;
    V4.to(&site.broker).await.publish_all(&padded(2000)).await;

    let site = site.lose_power().await;
    let mut client = PERSISTENT.to(&site.broker).await;
    client.send(publish(2, 7, "x")).await;
    client.expect(ack(PUBREC, 7)).await;
    client.subscribe("state", 1).await;
    assert_eq!(client.take(1).await, ["on"]);
    let counters = &site.broker.monitor.counters;
    assert_eq!([&counters.accepted, &counters.skipped].map(|counter| counter.load(Relaxed)), [0, 0]);
}

#[tokio::test]
async fn an_absent_subscriber_gets_its_messages_in_order_across_restarts() {
    let site = Site::with(16 * MIB, &[], little_memory()).await;
    PERSISTENT.to(&site.broker).await.subscribe("lift/#", 1).await;
    let site = site.lose_power().await;
    let (mut publisher, payloads) = (V4.to(&site.broker).await, padded(6000));
    // Many topics, so that the order has to be put together from all of the log's partitions.
    for payloads in payloads.chunks(200) {
        let to = |(text, at): (&String, u8)| packet(0x32, &[&string(&format!("lift/{at}")), &[0, 1], text.as_bytes()]);
        publisher.send(payloads.iter().zip(0..).flat_map(to).collect::<Vec<_>>()).await;
        for _ in payloads {
            publisher.expect(ack(PUBACK, 1)).await;
        }
    }

    let site = site.lose_power().await;
    let mut subscriber = PERSISTENT.to(&site.broker).await;
    assert!(subscriber.session_present);
    assert_eq!(subscriber.take(2500).await, payloads[..2500]);
    subscriber.finish().await;

    let site = site.restart().await;
    let mut subscriber = PERSISTENT.to(&site.broker).await;
    assert_eq!(subscriber.take(3500).await, payloads[2500..]);
    subscriber.ping().await;
}

#[tokio::test]
async fn a_qos_2_delivery_goes_on_from_where_a_power_loss_found_it() {
    let site = Site::start().await;
    let mut client = PERSISTENT.to(&site.broker).await;
    client.subscribe("lift/a", 2).await;
    let mut publisher = V4.to(&site.broker).await;
    publisher.send([publish(2, 1, "one"), publish(2, 2, "two")].concat()).await;
    let (one, two) = (client.receive().await, client.receive().await);
    client.send(ack(PUBREC, one.packet_id)).await;
    client.expect(ack(PUBREL, one.packet_id)).await;

    let site = site.lose_power().await;
    let mut client = PERSISTENT.to(&site.broker).await;
    client.expect(ack(PUBREL, one.packet_id)).await;
    assert_eq!(client.receive().await, Delivered { first_byte: 0x3C, ..two });
    client.ping().await;
}

#[tokio::test]
async fn a_shared_subscription_keeps_its_backlog_across_a_power_loss() {
    let site = Site::start().await;
    let mut member = PERSISTENT.to(&site.broker).await;
    member.subscribe("$share/workers/lift/#", 1).await;
    member.finish().await;
    V4.to(&site.broker).await.publish_all(&numbers(50)).await;
    let site = site.lose_power().await.restart().await;
    assert_eq!(PERSISTENT.to(&site.broker).await.take(50).await, numbers(50));
}

#[tokio::test]
async fn a_subscriber_that_stalls_never_stops_intake_and_what_it_skips_is_counted() {
    let site = Site::with(MIB / 4, &[], BrokerOptions { prefetch: 1, ..little_memory() }).await;
    let mut subscriber = V4.to(&site.broker).await;
    subscriber.subscribe("#", 1).await;
    let payloads = padded(3000);
    V4.to(&site.broker).await.publish_all(&payloads).await;
    let mut received = Vec::new();
    while received.last() != payloads.last() {
        received.extend(subscriber.take(1).await);
    }
    subscriber.ping().await;
    assert!(received.is_sorted() && received.len() < 1000);
    assert_eq!(received.len() as u64 + site.broker.monitor.counters.skipped.load(Relaxed), 3000);
}

#[tokio::test]
async fn a_subscriber_comes_and_drains_while_the_log_is_full() {
    let site = Site::with(MIB / 4, &["store"], little_memory()).await;
    let mut subscriber = PERSISTENT.to(&site.broker).await;
    subscriber.subscribe("#", 1).await;
    subscriber.finish().await;
    let (mut publisher, payloads) = (V4.to(&site.broker).await, padded(600));
    publisher.send(payloads.iter().flat_map(|text| publish(1, 1, text)).collect::<Vec<_>>()).await;
    let monitor = &site.broker.monitor;
    wait_until(|| monitor.alarms().iter().any(|alarm| alarm.kind == AlarmKind::LogFull)).await;

    let accepted = monitor.counters.accepted.load(Relaxed) as usize;
    let mut subscriber = PERSISTENT.to(&site.broker).await;
    assert_eq!(subscriber.take(accepted).await, payloads[..accepted]);
    assert_eq!(subscriber.subscribe("more", 1).await, 1);
}

#[tokio::test]
async fn messages_larger_than_every_budget_reach_several_subscribers() {
    let site = Site::with(64 * MIB, &[], little_memory()).await;
    let mut subscribers = [V4.to(&site.broker).await, V4.to(&site.broker).await];
    for subscriber in &mut subscribers {
        subscriber.subscribe("#", 1).await;
    }
    let payloads = Vec::from_iter(["a", "b", "c", "d"].map(|letter| letter.repeat(MIB)));
    V4.to(&site.broker).await.publish_all(&payloads).await;
    let [first, second] = &mut subscribers;
    assert!(tokio::join!(first.take(4), second.take(4)) == (payloads.clone(), payloads));
}
