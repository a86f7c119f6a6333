//! Opens the log that `[log]` names.

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use ropeway_core::{
    log::{Log, STORE_READER},
    status::Monitor,
};
use ropeway_kafka::KafkaLog;
use ropeway_log::{EmbeddedLog, LogOptions};

use crate::{Usage, config::Config};

pub enum Opened {
    Embedded(Arc<EmbeddedLog>),
    Kafka(Arc<KafkaLog>),
}

impl Opened {
    pub fn log(&self) -> Arc<dyn Log> {
        match self {
            Self::Embedded(log) => log.clone(),
            Self::Kafka(log) => log.clone(),
        }
    }
}

pub async fn open(config: &Config, monitor: Arc<Monitor>) -> Result<Opened> {
    if let Some(options) = &config.kafka_log {
        return Ok(Opened::Kafka(KafkaLog::open(options.clone(), monitor)?));
    }
    let readers = vec![STORE_READER.to_owned()];
    let options = LogOptions { dir: dir(config), max_size: config.log.max_size.as_u64(), readers };
    Ok(Opened::Embedded(tokio::task::spawn_blocking(|| EmbeddedLog::open(options, monitor)).await??))
}

/// Any instance with the same group takes a share of the partitions, so it is never safe to assume that none will.
pub fn refuse_unshared_store(config: &Config) -> Result<(), Usage> {
    if config.kafka_log.is_none() || config.store.mongodb.is_some() {
        return Ok(());
    }
    Err(Usage(
        "a Kafka log needs a store that several instances can share, and SQLite is a file on one machine: each instance \
         would hold some of the readings and none of the others' checkpoints. Set `url` under [store] to a MongoDB \
         database, or run with `--only intake`. To store Kafka topics in SQLite on one machine, remove `kafka` from [log] \
         and name them in a source with `kind = \"kafka\"`"
            .into(),
    ))
}

/// For `check`: says what the log is, or why it cannot work. Changes nothing, and works beside a running instance.
pub async fn probe(config: &Config) -> Result<String> {
    if let Some(options) = config.kafka_log.clone() {
        let name = options.cluster.name().to_owned();
        let probe = move || ropeway_kafka::probe(&options.cluster, &options.read, &options.start, Some(&options));
        return Ok(super::kafka::describe(&name, &super::kafka::run_probe(&name, probe).await?));
    }
    super::probe_directory(&dir(config))?;
    Ok(format!("embedded in {}, up to {}", dir(config).display(), config.log.max_size))
}

fn dir(config: &Config) -> PathBuf {
    config.data_dir.join("log")
}
