//! Topic filters: their spelling, and what they match.

/// The filter in what a client subscribes to, which may start with `$share/NAME/`. `None` if it is invalid.
pub(crate) fn parse(text: &str) -> Option<&str> {
    let filter = match text.strip_prefix("$share/") {
        Some(rest) => rest.split_once('/').filter(|(name, _)| !name.is_empty() && !name.contains(['+', '#']))?.1,
        None => text,
    };
    let count = filter.split('/').count();
    let is_valid = |(at, level): (usize, &str)| match level {
        "+" => true,
        "#" => at + 1 == count,
        _ => !level.contains(['+', '#']),
    };
    let is_text = !filter.is_empty() && !text.contains('\0');
    (is_text && filter.split('/').enumerate().all(is_valid)).then_some(filter)
}

/// `filter` is valid.
#[inline]
pub(super) fn matches(mut filter: &[u8], mut topic: &[u8]) -> bool {
    if let ([b'+' | b'#', ..], [b'$', ..]) = (filter, topic) {
        return false;
    }
    loop {
        (filter, topic) = match (filter, topic) {
            ([b'#'], _) | ([] | [b'/', b'#'], []) => return true,
            ([b'+', rest @ ..], _) => (rest, &topic[topic.iter().take_while(|&&byte| byte != b'/').count()..]),
            ([expected, filter @ ..], [found, topic @ ..]) if expected == found => (filter, topic),
            _ => return false,
        };
    }
}

/// What every matching topic starts with.
pub(super) fn prefix(filter: &str) -> &str {
    filter.find(['+', '#']).map_or(filter, |wildcard| &filter[..wildcard.saturating_sub(1)])
}
