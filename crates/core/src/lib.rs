//! Vocabulary, traits and credits. No I/O: every other crate points here, and this one points at none of them.

mod attribute;
mod credit;
mod decoder;
mod id;
mod interner;
mod period;
mod reading;
mod record;
mod time;

pub mod flow;
pub mod log;
pub mod status;
pub mod store;

pub use attribute::{Attribute, Attributes, Origin};
pub use credit::{Credit, Credits};
pub use decoder::{Decoded, Decoder, DecoderFactory, Rejection};
pub use id::{BatchId, Id};
pub use interner::Interner;
pub use period::{Collection, PeriodLength};
pub use reading::{Head, Reading, Readings, Value};
pub use record::{Offset, Protocol, Record, RecordIter, RecordKind, Records};
pub use time::{Span, Time};
