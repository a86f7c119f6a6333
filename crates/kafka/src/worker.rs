//! Threads that block on librdkafka, and the alarm that each keeps.

use std::{sync::Arc, thread, time::Duration};

use ropeway_core::status::{AlarmKind, Monitor};
use tokio_util::task::TaskTracker;

use crate::{Error, Result};

/// librdkafka cannot be interrupted while it waits for a cluster that is down, so a shutdown leaves such threads behind.
const STOP_LIMIT: Duration = Duration::from_secs(20);

#[derive(Clone, Default)]
pub struct Workers(TaskTracker);

impl Workers {
    pub fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let token = self.0.token();
        let spawned = thread::Builder::new().name(format!("kafka-{name}")).spawn(move || {
            work();
            drop(token);
        });
        spawned.map(drop).map_err(|error| Error(format!("cannot start a thread: {error}")))
    }

    /// Waits, for a bounded time, for threads that have been told to stop.
    pub async fn finished(&self) {
        self.0.close();
        if tokio::time::timeout(STOP_LIMIT, self.0.wait()).await.is_err() {
            tracing::warn!("Kafka did not answer within {STOP_LIMIT:?}: stopping without it");
        }
    }
}

/// One alarm that follows the outcome of some recurring work. It is cleared on drop.
pub struct Outage {
    monitor: Arc<Monitor>,
    kind: AlarmKind,
    subject: String,
    raised: bool,
}

impl Outage {
    pub fn new(monitor: Arc<Monitor>, kind: AlarmKind, subject: String) -> Self {
        Self { monitor, kind, subject, raised: false }
    }

    pub fn raise(&mut self, message: String) {
        self.raised = true;
        self.monitor.raise(self.kind, &self.subject, message);
    }

    pub fn clear(&mut self) {
        if std::mem::take(&mut self.raised) {
            self.monitor.clear(self.kind, &self.subject);
        }
    }

    pub fn follow<T>(&mut self, outcome: Result<T>) -> Option<T> {
        match &outcome {
            Ok(_) => self.clear(),
            Err(error) => self.raise(error.to_string()),
        }
        outcome.ok()
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        self.clear();
    }
}
