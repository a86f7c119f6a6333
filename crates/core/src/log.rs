//! What every log promises. `ropeway_testkit::log_conformance` checks it.

use std::{
    fmt,
    ops::Range,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

use crate::{Credit, Credits, Offset, Records, Time};

/// The name of the reader that feeds the store.
pub const STORE_READER: &str = "store";

/// How many slices of one partition a reader is given beyond its cursor: one to write while it decodes the next.
pub const SLICES_AHEAD: usize = 2;

/// A log is opened with the names of its readers, and never deletes what one of them has not finished, whether or not
/// that reader runs in this process.
#[async_trait]
pub trait Log: Send + Sync {
    /// The way in for one source. It counts `Counters::accepted`.
    fn intake(&self, source: &str) -> Arc<dyn Intake>;

    /// Starts pushing events to a reader, until the handle is dropped. Slices are limited by credits, not the channel.
    fn read(&self, options: ReadOptions, events: mpsc::UnboundedSender<Event>) -> Result<Arc<dyn Reader>, LogError>;

    /// What `reader` has not finished, or `None` while that is not yet known. Does not wait for the network.
    fn backlog(&self, reader: &str) -> Option<Backlog>;

    /// Completes the appends that there is room for, refuses the others, and saves the readers' cursors.
    async fn close(&self);
}

pub trait Intake: Send + Sync {
    /// Queues `records` without blocking, and holds `credit` until they are durable. Records of one topic are read in
    /// the order of these calls. While the log is full the receipt stays pending, so credits run out and senders wait.
    fn append(&self, records: Records, credit: Credit) -> Receipt;
}

/// A log whose offsets are one sequence across all partitions, so that a subscriber needs one cursor. Every call may
/// wait for the disk.
pub trait Sequence: Send + Sync {
    /// Brings `follower` up to date from its last snapshot, and keeps it so. A log has one follower.
    fn follow(&self, follower: Arc<dyn Follower>) -> Result<(), LogError>;

    /// About `bytes` of the records among `offsets`, which must be durable. It always moves past the first offset.
    fn read(&self, offsets: Range<Offset>, bytes: usize) -> Result<Passage, LogError>;
}

/// Every record that the log still has from the offset asked for to `end`, in order.
#[derive(Debug, Default)]
pub struct Passage {
    pub records: Vec<u8>,
    pub end: Offset,
    /// Retention or damage has taken some.
    pub has_gap: bool,
}

/// State that is derived from a log's records. The log keeps a snapshot of it, and every record since.
pub trait Follower: Send + Sync {
    /// At start: the snapshot, and then the later records, each with the offset that it reaches.
    fn replay(&self, records: &[u8], end: Offset);

    /// Encoded records, numbered from `first`, that are durable and not yet acknowledged. Intake waits for this call.
    fn accepted(&self, first: Offset, records: &[&[u8]]);

    /// Encoded records whose replay gives the present state.
    fn snapshot(&self) -> Vec<u8>;
}

/// Resolves to `Ok` once every record of an append is durable, and never before.
#[derive(Debug)]
#[must_use]
pub struct Receipt(oneshot::Receiver<Result<(), LogError>>);

/// The log's end of a [`Receipt`]. Dropping it is a refusal.
pub type Confirm = oneshot::Sender<Result<(), LogError>>;

impl Receipt {
    pub fn pending() -> (Confirm, Self) {
        let (confirm, receipt) = oneshot::channel();
        (confirm, Self(receipt))
    }
}

impl Future for Receipt {
    type Output = Result<(), LogError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(context).map(|outcome| outcome.unwrap_or(Err(LogError::Closed)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LogError {
    #[error("the log is closed")]
    Closed,
    #[error("{0}")]
    Failed(String),
}

/// Names a partition for ever: it includes the identity of its log or topic, so that a recreated one, whose offsets
/// start again, is another partition. The store keys checkpoints by it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Partition(pub Arc<str>);

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Debug)]
pub struct ReadOptions {
    pub reader: String,
    /// Every slice's bytes are taken from here before they are read.
    pub credits: Credits,
    /// A partition with this much waiting is sent at once, in slices of about this size.
    pub slice_bytes: usize,
    /// Less than that waits at most this long for more, and not at all once the log has gone quiet.
    pub linger: Duration,
}

/// A reader's handle on the log. No call blocks, and a call about a partition that is no longer assigned is ignored.
pub trait Reader: Send + Sync {
    /// Starts or restarts an assigned partition at `cursor`, with everything before it finished; `None` means the
    /// log's configured start. Slices sent so far are forgotten, and new ones carry `epoch`.
    fn seek(&self, partition: &Partition, cursor: Option<Offset>, epoch: u64);

    /// Everything before `cursor` is committed. A slice or gap counts against [`SLICES_AHEAD`] until its end is.
    fn finish(&self, partition: &Partition, cursor: Offset);

    /// Stops lingering for good, so that a shutdown need not wait.
    fn hurry(&self);
}

#[derive(Debug)]
pub enum Event {
    /// Nothing is read from these until [`Reader::seek`].
    Assigned(Vec<Partition>),
    /// Commit what is being written, then drop `released`. The log waits for that only for a bounded time.
    Revoked {
        partitions: Vec<Partition>,
        released: oneshot::Sender<()>,
    },
    /// Another instance may own these already.
    Lost(Vec<Partition>),
    Gap(Gap),
    Slice(Slice),
}

/// Records that the log no longer has. It takes its place in order among the partition's slices.
#[derive(Clone, Debug)]
pub struct Gap {
    pub partition: Partition,
    pub epoch: u64,
    pub offsets: Range<Offset>,
    /// For the operator: what was lost, where and why.
    pub description: String,
}

/// The next records of one partition, in order, all durable.
#[derive(Debug)]
pub struct Slice {
    pub partition: Partition,
    pub epoch: u64,
    /// Encoded records. May be empty, to move the cursor over offsets that hold none.
    pub records: Bytes,
    /// The cursor once these are finished.
    pub end: Offset,
    pub credit: Credit,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Backlog {
    pub messages: u64,
    /// When the oldest of them arrived.
    pub oldest: Option<Time>,
}
