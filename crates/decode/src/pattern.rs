//! Text with `{name}` holes: matched in topic levels and tag names, filled in by templates.

use std::ops::Range;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pattern {
    pub prefix: String,
    pub holes: Vec<Hole>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Hole {
    pub name: String,
    /// The text up to the next hole, or to the end.
    pub suffix: String,
}

impl Pattern {
    pub fn parse(text: &str) -> Result<Self, String> {
        let unpaired = || format!("the braces in `{text}` do not pair up as {{name}}");
        let mut pieces = text.split('{');
        let prefix = pieces.next().filter(|prefix| !prefix.contains('}')).ok_or_else(unpaired)?.to_owned();
        let holes = pieces.map(|piece| match piece.split_once('}') {
            Some((name, suffix)) if !name.is_empty() && !suffix.contains('}') => {
                Ok(Hole { name: name.to_owned(), suffix: suffix.to_owned() })
            }
            _ => Err(unpaired()),
        });
        Ok(Self { prefix, holes: holes.collect::<Result<_, _>>()? })
    }

    /// A pattern to match with, where two holes side by side could divide the text in any way.
    pub fn parse_separated(text: &str) -> Result<Self, String> {
        let pattern = Self::parse(text)?;
        match pattern.inner_holes().iter().find(|hole| hole.suffix.is_empty()) {
            Some(hole) => Err(format!("{{{}}} needs some text between it and the next capture", hole.name)),
            None => Ok(pattern),
        }
    }

    /// Every hole but the last.
    pub fn inner_holes(&self) -> &[Hole] {
        self.holes.split_last().map_or(&[], |(_, inner)| inner)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.holes.iter().map(|hole| hole.name.as_str())
    }

    /// Reports where each hole is in `text`. A hole ends where its suffix first appears; the last takes the rest.
    pub fn matches(&self, text: &str, mut found: impl FnMut(Range<usize>)) -> bool {
        let Some((last, inner)) = self.holes.split_last() else { return text == self.prefix };
        if !text.starts_with(&self.prefix) {
            return false;
        }
        let mut at = self.prefix.len();
        for hole in inner {
            let length = match *hole.suffix.as_bytes() {
                [separator] => text.as_bytes()[at..].iter().position(|&byte| byte == separator),
                _ => text[at..].find(&hole.suffix),
            };
            let Some(length) = length else { return false };
            found(at..at + length);
            at += length + hole.suffix.len();
        }
        text[at..].strip_suffix(&last.suffix).map(|rest| found(at..at + rest.len())).is_some()
    }
}
