//! Accepts TCP connections and gives each a task.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use ropeway_core::{Credits, flow::Side, log::Intake, status::Monitor};
use rustix::process::{Resource, getrlimit};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
    task::{JoinError, JoinSet},
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    access::{Access, Policy},
    broker::{Broker, BrokerOptions},
    budget::Budgets,
    claim::Claims,
    connection::{self, CONNECT_TIME, Shared},
    ending::Ending,
    frame::SizeLimit,
    handshake::Connect,
    tls::Tls,
    websocket::WebSocket,
};

/// A whole site reconnects at once after an outage. The kernel lowers this to its own maximum.
const ACCEPT_BACKLOG: u32 = 65_535;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// How long a shutdown waits for receipts, which a full log never gives.
const SHUTDOWN_TIME: Duration = Duration::from_secs(5);

/// Beyond this, a will is published without its delay.
const DELAYED_WILL_BYTES: usize = 64 * 1024 * 1024;

/// At most this many of the descriptors for connections are kept for telling clients that there is no room.
const REFUSAL_DESCRIPTORS: u64 = 256;

#[derive(Clone, Debug)]
pub struct ListenerOptions {
    pub address: SocketAddr,
    /// The largest payload. Its packet may be 1 KiB larger, for the topic and properties.
    pub max_packet_bytes: usize,
    pub max_connections: u64,
    /// With this much waiting for the log, only connections that have little waiting are read.
    pub queue_bytes: usize,
    pub policy: Policy,
    pub broker: BrokerOptions,
}

impl Default for ListenerOptions {
    /// A free port on loopback, open to all.
    fn default() -> Self {
        Self {
            address: ([127, 0, 0, 1], 0).into(),
            max_packet_bytes: 1 << 20,
            max_connections: 100_000,
            queue_bytes: usize::MAX,
            policy: Policy::default(),
            broker: BrokerOptions::default(),
        }
    }
}

/// What a port puts around MQTT.
#[derive(Clone)]
enum Wrapping {
    Tls(Tls),
    WebSocket { tls: Option<Tls>, origins: Arc<[String]> },
}

pub struct Listener {
    socket: TcpListener,
    secure: Option<(TcpListener, Wrapping)>,
    websocket: Option<(TcpListener, Wrapping)>,
    address: SocketAddr,
    shared: Arc<Shared>,
    monitor: Arc<Monitor>,
    /// Beyond this, clients are refused.
    max_connections: u64,
    /// Beyond this, they are not even accepted.
    max_sockets: u64,
}

impl Listener {
    /// `credits` covers messages until they are durable. Read buffers take up to half as much again.
    pub async fn bind(
        options: ListenerOptions,
        intake: Arc<dyn Intake>,
        credits: Credits,
        monitor: Arc<Monitor>,
    ) -> io::Result<Self> {
        let socket = listen(options.address)?;
        monitor.meters.add_stage("mqtt", Side::Source, monitor.meters.any_connection.clone());
        let (broker, intake) = Broker::start(options.broker, intake, monitor.clone()).await?;
        let shared = Arc::new(Shared {
            intake,
            budgets: Budgets::new(credits, monitor.gate.clone(), options.queue_bytes),
            limit: SizeLimit { payload_bytes: options.max_packet_bytes },
            claims: Claims::default(),
            broker,
            delayed_wills: Credits::new(DELAYED_WILL_BYTES),
            policy: options.policy,
            monitor: monitor.clone(),
        });
        // Clients pile up behind a full log, and the store needs descriptors of its own to empty it.
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let max_sockets = descriptors - (descriptors / 4).min(1024);
        let max_connections = options.max_connections.min(max_sockets - (max_sockets / 32).min(REFUSAL_DESCRIPTORS));
        let max_sockets = max_sockets.min(max_connections + REFUSAL_DESCRIPTORS);
        Ok(Self {
            address: socket.local_addr()?,
            socket,
            secure: None,
            websocket: None,
            shared,
            monitor,
            max_connections,
            max_sockets,
        })
    }

    /// Listens for TLS as well, and returns the address bound.
    pub fn bind_tls(&mut self, address: SocketAddr, tls: Tls) -> io::Result<SocketAddr> {
        self.secure.insert((listen(address)?, Wrapping::Tls(tls))).0.local_addr()
    }

    /// Listens for WebSocket as well, and returns the address bound. Only pages from `origins` may connect.
    pub fn bind_websocket(
        &mut self,
        address: SocketAddr,
        tls: Option<Tls>,
        origins: &[String],
    ) -> io::Result<SocketAddr> {
        self.websocket.insert((listen(address)?, Wrapping::WebSocket { tls, origins: origins.into() })).0.local_addr()
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Serves until `shutdown`; then stops reading, sends the outstanding acknowledgements and closes.
    pub async fn run(self, shutdown: CancellationToken) {
        let maintain = self.shared.broker.clone().maintain(self.shared.intake.clone());
        let _maintenance = AbortOnDropHandle::new(tokio::spawn(maintain));
        let mut connections = JoinSet::new();
        while let Some(((stream, peer), wrapping)) = shutdown.run_until_cancelled(self.accept(&mut connections)).await {
            // Acknowledgements are small, and a publisher may be waiting for each.
            _ = stream.set_nodelay(true);
            let open = Open::new(&self.monitor, self.max_connections);
            let (shared, shutdown) = (self.shared.clone(), shutdown.child_token());
            // Several kinds of task, so that a plain connection does not carry the room for TLS.
            match wrapping.cloned() {
                None => {
                    connections.spawn(async move { connection::serve(stream, open, peer, &shared, &shutdown).await })
                }
                Some(Wrapping::Tls(tls)) => {
                    let handshake = async move { tls.accept(stream).await };
                    connections.spawn(serve_after(Box::pin(handshake), "TLS", open, peer, shared, shutdown))
                }
                Some(Wrapping::WebSocket { tls: None, origins }) => {
                    let handshake = async move { Ok((WebSocket::accept(stream, &origins).await?, None)) };
                    connections.spawn(serve_after(Box::pin(handshake), "WebSocket", open, peer, shared, shutdown))
                }
                Some(Wrapping::WebSocket { tls: Some(tls), origins }) => {
                    let handshake = async move {
                        let (stream, user) = tls.accept(stream).await?;
                        Ok((WebSocket::accept(stream, &origins).await?, user))
                    };
                    connections.spawn(serve_after(
                        Box::pin(handshake),
                        "TLS or WebSocket",
                        open,
                        peer,
                        shared,
                        shutdown,
                    ))
                }
            };
        }
        drop((self.socket, self.secure, self.websocket));
        if timeout(SHUTDOWN_TIME, async { while connections.join_next().await.is_some() {} }).await.is_err() {
            tracing::warn!(
                "closing {} MQTT connections whose last messages the log has not accepted",
                connections.len()
            );
            connections.shutdown().await;
        }
    }

    /// Reaps finished connections meanwhile. No error is final: descriptors and memory come back.
    async fn accept(&self, connections: &mut JoinSet<()>) -> ((TcpStream, SocketAddr), Option<&Wrapping>) {
        let mut has_warned = false;
        loop {
            let accepted = if self.monitor.counters.connections.load(Relaxed) < self.max_sockets {
                tokio::select! {
                    biased;
                    Some(ended) = connections.join_next() => {
                        resume_panic(ended);
                        continue;
                    }
                    accepted = self.accept_on_any_port() => accepted,
                }
            } else {
                Err(io::Error::other(Ending::Crowded(self.max_sockets).to_string()))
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

    async fn accept_on_any_port(&self) -> io::Result<((TcpStream, SocketAddr), Option<&Wrapping>)> {
        tokio::select! {
            accepted = self.socket.accept() => Ok((accepted?, None)),
            accepted = accept_wrapped(self.secure.as_ref()) => accepted,
            accepted = accept_wrapped(self.websocket.as_ref()) => accepted,
        }
    }
}

async fn accept_wrapped(
    port: Option<&(TcpListener, Wrapping)>,
) -> io::Result<((TcpStream, SocketAddr), Option<&Wrapping>)> {
    let Some((socket, wrapping)) = port else { return std::future::pending().await };
    Ok((socket.accept().await?, Some(wrapping)))
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(ACCEPT_BACKLOG)
}

/// `handshake` gives the stream, and the name in the client's certificate.
async fn serve_after<S: AsyncRead + AsyncWrite + Unpin>(
    handshake: impl Future<Output = io::Result<(S, Option<String>)>>,
    protocol: &'static str,
    mut open: Open,
    peer: SocketAddr,
    shared: Arc<Shared>,
    shutdown: CancellationToken,
) {
    let handshake = Box::pin(async { timeout(CONNECT_TIME, handshake).await? });
    match shutdown.run_until_cancelled(handshake).await.map(|done| done.map(|(stream, user)| (Box::new(stream), user)))
    {
        Some(Ok((stream, user))) => {
            open.certified = user;
            connection::serve(stream, open, peer, &shared, &shutdown).await;
        }
        // A load balancer's probe connects and leaves.
        Some(Err(error)) if error.kind() != io::ErrorKind::UnexpectedEof => {
            tracing::warn!(%peer, "closing an MQTT connection: its {protocol} handshake failed: {error}");
        }
        _ => {}
    }
}

/// Where a panic does not end the process, as in tests, it must not pass unseen.
fn resume_panic(ended: Result<(), JoinError>) {
    if let Err(Ok(panic)) = ended.map_err(JoinError::try_into_panic) {
        std::panic::resume_unwind(panic);
    }
}

/// Counts a connection while it lives, and holds what is known of it before CONNECT.
pub(crate) struct Open {
    monitor: Arc<Monitor>,
    /// The limit on connections, if this one is beyond it.
    beyond: Option<u64>,
    certified: Option<String>,
}

impl Open {
    fn new(monitor: &Arc<Monitor>, limit: u64) -> Self {
        let others = monitor.counters.connections.fetch_add(1, Relaxed);
        Self { monitor: monitor.clone(), beyond: (others >= limit).then_some(limit), certified: None }
    }

    pub async fn admit(&mut self, policy: &Policy, connect: &mut Connect) -> Result<Access, Ending> {
        match self.beyond {
            Some(limit) => Err(Ending::Crowded(limit)),
            None => policy.admit(connect, self.certified.take()).await,
        }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.monitor.counters.connections.fetch_sub(1, Relaxed);
    }
}
