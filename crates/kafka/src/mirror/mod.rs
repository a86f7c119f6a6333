//! The Kafka source: copies topics of one cluster into a log.
//!
//! Its group's offsets on the source move only after the log has accepted, so a crash can repeat the records since the
//! last commit. Each carries its source partition and offset as its origin, by which the store takes it once. For that
//! to be safe a partition's records must reach the log with no hole, so it has one append under way at a time.

mod copier;

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use ropeway_core::{
    Credits,
    flow::Side,
    log::{Event, Intake, Partition, ReadOptions, Reader, Slice},
    status::{AlarmKind, Monitor},
};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;

use self::copier::{Copier, Sink};
use crate::{
    Cluster, KafkaLog, Rename, Result, Start, TopicPattern,
    ledger::{Ledger, Scope},
    reader::{KafkaReader, Plan},
    survey,
    worker::Workers,
};

const SLICE_BYTES: usize = 2 << 20;
/// How long a stopping mirror waits for appends. With a full log they never end.
const STOP_LIMIT: Duration = Duration::from_millis(1500);

#[derive(Clone, Debug)]
pub struct MirrorOptions {
    pub name: String,
    pub cluster: Cluster,
    pub topics: Vec<TopicPattern>,
    pub to: Rename,
    /// On the source cluster.
    pub group: String,
    pub start: Start,
    /// For slices. Their copies for the log take as much again.
    pub memory_bytes: usize,
}

pub enum Destination {
    /// Each source topic gets a topic of its own, partition for partition.
    Kafka(Arc<KafkaLog>),
    Other(Arc<dyn Intake>),
}

pub struct Mirror {
    copier: Arc<Copier>,
    reader: KafkaReader,
    events: mpsc::UnboundedReceiver<Event>,
    workers: Workers,
    /// The current epoch of each assigned partition.
    epochs: HashMap<Partition, u64>,
    last_epoch: u64,
    /// The partitions with a slice being copied.
    busy: HashMap<Partition, Busy>,
    copies: JoinSet<(Slice, bool)>,
}

#[derive(Default)]
struct Busy {
    waiting: VecDeque<Slice>,
    /// Held until the slice under way is finished.
    released: Option<Arc<oneshot::Sender<()>>>,
}

impl Mirror {
    /// Does not wait for the cluster: an outage is an alarm, and is retried for ever.
    pub fn start(options: MirrorOptions, destination: Destination, monitor: Arc<Monitor>) -> Result<Self> {
        let MirrorOptions { name, cluster, topics, to, group, start, memory_bytes } = options;
        let sink = match destination {
            Destination::Kafka(log) => Sink::Kafka(log.mirror_writer(&name)?, log.ledger().clone()),
            Destination::Other(intake) => Sink::Other(intake),
        };
        let alarm = (AlarmKind::SourceUnavailable, format!("source {name}"));
        let scope = Scope { cluster, managed: Vec::new(), foreign: topics, start, groups: vec![group], monitor, alarm };
        let copier = Arc::new(Copier { source: Ledger::new(scope)?, name, to, sink });
        let options = ReadOptions {
            reader: copier.name.clone(),
            credits: Credits::new(memory_bytes),
            slice_bytes: SLICE_BYTES.min(memory_bytes / 8).max(1),
            linger: Duration::ZERO,
        };
        let stage = format!("source {}", copier.name);
        copier.source.scope.monitor.meters.add_stage(&stage, Side::Source, options.credits.meter().clone());
        let (workers, (sender, events)) = (Workers::default(), mpsc::unbounded_channel());
        let plan = Plan { ledger: copier.source.clone(), reader: 0, resume_from_group: true, options };
        let reader = KafkaReader::start(plan, sender, &workers)?;
        survey::spawn(&copier.source, &workers)?;
        let (epochs, busy, copies) = Default::default();
        Ok(Self { copier, reader, events, workers, epochs, last_epoch: 0, busy, copies })
    }

    /// On `stop`: completes the appends under way, commits them and leaves the group.
    pub async fn run(mut self, stop: CancellationToken) {
        loop {
            tokio::select! {
                () = stop.cancelled() => break,
                Some(Ok(copied)) = self.copies.join_next() => self.on_copied(copied),
                Some(event) = self.events.recv() => self.on_event(event),
            }
        }
        self.busy.values_mut().for_each(|busy| busy.waiting.clear());
        let rest = async {
            while let Some(Ok(copied)) = self.copies.join_next().await {
                self.on_copied(copied);
            }
        };
        let _ = tokio::time::timeout(STOP_LIMIT, rest).await;
        self.copier.source.stop();
        self.workers.finished().await;
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Assigned(partitions) => {
                for partition in partitions {
                    self.last_epoch += 1;
                    self.reader.seek(&partition, None, self.last_epoch);
                    self.epochs.insert(partition, self.last_epoch);
                }
            }
            Event::Revoked { partitions, released } => self.leave(&partitions, Some(Arc::new(released))),
            Event::Lost(partitions) => self.leave(&partitions, None),
            Event::Gap(gap) => {
                let subject = format!("source {}: {}", self.copier.name, gap.partition);
                self.copier.source.scope.monitor.raise(AlarmKind::DataLost, &subject, gap.description);
                let (records, credit) = Default::default();
                self.on_slice(Slice {
                    partition: gap.partition,
                    epoch: gap.epoch,
                    records,
                    end: gap.offsets.end,
                    credit,
                });
            }
            Event::Slice(slice) => self.on_slice(slice),
        }
    }

    fn on_slice(&mut self, slice: Slice) {
        match self.busy.get_mut(&slice.partition) {
            Some(busy) => busy.waiting.push_back(slice),
            None => {
                self.busy.insert(slice.partition.clone(), Busy::default());
                self.copy(slice);
            }
        }
    }

    fn copy(&mut self, slice: Slice) {
        let copier = self.copier.clone();
        self.copies.spawn(async move {
            let is_accepted = copier.copy(&slice).await;
            (slice, is_accepted)
        });
    }

    fn on_copied(&mut self, (slice, is_accepted): (Slice, bool)) {
        if !is_accepted {
            // The log is closed. The partition stays busy, so that nothing passes this slice.
            return;
        }
        let busy = self.busy.get_mut(&slice.partition).expect("it was being copied");
        if self.epochs.get(&slice.partition).is_none_or(|epoch| *epoch == slice.epoch) {
            self.reader.finish(&slice.partition, slice.end);
        }
        busy.released = None;
        match busy.waiting.pop_front() {
            Some(next) => self.copy(next),
            None => drop(self.busy.remove(&slice.partition)),
        }
    }

    fn leave(&mut self, partitions: &[Partition], released: Option<Arc<oneshot::Sender<()>>>) {
        for partition in partitions {
            self.epochs.remove(partition);
            if let Some(busy) = self.busy.get_mut(partition) {
                *busy = Busy { waiting: VecDeque::new(), released: released.clone() };
            }
        }
    }
}
