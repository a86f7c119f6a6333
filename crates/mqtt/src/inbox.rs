//! The reading half of a connection. Reads land in a buffer of the thread's, so an idle connection holds none.

use std::{
    cell::RefCell,
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use ropeway_core::Credit;
use tokio::{
    io::{AsyncRead, ReadBuf},
    time::Instant,
};

use crate::{
    budget::{Budgets, FREE_BYTES, MAX_READ_BYTES, READ_CHARGE, Turn},
    ending::Ending,
    frame::Frame,
};

/// While buffers are short, a large packet must grow by this much in this time.
const PROGRESS_BYTES: usize = 16 * 1024;
const PROGRESS_TIME: Duration = Duration::from_secs(5);

thread_local! {
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; MAX_READ_BYTES].into());
}

pub(crate) struct Inbox {
    /// Read and not yet taken: usually nothing, or the start of one packet.
    held: Vec<u8>,
    /// Covers `held`, and what was last taken until [`Inbox::settle`].
    credit: Credit,
    large: Large,
    pub heard: Instant,
}

/// The state of an unfinished packet of more than [`FREE_BYTES`].
enum Large {
    None,
    Waiting(Turn),
    Arriving { bytes: usize, checked_bytes: usize, due: Instant },
}

impl Inbox {
    pub fn new() -> Self {
        Self { held: Vec::new(), credit: Credit::default(), large: Large::None, heard: Instant::now() }
    }

    /// Calls `take` with input that starts with a whole packet; it advances the slice past what it uses. `check` sees
    /// that packet's fixed header before any room is made for the rest.
    pub fn poll_packets<T>(
        &mut self,
        context: &mut Context<'_>,
        stream: &mut (impl AsyncRead + Unpin),
        budgets: &Budgets,
        check: impl Fn(Frame) -> Result<(), Ending>,
        take: impl FnOnce(&mut &[u8]) -> Result<T, Ending>,
    ) -> Poll<Result<T, Ending>> {
        let first_packet_bytes = |input: &[u8]| match Frame::peek(input)? {
            Some(frame) => check(frame).map(|()| frame.bytes),
            None => Ok(input.len() + 1),
        };
        SCRATCH.with_borrow_mut(|scratch| {
            loop {
                let packet_bytes = first_packet_bytes(&self.held)?;
                if packet_bytes <= self.held.len() {
                    let held = mem::take(&mut self.held);
                    return Poll::Ready(self.hand_over(&held, take));
                }
                let fresh = if packet_bytes > FREE_BYTES {
                    ready!(self.poll_room(context, budgets, packet_bytes));
                    let missing = (packet_bytes - self.held.len()).min(scratch.len());
                    ready!(poll_read(context, stream, &mut scratch[..missing]))?
                } else {
                    self.credit = Credit::default();
                    let credit = budgets.reads.try_acquire(READ_CHARGE * budgets.read_bytes);
                    let allowed = if credit.is_some() { budgets.read_bytes } else { FREE_BYTES };
                    let fresh = ready!(poll_read(context, stream, &mut scratch[..allowed]))?;
                    self.credit = credit.unwrap_or_default();
                    self.credit.shrink_to(READ_CHARGE * (self.held.len() + fresh.len()));
                    fresh
                };
                self.heard = Instant::now();
                if self.held.is_empty() && first_packet_bytes(fresh)? <= fresh.len() {
                    return Poll::Ready(self.hand_over(fresh, take));
                }
                self.held.extend_from_slice(fresh);
                if let Large::Arriving { checked_bytes, due, .. } = &mut self.large
                    && self.held.len() >= *checked_bytes + PROGRESS_BYTES
                {
                    (*checked_bytes, *due) = (self.held.len(), self.heard + PROGRESS_TIME);
                }
            }
        })
    }

    /// What was taken is now covered by other credit.
    pub fn settle(&mut self) {
        if matches!(self.large, Large::None) {
            self.credit.shrink_to(READ_CHARGE * self.held.len());
        }
    }

    pub fn is_waiting_for_room(&self) -> bool {
        matches!(self.large, Large::Waiting(_))
    }

    /// When to call [`Inbox::check_progress`].
    pub fn progress_due(&self) -> Option<Instant> {
        if let Large::Arriving { due, .. } = self.large { Some(due) } else { None }
    }

    /// A slow link may take as long as it likes over a packet, unless others need the room.
    pub fn check_progress(&mut self, now: Instant, budgets: &Budgets) -> Result<(), Ending> {
        if let Large::Arriving { bytes, due, .. } = &mut self.large
            && *due <= now
        {
            if budgets.are_buffers_short() {
                return Err(Ending::Stalled { received: self.held.len(), bytes: *bytes });
            }
            *due = now + PROGRESS_TIME / 5;
        }
        Ok(())
    }

    /// Gives up on whatever has not been taken.
    pub fn abandon(&mut self) {
        self.held = Vec::new();
        if !matches!(mem::replace(&mut self.large, Large::None), Large::None) {
            self.settle();
        }
    }

    fn hand_over<T>(&mut self, mut input: &[u8], take: impl FnOnce(&mut &[u8]) -> T) -> T {
        let taken = take(&mut input);
        self.held = input.to_vec();
        self.large = Large::None;
        taken
    }

    /// Room is taken for the whole packet at once: senders that each held half of theirs could deadlock.
    fn poll_room(&mut self, context: &mut Context<'_>, budgets: &Budgets, bytes: usize) -> Poll<()> {
        self.credit = loop {
            match &mut self.large {
                Large::Arriving { .. } => return Poll::Ready(()),
                Large::Waiting(turn) => break ready!(turn.as_mut().poll(context)),
                Large::None => {
                    match (bytes <= budgets.read_bytes).then(|| budgets.reads.try_acquire(bytes)).flatten() {
                        Some(credit) => break credit,
                        None => self.large = Large::Waiting(budgets.queue_for_packet(bytes)),
                    }
                }
            }
        };
        self.held.reserve_exact(bytes - self.held.len());
        self.heard = Instant::now();
        self.large = Large::Arriving { bytes, checked_bytes: self.held.len(), due: self.heard + PROGRESS_TIME };
        Poll::Ready(())
    }
}

/// Reads and drops input until the client closes.
pub(crate) fn poll_discard(context: &mut Context<'_>, stream: &mut (impl AsyncRead + Unpin)) -> Poll<()> {
    SCRATCH.with_borrow_mut(|scratch| {
        while ready!(poll_read(context, stream, scratch)).is_ok() {}
        Poll::Ready(())
    })
}

fn poll_read<'a>(
    context: &mut Context<'_>,
    stream: &mut (impl AsyncRead + Unpin),
    buffer: &'a mut [u8],
) -> Poll<Result<&'a [u8], Ending>> {
    let mut unfilled = ReadBuf::new(buffer);
    ready!(Pin::new(stream).poll_read(context, &mut unfilled))?;
    let bytes = unfilled.filled().len();
    Poll::Ready(if bytes == 0 { Err(Ending::Closed) } else { Ok(&buffer[..bytes]) })
}
