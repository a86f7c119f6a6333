//! The writing half of a connection: batches go to the log, and their acknowledgements to the client, in order.

use std::{
    collections::VecDeque,
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use foldhash::HashSet;
use ropeway_core::{
    Credit, Credits, Records,
    log::{Intake, LogError, Receipt},
};
use tokio::io::AsyncWrite;

use crate::{budget::Turn, protocol::Batch};

/// Charged for each append, so that credits also bound the bookkeeping of tiny ones.
const APPEND_OVERHEAD_BYTES: usize = 256;

/// A client that leaves this much unread, beyond what the kernel holds, is not read either.
const MAX_UNSENT_BYTES: usize = 4 * 1024;

#[derive(Default)]
pub(crate) struct Outbox {
    /// A batch that has no credit yet. Nothing more is read meanwhile.
    waiting: Option<(Batch, Turn)>,
    flights: VecDeque<Flight>,
    flight_bytes: usize,
    /// Once an append has failed nothing later is acknowledged, so the client resends in order.
    failure: Option<LogError>,
    /// Ready for the socket.
    pub unsent: Vec<u8>,
    /// How much of that is messages for a subscriber.
    pub delivery_bytes: usize,
    /// QoS 1 messages that wait for the log.
    pub unanswered: usize,
}

/// A batch that the log has and the client has not heard about.
struct Flight {
    receipt: Option<Receipt>,
    bytes: usize,
    acknowledgements: Vec<u8>,
    at_least_once: usize,
    exactly_once: Vec<u16>,
}

impl Outbox {
    pub fn submit(&mut self, batch: Batch, credits: &Credits, intake: &dyn Intake) {
        if batch.records.is_empty() {
            if !batch.acknowledgements.is_empty() {
                self.launch(batch, Credit::default(), intake);
            }
        } else if let Some(credit) = credits.try_acquire(charge(&batch)) {
            self.launch(batch, credit, intake);
        } else {
            let (credits, bytes) = (credits.clone(), charge(&batch));
            self.waiting = Some((batch, Box::pin(async move { credits.acquire(bytes).await })));
        }
    }

    /// Ready when every batch submitted is with the log.
    pub fn poll_submitted(&mut self, context: &mut Context<'_>, intake: &dyn Intake) -> Poll<()> {
        if let Some((batch, turn)) = &mut self.waiting {
            let credit = ready!(turn.as_mut().poll(context));
            let batch = mem::take(batch);
            self.waiting = None;
            self.launch(batch, credit, intake);
        }
        Poll::Ready(())
    }

    /// Ready when the log has answered for every batch that it has. The QoS 2 ids of a refused batch leave
    /// `unreleased`: their resends must not pass for duplicates.
    pub fn poll_receipts(&mut self, context: &mut Context<'_>, unreleased: &mut HashSet<u16>) -> Poll<()> {
        while let Some(flight) = self.flights.front_mut() {
            if let Some(receipt) = &mut flight.receipt
                && let Err(error) = ready!(Pin::new(receipt).poll(context))
            {
                flight.exactly_once.iter().for_each(|packet_id| _ = unreleased.remove(packet_id));
                self.failure.get_or_insert(error);
            }
            if self.failure.is_none() {
                self.unsent.append(&mut flight.acknowledgements);
            }
            self.flight_bytes -= flight.bytes;
            self.unanswered -= flight.at_least_once;
            self.flights.pop_front();
        }
        self.flights.shrink_to(4);
        Poll::Ready(())
    }

    /// Ready when nothing is left to send. A failed write only discards the replies: the socket may still hold
    /// messages that arrived before the client left, and reading will find the end.
    pub fn poll_write(&mut self, context: &mut Context<'_>, stream: &mut (impl AsyncWrite + Unpin)) -> Poll<()> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut *stream).poll_write(context, &self.unsent)) {
                Ok(written) if 0 < written && written < self.unsent.len() => {
                    self.unsent.drain(..written);
                    self.delivery_bytes = self.delivery_bytes.saturating_sub(written);
                }
                _ => (self.unsent, self.delivery_bytes) = Default::default(),
            }
        }
        Pin::new(stream).poll_flush(context).map(drop)
    }

    pub fn flight_bytes(&self) -> usize {
        self.flight_bytes
    }

    pub fn is_clogged(&self) -> bool {
        self.unsent.len() >= MAX_UNSENT_BYTES + self.delivery_bytes
    }

    pub fn failure(&self) -> Option<&LogError> {
        self.failure.as_ref()
    }

    fn launch(&mut self, batch: Batch, credit: Credit, intake: &dyn Intake) {
        let bytes = charge(&batch);
        let Batch { records, acknowledgements, at_least_once, exactly_once, .. } = batch;
        self.unanswered += at_least_once;
        let receipt = (!records.is_empty()).then(|| intake.append(records, credit));
        self.flight_bytes += bytes;
        self.flights.push_back(Flight { receipt, bytes, acknowledgements, at_least_once, exactly_once });
    }
}

/// Appends what no client waits to hear about.
pub(crate) async fn append(records: Records, credits: &Credits, intake: &dyn Intake) -> Receipt {
    let credit = credits.acquire(records.as_bytes().len() + APPEND_OVERHEAD_BYTES).await;
    intake.append(records, credit)
}

fn charge(batch: &Batch) -> usize {
    batch.records.as_bytes().len() + batch.acknowledgements.len() + APPEND_OVERHEAD_BYTES
}
