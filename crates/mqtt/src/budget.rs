//! Every byte on its way from a socket to the log is counted against one of three budgets.
//!
//! 1. `reads` covers what a read brought in. Nobody waits for it: without it, reads are small.
//! 2. `packets` covers a large packet, whole, while it arrives.
//! 3. `appends` covers records until they are durable.
//!
//! A connection waits only for a later budget than those it holds, and only the log holds the last, so waits cannot
//! form a circle. A sender that stalls within a packet holds nothing that small messages need.

use std::{pin::Pin, sync::Arc};

use ropeway_core::{Credit, Credits, flow::Gate};

/// What any connection may read, and keep of an unfinished packet, without credit.
pub(crate) const FREE_BYTES: usize = 2 * 1024;

pub(crate) const MAX_READ_BYTES: usize = 128 * 1024;

/// Input is charged for itself and for a batch of up to twice its size.
pub(crate) const READ_CHARGE: usize = 3;

const MAX_CONNECTION_BYTES: usize = 4 * 1024 * 1024;

/// What a connection may have waiting for the log however long the queue is.
const MIN_CONNECTION_BYTES: usize = 64 * 1024;

#[derive(Debug)]
pub(crate) struct Budgets {
    pub reads: Credits,
    packets: Credits,
    /// Each waiter for `packets` holds a clone.
    packet_waiters: Arc<()>,
    /// Grants nothing during an alarm.
    pub appends: Credits,
    /// The same budget, for what must not wait for an alarm: wills, and whatever a subscriber needs.
    pub ungated: Credits,
    pub read_bytes: usize,
    /// A connection with this much waiting for the log is not read.
    connection_bytes: usize,
    queue_bytes: usize,
}

impl Budgets {
    /// The buffers get half as much again as `appends`. Keeping their share out of `appends` would block for ever
    /// another source that asks for most of it.
    pub fn new(appends: Credits, gate: Arc<Gate>, queue_bytes: usize) -> Self {
        let bytes = appends.capacity();
        Self {
            reads: Credits::new(bytes / 4),
            packets: Credits::new(bytes / 4),
            packet_waiters: Arc::new(()),
            appends: appends.behind(gate),
            ungated: appends,
            queue_bytes,
            read_bytes: (bytes / 32).clamp(FREE_BYTES, MAX_READ_BYTES),
            connection_bytes: (bytes / 8).clamp(1, MAX_CONNECTION_BYTES),
        }
    }

    /// Whether a connection with `flight_bytes` waiting for the log must wait for some of it. A quiet client's message
    /// joins the back of the log's queue, so those that fill the queue are stopped while it is still short.
    pub fn has_had_its_share(&self, flight_bytes: usize) -> bool {
        let queued = || self.appends.capacity() - self.appends.available();
        flight_bytes >= self.connection_bytes || flight_bytes >= MIN_CONNECTION_BYTES && queued() >= self.queue_bytes
    }

    pub fn queue_for_packet(&self, bytes: usize) -> Turn {
        let (packets, waiter) = (self.packets.clone(), self.packet_waiters.clone());
        Box::pin(async move {
            let _waiter = waiter;
            packets.acquire(bytes).await
        })
    }

    /// Whether room held for an unfinished packet is holding anyone up.
    pub fn are_buffers_short(&self) -> bool {
        Arc::strong_count(&self.packet_waiters) > 1 || self.reads.available() < READ_CHARGE * self.read_bytes
    }
}

/// A place in the queue for credit. Boxed, because few connections ever wait.
pub(crate) type Turn = Pin<Box<dyn Future<Output = Credit> + Send>>;
