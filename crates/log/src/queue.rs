//! Appends on their way to the writer's thread.

use std::{collections::VecDeque, time::Instant};

use parking_lot::{Condvar, Mutex};
use ropeway_core::{
    Credit, Records,
    log::{Confirm, LogError, Receipt},
};

/// Positions in a segment have 32 bits.
const MAX_APPEND_BYTES: usize = 1 << 30;

#[derive(Default)]
pub struct Queue {
    inbox: Mutex<Inbox>,
    changed: Condvar,
}

#[derive(Default)]
struct Inbox {
    appends: VecDeque<Append>,
    news: News,
}

#[derive(Clone, Copy, Default)]
pub struct News {
    pub cursors_moved: bool,
    /// The free space on the disk that finished segments should give way for.
    pub wanted_free: Option<u64>,
    pub closing: bool,
}

pub struct Append {
    records: Records,
    /// How many of the records' bytes are durable: a large append spans frames.
    pub written: usize,
    pub queued: Instant,
    credit: Credit,
    confirm: Confirm,
}

impl Queue {
    pub fn append(&self, records: Records, credit: Credit) -> Receipt {
        let (confirm, receipt) = Receipt::pending();
        let length = records.as_bytes().len();
        let append = Append { records, written: 0, queued: Instant::now(), credit, confirm };
        if length > MAX_APPEND_BYTES {
            let refusal = format!("an append of {length} bytes is over the log's limit of {MAX_APPEND_BYTES}");
            append.resolve(Err(LogError::Failed(refusal)));
            return receipt;
        }
        let mut inbox = self.inbox.lock();
        if !inbox.news.closing {
            inbox.appends.push_back(append);
            drop(inbox);
            self.changed.notify_one();
        }
        receipt
    }

    pub fn cursors_moved(&self) {
        self.inbox.lock().news.cursors_moved = true;
        self.changed.notify_one();
    }

    pub fn want_free(&self, bytes: u64) {
        self.inbox.lock().news.wanted_free = Some(bytes);
        self.changed.notify_one();
    }

    pub fn close(&self) {
        self.inbox.lock().news.closing = true;
        self.changed.notify_one();
    }

    /// Moves new appends to `pending`. If nothing has happened, first waits for something to, or for `deadline`.
    pub fn collect(&self, pending: &mut VecDeque<Append>, deadline: Option<Instant>) -> News {
        let mut inbox = self.inbox.lock();
        if inbox.appends.is_empty() && !inbox.news.cursors_moved && !inbox.news.closing {
            match deadline {
                Some(deadline) if deadline <= Instant::now() => {}
                Some(deadline) => _ = self.changed.wait_until(&mut inbox, deadline),
                None => self.changed.wait(&mut inbox),
            }
        }
        pending.append(&mut inbox.appends);
        let kept = News { closing: inbox.news.closing, ..News::default() };
        std::mem::replace(&mut inbox.news, kept)
    }
}

impl Append {
    pub fn unwritten(&self) -> &[u8] {
        &self.records.as_bytes()[self.written..]
    }

    /// The credit returns first, so that a sender woken by its receipt finds it.
    pub fn resolve(self, outcome: Result<(), LogError>) {
        drop((self.records, self.credit));
        let _ = self.confirm.send(outcome);
    }
}
