//! Appends to the topics that ropeway manages, on a thread for each source, so that one waits for nobody else.
//!
//! It works in rounds, as a group commit does: whatever has queued up and has room is sent, and every receipt of the
//! round is confirmed once all its records have `acks=all`. An outage is retried for ever, before anything later is sent.

mod producer;
mod room;
mod sizes;
mod topics;

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed, mpsc},
    time::{Duration, Instant},
};

use ropeway_core::{
    Credit, Records, Time,
    log::{Confirm, Intake, LogError, Receipt},
    status::AlarmKind,
};

pub use self::topics::Route;
use self::{producer::Producer, room::Room, topics::Topics};
use crate::{
    Result, TopicPattern,
    ledger::Ledger,
    wire::Encoder,
    worker::{Outage, Workers},
};

/// librdkafka holds a copy of a round, with some hundreds of bytes more for each record.
const ROUND_BYTES: u64 = 4 << 20;
const ROUND_RECORDS: usize = 20_000;
const TICK: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// How long a closing log goes on trying.
const CLOSING_LIMIT: Duration = Duration::from_secs(15);

pub struct WriterOptions {
    /// For the operator: whose topics these are.
    pub subject: String,
    pub topics: Vec<TopicPattern>,
    pub max_size: u64,
    pub max_message_bytes: usize,
    /// The name of each of the ledger's readers.
    pub readers: Vec<String>,
    /// Created at once, rather than for the first record.
    pub prepare: Option<Route>,
}

#[derive(Clone)]
pub struct Writer(mpsc::Sender<Append>);

/// An intake whose records all go one way.
pub struct Routed(pub Writer, pub Route);

struct Append {
    route: Route,
    records: Records,
    confirm: Confirm,
    _credit: Credit,
}

/// An append with what it will take in Kafka.
struct Measured {
    append: Append,
    bytes: u64,
    largest: usize,
}

struct Rounds {
    ledger: Arc<Ledger>,
    inbox: mpsc::Receiver<Append>,
    waiting: VecDeque<Measured>,
    topics: Topics,
    room: Room,
    producer: Option<Producer>,
    encoder: Encoder,
    outage: Outage,
    full: Outage,
    closing_since: Option<Instant>,
}

impl Writer {
    pub fn start(ledger: &Arc<Ledger>, options: WriterOptions, workers: &Workers) -> Result<Self> {
        let (appends, inbox) = mpsc::channel();
        let rounds = Rounds {
            ledger: ledger.clone(),
            inbox,
            waiting: VecDeque::new(),
            topics: Topics::new(ledger.clone(), options.max_message_bytes),
            room: Room::new(ledger.clone(), &options),
            // Made now so that settings which no producer takes are found at the start.
            producer: Some(Producer::new(ledger, usize::MAX)?),
            encoder: Encoder::default(),
            outage: ledger.outage(&format!("writing {}", options.subject)),
            full: Outage::new(ledger.scope.monitor.clone(), AlarmKind::LogFull, options.subject),
            closing_since: None,
        };
        workers.spawn("writer", move || rounds.run(options.prepare))?;
        Ok(Self(appends))
    }

    pub fn append(&self, route: Route, records: Records, credit: Credit) -> Receipt {
        let (confirm, receipt) = Receipt::pending();
        // Once the log is closed, dropping the append refuses it.
        let _ = self.0.send(Append { route, records, confirm, _credit: credit });
        receipt
    }
}

impl Intake for Routed {
    fn append(&self, records: Records, credit: Credit) -> Receipt {
        self.0.append(self.1.clone(), records, credit)
    }
}

impl Rounds {
    fn run(mut self, prepare: Option<Route>) {
        while let Some(route) = &prepare
            && !self.ledger.is_closing()
            && self.outage.follow(self.topics.ensure([route].into_iter())).is_none()
        {
            std::thread::sleep(RETRY_PAUSE);
        }
        loop {
            let is_closing = self.ledger.is_closing();
            let has_senders = self.collect(if self.waiting.is_empty() && !is_closing { TICK } else { Duration::ZERO });
            match (self.waiting.is_empty(), is_closing || !has_senders) {
                (true, true) => return,
                (true, false) => continue,
                _ => {}
            }
            match self.next_round() {
                Ok(round) if !round.is_empty() => self.write(round),
                Ok(_) if self.waiting.is_empty() => {}
                Ok(_) if is_closing => return,
                Ok(_) => std::thread::sleep(TICK),
                Err(error) => {
                    self.outage.raise(error.0);
                    std::thread::sleep(RETRY_PAUSE);
                }
            }
            if self.is_out_of_time() {
                return;
            }
        }
    }

    /// Says whether more appends can come.
    fn collect(&mut self, wait: Duration) -> bool {
        let first = self.inbox.recv_timeout(wait);
        let has_senders = !matches!(first, Err(mpsc::RecvTimeoutError::Disconnected));
        for append in first.into_iter().chain(self.inbox.try_iter()) {
            let sizes = append.records.iter().map(|record| self.encoder.encode(&record, &append.route.topic).size());
            let (bytes, largest) = sizes.fold((0, 0), |(sum, largest), size| (sum + size as u64, size.max(largest)));
            self.waiting.push_back(Measured { append, bytes, largest });
        }
        has_senders
    }

    /// Takes the appends that there is room for. None means that the log is full, or that nothing waits.
    fn next_round(&mut self) -> Result<Vec<Append>> {
        self.topics.ensure(self.waiting.iter().map(|measured| &measured.append.route))?;
        let (mut round, mut bytes, mut records) = (Vec::new(), 0, 0);
        while let Some(next) = self.waiting.front() {
            let is_first = round.is_empty();
            if !is_first && (bytes + next.bytes > ROUND_BYTES || records > ROUND_RECORDS) {
                break;
            }
            // Only the first append may need Kafka's help, so that an error never drops one that is already taken.
            let refusal = self.topics.refusal(&next.append.route.topic, next.largest);
            let fits = refusal.is_some()
                || if is_first { self.room.make(next.bytes)? } else { self.room.has(bytes + next.bytes) };
            if !fits {
                if is_first {
                    self.outage.clear();
                    self.full.raise(self.room.describe_fullness());
                }
                break;
            }
            let Measured { append, bytes: append_bytes, .. } = self.waiting.pop_front().expect("just seen");
            if let Some(reason) = refusal {
                tracing::warn!("{reason}");
                let _ = append.confirm.send(Err(LogError::Failed(reason)));
                continue;
            }
            self.full.clear();
            (bytes, records) = (bytes + append_bytes, records + append.records.len());
            round.push(append);
        }
        Ok(round)
    }

    fn write(&mut self, round: Vec<Append>) {
        let mut landed = vec![None; round.iter().map(|append| append.records.len()).sum()];
        while let Err(error) = self.send(&round, &mut landed) {
            // librdkafka retries whatever can pass. After anything else its sequence numbers are void.
            self.producer = None;
            self.outage.raise(error.0);
            if self.is_out_of_time() {
                return;
            }
            self.topics.forget();
            self.ledger.request_refresh();
            std::thread::sleep(RETRY_PAUSE);
        }
        self.outage.clear();
        // The backlog must show these before their senders hear of them.
        let (catalog, now) = (self.ledger.catalog(), Time::now());
        for written in producer::tally(&round, &landed) {
            if let Some(track) = catalog.track(written.topic, written.partition) {
                self.room.add(track, &written);
                self.ledger.grow(track, written.end, now);
            }
        }
        let messages = round.iter().flat_map(|append| append.records.iter());
        let messages = messages.filter(|record| record.kind != ropeway_core::RecordKind::Control).count();
        self.ledger.scope.monitor.counters.accepted.fetch_add(messages as u64, Relaxed);
        for Append { confirm, _credit, records, .. } in round {
            drop((_credit, records));
            let _ = confirm.send(Ok(()));
        }
    }

    /// Sends the records of the round that have not landed.
    fn send(&mut self, round: &[Append], landed: &mut [Option<producer::Landing>]) -> Result<()> {
        let routes = || round.iter().map(|append| &append.route);
        self.topics.ensure(routes())?;
        let batch_limit = self.topics.smallest_limit();
        let mut producer = match self.producer.take().filter(|producer| producer.suits(routes(), batch_limit)) {
            Some(producer) => producer,
            None => Producer::new(&self.ledger, batch_limit)?,
        };
        let mut outcome = producer.send(round, landed, &mut self.encoder);
        let began = Instant::now();
        while !producer.flush() {
            if self.is_out_of_time() || !producer.suits(routes(), batch_limit) {
                outcome = Err(crate::Error("a topic was deleted while it was being written".into()));
                break;
            } else if began.elapsed() > crate::admin::TIMEOUT {
                self.outage.raise(producer.describe_silence());
            }
        }
        producer.collect(landed).and(outcome)?;
        self.producer = Some(producer);
        Ok(())
    }

    fn is_out_of_time(&mut self) -> bool {
        self.ledger.is_closing() && self.closing_since.get_or_insert_with(Instant::now).elapsed() > CLOSING_LIMIT
    }
}
