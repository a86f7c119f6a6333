//! `[log]`.

use bytesize::ByteSize;
use ropeway_core::log::STORE_READER;
use ropeway_kafka::{Cluster, KafkaLogOptions, Start, TopicPattern, check_name};
use serde::Deserialize;

use super::{Invalid, kafka::Clusters, sources::MirrorConfig, values};

const MIN_SIZE: ByteSize = ByteSize::mb(1);
/// Of the topic and of the consumer group.
const DEFAULT_NAME: &str = "ropeway";
const DEFAULT_PARTITIONS: usize = 32;
/// What a Kafka controller creates in one request.
const MAX_PARTITIONS: usize = 10_000;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [log] section")]
pub struct LogConfig {
    #[serde(deserialize_with = "values::size")]
    pub max_size: ByteSize,
    kafka: Option<String>,
    read: Option<Vec<TopicPattern>>,
    start: Option<Start>,
    topic: Option<String>,
    #[serde(deserialize_with = "some_count")]
    partitions: Option<usize>,
    group: Option<String>,
}

impl LogConfig {
    pub(super) fn validate(&self) -> Result<(), Invalid> {
        check_size(self.max_size, &["log", "max_size"])?;
        let for_kafka = [
            ("read", self.read.is_some()),
            ("start", self.start.is_some()),
            ("topic", self.topic.is_some()),
            ("partitions", self.partitions.is_some()),
            ("group", self.group.is_some()),
        ];
        if let Some((key, _)) = for_kafka.into_iter().find(|(_, is_set)| *is_set && self.kafka.is_none()) {
            let message = format!("`{key}` is for a Kafka log; name its cluster with `kafka = \"NAME\"` under [log]");
            return Err(Invalid::at(&["log", key], message));
        }
        if self.start.as_ref().is_some_and(|start| *start != Start::Earliest)
            && self.read.as_ref().is_none_or(Vec::is_empty)
        {
            let message = "`start` is for the topics in `read`; what ropeway writes itself is always read whole";
            return Err(Invalid::at(&["log", "start"], message));
        }
        if self.partitions > Some(MAX_PARTITIONS) {
            return Err(Invalid::at(
                &["log", "partitions"],
                format!("there can be at most {MAX_PARTITIONS} partitions"),
            ));
        }
        self.topic.as_deref().map_or(Ok(()), check_name).map_err(|error| Invalid::at(&["log", "topic"], error.0))?;
        check_group(self.group(), &self.start.clone().unwrap_or_default(), &["log"])
    }

    pub(super) fn group(&self) -> &str {
        self.group.as_deref().unwrap_or(DEFAULT_NAME)
    }

    pub(super) fn cluster(&self, clusters: &Clusters) -> Result<Option<Cluster>, Invalid> {
        self.kafka.as_ref().map(|name| clusters.named(name, &["log", "kafka"])).transpose()
    }

    /// `None` for the embedded log.
    pub(super) fn on_kafka(
        &self,
        clusters: &Clusters,
        mirrors: &[MirrorConfig],
        max_packet_size: ByteSize,
    ) -> Result<Option<KafkaLogOptions>, Invalid> {
        Ok(self.cluster(clusters)?.map(|cluster| KafkaLogOptions {
            cluster,
            topic: self.topic.as_deref().unwrap_or(DEFAULT_NAME).to_owned(),
            partitions: self.partitions.unwrap_or(DEFAULT_PARTITIONS),
            max_size: self.max_size.as_u64(),
            max_message_bytes: max_packet_size.as_u64() as usize,
            mirrored: mirrors.iter().map(|mirror| mirror.copies.clone()).collect(),
            read: self.read.clone().unwrap_or_default(),
            start: self.start.clone().unwrap_or_default(),
            group: self.group().to_owned(),
            readers: vec![STORE_READER.to_owned()],
        }))
    }
}

impl Default for LogConfig {
    fn default() -> Self {
        let (kafka, read, start, topic, partitions, group) = Default::default();
        Self { max_size: ByteSize::gib(10), kafka, read, start, topic, partitions, group }
    }
}

pub(super) fn check_size(max_size: ByteSize, key: &[&str]) -> Result<(), Invalid> {
    if max_size < MIN_SIZE {
        return Err(Invalid::at(key, format!("max_size of {max_size} is too small to work; give it at least 1MiB")));
    }
    Ok(())
}

/// Checks the `group` and `start` of a `section`.
pub(super) fn check_group(group: &str, start: &Start, section: &[&str]) -> Result<(), Invalid> {
    let invalid = |key, message: String| Invalid::at(&[section, &[key]].concat(), message);
    check_name(group).map_err(|error| invalid("group", error.0))?;
    if matches!(start, Start::Group(old) if old == group) {
        return Err(invalid(
            "start",
            format!("`start` names ropeway's own group, {group}; give ropeway another `group`"),
        ));
    }
    Ok(())
}

fn some_count<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<usize>, D::Error> {
    values::count(input).map(Some)
}
