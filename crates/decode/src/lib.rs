//! Messages to readings, without I/O or a clock.
//!
//! [`Streams`] is the compiled config. For each message a decoder asks the `router` for a stream, and that stream's
//! format (`json`) hands fields to the `builder`, which applies all that formats share: `time`, `template`s, `names`
//! and the `rules` that choose, rename and type fields.

mod builder;
mod collection;
mod config;
mod decoder;
mod explain;
mod field;
mod json;
mod names;
mod pattern;
mod router;
mod rules;
mod stream;
mod streams;
mod template;
mod time;
mod topic;

pub use config::{FieldConfig, FieldType, PairsConfig, StreamConfig, TimeConfig};
pub use streams::{StreamError, Streams};
pub use topic::TopicFilter;
