//! One connection's hold on its session.

use std::{
    mem,
    ops::Range,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
    time::Duration,
};

use foldhash::HashSet;
use rmqtt_codec::v5::{RetainHandling, SubscribeAckReason as Granted};
use ropeway_core::{Attribute, Credit, Records, Time, log::LogError};
use tokio::time::{Sleep, sleep};

use super::{
    Broker,
    delivery::{Delivery, Outcome, Stop},
    filter,
    outgoing::{Outgoing, Wishes},
    passages::Chunk,
    session::{Key, Name, Session, Subscription},
    state::{self, Entry, State},
};
use crate::{
    access::Access,
    budget::FREE_BYTES,
    ending::Ending,
    frame::{self, PUBREC, PUBREL},
    handshake::Connect,
    outbox::Outbox,
};

/// What one turn may write, given credit.
const TURN_BYTES: usize = 64 * 1024;
/// A subscriber that holds credit this long without emptying its buffer is closed, if credit is short.
const STALL_TIME: Duration = Duration::from_secs(30);

type Wait<T> = Pin<Box<dyn Future<Output = T> + Send>>;

pub(crate) struct Link {
    pub broker: Arc<Broker>,
    key: Key,
    /// The client id, and the user if there is one.
    name: String,
    born: i64,
    expiry_seconds: u32,
    /// Whether this connection has written [`Entry::Opened`].
    is_announced: bool,
    /// Its messages must name their sender.
    has_no_local: bool,
    wishes: Wishes,
    /// Nothing is written to the client until this save is done.
    save: Option<Wait<()>>,
    /// A client that only publishes has none, and never takes the broker's lock.
    subscriber: Option<Box<Subscriber>>,
}

struct Subscriber {
    outgoing: Outgoing,
    /// First byte, packet id, and whether it is a refusal.
    answers: Vec<(u8, u16, bool)>,
    wait: Option<Wait<Result<Arrival, LogError>>>,
    /// Covers the messages in the outbox.
    credit: Credit,
    stall: Option<Pin<Box<Sleep>>>,
}

/// What a subscriber waited for.
#[derive(Default)]
struct Arrival {
    chunk: Option<Arc<Chunk>>,
    credit: Credit,
    room: usize,
}

impl Link {
    /// Also returns the unreleased packet ids of the session, if one is resumed. Its last link must be closed.
    pub fn open(broker: &Arc<Broker>, connect: &Connect, access: &Access) -> (Self, Option<HashSet<u16>>) {
        let Connect { clean_start, session_expiry: expiry, wishes, .. } = *connect;
        let text = access.session_key(&connect.client_id).into_owned();
        let (name, now) = (Name { text: text.clone(), is_group: false }, Time::now());
        let state = &mut *broker.state.lock();
        let earlier = state.sessions.find(&name);
        let resumed = earlier.filter(|&key| !clean_start && !state.sessions.get(key).has_expired(now));
        let key = resumed.unwrap_or_else(|| {
            earlier.into_iter().for_each(|key| state.end(key));
            state.sessions.insert(Session { name, born: now.0, ..Session::default() })
        });
        // Rules can have changed at a restart.
        let texts = state.sessions.get(key).subscriptions.iter().map(|subscription| &subscription.text);
        for text in Vec::from_iter(texts.filter(|text| !access.may_subscribe(text)).cloned()) {
            state.sessions.unsubscribe(key, &text);
        }
        let session = state.sessions.get(key);
        session.left = None;
        session.window.rewind();
        let mut link = Self {
            broker: broker.clone(),
            key,
            name: text,
            born: session.born,
            expiry_seconds: expiry.as_secs() as u32,
            is_announced: false,
            has_no_local: session.subscriptions.iter().any(|subscription| subscription.no_local),
            wishes,
            save: None,
            subscriber: None,
        };
        if !session.subscriptions.is_empty() || session.window.bytes() > 0 {
            link.become_subscriber();
        }
        let unreleased = resumed.map(|_| session.unreleased.clone());
        link.set_expiry(state, link.expiry_seconds);
        let begins_or_ends = if link.expiry_seconds > 0 { resumed.is_none() } else { earlier.is_some() };
        if begins_or_ends && broker.is_durable() {
            link.save = Some(Box::pin(broker.next_save(state)));
        }
        (link, unreleased)
    }

    /// Call once the log has answered for everything that the connection sent.
    pub fn close(mut self, expiry: Duration, unreleased: HashSet<u16>) {
        let broker = self.broker.clone();
        let state = &mut *broker.state.lock();
        self.take_answers(state, &mut Vec::new());
        let is_kept = !expiry.is_zero() && (broker.is_durable() || self.subscriber.is_none());
        if !is_kept {
            return state.end(self.key);
        }
        self.set_expiry(state, expiry.as_secs() as u32);
        let session = state.sessions.get(self.key);
        (session.left, session.is_hungry, session.waker) = (Some(Time::now().0), false, None);
        if !broker.is_durable() {
            session.unreleased = unreleased;
        }
        session.unreleased.shrink_to_fit();
        session.window.rewind();
        state.sessions.wake_groups(self.key);
    }

    pub fn client_id(&self) -> &str {
        self.name.split('\0').next().unwrap_or_default()
    }

    /// The attributes that say who sent a message, where that will matter. `records` is about to take the message.
    #[inline]
    pub fn sign(&mut self, qos: u8, packet_id: u16, attributes: &mut Vec<u8>, records: &mut Records) {
        let is_exact = qos == 2 && self.is_saved();
        if is_exact || self.has_no_local {
            Attribute::Client(&self.name).encode(attributes);
        }
        if is_exact {
            Attribute::PacketId(packet_id).encode(attributes);
            if !mem::replace(&mut self.is_announced, true) {
                let name = Name { text: self.name.clone(), is_group: false };
                let (born, expiry_seconds) = (self.born, self.expiry_seconds);
                Entry::<()>::Opened { name, born, expiry_seconds, unreleased: Vec::new() }.write(records);
            }
        }
    }

    /// PUBCOMP must wait for `records`: after it the client may use the id for another message.
    pub fn release(&mut self, packet_id: u16, records: &mut Records) {
        if self.is_saved() {
            let mut attributes = Vec::new();
            self.sign(2, packet_id, &mut attributes, records);
            state::write_release(&attributes, records);
        }
    }

    /// The filter must be valid.
    pub fn subscribe(&mut self, mut new: Subscription, retain_handling: RetainHandling) -> Granted {
        let broker = self.broker.clone();
        let state = &mut *broker.state.lock();
        let is_full = state.sessions.subscription_bytes + new.bytes() > broker.options.memory_bytes;
        let subscriptions = &mut state.sessions.get(self.key).subscriptions;
        let count = subscriptions.len();
        let old = subscriptions.iter_mut().find(|old| old.text == new.text);
        if old.is_none() && (is_full || count >= broker.options.max_subscriptions) {
            return Granted::QuotaExceeded;
        }
        let wants_retained = match retain_handling {
            RetainHandling::AtSubscribe => true,
            RetainHandling::AtSubscribeNew => old.is_none(),
            RetainHandling::NoAtSubscribe => false,
        };
        new.retained = (wants_retained && !new.is_shared()).then(|| (filter::prefix(&new.text).into(), state.head));
        self.has_no_local |= new.no_local;
        let granted = [Granted::GrantedQos0, Granted::GrantedQos1, Granted::GrantedQos2][usize::from(new.qos)];
        match old {
            Some(old) => {
                let retained = new.retained.or(old.retained.take());
                *old = Subscription { since: old.since, group: old.group, retained, ..new };
            }
            None => state.sessions.subscribe(self.key, Subscription { since: state.head, ..new }),
        }
        self.become_subscriber();
        self.save_first(state);
        granted
    }

    /// Whether there was such a subscription.
    pub fn unsubscribe(&mut self, text: &str) -> bool {
        let broker = self.broker.clone();
        let state = &mut *broker.state.lock();
        let existed = state.sessions.unsubscribe(self.key, text);
        if existed {
            self.save_first(state);
        }
        existed
    }

    /// Takes PUBACK, PUBREC or PUBCOMP.
    #[inline]
    pub fn answer(&mut self, first_byte: u8, packet_id: u16, is_refusal: bool) -> Result<(), Ending> {
        let subscriber = self.subscriber.as_mut().ok_or(Ending::Violation("a packet that answers nothing we sent"))?;
        subscriber.answers.push((first_byte, packet_id, is_refusal));
        Ok(())
    }

    /// Ready when the outbox may be written: a client must not hear of what a crash could undo.
    #[inline]
    pub fn poll_saved(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if let Some(save) = &mut self.save {
            ready!(save.as_mut().poll(context));
            self.save = None;
        }
        Poll::Ready(())
    }

    /// Puts the next messages in `outbox`, if it has sent the last. Returns whether to write it and call again.
    #[inline]
    pub fn deliver(
        &mut self,
        context: &mut Context<'_>,
        outbox: &mut Outbox,
        may_receive: &dyn Fn(&[u8]) -> bool,
    ) -> Result<bool, Ending> {
        let Some(subscriber) = &mut self.subscriber else { return Ok(false) };
        let is_busy = outbox.delivery_bytes > 0 || outbox.is_clogged();
        let arrival =
            if is_busy { subscriber.check_stall(context, &self.broker) } else { subscriber.poll_wait(context) }?;

        let broker = self.broker.clone();
        let state = &mut *broker.state.lock();
        let before = outbox.unsent.len();
        self.take_answers(state, &mut outbox.unsent);
        let Some(subscriber) = &mut self.subscriber else { return Ok(false) };
        let wanted_room = arrival.room;
        let (mut stop, mut outcome) = (Some(Stop::Full), Outcome::default());
        if !is_busy && subscriber.wait.is_none() {
            // Without credit a turn is small, so subscribers that do not read cannot stop those that do.
            let usual = || broker.output.try_acquire(TURN_BYTES).unwrap_or_default();
            subscriber.credit = if wanted_room > 0 { arrival.credit } else { usual() };
            let (own, room) = (arrival.chunk, subscriber.credit.bytes().max(wanted_room).max(FREE_BYTES));
            let (start, output) = (outbox.unsent.len(), &mut outbox.unsent);
            let (outgoing, now) = (&mut subscriber.outgoing, Time::now());
            let mut delivery = Delivery { outgoing, may_receive, output, limit: start + room, now, outcome };
            stop = delivery.run(state, self.key, own.as_deref()).err();
            outcome = delivery.outcome;
            outbox.delivery_bytes = outbox.unsent.len() - start;
            subscriber.credit.shrink_to(outbox.delivery_bytes);
        }

        let session = state.sessions.get(self.key);
        session.is_hungry = stop.is_none();
        session.waker = session.is_hungry.then(|| context.waker().clone());
        state.sessions.wake_groups(self.key);
        match stop {
            Some(Stop::Yield) => context.waker().wake_by_ref(),
            Some(Stop::Read(offsets)) => subscriber.wait_for(context, &broker, Some(offsets), wanted_room),
            Some(Stop::Room(bytes)) if outbox.delivery_bytes == 0 => subscriber.wait_for(context, &broker, None, bytes),
            _ => {}
        }
        self.report(state, &outcome);
        Ok(outbox.unsent.len() > before)
    }

    fn report(&mut self, state: &mut State, &Outcome { delivered, skipped, is_exact, .. }: &Outcome) {
        let counters = &self.broker.monitor.counters;
        counters.delivered.fetch_add(delivered, Relaxed);
        if skipped > 0 {
            counters.skipped.fetch_add(skipped, Relaxed);
            let client = self.client_id();
            tracing::warn!(client, skipped, "an MQTT subscriber fell behind what the log keeps, and skipped messages");
        }
        if is_exact {
            self.save_first(state);
        } else if delivered + skipped > 0 && self.is_saved() {
            state.changed.insert(self.key);
        }
    }

    fn take_answers(&mut self, state: &mut State, output: &mut Vec<u8>) {
        let Some(subscriber) = self.subscriber.as_mut().filter(|subscriber| !subscriber.answers.is_empty()) else {
            return;
        };
        let (window, before) = (&mut state.sessions.get(self.key).window, output.len());
        for (first_byte, packet_id, is_refusal) in mem::take(&mut subscriber.answers) {
            window.answer(first_byte, packet_id, is_refusal);
            if first_byte == PUBREC && !is_refusal {
                output.extend_from_slice(&frame::acknowledgement(PUBREL, packet_id));
            }
        }
        if output.len() > before {
            self.save_first(state);
        } else if self.is_saved() {
            state.changed.insert(self.key);
        }
    }

    fn set_expiry(&self, state: &mut State, seconds: u32) {
        let session = state.sessions.get(self.key);
        if seconds > 0 {
            state.changed.insert(self.key);
        } else if session.is_persistent() {
            state.ended.insert(session.name.clone(), session.born);
        }
        session.expiry_seconds = seconds;
    }

    fn save_first(&mut self, state: &mut State) {
        if self.is_saved() {
            state.changed.insert(self.key);
            self.save = Some(Box::pin(self.broker.next_save(state)));
        }
    }

    #[inline]
    fn is_saved(&self) -> bool {
        self.expiry_seconds > 0 && self.broker.is_durable()
    }

    fn become_subscriber(&mut self) {
        self.subscriber.get_or_insert_with(|| {
            let outgoing = Outgoing::new(self.wishes, self.broker.options.prefetch);
            Box::new(Subscriber { outgoing, answers: Vec::new(), wait: None, credit: Credit::default(), stall: None })
        });
    }
}

impl Subscriber {
    fn poll_wait(&mut self, context: &mut Context<'_>) -> Result<Arrival, Ending> {
        (self.credit, self.stall) = Default::default();
        let Some(Poll::Ready(arrival)) = self.wait.as_mut().map(|wait| wait.as_mut().poll(context)) else {
            return Ok(Arrival::default());
        };
        self.wait = None;
        arrival.map_err(Ending::Unreadable)
    }

    /// Also gives up any wait, whose turn would be held for as long as the client does not read.
    fn check_stall(&mut self, context: &mut Context<'_>, broker: &Broker) -> Result<Arrival, Ending> {
        self.wait = None;
        while self.credit.bytes() > 0
            && self.stall.get_or_insert_with(|| Box::pin(sleep(STALL_TIME))).as_mut().poll(context).is_ready()
        {
            if broker.output.available() < TURN_BYTES {
                return Err(Ending::NotReading(STALL_TIME));
            }
            self.stall = None;
        }
        Ok(Arrival::default())
    }

    /// Room comes first, so that a large message is not read back only to be pushed out again while it waits.
    fn wait_for(&mut self, context: &Context<'_>, broker: &Arc<Broker>, offsets: Option<Range<u64>>, room: usize) {
        let (broker, bytes) = (broker.clone(), (usize::from(self.outgoing.prefetch) << 10).clamp(64 << 10, 1 << 20));
        self.wait = Some(Box::pin(async move {
            let credit = if room > 0 { broker.output.acquire(room).await } else { Credit::default() };
            let Some(offsets) = offsets else { return Ok(Arrival { chunk: None, credit, room }) };
            Ok(Arrival { chunk: Some(broker.read(offsets, bytes).await?), credit, room })
        }));
        context.waker().wake_by_ref();
    }
}
