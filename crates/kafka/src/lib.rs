//! The Kafka log and the Kafka source.
//!
//! Both stand on a `ledger`: the topics of one cluster, where each partition ends and how far each reader has finished,
//! which a `survey` thread keeps fresh with batched requests. A `reader` fetches only where the ledger shows records
//! waiting, so an idle partition costs it nothing. A `writer` for each source appends in rounds and keeps its topics
//! within `max_size`. The mirror is a reader on one cluster feeding a log.

mod admin;
mod cluster;
mod fetcher;
mod ffi;
mod ledger;
mod log;
mod mirror;
mod pattern;
mod probe;
mod reader;
mod start;
mod survey;
mod wire;
mod worker;
mod writer;

pub use cluster::{Cluster, ClusterConfig, Compression, Mechanism, Secret};
pub use log::{KafkaLog, KafkaLogOptions, MirroredTopics};
pub use mirror::{Destination, Mirror, MirrorOptions};
pub use pattern::{Rename, TopicPattern, check_name};
pub use probe::{Probe, probe};
pub use start::Start;

/// A fault in the settings or an outage, worded for the operator and free of secrets.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

impl From<rdkafka::error::KafkaError> for Error {
    fn from(error: rdkafka::error::KafkaError) -> Self {
        Self(match error {
            // Its own wording includes the value, which may be a password.
            rdkafka::error::KafkaError::ClientConfig(_, reason, key, value) => {
                format!("the client property `{key}` is refused: {}", reason.replace(&format!("\"{value}\""), "given"))
            }
            other => other.to_string(),
        })
    }
}

type Result<T> = std::result::Result<T, Error>;
