//! What an instance says about itself.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    Time,
    flow::{Flow, FlowStatus, Gate, Meters},
    log::Backlog,
};

/// Shared by every stage of one instance.
#[derive(Debug, Default)]
pub struct Monitor {
    pub counters: Counters,
    pub meters: Meters,
    /// Closed while any alarm blocks.
    pub gate: Arc<Gate>,
    alarms: Mutex<BTreeMap<(AlarmKind, String), Alarm>>,
}

/// Counted since start, a batch at a time.
#[derive(Debug, Default)]
pub struct Counters {
    pub accepted: AtomicU64,
    pub stored: AtomicU64,
    pub dead_letters: AtomicU64,
    pub mistyped: AtomicU64,
    pub connections: AtomicU64,
    /// Sent to subscribers.
    pub delivered: AtomicU64,
    /// Gone from the log before a subscriber took them.
    pub skipped: AtomicU64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AlarmKind {
    /// The process is near `memory_limit`.
    Memory,
    /// The log's disk is short of room, full or failing.
    Disk,
    /// The log has reached `max_size`, and publishers wait for a reader.
    LogFull,
    LogUnavailable,
    StoreUnavailable,
    SourceUnavailable,
    /// Records went missing before they were read.
    DataLost,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alarm {
    pub kind: AlarmKind,
    /// The reader, source or partition concerned.
    pub subject: String,
    pub message: String,
    pub since: String,
    /// Whether publishers wait for it to clear.
    #[serde(default)]
    pub blocks: bool,
}

/// The body of `GET /api/v1/status`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub accepted: u64,
    pub stored: u64,
    pub dead_letters: u64,
    pub mistyped: u64,
    pub connections: u64,
    pub delivered: u64,
    pub skipped: u64,
    pub backlog: BacklogStatus,
    pub alarms: Vec<Alarm>,
    #[serde(default)]
    pub flow: FlowStatus,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BacklogStatus {
    pub messages: u64,
    pub age_seconds: f64,
}

impl Monitor {
    /// Raising it again only updates the message.
    pub fn raise(&self, kind: AlarmKind, subject: &str, message: String) {
        self.set(kind, subject, message, kind == AlarmKind::LogFull);
    }

    /// Raises an alarm that stops every source, until it is cleared or raised again with [`Monitor::raise`].
    pub fn block(&self, kind: AlarmKind, subject: &str, message: String) {
        self.set(kind, subject, message, true);
    }

    fn set(&self, kind: AlarmKind, subject: &str, message: String, blocks: bool) {
        let mut alarms = self.alarms.lock();
        let alarm = alarms.entry((kind, subject.to_owned())).or_insert_with(|| {
            tracing::warn!(?kind, subject, "alarm raised: {message}");
            let since = Time::from_millis(Time::now().millis()).to_string();
            Alarm { kind, subject: subject.to_owned(), message: String::new(), since, blocks }
        });
        (alarm.message, alarm.blocks) = (message, blocks);
        self.move_gate(&alarms);
    }

    pub fn clear(&self, kind: AlarmKind, subject: &str) {
        let mut alarms = self.alarms.lock();
        if alarms.remove(&(kind, subject.to_owned())).is_some() {
            tracing::info!(?kind, subject, "alarm cleared");
            self.move_gate(&alarms);
        }
    }

    /// A full log needs no gate: it stops sources by keeping their credit.
    fn move_gate(&self, alarms: &BTreeMap<(AlarmKind, String), Alarm>) {
        self.gate.set_closed(alarms.values().any(|alarm| alarm.blocks && alarm.kind != AlarmKind::LogFull));
    }

    /// The latest open connection with this client id.
    pub fn connection(&self, client_id: &str) -> Option<Flow> {
        self.meters.connection(client_id, self.are_sources_held())
    }

    fn are_sources_held(&self) -> bool {
        self.alarms.lock().values().any(|alarm| alarm.blocks)
    }

    pub fn alarms(&self) -> Vec<Alarm> {
        self.alarms.lock().values().cloned().collect()
    }

    pub fn status(&self, backlog: Backlog) -> Status {
        let Counters { accepted, stored, dead_letters, mistyped, connections, delivered, skipped } = &self.counters;
        let age = backlog.oldest.map(|oldest| Time::now().since(oldest)).unwrap_or_default();
        Status {
            accepted: accepted.load(Relaxed),
            stored: stored.load(Relaxed),
            dead_letters: dead_letters.load(Relaxed),
            mistyped: mistyped.load(Relaxed),
            connections: connections.load(Relaxed),
            delivered: delivered.load(Relaxed),
            skipped: skipped.load(Relaxed),
            backlog: BacklogStatus { messages: backlog.messages, age_seconds: age.as_millis() as f64 / 1000.0 },
            alarms: self.alarms(),
            flow: self.meters.status(self.are_sources_held()),
        }
    }
}
