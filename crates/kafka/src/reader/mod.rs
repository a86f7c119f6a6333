//! One reader of a ledger's topics, as two threads.
//!
//! The `member` holds this instance's place in the consumer group and commits offsets. It fetches nothing, so nothing
//! that the store does can keep it from polling. The `pump` turns the partitions that the member is granted into events.
//!
//! Kafka is the buffer. A partition is paused except during a `turn`, which fetches one slice whose credit is already
//! taken; so slices are as deep as the backlog allows, and lingering or a stalled store holds no memory.

mod lane;
mod member;
mod pump;
mod turn;

use std::sync::{Arc, mpsc};

pub use member::commit;
use ropeway_core::{
    Offset,
    log::{Event, Partition, ReadOptions, Reader},
};
use tokio::sync::mpsc::UnboundedSender;

use crate::{Result, ledger::Ledger, worker::Workers};

/// A topic and a partition number, as the group knows a partition.
type Seat = (String, i32);

enum Command {
    Seek(Partition, Option<Offset>, u64),
    Finish(Partition, Offset),
    Hurry,
    Stop,
    Grant(Vec<Seat>),
    /// The sender is dropped once they are released.
    Revoke(Vec<Seat>, mpsc::Sender<()>),
    Lose(Vec<Seat>),
}

pub struct Plan {
    pub ledger: Arc<Ledger>,
    /// This reader's index in the ledger.
    pub reader: usize,
    /// The group's offsets are the reader's only checkpoints.
    pub resume_from_group: bool,
    pub options: ReadOptions,
}

/// Dropping it commits the finished offsets and leaves the group.
pub struct KafkaReader(mpsc::Sender<Command>);

impl KafkaReader {
    pub fn start(plan: Plan, events: UnboundedSender<Event>, workers: &Workers) -> Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let outbox = Arc::new(member::Outbox::default());
        let member = member::Member::new(&plan, commands.clone(), outbox.clone())?;
        let pump = pump::Pump::new(plan, inbox, events, outbox)?;
        let reader = Self(commands);
        workers.spawn("pump", move || pump.run())?;
        workers.spawn("member", move || member.run())?;
        Ok(reader)
    }

    fn send(&self, command: Command) {
        // The pump is gone only once the log is closed.
        let _ = self.0.send(command);
    }
}

impl Reader for KafkaReader {
    fn seek(&self, partition: &Partition, cursor: Option<Offset>, epoch: u64) {
        self.send(Command::Seek(partition.clone(), cursor, epoch));
    }

    fn finish(&self, partition: &Partition, cursor: Offset) {
        self.send(Command::Finish(partition.clone(), cursor));
    }

    fn hurry(&self) {
        self.send(Command::Hurry);
    }
}

impl Drop for KafkaReader {
    fn drop(&mut self) {
        self.send(Command::Stop);
    }
}
