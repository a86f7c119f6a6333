//! What every store promises. `ropeway_testkit::store_conformance` checks it.
//!
//! A store only does as it is told; the commit-or-undo protocol that stores each message once is the engine's. `Ok`
//! means durable. After `Err` the outcome is unknown, and may even land later. A store never retries a write itself.

use std::{ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::{BatchId, Collection, Id, Readings, Span, Time, log::Partition};

#[async_trait]
pub trait Store: History {
    fn profile(&self) -> Profile;

    /// The current checkpoint of each partition, in order. A partition without one gets one: number 0, an empty
    /// state, and a slot that no other partition has.
    async fn checkpoints(&self, partitions: &[Partition]) -> Result<Vec<Checkpoint>, StoreError>;

    /// Saves each checkpoint if the stored number is exactly one below its own, and says for each whether it was.
    async fn advance(&self, checkpoints: &[Checkpoint]) -> Result<Vec<bool>, StoreError>;

    /// Creates the periods that do not exist, and returns the name to write to for each need, in order.
    async fn prepare(&self, needs: &[PeriodNeed]) -> Result<Vec<Arc<str>>, StoreError>;

    /// Writes every reading but those that it returns, which this store can never take.
    async fn write(&self, writes: &[Write]) -> Result<Vec<Refusal>, StoreError>;

    async fn write_dead_letters(&self, dead_letters: &[DeadLetter]) -> Result<(), StoreError>;

    /// Deletes whatever landed of a batch. Safe for anyone to repeat, also after its periods were dropped.
    async fn undo(&self, intent: &Intent) -> Result<(), StoreError>;

    /// Drops one of [`History::periods`].
    async fn drop_period(&self, period: &Period) -> Result<(), StoreError>;
}

/// The reading side, which needs no running instance. A closed channel ends a read early, without an error.
#[async_trait]
pub trait History: Send + Sync {
    /// Every period that ropeway created, and nothing else.
    async fn periods(&self) -> Result<Vec<Period>, StoreError>;

    /// Sends the selected readings of a period by time, then id, in pages of bounded size.
    async fn read(&self, period: &Period, selection: &Selection, pages: mpsc::Sender<Page>) -> Result<(), StoreError>;

    async fn count(&self, period: &Period, selection: &Selection) -> Result<u64, StoreError>;

    /// Sends every dead letter by arrival, then id.
    async fn dead_letters(&self, out: mpsc::Sender<DeadLetter>) -> Result<(), StoreError>;
}

/// An outage, worded for the operator and free of secrets. The engine retries for ever.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct StoreError(pub String);

/// How a store likes to be fed.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// How deep a slice of one partition to regroup, memory allowing.
    pub slice_bytes: usize,
    /// How many rounds of calls may be under way at once.
    pub lanes: usize,
    /// Whether other instances can write to it, and so whether a void batch can land after it was undone.
    pub shared: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    pub partition: Partition,
    pub slot: u32,
    /// Rises by one with every change.
    pub number: u64,
    /// The engine's own text: cursor, assemble state and intents. It differs between any two writers, so a store that
    /// learns only how many of a bulk's updates applied can read back and compare.
    pub state: String,
}

/// Where a batch is about to be written: all that is needed to undo it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Intent {
    pub batch: BatchId,
    /// Each period's name, with a span that holds the batch's readings in it.
    pub periods: Vec<(String, Span)>,
}

#[derive(Clone, Debug)]
pub struct PeriodNeed {
    pub collection: Collection,
    /// The whole day, week or month.
    pub span: Span,
    /// How many readings are about to be written.
    pub readings: usize,
}

/// One rolled table file or collection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Period {
    pub name: String,
    pub collection: String,
    /// Every stream that it was prepared for.
    pub streams: Vec<String>,
    pub span: Span,
}

/// The readings of one batch that go to one period: a run for each device, each run by time, then sequence.
#[derive(Clone, Debug)]
pub struct Write {
    pub batch: BatchId,
    pub period: Arc<str>,
    pub readings: Arc<Readings>,
    pub range: Range<usize>,
}

/// A reading that failed through a fault of its own, such as its size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// An index into the writes.
    pub write: usize,
    /// An index into that write's `readings`.
    pub reading: usize,
    pub reason: String,
}

/// A message, or some parts of one, that could not become readings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadLetter {
    pub id: Id,
    pub arrival: Time,
    /// With `/` between levels, as streams match it.
    pub topic: String,
    /// The record's encoded attributes.
    pub attributes: Bytes,
    pub payload: Bytes,
    pub stream: Option<String>,
    pub reason: String,
    /// The elements of a split message that failed while others were stored. Empty if the whole message failed.
    pub parts: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    pub device: Option<String>,
    pub span: Span,
}

impl Selection {
    pub const ALL: Self = Self { device: None, span: Span::ALL };
}

/// Stored readings with the id of each. Of a `Head`, only `time` and `device` are set.
#[derive(Debug, Default)]
pub struct Page {
    pub readings: Readings,
    pub ids: Vec<Id>,
}
