//! Collection names: safe as file names and in MongoDB whatever a sender puts in a topic, and distinct for distinct
//! values, even where the file system ignores case.

use std::fmt::Write;

use crate::{
    field::quoted,
    pattern::Pattern,
    rules::Rules,
    template::{Scope, Template},
};

/// Leaves room for a period's suffix and a database's name within the 255 bytes that file systems and MongoDB allow.
const MAX_NAME_BYTES: usize = 120;

#[derive(Debug)]
pub(crate) struct CollectionTemplate(Template);

impl CollectionTemplate {
    pub fn compile(text: &str, rules: &mut Rules) -> Result<Self, String> {
        let pattern = Pattern::parse(text)?;
        let example = pattern.holes.iter().fold(pattern.prefix.clone(), |name, hole| name + "x" + &hole.suffix);
        check_name(&example)?;
        if let Some(hole) = pattern.inner_holes().iter().find(|hole| !hole.suffix.starts_with(['_', '-'])) {
            return Err(format!(
                "put `_` or `-` after {{{}}}, so that different values give different names",
                hole.name
            ));
        }
        Ok(Self(Template::new(pattern, rules)))
    }

    pub fn is_constant(&self) -> bool {
        self.0.pattern.holes.is_empty()
    }

    /// `out` must be empty.
    pub fn render(&self, scope: Scope<'_>, out: &mut String) -> Result<(), String> {
        let inner_holes = self.0.pattern.inner_holes();
        self.0.render("collection", scope, out, |hole, start, out| {
            // Once the name is too long, escaping could only make it longer.
            if out.len() <= MAX_NAME_BYTES {
                escape(out, start, inner_holes.get(hole).and_then(|hole| hole.suffix.chars().next()));
            }
        })?;
        if out.len() > MAX_NAME_BYTES {
            return Err(format!("`collection` gives {}, over the limit of {MAX_NAME_BYTES} bytes", quoted(out)));
        }
        Ok(())
    }
}

/// Checks a name that the config gives.
pub(crate) fn check_name(name: &str) -> Result<(), String> {
    let allowed = |character: char| character.is_alphanumeric() || matches!(character, '_' | '-');
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.starts_with('-') || !name.chars().all(allowed) {
        return Err(format!(
            "this names files and collections, so it needs 1 to {MAX_NAME_BYTES} bytes of letters, digits, `_` and `-`, \
             and cannot start with `-`"
        ));
    }
    Ok(())
}

/// Rewrites the value at `out[start..]`: `~xx` for each unsafe byte, then `+` and a mask of any capital letters.
fn escape(out: &mut String, start: usize, separator: Option<char>) {
    // Chinese characters have neither case nor a second Unicode form.
    let is_plain = |at: usize, character| match character {
        'a'..='z' | '0'..='9' | '\u{4e00}'..='\u{9fff}' => true,
        '_' | '-' => at > 0 && Some(character) != separator,
        _ => false,
    };
    if out[start..].char_indices().all(|(at, character)| is_plain(start + at, character)) {
        return;
    }
    let end = out.len();
    let (mut at, mut capitals) = (start, 0_u128);
    while let Some(character) = out[at..end].chars().next() {
        capitals |= u128::from(character.is_ascii_uppercase()) << (at - start);
        if is_plain(at, character.to_ascii_lowercase()) {
            out.push(character);
        } else {
            for byte in character.encode_utf8(&mut [0; 4]).bytes() {
                write!(out, "~{byte:02x}").expect("a string takes every write");
            }
        }
        at += character.len_utf8();
    }
    if capitals != 0 {
        write!(out, "+{capitals:x}").expect("a string takes every write");
    }
    out.drain(start..end);
}
