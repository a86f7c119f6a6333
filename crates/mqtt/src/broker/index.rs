//! Every subscription, by level. A message costs a walk of its topic however many clients subscribe: matches are
//! tallied for each filter, and handed to that filter's subscribers once per commit.

use foldhash::{HashMap, HashSet};

use super::{backlog::Stretch, session::Key};

const ROOT: usize = 0;

pub(super) struct Index {
    nodes: Vec<Node>,
    unused: Vec<usize>,
    /// The nodes that have a tally.
    matched: Vec<usize>,
}

#[derive(Default)]
struct Node {
    children: HashMap<Box<[u8]>, usize>,
    /// The children `+` and `#` once more, to save looking them up.
    wildcards: [Option<usize>; 2],
    subscribers: HashSet<Key>,
    tally: Option<Stretch>,
}

impl Default for Index {
    fn default() -> Self {
        Self { nodes: vec![Node::default()], unused: Vec::new(), matched: Vec::new() }
    }
}

impl Index {
    pub fn is_empty(&self) -> bool {
        self.nodes[ROOT].children.is_empty()
    }

    pub fn insert(&mut self, filter: &str, subscriber: Key) {
        let mut at = ROOT;
        for level in filter.split('/').map(str::as_bytes) {
            at = self.nodes[at].children.get(level).copied().unwrap_or_else(|| {
                let child = self.unused.pop().unwrap_or(self.nodes.len());
                self.nodes.resize_with(self.nodes.len().max(child + 1), Node::default);
                self.nodes[at].children.insert(level.into(), child);
                self.nodes[at].find_wildcards();
                child
            });
        }
        self.nodes[at].subscribers.insert(subscriber);
    }

    pub fn remove(&mut self, filter: &str, subscriber: Key) {
        let (mut at, mut path) = (ROOT, Vec::new());
        for level in filter.split('/').map(str::as_bytes) {
            let Some(&child) = self.nodes[at].children.get(level) else { return };
            path.push((at, level));
            at = child;
        }
        self.nodes[at].subscribers.remove(&subscriber);
        while self.nodes[at].subscribers.is_empty()
            && self.nodes[at].children.is_empty()
            && let Some((parent, level)) = path.pop()
        {
            self.nodes[at] = Node::default();
            self.unused.push(at);
            self.nodes[parent].children.remove(level);
            self.nodes[parent].find_wildcards();
            at = parent;
        }
    }

    /// Whether any filter matches.
    #[inline]
    pub fn tally(&mut self, topic: &[u8], offset: u64) -> bool {
        self.walk(ROOT, Some(topic), offset)
    }

    pub fn take_tallies(&mut self, mut visit: impl FnMut(Key, Stretch)) {
        for at in self.matched.drain(..) {
            let node = &mut self.nodes[at];
            let Some(tally) = node.tally.take() else { continue };
            node.subscribers.iter().for_each(|&subscriber| visit(subscriber, tally));
        }
    }

    /// `rest` is `None` once every level is used.
    fn walk(&mut self, at: usize, rest: Option<&[u8]>, offset: u64) -> bool {
        let node = &self.nodes[at];
        let is_reserved = at == ROOT && matches!(rest, Some([b'$', ..]));
        let [one, all] = if is_reserved { [None; 2] } else { node.wildcards };
        let has_names = node.children.len() > node.wildcards.iter().flatten().count();
        let mut is_matched = all.is_some_and(|all| self.count(all, offset));
        let Some(rest) = rest else { return is_matched | self.count(at, offset) };
        if has_names || one.is_some() {
            let (level, rest) = match rest.iter().position(|&byte| byte == b'/') {
                Some(slash) => (&rest[..slash], Some(&rest[slash + 1..])),
                None => (rest, None),
            };
            let named = if has_names { self.nodes[at].children.get(level).copied() } else { None };
            for child in [named, one].into_iter().flatten() {
                is_matched |= self.walk(child, rest, offset);
            }
        }
        is_matched
    }

    fn count(&mut self, at: usize, offset: u64) -> bool {
        let node = &mut self.nodes[at];
        if node.subscribers.is_empty() {
            return false;
        }
        let tally = node.tally.get_or_insert_with(|| {
            self.matched.push(at);
            Stretch::new(offset..offset, 0)
        });
        (tally.end, tally.matches) = (offset + 1, tally.matches + 1);
        true
    }
}

impl Node {
    fn find_wildcards(&mut self) {
        self.wildcards = [b"+", b"#"].map(|level| self.children.get(&level[..]).copied());
    }
}

#[cfg(test)]
mod tests {
    use super::{super::filter, *};

    /// The specification's wording, level by level.
    fn expected(filter: &[&str], topic: &[&str]) -> bool {
        match (filter, topic) {
            (["#"], _) | ([], []) => true,
            ([level, filter @ ..], [name, topic @ ..]) => (*level == "+" || level == name) && expected(filter, topic),
            _ => false,
        }
    }

    fn paths(levels: &[&str]) -> Vec<String> {
        let mut paths: Vec<String> = levels.iter().map(|&level| level.into()).collect();
        for at in 0..levels.len() * (1 + levels.len()) {
            let longer: Vec<_> = levels.iter().map(|level| format!("{}/{level}", paths[at])).collect();
            paths.extend(longer);
        }
        paths
    }

    #[test]
    fn every_short_filter_matches_what_the_specification_says() {
        let mut filters = paths(&["a", "ab", "", "$s", "+", "#"]);
        filters.retain(|text| filter::parse(text).is_some());
        let mut index = Index::default();
        filters.iter().zip(0..).for_each(|(text, key)| index.insert(text, key));
        for topic in paths(&["a", "ab", "", "$s"]).iter().filter(|topic| !topic.is_empty()) {
            let mut found = HashSet::default();
            index.tally(topic.as_bytes(), 0);
            index.take_tallies(|key, _| assert!(found.insert(key)));
            for (text, key) in filters.iter().zip(0..) {
                let expected = !(topic.starts_with('$') && text.starts_with(['+', '#']))
                    && expected(&Vec::from_iter(text.split('/')), &Vec::from_iter(topic.split('/')));
                assert_eq!(found.contains(&key), expected, "{text} on {topic}");
                assert_eq!(filter::matches(text.as_bytes(), topic.as_bytes()), expected, "{text} on {topic}");
                assert!(!expected || topic.starts_with(filter::prefix(text)));
            }
        }
        filters.iter().zip(0..).for_each(|(text, key)| index.remove(text, key));
        assert_eq!(index.unused.len(), index.nodes.len() - 1);
    }
}
