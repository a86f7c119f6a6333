//! The listener on real sockets, in front of a log that the test controls.

mod bad_input;
mod clients;
mod descriptors;
mod flow;
mod publishing;
mod sessions;
mod support;
mod wire;
