//! The MQTT listener, and a publisher with the standard load for simulations and benchmarks.
//!
//! `frame`, `publish`, `handshake` and `protocol` decide what bytes mean and touch no socket. `inbox`, `outbox` and
//! `connection` move the bytes, within the limits of `budget`.

mod budget;
mod connection;
mod ending;
mod frame;
mod handshake;
mod inbox;
mod listener;
mod outbox;
mod protocol;
mod publish;
mod session;

pub mod load;
pub mod publisher;

pub use listener::{Listener, ListenerOptions};
