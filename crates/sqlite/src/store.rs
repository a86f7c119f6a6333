//! The writing side: routes each call to the catalog or to period files, off the async threads.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use indexmap::IndexMap;
use parking_lot::Mutex;
use ropeway_core::{
    log::Partition,
    store::{
        Checkpoint, DeadLetter, History, Intent, Page, Period, PeriodNeed, Profile, Refusal, Selection, Store,
        StoreError, Write,
    },
};
use rustix::process::{Resource, getrlimit};
use tokio::sync::mpsc;

use crate::{
    catalog::Catalog,
    connection::{self, in_file},
    history::SqliteHistory,
    period_file::PeriodFile,
};

const MAX_OPEN_FILES: u64 = 192;
/// An open file takes four descriptors, and all of them together an eighth of what the process may have.
const DESCRIPTOR_LIMIT_PER_FILE: u64 = 32;

pub struct SqliteStore {
    history: SqliteHistory,
    files: Arc<Files>,
}

struct Files {
    dir: PathBuf,
    catalog: Mutex<Catalog>,
    /// By period, the most recently written last.
    open: Mutex<IndexMap<String, Arc<PeriodFile>>>,
    max_open: usize,
}

impl SqliteStore {
    pub fn open(dir: &Path) -> Result<Self, StoreError> {
        in_file(dir, || {
            fs::create_dir_all(dir)?;
            Ok(fs::File::open(dir.join(".."))?.sync_all()?)
        })?;
        let path = Catalog::path(dir);
        let catalog = in_file(&path, || Catalog::open_to_write(&path))?;
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let max_open = (descriptors / DESCRIPTOR_LIMIT_PER_FILE).min(MAX_OPEN_FILES) as usize;
        let files = Files { dir: dir.to_owned(), catalog: Mutex::new(catalog), open: Mutex::default(), max_open };
        Ok(Self { history: SqliteHistory::open(dir)?, files: Arc::new(files) })
    }

    async fn with_files<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Files) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let files = self.files.clone();
        let outcome = tokio::task::spawn_blocking(move || work(&files)).await;
        outcome.map_err(|error| StoreError(error.to_string()))?
    }

    async fn with_catalog<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Catalog) -> connection::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        self.with_files(|files| files.with_catalog(work)).await
    }
}

impl Files {
    fn with_catalog<T>(&self, work: impl FnOnce(&mut Catalog) -> connection::Result<T>) -> Result<T, StoreError> {
        in_file(&Catalog::path(&self.dir), || work(&mut self.catalog.lock()))
    }

    /// A file that fails is closed, and so is opened afresh for the retry.
    fn with_period(
        &self,
        period: &str,
        work: impl FnOnce(&PeriodFile) -> connection::Result<()>,
    ) -> Result<(), StoreError> {
        let path = PeriodFile::path(&self.dir, period);
        in_file(&path, || work(&*self.open_period(period, &path)?))
            .inspect_err(|_| _ = self.open.lock().shift_remove(period))
    }

    fn open_period(&self, period: &str, path: &Path) -> connection::Result<Arc<PeriodFile>> {
        let mut open = self.open.lock();
        // If someone has moved the file away, what is written through the old connection would follow it.
        let file = match open.shift_remove(period).filter(|_| path.exists()) {
            Some(file) => file,
            None => Arc::new(PeriodFile::open(path)?),
        };
        let idle = open.values().position(|file| Arc::strong_count(file) == 1);
        let closing = idle.filter(|_| open.len() >= self.max_open).and_then(|index| open.shift_remove_index(index));
        open.insert(period.to_owned(), file.clone());
        // Closing waits for the disk, and other lanes need not.
        drop((open, closing));
        Ok(file)
    }

    fn write(&self, writes: &[Write]) -> Result<(), StoreError> {
        let mut by_period: IndexMap<&str, Vec<&Write>> = IndexMap::new();
        writes.iter().for_each(|write| by_period.entry(&write.period).or_default().push(write));
        // Open files first, before the others push them out.
        by_period.sort_by_cached_key(|period, _| !self.open.lock().contains_key(*period));
        by_period.iter().try_for_each(|(period, writes)| self.with_period(period, |file| file.write(writes)))
    }

    fn undo(&self, intent: &Intent) -> Result<(), StoreError> {
        for (period, _) in &intent.periods {
            let path = PeriodFile::path(&self.dir, period);
            if in_file(&path, || Ok(path.try_exists()?))? {
                self.with_period(period, |file| file.undo(intent.batch))?;
            }
        }
        self.with_catalog(|catalog| catalog.undo_dead_letters(intent.batch))
    }

    /// The catalog's entry goes last, so that a drop cut short is repeated.
    fn drop_period(&self, period: &str) -> Result<(), StoreError> {
        self.open.lock().shift_remove(period);
        let path = PeriodFile::path(&self.dir, period);
        in_file(&path, || connection::open_to_read(&path))?;
        for extension in ["sqlite-wal", "sqlite-shm", "sqlite"] {
            let path = path.with_extension(extension);
            in_file(&path, || match fs::remove_file(&path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
                _ => Ok(()),
            })?;
        }
        self.with_catalog(|catalog| catalog.forget_period(period))
    }
}

#[async_trait]
impl Store for SqliteStore {
    fn profile(&self) -> Profile {
        // One lane inserts while the others wait for the disk.
        Profile { slice_bytes: 2 << 20, lanes: 3, shared: false }
    }

    async fn checkpoints(&self, partitions: &[Partition]) -> Result<Vec<Checkpoint>, StoreError> {
        let partitions = partitions.to_vec();
        self.with_catalog(|catalog| catalog.checkpoints(partitions)).await
    }

    async fn advance(&self, checkpoints: &[Checkpoint]) -> Result<Vec<bool>, StoreError> {
        let checkpoints = checkpoints.to_vec();
        self.with_catalog(|catalog| catalog.advance(checkpoints)).await
    }

    /// The files themselves appear with their first write.
    async fn prepare(&self, needs: &[PeriodNeed]) -> Result<Vec<Arc<str>>, StoreError> {
        let needs = needs.to_vec();
        Ok(self.with_catalog(|catalog| catalog.list_periods(needs)).await?.into_iter().map(Arc::from).collect())
    }

    async fn write(&self, writes: &[Write]) -> Result<Vec<Refusal>, StoreError> {
        let writes = writes.to_vec();
        self.with_files(move |files| files.write(&writes)).await?;
        Ok(Vec::new())
    }

    async fn write_dead_letters(&self, dead_letters: &[DeadLetter]) -> Result<(), StoreError> {
        let dead_letters = dead_letters.to_vec();
        self.with_catalog(|catalog| catalog.add_dead_letters(dead_letters)).await
    }

    async fn undo(&self, intent: &Intent) -> Result<(), StoreError> {
        let intent = intent.clone();
        self.with_files(move |files| files.undo(&intent)).await
    }

    async fn drop_period(&self, period: &Period) -> Result<(), StoreError> {
        let name = period.name.clone();
        self.with_files(move |files| files.drop_period(&name)).await
    }
}

#[async_trait]
impl History for SqliteStore {
    async fn periods(&self) -> Result<Vec<Period>, StoreError> {
        self.history.periods().await
    }

    async fn read(&self, period: &Period, selection: &Selection, pages: mpsc::Sender<Page>) -> Result<(), StoreError> {
        self.history.read(period, selection, pages).await
    }

    async fn count(&self, period: &Period, selection: &Selection) -> Result<u64, StoreError> {
        self.history.count(period, selection).await
    }

    async fn dead_letters(&self, out: mpsc::Sender<DeadLetter>) -> Result<(), StoreError> {
        self.history.dead_letters(out).await
    }
}
