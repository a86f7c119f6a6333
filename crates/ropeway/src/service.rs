//! One running instance: what starts in which order, and how it stops.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use ropeway_core::{
    Credits,
    log::{Log, STORE_READER},
    status::{AlarmKind, Monitor},
};
use ropeway_engine::{StoreReader, StoreReaderOptions};
use ropeway_mqtt::{BrokerOptions, Listener, ListenerOptions};
use ropeway_web::Api;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{info, warn};

use crate::{
    alarms,
    config::Config,
    wiring::{self, log::Opened},
};

/// How long a shutdown waits for the acknowledgements under way. With a full log they never come.
const ACKNOWLEDGE_LIMIT: Duration = Duration::from_secs(2);
/// How long it goes on storing the backlog. What is left stays in the log for the next start.
const DRAIN_LIMIT: Duration = Duration::from_secs(10);
const CLOSE_LIMIT: Duration = Duration::from_secs(5);
const ALARM_POLL: Duration = Duration::from_millis(100);
/// A few milliseconds of a disk's work, which is what a quiet client waits behind. A cluster needs all the credit.
const EMBEDDED_QUEUE_BYTES: usize = 2 << 20;
const QUIET_TIME: Duration = Duration::from_secs(2);

/// One half of an instance.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Role {
    /// Accept messages into the log, and store nothing
    Intake,
    /// Store what the log holds, and open no source
    Readers,
}

pub struct Service {
    /// The addresses really bound.
    pub mqtt: Option<SocketAddr>,
    pub http: SocketAddr,
    log: Arc<dyn Log>,
    monitor: Arc<Monitor>,
    reader: Option<StoreReader>,
    sources: TaskTracker,
    stopping: CancellationToken,
}

impl Service {
    pub async fn start(config: &Config, only: Option<Role>) -> Result<Self> {
        if only != Some(Role::Intake) {
            wiring::log::refuse_unshared_store(config)?;
        }
        raise_open_file_limit();
        let monitor = Arc::new(Monitor::default());
        // First, since its lock also guards the store, and is the better explanation for a busy port.
        let opened = wiring::log::open(config, monitor.clone()).await?;
        let log = opened.log();
        let stopping = CancellationToken::new();
        alarms::watch(config, &opened, monitor.clone(), stopping.clone()).context("cannot start a thread")?;

        let http = TcpListener::bind(config.http.listen).await;
        let http = http.map_err(|error| listen_error("http", config.http.listen, &error))?;
        let mqtt = match only {
            Some(Role::Readers) => None,
            _ => Some(bind_mqtt(config, &opened, &monitor).await?),
        };
        let mirrors = match only {
            Some(Role::Readers) => Vec::new(),
            _ => wiring::kafka::start_mirrors(config, &opened, &monitor)?,
        };
        let reader = match only {
            Some(Role::Intake) => None,
            _ => Some(start_store_reader(config, &log, &monitor).await?),
        };

        let service = Self {
            mqtt: mqtt.as_ref().map(Listener::local_addr),
            http: http.local_addr()?,
            log,
            monitor,
            reader,
            sources: TaskTracker::new(),
            stopping,
        };
        if let Some(listener) = mqtt {
            info!("MQTT listening on {}", listener.local_addr());
            service.sources.spawn(listener.run(service.stopping.clone()));
        }
        for mirror in mirrors {
            service.sources.spawn(mirror.run(service.stopping.clone()));
        }
        service.sources.close();
        let api =
            Api { monitor: service.monitor.clone(), log: service.log.clone(), stopping: service.stopping.clone() };
        tokio::spawn(api.serve(http));
        tokio::spawn(release_memory_when_quiet(service.monitor.clone()));
        info!("status on http://{}", service.http);
        Ok(service)
    }

    /// Every step is bounded, and giving one up loses nothing: what was acknowledged is in the log.
    pub async fn stop(self) {
        self.stopping.cancel();
        let _ = timeout(ACKNOWLEDGE_LIMIT, self.sources.wait()).await;
        if let Some(reader) = self.reader {
            tokio::select! {
                () = reader.drain() => {}
                () = store_outage(&self.monitor) => {}
                () = sleep(DRAIN_LIMIT) => {}
            }
            reader.stop().await;
        }
        let backlog = self.log.backlog(STORE_READER).unwrap_or_default().messages;
        if timeout(CLOSE_LIMIT, self.log.close()).await.is_err() {
            warn!("the log did not close in time; the next start recovers it");
        }
        // Appends that waited for room have now been completed or refused.
        let _ = timeout(ACKNOWLEDGE_LIMIT, self.sources.wait()).await;
        match backlog {
            0 => info!("stopped"),
            _ => info!("stopped, with {backlog} messages kept in the log for the next start"),
        }
    }
}

/// Cancelled at the first SIGTERM or SIGINT. A second one ends the process at once.
pub fn stop_signal() -> Result<CancellationToken> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = CancellationToken::new();
    let token = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            if stop.is_cancelled() {
                warn!("ending at once; the next start stores the backlog");
                std::process::exit(1);
            }
            info!("stopping; signal again to end at once");
            stop.cancel();
        }
    });
    Ok(token)
}

async fn bind_mqtt(config: &Config, opened: &Opened, monitor: &Arc<Monitor>) -> Result<Listener> {
    let (log, memory) = (opened.log(), config.flow.broker_bytes());
    let address = config.mqtt.listen;
    let options = ListenerOptions {
        address,
        max_packet_bytes: config.mqtt.max_packet_size.as_u64() as usize,
        max_connections: config.mqtt.max_connections as u64,
        queue_bytes: if config.kafka_log.is_some() { usize::MAX } else { EMBEDDED_QUEUE_BYTES },
        policy: wiring::security::policy(config)?,
        broker: BrokerOptions {
            sequence: if let Opened::Embedded(log) = opened { Some(log.sequence()) } else { None },
            prefetch: config.mqtt.prefetch as u16,
            max_subscriptions: config.mqtt.max_subscriptions,
            max_retained_bytes: config.mqtt.max_retained_size.unwrap_or_else(|| config.flow.retained_size()).as_u64()
                as usize,
            memory_bytes: memory,
        },
    };
    let mut listener =
        Listener::bind(options, log.intake("mqtt"), Credits::new(config.flow.intake_bytes()), monitor.clone())
            .await
            .map_err(|error| listen_error("mqtt", address, &error))?;
    if let Some((tls, settings)) = wiring::security::tls(config)?.zip(config.mqtt.tls.as_ref()) {
        let bound = listener.bind_tls(settings.listen, tls);
        info!(
            "MQTT over TLS listening on {}",
            bound.map_err(|error| listen_error("mqtt.tls", settings.listen, &error))?
        );
    }
    if let Some(websocket) = &config.mqtt.websocket {
        let tls = if websocket.tls { wiring::security::tls(config)? } else { None };
        let bound = listener.bind_websocket(websocket.listen, tls, &websocket.origins);
        let bound = bound.map_err(|error| listen_error("mqtt.websocket", websocket.listen, &error))?;
        info!("MQTT over WebSocket listening on {bound}");
    }
    if config.mqtt.users_file.is_some() && !address.ip().to_canonical().is_loopback() {
        warn!("passwords sent to {address} cross the network unencrypted; prefer [mqtt.tls]");
    }
    Ok(listener)
}

async fn start_store_reader(config: &Config, log: &Arc<dyn Log>, monitor: &Arc<Monitor>) -> Result<StoreReader> {
    let store = wiring::store::open(config).await?;
    info!("storing to {}", wiring::store::describe(config));
    StoreReader::start(StoreReaderOptions {
        log: log.clone(),
        store,
        decoders: config.streams.decoders(),
        monitor: monitor.clone(),
        memory_bytes: config.flow.reader_bytes(),
        max_delay: config.store.max_delay,
        workers: config.workers.max,
        keep: config.streams.keep(),
        max_collections: config.store.max_collections,
    })
    .context("cannot read the log")
}

fn listen_error(section: &str, address: SocketAddr, error: &io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::AddrInUse => anyhow!(
            "cannot listen on {address}: the port is already in use; stop the program that has it, or set another \
             `listen` under [{section}]"
        ),
        // Not the system's: recovering the sessions failed.
        io::ErrorKind::Other => anyhow!("{error}"),
        _ => anyhow!("cannot listen on {address}: {error}; check `listen` under [{section}]"),
    }
}

async fn store_outage(monitor: &Monitor) {
    while !monitor.alarms().iter().any(|alarm| alarm.kind == AlarmKind::StoreUnavailable) {
        sleep(ALARM_POLL).await;
    }
}

/// mimalloc gives freed memory back only in the course of later allocations, so an instance that has gone quiet would
/// stay at its peak.
async fn release_memory_when_quiet(monitor: Arc<Monitor>) {
    let work_done = || (monitor.counters.accepted.load(Relaxed), monitor.counters.stored.load(Relaxed));
    loop {
        let before = work_done();
        sleep(QUIET_TIME).await;
        if work_done() == before {
            mimalloc::collect(true);
        }
    }
}

/// Every connection is a file, and the usual soft limit is 1,024.
pub fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        warn!("cannot raise the limit on open files, which also limits connections: {error}");
    }
}
