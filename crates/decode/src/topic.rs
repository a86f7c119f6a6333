//! Topic filters: MQTT's `+` and `#`, and `{captures}`.

use std::{fmt, ops::Range, str::FromStr};

use serde::Deserialize;

use crate::pattern::Pattern;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct TopicFilter {
    text: String,
    pub(crate) levels: Vec<Level>,
    /// Whether `#` follows the levels.
    pub(crate) open_ended: bool,
    /// MQTT keeps topics such as `$SYS/load` from a filter that starts with a wildcard.
    skips_system_topics: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    Exact(String),
    Any,
    Capture(String),
    /// Captures among other text, as in `f{factory}`.
    Mixed(Pattern),
}

impl TopicFilter {
    /// Unlike `#`, this also takes topics that start with `$`.
    pub(crate) fn everything() -> Self {
        Self { text: "#".to_owned(), levels: Vec::new(), open_ended: true, skips_system_topics: false }
    }

    pub fn matches(&self, topic: &str) -> bool {
        self.capture(topic, &mut Vec::new())
    }

    pub(crate) fn capture_names(&self) -> Vec<&str> {
        let names = self.levels.iter().flat_map(|level| match level {
            Level::Exact(_) | Level::Any => Vec::new(),
            Level::Capture(name) => vec![name.as_str()],
            Level::Mixed(pattern) => pattern.names().collect(),
        });
        names.collect()
    }

    /// On a match, `captures` holds the place of each capture in `topic`.
    pub(crate) fn capture(&self, topic: &str, captures: &mut Vec<Range<usize>>) -> bool {
        captures.clear();
        if self.skips_system_topics && topic.starts_with('$') {
            return false;
        }
        let mut start = 0;
        for level in &self.levels {
            if start > topic.len() {
                return false;
            }
            let end = level_end(topic.as_bytes(), start);
            let matched = match level {
                Level::Exact(text) => text.as_bytes() == &topic.as_bytes()[start..end],
                Level::Any => true,
                Level::Capture(_) => {
                    captures.push(start..end);
                    true
                }
                Level::Mixed(pattern) => {
                    pattern.matches(&topic[start..end], |hole| captures.push(start + hole.start..start + hole.end))
                }
            };
            if !matched {
                return false;
            }
            start = end + 1;
        }
        self.open_ended || start > topic.len()
    }
}

#[inline]
pub(crate) fn level_end(topic: &[u8], start: usize) -> usize {
    topic[start..].iter().position(|&byte| byte == b'/').map_or(topic.len(), |length| start + length)
}

impl FromStr for TopicFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Err("a topic filter cannot be empty; `#` matches every topic".to_owned());
        }
        let mut levels: Vec<_> = text.split('/').collect();
        let open_ended = levels.pop_if(|last| *last == "#").is_some();
        Ok(Self {
            text: text.to_owned(),
            levels: levels.into_iter().map(Level::parse).collect::<Result<_, _>>()?,
            open_ended,
            skips_system_topics: text.starts_with(['+', '#', '{']),
        })
    }
}

impl TryFrom<String> for TopicFilter {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for TopicFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Level {
    fn parse(text: &str) -> Result<Self, String> {
        if text == "+" {
            return Ok(Self::Any);
        }
        if text.contains(['+', '#']) {
            return Err(format!("`+` must be a whole level and `#` the whole last level, unlike in `{text}`"));
        }
        let pattern = Pattern::parse_separated(text)?;
        Ok(match &pattern.holes[..] {
            [] => Self::Exact(pattern.prefix),
            [hole] if pattern.prefix.is_empty() && hole.suffix.is_empty() => Self::Capture(hole.name.clone()),
            _ => Self::Mixed(pattern),
        })
    }
}
