//! One connection at any QoS. QoS 1, where the rate matters, has ropeway's own fast publisher; 0 and 2 use rumqttc.

use std::time::Duration;

use anyhow::{Result, anyhow};
use ropeway_mqtt::publisher::Publisher;
use rumqttc::{AsyncClient, ConnectionError, Event, EventLoop, MqttOptions, Outgoing, Packet, QoS};
use tokio::{sync::watch, task::JoinHandle};

pub enum Client {
    Fast(Publisher),
    General(General),
}

pub struct General {
    client: AsyncClient,
    qos: QoS,
    published: u64,
    completed: watch::Receiver<u64>,
    connection: JoinHandle<Result<()>>,
}

impl Client {
    pub async fn connect(host: &str, port: u16, id: &str, window: u16, qos: u8) -> Result<Self> {
        let qos = rumqttc::qos(qos)?;
        if qos == QoS::AtLeastOnce {
            return Ok(Self::Fast(Publisher::connect((host, port), id, window).await?));
        }
        let mut options = MqttOptions::new(id, host, port);
        // A listener that holds publishers back does not answer pings either.
        options.set_inflight(window).set_keep_alive(Duration::ZERO);
        let (client, mut events) = AsyncClient::new(options, window.into());
        events.network_options.set_tcp_nodelay(true);
        events.poll().await.map_err(plain)?;
        let (progress, completed) = watch::channel(0);
        let connection = tokio::spawn(poll(events, progress));
        Ok(Self::General(General { client, qos, published: 0, completed, connection }))
    }

    /// Queues a message, first waiting for room in the window.
    pub async fn publish(&mut self, topic: &str, payload: &[u8]) -> Result<()> {
        match self {
            Self::Fast(publisher) => publisher.publish(topic, payload).await?,
            Self::General(general) => match general.client.publish(topic, general.qos, false, payload).await {
                Ok(()) => general.published += 1,
                Err(_) => (&mut general.connection).await??,
            },
        }
        Ok(())
    }

    pub async fn flush(&mut self) -> Result<()> {
        match self {
            Self::Fast(publisher) => Ok(publisher.flush().await?),
            Self::General(_) => Ok(()),
        }
    }

    /// Waits until every message is completed.
    pub async fn drain(&mut self) -> Result<()> {
        match self {
            Self::Fast(publisher) => Ok(publisher.drain().await?),
            Self::General(General { published, completed, connection, .. }) => {
                let lost = completed.wait_for(|completed| completed == published).await.is_err();
                if lost { connection.await? } else { Ok(()) }
            }
        }
    }

    pub async fn close(self) -> Result<()> {
        match self {
            Self::Fast(publisher) => Ok(publisher.close().await?),
            Self::General(General { client, connection, .. }) => {
                // If this fails, the connection says why.
                let _ = client.disconnect().await;
                connection.await?
            }
        }
    }

    /// Messages published, and messages completed: acknowledged, or at QoS 0 written.
    pub fn progress(&self) -> (u64, u64) {
        match self {
            Self::Fast(publisher) => (publisher.published(), publisher.acknowledged()),
            Self::General(general) => (general.published, *general.completed.borrow()),
        }
    }
}

async fn poll(mut events: EventLoop, completed: watch::Sender<u64>) -> Result<()> {
    loop {
        match events.poll().await.map_err(plain)? {
            // Only at QoS 0 is the packet id 0.
            Event::Outgoing(Outgoing::Publish(0)) | Event::Incoming(Packet::PubComp(_)) => {
                completed.send_modify(|completed| *completed += 1);
            }
            Event::Outgoing(Outgoing::Disconnect) => return Ok(()),
            _ => {}
        }
    }
}

/// Its text already includes its causes.
fn plain(error: ConnectionError) -> anyhow::Error {
    anyhow!("{error}")
}
