//! Finds the first of many filters that matches a topic, in a time that depends on the topic and not on their number.
//!
//! A trie over the filters' bytes picks the candidates, and each candidate's own filter has the last word. Nothing is
//! remembered between topics, so a million distinct ones cost no memory.

use std::ops::Range;

use crate::{
    TopicFilter,
    topic::{Level, level_end},
};

/// Up to this many filters, trying each is quicker than the trie.
const FEW_FILTERS: usize = 3;

#[derive(Debug)]
pub(crate) struct Router {
    filters: Vec<TopicFilter>,
    nodes: Vec<Node>,
}

#[derive(Debug, Default)]
struct Node {
    bytes: Vec<(u8, usize)>,
    /// Where a wildcard leads, once it has taken the rest of the level.
    wildcard: Option<usize>,
    /// The filters that need the topic to end here, in rising order.
    closed: Vec<usize>,
    /// The filters that take whatever follows, in rising order.
    open: Vec<usize>,
}

impl Router {
    pub fn new(filters: Vec<TopicFilter>) -> Self {
        let mut router = Self { filters: Vec::new(), nodes: vec![Node::default()] };
        for (index, filter) in filters.iter().enumerate() {
            router.insert(index, filter);
        }
        Self { filters, ..router }
    }

    /// The first filter that matches, with its captures left in `captures`.
    #[inline]
    pub fn route(&self, topic: &str, captures: &mut Vec<Range<usize>>) -> Option<usize> {
        if self.filters.len() <= FEW_FILTERS {
            return self.filters.iter().position(|filter| filter.capture(topic, captures));
        }
        let (mut first, mut last_tried) = (usize::MAX, usize::MAX);
        self.visit(0, topic.as_bytes(), 0, &mut |candidates| {
            for &candidate in candidates {
                if candidate >= first {
                    break;
                }
                last_tried = candidate;
                if self.filters[candidate].capture(topic, captures) {
                    first = candidate;
                }
            }
        });
        let filter = self.filters.get(first)?;
        (last_tried == first || filter.capture(topic, captures)).then_some(first)
    }

    fn visit(&self, mut node: usize, topic: &[u8], mut at: usize, offer: &mut impl FnMut(&[usize])) {
        loop {
            let Node { bytes, wildcard, closed, open } = &self.nodes[node];
            offer(open);
            if let Some(wildcard) = *wildcard {
                self.visit(wildcard, topic, level_end(topic, at), offer);
            }
            let Some(byte) = topic.get(at) else { return offer(closed) };
            let Some(&(_, next)) = bytes.iter().find(|(edge, _)| edge == byte) else { return };
            (node, at) = (next, at + 1);
        }
    }

    fn insert(&mut self, index: usize, filter: &TopicFilter) {
        let mut node = 0;
        for (depth, level) in filter.levels.iter().enumerate() {
            let separator = (depth > 0).then_some(b'/');
            let (literal, has_wildcard) = match level {
                Level::Exact(text) => (text.as_str(), false),
                Level::Any | Level::Capture(_) => ("", true),
                Level::Mixed(pattern) => (pattern.prefix.as_str(), true),
            };
            node = separator.into_iter().chain(literal.bytes()).fold(node, |node, byte| self.follow(node, Some(byte)));
            if has_wildcard {
                node = self.follow(node, None);
            }
        }
        let node = &mut self.nodes[node];
        if filter.open_ended { &mut node.open } else { &mut node.closed }.push(index);
    }

    /// The node after `byte`, or after a wildcard, made if need be.
    fn follow(&mut self, node: usize, byte: Option<u8>) -> usize {
        let fresh = self.nodes.len();
        let Node { bytes, wildcard, .. } = &mut self.nodes[node];
        let next = match byte {
            None => *wildcard.get_or_insert(fresh),
            Some(byte) => bytes.iter().find(|edge| edge.0 == byte).map(|edge| edge.1).unwrap_or_else(|| {
                bytes.push((byte, fresh));
                fresh
            }),
        };
        if next == fresh {
            self.nodes.push(Node::default());
        }
        next
    }
}
