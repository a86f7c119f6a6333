//! How to reach a cluster, and the librdkafka settings that every client of it starts from.

use std::{collections::BTreeMap, fmt, path::PathBuf, sync::Arc};

use rdkafka::{ClientConfig, ClientContext, config::RDKafkaLogLevel, consumer::ConsumerContext, error::KafkaError};
use serde::Deserialize;

use crate::{Error, Result};

/// Properties that the promises rest on, under each of librdkafka's names for them.
const RESERVED: &[&str] = &[
    "acks",
    "request.required.acks",
    "allow.auto.create.topics",
    "auto.commit.enable",
    "auto.offset.reset",
    "bootstrap.servers",
    "metadata.broker.list",
    "delivery.report.only.error",
    "delivery.timeout.ms",
    "message.timeout.ms",
    "enable.auto.commit",
    "enable.auto.offset.store",
    "enable.gapless.guarantee",
    "enable.idempotence",
    "enable.partition.eof",
    "group.id",
    "isolation.level",
    "partition.assignment.strategy",
    "partitioner",
    "retries",
    "message.send.max.retries",
    "statistics.interval.ms",
    "transactional.id",
];

const FOR_MEMBERS: [&str; 5] =
    ["group.protocol", "group.remote.assignor", "group.instance.id", "max.poll.interval.ms", "session.timeout.ms"];

/// One `[kafka.NAME]` table.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClusterConfig {
    pub brokers: Vec<String>,
    /// Implied by any of the three files.
    pub tls: Option<bool>,
    pub ca_file: Option<PathBuf>,
    pub certificate_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub sasl: Option<Mechanism>,
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub compression: Compression,
    /// Passed to librdkafka. Any of them may be a secret.
    pub properties: BTreeMap<String, Secret>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Mechanism {
    #[serde(rename = "plain")]
    Plain,
    #[serde(rename = "scram-sha-256")]
    ScramSha256,
    #[serde(rename = "scram-sha-512")]
    ScramSha512,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    None,
    Gzip,
    Snappy,
    #[default]
    Lz4,
    Zstd,
}

/// Text that `Debug` does not show. A number or a boolean in the file is taken as its text.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(from = "Scalar")]
pub struct Secret(pub String);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text, a number or a boolean; put a property's name in quotes if it has dots")]
enum Scalar {
    Text(String),
    Number(i64),
    Boolean(bool),
}

impl From<Scalar> for Secret {
    fn from(scalar: Scalar) -> Self {
        Self(match scalar {
            Scalar::Text(text) => text,
            Scalar::Number(number) => number.to_string(),
            Scalar::Boolean(boolean) => boolean.to_string(),
        })
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

/// A named cluster whose settings have been checked. Making one does not connect.
#[derive(Clone, Debug)]
pub struct Cluster {
    name: Arc<str>,
    config: Arc<ClusterConfig>,
}

impl Cluster {
    pub fn new(name: &str, config: ClusterConfig) -> Result<Self> {
        config.check().map_err(Error)?;
        let cluster = Self { name: name.into(), config: Arc::new(config) };
        cluster.client(&[]).create_native_config()?;
        Ok(cluster)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the two list a broker in common, and so are one cluster under two names.
    pub fn shares_brokers_with(&self, other: &Self) -> bool {
        self.config.brokers.iter().any(|broker| other.config.brokers.contains(broker))
    }

    pub(crate) fn sends_password_in_clear(&self) -> bool {
        self.config.sasl == Some(Mechanism::Plain) && !self.config.uses_tls()
    }

    pub(crate) fn property(&self, key: &str) -> Option<&str> {
        self.config.properties.get(key).map(|value| &*value.0)
    }

    /// The settings for a client: the common ones, then `settings`, then the user's own properties.
    pub(crate) fn client(&self, settings: &[(&str, &str)]) -> ClientConfig {
        let config = &*self.config;
        let mut client = ClientConfig::new();
        let protocol = match (config.sasl.is_some(), config.uses_tls()) {
            (false, false) => "plaintext",
            (false, true) => "ssl",
            (true, false) => "sasl_plaintext",
            (true, true) => "sasl_ssl",
        };
        client
            .set_log_level(RDKafkaLogLevel::Error)
            // Also while the client is being made, when it warns of each property that is meant for another kind.
            .set("log_level", "3")
            .set("bootstrap.servers", config.brokers.join(","))
            .set("client.id", "ropeway")
            .set("security.protocol", protocol)
            .set("allow.auto.create.topics", "false")
            .set("socket.keepalive.enable", "true")
            .set("socket.nagle.disable", "true")
            .set("reconnect.backoff.max.ms", "2000")
            .set("enable.metrics.push", "false");
        let files = [
            ("ssl.ca.location", &config.ca_file),
            ("ssl.certificate.location", &config.certificate_file),
            ("ssl.key.location", &config.key_file),
        ];
        for (key, path) in files {
            if let Some(path) = path {
                client.set(key, path.to_string_lossy());
            }
        }
        if let (Some(mechanism), Some(username), Some(password)) = (config.sasl, &config.username, &config.password) {
            let mechanism = match mechanism {
                Mechanism::Plain => "PLAIN",
                Mechanism::ScramSha256 => "SCRAM-SHA-256",
                Mechanism::ScramSha512 => "SCRAM-SHA-512",
            };
            client.set("sasl.mechanism", mechanism).set("sasl.username", username).set("sasl.password", &password.0);
        }
        let own = config.properties.iter().map(|(key, value)| (&**key, &*value.0));
        for (key, value) in settings.iter().copied().chain(own) {
            client.set(key, value);
        }
        client
    }

    /// The settings for a consumer that names a group but never joins it.
    pub(crate) fn lone_consumer(&self, group: &str, settings: &[(&str, &str)]) -> ClientConfig {
        let mut client = self.client(&[&[("group.id", group), ("enable.auto.commit", "false")], settings].concat());
        for key in FOR_MEMBERS {
            client.remove(key);
        }
        silenced(client)
    }

    pub(crate) fn compression(&self) -> &'static str {
        match self.config.compression {
            Compression::None => "none",
            Compression::Gzip => "gzip",
            Compression::Snappy => "snappy",
            Compression::Lz4 => "lz4",
            Compression::Zstd => "zstd",
        }
    }
}

/// For a client whose log nobody reads, and would queue up.
pub fn silenced(mut client: ClientConfig) -> ClientConfig {
    client.remove("debug").set("log_level", "0").set_log_level(RDKafkaLogLevel::Emerg);
    client
}

/// For a client whose failures the survey's alarm tells of, once rather than at every attempt.
pub struct Quiet;

impl ClientContext for Quiet {
    fn error(&self, _: KafkaError, _: &str) {}
}

impl ConsumerContext for Quiet {}

impl ClusterConfig {
    fn uses_tls(&self) -> bool {
        self.tls.unwrap_or(self.names_a_file())
    }

    fn names_a_file(&self) -> bool {
        self.ca_file.is_some() || self.certificate_file.is_some() || self.key_file.is_some()
    }

    fn check(&self) -> std::result::Result<(), String> {
        let credentials = [self.sasl.is_some(), self.username.is_some(), self.password.is_some()];
        // librdkafka also takes a topic's property with this prefix.
        let reserved = self.properties.keys().find(|key| RESERVED.contains(&key.trim_start_matches("topic.")));
        Err(if self.brokers.is_empty() {
            "`brokers` must list at least one `host:port`".into()
        } else if self.brokers.iter().any(|broker| broker.is_empty() || broker.contains(['@', '/', ',', ' '])) {
            "each of `brokers` must be a plain `host:port`".into()
        } else if credentials.contains(&true) && credentials.contains(&false) {
            "`sasl`, `username` and `password` go together: give all three".into()
        } else if self.certificate_file.is_some() != self.key_file.is_some() {
            "`certificate_file` and `key_file` go together: give both".into()
        } else if self.names_a_file() && !self.uses_tls() {
            "`tls = false` contradicts the certificate files: remove one or the other".into()
        } else if let Some(key) = reserved {
            format!("ropeway sets the client property `{key}` itself, to keep its promises: remove it")
        } else {
            return Ok(());
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_property(key: &str, value: &str) -> Result<Cluster> {
        let properties = [(key.to_owned(), Secret(value.to_owned()))].into();
        Cluster::new("main", ClusterConfig { brokers: vec!["127.0.0.1:1".into()], properties, ..Default::default() })
    }

    #[test]
    fn properties_that_would_break_a_promise_are_refused() {
        for key in ["acks", "topic.acks", "enable.auto.commit", "isolation.level"] {
            assert!(with_property(key, "0").unwrap_err().0.contains(key));
        }
        assert!(with_property("client.rack", "north").is_ok());
    }

    #[test]
    fn values_of_properties_reach_neither_errors_nor_debug() {
        for key in ["sasl.pasword", "security.protocol", "socket.timeout.ms", "sasl.jaas.config"] {
            let error = with_property(key, "hunter2").unwrap_err().0;
            assert!(error.contains(key) && !error.contains("hunter2"), "{error}");
        }
        assert!(!format!("{:?}", with_property("ssl.key.password", "hunter2").unwrap()).contains("hunter2"));
    }
}
