//! `[sources.NAME]`.

use bytesize::ByteSize;
use indexmap::IndexMap;
use ropeway_kafka::{MirrorOptions, MirroredTopics, Rename, Start, TopicPattern};
use serde::Deserialize;

use super::{
    FlowConfig, Invalid,
    kafka::Clusters,
    log::{self, LogConfig},
    values,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [sources.NAME] section")]
pub struct SourceConfig {
    kind: Kind,
    cluster: String,
    topics: Vec<TopicPattern>,
    #[serde(default)]
    to: Rename,
    group: Option<String>,
    #[serde(default)]
    start: Start,
    #[serde(default, deserialize_with = "some_size")]
    max_size: Option<ByteSize>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Kafka,
}

/// A Kafka source: how to run it, and what it adds to a Kafka log.
pub struct MirrorConfig {
    pub options: MirrorOptions,
    pub copies: MirroredTopics,
}

pub(super) fn resolve(
    sources: IndexMap<String, SourceConfig>,
    clusters: &Clusters,
    log: &LogConfig,
    flow: &FlowConfig,
) -> Result<Vec<MirrorConfig>, Invalid> {
    let memory_bytes = flow.mirror_bytes() / sources.len().max(1);
    let mut mirrors: Vec<MirrorConfig> = Vec::new();
    for (name, source) in sources {
        let mirror = source.resolve(name, clusters, log, memory_bytes)?;
        mirrors.iter().try_for_each(|earlier| refuse_double_copy(&earlier.options, &mirror.options))?;
        mirrors.push(mirror);
    }
    Ok(mirrors)
}

/// An origin includes its source's name, so the store would not know the second copy for a repeat.
fn refuse_double_copy(earlier: &MirrorOptions, source: &MirrorOptions) -> Result<(), Invalid> {
    let naming = |source: &MirrorOptions| source.to.apply(source.cluster.name(), "*");
    if !earlier.cluster.shares_brokers_with(&source.cluster) || naming(earlier) != naming(source) {
        return Ok(());
    }
    let Some(shared) = source.topics.iter().find(|it| earlier.topics.iter().any(|other| other.overlaps(it))) else {
        return Ok(());
    };
    let message = format!(
        "the source `{}` also copies topics that match `{shared}`, to the same names, so their records would be stored \
         twice; change `topics` so that each topic has one source",
        earlier.name
    );
    Err(Invalid::at(&["sources", &source.name, "topics"], message))
}

impl SourceConfig {
    fn resolve(
        self,
        name: String,
        clusters: &Clusters,
        log: &LogConfig,
        memory_bytes: usize,
    ) -> Result<MirrorConfig, Invalid> {
        let Self { kind: Kind::Kafka, cluster, topics, to, group, start, max_size } = self;
        let key = |key| ["sources", &name, key];
        ropeway_kafka::check_name(&name).map_err(|error| Invalid::at(&["sources", &name], error.0))?;
        let cluster = clusters.named(&cluster, &key("cluster"))?;
        if topics.is_empty() {
            return Err(Invalid::at(&key("topics"), "`topics` must list at least one topic or pattern"));
        }
        let group = group.unwrap_or_else(|| format!("{}.source.{name}", log.group()));
        log::check_group(&group, &start, &["sources", &name])?;
        match (log.cluster(clusters)?, max_size) {
            (Some(own), _) if own.shares_brokers_with(&cluster) => {
                to.refuse_loop(cluster.name(), &topics).map_err(|error| Invalid::at(&key("topics"), error.0))?;
            }
            (None, Some(_)) => {
                let message =
                    "a source has its own max_size only on a Kafka log; the embedded log has one, under [log]";
                return Err(Invalid::at(&key("max_size"), message));
            }
            _ => {}
        }
        let max_size = max_size.unwrap_or(log.max_size);
        log::check_size(max_size, &key("max_size"))?;
        let patterns = to.patterns(cluster.name(), &topics);
        let copies = MirroredTopics { source: name.clone(), topics: patterns, max_size: max_size.as_u64() };
        Ok(MirrorConfig { options: MirrorOptions { name, cluster, topics, to, group, start, memory_bytes }, copies })
    }
}

fn some_size<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<ByteSize>, D::Error> {
    values::size(input).map(Some)
}
