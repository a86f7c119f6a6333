//! Field names that a query can use. MongoDB reads a dot as a path and a leading `$` as an operator, and BSON cannot
//! hold NUL, so those become `%2E`, `%24` and `%00`. A `%` becomes `%25` only where it would read as such an escape.

use std::borrow::Cow;

const ESCAPES: [(&str, char); 4] = [("%2E", '.'), ("%24", '$'), ("%00", '\0'), ("%25", '%')];

pub fn escape(name: &str, out: &mut Vec<u8>) {
    for (at, byte) in name.bytes().enumerate() {
        match byte {
            b'.' => out.extend(b"%2E"),
            b'$' if at == 0 => out.extend(b"%24"),
            0 => out.extend(b"%00"),
            b'%' if escape_at(&name[at..]).is_some() => out.extend(b"%25"),
            _ => out.push(byte),
        }
    }
}

pub fn unescape(mut name: &str) -> Cow<'_, str> {
    if !name.contains('%') {
        return name.into();
    }
    let mut plain = String::with_capacity(name.len());
    while let Some(first) = name.chars().next() {
        let (length, character) = escape_at(name).map_or((first.len_utf8(), first), |character| (3, character));
        plain.push(character);
        name = &name[length..];
    }
    plain.into()
}

fn escape_at(text: &str) -> Option<char> {
    ESCAPES.iter().find(|(escape, _)| text.starts_with(escape)).map(|&(_, character)| character)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn escaped(name: &str) -> String {
        let mut out = Vec::new();
        escape(name, &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn only_what_a_query_cannot_name_is_escaped() {
        for (name, stored) in [("pm2.5", "pm2%2E5"), ("$a$", "%24a$"), ("load%", "load%"), ("%2E", "%252E")] {
            assert_eq!(escaped(name), stored);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_name_comes_back(name in "(%|2E|24|25|00|2|[.$\\x00aé]){0,8}") {
            let stored = escaped(&name);
            prop_assert!(!stored.contains(['.', '\0']) && !stored.starts_with('$'));
            prop_assert_eq!(unescape(&stored), name);
        }
    }
}
