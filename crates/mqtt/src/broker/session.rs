//! Sessions and their subscriptions. A shared subscription is a session too, with no client: its members drain it.

use std::{collections::VecDeque, mem, num::NonZeroU32, task::Waker};

use foldhash::{HashMap, HashSet};
use rmqtt_codec::v5::SubscriptionOptions;
use ropeway_core::Time;
use serde::{Deserialize, Serialize};

use super::{
    backlog::{Backlog, Stretch},
    filter,
    index::Index,
    window::Window,
};

const SESSION_OVERHEAD_BYTES: usize = 512;
const LEVEL_BYTES: usize = 192;

/// Never reused while the process runs.
pub(super) type Key = u64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Name {
    /// A client id, or `$share/NAME/FILTER`.
    pub text: String,
    pub is_group: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Session {
    pub name: Name,
    /// Tells it from other sessions that have had its name.
    pub born: i64,
    pub expiry_seconds: u32,
    /// When its client left, in nanoseconds.
    pub left: Option<i64>,
    pub subscriptions: Vec<Subscription>,
    pub backlog: Backlog,
    pub window: Window,
    /// QoS 2 packet ids whose messages are in the log and whose release is not.
    #[serde(skip)]
    pub unreleased: HashSet<u16>,
    /// Its connection has room, and has sent all that there is.
    #[serde(skip)]
    pub is_hungry: bool,
    #[serde(skip)]
    pub waker: Option<Waker>,
    /// A group's, in the order of their turns.
    #[serde(skip)]
    pub members: VecDeque<Key>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Subscription {
    pub text: String,
    pub qos: u8,
    pub no_local: bool,
    pub retain_as_published: bool,
    pub id: Option<u32>,
    /// The first offset that it applies to.
    pub(super) since: u64,
    /// Retained messages still to send: from this topic on, and before this offset.
    pub(super) retained: Option<(String, u64)>,
    #[serde(skip)]
    pub(super) group: Option<Key>,
}

#[derive(Default)]
pub(super) struct Sessions {
    pub by_key: HashMap<Key, Box<Session>>,
    keys: HashMap<Name, Key>,
    last_key: Key,
    pub index: Index,
    pub subscription_bytes: usize,
}

impl Sessions {
    pub fn find(&self, name: &Name) -> Option<Key> {
        self.keys.get(name).copied()
    }

    pub fn get(&mut self, key: Key) -> &mut Session {
        self.by_key.get_mut(&key).expect("a session outlives the use of its key")
    }

    /// Its name must be free.
    pub fn insert(&mut self, session: Session) -> Key {
        self.last_key += 1;
        self.keys.insert(session.name.clone(), self.last_key);
        self.by_key.insert(self.last_key, Box::new(session));
        self.last_key
    }

    /// Returns the groups that are given back what it had not acknowledged.
    pub fn remove(&mut self, key: Key) -> HashSet<Key> {
        for subscription in mem::take(&mut self.get(key).subscriptions) {
            self.unlink(key, &subscription);
        }
        let mut groups = HashSet::default();
        let Some(session) = self.by_key.remove(&key) else { return groups };
        self.keys.remove(&session.name);
        for (key, offset) in session.window.shared() {
            if let Some(group) = self.by_key.get_mut(&key) {
                group.backlog.restore(offset);
                groups.insert(key);
            }
        }
        groups.iter().for_each(|&group| self.wake(group));
        groups
    }

    /// The session must not have one with this text.
    pub fn subscribe(&mut self, key: Key, mut subscription: Subscription) {
        self.subscription_bytes += subscription.bytes();
        let filter = subscription.filter();
        if subscription.is_shared() {
            let name = Name { text: subscription.text.clone(), is_group: true };
            let group = self.find(&name).unwrap_or_else(|| self.insert(Session { name, ..Session::default() }));
            self.index.insert(filter, group);
            self.get(group).members.push_back(key);
            subscription.group = Some(group);
        } else {
            self.index.insert(filter, key);
        }
        let subscriptions = &mut self.get(key).subscriptions;
        subscriptions.reserve_exact(usize::from(subscriptions.is_empty()));
        subscriptions.push(subscription);
    }

    /// `earlier` have been taken from the session. A group that it stays in keeps its backlog.
    pub fn replace_subscriptions(&mut self, key: Key, earlier: &[Subscription], later: Vec<Subscription>) {
        let (shared, own): (Vec<_>, Vec<_>) = earlier.iter().partition(|subscription| subscription.is_shared());
        own.into_iter().for_each(|subscription| self.unlink(key, subscription));
        later.into_iter().for_each(|subscription| self.subscribe(key, subscription));
        shared.into_iter().for_each(|subscription| self.unlink(key, subscription));
    }

    /// Whether there was one.
    pub fn unsubscribe(&mut self, key: Key, text: &str) -> bool {
        let subscriptions = &mut self.get(key).subscriptions;
        let Some(at) = subscriptions.iter().position(|subscription| subscription.text == text) else { return false };
        let subscription = subscriptions.remove(at);
        self.unlink(key, &subscription);
        true
    }

    /// Adds what the index has tallied to its subscribers' backlogs.
    pub fn distribute(&mut self) {
        let mut groups = Vec::new();
        self.index.take_tallies(|key, stretch: Stretch| {
            let Some(session) = self.by_key.get_mut(&key) else { return };
            session.backlog.push(stretch);
            session.wake();
            groups.extend(session.name.is_group.then_some(key));
        });
        groups.into_iter().for_each(|group| self.wake(group));
    }

    /// The member whose turn it is: the first that is hungry, or is `asking`.
    pub fn turn(&self, group: Key, asking: Option<Key>) -> Option<Key> {
        let group = self.by_key.get(&group).filter(|group| !group.backlog.is_empty())?;
        let is_hungry = |key: &Key| self.by_key.get(key).is_some_and(|member| member.is_hungry);
        group.members.iter().copied().find(|key| Some(*key) == asking || is_hungry(key))
    }

    /// Passes on the turn in each group that `key` belongs to.
    pub fn wake_groups(&mut self, key: Key) {
        let groups = Vec::from_iter(self.get(key).subscriptions.iter().filter_map(|subscription| subscription.group));
        groups.into_iter().for_each(|group| self.wake(group));
    }

    fn wake(&mut self, group: Key) {
        if let Some(member) = self.turn(group, None) {
            self.get(member).wake();
        }
    }

    fn unlink(&mut self, key: Key, subscription: &Subscription) {
        self.subscription_bytes -= subscription.bytes();
        let Some(group) = subscription.group else { return self.index.remove(subscription.filter(), key) };
        let members = &mut self.get(group).members;
        if let Some(at) = members.iter().position(|&member| member == key) {
            members.remove(at);
        }
        if members.is_empty() {
            self.index.remove(subscription.filter(), group);
            self.remove(group);
        }
        self.wake(group);
    }
}

impl Session {
    pub fn is_persistent(&self) -> bool {
        self.expiry_seconds > 0 || self.name.is_group
    }

    pub fn has_expired(&self, now: Time) -> bool {
        self.left.is_some_and(|left| now.since(Time(left)).as_secs() >= self.expiry_seconds.into())
    }

    /// Apart from its subscriptions, which have a limit of their own.
    pub fn bytes(&self) -> usize {
        SESSION_OVERHEAD_BYTES + 2 * self.name.text.len() + 4 * self.unreleased.capacity() + self.window.bytes()
    }

    fn wake(&mut self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

impl Subscription {
    pub fn new(text: &str, options: SubscriptionOptions, id: Option<NonZeroU32>) -> Self {
        let SubscriptionOptions { qos, no_local, retain_as_published, .. } = options;
        let (text, qos, id) = (text.into(), qos.value(), id.map(NonZeroU32::get));
        Self { text, qos, no_local, retain_as_published, id, ..Self::default() }
    }

    pub fn is_shared(&self) -> bool {
        self.text.starts_with("$share/")
    }

    pub(super) fn filter(&self) -> &str {
        filter::parse(&self.text).unwrap_or_default()
    }

    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>() + 2 * self.text.len() + LEVEL_BYTES * self.text.split('/').count()
    }
}
