//! The embedded log: one sequence of segment files holding 32 partitions. `docs/embedded-log.md` gives the format and
//! the rules of recovery and retention.
//!
//! One thread writes and syncs a frame at a time while the next group of appends queues. Only then does the frame enter
//! the catalog, which is all that readers see. Each reader has a thread of its own.

mod appender;
mod backlog;
mod block;
mod catalog;
mod disk;
mod envelope;
#[cfg(feature = "faults")]
pub mod faults;
mod fetch;
mod following;
mod frame;
mod index;
mod partition;
mod queue;
mod reader;
mod recovery;
mod scan;
mod schedule;
mod segment;
mod sequence;
mod state;
mod writer;

use std::{
    io,
    path::PathBuf,
    sync::Arc,
    thread::{self, JoinHandle},
};

use async_trait::async_trait;
use parking_lot::Mutex;
use ropeway_core::{
    Credit, Records,
    log::{Backlog, Event, Intake, Log, LogError, ReadOptions, Reader, Receipt, Sequence},
    status::Monitor,
};
use tokio::sync::{mpsc, watch};

use crate::{
    appender::Appender,
    backlog::Places,
    catalog::{Catalog, Shared},
    disk::{Disk, RealDisk},
    queue::Queue,
    recovery::{Recovered, recover},
    writer::Writer,
};

#[derive(Clone, Debug)]
pub struct LogOptions {
    pub dir: PathBuf,
    /// In bytes, of segments and their indexes.
    pub max_size: u64,
    /// Every reader that retention waits for. The saved cursors of any other are forgotten.
    pub readers: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("{} is in use by another ropeway; stop that one, or set another data_dir", dir.display())]
    Locked { dir: PathBuf },
    #[error(
        "{} has log format {version}, and this ropeway reads up to {}; run a newer ropeway",
        file.display(), envelope::VERSION
    )]
    Newer { file: PathBuf, version: u32 },
    #[error("{} belongs to another log; move it out of the directory", file.display())]
    Foreign { file: PathBuf },
    #[error("{} has no intact state file or segment header; restore it, or move it away to start anew", dir.display())]
    Unrecognizable { dir: PathBuf },
    #[error("cannot open the log at {}: {error}", path.display())]
    Io { path: PathBuf, error: io::Error },
}

/// Dropping it closes it.
pub struct EmbeddedLog {
    shared: Arc<Shared>,
    places: Vec<Mutex<Places>>,
    writer: Option<JoinHandle<()>>,
    /// Its sender is dropped when the writer has finished.
    writing: watch::Receiver<()>,
}

impl EmbeddedLog {
    /// Creates or recovers the log in `options.dir`, and locks that directory until the log is closed.
    pub fn open(options: LogOptions, monitor: Arc<Monitor>) -> Result<Arc<Self>, OpenError> {
        Self::start(&RealDisk, options, monitor)
    }

    /// As [`Self::open`], on a simulated disk.
    #[cfg(feature = "faults")]
    pub fn open_on(
        disk: &faults::FaultyDisk,
        options: LogOptions,
        monitor: Arc<Monitor>,
    ) -> Result<Arc<Self>, OpenError> {
        Self::start(disk, options, monitor)
    }

    /// The log in arrival order, for subscribers.
    pub fn sequence(&self) -> Arc<dyn Sequence> {
        self.shared.clone()
    }

    /// The size of the segments that some reader has not finished.
    pub fn unfinished_bytes(&self) -> u64 {
        let catalog = self.shared.catalog.lock();
        let readers = &catalog.state.readers;
        let unfinished =
            catalog.segments.iter().filter(|it| readers.iter().any(|reader| !it.is_finished_by(&reader.cursors)));
        unfinished.map(|segment| segment.length).sum()
    }

    /// Has finished segments removed, soon, until the disk has `free_bytes` free.
    pub fn give_way(&self, free_bytes: u64) {
        self.shared.queue.want_free(free_bytes);
    }

    fn start(disk: &dyn Disk, options: LogOptions, monitor: Arc<Monitor>) -> Result<Arc<Self>, OpenError> {
        let dir = options.dir.clone();
        let directory = disk.lock(&dir).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => OpenError::Locked { dir: dir.clone() },
            _ => OpenError::Io { path: dir.clone(), error },
        })?;
        let Recovered { files, state, segments, next_offset } = recover(&*directory, &options)?;
        let catalog = Mutex::new(Catalog::new(state, segments, next_offset));
        let (identity, queue) = (files.identity, Queue::default());
        let shared =
            Arc::new(Shared { dir, directory, identity, monitor, queue, catalog, following: Mutex::default() });

        let writer = Writer::new(shared.clone(), Appender::new(shared.clone(), files, options.max_size, next_offset));
        let (finished, writing) = watch::channel(());
        let writer = thread::Builder::new().name("log-writer".into()).spawn(move || {
            writer.run();
            drop(finished);
        });
        let writer = Some(writer.map_err(|error| OpenError::Io { path: options.dir, error })?);
        let places = options.readers.iter().map(|_| Mutex::default()).collect();
        Ok(Arc::new(Self { shared, places, writer, writing }))
    }
}

#[async_trait]
impl Log for EmbeddedLog {
    fn intake(&self, _source: &str) -> Arc<dyn Intake> {
        self.shared.clone()
    }

    fn read(&self, options: ReadOptions, events: mpsc::UnboundedSender<Event>) -> Result<Arc<dyn Reader>, LogError> {
        Ok(Arc::new(reader::Handle::start(self.shared.clone(), options, events)?))
    }

    fn backlog(&self, reader: &str) -> Option<Backlog> {
        let reader = self.shared.catalog.lock().reader(reader)?;
        self.places[reader].lock().backlog(&self.shared, reader).ok()
    }

    async fn close(&self) {
        self.shared.queue.close();
        let _ = self.writing.clone().changed().await;
    }
}

impl Intake for Shared {
    fn append(&self, records: Records, credit: Credit) -> Receipt {
        self.queue.append(records, credit)
    }
}

impl Drop for EmbeddedLog {
    fn drop(&mut self) {
        self.shared.queue.close();
        if let Some(writer) = self.writer.take() {
            let _ = writer.join();
        }
    }
}
