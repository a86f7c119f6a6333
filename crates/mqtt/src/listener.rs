//! Accepts TCP connections and gives each a task.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use ropeway_core::{Credits, log::Intake, status::Monitor};
use rustix::process::{Resource, getrlimit};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    task::{JoinError, JoinSet},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    budget::Budgets,
    connection::{self, Shared},
    frame::SizeLimit,
    session::Sessions,
};

/// A whole site reconnects at once after an outage. The kernel lowers this to its own maximum.
const ACCEPT_BACKLOG: u32 = 65_535;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// How long a shutdown waits for receipts, which a full log never gives.
const SHUTDOWN_TIME: Duration = Duration::from_secs(5);

/// Beyond this, a will is published without its delay.
const DELAYED_WILL_BYTES: usize = 64 * 1024 * 1024;

#[derive(Clone, Copy, Debug)]
pub struct ListenerOptions {
    pub address: SocketAddr,
    /// The largest payload. Its packet may be 1 KiB larger, for the topic and properties.
    pub max_packet_bytes: usize,
}

pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    shared: Arc<Shared>,
    monitor: Arc<Monitor>,
    max_connections: u64,
}

impl Listener {
    /// `credits` covers messages until they are durable. Read buffers take up to half as much again.
    pub async fn bind(
        options: ListenerOptions,
        intake: Arc<dyn Intake>,
        credits: Credits,
        monitor: Arc<Monitor>,
    ) -> io::Result<Self> {
        let socket = if options.address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(options.address)?;
        let socket = socket.listen(ACCEPT_BACKLOG)?;
        let shared = Arc::new(Shared {
            intake,
            budgets: Budgets::new(credits),
            limit: SizeLimit { payload_bytes: options.max_packet_bytes },
            sessions: Sessions::default(),
            delayed_wills: Credits::new(DELAYED_WILL_BYTES),
        });
        // Clients pile up behind a full log, and the store needs descriptors of its own to empty it.
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let max_connections = descriptors - (descriptors / 4).min(1024);
        Ok(Self { address: socket.local_addr()?, socket, shared, monitor, max_connections })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Serves until `shutdown`; then stops reading, sends the outstanding acknowledgements and closes.
    pub async fn run(self, shutdown: CancellationToken) {
        let mut connections = JoinSet::new();
        while let Some((stream, peer)) = shutdown.run_until_cancelled(self.accept(&mut connections)).await {
            // Acknowledgements are small, and a publisher may be waiting for each.
            _ = stream.set_nodelay(true);
            let (shared, open, shutdown) = (self.shared.clone(), Open::new(&self.monitor), shutdown.child_token());
            connections.spawn(async move { connection::serve(stream, open, peer, &shared, &shutdown).await });
        }
        drop(self.socket);
        if timeout(SHUTDOWN_TIME, async { while connections.join_next().await.is_some() {} }).await.is_err() {
            tracing::warn!(
                "closing {} MQTT connections whose last messages the log has not accepted",
                connections.len()
            );
            connections.shutdown().await;
        }
    }

    /// Reaps finished connections meanwhile. No error is final: descriptors and memory come back.
    async fn accept(&self, connections: &mut JoinSet<()>) -> (TcpStream, SocketAddr) {
        let mut has_warned = false;
        loop {
            let accepted = if self.monitor.counters.connections.load(Relaxed) < self.max_connections {
                tokio::select! {
                    biased;
                    Some(ended) = connections.join_next() => {
                        resume_panic(ended);
                        continue;
                    }
                    accepted = self.socket.accept() => accepted,
                }
            } else {
                let limit = self.max_connections;
                Err(io::Error::other(format!(
                    "{limit} are open, all that the limit on open files allows; raise it (ulimit -n)"
                )))
            };
            match accepted {
                Ok(accepted) => return accepted,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("new MQTT connections are waiting: {error}");
                    }
                    sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }
}

/// Where a panic does not end the process, as in tests, it must not pass unseen.
fn resume_panic(ended: Result<(), JoinError>) {
    if let Err(Ok(panic)) = ended.map_err(JoinError::try_into_panic) {
        std::panic::resume_unwind(panic);
    }
}

/// Counts a connection while it lives.
struct Open(Arc<Monitor>);

impl Open {
    fn new(monitor: &Arc<Monitor>) -> Self {
        monitor.counters.connections.fetch_add(1, Relaxed);
        Self(monitor.clone())
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.0.counters.connections.fetch_sub(1, Relaxed);
    }
}
