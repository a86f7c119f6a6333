//! Names a failing or silent store in the status, and spaces out the retries.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use ropeway_core::{
    log::STORE_READER,
    status::{AlarmKind, Monitor},
    store::StoreError,
};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_secs(10);

pub struct Outage {
    monitor: Arc<Monitor>,
    failures: AtomicU32,
}

impl Outage {
    pub fn new(monitor: Arc<Monitor>) -> Self {
        Self { monitor, failures: AtomicU32::new(0) }
    }

    /// Runs calls to the store to their end, and raises the alarm if they fail or go unanswered.
    pub async fn watch<T>(&self, calls: impl Future<Output = Result<T, StoreError>>) -> Result<T, StoreError> {
        let mut calls = pin!(calls);
        let outcome = match tokio::time::timeout(SILENCE, &mut calls).await {
            Ok(outcome) => outcome,
            Err(_) => {
                self.raise(&format!("no answer for over {} s", SILENCE.as_secs()));
                calls.await
            }
        };
        outcome.inspect_err(|error| self.raise(&error.0))
    }

    pub fn retry_delay(&self) -> Duration {
        FIRST_RETRY.saturating_mul(2_u32.saturating_pow(self.failures.load(Relaxed))).min(LONGEST_RETRY)
    }

    pub fn is_raised(&self) -> bool {
        self.failures.load(Relaxed) > 0
    }

    pub fn clear(&self) {
        if self.failures.swap(0, Relaxed) > 0 {
            self.monitor.clear(AlarmKind::StoreUnavailable, STORE_READER);
        }
    }

    fn raise(&self, cause: &str) {
        self.failures.fetch_add(1, Relaxed);
        let message = format!("the store is unavailable, so messages wait in the log: {cause}");
        self.monitor.raise(AlarmKind::StoreUnavailable, STORE_READER, message);
    }
}
