use std::{
    fs,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use ropeway_core::{
    log::{Log, STORE_READER},
    status::{Alarm, AlarmKind, Monitor},
};
use ropeway_log::{EmbeddedLog, LogOptions, OpenError, faults::FaultyDisk};
use ropeway_testkit::log_conformance::{Checkpoints, Consumer, append, numbered, numbers_in_order, options};
use tempfile::TempDir;

pub const MIB: u64 = 1 << 20;

/// A place for a log: a temporary directory, or a simulated disk.
pub struct Rig {
    pub options: LogOptions,
    pub monitor: Arc<Monitor>,
    disk: Option<FaultyDisk>,
    _parent: TempDir,
}

impl Rig {
    pub fn new(max_size: u64) -> Self {
        let parent = TempDir::new().unwrap();
        let options = LogOptions { dir: parent.path().join("data/log"), max_size, readers: vec![STORE_READER.into()] };
        Self { options, monitor: Arc::default(), disk: None, _parent: parent }
    }

    pub fn on(disk: &FaultyDisk, max_size: u64) -> Self {
        Self { disk: Some(disk.clone()), ..Self::new(max_size) }
    }

    pub fn try_open(&self) -> Result<Arc<EmbeddedLog>, OpenError> {
        match &self.disk {
            Some(disk) => EmbeddedLog::open_on(disk, self.options.clone(), self.monitor.clone()),
            None => EmbeddedLog::open(self.options.clone(), self.monitor.clone()),
        }
    }

    pub fn open(&self) -> Arc<EmbeddedLog> {
        self.try_open().unwrap()
    }

    /// The files whose names contain `kind`, oldest first.
    pub fn files(&self, kind: &str) -> Vec<PathBuf> {
        let mut files: Vec<_> = fs::read_dir(&self.options.dir).unwrap().map(|entry| entry.unwrap().path()).collect();
        files.retain(|file| file.file_name().unwrap().to_str().unwrap().contains(kind));
        files.sort();
        files
    }

    /// Another log with a copy of this one's files. If this one is open, the copy is what a crash would leave.
    pub fn copy(&self) -> Self {
        let copy = Self::new(self.options.max_size);
        fs::create_dir_all(&copy.options.dir).unwrap();
        for file in self.files("") {
            fs::copy(&file, copy.options.dir.join(file.file_name().unwrap())).unwrap();
        }
        copy
    }

    pub fn alarm(&self, kind: AlarmKind) -> Option<Alarm> {
        self.monitor.alarms().into_iter().find(|alarm| alarm.kind == kind)
    }
}

pub fn store(log: &dyn Log) -> Consumer {
    Consumer::start(log, options(STORE_READER), Checkpoints::new())
}

pub fn backlog(log: &dyn Log) -> u64 {
    log.backlog(STORE_READER).unwrap().messages
}

/// Appends numbered records `per_frame` at a time.
pub async fn append_frames(log: &dyn Log, numbers: Range<u64>, per_frame: u64, topics: u64, payload_bytes: usize) {
    for first in numbers.clone().step_by(per_frame as usize) {
        append(log, numbered(first..numbers.end.min(first + per_frame), topics, payload_bytes)).await;
    }
}

/// Reads the whole log from its oldest record.
pub async fn read_all(log: &dyn Log) -> Consumer {
    let mut consumer = store(log);
    // Partitions are started by the first event, and the backlog is then counted from the start.
    consumer.step().await;
    consumer.read_until(|_| backlog(log) == 0).await;
    consumer
}

#[track_caller]
pub fn assert_read(consumer: &Consumer, numbers: impl IntoIterator<Item = u64>) {
    assert_eq!(numbers_in_order(&consumer.records), numbers.into_iter().collect::<Vec<_>>());
}

pub fn edit(file: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(file).unwrap();
    change(&mut bytes);
    fs::write(file, bytes).unwrap();
}
