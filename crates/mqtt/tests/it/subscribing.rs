//! Delivery, prefetch, shared subscriptions, retained messages and their limits.

use std::{process::Command, time::Duration};

use ropeway_mqtt::{BrokerOptions, ListenerOptions, Policy, Rule, RuleFilter};
use rumqttc::v5::{
    AsyncClient, Event, MqttOptions,
    mqttbytes::{
        QoS,
        v5::{Packet, PublishProperties, SubscribeProperties},
    },
};

use crate::{site::*, support::*, wire::*};

const PERSISTENT: Connect = Connect { id: "hmi", clean: false, ..V4 };

async fn subscribe_v5(client: &mut Client, filter: &str, options: u8) -> u8 {
    client.send(packet(0x82, &[&[0, 1, 0], &string(filter), &[options]])).await;
    *client.next().await.unwrap().last().unwrap()
}

#[tokio::test]
async fn rumqttc_receives_at_every_qos_with_properties_and_its_subscription_id() {
    let site = Site::start().await;
    let (client, mut events) = AsyncClient::new(MqttOptions::new("v5", "127.0.0.1", site.broker.address.port()), 400);
    let id = SubscribeProperties { id: Some(456_789), user_properties: Vec::new() };
    client.subscribe_with_properties("lift/+", QoS::ExactlyOnce, id).await.unwrap();
    let levels = [QoS::AtMostOnce, QoS::AtLeastOnce, QoS::ExactlyOnce].into_iter().cycle();
    let properties = PublishProperties { user_properties: vec![("unit".into(), "m/s".into())], ..Default::default() };
    for (qos, payload) in levels.clone().zip(numbers(300)) {
        client.publish_with_properties("lift/a", qos, false, payload, properties.clone()).await.unwrap();
    }
    for (qos, payload) in levels.zip(numbers(300)) {
        let publish = loop {
            if let Event::Incoming(Packet::Publish(publish)) = in_time(events.poll()).await.unwrap() {
                break publish;
            }
        };
        assert_eq!((publish.qos, text(&publish.payload)), (qos, payload));
        let expected = PublishProperties { subscription_identifiers: vec![456_789], ..properties.clone() };
        assert_eq!(publish.properties, Some(expected));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs mosquitto_sub: run cargo xtask test"]
async fn mosquitto_sub_resumes_its_session_at_every_qos_in_every_version() {
    let site = Site::start().await;
    for (version, qos) in ["31", "311", "5"].into_iter().flat_map(|version| ["0", "1", "2"].map(|qos| (version, qos))) {
        let mosquitto_sub = |arguments: &[&str]| {
            let mut command = Command::new("mosquitto_sub");
            command.args(["-h", "127.0.0.1", "-p", &site.broker.address.port().to_string(), "-W", "60", "-c"]);
            command.args(["-i", &format!("{version}-{qos}"), "-V", version, "-q", qos, "-t", "lift/#"]).args(arguments);
            text(&command.output().expect("mosquitto_sub is on PATH").stdout)
        };
        mosquitto_sub(&["-E"]);
        let mut publisher = V4.to(&site.broker).await;
        publisher
            .send(numbers(100).iter().zip(1..).flat_map(|(text, id)| publish(2, id, text)).collect::<Vec<_>>())
            .await;
        assert_eq!(Vec::from_iter(mosquitto_sub(&["-C", "100"]).lines()), numbers(100));
        publisher.finish().await;
    }
}

#[tokio::test]
async fn no_more_than_the_prefetch_is_unacknowledged_and_a_return_resends_it() {
    let site = Site::with(MIB, &[], BrokerOptions { prefetch: 2, ..Default::default() }).await;
    let (mut old, mut new) =
        (PERSISTENT.to(&site.broker).await, Connect { properties: b"\x21\0\x01", ..V5 }.to(&site.broker).await);
    old.subscribe("#", 1).await;
    subscribe_v5(&mut new, "#", 1).await;
    V4.to(&site.broker).await.publish_all(&numbers(4)).await;

    new.expect(publish_v5("lift/a", &[], "0")).await;
    new.ping().await;
    let (first, second) = (old.receive().await, old.receive().await);
    old.ping().await;
    old.send(ack(PUBACK, second.packet_id)).await;
    assert_eq!(old.receive().await.payload, "2");

    let mut old = PERSISTENT.to(&site.broker).await;
    assert_eq!(old.receive().await, Delivered { first_byte: 0x3A, ..first });
    assert_eq!(old.take(2).await, ["2", "3"]);
}

#[tokio::test]
async fn packet_ids_wrap_around() {
    let site = Site::start().await;
    let mut subscriber = V4.to(&site.broker).await;
    subscriber.subscribe("#", 1).await;
    let (mut publisher, payloads) = (V4.to(&site.broker).await, numbers(66_000));
    assert!(tokio::join!(subscriber.take(66_000), publisher.publish_all(&payloads)).0 == payloads);
}

#[tokio::test]
async fn a_message_is_delivered_only_once_the_log_has_accepted_it() {
    let broker = Broker::start().await;
    let (mut subscriber, mut publisher) = (V4.to(&broker).await, V4.to(&broker).await);
    subscriber.subscribe("#", 1).await;
    broker.log.hold();
    publisher.send(publish(1, 1, "x")).await;
    broker.log.wait_for(1).await;
    subscriber.ping().await;
    broker.log.release();
    assert_eq!(subscriber.take(1).await, ["x"]);

    subscriber.send(packet(0xA2, &[&[0, 6], &string("#")])).await;
    subscriber.expect([0xB0, 2, 0, 6]).await;
    V4.to(&broker).await.publish_all(&numbers(1)).await;
    subscriber.ping().await;
}

#[tokio::test]
async fn without_a_sequence_subscriptions_end_with_the_connection_and_the_client_is_told() {
    let broker = Broker::start().await;
    PERSISTENT.to(&broker).await.subscribe("#", 1).await;
    assert!(!PERSISTENT.to(&broker).await.session_present);
    let mut client = Client::open(&broker).await;
    client.send(V5.packet()).await;
    assert!(String::from_utf8_lossy(&client.next().await.unwrap()).contains("end with the connection"));
}

#[tokio::test]
async fn a_groups_members_take_turns_and_one_that_leaves_hands_back_what_it_held() {
    let site = Site::start().await;
    let mut members = [V4.to(&site.broker).await, V4.to(&site.broker).await];
    for member in &mut members {
        member.subscribe("$share/workers/lift/+", 1).await;
        member.ping().await;
    }
    let mut publisher = V4.to(&site.broker).await;
    for (number, member) in numbers(4).into_iter().zip([0, 1, 0, 1]) {
        publisher.publish_all(std::slice::from_ref(&number)).await;
        assert_eq!(members[member].receive().await.payload, number);
    }
    let [mut staying, mut leaving] = members;
    leaving.finish().await;
    assert_eq!(staying.take(2).await, ["1", "3"]);
    staying.ping().await;
}

#[tokio::test]
async fn what_a_member_hands_back_does_not_repeat_what_the_others_took() {
    let site = Site::with(MIB, &[], BrokerOptions { prefetch: 20, ..Default::default() }).await;
    let mut members = [Connect { id: "leaving", ..V4 }.to(&site.broker).await, V4.to(&site.broker).await];
    for member in &mut members {
        member.subscribe("$share/workers/lift/+", 1).await;
        member.ping().await;
    }
    let (mut publisher, payloads) = (V4.to(&site.broker).await, numbers(41));
    for (number, member) in payloads[..40].iter().zip([0, 1].into_iter().cycle()) {
        publisher.publish_all(std::slice::from_ref(number)).await;
        assert_eq!(&members[member].receive().await.payload, number);
    }
    // Its successor is answered only once the session has ended.
    Connect { id: "leaving", ..V4 }.to(&site.broker).await;
    publisher.publish_all(&payloads[40..]).await;
    let [_, mut staying] = members;
    staying.send((1..=20).flat_map(|id| ack(PUBACK, id)).collect::<Vec<_>>()).await;
    assert_eq!(staying.take(21).await, Vec::from_iter(payloads.into_iter().step_by(2)));
}

#[tokio::test]
async fn subscribing_again_does_not_put_a_retained_message_ahead_of_older_ones() {
    let site = Site::with(MIB, &[], BrokerOptions { prefetch: 1, ..Default::default() }).await;
    let (mut subscriber, mut publisher) = (V4.to(&site.broker).await, V4.to(&site.broker).await);
    subscriber.subscribe("state", 1).await;
    for payload in numbers(3) {
        publisher.send(retained("state", &payload)).await;
        publisher.expect(ack(PUBACK, 1)).await;
    }
    let first = subscriber.receive().await;
    subscriber.subscribe("state", 1).await;
    publisher.send(packet(0x32, &[&string("state"), &[0, 1], b"3"])).await;
    publisher.expect(ack(PUBACK, 1)).await;
    subscriber.send(ack(PUBACK, first.packet_id)).await;
    assert_eq!(subscriber.take(4).await, ["1", "2", "2", "3"]);
}

#[tokio::test]
async fn an_expired_retained_message_gives_up_its_room() {
    let site = Site::with(MIB, &[], BrokerOptions { max_retained_bytes: 250, ..Default::default() }).await;
    let mut publisher = V5.to(&site.broker).await;
    publisher.send(packet(0x33, &[&string("a"), b"\0\x01\x05\x02\0\0\0\x01brief"])).await;
    publisher.expect(ack(PUBACK, 1)).await;
    in_time(async {
        loop {
            publisher.send(packet(0x33, &[&string("b"), b"\0\x01\0lasting"])).await;
            if publisher.next().await == Some(ack(PUBACK, 1)) {
                break;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    })
    .await;
}

#[tokio::test]
async fn retained_messages_are_replaced_and_removed_within_their_limit() {
    let site = Site::with(MIB, &[], BrokerOptions { max_retained_bytes: 600, ..Default::default() }).await;
    let mut publisher = V4.to(&site.broker).await;
    for (topic, payload) in [("a", "old"), ("a/b", "gone"), ("ab", "other"), ("a", "new"), ("a/b", ""), ("a/c", "c")] {
        publisher.send(retained(topic, payload)).await;
        publisher.expect(ack(PUBACK, 1)).await;
    }
    let mut refused = V5.to(&site.broker).await;
    refused.send(packet(0x33, &[&string("a/d"), &[0, 1, 0], b"too much"])).await;
    refused.expect([PUBACK, 3, 0, 1, 0x97]).await;

    let mut subscriber = V4.to(&site.broker).await;
    subscriber.subscribe("a/#", 1).await;
    publisher.send(retained("a", "now")).await;
    for (first_byte, payload) in [(0x33, "new"), (0x33, "c"), (0x32, "now")] {
        let delivered = subscriber.receive().await;
        assert_eq!((delivered.first_byte, delivered.payload.as_str()), (first_byte, payload));
    }
}

#[tokio::test]
async fn a_will_reaches_subscribers_and_no_local_hides_a_clients_own_messages() {
    let site = Site::start().await;
    let mut client = Connect { id: "bridge", ..V5 }.to(&site.broker).await;
    subscribe_v5(&mut client, "#", 0b101).await;
    client.send(publish_v5("own", &[], "x")).await;
    client.expect(ack(PUBACK, 1)).await;
    drop(Connect { will: Some(("status", &[])), ..V4 }.to(&site.broker).await);
    client.expect(publish_v5("status", &[], "gone")).await;
}

#[tokio::test]
async fn expired_and_oversized_messages_are_left_out_and_topics_are_aliased() {
    let site = Site::start().await;
    // A session for an hour, packets of up to 64 bytes, and one alias.
    let connect = Connect { level: 5, properties: b"\x11\0\0\x0e\x10\x27\0\0\0\x40\x22\0\x01", ..PERSISTENT };
    let mut subscriber = connect.to(&site.broker).await;
    subscribe_v5(&mut subscriber, "t", 1).await;
    subscriber.finish().await;
    let mut publisher = V5.to(&site.broker).await;
    let large = "x".repeat(64);
    for (expiry, payload) in [(&b"\x02\0\0\0\x01"[..], "brief"), (b"", &large), (b"\x02\0\0\0\x7f", "a"), (b"", "b")] {
        publisher.send(publish_v5("t", expiry, payload)).await;
        publisher.expect(ack(PUBACK, 1)).await;
    }
    tokio::time::sleep(Duration::from_secs(1)).await;

    let mut subscriber = connect.to(&site.broker).await;
    let first = subscriber.next().await.unwrap();
    assert!(first[12] < 0x7F);
    assert_eq!(first, publish_v5("t", &[2, 0, 0, 0, first[12], 0x23, 0, 1], "a"));
    subscriber.expect(packet(0x32, &[b"\0\0\0\x02\x03\x23\0\x01b"])).await;
}

#[tokio::test]
async fn a_subscription_is_refused_with_its_reason_and_a_denied_topic_is_never_delivered() {
    let filters = |text| vec![RuleFilter::parse(text).unwrap()];
    let (publish, subscribe, deny_subscribe) = (filters("#"), filters("lift/#"), filters("lift/secret"));
    let policy = Policy { rules: vec![Rule { users: None, publish, subscribe, deny_subscribe }], ..Default::default() };
    let broker = BrokerOptions { max_subscriptions: 1, ..Default::default() };
    let broker = Broker::with(ListenerOptions { policy, broker, ..Default::default() }, MIB, |_| {}).await;
    let mut client = V5.to(&broker).await;
    let codes = [("lift/#/a", 0x8F), ("$share/+/lift", 0x8F), ("#", 0x87), ("lift/secret", 0x87), ("lift/+", 0)];
    for (filter, code) in codes.into_iter().chain([("lift/+", 0), ("lift/b", 0x97)]) {
        assert_eq!(subscribe_v5(&mut client, filter, 0).await, code, "{filter}");
    }
    assert_eq!(V4.to(&broker).await.subscribe("#", 0).await, 0x80);
    let mut publisher = V5.to(&broker).await;
    publisher.send([publish_v5("lift/secret", &[], "no"), publish_v5("lift/a", &[], "yes")].concat()).await;
    client.expect(packet(0x30, &[&string("lift/a"), b"\0yes"])).await;
}

#[tokio::test]
async fn a_client_that_exceeds_the_receive_maximum_is_disconnected() {
    let broker = Broker::start().await;
    broker.log.hold();
    let mut client = V5.to(&broker).await;
    let to = |id: u16| packet(0x32, &[&string("t"), &id.to_be_bytes(), &[0]]);
    client.send((1..=16_385).flat_map(to).collect::<Vec<_>>()).await;
    broker.log.wait_for(16_384).await;
    broker.log.release();
    for id in 1..=16_384 {
        client.expect(ack(PUBACK, id)).await;
    }
    assert_eq!(client.ending().await, Some(0x93));
}
