//! What is known about the topics in use on one cluster: their partitions, where each ends, and how far each reader
//! has finished. The survey and the writers raise the ends; readers and the survey move the cursors.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::{Condvar, Mutex, MutexGuard};
use ropeway_core::{
    Time,
    log::{Backlog, Partition},
    status::{AlarmKind, Monitor},
};

use crate::{Cluster, Result, Start, TopicPattern, admin::Admin, worker::Outage};

/// What a ledger covers.
pub struct Scope {
    pub cluster: Cluster,
    /// Topics that ropeway writes. They are always read from their start.
    pub managed: Vec<TopicPattern>,
    /// Other people's topics.
    pub foreign: Vec<TopicPattern>,
    pub start: Start,
    /// The consumer group of each reader. A reader is known by its index here.
    pub groups: Vec<String>,
    pub monitor: Arc<Monitor>,
    /// The kind and subject of the alarm for an outage.
    pub alarm: (AlarmKind, String),
}

pub struct Ledger {
    pub scope: Scope,
    pub admin: Admin,
    catalog: Mutex<Arc<Catalog>>,
    /// Rises whenever the catalog, an end or `quiet` changes, so that readers look at their partitions only then.
    version: AtomicU64,
    /// The first survey is complete.
    known: AtomicBool,
    /// The last survey found nothing new, and nothing has been written since.
    quiet: AtomicBool,
    closing: AtomicBool,
    orders: Mutex<Orders>,
    ordered: Condvar,
}

/// What the survey is asked to do next.
#[derive(Clone, Copy, Default)]
pub struct Orders {
    pub refresh: bool,
    pub stop: bool,
}

#[derive(Default)]
pub struct Catalog {
    pub cluster_id: String,
    pub brokers: usize,
    pub topics: HashMap<Arc<str>, Vec<Arc<Track>>>,
}

/// One partition of one topic. A recreated topic has new tracks.
pub struct Track {
    pub partition: Partition,
    pub topic: Arc<str>,
    pub topic_id: Arc<str>,
    pub number: i32,
    pub managed: bool,
    /// The first offset that Kafka still has.
    pub low: AtomicU64,
    /// Its leader gave no end in the last survey, so a fetch would only hold up other partitions.
    pub is_silent: AtomicBool,
    /// The offset after the last committed record.
    end: AtomicU64,
    progress: Box<[Mutex<Progress>]>,
}

#[derive(Default)]
pub struct Progress {
    pub finished: Option<u64>,
    /// A reader in this process owns the partition, so `finished` is the store's word rather than the group's.
    pub local: bool,
    /// When the first unfinished record arrived.
    pub oldest: Option<Time>,
    /// `oldest` comes from a record, and is not an estimate.
    pub dated: bool,
    /// An end, and when it was the end: what is left once that is finished arrived later.
    pub mark: Option<(u64, Time)>,
}

impl Scope {
    /// For the consumers that need the name of a group but do not join it.
    pub fn first_group(&self) -> &str {
        self.groups.first().map_or("ropeway", |group| group)
    }
}

impl Ledger {
    pub fn new(scope: Scope) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            admin: Admin::new(&scope.cluster, scope.first_group())?,
            scope,
            catalog: Mutex::default(),
            version: AtomicU64::default(),
            known: AtomicBool::default(),
            quiet: AtomicBool::default(),
            closing: AtomicBool::default(),
            orders: Mutex::default(),
            ordered: Condvar::new(),
        }))
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.lock().clone()
    }

    pub fn publish(&self, catalog: Catalog) {
        *self.catalog.lock() = Arc::new(catalog);
        self.version.fetch_add(1, SeqCst);
    }

    pub fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    pub fn is_known(&self) -> bool {
        self.known.load(SeqCst)
    }

    pub fn set_known(&self) {
        self.known.store(true, SeqCst);
    }

    pub fn is_quiet(&self) -> bool {
        self.quiet.load(SeqCst)
    }

    /// Marks the log quiet if nothing has changed since `version`.
    pub fn settle(&self, version: u64) {
        if self.version() == version && !self.quiet.swap(true, SeqCst) {
            self.version.fetch_add(1, SeqCst);
        }
    }

    /// Raises a track's end.
    pub fn grow(&self, track: &Track, end: u64, now: Time) {
        let before = track.end.fetch_max(end, SeqCst);
        if before >= end {
            return;
        }
        for progress in &track.progress {
            let mut progress = progress.lock();
            // On the first look at a partition, what it holds may be of any age.
            if progress.finished.is_some_and(|finished| finished == before) {
                (progress.oldest, progress.dated, progress.mark) = (Some(now), false, Some((end, now)));
            }
        }
        self.quiet.store(false, SeqCst);
        self.version.fetch_add(1, SeqCst);
    }

    /// Lowers the end of a partition that Kafka has truncated.
    pub fn shrink(&self, track: &Track, end: u64) {
        track.end.store(end, SeqCst);
        self.version.fetch_add(1, SeqCst);
    }

    pub fn backlog(&self, reader: usize) -> Option<Backlog> {
        if !self.is_known() {
            return None;
        }
        let mut backlog = Backlog::default();
        for track in self.catalog().tracks() {
            let progress = track.progress(reader);
            let waiting = track.waiting(&progress);
            if waiting > 0 {
                backlog.messages += waiting;
                backlog.oldest = backlog.oldest.into_iter().chain(progress.oldest).min();
            }
        }
        Some(backlog)
    }

    /// Learns from the reader's group how far other instances have finished `tracks`.
    pub fn read_progress(&self, reader: usize, tracks: &[Arc<Track>]) -> Result<()> {
        let committed = self.admin.committed(&self.scope.groups[reader], tracks)?;
        let now = Time::now();
        for (track, committed) in tracks.iter().zip(committed) {
            // An offset set by hand, or left from a deleted topic, says nothing about what is stored.
            let finished = committed.filter(|committed| *committed.note == *track.topic_id).map(|it| it.offset);
            let mut progress = track.progress(reader);
            // Offsets vanish when they expire, or a moment before their topic does. What was finished still is.
            if progress.local || finished.is_none_or(|finished| progress.finished == Some(finished)) {
                continue;
            }
            (progress.finished, progress.dated) = (finished, false);
            if let Some((_, time)) = progress.mark.take_if(|(end, _)| finished.is_some_and(|done| done >= *end)) {
                progress.oldest = Some(time);
            }
            progress.mark.get_or_insert((track.end(), now));
        }
        Ok(())
    }

    /// An alarm of this ledger's kind about one `part` of the work.
    pub fn outage(&self, part: &str) -> Outage {
        let (kind, subject) = &self.scope.alarm;
        let subject = if part.is_empty() { subject.clone() } else { format!("{subject}: {part}") };
        Outage::new(self.scope.monitor.clone(), *kind, subject)
    }

    /// Has the survey list the topics again now.
    pub fn request_refresh(&self) {
        self.orders.lock().refresh = true;
        self.ordered.notify_all();
    }

    /// Ends the readers and the writers, which need the survey until they are done.
    pub fn close(&self) {
        self.closing.store(true, SeqCst);
    }

    /// Ends the survey too.
    pub fn stop(&self) {
        self.close();
        self.orders.lock().stop = true;
        self.ordered.notify_all();
    }

    pub fn is_closing(&self) -> bool {
        self.closing.load(SeqCst)
    }

    /// Returns early if there is an order.
    pub fn wait_for_orders(&self, limit: Duration) -> Orders {
        let mut orders = self.orders.lock();
        self.ordered.wait_while_for(&mut orders, |orders| !orders.refresh && !orders.stop, limit);
        Orders { refresh: std::mem::take(&mut orders.refresh), stop: orders.stop }
    }
}

impl Catalog {
    pub fn tracks(&self) -> impl Iterator<Item = &Arc<Track>> {
        self.topics.values().flatten()
    }

    pub fn track(&self, topic: &str, number: i32) -> Option<&Arc<Track>> {
        self.topics.get(topic)?.get(usize::try_from(number).ok()?)
    }

    /// Whether the track's topic still exists.
    pub fn holds(&self, track: &Track) -> bool {
        self.track(&track.topic, track.number).is_some_and(|current| current.partition == track.partition)
    }
}

impl Track {
    pub fn new(scope: &Scope, cluster_id: &str, topic: Arc<str>, topic_id: Arc<str>, number: i32) -> Self {
        Self {
            partition: Partition(format!("{topic}/{number}/{topic_id}/{cluster_id}").into()),
            managed: scope.managed.iter().any(|pattern| pattern.matches(&topic)),
            topic,
            topic_id,
            number,
            low: AtomicU64::default(),
            is_silent: AtomicBool::default(),
            end: AtomicU64::default(),
            progress: scope.groups.iter().map(|_| Mutex::default()).collect(),
        }
    }

    pub fn low(&self) -> u64 {
        self.low.load(SeqCst)
    }

    pub fn end(&self) -> u64 {
        self.end.load(SeqCst)
    }

    pub fn progress(&self, reader: usize) -> MutexGuard<'_, Progress> {
        self.progress[reader].lock()
    }

    /// The first offset that the reader has not finished.
    pub fn cursor(&self, progress: &Progress) -> u64 {
        progress.finished.unwrap_or(self.low())
    }

    pub fn waiting(&self, progress: &Progress) -> u64 {
        self.end().saturating_sub(self.cursor(progress))
    }

    /// The partition as Kafka's own tools name it.
    pub fn label(&self) -> String {
        format!("{}-{}", self.topic, self.number)
    }
}

/// The topic, number, topic id and cluster id in the name of a track's partition.
pub fn parts(partition: &Partition) -> (&str, i32, &str, &str) {
    let mut parts = partition.0.splitn(4, '/');
    let mut next = || parts.next().expect("`Track::new` wrote four parts");
    (next(), next().parse().expect("`Track::new` wrote a number"), next(), next())
}
