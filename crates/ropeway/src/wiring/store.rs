//! Opens the store that `[store]` names.

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use ropeway_core::store::{History, Store};
use ropeway_mongodb::MongoStore;
use ropeway_sqlite::{SqliteHistory, SqliteStore};

use crate::config::Config;

pub async fn open(config: &Config) -> Result<Arc<dyn Store>> {
    Ok(match &config.store.mongodb {
        Some(options) => Arc::new(MongoStore::new(options.clone())),
        None => Arc::new(SqliteStore::open(&dir(config))?),
    })
}

/// The reading side alone, whether or not an instance runs.
pub async fn history(config: &Config) -> Result<Arc<dyn History>> {
    Ok(match &config.store.mongodb {
        Some(options) => Arc::new(MongoStore::new(options.clone())),
        None => Arc::new(SqliteHistory::open(&dir(config))?),
    })
}

/// For `check`: says what the store is, or why it cannot work. Changes nothing.
pub async fn probe(config: &Config) -> Result<String> {
    if let Some(options) = &config.store.mongodb {
        let report = MongoStore::new(options.clone()).check().await?;
        let notes = report.notes.iter().map(|note| format!("\nnote     {note}"));
        return Ok(format!("{} ({}){}", describe(config), report.server, String::from_iter(notes)));
    }
    super::probe_directory(&dir(config))?;
    history(config).await?.periods().await?;
    Ok(describe(config))
}

/// Free of secrets.
pub fn describe(config: &Config) -> String {
    match &config.store.mongodb {
        Some(options) => format!("MongoDB at {}, layout {}", options.url, options.layout),
        None => format!("SQLite in {}", dir(config).display()),
    }
}

fn dir(config: &Config) -> PathBuf {
    config.data_dir.join("store")
}
