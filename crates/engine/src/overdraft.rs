//! What batches hold beyond their credit. A message cannot be decoded in part, and may expand to far more than its job
//! was allowed; without this, every partition could hold such a batch at once.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

pub struct Overdraft {
    limit: usize,
    bytes: Mutex<usize>,
    repaid: Condvar,
}

/// One batch's share, repaid on drop.
pub struct Debt {
    overdraft: Arc<Overdraft>,
    bytes: usize,
}

impl Overdraft {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, bytes: Mutex::new(0), repaid: Condvar::new() })
    }

    /// Only for a finished batch: it needs no worker to be repaid, so a worker that waits cannot deadlock.
    pub fn draw(self: &Arc<Self>, bytes: usize) -> Debt {
        *self.bytes.lock() += bytes;
        Debt { overdraft: self.clone(), bytes }
    }

    /// Blocks the thread.
    pub fn wait_until_within_limit(&self) {
        self.repaid.wait_while(&mut self.bytes.lock(), |bytes| *bytes > self.limit);
    }
}

impl Debt {
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Debt {
    fn drop(&mut self) {
        *self.overdraft.bytes.lock() -= self.bytes;
        self.overdraft.repaid.notify_all();
    }
}
