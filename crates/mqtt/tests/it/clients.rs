//! Independent clients, and our own publisher.

use std::{
    collections::BTreeMap,
    io::Write,
    process::{Command, Stdio},
};

use ropeway_mqtt::{load::Load, publisher::Publisher};

use crate::support::*;

const MESSAGES: usize = 300;

fn expected() -> Vec<(u8, String)> {
    (0..3).cycle().zip(numbers(MESSAGES)).collect()
}

fn appended(broker: &Broker) -> Vec<(u8, String)> {
    broker.log.map(|record| (record.qos, text(record.payload)))
}

#[tokio::test]
async fn rumqttc_publishes_at_every_qos_in_mqtt_3_1_1() {
    use rumqttc::{AsyncClient, Event, MqttOptions, Packet, qos};
    let broker = Broker::start().await;
    let (client, mut events) = AsyncClient::new(MqttOptions::new("v4", "127.0.0.1", broker.address.port()), MESSAGES);
    for (level, payload) in expected() {
        client.publish("lift/a", qos(level).unwrap(), false, payload).await.unwrap();
    }
    let mut completed = 0;
    while completed < MESSAGES * 2 / 3 {
        let event = in_time(events.poll()).await.unwrap();
        completed += usize::from(matches!(event, Event::Incoming(Packet::PubAck(_) | Packet::PubComp(_))));
    }
    assert_eq!(appended(&broker), expected());
}

#[tokio::test]
async fn rumqttc_learns_our_limits_and_publishes_by_alias_at_every_qos_in_mqtt_5() {
    use rumqttc::v5::{
        AsyncClient, Event, MqttOptions,
        mqttbytes::{
            qos,
            v5::{Packet, PublishProperties},
        },
    };
    let broker = Broker::start().await;
    let (client, mut events) = AsyncClient::new(MqttOptions::new("", "127.0.0.1", broker.address.port()), MESSAGES);
    let Ok(Event::Incoming(Packet::ConnAck(connack))) = in_time(events.poll()).await else { panic!("no CONNACK") };
    let limits = connack.properties.unwrap();
    assert_eq!((limits.receive_max, limits.max_packet_size), (Some(16_384), Some(MIB as u32 + 1024)));
    assert!(limits.assigned_client_identifier.unwrap().starts_with("ropeway-"));

    for (level, payload) in expected() {
        let topic = if payload == "0" { "lift/a" } else { "" };
        let properties = PublishProperties { topic_alias: limits.topic_alias_max, ..Default::default() };
        client.publish_with_properties(topic, qos(level).unwrap(), false, payload, properties).await.unwrap();
    }
    let mut completed = 0;
    while completed < MESSAGES * 2 / 3 {
        let event = in_time(events.poll()).await.unwrap();
        completed += usize::from(matches!(event, Event::Incoming(Packet::PubAck(_) | Packet::PubComp(_))));
    }
    assert_eq!(appended(&broker), expected());
    assert_eq!(broker.log.map(|record| text(record.topic)), ["lift/a"; MESSAGES]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs mosquitto_pub: run cargo xtask test"]
async fn mosquitto_pub_publishes_at_every_qos_in_every_version() {
    for version in ["31", "311", "5"] {
        for qos in 0..3 {
            let broker = Broker::start().await;
            let mosquitto_pub = |arguments: &[&str]| {
                let mut command = Command::new("mosquitto_pub");
                command.args(["-h", "127.0.0.1", "-p", &broker.address.port().to_string(), "-i", "gateway"]);
                command.args(["-V", version, "-q", &qos.to_string(), "-t", "lift/a"]).args(arguments);
                command.stdin(Stdio::piped()).spawn().expect("mosquitto_pub is on PATH")
            };
            assert!(mosquitto_pub(&["-m", "0"]).wait().unwrap().success());
            let mut lines = mosquitto_pub(&["-l"]);
            lines.stdin.take().unwrap().write_all((numbers(MESSAGES)[1..].join("\n") + "\n").as_bytes()).unwrap();
            assert!(lines.wait().unwrap().success());
            broker.log.wait_for(MESSAGES).await;
            assert_eq!(
                appended(&broker),
                numbers(MESSAGES).into_iter().map(|number| (qos, number)).collect::<Vec<_>>()
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_standard_load_arrives_whole_and_in_order_at_any_window() {
    // The last case wraps the packet ids.
    for (clients, window, messages) in [(1, 1, 200), (300, 1, 1000), (8, 1000, 20_000), (1, u16::MAX, 70_000)] {
        let broker = Broker::with_credits(MIB).await;
        let load = Load::ending_now(250, messages);
        in_time(load.publish(broker.address, clients, window, messages)).await.unwrap();

        let (mut sent, mut appended) = (BTreeMap::<_, Vec<u8>>::new(), BTreeMap::<_, Vec<u8>>::new());
        let mut generator = load.generator();
        for _ in 0..messages {
            let message = generator.next_message();
            sent.entry(message.topic.to_owned()).or_default().extend_from_slice(message.payload);
        }
        broker.log.map(|record| appended.entry(text(record.topic)).or_default().extend_from_slice(record.payload));
        assert!(appended == sent, "{clients} clients with a window of {window}");
    }
}

#[tokio::test]
async fn the_publisher_keeps_to_its_window_and_knows_what_was_acknowledged_before_an_error() {
    let broker = Broker::start().await;
    broker.log.hold();
    let mut publisher = Publisher::connect(broker.address, "windowed", 3).await.unwrap();
    let publishing = async {
        loop {
            if let Err(error) = publisher.publish("t", b"x").await {
                return error;
            }
        }
    };
    let script = async {
        broker.log.wait_for(3).await;
        broker.log.answer(0, Ok(()));
        broker.log.wait_for(6).await;
        broker.log.answer(1, Err(ropeway_core::log::LogError::Closed));
    };
    let (error, ()) = in_time(async { tokio::join!(publishing, script) }).await;
    assert_eq!(error.kind(), std::io::ErrorKind::UnexpectedEof);
    assert_eq!((publisher.published(), publisher.acknowledged(), broker.log.count()), (6, 3, 6));
}
