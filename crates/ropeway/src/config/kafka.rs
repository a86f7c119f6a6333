//! `[kafka.NAME]`.

use std::path::Path;

use indexmap::IndexMap;
use ropeway_kafka::{Cluster, ClusterConfig};

use super::Invalid;

#[derive(Default)]
pub struct Clusters(IndexMap<String, Cluster>);

impl Clusters {
    /// Relative paths start at the config file, as `data_dir` does.
    pub(super) fn new(tables: IndexMap<String, ClusterConfig>, config: Option<&Path>) -> Result<Self, Invalid> {
        let base = config.and_then(Path::parent).unwrap_or(Path::new(""));
        let cluster = |(name, mut table): (String, ClusterConfig)| {
            for file in [&mut table.ca_file, &mut table.certificate_file, &mut table.key_file].into_iter().flatten() {
                *file = base.join(&file);
            }
            match ropeway_kafka::check_name(&name).and_then(|()| Cluster::new(&name, table)) {
                Ok(cluster) => Ok((name, cluster)),
                Err(error) => Err(Invalid::at(&["kafka", &name], format!("cluster `{name}`: {error}"))),
            }
        };
        tables.into_iter().map(cluster).collect::<Result<_, _>>().map(Self)
    }

    /// The cluster that `key` names.
    pub(super) fn named(&self, name: &str, key: &[&str]) -> Result<Cluster, Invalid> {
        let missing = || Invalid::at(key, format!("there is no such cluster; add [kafka.{name}] with its `brokers`"));
        self.0.get(name).cloned().ok_or_else(missing)
    }
}
