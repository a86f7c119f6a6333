//! A QoS 1 publisher on rumqttc, which shares no code with ropeway. It never reconnects or resends, since a resend
//! would be a new message.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result, ensure};
use rumqttc::{AsyncClient, Event, MqttOptions, Outgoing, Packet, QoS};
use tokio::sync::oneshot;

use crate::instance::wait_until;

const WINDOW: usize = 200;

/// A topic and a payload.
pub type Message = (String, Vec<u8>);

/// Publishes on one connection and returns once every message is acknowledged.
pub fn publish(address: SocketAddr, messages: impl IntoIterator<Item = Message>) -> Result<()> {
    Publisher::start(address, Vec::from_iter(messages).into_iter()).finish()
}

/// Publishes from a thread of its own until the messages or the connection end, or it is dropped.
pub struct Publisher {
    progress: Arc<Progress>,
    stop: oneshot::Sender<()>,
    thread: JoinHandle<Result<()>>,
}

/// How many of the first messages got how far.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// These may have reached the listener; no later one did.
    pub offered: usize,
    pub acknowledged: usize,
}

#[derive(Default)]
struct Progress {
    offered: AtomicUsize,
    acknowledged: AtomicUsize,
}

impl Publisher {
    pub fn start(address: SocketAddr, messages: impl Iterator<Item = Message> + Send + 'static) -> Self {
        let progress = Arc::new(Progress::default());
        let (stop, stopped) = oneshot::channel();
        let shared = progress.clone();
        let thread = thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                tokio::select! {
                    outcome = send(address, messages, &shared) => outcome,
                    _ = stopped => Ok(()),
                }
            })
        });
        Self { progress, stop, thread }
    }

    pub fn acknowledged(&self) -> usize {
        self.progress.acknowledged.load(SeqCst)
    }

    pub fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }

    /// Waits until every message is acknowledged.
    pub fn finish(self) -> Result<()> {
        wait_until("every acknowledgement", || Ok(self.has_ended().then_some(())))?;
        self.thread.join().expect("the publisher panicked")
    }

    /// Stops now. A connection that broke is no error here, since tests break it on purpose.
    pub fn stop(self) -> Result<Outcome> {
        drop(self.stop);
        match self.thread.join().expect("the publisher panicked") {
            Err(error) if !error.is::<rumqttc::ConnectionError>() => Err(error),
            _ => Ok(Outcome {
                offered: self.progress.offered.load(SeqCst),
                acknowledged: self.progress.acknowledged.load(SeqCst),
            }),
        }
    }
}

async fn send(address: SocketAddr, messages: impl Iterator<Item = Message>, progress: &Progress) -> Result<()> {
    let id = format!("test-{:016x}", fastrand::u64(..));
    let mut options = MqttOptions::new(id, address.ip().to_string(), address.port());
    options.set_inflight(WINDOW as u16).set_max_packet_size(1 << 28, 1 << 28);
    let (client, mut connection) = AsyncClient::new(options, WINDOW);
    connection.network_options.set_tcp_nodelay(true);
    connection.network_options.set_connection_timeout(60);

    let mut messages = messages.fuse();
    let mut packet_ids = VecDeque::new();
    let mut waiting = 0;
    loop {
        for (topic, payload) in messages.by_ref().take(WINDOW - waiting) {
            progress.offered.fetch_add(1, SeqCst);
            client.try_publish(topic, QoS::AtLeastOnce, false, payload)?;
            waiting += 1;
        }
        if waiting == 0 {
            return Ok(());
        }
        match connection.poll().await? {
            Event::Outgoing(Outgoing::Publish(packet_id)) => packet_ids.push_back(packet_id),
            Event::Incoming(Packet::PubAck(ack)) => {
                let oldest = packet_ids.pop_front().context("an acknowledgement of nothing")?;
                ensure!(ack.pkid == oldest, "packet {} was acknowledged before packet {oldest}", ack.pkid);
                progress.acknowledged.fetch_add(1, SeqCst);
                waiting -= 1;
            }
            _ => {}
        }
    }
}
