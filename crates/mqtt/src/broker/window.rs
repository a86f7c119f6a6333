//! Messages sent at QoS 1 or 2 that a subscriber has not finished with. It holds their offsets, never their bytes.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::session::Key;
use crate::frame::{PUBACK, PUBCOMP, PUBREC};

const PACKET_IDS: usize = u16::MAX as usize;

/// Packet ids are given in order, so an id is a position.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Window {
    flights: VecDeque<Flight>,
    /// The first flight's packet id, less one.
    first: usize,
    /// The flights before this one have been sent on the present connection.
    #[serde(skip)]
    resent: usize,
    /// How many of those are unfinished.
    #[serde(skip)]
    open: usize,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Flight {
    pub offset: u64,
    /// The first byte of the packet that comes next from the client, or `None` once it is finished.
    pub awaits: Option<u8>,
    pub retain: bool,
    /// The shared subscription that it came from.
    #[serde(skip)]
    pub group: Option<Key>,
}

impl Window {
    /// The next packet id, unless `prefetch` messages are unfinished.
    #[inline]
    pub fn next_id(&self, prefetch: u16) -> Option<u16> {
        (self.open < prefetch.into() && self.flights.len() < PACKET_IDS).then(|| self.id(self.flights.len()))
    }

    /// Only once nothing is left to resend.
    #[inline]
    pub fn push(&mut self, flight: Flight) {
        self.flights.push_back(flight);
        (self.resent, self.open) = (self.resent + 1, self.open + 1);
    }

    /// Takes PUBACK, PUBREC or PUBCOMP. One that answers nothing is ignored: our crash can leave a client ahead of us.
    #[inline]
    pub fn answer(&mut self, first_byte: u8, packet_id: u16, is_refusal: bool) {
        let at = (usize::from(packet_id) + PACKET_IDS - 1 - self.first) % PACKET_IDS;
        match self.flights.get_mut(at).filter(|flight| flight.awaits == Some(first_byte)) {
            Some(flight) if first_byte == PUBREC && !is_refusal => flight.awaits = Some(PUBCOMP),
            Some(_) => self.finish(at),
            None => {}
        }
    }

    pub fn rewind(&mut self) {
        (self.resent, self.open) = (0, 0);
        self.flights.shrink_to_fit();
    }

    /// The next flight of an earlier connection, its packet id, and whether there is room for it.
    pub fn next_resend(&mut self, prefetch: u16) -> Option<(Flight, u16, bool)> {
        self.resent += self.flights.range(self.resent..).take_while(|flight| flight.awaits.is_none()).count();
        Some((*self.flights.get(self.resent)?, self.id(self.resent), self.open < prefetch.into()))
    }

    /// Passes the flight that [`Window::next_resend`] gave.
    pub fn pass(&mut self, was_sent: bool) {
        (self.resent, self.open) = (self.resent + 1, self.open + 1);
        if !was_sent {
            self.finish(self.resent - 1);
        }
    }

    /// The groups and offsets of QoS 1 messages that another member can be given, last first.
    pub fn shared(&self) -> impl Iterator<Item = (Key, u64)> {
        let unanswered = self.flights.iter().rev().filter(|flight| flight.awaits == Some(PUBACK));
        unanswered.filter_map(|flight| Some((flight.group?, flight.offset)))
    }

    pub fn bytes(&self) -> usize {
        self.flights.capacity() * size_of::<Flight>()
    }

    #[inline]
    fn finish(&mut self, at: usize) {
        self.flights[at].awaits = None;
        self.open -= usize::from(at < self.resent);
        while self.flights.pop_front_if(|flight| flight.awaits.is_none()).is_some() {
            (self.first, self.resent) = ((self.first + 1) % PACKET_IDS, self.resent.saturating_sub(1));
        }
    }

    #[inline]
    fn id(&self, at: usize) -> u16 {
        ((self.first + at) % PACKET_IDS + 1) as u16
    }
}
