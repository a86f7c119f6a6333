//! Sessions, subscriptions and retained messages. `docs/mqtt.md` gives the promises.
//!
//! The log shows the broker each commit before it is acknowledged. The broker only notes which stretches of the log
//! each subscriber wants. A connection then fetches messages as it has room for them, from memory if they are recent
//! and otherwise from the log, so nothing is ever queued for a subscriber.

mod backlog;
mod delivery;
pub(crate) mod filter;
mod index;
mod link;
mod outgoing;
mod passages;
mod relay;
mod retained;
mod session;
mod state;
mod window;

use std::{fmt, io, mem, ops::Range, sync::Arc, time::Duration};

use parking_lot::Mutex;
use ropeway_core::{
    Credit, Credits, Offset, Record, RecordIter, Records, Time,
    log::{Follower, Intake, LogError, Sequence},
    status::Monitor,
};
use tokio::{
    sync::{Notify, Semaphore, watch},
    task::spawn_blocking,
    time::{sleep, timeout},
};

pub(crate) use self::{link::Link, outgoing::Wishes, session::Subscription};
use self::{
    passages::Chunk,
    relay::Relay,
    state::{Entry, State},
};

/// How far a session's saved cursor may lag, and so how much a crash can repeat.
const SAVE_DELAY: Duration = Duration::from_millis(250);
/// A log that takes this long over a save is full, and subscribers carry on without waiting for it.
const SAVE_PATIENCE: Duration = Duration::from_secs(2);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);
const CONCURRENT_READS: usize = 2;

#[derive(Clone)]
pub struct BrokerOptions {
    /// The log behind the intake. Without it, subscriptions end with their connection and nothing survives a restart.
    pub sequence: Option<Arc<dyn Sequence>>,
    /// How many messages an MQTT 3 subscriber may have unacknowledged.
    pub prefetch: u16,
    /// For each session.
    pub max_subscriptions: usize,
    pub max_retained_bytes: usize,
    /// Messages on their way out take half of this, and absent sessions half. Subscriptions may take as much again.
    pub memory_bytes: usize,
}

impl Default for BrokerOptions {
    fn default() -> Self {
        Self {
            sequence: None,
            prefetch: 1000,
            max_subscriptions: 1000,
            max_retained_bytes: 32 << 20,
            memory_bytes: 64 << 20,
        }
    }
}

impl fmt::Debug for BrokerOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BrokerOptions").finish_non_exhaustive()
    }
}

pub(crate) struct Broker {
    options: BrokerOptions,
    monitor: Arc<Monitor>,
    /// Never held across I/O.
    state: Mutex<State>,
    /// Covers what waits for subscribers' sockets.
    output: Credits,
    reads: Semaphore,
    save_now: Notify,
    /// The last save that nobody need wait for.
    saved: watch::Sender<u64>,
}

impl Broker {
    /// Recovers the state. Connections must append to the intake that this returns.
    pub async fn start(
        options: BrokerOptions,
        intake: Arc<dyn Intake>,
        monitor: Arc<Monitor>,
    ) -> io::Result<(Arc<Self>, Arc<dyn Intake>)> {
        let broker = Arc::new(Self {
            output: Credits::new(options.memory_bytes / 8),
            options,
            monitor,
            state: Mutex::default(),
            reads: Semaphore::new(CONCURRENT_READS),
            save_now: Notify::new(),
            saved: watch::Sender::new(0),
        });
        let Some(sequence) = broker.options.sequence.clone() else {
            return Ok((broker.clone(), Arc::new(Relay::start(intake, &broker))));
        };
        let follower = broker.clone();
        spawn_blocking(move || sequence.follow(follower)).await?.map_err(io::Error::other)?;
        // Those who were connected at a crash have been absent since now.
        for session in broker.state.lock().sessions.by_key.values_mut().filter(|session| !session.name.is_group) {
            session.left.get_or_insert(Time::now().0);
        }
        Ok((broker, intake))
    }

    /// Saves sessions as they change and ends them as they expire, for ever.
    pub async fn maintain(self: Arc<Self>, intake: Arc<dyn Intake>) {
        let save = async {
            loop {
                _ = timeout(SAVE_DELAY, self.save_now.notified()).await;
                self.save(&*intake).await;
            }
        };
        // On its own, since a save waits for as long as the log is full.
        let expire = async {
            let mut last_head = 0;
            loop {
                sleep(EXPIRY_INTERVAL).await;
                let mut state = self.state.lock();
                state.expire(Time::now(), self.options.memory_bytes / 2);
                state.retained.expire(Time::now());
                if mem::replace(&mut last_head, state.head) == state.head && self.is_durable() {
                    (state.recent, state.reread) = Default::default();
                }
            }
        };
        tokio::join!(save, expire);
    }

    pub fn is_durable(&self) -> bool {
        self.options.sequence.is_some()
    }

    /// The limit, if retaining `record` would exceed it. `promised` counts what its caller has not yet appended.
    pub fn check_retained(&self, record: &Record<'_>, promised: &mut usize) -> Result<(), usize> {
        let (retained, limit) = (&self.state.lock().retained, self.options.max_retained_bytes);
        let growth = if record.payload.is_empty() { 0 } else { retained.growth(record) };
        if growth > 0 && retained.bytes() + *promised + growth > limit {
            return Err(limit);
        }
        *promised += growth;
        Ok(())
    }

    /// One save at a time, so it needs no credit: a full log must not keep subscribers from draining.
    async fn save(&self, intake: &dyn Intake) {
        let mut records = Records::default();
        let (number, changed, ended) = {
            let mut state = self.state.lock();
            let (changed, ended) = (mem::take(&mut state.changed), mem::take(&mut state.ended));
            if self.is_durable() {
                ended
                    .clone()
                    .into_iter()
                    .for_each(|(name, born)| Entry::<()>::Ended { name, born }.write(&mut records));
                state.write_sessions(changed.iter(), &mut records);
            }
            state.saves += 1;
            (state.saves, changed, ended)
        };
        if !records.is_empty() {
            let mut receipt = intake.append(records, Credit::default());
            let outcome = match timeout(SAVE_PATIENCE, &mut receipt).await {
                Ok(outcome) => outcome,
                Err(_) => {
                    self.saved.send_replace(u64::MAX);
                    receipt.await
                }
            };
            if outcome.is_err() {
                let mut state = self.state.lock();
                state.changed.extend(changed);
                ended.into_iter().for_each(|(name, born)| _ = state.ended.entry(name).or_insert(born));
            }
        }
        self.saved.send_replace(number);
    }

    /// Resolves when what has changed in `state` is in the log, or the log is not taking it.
    fn next_save(&self, state: &State) -> impl Future<Output = ()> + use<> {
        let (number, mut saved) = (state.saves + 1, self.saved.subscribe());
        self.save_now.notify_one();
        async move { drop(saved.wait_for(|&saved| saved >= number).await) }
    }

    async fn read(&self, offsets: Range<u64>, bytes: usize) -> Result<Arc<Chunk>, LogError> {
        let Some(sequence) = self.options.sequence.clone() else { return Ok(Chunk::new(offsets, Vec::new(), true)) };
        let _turn = self.reads.acquire().await;
        let read = spawn_blocking(move || {
            let passage = sequence.read(Offset(offsets.start)..Offset(offsets.end), bytes)?;
            Ok(Chunk::new(offsets.start..passage.end.0, passage.records, passage.has_gap))
        });
        let chunk = read.await.unwrap_or(Err(LogError::Closed))?;
        self.state.lock().reread.push(chunk.clone(), self.options.memory_bytes / 8);
        Ok(chunk)
    }
}

impl Follower for Broker {
    fn replay(&self, records: &[u8], end: Offset) {
        let mut state = self.state.lock();
        RecordIter(records).for_each(|record| state.replay(&record));
        state.sessions.distribute();
        state.head = end.0;
    }

    fn accepted(&self, first: Offset, appends: &[&[u8]]) {
        let mut state = self.state.lock();
        let (mut offset, mut wanted) = (first.0, Vec::new());
        let bytes = appends.iter().map(|records| records.len()).sum();
        for mut records in appends.iter().copied() {
            while let Some((record, length)) = Record::parse(records) {
                if state.accept(&Record { offset: Offset(offset), ..record }) {
                    let at = wanted.len();
                    wanted.reserve(if at == 0 { bytes } else { 0 });
                    wanted.extend_from_slice(&records[..length]);
                    Record::stamp(&mut wanted[at..], Offset(offset));
                }
                (records, offset) = (&records[length..], offset + 1);
            }
        }
        state.head = offset;
        if !wanted.is_empty() {
            let start = state.recent.end().unwrap_or(first.0);
            state.recent.push(Chunk::new(start..offset, wanted, false), self.options.memory_bytes / 4);
            state.sessions.distribute();
        }
    }

    fn snapshot(&self) -> Vec<u8> {
        self.state.lock().snapshot().into_bytes()
    }
}
