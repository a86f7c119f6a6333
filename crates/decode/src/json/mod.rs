//! JSON payloads: finds the elements of a message, and flattens each into fields.

mod document;
mod pairs;
mod parse;
mod precedent;
mod scan;

use document::{Document, Node, Shape};
use pairs::Pairs;
use precedent::Precedents;

use crate::{
    StreamConfig,
    builder::Builder,
    field::{Field, Kind, Place},
    names::NameId,
    rules::{RuleId, Rules},
    stream::{Invalid, Setting, Stream},
};

/// Where a stream's messages keep their readings.
#[derive(Debug)]
pub(crate) struct Layout {
    split: Option<List>,
    pairs: Option<Pairs>,
}

/// An array or object that `split` or `pairs` takes apart.
#[derive(Debug)]
struct List {
    /// `None` for `.`, the enclosing value itself.
    rule: Option<RuleId>,
    /// The start of any reason about it.
    description: String,
}

#[derive(Debug, Default)]
pub(crate) struct Scratch {
    document: Document,
    /// The fields around a split list.
    outer: Vec<Field>,
    pairs: pairs::Scratch,
    precedents: Precedents,
}

pub(crate) fn decode(payload: &[u8], builder: &mut Builder<'_>, scratch: &mut Scratch) -> Result<(), String> {
    let Scratch { document, outer, pairs, precedents } = scratch;
    let Stream { index, layout, .. } = builder.stream;
    let json = parse::load(payload, &mut builder.work.buffer)?;
    if precedents.follow(*index, &builder.work.buffer, json, &mut builder.work.fields) {
        return builder.finish_part();
    }
    parse::parse(payload, json, document, &mut builder.work.buffer)?;
    if layout.split.is_none() && layout.pairs.is_none() && document[0].is_object() {
        flatten(document, 0, builder.roots.payload, None, builder)?;
        precedents.learn(*index, &builder.work.buffer, json, builder.fields(), builder.spent_bytes());
        return builder.finish_part();
    }
    outer.clear();
    let mut walk = Walk { layout, document, builder, outer, pairs };
    if walk.is_batch(0) {
        document.children(0).try_for_each(|node| walk.packet(node, true))
    } else {
        walk.packet(0, false)
    }
}

impl Layout {
    pub fn compile(config: &StreamConfig, rules: &mut Rules) -> Result<Self, Invalid> {
        Ok(Self {
            split: config.split.as_ref().map(|path| List::compile("split", path, rules)).transpose().of("split")?,
            pairs: config.pairs.as_ref().map(|pairs| Pairs::compile(pairs, config, rules)).transpose().of("pairs")?,
        })
    }

    pub fn capture_names(&self) -> Vec<&str> {
        self.pairs.iter().flat_map(Pairs::capture_names).collect()
    }

    pub fn has_own_times(&self) -> bool {
        self.pairs.as_ref().is_some_and(|pairs| pairs.time.is_some())
    }
}

impl List {
    fn compile(setting: &str, path: &str, rules: &mut Rules) -> Result<Self, String> {
        if path.is_empty() {
            return Err(format!("`{setting}` needs a field's name, or \".\" for the whole payload"));
        }
        let rule = (path != ".").then(|| {
            // An enclosing object that stayed whole would repeat the list in each of its readings.
            path.match_indices('.').for_each(|(end, _)| rules.edit(&path[..end]).flatten = Some(true));
            rules.refer(path)
        });
        Ok(Self { rule, description: format!("`{setting}` names `{path}`, which") })
    }

    /// Adds the fields around the list in `node` to the reading under construction, and returns the list.
    fn find(&self, document: &Document, node: usize, builder: &mut Builder<'_>) -> Result<usize, String> {
        let list = match (self.rule, document[node].shape) {
            (None, _) => Some(node),
            (Some(rule), Shape::Object { .. }) => flatten(document, node, builder.roots.payload, Some(rule), builder)?,
            (Some(_), _) => None,
        };
        let problem = match list.filter(|&list| document[list].is_container()) {
            Some(list) if document.children(list).next().is_some() => return Ok(list),
            Some(_) => "is empty",
            None => "is missing, or is neither an array nor an object",
        };
        Err(format!("{} {problem}", self.description))
    }
}

impl Scratch {
    #[inline]
    pub fn size_bytes(&self) -> usize {
        self.document.size_bytes()
            + self.outer.capacity() * size_of::<Field>()
            + self.pairs.size_bytes()
            + self.precedents.size_bytes()
    }
}

/// An error from any of these methods fails the whole message; an element's own is settled with the builder.
struct Walk<'a, 'b> {
    layout: &'a Layout,
    document: &'a Document,
    builder: &'a mut Builder<'b>,
    outer: &'a mut Vec<Field>,
    pairs: &'a mut pairs::Scratch,
}

impl Walk<'_, '_> {
    /// Whether `node` is an array of readings, rather than one value or a list of tags.
    #[inline]
    fn is_batch(&self, node: usize) -> bool {
        let Self { document, layout, .. } = self;
        let holds_tags = || layout.pairs.as_ref().is_some_and(|pairs| pairs.list.rule.is_none());
        matches!(document[node].shape, Shape::Array { .. })
            && document.children(node).any(|child| document[child].is_object())
            && (!holds_tags() || node == 0 && layout.split.is_some())
    }

    /// The payload, or one element of a top-level array.
    fn packet(&mut self, node: usize, in_array: bool) -> Result<(), String> {
        let split = match &self.layout.split {
            Some(split) if !in_array || split.rule.is_some() => split,
            _ if in_array => return self.array_element(node, None),
            _ => return self.element(node, None),
        };
        let document = self.document;
        self.builder.begin(None);
        let list = match split.find(document, node, self.builder) {
            Ok(list) => list,
            Err(reason) => return self.fail(reason),
        };
        if !document[list].is_object() {
            self.builder.set_aside(self.outer);
            return document.children(list).try_for_each(|element| self.array_element(element, None));
        }
        // Beside the devices of a top-level object, single values such as a timestamp are the outer fields.
        let has_outer = split.rule.is_none() && document.children(list).any(|member| document[member].is_container());
        let is_outer = |member: &usize| has_outer && !document[*member].is_container();
        for member in document.children(list).filter(is_outer) {
            let name = self.builder.name(self.builder.roots.payload, document[member].key)?;
            add_whole(document, member, name, self.builder);
        }
        self.builder.set_aside(self.outer);
        for member in document.children(list).filter(|member| !is_outer(member)) {
            let key = Some(document[member].key);
            if self.is_batch(member) {
                document.children(member).try_for_each(|element| self.array_element(element, key))?;
            } else {
                self.element(member, key)?;
            }
        }
        Ok(())
    }

    fn array_element(&mut self, node: usize, key: Option<Place>) -> Result<(), String> {
        if self.document[node].is_object() { self.element(node, key) } else { self.fail("not an object".to_owned()) }
    }

    #[inline]
    fn element(&mut self, node: usize, key: Option<Place>) -> Result<(), String> {
        let Self { document, builder, .. } = self;
        builder.begin(key);
        if let Some(pairs) = &self.layout.pairs {
            return match pairs.list.find(document, node, builder) {
                Ok(list) => {
                    builder.add_all(self.outer)?;
                    pairs.decode(document, list, key, builder, self.pairs)
                }
                Err(reason) => self.fail(reason),
            };
        }
        if document[node].is_object() {
            flatten(document, node, builder.roots.payload, None, builder)?;
        } else {
            let name = builder.fixed_name(builder.roots.payload, "value");
            add_whole(document, node, name, builder);
        }
        builder.add_all(self.outer)?;
        builder.finish_part()
    }

    fn fail(&mut self, reason: String) -> Result<(), String> {
        let part = self.builder.next_part();
        self.builder.settle(part, Err(reason))
    }
}

/// Adds the members of `object` as fields, but for the first array or object that `list` names, which is returned.
fn flatten(
    document: &Document,
    object: usize,
    parent: NameId,
    mut list: Option<RuleId>,
    builder: &mut Builder<'_>,
) -> Result<Option<usize>, String> {
    let mut found = None;
    for member in document.children(object) {
        let Node { key, text, shape } = document[member];
        let name = builder.name(parent, key)?;
        match shape {
            Shape::Value(kind) => builder.add(name, kind, text),
            Shape::Object { .. } | Shape::Array { .. } if list == Some(builder.work.names.get(name).rule) => {
                (found, list) = (Some(member), None);
            }
            Shape::Object { .. } => {
                if !builder.work.names.get(name).flatten {
                    add_whole(document, member, name, builder);
                }
                // Settings can name fields inside an object that stays whole.
                if let Some(inner) = flatten(document, member, name, list, builder)? {
                    (found, list) = (Some(inner), None);
                }
            }
            _ => add_whole(document, member, name, builder),
        }
    }
    Ok(found)
}

/// Adds `node` as one field.
fn add_whole(document: &Document, node: usize, name: NameId, builder: &mut Builder<'_>) {
    let Node { text, shape, .. } = document[node];
    match shape {
        Shape::Value(kind) => builder.add(name, kind, text),
        Shape::Overflow => builder.add(name, Kind::Text, text),
        Shape::Object { .. } | Shape::Array { .. } if builder.wants(name) => {
            let json = document.compact(node, &mut builder.work.buffer);
            builder.add(name, Kind::Json, json);
        }
        Shape::Absent | Shape::Object { .. } | Shape::Array { .. } => {}
    }
}
