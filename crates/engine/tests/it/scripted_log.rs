//! A log in memory whose assignments and gaps the test decides. Several instances can read it, as they can Kafka.

use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use ropeway_core::{
    Offset, Record, Records,
    log::{Backlog, Event, Gap, Intake, Log, LogError, Partition, ReadOptions, Reader, SLICES_AHEAD, Slice},
};
use tokio::sync::{mpsc, oneshot};

pub const PARTITIONS: usize = 4;

#[derive(Clone, Default)]
pub struct ScriptedLog(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    partitions: [Held; PARTITIONS],
    readers: Vec<Subscription>,
    slice_records: Option<usize>,
}

#[derive(Default)]
struct Held {
    records: Vec<Vec<u8>>,
    start: usize,
    finished: usize,
}

struct Subscription {
    options: ReadOptions,
    events: mpsc::UnboundedSender<Event>,
    positions: [Option<Position>; PARTITIONS],
}

struct Position {
    epoch: u64,
    next: usize,
    unfinished_ends: Vec<usize>,
}

struct Handle(ScriptedLog, usize);

fn name(number: usize) -> Partition {
    Partition(number.to_string().into())
}

impl ScriptedLog {
    pub fn limit_slices(&self, records: usize) {
        self.0.lock().slice_records = Some(records);
    }

    pub fn append(&self, partition: usize, record: Record<'_>) {
        let records = &mut self.0.lock().partitions[partition].records;
        let mut encoded = Records::default();
        encoded.push(&Record { offset: Offset(records.len() as u64), ..record });
        records.push(encoded.into_bytes());
    }

    pub fn delete_before(&self, partition: usize, start: usize) {
        self.0.lock().partitions[partition].start = start;
    }

    pub fn finished(&self, partition: usize) -> usize {
        self.0.lock().partitions[partition].finished
    }

    /// Takes everything from a reader. The receiver ends when the reader has let go.
    pub fn revoke(&self, reader: usize) -> oneshot::Receiver<()> {
        let (released, receiver) = oneshot::channel();
        let subscription = &mut self.0.lock().readers[reader];
        subscription.positions = Default::default();
        let partitions = (0..PARTITIONS).map(name).collect();
        subscription.events.send(Event::Revoked { partitions, released }).unwrap();
        receiver
    }

    /// Sends every slice that is due.
    pub fn pump(&self) {
        let State { partitions, readers, slice_records } = &mut *self.0.lock();
        for Subscription { options, events, positions } in readers {
            for (number, (held, position)) in partitions.iter().zip(positions).enumerate() {
                let Some(position) = position else { continue };
                while position.unfinished_ends.len() < SLICES_AHEAD && position.next < held.records.len() {
                    let (partition, epoch) = (name(number), position.epoch);
                    let event = if position.next < held.start {
                        let description = format!("offsets {} to {} were deleted", position.next, held.start - 1);
                        let offsets = Offset(position.next as u64)..Offset(held.start as u64);
                        position.next = held.start;
                        Event::Gap(Gap { partition, epoch, offsets, description })
                    } else {
                        let end = held.records.len().min(position.next + slice_records.unwrap_or(1 << 20));
                        let records = held.records[position.next..end].concat();
                        let Some(credit) = options.credits.try_acquire(records.len()) else { break };
                        position.next = end;
                        Event::Slice(Slice {
                            partition,
                            epoch,
                            records: records.into(),
                            end: Offset(end as u64),
                            credit,
                        })
                    };
                    position.unfinished_ends.push(position.next);
                    drop(events.send(event));
                }
            }
        }
    }
}

#[async_trait]
impl Log for ScriptedLog {
    fn intake(&self, _: &str) -> Arc<dyn Intake> {
        unreachable!("the store reader appends nothing")
    }

    fn read(&self, options: ReadOptions, events: mpsc::UnboundedSender<Event>) -> Result<Arc<dyn Reader>, LogError> {
        events.send(Event::Assigned((0..PARTITIONS).map(name).collect())).unwrap();
        let readers = &mut self.0.lock().readers;
        readers.push(Subscription { options, events, positions: Default::default() });
        Ok(Arc::new(Handle(self.clone(), readers.len() - 1)))
    }

    fn backlog(&self, _: &str) -> Option<Backlog> {
        let messages = self.0.lock().partitions.iter().map(|held| (held.records.len() - held.finished) as u64).sum();
        Some(Backlog { messages, oldest: None })
    }

    async fn close(&self) {}
}

impl Reader for Handle {
    fn seek(&self, partition: &Partition, cursor: Option<Offset>, epoch: u64) {
        let cursor = cursor.unwrap_or_default();
        let position = Position { epoch, next: cursor.0 as usize, unfinished_ends: Vec::new() };
        self.0.0.lock().readers[self.1].positions[partition.0.parse::<usize>().unwrap()] = Some(position);
        self.finish(partition, cursor);
    }

    fn finish(&self, partition: &Partition, cursor: Offset) {
        let (number, cursor) = (partition.0.parse::<usize>().unwrap(), cursor.0 as usize);
        let mut state = self.0.0.lock();
        state.partitions[number].finished = state.partitions[number].finished.max(cursor);
        if let Some(position) = &mut state.readers[self.1].positions[number] {
            position.unfinished_ends.retain(|&end| end > cursor);
        }
        drop(state);
        self.0.pump();
    }

    fn hurry(&self) {}
}
