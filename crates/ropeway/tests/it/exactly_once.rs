//! QoS 2 from a real client, which resends after every crash.

use std::{net::SocketAddr, thread, time::Duration};

use anyhow::{Result, ensure};
use ropeway_testkit::instance::{DEADLINE, Instance};
use rumqttc::{Client, Event, MqttOptions, Packet, QoS};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::support::{BINARY, column};

const WINDOW: u64 = 50;

#[test]
fn a_qos_2_client_that_resends_through_twenty_kills_has_each_message_stored_once() -> Result<()> {
    // A small log, so that packet ids also have to outlive the segments that held them.
    let mut instance = Instance::start(BINARY, "[log]\nmax_size = \"1MiB\"\n[store]\nmax_delay = \"20ms\"")?;
    let (address, stop) = (instance.mqtt, CancellationToken::new());
    let stopped = stop.clone();
    let publisher = thread::spawn(move || publish_until(address, &stopped));
    for kill in 0..20 {
        instance.wait_for("some messages", |status| status.accepted > 100 + 17 * kill || publisher.is_finished())?;
        instance.restart()?;
    }
    stop.cancel();
    let sent = publisher.join().expect("the publisher panicked")?;
    instance.wait_drained()?;
    // rumqttc resends in the order of its packet ids, which wrap.
    let mut readings = instance.readings("telemetry")?;
    readings.sort_by_key(|reading| reading["n"].as_u64());
    assert_eq!(column(&readings, "n"), Value::from_iter(0..sent));
    Ok(())
}

/// Returns how many messages it sent, once all are complete.
fn publish_until(address: SocketAddr, stop: &CancellationToken) -> Result<u64> {
    let mut options = MqttOptions::new("plc", address.ip().to_string(), address.port());
    // Few packet ids, so that each is soon used again.
    options.set_clean_session(false).set_inflight(2 * WINDOW as u16);
    let (client, mut connection) = Client::new(options, WINDOW as usize);
    let (mut sent, mut completed, mut connections) = (0, 0, 0);
    loop {
        while sent < completed + WINDOW && !stop.is_cancelled() {
            client.try_publish(
                "lift/a",
                QoS::ExactlyOnce,
                false,
                json!({ "n": sent, "padding": "x".repeat(500) }).to_string(),
            )?;
            sent += 1;
        }
        if completed == sent {
            return Ok(sent);
        }
        match connection.recv_timeout(DEADLINE).map_err(|error| anyhow::anyhow!("{error:?}"))? {
            Ok(Event::Incoming(Packet::PubComp(_))) => completed += 1,
            Ok(Event::Incoming(Packet::ConnAck(connack))) => {
                ensure!(connack.session_present == (connections > 0), "the session was forgotten");
                connections += 1;
            }
            Ok(_) => {}
            Err(_) => thread::sleep(Duration::from_millis(10)),
        }
    }
}
