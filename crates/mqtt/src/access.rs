//! Who may connect, and what each connection may publish and subscribe to. `docs/security.md` has the rules.

use std::{borrow::Cow, fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::{Instant, sleep_until};

use crate::{ending::Ending, handshake::Connect, users::Users};

pub(crate) const MAX_TOPIC_LEVELS: usize = 128;
/// Of a client id or user name, which a connection keeps in several places and the log repeats.
const MAX_NAME_BYTES: usize = 1024;

/// Bad credentials are answered after this long, so that the time does not tell which users exist.
const REFUSAL_TIME: Duration = Duration::from_secs(1);

/// The default admits everybody, to every topic.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// Without them, the name and password in CONNECT are ignored.
    pub users: Option<Arc<Users>>,
    pub refuse_anonymous: bool,
    /// With none, everything is allowed; otherwise only what one of them allows.
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, Default)]
pub struct Rule {
    /// `None` is every client that is admitted.
    pub users: Option<Vec<String>>,
    pub publish: Vec<RuleFilter>,
    pub subscribe: Vec<RuleFilter>,
    /// Never delivered, whatever any rule allows.
    pub deny_subscribe: Vec<RuleFilter>,
}

/// A topic filter in which a level may be `{user}` or `{client}`.
#[derive(Clone, Debug)]
pub struct RuleFilter(String);

/// What CONNECT offers as proof. It never prints the password.
#[derive(Default)]
pub(crate) struct Credentials {
    pub user: Option<String>,
    pub password: Option<Bytes>,
}

/// What one connection may do.
#[derive(Clone, Debug, Default)]
pub(crate) struct Access {
    /// Proven by a password, token or certificate.
    user: Option<Box<str>>,
    /// `None` allows everything.
    grants: Option<Arc<Grants>>,
}

#[derive(Debug)]
struct Grants {
    publish: Box<[Box<str>]>,
    subscribe: Box<[Box<str>]>,
    deny_subscribe: Box<[Box<str>]>,
}

impl Policy {
    /// `certified` is the name in the client's verified certificate.
    pub(crate) async fn admit(&self, connect: &mut Connect, certified: Option<String>) -> Result<Access, Ending> {
        let Credentials { user, password } = std::mem::take(&mut connect.credentials);
        if connect.client_id.len() > MAX_NAME_BYTES {
            return Err(Ending::LongClientId(MAX_NAME_BYTES));
        }
        let user = match (certified, &self.users, user) {
            (Some(name), ..) => Some(name),
            (None, Some(users), Some(name)) => {
                let refusal_due = Instant::now() + REFUSAL_TIME;
                if let Err(ending) = users.verify(&name, password.unwrap_or_default()).await {
                    sleep_until(refusal_due).await;
                    return Err(ending);
                }
                Some(name)
            }
            _ if self.refuse_anonymous => return Err(Ending::Anonymous),
            _ => None,
        };
        let access = self.access(user.as_deref(), &connect.client_id);
        if let Some(will) = &connect.will
            && let Some(will) = will.records(Default::default()).iter().find(|will| !access.may_publish(will.topic))
        {
            return Err(Ending::forbidden(will.topic));
        }
        Ok(access)
    }

    pub(crate) fn access(&self, user: Option<&str>, client_id: &str) -> Access {
        let applies =
            |rule: &&Rule| rule.users.as_ref().is_none_or(|users| users.iter().any(|name| Some(name.as_str()) == user));
        let granted = |filters: fn(&Rule) -> &[RuleFilter], stand_in| {
            let filters = self.rules.iter().filter(applies).flat_map(filters);
            filters.filter_map(|filter| filter.fill(user, client_id, stand_in)).collect()
        };
        let grants = (!self.rules.is_empty()).then(|| {
            Arc::new(Grants {
                publish: granted(|rule| &rule.publish, None),
                subscribe: granted(|rule| &rule.subscribe, None),
                // No choice of name may lift a denial.
                deny_subscribe: granted(|rule| &rule.deny_subscribe, Some("+")),
            })
        });
        Access { user: user.map(Into::into), grants }
    }
}

impl Access {
    #[inline]
    pub fn may_publish(&self, topic: &[u8]) -> bool {
        self.grants.as_ref().is_none_or(|grants| grants.publish.iter().any(|granted| covers(granted, topic)))
    }

    /// Whether everything that `filter` can match may be read; it may be `$share/GROUP/FILTER`. Rules can change at a
    /// restart, so ask again for the subscriptions of a resumed session.
    pub fn may_subscribe(&self, filter: &str) -> bool {
        let shared = filter.strip_prefix("$share/").and_then(|rest| rest.split_once('/'));
        let filter = shared.map_or(filter, |(_, filter)| filter).as_bytes();
        self.grants.as_ref().is_none_or(|grants| grants.subscribe.iter().any(|granted| covers(granted, filter)))
            && if shared.is_some() { self.may_share(filter) } else { self.may_receive(filter) }
    }

    /// A member that is denied some of a group's topics would take their messages from the others, and be sent none.
    fn may_share(&self, filter: &[u8]) -> bool {
        self.grants.as_ref().is_none_or(|grants| !grants.deny_subscribe.iter().any(|denied| overlaps(denied, filter)))
    }

    /// For a topic that an allowed subscription matches.
    #[inline]
    pub fn may_receive(&self, topic: &[u8]) -> bool {
        self.grants.as_ref().is_none_or(|grants| !grants.deny_subscribe.iter().any(|denied| covers(denied, topic)))
    }

    /// What a session is kept under. Each user has client ids of its own, so none can take over, resume or wipe another's
    /// session. A client id holds no NUL.
    pub fn session_key<'a>(&self, client_id: &'a str) -> Cow<'a, str> {
        self.user.as_ref().map_or(client_id.into(), |user| format!("{client_id}\0{user}").into())
    }
}

/// Refuses a topic or filter with too many levels.
#[inline]
pub(crate) fn check_depth(topic: &[u8]) -> Result<(), Ending> {
    if topic.len() >= MAX_TOPIC_LEVELS && topic.iter().filter(|&&byte| byte == b'/').count() >= MAX_TOPIC_LEVELS {
        return Err(Ending::TooDeep(MAX_TOPIC_LEVELS));
    }
    Ok(())
}

/// Whether `granted` matches every topic that `wanted`, a topic or a filter, does.
fn covers(granted: &str, wanted: &[u8]) -> bool {
    if wanted.starts_with(b"$") && granted.starts_with(['+', '#']) {
        return false;
    }
    let mut wanted = wanted.split(|&byte| byte == b'/');
    for level in granted.as_bytes().split(|&byte| byte == b'/') {
        match (level, wanted.next()) {
            (b"#", _) => return true,
            (_, None | Some(b"#")) => return false,
            (level, Some(other)) if level == b"+" || level == other => {}
            _ => return false,
        }
    }
    wanted.next().is_none()
}

/// Whether some topic matches both filters.
fn overlaps(one: &str, other: &[u8]) -> bool {
    if let ([b'+' | b'#', ..], [b'$', ..]) | ([b'$', ..], [b'+' | b'#', ..]) = (one.as_bytes(), other) {
        return false;
    }
    let [mut one, mut other] = [one.as_bytes(), other].map(|filter| filter.split(|&byte| byte == b'/'));
    loop {
        match (one.next(), other.next()) {
            (Some(b"#"), _) | (_, Some(b"#")) | (None, None) => return true,
            (Some(one), Some(other)) if one == b"+" || other == b"+" || one == other => {}
            _ => return false,
        }
    }
}

impl RuleFilter {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        if text.is_empty() || text.contains('\0') {
            return Err("a filter cannot be empty or contain NUL");
        }
        if text.starts_with("$share/") {
            return Err("leave out `$share/GROUP/`: a rule covers shared subscriptions to its topics too");
        }
        let mut levels = text.split('/').peekable();
        while let Some(level) = levels.next() {
            match level {
                "+" | "{user}" | "{client}" => {}
                "#" if levels.peek().is_none() => {}
                _ if level.contains(['+', '#']) => return Err("`+` must be a whole level, and `#` the whole last one"),
                _ if level.contains(['{', '}']) => return Err("only `{user}` and `{client}` exist, as whole levels"),
                _ => {}
            }
        }
        Ok(Self(text.to_owned()))
    }

    /// A name that is missing, or would be anything but one literal level, becomes `stand_in`, or else gives `None`.
    fn fill(&self, user: Option<&str>, client_id: &str, stand_in: Option<&str>) -> Option<Box<str>> {
        let is_literal = |name: &&str| !name.is_empty() && !name.starts_with('$') && !name.contains(['/', '+', '#']);
        let levels = self.0.split('/').map(|level| match level {
            "{user}" => user.filter(is_literal).or(stand_in),
            "{client}" => Some(client_id).filter(is_literal).or(stand_in),
            _ => Some(level),
        });
        Some(levels.collect::<Option<Vec<_>>>()?.join("/").into())
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(filter: &str, user: Option<&str>, client_id: &str) -> Access {
        let filters = vec![RuleFilter::parse(filter).unwrap()];
        let rules = vec![Rule { publish: filters.clone(), subscribe: filters, ..Rule::default() }];
        Policy { rules, ..Policy::default() }.access(user, client_id)
    }

    #[test]
    fn a_subscription_is_allowed_only_within_what_is_granted() {
        for (granted, wanted, is_allowed) in [
            ("a/#", "a", true),
            ("a/#", "a/+/c/#", true),
            ("a/#", "#", false),
            ("a/#", "+/b", false),
            ("a/+", "a/+", true),
            ("a/+", "a/#", false),
            ("a/+/#", "a/#", false),
            ("a/+", "a/b/c", false),
            ("a/b", "a/+", false),
            ("a/b", "a", false),
            ("#", "$SYS/x", false),
            ("$SYS/#", "$SYS/x", true),
            ("a/#", "$share/g/a/b", true),
            ("a/#", "$share/a/b", false),
        ] {
            assert_eq!(access(granted, None, "c").may_subscribe(wanted), is_allowed, "{wanted} under {granted}");
        }
    }

    #[test]
    fn a_client_joins_no_group_whose_messages_it_could_be_denied() {
        let filters = |texts: &[&str]| texts.iter().map(|text| RuleFilter::parse(text).unwrap()).collect();
        let rule =
            Rule { subscribe: filters(&["#", "$s/#"]), deny_subscribe: filters(&["+/a/keys"]), ..Rule::default() };
        let access = Policy { rules: vec![rule], ..Policy::default() }.access(None, "c");
        for filter in ["#", "lift/#", "lift/+/keys", "lift/a/+", "lift/a/keys/#", "lift/a/keys"] {
            assert!(!access.may_subscribe(&format!("$share/g/{filter}")), "{filter}");
        }
        for filter in ["lift/b/#", "lift/+", "lift/+/state", "lift/a/keys/+", "$s/#"] {
            assert!(access.may_subscribe(&format!("$share/g/{filter}")), "{filter}");
        }
        assert!(access.may_subscribe("lift/#"));
    }

    #[test]
    fn no_name_lifts_a_denial() {
        let filters = |text| vec![RuleFilter::parse(text).unwrap()];
        let rule = Rule { subscribe: filters("#"), deny_subscribe: filters("keys/{client}"), ..Rule::default() };
        let policy = Policy { rules: vec![rule], ..Policy::default() };
        for name in ["a", "+", "a/b", "$a"] {
            let access = policy.access(None, name);
            assert!(!access.may_receive(b"keys/a") && access.may_receive(b"lift/a"), "{name}");
        }
    }

    #[test]
    fn no_name_widens_a_rule() {
        assert!(access("{user}/{client}/#", Some("u"), "c").may_publish(b"u/c/x"));
        assert!(!access("{user}/#", None, "c").may_publish(b"/x"));
        assert!(!access("{user}/#", Some("{client}"), "c").may_publish(b"c/x"));
        for name in ["+", "#", "a/b", "a/#", "$SYS", ""] {
            for access in [access("{user}/#", Some(name), "c"), access("{client}/#", Some("u"), name)] {
                for topic in ["a/b/x", "$SYS/x", "/x", "+/x", "#"] {
                    assert!(!access.may_publish(topic.as_bytes()) && !access.may_subscribe(topic), "{name} {topic}");
                }
            }
        }
    }
}
