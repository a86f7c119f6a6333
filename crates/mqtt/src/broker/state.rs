//! The broker's state as a function of the log. Changes to sessions are control entries in the log, a snapshot is the
//! same entries for every session plus the retained messages, and a start replays both.

use std::mem;

use foldhash::{HashMap, HashSet};
use ropeway_core::{Attribute, Attributes, Protocol, Record, RecordKind, Records, Time};
use serde::{Deserialize, Serialize};

use super::{
    backlog::Stretch,
    passages::Chunks,
    retained::Retained,
    session::{Key, Name, Session, Sessions},
};

/// The topics of control entries carry their format's version. This one's payload is an [`Entry`] as JSON.
const SESSION_TOPIC: &[u8] = b"$ropeway/1/session";
/// This one has no payload, only the attributes of the message that it releases.
const RELEASE_TOPIC: &[u8] = b"$ropeway/1/release";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Entry<S = Session> {
    /// Precedes a connection's QoS 2 messages, which thus never depend on a later save.
    Opened { name: Name, born: i64, expiry_seconds: u32, unreleased: Vec<u16> },
    /// A session as it was when the log ended at `head`.
    Saved { session: S, head: u64 },
    /// Ends the session, unless it was born later.
    Ended { name: Name, born: i64 },
}

#[derive(Default)]
pub(super) struct State {
    pub sessions: Sessions,
    pub retained: Retained,
    pub recent: Chunks,
    pub reread: Chunks,
    /// One past the last offset seen.
    pub head: u64,
    /// What the next save covers.
    pub changed: HashSet<Key>,
    pub ended: HashMap<Name, i64>,
    /// How many saves have begun.
    pub saves: u64,
}

impl State {
    /// Whether anyone subscribes to it. [`Sessions::distribute`] must follow.
    #[inline]
    pub fn accept(&mut self, record: &Record<'_>) -> bool {
        if record.protocol != Protocol::Mqtt {
            return false;
        }
        if record.qos == 2 {
            self.track_packet_id(record);
        }
        if record.kind != RecordKind::Message {
            return false;
        }
        if record.retain {
            self.retained.keep(record);
        }
        !self.sessions.index.is_empty() && self.sessions.index.tally(record.topic, record.offset.0)
    }

    pub fn replay(&mut self, record: &Record<'_>) {
        if record.kind != RecordKind::Control || record.topic != SESSION_TOPIC {
            self.accept(record);
            return;
        }
        self.sessions.distribute();
        match serde_json::from_slice::<Entry>(record.payload) {
            Ok(Entry::Opened { name, born, expiry_seconds, unreleased }) => {
                let key = self.revive(name, born);
                let session = self.sessions.get(key);
                (session.expiry_seconds, session.left) = (expiry_seconds, None);
                session.unreleased.extend(unreleased);
            }
            Ok(Entry::Saved { session, head }) => self.restore(session, head, record.offset.0),
            Ok(Entry::Ended { name, born }) => {
                if let Some(key) = self.sessions.find(&name).filter(|&key| self.sessions.get(key).born <= born) {
                    self.sessions.remove(key);
                }
            }
            Err(error) => tracing::warn!(offset = %record.offset, "an MQTT session in the log is unreadable: {error}"),
        }
    }

    /// Retained messages come first, so that no subscription sees them; groups last, since their members make them.
    pub fn snapshot(&self) -> Records {
        let mut records = Records::default();
        self.retained.starting_at(b"").for_each(|record| records.push(&record));
        for session in self.sessions.by_key.values().filter(|session| !session.unreleased.is_empty()) {
            if session.is_persistent() {
                let Session { born, expiry_seconds, .. } = **session;
                let (name, unreleased) = (session.name.clone(), session.unreleased.iter().copied().collect());
                Entry::<()>::Opened { name, born, expiry_seconds, unreleased }.write(&mut records);
            }
        }
        self.write_sessions(self.sessions.by_key.keys(), &mut records);
        records
    }

    pub fn write_sessions<'a>(&self, keys: impl Iterator<Item = &'a Key>, records: &mut Records) {
        let mut sessions = Vec::from_iter(keys.filter_map(|key| self.sessions.by_key.get(key)));
        sessions.retain(|session| session.is_persistent());
        sessions.sort_by_key(|session| session.name.is_group);
        sessions.into_iter().for_each(|session| Entry::Saved { session, head: self.head }.write(records));
    }

    pub fn end(&mut self, key: Key) {
        let session = self.sessions.get(key);
        self.ended.extend(session.is_persistent().then(|| (session.name.clone(), session.born)));
        self.changed.remove(&key);
        self.changed.extend(self.sessions.remove(key));
    }

    /// Ends the sessions that have expired, and those absent longest while the absent take more than `max_bytes`.
    pub fn expire(&mut self, now: Time, max_bytes: usize) {
        let sessions = self.sessions.by_key.iter();
        let mut absent = Vec::from_iter(sessions.filter_map(|(&key, session)| Some((session.left?, key))));
        let mut bytes: usize = absent.iter().map(|&(_, key)| self.sessions.get(key).bytes()).sum();
        if bytes > max_bytes {
            tracing::warn!("absent MQTT sessions take over {max_bytes} bytes; forgetting those absent longest");
            absent.sort_unstable();
        }
        for (_, key) in absent {
            if bytes > max_bytes || self.sessions.get(key).has_expired(now) {
                bytes -= self.sessions.get(key).bytes();
                self.end(key);
            }
        }
    }

    fn track_packet_id(&mut self, record: &Record<'_>) {
        let mut attributes = record.attributes.skip_while(|attribute| !matches!(attribute, Attribute::Client(_)));
        if let (Some(Attribute::Client(client)), Some(Attribute::PacketId(id))) = (attributes.next(), attributes.next())
            && let Some(key) = self.sessions.find(&Name { text: client.into(), is_group: false })
        {
            let unreleased = &mut self.sessions.get(key).unreleased;
            _ = if record.kind == RecordKind::Control { unreleased.remove(&id) } else { unreleased.insert(id) };
        }
    }

    /// The session with this name and birth, made anew if it is not the present one.
    fn revive(&mut self, name: Name, born: i64) -> Key {
        match self.sessions.find(&name) {
            Some(key) if self.sessions.get(key).born == born => return key,
            Some(key) => _ = self.sessions.remove(key),
            None => {}
        }
        self.sessions.insert(Session { name, born, ..Session::default() })
    }

    fn restore(&mut self, mut saved: Session, head: u64, offset: u64) {
        // What came between the save and its place in the log has to be looked through.
        if head < offset && (saved.name.is_group || !saved.subscriptions.is_empty()) {
            saved.backlog.push(Stretch::new(head..offset, 0));
        }
        if saved.name.is_group {
            if let Some(key) = self.sessions.find(&saved.name) {
                self.sessions.get(key).backlog = saved.backlog;
            }
            return;
        }
        let key = self.revive(saved.name.clone(), saved.born);
        let subscriptions = mem::take(&mut saved.subscriptions);
        let session = self.sessions.get(key);
        saved.unreleased = mem::take(&mut session.unreleased);
        let earlier = mem::replace(session, saved).subscriptions;
        self.sessions.replace_subscriptions(key, &earlier, subscriptions);
    }
}

impl<S: Serialize> Entry<S> {
    pub fn write(&self, records: &mut Records) {
        let payload = serde_json::to_vec(self).expect("an entry has only text and numbers");
        records.push(&control(SESSION_TOPIC, 0, &[], &payload));
    }
}

/// `attributes` name the client and the packet id.
pub(super) fn write_release(attributes: &[u8], records: &mut Records) {
    records.push(&control(RELEASE_TOPIC, 2, attributes, &[]));
}

fn control<'a>(topic: &'a [u8], qos: u8, attributes: &'a [u8], payload: &'a [u8]) -> Record<'a> {
    let (arrival, attributes) = (Time::now(), Attributes(attributes));
    Record { kind: RecordKind::Control, arrival, qos, topic, attributes, payload, ..Record::default() }
}
