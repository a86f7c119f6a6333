//! Conformance suites and real services for tests and benchmarks.

pub mod instance;
pub mod ledger;
pub mod process;
pub mod publisher;
