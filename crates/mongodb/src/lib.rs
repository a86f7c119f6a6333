//! The MongoDB store: rolling collections of readings, with their checkpoints, catalog and dead letters beside them.
//!
//! Every write is a command with majority, journaled write concern, sent once. Nothing connects before the first
//! call, so an absent server is an outage and not a failure to start.

mod catalog;
mod check;
mod checkpoints;
mod collections;
mod connection;
mod dead_letters;
mod document;
mod error;
mod format;
mod options;
mod periods;
mod read;
mod url;
mod views;
mod write;

use std::sync::Arc;

use async_trait::async_trait;
use ropeway_core::{
    log::Partition,
    store::{
        Checkpoint, DeadLetter, History, Intent, Page, Period, PeriodNeed, Profile, Refusal, Selection, Store,
        StoreError, Write,
    },
};
use tokio::sync::{OnceCell, mpsc};

pub use crate::{
    check::Report,
    options::{Layout, MongoOptions},
    url::{MongoUrl, UrlError},
};
use crate::{connection::Connection, error::Result, periods::Periods, views::Views};

pub struct MongoStore {
    connection: Arc<Connection>,
    options: MongoOptions,
    /// Set by the first call that writes, so that [`History`] needs no right but to read.
    periods: OnceCell<Periods>,
}

impl MongoStore {
    pub fn new(options: MongoOptions) -> Self {
        let connection = Arc::new(Connection::new(options.url.clone(), options.patience));
        Self { connection, options, periods: OnceCell::new() }
    }

    /// Probes the server's version and the user's rights, and changes nothing.
    pub async fn check(&self) -> Result<Report, StoreError> {
        self.named(check::run(&self.connection, &self.options)).await
    }

    /// Runs a call that writes, setting the database up first if it is the first.
    async fn writing<T>(&self, call: impl AsyncFnOnce(&Periods) -> Result<T>) -> Result<T, StoreError> {
        self.named(async { call(self.periods.get_or_try_init(|| self.set_up()).await?).await }).await
    }

    /// Runs a read of one period. If `keep` drops the period meanwhile, the read just ends.
    async fn reading<T: Default>(
        &self,
        period: &Period,
        read: impl Future<Output = Result<T>>,
    ) -> Result<T, StoreError> {
        self.named(async {
            match read.await {
                Err(_) if catalog::is_dropped(&self.connection, &period.name).await => Ok(T::default()),
                outcome => outcome,
            }
        })
        .await
    }

    async fn set_up(&self) -> Result<Periods> {
        let server = check::Server::probe(&self.connection).await?;
        server.require(self.options.layout)?;
        format::claim(&self.connection).await?;
        catalog::set_up(&self.connection).await?;
        dead_letters::set_up(&self.connection).await?;
        let views = Views::start(self.connection.clone(), self.options.include.clone());
        Ok(Periods::new(self.connection.clone(), &self.options, server.sharded, views))
    }

    /// Words a failure for the operator.
    async fn named<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T, StoreError> {
        call.await.map_err(|error| StoreError(format!("MongoDB at {}: {error}", self.options.url)))
    }
}

#[async_trait]
impl Store for MongoStore {
    fn profile(&self) -> Profile {
        Profile { slice_bytes: 24 << 20, lanes: 2, shared: true }
    }

    async fn checkpoints(&self, partitions: &[Partition]) -> Result<Vec<Checkpoint>, StoreError> {
        self.writing(async |_| checkpoints::current(&self.connection, partitions).await).await
    }

    async fn advance(&self, checkpoints: &[Checkpoint]) -> Result<Vec<bool>, StoreError> {
        self.writing(async |_| checkpoints::advance(&self.connection, checkpoints).await).await
    }

    async fn prepare(&self, needs: &[PeriodNeed]) -> Result<Vec<Arc<str>>, StoreError> {
        self.writing(async |periods| periods.prepare(needs).await).await
    }

    async fn write(&self, writes: &[Write]) -> Result<Vec<Refusal>, StoreError> {
        self.writing(async |periods| {
            let outcome = write::insert(&self.connection, self.options.layout, writes).await;
            if outcome.is_err() {
                periods.doubt(writes).await;
            }
            outcome
        })
        .await
    }

    async fn write_dead_letters(&self, dead_letters: &[DeadLetter]) -> Result<(), StoreError> {
        self.writing(async |_| dead_letters::write(&self.connection, dead_letters).await).await
    }

    async fn undo(&self, intent: &Intent) -> Result<(), StoreError> {
        self.writing(async |_| {
            write::undo(&self.connection, intent).await?;
            dead_letters::undo(&self.connection, intent.batch).await
        })
        .await
    }

    async fn drop_period(&self, period: &Period) -> Result<(), StoreError> {
        self.writing(async |periods| periods.drop_period(period).await).await
    }
}

#[async_trait]
impl History for MongoStore {
    async fn periods(&self) -> Result<Vec<Period>, StoreError> {
        self.named(catalog::periods(&self.connection)).await
    }

    async fn read(&self, period: &Period, selection: &Selection, pages: mpsc::Sender<Page>) -> Result<(), StoreError> {
        self.reading(period, read::send(&self.connection, self.options.layout, period, selection, pages)).await
    }

    async fn count(&self, period: &Period, selection: &Selection) -> Result<u64, StoreError> {
        self.reading(period, read::count(&self.connection, period, selection)).await
    }

    async fn dead_letters(&self, out: mpsc::Sender<DeadLetter>) -> Result<(), StoreError> {
        self.named(dead_letters::send(&self.connection, out)).await
    }
}
