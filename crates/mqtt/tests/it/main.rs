//! The listener on real sockets, in front of a log that the test controls.

mod access;
mod bad_input;
mod clients;
mod descriptors;
mod flow;
mod publishing;
mod restarts;
mod sessions;
mod site;
mod subscribing;
mod support;
mod websocket;
mod wire;
