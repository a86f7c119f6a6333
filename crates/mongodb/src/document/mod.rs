//! A reading as a BSON document: `_id`, `time`, `device`, its values, and `_ns` if its time has a remainder below the
//! millisecond.
//!
//! What BSON lacks is kept exactly. An integer outside `i64` is a decimal if it has at most 34 digits. Any other
//! value with no BSON form is its JSON text in a binary of subtype 0x80.

mod decode;
mod encode;
mod insert;
mod names;

use bson::{DateTime, Document, doc, oid::ObjectId};
use ropeway_core::{BatchId, Time};

pub use self::{
    decode::PageBuilder,
    insert::{Insert, Inserts},
};

const JSON_SUBTYPE: u8 = 0x80;
const NANOS_PER_MILLI: i64 = 1_000_000;

pub fn date(time: Time) -> DateTime {
    DateTime::from_millis(time.millis())
}

/// What [`date`] leaves out.
pub fn nanos(time: Time) -> i32 {
    time.0.rem_euclid(NANOS_PER_MILLI) as i32
}

pub fn time(date: DateTime, nanos: i32) -> Time {
    Time(Time::from_millis(date.timestamp_millis()).0.saturating_add(nanos.into()))
}

/// Matches the ids of one batch.
pub fn id_filter(batch: BatchId) -> Document {
    let (first, last) = batch.ids().into_inner();
    doc! { "$gte": ObjectId::from_bytes(first.0), "$lte": ObjectId::from_bytes(last.0) }
}
