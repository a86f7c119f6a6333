//! `${VAR}`. It is expanded in strings after parsing, so a value stays a value and comments are left alone.

use std::{env, ops::Range};

use toml::{Spanned, de::DeValue};

/// One variable, and the string in the file that it went into.
pub struct Expansion {
    pub span: Range<usize>,
    pub name: String,
    pub value: String,
}

/// Expands every string under `value`.
pub fn expand(value: &mut Spanned<DeValue<'_>>, done: &mut Vec<Expansion>) -> Result<(), Spanned<String>> {
    let span = value.span();
    match value.get_mut() {
        DeValue::Table(table) => table.iter_mut().try_for_each(|(_, value)| expand(value, done)),
        DeValue::Array(array) => array.iter_mut().try_for_each(|value| expand(value, done)),
        DeValue::String(text) => {
            *text = expand_text(text, &span, done).map_err(|message| Spanned::new(span, message))?.into();
            Ok(())
        }
        _ => Ok(()),
    }
}

fn expand_text(mut rest: &str, span: &Range<usize>, done: &mut Vec<Expansion>) -> Result<String, String> {
    let mut text = String::new();
    while let Some((before, after)) = rest.split_once("${") {
        text.push_str(before);
        if before.ends_with('$') {
            text.push('{');
            rest = after;
            continue;
        }
        let (name, after) = after
            .split_once('}')
            .filter(|(name, _)| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
            .ok_or("expected `${NAME}` with letters, digits and `_`; for a literal `${`, write `$${`")?;
        // The error is not shown: for a value that is not UTF-8 it would hold the value.
        let value = env::var(name).map_err(|error| match error {
            env::VarError::NotPresent => format!("the environment variable {name} is not set"),
            env::VarError::NotUnicode(_) => format!("the environment variable {name} is not UTF-8"),
        })?;
        text.push_str(&value);
        done.push(Expansion { span: span.clone(), name: name.to_owned(), value });
        rest = after;
    }
    Ok(text + rest)
}
