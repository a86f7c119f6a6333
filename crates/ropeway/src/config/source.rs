//! The config's text beside its parsed form, so that any mistake can be shown at its line, without secrets.

use std::{ops::Range, path::Path};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use serde::de::DeserializeOwned;
use toml::{
    Spanned,
    de::{DeTable, DeValue, Deserializer},
};

use super::{
    Invalid,
    environment::{self, Expansion},
};
use crate::Usage;

/// A shorter value turns up in ordinary words and numbers, and is no secret.
const MIN_SECRET_BYTES: usize = 4;
/// Parts of the names of keys, Kafka's client properties among them.
const SECRET_KEYS: [&str; 5] = ["password", "passphrase", "secret", "key.pem", "jaas"];
const LIKELY_TYPO: f64 = 0.8;

pub struct Source<'a> {
    text: &'a str,
    path: &'a Path,
    root: Spanned<DeTable<'a>>,
    expansions: Vec<Expansion>,
}

impl<'a> Source<'a> {
    pub fn parse(text: &'a str, path: &'a Path) -> Result<Self, Usage> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let (root, errors) = DeTable::parse_recoverable(text);
        let mut source = Self { text, path, root, expansions: Vec::new() };
        if let Some(error) = errors.first() {
            let hint = error.span().and_then(|span| syntax_hint(text, span.start));
            return Err(source.render(error.message(), error.span(), hint.unwrap_or_default()));
        }
        let Self { root, expansions, .. } = &mut source;
        match root.get_mut().iter_mut().try_for_each(|(_, value)| environment::expand(value, expansions)) {
            Ok(()) => Ok(source),
            Err(error) => Err(source.render(error.get_ref(), Some(error.span()), "")),
        }
    }

    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T, Usage> {
        T::deserialize(Deserializer::from(self.root.clone())).map_err(|error| {
            let message = self.conceal(&error.message().replacen("unknown field", "unknown key", 1), error.span());
            self.render(&message, error.span(), &nearest_name_hint(&message).unwrap_or_default())
        })
    }

    pub fn explain(&self, invalid: &Invalid) -> Usage {
        let span = self.span_of(&invalid.key);
        // Only a stream's messages quote its strings; the others give a remedy that must stay.
        let quoted = span.clone().filter(|_| invalid.key[0] == "streams");
        self.render(&self.conceal(&invalid.message, quoted), span, "")
    }

    fn span_of(&self, key: &[String]) -> Option<Range<usize>> {
        let mut table = Some(self.root.get_ref());
        let found = key.iter().map_while(|part| {
            let value = table?.get(part.as_str())?;
            table = if let DeValue::Table(inner) = value.get_ref() { Some(inner) } else { None };
            Some(value.span())
        });
        found.last()
    }

    /// Takes the environment's values out of a message about the text at `span`.
    fn conceal(&self, message: &str, span: Option<Range<usize>>) -> String {
        let within = |span: &Range<usize>, inner: &Range<usize>| span.start <= inner.start && inner.end <= span.end;
        let used = self.expansions.iter().find(|used| span.as_ref().is_some_and(|span| within(span, &used.span)));
        // A parser may quote any part of what it was given, in any escaping, so only what it expected is kept.
        let mut message = match (used, message.rsplit_once(", expected ")) {
            (None, _) => message.to_owned(),
            (Some(used), Some((_, expected))) if !self.expansions.iter().any(|it| it.value.contains("expected")) => {
                format!("invalid value from ${{{}}}, expected {expected}", used.name)
            }
            (Some(used), _) => format!("invalid with the value of ${{{}}}; write it in the file to see why", used.name),
        };
        for used in self.expansions.iter().filter(|used| used.value.len() >= MIN_SECRET_BYTES) {
            message = message.replace(&used.value, &format!("${{{}}}", used.name));
        }
        message
    }

    fn render(&self, message: &str, span: Option<Range<usize>>, hint: &str) -> Usage {
        let (text, path) = (mask_passwords(self.text), self.path.display().to_string());
        let Some(span) = span.filter(|span| text.get(span.clone()).is_some()) else {
            return Usage(format!("{path}: {}", mask_passwords(message)));
        };
        let line = text[..span.start].matches('\n').count() + 1;
        let title = format!("line {line}: {}", mask_passwords(message));
        let mark = AnnotationKind::Primary.span(span).label(hint);
        let snippet = Snippet::source(&text).path(&path).annotation(mark);
        let report = Group::with_title(Level::ERROR.no_name().primary_title(title)).element(snippet);
        Usage(Renderer::plain().render(&[report]))
    }
}

/// For the slips that the parser's own words do not explain, from the line that holds byte `at`.
fn syntax_hint(text: &str, at: usize) -> Option<&'static str> {
    let start = text.get(..at)?.rfind('\n').map_or(0, |newline| newline + 1);
    let line = text[start..].lines().next()?;
    let value = line.split_once('=').map_or("", |(_, value)| value.trim_start());
    if value.starts_with("${") {
        Some("put the variable in quotes: \"${NAME}\"")
    } else if value.starts_with(['“', '„', '‘']) {
        Some("use straight quotes")
    } else if line.contains('\u{a0}') {
        Some("this line has a non-breaking space; retype its spaces")
    } else if value.starts_with('"') && value.contains('\\') {
        Some("backslashes are kept as they are in 'single quotes'")
    } else {
        None
    }
}

/// Reads serde's "unknown key `a`, expected one of `b`, `c`", and the same for a variant.
fn nearest_name_hint(message: &str) -> Option<String> {
    let (unknown, valid) = message.strip_prefix("unknown ")?.rsplit_once(", expected ")?;
    let unknown = unknown.split('`').nth(1)?.to_lowercase();
    let scored = valid.split('`').skip(1).step_by(2).map(|name| (strsim::jaro_winkler(&unknown, name), name));
    Some(match scored.max_by(|a, b| a.0.total_cmp(&b.0))? {
        (LIKELY_TYPO.., name) => format!("did you mean `{name}`?"),
        (_, name) => format!("not known here; the nearest valid name is `{name}`"),
    })
}

/// Stars out the `user:password` of a URL and the value of a secret key, keeping every byte's position.
fn mask_passwords(text: &str) -> String {
    let mask = |line: &str| {
        let in_url = line.find("://").map(|scheme| scheme + 3).zip(line.rfind('@'));
        let in_key = SECRET_KEYS.iter().filter_map(|key| line.to_ascii_lowercase().find(key)).min().and_then(|key| {
            let value = key + line[key..].find('=')? + 1;
            Some((line.len() - line[value..].trim_start().len(), line.trim_end().len()))
        });
        let mut line = line.to_owned();
        for (start, end) in in_url.into_iter().chain(in_key).filter(|(start, end)| start < end) {
            line.replace_range(start..end, &"*".repeat(end - start));
        }
        line
    };
    text.split_inclusive('\n').map(mask).collect()
}
