//! Who may use a session.
//!
//! One connection at a time holds a client id's session. A newcomer tells the holder to finish and waits until it has,
//! so a client's messages reach the log in order across reconnects.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{self, OwnedMutexGuard, oneshot};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Takeover {
    pub clean_start: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Claims(Mutex<HashMap<Arc<str>, Entry>>);

#[derive(Debug, Default)]
struct Entry {
    turn: Arc<sync::Mutex<()>>,
    claims: usize,
    latest_claim: Option<oneshot::Sender<Takeover>>,
}

/// One connection's interest in a client id.
#[derive(Debug)]
pub(crate) struct Claim<'a> {
    claims: &'a Claims,
    client_id: Arc<str>,
    turn: Arc<sync::Mutex<()>>,
    pub takeover: oneshot::Receiver<Takeover>,
}

impl Claims {
    pub fn claim(&self, client_id: &str, clean_start: bool) -> Claim<'_> {
        let client_id = Arc::<str>::from(client_id);
        let (sender, takeover) = oneshot::channel();
        let mut entries = self.0.lock();
        let entry = entries.entry(client_id.clone()).or_default();
        entry.claims += 1;
        if let Some(earlier) = entry.latest_claim.replace(sender) {
            _ = earlier.send(Takeover { clean_start });
        }
        Claim { claims: self, client_id, turn: entry.turn.clone(), takeover }
    }
}

impl Claim<'_> {
    /// Waits for earlier connections to finish.
    pub async fn turn(&self) -> OwnedMutexGuard<()> {
        self.turn.clone().lock_owned().await
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut entries = self.claims.0.lock();
        let Some(entry) = entries.get_mut(&self.client_id) else { return };
        entry.claims -= 1;
        if entry.claims == 0 {
            entries.remove(&self.client_id);
        }
    }
}
