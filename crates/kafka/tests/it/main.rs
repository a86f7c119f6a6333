//! Against a real broker. What needs a store or a killed process is tested through the binary, in `crates/ropeway`.

mod conformance;
mod in_place;
mod mirror;
mod security;
mod support;
mod writing;
