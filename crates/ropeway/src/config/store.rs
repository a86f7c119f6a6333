//! `[store]`.

use std::{num::NonZeroU64, time::Duration};

use indexmap::IndexMap;
use ropeway_decode::StreamConfig;
use ropeway_mongodb::{Layout, MongoOptions, UrlError};
use serde::{Deserialize, Deserializer};

use super::{Invalid, values};

const MAX_DELAY: Duration = Duration::from_secs(3600);

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [store] section")]
pub struct StoreConfig {
    url: Option<String>,
    layout: Option<Layout>,
    #[serde(deserialize_with = "max_readings")]
    max_readings: Option<NonZeroU64>,
    /// Made from the keys above. `None` means SQLite.
    #[serde(skip)]
    pub mongodb: Option<MongoOptions>,
    #[serde(deserialize_with = "values::duration")]
    pub max_delay: Duration,
    /// For each stream.
    #[serde(deserialize_with = "values::count")]
    pub max_collections: usize,
}

impl StoreConfig {
    pub(super) fn resolve(&mut self, streams: &IndexMap<String, StreamConfig>) -> Result<(), Invalid> {
        if self.max_delay > MAX_DELAY {
            return Err(Invalid::at(&["store", "max_delay"], "max_delay can be at most 1h"));
        }
        let Some(url) = &self.url else { return self.refuse_mongodb_keys(streams) };
        let url = url.parse().map_err(|error: UrlError| Invalid::at(&["store", "url"], error.to_string()))?;
        for (name, stream) in streams {
            if let Some(wrong) = stream.include.iter().find(|name| !MongoOptions::can_include(name)) {
                return Err(Invalid::at(
                    &["streams", name, "include"],
                    format!("{wrong:?} is not a collection's name"),
                ));
            }
        }
        self.mongodb = Some(MongoOptions {
            layout: self.layout.unwrap_or_default(),
            max_readings: self.max_readings.unwrap_or(MongoOptions::DEFAULT_MAX_READINGS),
            include: streams.iter().map(|(name, stream)| (name.clone(), stream.include.clone())).collect(),
            ..MongoOptions::new(url)
        });
        Ok(())
    }

    fn refuse_mongodb_keys(&self, streams: &IndexMap<String, StreamConfig>) -> Result<(), Invalid> {
        let including = streams.iter().find(|(_, stream)| !stream.include.is_empty());
        let key: &[&str] = match including {
            _ if self.layout.is_some() => &["store", "layout"],
            _ if self.max_readings.is_some() => &["store", "max_readings"],
            Some((name, _)) => &["streams", name, "include"],
            None => return Ok(()),
        };
        Err(Invalid::at(key, format!("{} needs MongoDB; set `url` under [store], or remove it", key[key.len() - 1])))
    }
}

impl Default for StoreConfig {
    fn default() -> Self {
        Self {
            url: None,
            layout: None,
            max_readings: None,
            mongodb: None,
            max_delay: Duration::from_secs(2),
            max_collections: 5000,
        }
    }
}

fn max_readings<'de, D: Deserializer<'de>>(input: D) -> Result<Option<NonZeroU64>, D::Error> {
    values::count(input).map(|count| NonZeroU64::new(count as u64))
}
