//! The reading side. Each read opens its own read-only connection, so it works beside a running instance or without one.

use std::{
    path::{Path, PathBuf},
    thread,
};

use async_trait::async_trait;
use ropeway_core::store::{DeadLetter, History, Page, Period, Selection, StoreError};
use tokio::sync::{mpsc, oneshot};

use crate::{
    catalog::Catalog,
    connection::{self, in_file, open_to_read},
    period_file::PeriodFile,
    select,
};

pub struct SqliteHistory {
    dir: PathBuf,
}

impl SqliteHistory {
    /// A directory that does not exist is an empty history.
    pub fn open(dir: &Path) -> Result<Self, StoreError> {
        let path = Catalog::path(dir);
        in_file(&path, || Catalog::open_to_read(&path))?;
        Ok(Self { dir: dir.to_owned() })
    }
}

#[async_trait]
impl History for SqliteHistory {
    async fn periods(&self) -> Result<Vec<Period>, StoreError> {
        read_file(Catalog::path(&self.dir), Catalog::open_to_read, |catalog| catalog.periods()).await
    }

    async fn read(&self, period: &Period, selection: &Selection, pages: mpsc::Sender<Page>) -> Result<(), StoreError> {
        let selection = selection.clone();
        read_file(PeriodFile::path(&self.dir, &period.name), open_to_read, move |mut connection| {
            select::read(&mut connection, &selection, |page| pages.blocking_send(page).is_ok())
        })
        .await
    }

    async fn count(&self, period: &Period, selection: &Selection) -> Result<u64, StoreError> {
        let (path, selection) = (PeriodFile::path(&self.dir, &period.name), selection.clone());
        read_file(path, open_to_read, move |connection| select::count(&connection, &selection)).await
    }

    async fn dead_letters(&self, out: mpsc::Sender<DeadLetter>) -> Result<(), StoreError> {
        read_file(Catalog::path(&self.dir), Catalog::open_to_read, move |catalog| {
            catalog.dead_letters(|letter| out.blocking_send(letter).is_ok())
        })
        .await
    }
}

/// Runs on a thread of its own: a query merges any number of files at once, and would deadlock a bounded pool.
async fn read_file<F: 'static, T: Default + Send + 'static>(
    path: PathBuf,
    open: fn(&Path) -> connection::Result<Option<F>>,
    read: impl FnOnce(F) -> connection::Result<T> + Send + 'static,
) -> Result<T, StoreError> {
    let (sender, outcome) = oneshot::channel();
    thread::Builder::new()
        .name("sqlite-read".into())
        .spawn(move || drop(sender.send(in_file(&path, || open(&path)?.map_or_else(|| Ok(T::default()), read)))))
        .map_err(|error| StoreError(format!("cannot start a thread to read the store: {error}")))?;
    outcome.await.expect("the thread answers")
}
