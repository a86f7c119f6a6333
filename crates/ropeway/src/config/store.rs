//! `[store]`.

use std::time::Duration;

use serde::Deserialize;

use super::{Invalid, values};

const MAX_DELAY: Duration = Duration::from_secs(3600);

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [store] section")]
pub struct StoreConfig {
    #[serde(deserialize_with = "values::duration")]
    pub max_delay: Duration,
    /// For each stream.
    #[serde(deserialize_with = "values::count")]
    pub max_collections: usize,
}

impl StoreConfig {
    pub(super) fn validate(&self) -> Result<(), Invalid> {
        if self.max_delay > MAX_DELAY {
            return Err(Invalid::at(&["store", "max_delay"], "max_delay can be at most 1h"));
        }
        Ok(())
    }
}

impl Default for StoreConfig {
    fn default() -> Self {
        Self { max_delay: Duration::from_secs(2), max_collections: 5000 }
    }
}
