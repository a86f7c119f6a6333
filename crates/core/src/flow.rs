//! Who is waiting, and the gate that alarms close. `docs/flow-control.md` explains the states.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

/// A wait shows as `flow` for this long after it ends.
const FLOW_TIME: Duration = Duration::from_secs(1);
/// The time constant of the moving average that is the waiting share.
const SHARE_SECONDS: f64 = 10.0;
/// The status names this many connections, those that wait most.
const LISTED_CONNECTIONS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FlowState {
    Running,
    /// It ran out of credit within the last second.
    Flow,
    /// An alarm will stop it when it next publishes.
    Blocking,
    /// An alarm has stopped it.
    Blocked,
}

/// One connection or stage.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flow {
    pub name: String,
    pub state: FlowState,
    /// The share of about the last ten seconds that it spent waiting, from 0 to 1.
    pub waiting: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FlowStatus {
    pub stages: Vec<Flow>,
    /// How many connections are in each state that has any.
    pub connections: BTreeMap<FlowState, u64>,
    pub most_waiting: Vec<Flow>,
}

/// Closed while an alarm blocks sources.
#[derive(Debug, Default)]
pub struct Gate {
    is_closed: AtomicBool,
    opened: Notify,
}

impl Gate {
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    /// Returns once it is open.
    pub async fn pass(&self) {
        loop {
            let opened = self.opened.notified();
            if !self.is_closed() {
                return;
            }
            opened.await;
        }
    }

    pub(crate) fn set_closed(&self, is_closed: bool) {
        if self.is_closed.swap(is_closed, SeqCst) && !is_closed {
            self.opened.notify_waiters();
        }
    }
}

/// Measures the time during which anyone waits. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<Mutex<Waits>>);

#[derive(Debug, Default)]
struct Waits {
    waiters: u32,
    /// As it was at `changed`.
    share: f64,
    changed: Option<Instant>,
}

/// A wait, which ends on drop.
#[derive(Debug)]
pub struct Waiting(Meter);

impl Meter {
    pub fn wait(&self) -> Waiting {
        self.0.lock().add(1, Instant::now());
        Waiting(self.clone())
    }

    fn read(&self, is_held: bool, now: Instant) -> (FlowState, f64) {
        let waits = self.0.lock();
        let has_waited = waits.changed.is_some_and(|changed| now - changed < FLOW_TIME);
        let state = match (is_held, waits.waiters > 0) {
            (true, true) => FlowState::Blocked,
            (true, false) => FlowState::Blocking,
            (false, is_waiting) if is_waiting || has_waited => FlowState::Flow,
            (false, _) => FlowState::Running,
        };
        (state, (waits.share_at(now) * 1000.0).round() / 1000.0)
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.0.lock().add(-1, Instant::now());
    }
}

impl Waits {
    fn add(&mut self, waiters: i32, now: Instant) {
        (self.share, self.changed) = (self.share_at(now), Some(now));
        self.waiters = self.waiters.saturating_add_signed(waiters);
    }

    fn share_at(&self, now: Instant) -> f64 {
        let Some(changed) = self.changed else { return 0.0 };
        let target = f64::from(self.waiters.min(1));
        target + (self.share - target) * (-(now - changed).as_secs_f64() / SHARE_SECONDS).exp()
    }
}

/// The meters of one instance.
#[derive(Debug, Default)]
pub struct Meters {
    /// Waits while any connection does.
    pub any_connection: Meter,
    stages: Mutex<Vec<(String, Side, Meter)>>,
    connections: Arc<Mutex<Connections>>,
}

/// Alarms stop sources, and never readers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Source,
    Reader,
}

#[derive(Debug, Default)]
struct Connections {
    last_key: u64,
    open: HashMap<u64, (Box<str>, Meter)>,
}

/// Lists a connection until it is dropped.
#[derive(Debug)]
pub struct ConnectionMeter {
    connections: Arc<Mutex<Connections>>,
    key: u64,
    /// Its own, and [`Meters::any_connection`].
    meters: [Meter; 2],
    waiting: Option<[Waiting; 2]>,
}

impl Meters {
    pub fn add_stage(&self, name: &str, side: Side, meter: Meter) {
        self.stages.lock().push((name.to_owned(), side, meter));
    }

    pub fn add_connection(&self, name: &str) -> ConnectionMeter {
        let (mut connections, meter) = (self.connections.lock(), Meter::default());
        connections.last_key += 1;
        let key = connections.last_key;
        connections.open.insert(key, (name.into(), meter.clone()));
        let meters = [meter, self.any_connection.clone()];
        ConnectionMeter { connections: self.connections.clone(), key, meters, waiting: None }
    }

    pub(crate) fn status(&self, is_held: bool) -> FlowStatus {
        let (mut status, now) = (FlowStatus::default(), Instant::now());
        for (name, side, meter) in &*self.stages.lock() {
            let (state, waiting) = meter.read(is_held && *side == Side::Source, now);
            status.stages.push(Flow { name: name.clone(), state, waiting });
        }
        for (name, meter) in self.connections.lock().open.values() {
            let (state, waiting) = meter.read(is_held, now);
            *status.connections.entry(state).or_default() += 1;
            let place = status.most_waiting.partition_point(|listed| listed.waiting >= waiting);
            if place < LISTED_CONNECTIONS && (waiting > 0.0 || matches!(state, FlowState::Flow | FlowState::Blocked)) {
                status.most_waiting.insert(place, Flow { name: name.to_string(), state, waiting });
                status.most_waiting.truncate(LISTED_CONNECTIONS);
            }
        }
        status
    }

    pub(crate) fn connection(&self, wanted: &str, is_held: bool) -> Option<Flow> {
        let connections = self.connections.lock();
        let named = connections.open.iter().filter(|(_, (name, _))| **name == *wanted);
        let (_, (_, meter)) = named.max_by_key(|(key, _)| **key)?;
        let (state, waiting) = meter.read(is_held, Instant::now());
        Some(Flow { name: wanted.to_owned(), state, waiting })
    }
}

impl ConnectionMeter {
    /// Costs nothing unless it is a change.
    pub fn set_waiting(&mut self, is_waiting: bool) {
        if is_waiting != self.waiting.is_some() {
            self.waiting = is_waiting.then(|| self.meters.each_ref().map(Meter::wait));
        }
    }
}

impl Drop for ConnectionMeter {
    fn drop(&mut self) {
        self.connections.lock().open.remove(&self.key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_share_follows_the_time_spent_waiting_and_flow_lasts_a_second() {
        let (meter, start) = (Meter::default(), Instant::now());
        let at = |millis| start + Duration::from_millis(millis);
        assert_eq!(meter.read(false, start), (FlowState::Running, 0.0));
        for period in 0..1000 {
            meter.0.lock().add(1, at(period * 100 + 75));
            meter.0.lock().add(-1, at(period * 100 + 100));
        }
        assert_eq!(meter.read(false, at(100_040)), (FlowState::Flow, 0.25));
        assert_eq!(meter.read(false, at(101_000)).0, FlowState::Running);
        assert_eq!(meter.read(true, at(200_000)), (FlowState::Blocking, 0.0));
    }

    #[test]
    fn the_status_counts_every_connection_and_names_few() {
        let meters = Meters::default();
        let mut open: Vec<_> = (0..50_000).map(|number| meters.add_connection(&number.to_string())).collect();
        open[..30_000].iter_mut().for_each(|connection| connection.set_waiting(true));
        let status = meters.status(true);
        assert_eq!(status.connections, [(FlowState::Blocking, 20_000), (FlowState::Blocked, 30_000)].into());
        assert_eq!(status.most_waiting.len(), LISTED_CONNECTIONS);
        assert_eq!(meters.connection("49999", false).unwrap().state, FlowState::Running);
        drop(open);
        assert_eq!(meters.status(true), FlowStatus::default());
    }
}
