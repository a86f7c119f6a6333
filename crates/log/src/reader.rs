//! A reader's handle, and the thread that pushes it slices.

use std::{
    io,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use ropeway_core::{
    Credit, Offset,
    log::{Event, Gap, LogError, Partition, ReadOptions, Reader, Slice},
    status::AlarmKind,
};
use tokio::sync::mpsc::UnboundedSender;

use crate::{
    catalog::{Shared, Watcher},
    fetch::{Fetched, Plan},
    partition::PerPartition,
    schedule::{Lane, Next, Schedule, Turn},
};

const READ_RETRY: Duration = Duration::from_secs(1);

pub struct Handle {
    feed: Arc<Feed>,
    thread: Thread,
}

struct Feed {
    shared: Arc<Shared>,
    /// Its place among the log's readers.
    reader: usize,
    options: ReadOptions,
    partitions: PerPartition<Partition>,
    events: UnboundedSender<Event>,
    /// Locked before the catalog.
    schedule: Mutex<Schedule>,
}

impl Handle {
    pub fn start(
        shared: Arc<Shared>,
        mut options: ReadOptions,
        events: UnboundedSender<Event>,
    ) -> Result<Self, LogError> {
        let mut catalog = shared.catalog.lock();
        if catalog.closed {
            return Err(LogError::Closed);
        }
        let name = &options.reader;
        let unknown = || LogError::Failed(format!("the log was not opened with a reader named `{name}`"));
        let reader = catalog.reader(name).ok_or_else(unknown)?;
        options.slice_bytes = options.slice_bytes.clamp(1, options.credits.capacity());
        let schedule = Mutex::new(Schedule::new(options.slice_bytes, options.linger, catalog.state.head.end));
        let partitions = std::array::from_fn(|n| Partition(format!("log-{:016x}/{n}", shared.identity.name).into()));
        let _ = events.send(Event::Assigned(partitions.to_vec()));

        let feed = Arc::new(Feed { shared: shared.clone(), reader, options, partitions, events, schedule });
        let running = feed.clone();
        let spawned = thread::Builder::new().name("log-reader".into()).spawn(move || running.run());
        let spawned = spawned.map_err(|error| LogError::Failed(format!("cannot start a log reader: {error}")))?;
        let thread = spawned.thread().clone();
        catalog.watchers.push(Watcher { thread: thread.clone(), wake_at: 0, lingering_since: None });
        Ok(Self { feed, thread })
    }

    fn number(&self, partition: &Partition) -> Option<usize> {
        self.feed.partitions.iter().position(|known| known == partition)
    }

    fn cursor_moved(&self) {
        self.feed.shared.queue.cursors_moved();
        self.thread.unpark();
    }
}

impl Reader for Handle {
    fn seek(&self, name: &Partition, cursor: Option<Offset>, epoch: u64) {
        let Some(partition) = self.number(name) else { return };
        let mut schedule = self.feed.schedule.lock();
        let mut catalog = self.feed.shared.catalog.lock();
        let (oldest, issued) = (catalog.state.released[partition], catalog.state.head.end.max(catalog.opened_at));
        let saved = &mut catalog.state.readers[self.feed.reader].cursors[partition];
        *saved = match cursor {
            None => oldest,
            Some(Offset(cursor)) if cursor <= issued => cursor,
            Some(cursor) => {
                // The log was restored from a backup and the clock set back. Reading twice is better than skipping.
                tracing::warn!(partition = %name, %cursor, "a cursor is beyond the log; resuming from the log's own");
                oldest.max(*saved)
            }
        };
        let revision = schedule.lanes[partition].as_ref().map_or(0, |lane| lane.revision + 1);
        schedule.lanes[partition] = Some(Lane { epoch, revision, position: *saved, ..Lane::default() });
        drop((catalog, schedule));
        self.cursor_moved();
    }

    fn finish(&self, partition: &Partition, Offset(cursor): Offset) {
        let Some(partition) = self.number(partition) else { return };
        let mut schedule = self.feed.schedule.lock();
        let Some(lane) = &mut schedule.lanes[partition] else { return };
        // What has not been sent since the last seek cannot have been committed.
        let cursor = cursor.min(lane.position);
        lane.ahead.retain(|&end| end > cursor);
        let mut catalog = self.feed.shared.catalog.lock();
        let saved = &mut catalog.state.readers[self.feed.reader].cursors[partition];
        *saved = cursor.max(*saved);
        drop((catalog, schedule));
        self.cursor_moved();
    }

    fn hurry(&self) {
        self.feed.schedule.lock().linger = Duration::ZERO;
        self.thread.unpark();
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.feed.schedule.lock().stopped = true;
        self.feed.shared.catalog.lock().watchers.retain(|watcher| watcher.thread.id() != self.thread.id());
        self.thread.unpark();
    }
}

impl Feed {
    fn run(&self) {
        while let Some(next) = self.next() {
            match next {
                Next::Wait(None) => thread::park(),
                Next::Wait(Some(deadline)) => thread::park_timeout(deadline.saturating_duration_since(Instant::now())),
                Next::Read(turn) => self.note_outcome(&turn, self.send(&turn)),
            }
        }
    }

    /// `None` once the handle is dropped or the log closed.
    fn next(&self) -> Option<Next> {
        let mut schedule = self.schedule.lock();
        let mut catalog = self.shared.catalog.lock();
        let id = thread::current().id();
        let watcher = catalog.watchers.iter().position(|watcher| watcher.thread.id() == id)?;
        (!catalog.closed).then(|| schedule.next(&mut catalog, watcher, Instant::now()))
    }

    fn send(&self, turn: &Turn) -> io::Result<()> {
        if turn.position < turn.released {
            let description = "the log's retention had already removed these records when the reader asked for them";
            let gap = Fetched::Gap { offsets: turn.position..turn.released, description: description.into() };
            self.deliver(turn, gap, Credit::default(), None);
            return Ok(());
        }
        let plan = Plan::new(&self.shared, turn.partition, turn.position..turn.head, self.options.slice_bytes)?;
        if plan.end().is_none() || !turn.due && plan.more.is_none() && plan.bytes < self.options.slice_bytes {
            if let Some(lane) = self.schedule.lock().lane(turn) {
                lane.position = if plan.end().is_none() { turn.head } else { lane.position };
                lane.sent_bytes = Some(turn.appended.wrapping_sub(plan.bytes as u64));
            }
        } else if let Some(credit) = self.acquire(plan.bytes, turn) {
            self.deliver(turn, plan.fetch(&self.shared)?, credit, Some(&plan));
        }
        Ok(())
    }

    /// `None` if the slice is no longer wanted.
    fn acquire(&self, bytes: usize, turn: &Turn) -> Option<Credit> {
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let mut acquiring = pin!(self.options.credits.acquire(bytes));
        loop {
            if let Poll::Ready(credit) = acquiring.as_mut().poll(&mut Context::from_waker(&waker)) {
                return Some(credit);
            }
            if self.schedule.lock().lane(turn).is_none() || self.shared.catalog.lock().closed {
                return None;
            }
            thread::park();
        }
    }

    /// Sends under the lock, so that nothing of an earlier epoch follows a seek.
    fn deliver(&self, turn: &Turn, fetched: Fetched, credit: Credit, plan: Option<&Plan>) {
        let mut schedule = self.schedule.lock();
        let Some(lane) = schedule.lane(turn) else { return };
        let (partition, epoch) = (self.partitions[turn.partition].clone(), lane.epoch);
        let (end, event) = match fetched {
            Fetched::Records { records, end } => {
                (end, Event::Slice(Slice { partition, epoch, records: records.into(), end: Offset(end), credit }))
            }
            Fetched::Gap { offsets, description } => {
                let (start, end) = (Offset(offsets.start), Offset(offsets.end));
                (offsets.end, Event::Gap(Gap { partition, epoch, offsets: start..end, description }))
            }
        };
        (lane.position, lane.sent_bytes) = match plan.filter(|plan| plan.end() == Some(end)).map(|plan| plan.more) {
            Some(None) => (turn.head, Some(turn.appended)),
            Some(Some(next)) => (next, None),
            None => (end, None),
        };
        lane.ahead.push_back(end);
        let _ = self.events.send(event);
    }

    /// A disk that cannot be read now may be readable later, so an error is retried and never made a gap.
    fn note_outcome(&self, turn: &Turn, outcome: io::Result<()>) {
        let mut schedule = self.schedule.lock();
        if let Some(lane) = schedule.lane(turn) {
            lane.retry_at = outcome.is_err().then(|| Instant::now() + READ_RETRY);
        }
        let Shared { monitor, dir, .. } = &*self.shared;
        match outcome {
            Err(error) => {
                let message = format!("cannot read the log in {}: {error}; trying again", dir.display());
                monitor.raise(AlarmKind::Disk, &self.options.reader, message);
            }
            Ok(()) if schedule.lanes.iter().flatten().all(|lane| lane.retry_at.is_none()) => {
                monitor.clear(AlarmKind::Disk, &self.options.reader);
            }
            Ok(()) => {}
        }
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
