//! `device` and `collection` templates, filled in from captures, keys, headers and fields.

use std::fmt::Write;

use ropeway_core::{Attribute, Attributes};

use crate::{
    field::{Buffer, Field, Kind, Place},
    pattern::Pattern,
    rules::{RuleId, Rules},
};

#[derive(Debug)]
pub(crate) struct Template {
    pub pattern: Pattern,
    /// One for each hole.
    rules: Vec<RuleId>,
}

/// What a template can draw on, in order of precedence.
#[derive(Clone, Copy)]
pub(crate) struct Scope<'a> {
    pub captures: &'a [Field],
    /// The key of an element in an object that is split.
    pub key: Option<Place>,
    pub attributes: Attributes<'a>,
    pub fields: &'a [Field],
    pub buffer: &'a Buffer,
}

impl Template {
    pub fn new(pattern: Pattern, rules: &mut Rules) -> Self {
        Self { rules: pattern.names().map(|name| rules.refer(name)).collect(), pattern }
    }

    pub fn uses(&self, name: &str) -> bool {
        self.pattern.names().any(|hole| hole == name)
    }

    /// Appends the text to `out`, calling `filled` with each hole's number and start just after its value is added.
    pub fn render(
        &self,
        setting: &str,
        scope: Scope<'_>,
        out: &mut String,
        mut filled: impl FnMut(usize, usize, &mut String),
    ) -> Result<(), String> {
        out.push_str(&self.pattern.prefix);
        for (index, (hole, &rule)) in self.pattern.holes.iter().zip(&self.rules).enumerate() {
            let start = out.len();
            let problem = match scope.write(&hole.name, rule, out) {
                Ok(()) if out.len() > start => {
                    filled(index, start, out);
                    out.push_str(&hole.suffix);
                    continue;
                }
                Ok(()) => "empty",
                Err(problem) => problem,
            };
            return Err(format!("`{setting}` needs {{{}}}, which is {problem}", hole.name));
        }
        Ok(())
    }
}

impl Scope<'_> {
    fn write(mut self, name: &str, rule: RuleId, out: &mut String) -> Result<(), &'static str> {
        let find = |fields: &[Field]| fields.iter().find(|field| field.rule == rule).copied();
        if let Some(place) = find(self.captures).map(|capture| capture.text).or(self.key.filter(|_| name == "key")) {
            out.push_str(&self.buffer[place]);
            return Ok(());
        }
        let attribute = self.attributes.find_map(|attribute| match attribute {
            Attribute::Key(key) if name == "key" => Some(key),
            Attribute::Header { name: header, value } if name.as_bytes().strip_prefix(b"header.") == Some(header) => {
                value
            }
            _ => None,
        });
        if let Some(bytes) = attribute {
            push_bytes(bytes, out);
            return Ok(());
        }
        let field = find(self.fields).ok_or("missing")?;
        let text = &self.buffer[field.text];
        if field.kind == Kind::Json && text.starts_with(['[', '{']) {
            return Err("not a single value");
        }
        out.push_str(text);
        Ok(())
    }
}

/// Appends a Kafka key or header: as it is if it is printable text, otherwise in hex.
pub(crate) fn push_bytes(bytes: &[u8], out: &mut String) {
    match str::from_utf8(bytes) {
        Ok(text) if !text.contains(char::is_control) => out.push_str(text),
        _ => {
            out.push_str("0x");
            bytes.iter().for_each(|byte| write!(out, "{byte:02x}").expect("a string takes every write"));
        }
    }
}
