//! The thread that turns granted partitions into a reader's events.

mod ownership;
mod positions;
mod turns;

use std::{
    sync::{Arc, atomic::Ordering::SeqCst, mpsc},
    time::{Duration, Instant},
};

use foldhash::{HashSet, fast::RandomState};
use indexmap::IndexMap;
use ropeway_core::log::{Event, Partition, ReadOptions};
use tokio::sync::mpsc::UnboundedSender;

use self::ownership::Release;
use super::{Command, Plan, Seat, lane::Lane, member::Outbox, turn::Turn};
use crate::{
    Result,
    fetcher::Fetcher,
    ledger::{Catalog, Ledger},
    worker::Outage,
};

/// The longest that the pump overlooks a command while it waits for records, or credit while it waits for that.
const BUSY_TICK: Duration = Duration::from_millis(2);
/// The longest that it overlooks a change in the ledger.
const IDLE_TICK: Duration = Duration::from_millis(20);

pub struct Pump {
    ledger: Arc<Ledger>,
    reader: usize,
    resume_from_group: bool,
    options: ReadOptions,
    commands: mpsc::Receiver<Command>,
    events: UnboundedSender<Event>,
    outbox: Arc<Outbox>,

    granted: HashSet<Seat>,
    /// What `lanes` was last matched with, or `None` if it has to be matched again.
    catalog: Option<Arc<Catalog>>,
    lanes: IndexMap<Partition, Lane, RandomState>,
    releases: Vec<Release>,

    fetcher: Option<Fetcher>,
    turns: Vec<Turn>,
    attributes: Vec<u8>,
    /// The lane that is first in line for a turn.
    next_lane: usize,
    /// The ledger's version at the last look through the lanes, and when that was.
    looked: (u64, Instant),
    /// When to look again even if the ledger has not changed.
    next_look: Option<Instant>,
    start_outage: Outage,
    fetch_outage: Outage,
}

impl Pump {
    pub fn new(
        plan: Plan,
        commands: mpsc::Receiver<Command>,
        events: UnboundedSender<Event>,
        outbox: Arc<Outbox>,
    ) -> Result<Self> {
        let Plan { ledger, reader, resume_from_group, options } = plan;
        Ok(Self {
            fetcher: Some(turns::new_fetcher(&ledger, &options)?),
            start_outage: ledger.outage(&format!("starting {}", options.reader)),
            fetch_outage: ledger.outage(&format!("fetching for {}", options.reader)),
            ledger,
            reader,
            resume_from_group,
            options,
            commands,
            events,
            outbox,
            granted: HashSet::default(),
            catalog: None,
            lanes: IndexMap::default(),
            releases: Vec::new(),
            turns: Vec::new(),
            attributes: Vec::new(),
            next_lane: 0,
            looked: (0, Instant::now()),
            next_look: None,
        })
    }

    pub fn run(mut self) {
        loop {
            // Both are read before the commands, so that every `finish` sent before them counts.
            let (released, closed) = (self.take_released(), self.ledger.is_closing());
            if !self.obey() || closed {
                break;
            }
            released.into_iter().for_each(|release| self.complete(release));
            self.match_catalog();
            self.look_through_lanes();
            self.fetch();
        }
        self.lanes.values().for_each(|lane| lane.track.progress(self.reader).local = false);
        self.outbox.stopped.store(true, SeqCst);
    }

    /// Carries out the waiting commands, and says whether to go on.
    fn obey(&mut self) -> bool {
        let until_look = self.next_look.map(|look| look.saturating_duration_since(Instant::now()));
        let mut wait = match self.turns.is_empty() {
            true => until_look.unwrap_or(IDLE_TICK).clamp(BUSY_TICK / 4, IDLE_TICK),
            false => Duration::ZERO,
        };
        while let Ok(command) = self.commands.recv_timeout(wait) {
            match command {
                Command::Seek(partition, cursor, epoch) => self.seek(&partition, cursor, epoch),
                Command::Finish(partition, cursor) => self.finish(&partition, cursor.0),
                Command::Hurry => self.options.linger = Duration::ZERO,
                Command::Stop => return false,
                Command::Grant(seats) => self.grant(seats),
                Command::Revoke(seats, released) => self.revoke(seats, Some(released)),
                Command::Lose(seats) => self.revoke(seats, None),
            }
            self.look_at(Instant::now());
            wait = Duration::ZERO;
        }
        true
    }

    fn look_at(&mut self, time: Instant) {
        self.next_look = Some(self.next_look.map_or(time, |planned| planned.min(time)));
    }

    fn send(&self, event: Event) {
        // Whoever dropped the receiver drops the reader next.
        let _ = self.events.send(event);
    }
}
