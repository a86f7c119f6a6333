//! What outlives a connection, and who may use it.
//!
//! One connection at a time holds a client id's session. A newcomer tells the holder to finish and waits until it has,
//! so a client's messages reach the log in order across reconnects. Sessions live in memory, within a fixed size.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::{
    sync::{self, OwnedMutexGuard, oneshot},
    time::Instant,
};

/// Beyond this, the sessions of the clients that have been absent longest are forgotten.
const ABSENT_BYTES: usize = 32 * 1024 * 1024;
const SESSION_OVERHEAD_BYTES: usize = 320;

#[derive(Debug, Default)]
pub(crate) struct Session {
    pub unreleased: HashSet<u16>,
    /// `None` until a connection has left it.
    pub expires: Option<Instant>,
}

impl Session {
    pub fn is_alive(&self) -> bool {
        self.expires.is_some_and(|expires| Instant::now() < expires)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Takeover {
    pub clean_start: bool,
}

#[derive(Debug)]
pub(crate) struct Sessions(Mutex<Registry>);

#[derive(Debug, Default)]
struct Registry {
    entries: HashMap<Arc<str>, Entry>,
    /// Client ids and their sessions' sizes, by order of departure.
    absent: BTreeMap<u64, (Arc<str>, usize)>,
    departures: u64,
    absent_bytes: usize,
    max_absent_bytes: usize,
}

#[derive(Debug, Default)]
struct Entry {
    session: Arc<sync::Mutex<Session>>,
    claims: usize,
    latest_claim: Option<oneshot::Sender<Takeover>>,
    departure: Option<u64>,
}

/// One connection's interest in a client id.
#[derive(Debug)]
pub(crate) struct Claim<'a> {
    sessions: &'a Sessions,
    client_id: Arc<str>,
    session: Arc<sync::Mutex<Session>>,
    pub takeover: oneshot::Receiver<Takeover>,
}

impl Default for Sessions {
    fn default() -> Self {
        Self::with_limit(ABSENT_BYTES)
    }
}

impl Sessions {
    fn with_limit(max_absent_bytes: usize) -> Self {
        Self(Mutex::new(Registry { max_absent_bytes, ..Registry::default() }))
    }

    pub fn claim(&self, client_id: &str, clean_start: bool) -> Claim<'_> {
        let client_id = Arc::<str>::from(client_id);
        let (sender, takeover) = oneshot::channel();
        let registry = &mut *self.0.lock();
        let entry = registry.entries.entry(client_id.clone()).or_default();
        entry.claims += 1;
        if let Some(earlier) = entry.latest_claim.replace(sender) {
            _ = earlier.send(Takeover { clean_start });
        }
        if let Some((_, bytes)) = entry.departure.take().and_then(|departure| registry.absent.remove(&departure)) {
            registry.absent_bytes -= bytes;
        }
        Claim { sessions: self, client_id, session: entry.session.clone(), takeover }
    }
}

impl Claim<'_> {
    /// Waits for earlier connections to finish. Drop the guard before the claim.
    pub async fn session(&self) -> OwnedMutexGuard<Session> {
        self.session.clone().lock_owned().await
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let registry = &mut *self.sessions.0.lock();
        let Some(entry) = registry.entries.get_mut(&self.client_id) else { return };
        entry.claims -= 1;
        if entry.claims > 0 {
            return;
        }
        let Some(mut session) = self.session.try_lock().ok().filter(|session| session.is_alive()) else {
            registry.entries.remove(&self.client_id);
            return;
        };
        session.unreleased.shrink_to_fit();
        let bytes = SESSION_OVERHEAD_BYTES + 2 * self.client_id.len() + 4 * session.unreleased.capacity();
        registry.departures += 1;
        entry.latest_claim = None;
        entry.departure = Some(registry.departures);
        registry.absent.insert(registry.departures, (self.client_id.clone(), bytes));
        registry.absent_bytes += bytes;
        while registry.absent_bytes > registry.max_absent_bytes
            && let Some((_, (client_id, bytes))) = registry.absent.pop_first()
        {
            registry.absent_bytes -= bytes;
            registry.entries.remove(&client_id);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Connects and leaves; says whether the session was there.
    async fn visit(sessions: &Sessions, client_id: &str, expiry_seconds: u64) -> bool {
        let claim = sessions.claim(client_id, false);
        let mut session = claim.session().await;
        let was_alive = session.is_alive();
        session.expires = Some(Instant::now() + Duration::from_secs(expiry_seconds));
        was_alive
    }

    #[tokio::test]
    async fn the_longest_absent_sessions_make_room_and_ended_ones_take_none() {
        let sessions = Sessions::with_limit(2 * (SESSION_OVERHEAD_BYTES + 2));
        for (client_id, expiry_seconds) in [("a", 60), ("b", 60), ("a", 60), ("x", 0), ("c", 60)] {
            visit(&sessions, client_id, expiry_seconds).await;
        }
        assert_eq!(sessions.0.lock().entries.len(), 2);
        assert!(visit(&sessions, "a", 60).await);
        assert!(visit(&sessions, "c", 60).await);
        assert!(!visit(&sessions, "b", 60).await);
    }
}
