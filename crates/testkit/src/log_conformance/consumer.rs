//! A reader that plays the store's part, and checks the rules that hold for every event.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use ropeway_core::{
    Credits, Offset, RecordIter, Records,
    log::{Event, Gap, Log, Partition, ReadOptions, Reader, SLICES_AHEAD, Slice},
};
use tokio::{sync::mpsc, time::timeout};

use super::DEADLINE;

pub type Checkpoints = BTreeMap<Partition, Offset>;

pub struct Consumer {
    pub reader: Arc<dyn Reader>,
    pub credits: Credits,
    /// Where it has finished, and where it starts a partition when that is assigned.
    pub checkpoints: Checkpoints,
    pub records: Records,
    pub gaps: Vec<Gap>,
    events: mpsc::UnboundedReceiver<Event>,
    lanes: BTreeMap<Partition, Lane>,
    epochs: u64,
}

struct Lane {
    epoch: u64,
    position: Offset,
    unfinished: Vec<Offset>,
}

/// Ample credit, small slices and a short linger.
pub fn options(reader: &str) -> ReadOptions {
    let (credits, linger) = (Credits::new(16 << 20), Duration::from_millis(5));
    ReadOptions { reader: reader.into(), credits, slice_bytes: 16 << 10, linger }
}

impl Consumer {
    pub fn start(log: &dyn Log, options: ReadOptions, checkpoints: Checkpoints) -> Self {
        let (sender, events) = mpsc::unbounded_channel();
        let credits = options.credits.clone();
        let reader = log.read(options, sender).expect("the reader starts");
        let (records, gaps, lanes) = Default::default();
        Self { reader, credits, checkpoints, records, gaps, events, lanes, epochs: 0 }
    }

    /// Finishes every slice as it comes, until `done`.
    pub async fn read_until(&mut self, done: impl Fn(&Self) -> bool) {
        while !done(self) {
            self.step().await;
        }
    }

    /// Reads until it has `count` records in all.
    pub async fn read(&mut self, count: usize) {
        self.read_until(|consumer| consumer.records.len() >= count).await;
    }

    /// Handles one event, and finishes it if it is a slice.
    pub async fn step(&mut self) {
        if let Some(slice) = self.event().await {
            self.finish(&slice.partition, slice.end);
        }
    }

    /// The next slice with records. They are noted, but the caller must finish it.
    pub async fn slice(&mut self) -> Slice {
        loop {
            if let Some(slice) = self.event().await {
                return slice;
            }
        }
    }

    /// Whether no slice comes for a while. A log that should send none cannot fail this by being slow.
    pub async fn is_quiet(&mut self) -> bool {
        timeout(Duration::from_millis(300), self.slice()).await.is_err()
    }

    pub fn finish(&mut self, partition: &Partition, cursor: Offset) {
        if let Some(lane) = self.lanes.get_mut(partition) {
            lane.unfinished.retain(|&end| end > cursor);
        }
        self.checkpoints.insert(partition.clone(), cursor);
        self.reader.finish(partition, cursor);
    }

    pub fn seek(&mut self, partition: &Partition, cursor: Option<Offset>) {
        self.epochs += 1;
        let lane = Lane { epoch: self.epochs, position: cursor.unwrap_or_default(), unfinished: Vec::new() };
        self.lanes.insert(partition.clone(), lane);
        self.reader.seek(partition, cursor, self.epochs);
    }

    async fn event(&mut self) -> Option<Slice> {
        let Ok(event) = timeout(DEADLINE, self.events.recv()).await else {
            panic!("no event came after {} records and the gaps {:?}", self.records.len(), self.gaps);
        };
        match event.expect("the log pushes events while the reader lives") {
            Event::Assigned(partitions) => {
                partitions.iter().for_each(|partition| self.seek(partition, self.checkpoints.get(partition).copied()));
            }
            Event::Revoked { partitions, .. } | Event::Lost(partitions) => {
                self.lanes.retain(|partition, _| !partitions.contains(partition));
            }
            Event::Gap(gap) => {
                let start = self.advance(&gap.partition, gap.epoch, gap.offsets.end)?;
                assert!(start <= gap.offsets.start && !gap.offsets.is_empty(), "{gap:?} is out of order");
                self.finish(&gap.partition, gap.offsets.end);
                self.gaps.push(gap);
            }
            Event::Slice(slice) => {
                let mut next = self.advance(&slice.partition, slice.epoch, slice.end)?;
                let mut records = RecordIter(&slice.records);
                for record in &mut records {
                    assert!(next <= record.offset && record.offset < slice.end, "{record:?} is out of order");
                    next = Offset(record.offset.0 + 1);
                    self.records.push(&record);
                }
                assert!(records.0.is_empty(), "a slice ends within a record");
                assert!(slice.credit.bytes() >= slice.records.len().min(self.credits.capacity()), "too little credit");
                if !slice.records.is_empty() {
                    return Some(slice);
                }
                self.finish(&slice.partition, slice.end);
            }
        }
        None
    }

    /// Moves a partition to `end` and returns where it was, unless the event belongs to an earlier seek.
    fn advance(&mut self, partition: &Partition, epoch: u64, end: Offset) -> Option<Offset> {
        let lane = self.lanes.get_mut(partition).expect("only assigned partitions are read");
        if epoch != lane.epoch {
            return None;
        }
        lane.unfinished.push(end);
        assert!(lane.unfinished.len() <= SLICES_AHEAD, "too many slices of {partition} are ahead of its cursor");
        Some(std::mem::replace(&mut lane.position, end))
    }
}
