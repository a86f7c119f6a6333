//! The MQTT listener, and a publisher with the standard load for simulations and benchmarks.
//!
//! `frame`, `publish`, `handshake` and `protocol` decide what bytes mean and touch no socket. `inbox`, `outbox` and
//! `connection` move the bytes, within the limits of `budget`. `broker` keeps sessions and serves subscribers.

mod access;
mod broker;
mod budget;
mod claim;
mod connection;
mod ending;
mod frame;
mod handshake;
mod inbox;
mod listener;
mod outbox;
mod protocol;
mod publish;
mod subscribe;
mod tls;
mod users;
mod websocket;

pub mod load;
pub mod publisher;

pub use access::{Policy, Rule, RuleFilter};
pub use broker::BrokerOptions;
pub use listener::{Listener, ListenerOptions};
pub use tls::{Tls, TlsError};
pub use users::{UserList, Users};
