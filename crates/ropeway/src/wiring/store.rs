//! Opens the store that `[store]` names.

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use ropeway_core::store::{History, Store};
use ropeway_sqlite::{SqliteHistory, SqliteStore};

use crate::config::Config;

pub async fn open(config: &Config) -> Result<Arc<dyn Store>> {
    Ok(Arc::new(SqliteStore::open(&dir(config))?))
}

/// The reading side alone, whether or not an instance runs.
pub async fn history(config: &Config) -> Result<Arc<dyn History>> {
    Ok(Arc::new(SqliteHistory::open(&dir(config))?))
}

/// For `check`: says what the store is, or why it cannot work. Changes nothing.
pub async fn probe(config: &Config) -> Result<String> {
    super::probe_directory(&dir(config))?;
    history(config).await?.periods().await?;
    Ok(describe(config))
}

/// Free of secrets.
pub fn describe(config: &Config) -> String {
    format!("SQLite in {}", dir(config).display())
}

fn dir(config: &Config) -> PathBuf {
    config.data_dir.join("store")
}
