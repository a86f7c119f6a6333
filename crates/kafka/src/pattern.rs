//! Kafka topic names, patterns over them, and the mirror's renaming.

use std::{fmt, str::FromStr};

use serde::Deserialize;

use crate::{Error, Result};

const LONGEST_NAME: usize = 249;
const TOPIC: &str = "{topic}";
const CLUSTER: &str = "{cluster}";

/// Checks that Kafka accepts `name` for a topic.
pub fn check_name(name: &str) -> Result<()> {
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=LONGEST_NAME).contains(&name.len()) && name.bytes().all(legal) && name != "." && name != ".." {
        return Ok(());
    }
    Err(Error(format!("{name:?} is not a Kafka name: use 1 to {LONGEST_NAME} letters, digits, `.`, `_` and `-`")))
}

/// A topic's name, in which `*` stands for any run of characters.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct TopicPattern(String);

impl TopicPattern {
    /// A leading `*` does not reach the topics that Kafka and its tools keep for themselves, which start with `_`.
    pub fn matches(&self, topic: &str) -> bool {
        let Some((first, rest)) = self.0.split_once('*') else { return self.0 == topic };
        let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
        let between = topic.strip_prefix(first).and_then(|topic| topic.strip_suffix(last));
        let found = between.and_then(|between| {
            middle.split('*').try_fold(between, |rest, part| rest.split_once(part).map(|(_, after)| after))
        });
        found.is_some() && !(first.is_empty() && topic.starts_with('_'))
    }

    /// Whether some topic could match both.
    pub fn overlaps(&self, other: &Self) -> bool {
        match (self.ends(), other.ends()) {
            (None, _) => other.matches(&self.0),
            (_, None) => self.matches(&other.0),
            (Some((first, last)), Some((other_first, other_last))) => {
                (first.starts_with(other_first) || other_first.starts_with(first))
                    && (last.ends_with(other_last) || other_last.ends_with(last))
            }
        }
    }

    /// What comes before the first `*` and after the last.
    fn ends(&self) -> Option<(&str, &str)> {
        Some((self.0.split_once('*')?.0, self.0.rsplit_once('*')?.1))
    }
}

impl FromStr for TopicPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let fault =
            || Error(format!("{text:?} is not a Kafka topic or pattern: use letters, digits, `.`, `_`, `-` and `*`"));
        check_name(&text.replace('*', "x")).map_err(|_| fault())?;
        Ok(Self(text.to_owned()))
    }
}

impl TryFrom<String> for TopicPattern {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for TopicPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A mirror's `to`: a topic's name in the log, from `{cluster}` and `{topic}`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Rename(String);

impl Rename {
    pub fn apply(&self, cluster: &str, topic: &str) -> String {
        self.0.replace(CLUSTER, cluster).replace(TOPIC, topic)
    }

    /// Patterns for every name that the topics matching `topics` can get.
    pub fn patterns(&self, cluster: &str, topics: &[TopicPattern]) -> Vec<TopicPattern> {
        topics.iter().map(|pattern| TopicPattern(self.apply(cluster, &pattern.0))).collect()
    }

    /// Fails if, within one cluster, a copy could be copied again.
    pub fn refuse_loop(&self, cluster: &str, topics: &[TopicPattern]) -> Result<()> {
        for copies in self.patterns(cluster, topics) {
            if let Some(source) = topics.iter().find(|source| source.overlaps(&copies)) {
                return Err(Error(format!(
                    "this is a loop: the source reads `{source}` on the log's own cluster and writes `{copies}`, which \
                     it would read again; change `topics` or `to`, or read the topics in place with `[log] read`"
                )));
            }
        }
        Ok(())
    }
}

impl Default for Rename {
    fn default() -> Self {
        Self(format!("{CLUSTER}.{TOPIC}"))
    }
}

impl FromStr for Rename {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let rename = Self(text.to_owned());
        let fault = || {
            Error(format!(
                "{text:?} does not make a Kafka name: use {CLUSTER}, {TOPIC}, letters, digits, `.`, `_` and `-`"
            ))
        };
        check_name(&rename.apply("c", "t")).map_err(|_| fault())?;
        Ok(rename)
    }
}

impl TryFrom<String> for Rename {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(text: &str) -> TopicPattern {
        text.parse().unwrap()
    }

    #[test]
    fn a_star_matches_any_run_but_not_kafkas_own_topics() {
        for (text, topic) in
            [("iot.*", "iot.f1.lift"), ("*", "a"), ("a*b*c", "abc"), ("*.lift", "x.lift"), ("_a", "_a")]
        {
            assert!(pattern(text).matches(topic), "{text} {topic}");
        }
        for (text, topic) in
            [("iot.*", "iotx"), ("*", "__consumer_offsets"), ("ab*ba", "aba"), ("a*b*c", "ac"), ("a", "ab")]
        {
            assert!(!pattern(text).matches(topic), "{text} {topic}");
        }
        assert!("^iot\\..+".parse::<TopicPattern>().is_err());
    }

    #[test]
    fn a_copy_that_would_be_copied_again_is_a_loop() {
        let is_loop =
            |to: &str, topics: &str| to.parse::<Rename>().unwrap().refuse_loop("main", &[pattern(topics)]).is_err();
        assert!(is_loop("{topic}", "iot"));
        assert!(is_loop("{cluster}.{topic}", "*"));
        assert!(is_loop("{topic}.copy", "iot.*"));
        assert!(is_loop("{cluster}.{topic}", "*.lift"));
        assert!(!is_loop("{cluster}.{topic}", "iot.*"));
        assert!(!is_loop("{topic}.copy", "iot.*.raw"));
    }
}
