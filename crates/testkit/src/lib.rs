//! Conformance suites and real services for tests and benchmarks.

pub mod instance;
#[cfg(feature = "kafka")]
pub mod kafka;
pub mod ledger;
pub mod log_conformance;
pub mod mongodb;
pub mod overload;
pub mod packets;
pub mod process;
pub mod publisher;
pub mod store_conformance;
