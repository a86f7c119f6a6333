//! The decode stage as the engine sees it.

use std::sync::Arc;

use crate::{Readings, Record};

/// Makes one decoder for each worker.
pub type DecoderFactory = Arc<dyn Fn() -> Box<dyn Decoder> + Send + Sync>;

/// Pure: the result depends on the messages alone, never on the clock or on earlier calls. `&mut` is for caches.
pub trait Decoder: Send {
    /// Decodes `messages` in order, and stops after the one that takes the result past `max_bytes`.
    fn decode(&mut self, messages: &[Record<'_>], max_bytes: usize) -> Decoded;
}

#[derive(Debug, Default)]
pub struct Decoded {
    /// In arrival order. `Head::message` is an index into `messages`.
    pub readings: Readings,
    /// In arrival order, at most one for each message.
    pub rejections: Vec<Rejection>,
    /// How many messages were decoded; at least one, if there was one.
    pub messages: usize,
    /// Values that did not fit their declared type and were kept as `NAME_text`.
    pub mistyped: u64,
}

/// Why a message, or some parts of it, gave no readings. The engine turns it into a dead letter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    pub message: u32,
    /// `None` if no stream matched.
    pub stream: Option<Arc<str>>,
    pub reason: String,
    /// The elements of a split message that failed while others were kept. Empty if the whole message failed.
    pub parts: Vec<u32>,
}
