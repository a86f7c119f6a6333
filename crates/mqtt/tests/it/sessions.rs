//! QoS 2, takeover and wills.

use ropeway_core::{Attribute, log::LogError};

use crate::{support::*, wire::*};

const PERSISTENT: Connect = Connect { id: "plc", clean: false, ..V4 };
const SESSION_EXPIRY_AN_HOUR: &[u8] = b"\x11\0\0\x0e\x10";

#[tokio::test]
async fn a_qos_2_resend_is_appended_once_until_its_id_is_released() {
    let broker = Broker::start().await;
    broker.log.hold();
    let mut client = V4.to(&broker).await;
    for _ in 0..2 {
        client.send(publish(2, 7, "first")).await;
        client.ping().await;
    }
    broker.log.release();
    client.send([ack(PUBREL, 7), publish(2, 7, "second")].concat()).await;
    for reply in [PUBREC, PUBREC, PUBCOMP, PUBREC] {
        client.expect(ack(reply, 7)).await;
    }
    assert_eq!(broker.log.payloads(), ["first", "second"]);
}

#[tokio::test]
async fn mqtt_5_is_told_when_it_releases_an_unknown_id() {
    let broker = Broker::start().await;
    let mut client = V5.to(&broker).await;
    client.send([PUBREL, 4, 0, 7, 0, 0]).await;
    client.expect([PUBCOMP, 3, 0, 7, 0x92]).await;
}

#[tokio::test]
async fn only_a_resumed_session_remembers_qos_2_ids() {
    let broker = Broker::start().await;
    let clean = Connect { clean: true, ..PERSISTENT };
    let visits = [(PERSISTENT, false, 1), (PERSISTENT, true, 1), (clean, false, 2), (PERSISTENT, false, 3)];
    for (connect, session_present, appended) in visits {
        let mut client = connect.to(&broker).await;
        client.send(publish(2, 7, "x")).await;
        client.expect(ack(PUBREC, 7)).await;
        assert_eq!((client.session_present, broker.log.count()), (session_present, appended));
        drop(client);
        broker.wait_for_connections(0).await;
    }
}

#[tokio::test]
async fn an_mqtt_5_session_lasts_as_long_as_its_expiry_says() {
    let broker = Broker::start().await;
    let lasting = Connect { level: 5, properties: SESSION_EXPIRY_AN_HOUR, ..PERSISTENT };
    assert!(!Connect { properties: &[], ..lasting }.to(&broker).await.session_present);
    assert!(!lasting.to(&broker).await.session_present);
    let mut client = lasting.to(&broker).await;
    assert!(client.session_present);
    client.send(packet(0xE0, &[b"\0\x05\x11\0\0\0\0"])).await;
    assert_eq!(client.ending().await, None);
    assert!(!lasting.to(&broker).await.session_present);
}

#[tokio::test]
async fn the_resend_of_a_qos_2_message_that_the_log_refused_is_not_a_duplicate() {
    let broker = Broker::start().await;
    broker.log.hold();
    let mut client = PERSISTENT.to(&broker).await;
    for (packet_id, payload) in [(1, "refused"), (2, "accepted")] {
        client.send(publish(2, packet_id, payload)).await;
        broker.log.wait_for(packet_id.into()).await;
    }
    broker.log.answer(0, Err(LogError::Failed("disk".into())));
    broker.log.release();
    assert_eq!(client.next().await, None);

    let mut client = PERSISTENT.to(&broker).await;
    client.send([publish(2, 1, "refused"), publish(2, 2, "accepted")].concat()).await;
    client.expect(ack(PUBREC, 1)).await;
    client.expect(ack(PUBREC, 2)).await;
    assert_eq!(broker.log.payloads(), ["refused", "accepted", "refused"]);
}

#[tokio::test]
async fn a_takeover_comes_after_everything_that_the_old_connection_sent_and_its_will() {
    let broker = Broker::with_credits(4096).await;
    broker.log.hold();
    let mut old = Connect { id: "plc", will: Some(("status", &[])), ..V4 }.to(&broker).await;
    old.send(numbers(2000).iter().flat_map(|number| publish(0, 0, number)).collect::<Vec<_>>()).await;
    broker.log.wait_for(1).await;

    let mut new = Client::open(&broker).await;
    new.send([Connect { id: "plc", ..V4 }.packet(), publish(1, 1, "new")].concat()).await;
    broker.wait_for_connections(2).await;
    broker.log.release();
    new.expect([0x20, 2, 0, 0]).await;
    new.expect(ack(PUBACK, 1)).await;
    assert_eq!(old.next().await, None);
    assert_eq!(broker.log.payloads(), [numbers(2000), vec!["gone".into(), "new".into()]].concat());
}

#[tokio::test]
async fn mqtt_5_is_told_of_a_takeover_and_clients_without_ids_leave_each_other_alone() {
    let broker = Broker::start().await;
    let (mut first, _second) = (V5.to(&broker).await, V5.to(&broker).await);
    let named = Connect { id: "plc", ..V5 };
    let (mut old, _new) = (named.to(&broker).await, named.to(&broker).await);
    assert_eq!(old.ending().await, Some(0x8E));
    first.ping().await;
}

#[tokio::test]
async fn a_will_is_appended_unless_the_client_disconnects_normally() {
    let broker = Broker::start().await;
    let content_type = &b"\x03\0\x04text"[..];
    let endings: [(Connect, &str, &[u8]); 5] = [
        (V4, "polite", &DISCONNECT),
        (V5, "polite", &DISCONNECT),
        (V4, "vanished", &[]),
        (V4, "malformed", &[0, 0]),
        (V5, "asked", &[0xE0, 1, 0x04]),
    ];
    for (connect, topic, last_words) in endings {
        Connect { will: Some((topic, content_type)), ..connect }.to(&broker).await.send(last_words).await;
        broker.wait_for_connections(0).await;
    }
    broker.log.wait_for(3).await;
    assert_eq!(broker.log.map(|record| text(record.topic)), ["vanished", "malformed", "asked"]);
    let has_type = broker.log.map(|record| record.attributes.eq([Attribute::MqttProperties(content_type)]));
    assert_eq!(has_type, [false, false, true]);
    assert_eq!(broker.log.map(|record| (record.qos, record.payload == b"gone")), [(1, true); 3]);
}

#[tokio::test]
async fn a_delayed_will_comes_with_its_time_or_the_sessions_end_but_not_after_a_return() {
    let broker = Broker::start().await;
    let (a_second, an_hour) = (&b"\x18\0\0\0\x01"[..], &b"\x18\0\0\x0e\x10"[..]);
    let lasting = Connect { clean: false, properties: SESSION_EXPIRY_AN_HOUR, ..V5 };
    for (id, delay) in [("returns", an_hour), ("starts afresh", an_hour), ("stays away", an_hour), ("due", a_second)] {
        drop(Connect { id, will: Some((id, delay)), ..lasting }.to(&broker).await);
    }
    broker.log.wait_for(1).await;
    assert!(Connect { id: "returns", ..lasting }.to(&broker).await.session_present);
    Connect { id: "starts afresh", clean: true, ..lasting }.to(&broker).await;
    assert_eq!(broker.log.map(|record| text(record.topic)), ["due", "starts afresh"]);
    broker.shutdown.cancel();
    in_time(broker.task).await.unwrap();
    assert_eq!(broker.log.map(|record| text(record.topic)), ["due", "starts afresh", "stays away"]);
}
