//! Opens the log that `[log]` names.

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use ropeway_core::{
    log::{Log, STORE_READER},
    status::Monitor,
};
use ropeway_log::{EmbeddedLog, LogOptions};

use crate::config::Config;

pub async fn open(config: &Config, monitor: Arc<Monitor>) -> Result<Arc<dyn Log>> {
    let readers = vec![STORE_READER.to_owned()];
    let options = LogOptions { dir: dir(config), max_size: config.log.max_size.as_u64(), readers };
    Ok(tokio::task::spawn_blocking(|| EmbeddedLog::open(options, monitor)).await??)
}

/// For `check`: says what the log is, or why it cannot work. Changes nothing, and works beside a running instance.
pub async fn probe(config: &Config) -> Result<String> {
    super::probe_directory(&dir(config))?;
    Ok(format!("embedded in {}, up to {}", dir(config).display(), config.log.max_size))
}

fn dir(config: &Config) -> PathBuf {
    config.data_dir.join("log")
}
