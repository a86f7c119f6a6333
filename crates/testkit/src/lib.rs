//! Conformance suites and real services for tests and benchmarks.

pub mod instance;
pub mod process;
