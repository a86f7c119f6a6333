//! What a subscriber is sent next: unfinished messages, its own backlog and retained ones, and its share of its groups'.

use std::ops::Range;

use ropeway_core::{Attribute, Protocol, Record, RecordKind, Time};

use super::{
    filter,
    outgoing::{Header, Outgoing},
    passages::{Chunk, Passages},
    retained::Retained,
    session::{Key, Session, Sessions, Subscription},
    state::State,
    window::{Flight, Window},
};
use crate::frame::{self, PUBACK, PUBCOMP, PUBREC, PUBREL};

/// Comparisons of a topic with a filter in one turn, which holds the lock that intake needs.
const WORK: usize = 16 * 1024;

/// Why no more was sent.
#[derive(Debug)]
pub(super) enum Stop {
    /// The subscriber has to acknowledge, or to read, first.
    Full,
    /// Others go first.
    Yield,
    /// These offsets have to be read from the log.
    Read(Range<u64>),
    /// The next message needs this much room.
    Room(usize),
}

/// One turn of one subscriber.
pub(super) struct Delivery<'a> {
    pub outgoing: &'a mut Outgoing,
    pub may_receive: &'a dyn Fn(&[u8]) -> bool,
    pub output: &'a mut Vec<u8>,
    /// The length that `output` may reach.
    pub limit: usize,
    pub now: Time,
    pub outcome: Outcome,
}

#[derive(Default)]
pub(super) struct Outcome {
    pub delivered: u64,
    pub skipped: u64,
    /// A QoS 2 message has been given a packet id.
    pub is_exact: bool,
    work: usize,
    subscription_ids: Vec<u32>,
}

impl Delivery<'_> {
    /// `Ok` if nothing is left to send.
    pub fn run(&mut self, state: &mut State, key: Key, own: Option<&Chunk>) -> Result<(), Stop> {
        let State { sessions, retained, recent, reread, changed, head, .. } = state;
        let passages = Passages { recent, reread, own };
        let session = sessions.get(key);
        self.resend(session, retained, &passages, *head)?;
        let Session { name, subscriptions, backlog, window, .. } = session;
        // Retained messages take the place in the backlog at which they were asked for, or they would overtake older ones.
        let place = |subscription: &Subscription| subscription.retained.as_ref().map(|&(_, before)| before);
        loop {
            let (next_place, mut skipped) = (subscriptions.iter().filter_map(place).min(), 0);
            let drained = backlog.drain(&passages, next_place.unwrap_or(u64::MAX), &mut skipped, |record| {
                let own = subscriptions.iter().filter(|own| own.group.is_none() && own.since <= record.offset.0);
                self.spend(subscriptions.len())?;
                self.offer(record, &name.text, own.map(|own| (own.text.as_str(), own)), window)
            });
            self.outcome.skipped += skipped;
            drained?;
            if next_place.is_none() {
                break;
            }
            let mut due = subscriptions.iter_mut().filter(|subscription| place(subscription) == next_place);
            due.try_for_each(|subscription| self.send_retained(subscription, window, retained))?;
            self.spend(subscriptions.len())?;
        }
        let shared = Vec::from_iter(subscriptions.iter().filter(|shared| shared.group.is_some()).cloned());
        for subscription in &shared {
            if let Some(group) = subscription.group.filter(|&group| sessions.turn(group, Some(key)) == Some(key)) {
                changed.insert(group);
                self.take_share(sessions, [key, group], subscription, &passages)?;
            }
        }
        Ok(())
    }

    fn resend(
        &mut self,
        session: &mut Session,
        retained: &Retained,
        passages: &Passages<'_>,
        head: u64,
    ) -> Result<(), Stop> {
        while let Some((flight, packet_id, has_room)) = session.window.next_resend(self.outgoing.prefetch) {
            let Flight { offset, awaits, retain, .. } = flight;
            if !has_room {
                return Err(Stop::Full);
            }
            self.spend(session.subscriptions.len())?;
            let was_sent = if awaits == Some(PUBCOMP) {
                self.output.extend_from_slice(&frame::acknowledgement(PUBREL, packet_id));
                true
            } else if let Some(record) = match retained.at(offset) {
                Some(record) => Some(record),
                None => passages.find(offset..head.max(offset + 1))?.records_from(offset).next(),
            }
            .filter(|record| record.offset.0 == offset)
            {
                let is_match = |own: &&Subscription| filter::matches(own.filter().as_bytes(), record.topic);
                let ids = Vec::from_iter(session.subscriptions.iter().filter(is_match).filter_map(|own| own.id));
                let qos = if awaits == Some(PUBACK) { 1 } else { 2 };
                let header = Header { qos, retain, is_resend: true, packet_id, subscription_ids: &ids };
                (self.may_receive)(record.topic)
                    && self.outgoing.write(&record, header, self.now, self.output, self.limit)?
            } else {
                self.outcome.skipped += 1;
                false
            };
            session.window.pass(was_sent);
        }
        Ok(())
    }

    fn send_retained(&mut self, to: &mut Subscription, window: &mut Window, retained: &Retained) -> Result<(), Stop> {
        let Some((from, before)) = to.retained.take() else { return Ok(()) };
        let prefix = filter::prefix(&to.text).as_bytes();
        for record in retained.starting_at(from.as_bytes()).take_while(|record| record.topic.starts_with(prefix)) {
            let is_due = record.offset.0 < before && filter::matches(to.text.as_bytes(), record.topic);
            self.outcome.subscription_ids.clear();
            self.outcome.subscription_ids.extend(to.id);
            let spent = self.spend(4);
            let send = |()| if is_due { self.send(&record, to.qos, true, None, window) } else { Ok(()) };
            if let Err(stop) = spent.and_then(send) {
                to.retained = Some((String::from_utf8_lossy(record.topic).into_owned(), before));
                return Err(stop);
            }
        }
        Ok(())
    }

    /// Takes an even part of what the group has, and goes to the back of its line.
    fn take_share(
        &mut self,
        sessions: &mut Sessions,
        [key, group]: [Key; 2],
        subscription: &Subscription,
        passages: &Passages<'_>,
    ) -> Result<(), Stop> {
        let [Some(member), Some(group)] = sessions.by_key.get_disjoint_mut([&key, &group]) else { return Ok(()) };
        let before = self.outcome.delivered;
        let share = (group.backlog.matches() / group.members.len() as u64).max(1);
        let (filter, mut skipped) = (subscription.filter(), 0);
        let drained = group.backlog.drain(passages, u64::MAX, &mut skipped, |record| {
            if self.outcome.delivered - before >= share {
                return Err(Stop::Yield);
            }
            self.spend(1)?;
            self.offer(record, "", [(filter, subscription)].into_iter(), &mut member.window)
        });
        self.outcome.skipped += skipped;
        if self.outcome.delivered > before {
            group.members.retain(|&member| member != key);
            group.members.push_back(key);
        }
        drained
    }

    /// Sends `record` once, at the highest QoS of the subscriptions that match it, and returns their number.
    #[inline]
    fn offer<'s>(
        &mut self,
        record: &Record<'_>,
        client: &str,
        subscriptions: impl Iterator<Item = (&'s str, &'s Subscription)>,
        window: &mut Window,
    ) -> Result<u64, Stop> {
        if record.kind != RecordKind::Message || record.protocol != Protocol::Mqtt {
            return Ok(0);
        }
        let (mut matches, mut qos, mut retain, mut group) = (0, None, false, None);
        self.outcome.subscription_ids.clear();
        for (_, subscription) in subscriptions.filter(|(filter, _)| filter::matches(filter.as_bytes(), record.topic)) {
            matches += 1;
            if !(subscription.no_local && { record.attributes }.any(|found| found == Attribute::Client(client))) {
                (qos, group) = (qos.max(Some(subscription.qos)), subscription.group);
                retain |= subscription.retain_as_published && record.retain;
                self.outcome.subscription_ids.extend(subscription.id);
            }
        }
        qos.map_or(Ok(()), |qos| self.send(record, qos, retain, group, window)).map(|()| matches)
    }

    #[inline]
    fn send(
        &mut self,
        record: &Record<'_>,
        max_qos: u8,
        retain: bool,
        group: Option<Key>,
        window: &mut Window,
    ) -> Result<(), Stop> {
        let qos = record.qos.min(max_qos);
        let packet_id = if qos == 0 { 0 } else { window.next_id(self.outgoing.prefetch).ok_or(Stop::Full)? };
        let header =
            Header { qos, retain, is_resend: false, packet_id, subscription_ids: &self.outcome.subscription_ids };
        if (self.may_receive)(record.topic) && self.outgoing.write(record, header, self.now, self.output, self.limit)? {
            self.outcome.delivered += 1;
            self.outcome.is_exact |= qos == 2;
            if qos > 0 {
                let awaits = Some(if qos == 1 { PUBACK } else { PUBREC });
                window.push(Flight { offset: record.offset.0, awaits, retain, group });
            }
        }
        Ok(())
    }

    #[inline]
    fn spend(&mut self, work: usize) -> Result<(), Stop> {
        let is_spent = self.outcome.work >= WORK;
        self.outcome.work += work.max(1);
        if is_spent { Err(Stop::Yield) } else { Ok(()) }
    }
}
