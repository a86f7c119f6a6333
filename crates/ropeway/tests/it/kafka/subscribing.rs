//! MQTT subscribers of an instance whose log is on Kafka.

use anyhow::{Result, anyhow};
use ropeway_testkit::{
    instance::{DEADLINE, Instance},
    kafka::Kafka,
};
use rumqttc::{Client, Event, MqttOptions, Packet, QoS};

use crate::support::BINARY;

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn a_subscription_gets_what_this_instance_accepts_and_ends_with_its_connection() -> Result<()> {
    let (kafka, name) = (Kafka::shared()?, format!("t{:08x}", fastrand::u32(..)));
    let log = format!("[log]\nkafka = \"main\"\ntopic = \"{name}\"\ngroup = \"{name}\"");
    let mut instance = Instance::new(BINARY, &format!("{log}\n[kafka.main]\nbrokers = [\"{}\"]", kafka.address()))?;
    instance.run(&["--only", "intake"])?;
    for _ in 0..2 {
        let mut options = MqttOptions::new("hmi", "127.0.0.1", instance.mqtt.port());
        options.set_clean_session(false);
        let (client, mut connection) = Client::new(options, 100);
        client.subscribe("lift/#", QoS::AtLeastOnce)?;
        (0..50).try_for_each(|n| client.publish(format!("lift/{n}"), QoS::AtLeastOnce, false, [n]))?;
        let mut received = Vec::new();
        while received.len() < 50 {
            match connection.recv_timeout(DEADLINE).map_err(|error| anyhow!("{error:?}"))?? {
                Event::Incoming(Packet::ConnAck(connack)) => assert!(!connack.session_present),
                Event::Incoming(Packet::Publish(publish)) => received.push(publish.payload[0]),
                _ => {}
            }
        }
        assert_eq!(received, Vec::from_iter(0..50));
    }
    Ok(())
}
