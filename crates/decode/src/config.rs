//! One `[streams.NAME]` table, as written. `docs/decoding.md` is the reference.

use std::{fmt, time::Duration};

use ropeway_core::PeriodLength;
use serde::{Deserialize, Deserializer, de};

use crate::TopicFilter;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StreamConfig {
    /// Without one, the stream takes every topic.
    pub topic: Option<TopicFilter>,
    pub format: Option<String>,
    pub device: Option<String>,
    #[serde(deserialize_with = "field_or_table")]
    pub time: Option<TimeConfig>,
    pub period: PeriodLength,
    #[serde(with = "humantime_serde")]
    pub keep: Option<Duration>,
    pub collection: Option<String>,
    pub split: Option<String>,
    pub pairs: Option<PairsConfig>,
    pub fields: Vec<FieldConfig>,
    pub only: Vec<String>,
    pub omit: Vec<String>,
    pub flatten: Option<bool>,
    /// For the MongoDB store: the user's own collections that the stream's view also spans.
    pub include: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TimeConfig {
    pub field: String,
    pub format: Option<String>,
    pub zone: Option<String>,
}

/// Where a list of tags is, and what each tag calls its members.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PairsConfig {
    pub list: String,
    /// Not needed where the list is an object keyed by name.
    pub name: Option<String>,
    pub value: String,
    #[serde(default, deserialize_with = "field_or_table")]
    pub time: Option<TimeConfig>,
    /// A member that vouches for the value.
    pub good: Option<String>,
    /// A member that reports a fault.
    pub bad: Option<String>,
    pub pattern: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FieldConfig {
    pub name: String,
    /// The name in the message, if it differs.
    pub from: Option<String>,
    #[serde(rename = "type")]
    pub declared: Option<FieldType>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FieldType {
    Int,
    Float,
    Bool,
    Text,
}

/// An untagged enum would do this too, but its errors name neither the bad key nor its line.
fn field_or_table<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<TimeConfig>, D::Error> {
    struct Visitor;

    impl<'de> de::Visitor<'de> for Visitor {
        type Value = TimeConfig;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(r#"a field's name, or a table such as { field = "ts", format = "unix_ms" }"#)
        }

        fn visit_str<E: de::Error>(self, field: &str) -> Result<TimeConfig, E> {
            Ok(TimeConfig { field: field.to_owned(), ..TimeConfig::default() })
        }

        fn visit_map<M: de::MapAccess<'de>>(self, map: M) -> Result<TimeConfig, M::Error> {
            TimeConfig::deserialize(de::value::MapAccessDeserializer::new(map))
        }
    }

    deserializer.deserialize_any(Visitor).map(Some)
}
