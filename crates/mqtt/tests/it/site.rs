//! A listener on the embedded log, on a disk that can lose power, and a subscriber's side of the wire.

use std::sync::Arc;

use ropeway_core::{Credits, log::Log, status::Monitor};
use ropeway_log::{EmbeddedLog, LogOptions, faults::FaultyDisk};
use ropeway_mqtt::{BrokerOptions, Listener, ListenerOptions};
use tokio_util::sync::CancellationToken;

use crate::{support::*, wire::*};

pub struct Site {
    pub broker: Broker,
    pub log: Arc<EmbeddedLog>,
    disk: FaultyDisk,
    log_options: LogOptions,
    options: BrokerOptions,
}

impl Site {
    pub async fn start() -> Self {
        Self::with(64 * MIB, &[], BrokerOptions::default()).await
    }

    /// None of `readers` runs, so any of them lets the log fill.
    pub async fn with(log_bytes: usize, readers: &[&str], options: BrokerOptions) -> Self {
        let readers = readers.iter().map(|&name| name.to_owned()).collect();
        Self::open(FaultyDisk::new(5), LogOptions { dir: "log".into(), max_size: log_bytes as u64, readers }, options)
            .await
    }

    pub async fn lose_power(self) -> Self {
        self.disk.lose_power();
        self.restart().await
    }

    pub async fn restart(self) -> Self {
        self.broker.shutdown.cancel();
        in_time(self.broker.task).await.unwrap();
        self.log.close().await;
        Self::open(self.disk, self.log_options, self.options).await
    }

    async fn open(disk: FaultyDisk, log_options: LogOptions, options: BrokerOptions) -> Self {
        let (monitor, credits) = (Arc::<Monitor>::default(), Credits::new(MIB));
        let log = EmbeddedLog::open_on(&disk, log_options.clone(), monitor.clone()).unwrap();
        let broker = BrokerOptions { sequence: Some(log.sequence()), ..options.clone() };
        let listener = ListenerOptions { broker, ..Default::default() };
        let listener = Listener::bind(listener, log.intake("mqtt"), credits.clone(), monitor.clone()).await.unwrap();
        let (address, shutdown) = (listener.local_addr(), CancellationToken::new());
        let task = tokio::spawn(listener.run(shutdown.clone()));
        let broker = Broker { address, log: Arc::default(), credits, shutdown, task, monitor };
        Self { broker, log, disk, log_options, options }
    }
}

/// A PUBLISH to an MQTT 3 subscriber.
#[derive(Debug, PartialEq)]
pub struct Delivered {
    pub first_byte: u8,
    pub packet_id: u16,
    pub payload: String,
}

impl Client {
    /// For MQTT 3. Returns the code in SUBACK.
    pub async fn subscribe(&mut self, filter: &str, qos: u8) -> u8 {
        self.send(packet(0x82, &[&[0, 1], &string(filter), &[qos]])).await;
        let suback = self.next().await.unwrap();
        assert_eq!(suback[..4], [0x90, 3, 0, 1]);
        suback[4]
    }

    /// For MQTT 3, at QoS 1.
    pub async fn publish_all(&mut self, payloads: &[String]) {
        for payloads in payloads.chunks(200) {
            self.send(payloads.iter().zip(1..).flat_map(|(text, id)| publish(1, id, text)).collect::<Vec<_>>()).await;
            for id in 1..=payloads.len() {
                self.expect(ack(PUBACK, id as u16)).await;
            }
        }
    }

    /// For MQTT 3, at QoS 1 or 2.
    pub async fn receive(&mut self) -> Delivered {
        let packet = self.next().await.unwrap();
        assert_eq!(packet[0] & 0xF0, 0x30, "{packet:?}");
        let body = &packet[2 + packet[1..].iter().take_while(|&&byte| byte >= 0x80).count()..];
        let (packet_id, payload) = body[2 + usize::from(body[1])..].split_first_chunk().unwrap();
        Delivered { first_byte: packet[0], packet_id: u16::from_be_bytes(*packet_id), payload: text(payload) }
    }

    /// Receives at QoS 1, and acknowledges.
    pub async fn take(&mut self, count: usize) -> Vec<String> {
        let mut payloads = Vec::new();
        for _ in 0..count {
            let Delivered { packet_id, payload, .. } = self.receive().await;
            self.send(ack(PUBACK, packet_id)).await;
            payloads.push(payload);
        }
        payloads
    }
}

/// For MQTT 3, at QoS 1 with packet id 1.
pub fn retained(topic: &str, payload: &str) -> Vec<u8> {
    packet(0x33, &[&string(topic), &[0, 1], payload.as_bytes()])
}
