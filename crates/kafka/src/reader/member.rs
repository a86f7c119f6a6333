//! This instance's place in a consumer group: cooperative rebalancing, and the offsets that Kafka's tools show.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use rdkafka::{
    ClientConfig, ClientContext, Offset, TopicPartitionList,
    config::RDKafkaLogLevel,
    consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext},
    error::{KafkaError, RDKafkaErrorCode},
    types::RDKafkaRespErr,
};
use ropeway_core::log::Partition;

use super::{Command, Plan, Seat};
use crate::{
    Error, Result,
    admin::{self, LIST_LENGTH},
    ledger::{Catalog, Ledger, Track},
    worker::Outage,
};

const POLL: Duration = Duration::from_millis(50);
/// How long a dead or frozen instance keeps its partitions.
const SESSION_MS: u64 = 10_000;
/// Also how soon a member hears of a rebalance.
const HEARTBEAT_MS: &str = "500";
const COMMIT_PAUSE: Duration = Duration::from_millis(100);
/// An error in the group is usual during a rebalance, and worth an alarm only if it lasts this long.
const PATIENCE: Duration = Duration::from_secs(5);

/// What the pump leaves for the member.
#[derive(Default)]
pub struct Outbox {
    /// Cursors to commit.
    pub cursors: Mutex<HashMap<Partition, (Arc<Track>, u64)>>,
    pub stopped: AtomicBool,
}

pub struct Member {
    ledger: Arc<Ledger>,
    config: ClientConfig,
    consumer: BaseConsumer<Context>,
    /// What the subscription was made from.
    catalog: Arc<Catalog>,
    outage: Outage,
}

#[derive(Clone)]
struct Context {
    group: Arc<str>,
    commands: mpsc::Sender<Command>,
    outbox: Arc<Outbox>,
    /// Why the last attempt to join failed, until there is an assignment.
    refusal: Arc<Mutex<Option<Error>>>,
}

impl Member {
    pub fn new(plan: &Plan, commands: mpsc::Sender<Command>, outbox: Arc<Outbox>) -> Result<Self> {
        let ledger = plan.ledger.clone();
        let (cluster, group) = (&ledger.scope.cluster, &ledger.scope.groups[plan.reader]);
        // librdkafka refuses a session longer than the poll limit.
        let poll_limit = cluster.property("max.poll.interval.ms").and_then(|limit| limit.parse().ok());
        let session = SESSION_MS.min(poll_limit.unwrap_or(u64::MAX)).to_string();
        let mut settings = vec![("group.id", &**group), ("enable.auto.commit", "false")];
        // Under the newer protocol these are the broker's to set.
        if cluster.property("group.protocol") != Some("consumer") {
            settings.extend([
                ("group.protocol", "classic"),
                ("partition.assignment.strategy", "cooperative-sticky"),
                ("session.timeout.ms", &session),
                ("heartbeat.interval.ms", HEARTBEAT_MS),
            ]);
        }
        let config = cluster.client(&settings);
        let consumer = config.create_with_context(Context {
            group: (**group).into(),
            commands,
            outbox,
            refusal: Arc::default(),
        })?;
        let outage = ledger.outage(&format!("group {group}"));
        Ok(Self { ledger, config, consumer, catalog: Arc::default(), outage })
    }

    pub fn run(mut self) {
        let context = Context::clone(self.consumer.context());
        let (mut next_commit, mut last_well) = (Instant::now(), Instant::now());
        let mut committed = Ok(());
        while !context.outbox.stopped.load(SeqCst) {
            let polled = self.follow_catalog().and(self.poll());
            if Instant::now() >= next_commit {
                committed = context.commit_cursors(&self.consumer);
                next_commit = Instant::now() + COMMIT_PAUSE;
            }
            match context.refusal.lock().clone().or(polled.and(committed.clone()).err()) {
                Some(error) if last_well.elapsed() > PATIENCE => self.outage.raise(error.0),
                Some(_) => {}
                None => {
                    self.outage.clear();
                    last_well = Instant::now();
                }
            }
        }
        context.commit_last_cursors(&self.consumer);
    }

    fn poll(&mut self) -> Result<()> {
        if let Some(Err(KafkaError::MessageConsumptionFatal(_))) = self.consumer.poll(POLL) {
            let context = Context::clone(self.consumer.context());
            let reason = self.consumer.client().fatal_error().map(|(_, reason)| reason).unwrap_or_default();
            *context.refusal.lock() = Some(Error(reason));
            let seats = self.catalog.tracks().map(|track| (track.topic.to_string(), track.number));
            let _ = context.commands.send(Command::Lose(seats.collect()));
            std::thread::sleep(PATIENCE);
            (self.consumer, self.catalog) = (self.config.create_with_context(context)?, Arc::default());
        }
        Ok(())
    }

    /// Subscribes by name to the ledger's topics, so that one listing of the cluster serves both.
    fn follow_catalog(&mut self) -> Result<()> {
        let catalog = self.ledger.catalog();
        if Arc::ptr_eq(&catalog, &self.catalog) || !self.ledger.is_known() {
            return Ok(());
        }
        let (old, new) = (&self.catalog.topics, &catalog.topics);
        // librdkafka would find new partitions by itself only after minutes.
        self.consumer.fetch_metadata(None, admin::TIMEOUT)?;
        if new.is_empty() {
            self.consumer.unsubscribe();
        } else if old.len() != new.len() || new.keys().any(|topic| !old.contains_key(topic)) {
            self.consumer.subscribe(&new.keys().map(|topic| &**topic).collect::<Vec<_>>())?;
        }
        self.catalog = catalog;
        Ok(())
    }
}

impl Context {
    fn commit_cursors(&self, consumer: &BaseConsumer<Self>) -> Result<()> {
        let cursors: Vec<_> = self.outbox.cursors.lock().values().cloned().collect();
        for cursors in cursors.chunks(LIST_LENGTH) {
            commit(consumer, cursors)?;
            let mut waiting = self.outbox.cursors.lock();
            for (track, cursor) in cursors {
                if waiting.get(&track.partition).is_some_and(|(_, latest)| latest == cursor) {
                    waiting.remove(&track.partition);
                }
            }
        }
        Ok(())
    }

    fn commit_last_cursors(&self, consumer: &BaseConsumer<Self>) {
        if let Err(error) = self.commit_cursors(consumer) {
            tracing::warn!(group = &*self.group, "the group's offsets stay behind what is finished: {error}");
        }
    }

    fn give_up(&self, consumer: &BaseConsumer<Self>, seats: Vec<Seat>) {
        let mut sorted = seats.clone();
        sorted.sort_unstable();
        tracing::info!(group = &*self.group, lost = consumer.assignment_lost(), "{} partitions given up", seats.len());
        if consumer.assignment_lost() {
            let _ = self.commands.send(Command::Lose(seats));
        } else {
            let (released, release) = mpsc::channel();
            let _ = self.commands.send(Command::Revoke(seats, released));
            // The pump bounds this wait.
            let _ = release.recv();
            self.commit_last_cursors(consumer);
        }
        // A late commit could set the next owner's offsets back.
        let is_given_up = |track: &Track| {
            sorted.binary_search_by(|(topic, number)| (&**topic, *number).cmp(&(&track.topic, track.number))).is_ok()
        };
        self.outbox.cursors.lock().retain(|_, (track, _)| !is_given_up(track));
    }
}

impl ClientContext for Context {
    /// Alarms tell of an outage once, where librdkafka does at every attempt.
    fn log(&self, _: RDKafkaLogLevel, _: &str, message: &str) {
        tracing::debug!("librdkafka: {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        use RDKafkaErrorCode::*;
        // The survey reports a cluster that is down. These are faults that only a member meets.
        let lasting = [GroupAuthorizationFailed, InconsistentGroupProtocol, InvalidSessionTimeout, GroupMaxSizeReached];
        if error.rdkafka_error_code().is_some_and(|code| lasting.contains(&code)) {
            *self.refusal.lock() = Some(Error(format!("cannot join the consumer group: {reason}")));
        }
        tracing::debug!(%error, reason, "from Kafka's consumer group");
    }
}

impl ConsumerContext for Context {
    fn rebalance(&self, consumer: &BaseConsumer<Self>, change: RDKafkaRespErr, list: &mut TopicPartitionList) {
        let seats: Vec<Seat> = list.elements().iter().map(|seat| (seat.topic().to_owned(), seat.partition())).collect();
        // librdkafka keeps the group's assignment apart from what it fetches, which here is nothing.
        let nothing = TopicPartitionList::new();
        let answered = if change == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS {
            *self.refusal.lock() = None;
            if !seats.is_empty() {
                tracing::info!(group = &*self.group, "{} partitions assigned", seats.len());
            }
            let _ = self.commands.send(Command::Grant(seats));
            consumer.incremental_assign(&nothing)
        } else {
            self.give_up(consumer, seats);
            consumer.incremental_unassign(&nothing)
        };
        if let Err(error) = answered {
            tracing::debug!(%error, "cannot answer a rebalance");
        }
    }
}

/// Commits group offsets, each with its topic's id as the note.
pub fn commit<C: ConsumerContext>(consumer: &BaseConsumer<C>, cursors: &[(Arc<Track>, u64)]) -> Result<()> {
    let mut list = TopicPartitionList::with_capacity(cursors.len());
    for (track, cursor) in cursors {
        let mut entry = list.add_partition(&track.topic, track.number);
        entry.set_offset(Offset::Offset((*cursor).try_into().unwrap_or(i64::MAX)))?;
        entry.set_metadata(&track.topic_id);
    }
    Ok(consumer.commit(&list, CommitMode::Sync)?)
}
