//! What a user can choose.

use std::{collections::BTreeMap, fmt, num::NonZeroU64, time::Duration};

use serde::{Deserialize, Serialize};

use crate::MongoUrl;

#[derive(Clone, Debug)]
pub struct MongoOptions {
    pub url: MongoUrl,
    pub layout: Layout,
    /// A period that holds this many readings is followed by a new one.
    pub max_readings: NonZeroU64,
    /// For each stream, the user's own collections that its view also spans.
    pub include: BTreeMap<String, Vec<String>>,
    /// How long a command may go unanswered before its connection counts as hung.
    pub patience: Duration,
}

impl MongoOptions {
    pub const DEFAULT_MAX_READINGS: NonZeroU64 = NonZeroU64::new(50_000_000).unwrap();

    pub fn new(url: MongoUrl) -> Self {
        Self {
            url,
            layout: Layout::default(),
            max_readings: Self::DEFAULT_MAX_READINGS,
            include: BTreeMap::new(),
            patience: Duration::from_secs(30),
        }
    }

    /// Whether MongoDB allows a user's collection to have this name.
    pub fn can_include(name: &str) -> bool {
        !(name.is_empty() || name.contains(['$', '\0']) || name.starts_with('.') || name.starts_with("system."))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    /// Native time-series collections.
    #[default]
    Timeseries,
    /// Ordinary collections with an index on device and time.
    Documents,
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
