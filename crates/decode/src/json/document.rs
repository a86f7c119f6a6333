//! A parsed payload: its values in one flat list, each array or object followed by what it holds.

use std::{
    iter,
    ops::{Index, Range},
};

use crate::field::{Buffer, Kind, Place};

#[derive(Debug, Default)]
pub(super) struct Document {
    pub nodes: Vec<Node>,
    /// The parser's room for all the strings that have escapes, and jiter's for one of them.
    pub unescaped: String,
    pub tape: Vec<u8>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Node {
    /// Empty unless the node is a member of an object.
    pub key: Place,
    /// A string's content, or any other value as it was written.
    pub text: Place,
    pub shape: Shape,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Shape {
    Value(Kind),
    /// `null`, or a bare `nan` or `inf`.
    Absent,
    /// A number too large for a float, such as `1e999`.
    Overflow,
    /// `end` is the first node after all that it holds.
    Object {
        end: u32,
    },
    Array {
        end: u32,
    },
}

impl Node {
    #[inline]
    pub fn is_object(&self) -> bool {
        matches!(self.shape, Shape::Object { .. })
    }

    #[inline]
    pub fn is_container(&self) -> bool {
        matches!(self.shape, Shape::Object { .. } | Shape::Array { .. })
    }
}

impl Document {
    #[inline]
    pub fn children(&self, parent: usize) -> impl Iterator<Item = usize> {
        let (mut next, end) = (parent + 1, self.end(parent));
        iter::from_fn(move || {
            let child = (next < end).then_some(next)?;
            next = self.end(child);
            Some(child)
        })
    }

    /// Writes an array or object as valid JSON with no white space. Numbers and strings stay as they were written.
    pub fn compact(&self, container: usize, buffer: &mut Buffer) -> Place {
        let out = &mut buffer.0;
        let start = out.len();
        let mut rest = self[container].text.range();
        for node in &self.nodes[container..self.end(container)] {
            if matches!(node.shape, Shape::Absent | Shape::Overflow) {
                copy_without_space(out, rest.start..node.text.range().start);
                rest.start = node.text.range().end;
                if matches!(node.shape, Shape::Absent) {
                    out.push_str("null");
                } else {
                    out.push('"');
                    out.extend_from_within(node.text.range());
                    out.push('"');
                }
            }
        }
        copy_without_space(out, rest);
        Place::new(start..out.len())
    }

    #[inline]
    pub fn size_bytes(&self) -> usize {
        self.nodes.capacity() * size_of::<Node>() + self.unescaped.capacity() + self.tape.capacity()
    }

    #[inline]
    fn end(&self, node: usize) -> usize {
        match self[node].shape {
            Shape::Object { end } | Shape::Array { end } => end as usize,
            _ => node + 1,
        }
    }
}

impl Index<usize> for Document {
    type Output = Node;

    #[inline]
    fn index(&self, node: usize) -> &Node {
        &self.nodes[node]
    }
}

/// `range` starts outside any string.
fn copy_without_space(text: &mut String, range: Range<usize>) {
    let (mut from, mut at, mut in_string) = (range.start, range.start, false);
    while at < range.end {
        match text.as_bytes()[at] {
            b'"' => in_string = !in_string,
            b'\\' => at += 1,
            b' ' | b'\t' | b'\r' | b'\n' if !in_string => {
                text.extend_from_within(from..at);
                from = at + 1;
            }
            _ => {}
        }
        at += 1;
    }
    text.extend_from_within(from..range.end);
}
