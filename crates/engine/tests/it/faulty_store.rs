//! A real store behind a script that fails, stalls or delays its calls.

use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use ropeway_core::{
    log::Partition,
    store::{
        Checkpoint, DeadLetter, History, Intent, Page, Period, PeriodNeed, Profile, Refusal, Selection, Store,
        StoreError, Write,
    },
};
use tokio::sync::{RwLock, mpsc};

#[derive(Clone, Copy, PartialEq)]
pub enum Call {
    Checkpoints,
    Advance,
    Prepare,
    Write,
    DeadLetters,
    Undo,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Refuse,
    /// Applies the call, then reports an error.
    LoseReply,
    /// Reports an error, and keeps the writes for the test to land later.
    Delay,
}

type Script = Box<dyn FnMut(Call) -> Option<Fault> + Send>;

pub struct FaultyStore {
    pub inner: Arc<dyn Store>,
    pub script: Mutex<Script>,
    /// Writes wait while the test holds this.
    pub gate: RwLock<()>,
    /// Every write that has been asked for.
    pub seen: Mutex<Vec<Write>>,
    pub delayed: Mutex<Vec<Write>>,
}

impl FaultyStore {
    pub fn new(inner: Arc<dyn Store>) -> Arc<Self> {
        let script = Mutex::new(Box::new(|_| None) as Script);
        Arc::new(Self { inner, script, gate: RwLock::default(), seen: Mutex::default(), delayed: Mutex::default() })
    }

    pub fn set(&self, script: impl FnMut(Call) -> Option<Fault> + Send + 'static) {
        *self.script.lock() = Box::new(script);
    }

    async fn call<T>(
        &self,
        call: Call,
        writes: &[Write],
        apply: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let fault = self.script.lock()(call);
        match fault {
            None => return apply.await,
            Some(Fault::Refuse) => {}
            Some(Fault::LoseReply) => drop(apply.await?),
            Some(Fault::Delay) => self.delayed.lock().extend_from_slice(writes),
        }
        Err(StoreError("the cable is cut".into()))
    }
}

#[async_trait]
impl Store for FaultyStore {
    fn profile(&self) -> Profile {
        Profile { lanes: 2, shared: true, ..self.inner.profile() }
    }

    async fn checkpoints(&self, partitions: &[Partition]) -> Result<Vec<Checkpoint>, StoreError> {
        self.call(Call::Checkpoints, &[], self.inner.checkpoints(partitions)).await
    }

    async fn advance(&self, checkpoints: &[Checkpoint]) -> Result<Vec<bool>, StoreError> {
        self.call(Call::Advance, &[], self.inner.advance(checkpoints)).await
    }

    async fn prepare(&self, needs: &[PeriodNeed]) -> Result<Vec<Arc<str>>, StoreError> {
        self.call(Call::Prepare, &[], self.inner.prepare(needs)).await
    }

    async fn write(&self, writes: &[Write]) -> Result<Vec<Refusal>, StoreError> {
        self.seen.lock().extend_from_slice(writes);
        let _open = self.gate.read().await;
        self.call(Call::Write, writes, self.inner.write(writes)).await
    }

    async fn write_dead_letters(&self, dead_letters: &[DeadLetter]) -> Result<(), StoreError> {
        self.call(Call::DeadLetters, &[], self.inner.write_dead_letters(dead_letters)).await
    }

    async fn undo(&self, intent: &Intent) -> Result<(), StoreError> {
        self.call(Call::Undo, &[], self.inner.undo(intent)).await
    }

    async fn drop_period(&self, period: &Period) -> Result<(), StoreError> {
        self.inner.drop_period(period).await
    }
}

#[async_trait]
impl History for FaultyStore {
    async fn periods(&self) -> Result<Vec<Period>, StoreError> {
        self.inner.periods().await
    }

    async fn read(&self, period: &Period, selection: &Selection, pages: mpsc::Sender<Page>) -> Result<(), StoreError> {
        self.inner.read(period, selection, pages).await
    }

    async fn count(&self, period: &Period, selection: &Selection) -> Result<u64, StoreError> {
        self.inner.count(period, selection).await
    }

    async fn dead_letters(&self, out: mpsc::Sender<DeadLetter>) -> Result<(), StoreError> {
        self.inner.dead_letters(out).await
    }
}
