//! What a stream's config says about particular fields: which to keep, under what name and as what type.

use foldhash::HashMap;
use ropeway_core::Value;

use crate::{
    FieldType, StreamConfig,
    field::scaled_decimal,
    names::RESERVED,
    stream::{Invalid, Setting},
};

/// Stands for a field that the config names anywhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RuleId(u32);

impl RuleId {
    pub const NONE: Self = Self(0);
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Rule {
    /// `None` follows the enclosing object.
    pub kept: Option<bool>,
    pub rename: Option<String>,
    pub declared: Option<FieldType>,
    /// Whether an object here is flattened. `None` follows the stream.
    pub flatten: Option<bool>,
}

#[derive(Debug)]
pub(crate) struct Rules {
    ids: HashMap<String, RuleId>,
    rules: Vec<Rule>,
    pub keeps_others: bool,
    pub flatten: bool,
}

impl Rules {
    pub fn compile(config: &StreamConfig) -> Result<Self, Invalid> {
        let mut rules = Self {
            ids: HashMap::default(),
            rules: vec![Rule::default()],
            keeps_others: config.only.is_empty(),
            flatten: config.flatten.unwrap_or(true),
        };
        for field in &config.fields {
            let source = field.from.as_ref().unwrap_or(&field.name);
            if field.from.is_some() && RESERVED.contains(&field.name.as_str()) {
                return Err(format!("every reading has its own `{}`; choose another name", field.name)).of("fields");
            }
            let rule = rules.edit(source);
            if rule.kept.is_some() {
                return Err(format!("`{source}` is listed twice")).of("fields");
            }
            *rule = Rule {
                kept: Some(true),
                rename: field.from.is_some().then(|| field.name.clone()),
                declared: field.declared,
                // An object is no number, and so must reach the check of its type in one piece.
                flatten: field.declared.map(|_| false),
            };
        }
        for source in &config.only {
            rules.edit(source).kept = Some(true);
        }
        for source in &config.omit {
            if !rules.flatten && source.contains('.') {
                return Err(format!("`{source}` is inside an object that `flatten = false` keeps whole")).of("omit");
            }
            if rules.edit(source).kept.replace(false) == Some(true) {
                return Err(format!("`{source}` is also listed in `fields` or `only`")).of("omit");
            }
        }
        Ok(rules)
    }

    /// The id for a field that a setting names, as `a.b` or as `a_b`.
    pub fn refer(&mut self, source: &str) -> RuleId {
        *self.ids.entry(source.replace('.', "_")).or_insert_with(|| {
            self.rules.push(Rule::default());
            RuleId(self.rules.len() as u32 - 1)
        })
    }

    pub fn edit(&mut self, source: &str) -> &mut Rule {
        let id = self.refer(source);
        &mut self.rules[id.0 as usize]
    }

    /// `source` has `_` for every `.`.
    pub fn find(&self, source: &str) -> (RuleId, &Rule) {
        let id = self.ids.get(source).copied().unwrap_or(RuleId::NONE);
        (id, &self.rules[id.0 as usize])
    }
}

impl FieldType {
    /// `value`, which was written as `text`, in this type; `None` if that would change what it says.
    pub(crate) fn convert<'a>(self, value: Value<'a>, text: &'a str) -> Option<Value<'a>> {
        match (self, value) {
            (Self::Int, Value::Int(_)) | (Self::Float, Value::Float(_)) | (Self::Bool, Value::Bool(_)) => Some(value),
            (Self::Text, _) => Some(Value::Text(text)),
            (Self::Int, _) => to_int(text.trim()),
            (Self::Float, _) => to_float(text.trim()),
            (Self::Bool, _) if is_one_of(text, &["true", "on", "yes", "1"]) => Some(Value::Bool(true)),
            (Self::Bool, _) if is_one_of(text, &["false", "off", "no", "0"]) => Some(Value::Bool(false)),
            (Self::Bool, _) => None,
        }
    }
}

pub(crate) fn is_one_of(text: &str, words: &[&str]) -> bool {
    let text = text.trim();
    words.iter().any(|word| text.eq_ignore_ascii_case(word))
}

fn to_int(text: &str) -> Option<Value<'_>> {
    if let Some((whole, true)) = scaled_decimal(text, 0)
        && let Ok(whole) = i64::try_from(whole)
    {
        return Some(Value::Int(whole));
    }
    let digits = text.strip_prefix('-').unwrap_or(text);
    (is_digits(digits) && !digits.starts_with('0')).then_some(Value::Json(text))
}

fn to_float(text: &str) -> Option<Value<'_>> {
    let float = text.parse::<f64>().ok().filter(|float| float.is_finite())?;
    let is_integer = is_digits(text.strip_prefix(['-', '+']).unwrap_or(text));
    let rounded = is_integer && text.parse() != Ok(float as i128);
    (!rounded).then_some(Value::Float(float))
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}
