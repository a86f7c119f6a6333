//! Starts the Kafka sources, and probes clusters.

use std::sync::Arc;

use anyhow::{Context, Result};
use ropeway_core::{log::Log, status::Monitor};
use ropeway_kafka::{Destination, Mirror, MirrorOptions, Probe};

use super::log::Opened;
use crate::{Usage, config::Config};

pub fn start_mirrors(config: &Config, log: &Opened, monitor: &Arc<Monitor>) -> Result<Vec<Mirror>> {
    let start = |options: &MirrorOptions| {
        let destination = match log {
            Opened::Kafka(log) => Destination::Kafka(log.clone()),
            Opened::Embedded(log) => Destination::Other(log.intake(&options.name)),
        };
        Mirror::start(options.clone(), destination, monitor.clone())
            .with_context(|| format!("source `{}`", options.name))
    };
    config.mirrors.iter().map(|mirror| start(&mirror.options)).collect()
}

/// For `check`: says what a source reads, or why it cannot work.
pub async fn probe_mirror(config: &Config, source: &MirrorOptions) -> Result<String> {
    let (name, options) = (source.cluster.name(), source.clone());
    let found =
        run_probe(name, move || ropeway_kafka::probe(&options.cluster, &options.topics, &options.start, None)).await?;
    // Two lists of brokers can be one cluster.
    if let Some(log) = config.kafka_log.as_ref().map(|log| log.cluster.clone())
        && let Err(error) = source.to.refuse_loop(name, &source.topics)
    {
        let log_name = log.name().to_owned();
        if run_probe(&log_name, move || ropeway_kafka::probe(&log, &[], &Default::default(), None)).await?.cluster_id
            == found.cluster_id
        {
            return Err(Usage(format!("source `{}`: {error}", source.name)).into());
        }
    }
    Ok(format!("{}: {}", source.name, describe(name, &found)))
}

pub(super) async fn run_probe(
    cluster: &str,
    probe: impl FnOnce() -> Result<Probe, ropeway_kafka::Error> + Send + 'static,
) -> Result<Probe> {
    tokio::task::spawn_blocking(probe).await?.with_context(|| format!("Kafka cluster `{cluster}`"))
}

/// One line, and one more for each warning.
pub(super) fn describe(cluster: &str, probe: &Probe) -> String {
    let warnings: String = probe.warnings.iter().map(|warning| format!("\nwarning  {warning}")).collect();
    format!("Kafka cluster `{cluster}` ({}){warnings}", probe.summary)
}
