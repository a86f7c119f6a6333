//! A running listener and the log behind it.

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use ropeway_core::{
    Credit, Credits, Record, Records,
    log::{Confirm, Intake, LogError, Receipt},
    status::Monitor,
};
use ropeway_mqtt::{Listener, ListenerOptions};
use tokio::{
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

pub const MIB: usize = 1 << 20;

/// Only a failure waits this long.
const DEADLINE: Duration = Duration::from_secs(60);

pub struct Broker {
    pub address: SocketAddr,
    pub log: Arc<TestLog>,
    pub credits: Credits,
    pub shutdown: CancellationToken,
    pub task: JoinHandle<()>,
    pub monitor: Arc<Monitor>,
}

impl Broker {
    pub async fn start() -> Self {
        Self::with_credits(32 * MIB).await
    }

    pub async fn with_credits(bytes: usize) -> Self {
        Self::with(ListenerOptions::default(), bytes, |_| {}).await
    }

    pub async fn with(options: ListenerOptions, bytes: usize, prepare: impl FnOnce(&mut Listener)) -> Self {
        let (log, credits, monitor) = (Arc::<TestLog>::default(), Credits::new(bytes), Arc::<Monitor>::default());
        let mut listener = Listener::bind(options, log.clone(), credits.clone(), monitor.clone()).await.unwrap();
        prepare(&mut listener);
        let (address, shutdown) = (listener.local_addr(), CancellationToken::new());
        Self { address, log, credits, task: tokio::spawn(listener.run(shutdown.clone())), shutdown, monitor }
    }

    pub async fn wait_for_connections(&self, count: u64) {
        wait_until(|| self.monitor.counters.connections.load(Relaxed) == count).await;
    }
}

/// Confirms appends at once, unless told to hold them as a full log would.
#[derive(Default)]
pub struct TestLog(Mutex<State>);

#[derive(Default)]
struct State {
    is_holding: bool,
    held: Vec<Option<(Confirm, Credit)>>,
    appended: Records,
}

impl Intake for TestLog {
    fn append(&self, records: Records, credit: Credit) -> Receipt {
        let (confirm, receipt) = Receipt::pending();
        let mut state = self.0.lock();
        records.iter().for_each(|record| state.appended.push(&record));
        if state.is_holding {
            state.held.push(Some((confirm, credit)));
        } else {
            confirm.send(Ok(())).unwrap();
        }
        receipt
    }
}

impl TestLog {
    pub fn hold(&self) {
        self.0.lock().is_holding = true;
    }

    /// Answers one held append, counting from 0.
    pub fn answer(&self, append: usize, outcome: Result<(), LogError>) {
        let (confirm, _) = self.0.lock().held[append].take().unwrap();
        confirm.send(outcome).unwrap();
    }

    /// Confirms what is held, and everything from now on.
    pub fn release(&self) {
        let mut state = self.0.lock();
        state.is_holding = false;
        state.held.drain(..).flatten().for_each(|(confirm, _)| _ = confirm.send(Ok(())));
    }

    pub fn count(&self) -> usize {
        self.0.lock().appended.len()
    }

    pub fn bytes(&self) -> usize {
        self.0.lock().appended.as_bytes().len()
    }

    pub async fn wait_for(&self, count: usize) {
        wait_until(|| self.count() >= count).await;
    }

    pub fn map<T>(&self, view: impl FnMut(Record<'_>) -> T) -> Vec<T> {
        self.0.lock().appended.iter().map(view).collect()
    }

    pub fn payloads(&self) -> Vec<String> {
        self.map(|record| text(record.payload))
    }
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8(bytes.to_vec()).unwrap()
}

pub fn numbers(count: usize) -> Vec<String> {
    (0..count).map(|number| number.to_string()).collect()
}

pub async fn in_time<T>(future: impl Future<Output = T>) -> T {
    timeout(DEADLINE, future).await.expect("the deadline passed")
}

pub async fn wait_until(mut condition: impl FnMut() -> bool) {
    in_time(async {
        while !condition() {
            sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
}
