//! Starts and stops the store reader, and divides its memory.

use std::{collections::HashMap, sync::Arc, time::Duration};

use ropeway_core::{
    Credits, DecoderFactory,
    flow::Side,
    log::{Log, LogError, ReadOptions, Reader, STORE_READER},
    status::Monitor,
    store::Store,
};
use tokio::{sync::mpsc, task::JoinHandle};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{coordinator::Coordinator, outage::Outage, periods::Periods, workers::Workers};

/// Each budget holds this many full slices if memory allows: enough to read, decode and write at once.
const SLICES_IN_BUDGET: usize = 12;
/// With less memory, slices shrink so that a budget still holds this many.
const MIN_SLICES_IN_BUDGET: usize = 4;
/// An uncommitted batch is undone at the next start, so a store that does not answer need not be waited for.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct StoreReaderOptions {
    pub log: Arc<dyn Log>,
    pub store: Arc<dyn Store>,
    pub decoders: DecoderFactory,
    pub monitor: Arc<Monitor>,
    /// For slices, decoded readings and the store's copy of what it is writing, a third each.
    pub memory_bytes: usize,
    pub max_delay: Duration,
    pub workers: usize,
    /// By stream. A stream that is not listed is kept for ever.
    pub keep: HashMap<String, Duration>,
    /// How many collections one stream may have.
    pub max_collections: usize,
}

/// Dropping it stops the reader without waiting.
pub struct StoreReader {
    context: Arc<Context>,
    coordinator: JoinHandle<()>,
    stop: DropGuard,
}

/// What the reader's tasks share.
pub(crate) struct Context {
    pub log: Arc<dyn Log>,
    pub reader: Arc<dyn Reader>,
    pub store: Arc<dyn Store>,
    pub monitor: Arc<Monitor>,
    pub periods: Periods,
    pub outage: Outage,
}

impl StoreReader {
    /// Does not wait for the store, which may be down.
    pub fn start(options: StoreReaderOptions) -> Result<Self, LogError> {
        let StoreReaderOptions { log, store, monitor, .. } = options;
        let profile = store.profile();
        let budget = (options.memory_bytes / 3).min(profile.slice_bytes * SLICES_IN_BUDGET);
        let read = ReadOptions {
            reader: STORE_READER.to_owned(),
            credits: Credits::new(budget),
            slice_bytes: profile.slice_bytes.min(budget / MIN_SLICES_IN_BUDGET),
            linger: options.max_delay,
        };
        let decoded_credits = Credits::new(budget);
        monitor.meters.add_stage("read", Side::Reader, read.credits.meter().clone());
        monitor.meters.add_stage("decode", Side::Reader, decoded_credits.meter().clone());
        let (event_sender, events) = mpsc::unbounded_channel();
        let context = Arc::new(Context {
            reader: log.read(read, event_sender)?,
            periods: Periods::new(store.clone(), options.keep, options.max_collections),
            outage: Outage::new(monitor.clone()),
            log,
            store,
            monitor,
        });

        let stop = CancellationToken::new();
        tokio::spawn(stop.clone().run_until_cancelled_owned({
            let context = context.clone();
            async move { context.periods.expire_for_ever().await }
        }));
        let workers = Workers::start(options.workers, &options.decoders);
        let coordinator = Coordinator::new(context.clone(), workers, decoded_credits);
        Ok(Self { context, coordinator: tokio::spawn(coordinator.run(events, stop.clone())), stop: stop.drop_guard() })
    }

    /// Stops lingering and returns once the backlog is empty, which with the store down is never.
    pub async fn drain(&self) {
        self.context.reader.hurry();
        while !self.context.is_caught_up() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Commits what is being written, and leaves the rest in the log.
    pub async fn stop(mut self) {
        drop(self.stop);
        if tokio::time::timeout(STOP_TIMEOUT, &mut self.coordinator).await.is_err() {
            tracing::warn!("the store did not answer; what was being written will be stored at the next start");
            self.coordinator.abort();
        }
    }
}

impl Context {
    pub fn is_caught_up(&self) -> bool {
        self.log.backlog(STORE_READER).is_some_and(|backlog| backlog.messages == 0)
    }
}
