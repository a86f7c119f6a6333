//! The writer's thread: group commit, and what to do when the log is full or the disk fails.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use ropeway_core::{log::LogError, status::AlarmKind};

use crate::{
    appender::{Appender, Obstacle},
    catalog::Shared,
    disk::is_full,
    queue::Append,
};

/// How far the saved cursors and head may lag.
const SAVE_DELAY: Duration = Duration::from_millis(250);
const DISK_FULL_RETRY: Duration = Duration::from_millis(250);
/// Long enough for a source to learn of a refusal before its later appends could be accepted.
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);

const DISK_SUBJECT: &str = "log";

pub struct Writer {
    shared: Arc<Shared>,
    appender: Appender,
    pending: VecDeque<Append>,
    condition: Condition,
    backoff: Duration,
    save_at: Option<Instant>,
    committed_since_save: bool,
}

enum Condition {
    Running,
    /// Appends wait for these readers.
    LogFull(Vec<String>),
    /// Appends wait for a reader, or for something else to free the disk.
    DiskFull {
        retry_at: Instant,
    },
    /// Appends are refused until the disk takes a write again.
    Failed {
        error: LogError,
        retry_at: Instant,
    },
}

impl Writer {
    pub fn new(shared: Arc<Shared>, appender: Appender) -> Self {
        let (pending, condition) = (VecDeque::new(), Condition::Running);
        Self {
            shared,
            appender,
            pending,
            condition,
            backoff: FIRST_BACKOFF,
            save_at: None,
            committed_since_save: false,
        }
    }

    pub fn run(mut self) {
        loop {
            let deadline = self.deadline();
            let news = self.shared.queue.collect(&mut self.pending, deadline);
            let now = Instant::now();
            if news.cursors_moved {
                self.save_at.get_or_insert(now + SAVE_DELAY);
            }
            if let Some(bytes) = news.wanted_free {
                // It is asked again for as long as the space is short.
                _ = self.appender.give_way(bytes);
            }
            match &self.condition {
                Condition::Failed { error, retry_at } => {
                    self.pending.drain(..).for_each(|append| append.resolve(Err(error.clone())));
                    if *retry_at <= now && self.save() {
                        self.enter(Condition::Running);
                    }
                }
                Condition::LogFull(_) if !news.cursors_moved => {}
                Condition::DiskFull { retry_at } if !news.cursors_moved && now < *retry_at => {}
                _ => self.commit(),
            }
            if self.save_at.is_some_and(|save_at| save_at <= now) {
                self.save();
            }
            if news.closing && (self.pending.is_empty() || !matches!(self.condition, Condition::Running)) {
                return self.close();
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let retry_at = match self.condition {
            Condition::Running => self.pending.front().map(|append| append.queued),
            Condition::LogFull(_) => None,
            Condition::DiskFull { retry_at } | Condition::Failed { retry_at, .. } => Some(retry_at),
        };
        retry_at.into_iter().chain(self.save_at).min()
    }

    fn commit(&mut self) {
        self.acknowledge(0);
        let Some(queued) = self.pending.front().map(|append| append.queued) else { return };
        match self.appender.commit(&self.pending) {
            Ok((segment, blocks)) => {
                let written = blocks.iter().map(|block| block.length as usize).sum();
                let mut following = self.shared.following.lock();
                self.shared.catalog.lock().publish(segment, blocks, queued);
                if let Some(following) = &mut *following {
                    following.accepted(blocks[0].first, self.pending.iter().map(Append::unwritten), written);
                }
                drop(following);
                let messages = blocks.iter().map(|block| u64::from(block.messages)).sum();
                self.shared.monitor.counters.accepted.fetch_add(messages, Relaxed);
                self.enter(Condition::Running);
                self.acknowledge(written);
                self.backoff = FIRST_BACKOFF;
                self.committed_since_save = true;
                self.save_at.get_or_insert_with(|| Instant::now() + SAVE_DELAY);
            }
            Err(Obstacle::Readers(readers)) => self.enter(Condition::LogFull(readers)),
            Err(Obstacle::Io(error)) if is_full(&error) => {
                // The records go into another segment, so nothing relies on what this one may have kept of them.
                self.appender.seal();
                self.appender.starved = true;
                let catalog = self.shared.catalog.lock();
                let can_release = !catalog.segments.is_empty() && catalog.holding_back().is_empty();
                drop(catalog);
                if can_release {
                    self.commit();
                } else {
                    self.enter(Condition::DiskFull { retry_at: Instant::now() + DISK_FULL_RETRY });
                }
            }
            Err(Obstacle::Io(error)) => self.fail(&error),
        }
    }

    /// Resolves the appends that `written` more bytes complete.
    fn acknowledge(&mut self, mut written: usize) {
        while let Some(append) = self.pending.pop_front_if(|append| append.unwritten().len() <= written) {
            written -= append.unwritten().len();
            append.resolve(Ok(()));
        }
        if let Some(append) = self.pending.front_mut() {
            append.written += written;
        }
    }

    fn save(&mut self) -> bool {
        self.save_at = None;
        if std::mem::take(&mut self.committed_since_save) {
            // Once more, to notice if the log has gone idle.
            self.save_at = Some(Instant::now() + SAVE_DELAY);
        } else {
            self.appender.free_buffers();
        }
        self.appender.save_state().inspect_err(|error| self.fail(error)).is_ok()
    }

    fn fail(&mut self, error: &io::Error) {
        let error = LogError::Failed(format!("cannot write the log in {}: {error}", self.shared.dir.display()));
        self.appender.seal();
        self.enter(Condition::Failed { error: error.clone(), retry_at: Instant::now() + self.backoff });
        self.pending.drain(..).for_each(|append| append.resolve(Err(error.clone())));
        self.backoff = LONGEST_BACKOFF.min(self.backoff * 2);
        self.save_at = None;
    }

    /// Keeps the alarms true to the condition.
    fn enter(&mut self, condition: Condition) {
        let Shared { monitor, dir, catalog, .. } = &*self.shared;
        let previous = std::mem::replace(&mut self.condition, condition);
        let (waited_for, disk_trouble) = match &self.condition {
            Condition::Running => (&[][..], None),
            Condition::LogFull(readers) => (&readers[..], None),
            Condition::DiskFull { .. } => {
                let remedy = "publishers wait until space is freed or the readers catch up";
                (&[][..], Some(format!("the disk holding {} is full; {remedy}", dir.display())))
            }
            Condition::Failed { error, .. } => {
                (&[][..], Some(format!("{error}; messages are refused until the disk works again")))
            }
        };
        match previous {
            Condition::LogFull(readers) => (readers.iter().filter(|reader| !waited_for.contains(reader)))
                .for_each(|reader| monitor.clear(AlarmKind::LogFull, reader)),
            Condition::DiskFull { .. } | Condition::Failed { .. } if disk_trouble.is_none() => {
                monitor.clear(AlarmKind::Disk, DISK_SUBJECT);
            }
            _ => {}
        }
        for reader in waited_for {
            let message = format!(
                "the log has reached max_size ({} bytes); publishers wait until reader `{reader}` catches up",
                self.appender.max_size
            );
            monitor.raise(AlarmKind::LogFull, reader, message);
        }
        if let Some(message) = disk_trouble {
            monitor.raise(AlarmKind::Disk, DISK_SUBJECT, message);
        }
        if !matches!(self.condition, Condition::Running) {
            catalog.lock().fall_quiet();
        }
    }

    fn close(mut self) {
        self.pending.drain(..).for_each(|append| append.resolve(Err(LogError::Closed)));
        self.appender.seal();
        if let Some(mut following) = self.shared.following.lock().take() {
            following.save(&self.shared);
        }
        if let Err(error) = self.appender.save_state().and_then(|()| self.shared.directory.sync()) {
            tracing::warn!(%error, "cannot save the log's cursors; its readers will restore them");
        }
        let mut catalog = self.shared.catalog.lock();
        catalog.closed = true;
        catalog.fall_quiet();
        drop(catalog);
        let _ = self.shared.directory.unlock();
    }
}
