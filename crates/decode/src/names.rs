//! What each key of a message is called in a reading. Worked out once per key and stream, then remembered.
//!
//! Messages of a stream mostly repeat their keys in the same order, so each name remembers the one that followed it,
//! and a hit costs one comparison. This is only a cache: dropping it between two messages changes no result.

use std::ops::Range;

use foldhash::HashMap;
use ropeway_core::{Interner, Readings, Value};

use crate::{FieldType, rules::RuleId, stream::Stream};

/// Names that every stored reading may have of its own.
pub(crate) const RESERVED: [&str; 4] = ["time", "device", "_id", "_ns"];

/// A key at one position in one stream's messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct NameId(u32);

/// A name as a reading has it. Several keys can lead to the same one.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Label(u32);

/// Where a stream's names start.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Roots {
    pub payload: NameId,
    pub captures: NameId,
    /// For the members of a tag, which `only` does not judge by their own names.
    pub members: NameId,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Name {
    /// `None` if the value is not stored.
    pub label: Option<Label>,
    pub rule: RuleId,
    pub declared: Option<FieldType>,
    pub flatten: bool,
    /// The length of the joined keys, or of the new name if that is longer.
    pub length: u32,
    keeps_members: bool,
    spelling: Spelling,
    next: NameId,
    /// These three are numbers in `Names::strings`: the key, the joined keys as rules know them, and what the names
    /// of an object's members start with.
    key: u32,
    source: u32,
    prefix: u32,
}

/// A key and its parent in three words, which compare without a call. Of a long key, it has only the start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Spelling {
    start: [u64; 2],
    length: u32,
    parent: NameId,
}

impl Spelling {
    const BYTES: usize = 16;

    #[inline(always)]
    fn of(parent: NameId, text: &str, key: Range<usize>) -> Self {
        let (rest, length) = (&text.as_bytes()[key.start..], key.len().min(Self::BYTES));
        let start = match rest.first_chunk() {
            Some(chunk) => u128::from_le_bytes(*chunk) & u128::MAX.unbounded_shr(128 - 8 * length as u32),
            None => rest[..length].iter().rfold(0, |start, &byte| start << 8 | u128::from(byte)),
        };
        Self { start: [start as u64, (start >> 64) as u64], length: key.len() as u32, parent }
    }

    #[inline]
    fn is_whole(self) -> bool {
        self.length as usize <= Self::BYTES
    }

    /// Where `Names::children` has the key with this spelling and number.
    fn index(self, key: u32) -> (Self, Option<u32>) {
        (self, (!self.is_whole()).then_some(key))
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Use {
    /// The last reading to have this label.
    reading: u64,
    /// Its number in the batch of that reading.
    number: u32,
    /// The highest suffix tried for it in that reading.
    repeats: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Names {
    names: Vec<Name>,
    children: HashMap<(Spelling, Option<u32>), NameId>,
    roots: Vec<Option<Roots>>,
    previous: NameId,
    strings: Interner,
    /// One for each of `strings`.
    uses: Vec<Use>,
    reading: u64,
    last_reading_before_batch: u64,
    scratch: String,
}

impl Names {
    /// Call this at the start of each message.
    #[inline]
    pub fn roots(&mut self, stream: &Stream) -> Roots {
        let roots = self.roots.get(stream.index).copied().flatten().unwrap_or_else(|| self.add_roots(stream));
        self.previous = roots.payload;
        roots
    }

    #[inline]
    pub fn get(&self, id: NameId) -> &Name {
        &self.names[id.0 as usize]
    }

    /// The name of the key at `text[key]` inside `parent`.
    #[inline(always)]
    pub fn child(&mut self, stream: &Stream, parent: NameId, text: &str, key: Range<usize>) -> NameId {
        let spelling = Spelling::of(parent, text, key.clone());
        let mut id = self.get(self.previous).next;
        let predicted = self.get(id);
        if predicted.spelling != spelling
            || !spelling.is_whole() && self.strings.get(predicted.key) != &text[key.clone()]
        {
            id = self.look_up(stream, spelling, &text[key]);
            self.names[self.previous.0 as usize].next = id;
        }
        self.previous = id;
        id
    }

    /// The name that `member`, with all its joined keys, has inside `parent`.
    pub fn graft(&mut self, stream: &Stream, parent: NameId, member: NameId) -> NameId {
        let key = self.get(member).prefix;
        let text = self.strings.get(key);
        let spelling = Spelling::of(parent, text, 0..text.len());
        self.children.get(&spelling.index(key)).copied().unwrap_or_else(|| self.add(stream, spelling, key))
    }

    pub fn start_batch(&mut self) {
        self.last_reading_before_batch = self.reading;
    }

    #[inline]
    pub fn start_reading(&mut self) {
        self.reading += 1;
    }

    /// Adds a value to the reading under construction, unless that already has one with this label.
    #[inline(always)]
    pub fn try_push(&mut self, label: Label, value: Value<'_>, readings: &mut Readings) -> bool {
        let used = &mut self.uses[label.0 as usize];
        if used.reading == self.reading {
            return false;
        }
        if used.reading <= self.last_reading_before_batch {
            used.number = first_use(self.strings.get(label.0), readings);
        }
        (used.reading, used.repeats) = (self.reading, 1);
        readings.push_value(used.number, value);
        true
    }

    /// Adds a value whose label is taken, as the first free one of `label_2`, `label_3` and so on.
    pub fn push_repeat(&mut self, label: Label, value: Value<'_>, readings: &mut Readings) {
        loop {
            let repeats = &mut self.uses[label.0 as usize].repeats;
            *repeats += 1;
            let number = *repeats;
            let numbered = self.suffixed(label, itoa::Buffer::new().format(number));
            if self.try_push(numbered, value, readings) {
                return;
            }
        }
    }

    pub fn suffixed(&mut self, label: Label, suffix: &str) -> Label {
        self.scratch.clear();
        self.scratch.extend([self.strings.get(label.0), "_", suffix]);
        Label(self.intern_scratch())
    }

    #[inline]
    pub fn size_bytes(&self) -> usize {
        self.strings.size_bytes() + size_of_val(&self.uses[..]) + self.names.len() * (size_of::<Name>() + 40)
    }

    #[cold]
    fn add_roots(&mut self, stream: &Stream) -> Roots {
        let empty = self.intern("");
        let mut root = |keeps_members| {
            let id = NameId(self.names.len() as u32);
            self.names.push(Name {
                label: None,
                rule: RuleId::NONE,
                declared: None,
                flatten: true,
                length: 0,
                keeps_members,
                spelling: Spelling::of(NameId(u32::MAX), "", 0..0),
                next: id,
                key: empty,
                source: empty,
                prefix: empty,
            });
            id
        };
        let roots = Roots { payload: root(stream.rules.keeps_others), captures: root(true), members: root(true) };
        self.roots.resize(self.roots.len().max(stream.index + 1), None);
        *self.roots[stream.index].insert(roots)
    }

    #[inline(never)]
    fn look_up(&mut self, stream: &Stream, spelling: Spelling, key: &str) -> NameId {
        let number = (!spelling.is_whole()).then(|| self.intern(key));
        self.children.get(&(spelling, number)).copied().unwrap_or_else(|| {
            let key = self.intern(key);
            self.add(stream, spelling, key)
        })
    }

    #[cold]
    fn add(&mut self, stream: &Stream, spelling: Spelling, key: u32) -> NameId {
        let parent = *self.get(spelling.parent);
        let source = self.join(parent.source, key, ('.', '_'));
        let (rule_id, rule) = stream.rules.find(self.strings.get(source));
        let prefix = match &rule.rename {
            Some(name) => self.intern(&name.replace('\0', "␀")),
            // BSON cannot hold a NUL in a name.
            None => self.join(parent.prefix, key, ('\0', '␀')),
        };
        let kept = rule.kept.unwrap_or(parent.keeps_members);
        let flatten = rule.flatten.unwrap_or(stream.rules.flatten);
        let is_capture = self.roots[stream.index].is_some_and(|roots| roots.captures == spelling.parent);
        let id = NameId(self.names.len() as u32);
        let name = Name {
            label: if kept { self.label(stream, prefix, is_capture) } else { None },
            rule: rule_id,
            declared: rule.declared,
            flatten,
            length: self.strings.get(source).len().max(self.strings.get(prefix).len()) as u32,
            keeps_members: kept && flatten,
            spelling,
            next: id,
            key,
            source,
            prefix,
        };
        self.names.push(name);
        self.children.insert(spelling.index(key), id);
        id
    }

    fn label(&mut self, stream: &Stream, name: u32, is_capture: bool) -> Option<Label> {
        let text = self.strings.get(name);
        let prefix = match text {
            "" => "_",
            "device" if is_capture && stream.device_uses_capture => return None,
            "device" if is_capture => "topic_",
            _ if is_capture => "",
            _ if RESERVED.contains(&text) || stream.captures.iter().any(|capture| capture == text) => "payload_",
            _ => return Some(Label(name)),
        };
        self.scratch.clear();
        self.scratch.extend([prefix, text]);
        Some(Label(self.intern_scratch()))
    }

    fn join(&mut self, prefix: u32, key: u32, (from, to): (char, char)) -> u32 {
        let (prefix, key) = (self.strings.get(prefix), self.strings.get(key));
        self.scratch.clear();
        self.scratch.extend([prefix, if prefix.is_empty() { "" } else { "_" }, if key.is_empty() { "_" } else { "" }]);
        self.scratch.extend(key.chars().map(|character| if character == from { to } else { character }));
        self.intern_scratch()
    }

    fn intern(&mut self, string: &str) -> u32 {
        let number = self.strings.intern(string);
        self.uses.resize(self.strings.len(), Use::default());
        number
    }

    fn intern_scratch(&mut self) -> u32 {
        let scratch = std::mem::take(&mut self.scratch);
        let number = self.intern(&scratch);
        self.scratch = scratch;
        number
    }
}

#[cold]
fn first_use(label: &str, readings: &mut Readings) -> u32 {
    readings.names.intern(label)
}
