//! Lists of tags, each with a name and a value, regrouped into one reading for each device and time.

use std::ops::Range;

use ropeway_core::Time;

use super::{List, add_whole, document::Document, flatten};
use crate::{
    PairsConfig, StreamConfig, TimeConfig,
    builder::Builder,
    field::{Buffer, Field, Place, quoted},
    pattern::Pattern,
    rules::{RuleId, Rules, is_one_of},
    time::TimeField,
};

/// What a `good` member may say. 192 is OPC DA's code for good.
const GOOD: [&str; 5] = ["true", "good", "ok", "1", "192"];
/// What a `bad` member may say without condemning the value. 0 is OPC UA's code for good.
const NO_FAULT: [&str; 5] = ["false", "good", "ok", "0", ""];

#[derive(Debug)]
pub(super) struct Pairs {
    pub list: List,
    pub time: Option<TimeField>,
    name: Option<RuleId>,
    value: RuleId,
    good: Option<RuleId>,
    bad: Option<RuleId>,
    pattern: Pattern,
    /// Which of the pattern's holes is `{field}`.
    field_hole: usize,
}

#[derive(Debug, Default)]
pub(super) struct Scratch {
    /// The fields around the list.
    outer: Vec<Field>,
    members: Vec<Field>,
    tags: Vec<Tag>,
    fields: Vec<Field>,
}

#[derive(Debug)]
struct Tag {
    part: u32,
    name: Place,
    /// The name on either side of `{field}`.
    owner: [Place; 2],
    time: Option<Time>,
    /// In `Scratch::fields`.
    fields: Range<usize>,
}

impl Pairs {
    pub fn compile(config: &PairsConfig, stream: &StreamConfig, rules: &mut Rules) -> Result<Self, String> {
        let pattern = Pattern::parse_separated(config.pattern.as_deref().unwrap_or("{field}"))?;
        let field_holes: Vec<_> = pattern.names().enumerate().filter(|(_, name)| *name == "field").collect();
        let [(field_hole, _)] = field_holes[..] else {
            return Err("`pattern` needs one {field}, as in \"{channel}.{device}.{field}\"".to_owned());
        };
        let time = config.time.clone().map(|TimeConfig { field, format, zone }| {
            let outer = stream.time.clone().unwrap_or_default();
            let time = TimeConfig { field, format: format.or(outer.format), zone: zone.or(outer.zone) };
            TimeField::compile(&time, "pairs.time", stream.keep, rules)
        });
        // A value that is an object stays one value, so that its quality covers all of it.
        for member in [Some(&config.value), config.good.as_ref(), config.bad.as_ref()].into_iter().flatten() {
            rules.edit(member).flatten = Some(false);
        }
        Ok(Self {
            list: List::compile("pairs.list", &config.list, rules)?,
            time: time.transpose()?,
            name: config.name.as_ref().map(|name| rules.refer(name)),
            value: rules.refer(&config.value),
            good: config.good.as_ref().map(|good| rules.refer(good)),
            bad: config.bad.as_ref().map(|bad| rules.refer(bad)),
            pattern,
            field_hole,
        })
    }

    pub fn capture_names(&self) -> impl Iterator<Item = &str> {
        self.pattern.names().filter(|name| *name != "field")
    }

    /// The fields already in `builder` go to every reading.
    pub fn decode(
        &self,
        document: &Document,
        list: usize,
        key: Option<Place>,
        builder: &mut Builder<'_>,
        scratch: &mut Scratch,
    ) -> Result<(), String> {
        builder.set_aside(&mut scratch.outer);
        scratch.tags.clear();
        scratch.fields.clear();
        for node in document.children(list) {
            let part = builder.next_part();
            let name = document[list].is_object().then_some(document[node].key);
            let result = self.read_tag(document, node, name, part, builder, scratch);
            builder.settle(part, result)?;
        }

        let Scratch { outer, tags, fields, .. } = scratch;
        let buffer = &builder.work.buffer;
        tags.sort_unstable_by_key(|tag| (tag.reading(buffer), tag.part));
        let mut rest = &tags[..];
        while let Some(first) = rest.first() {
            let buffer = &builder.work.buffer;
            let count = rest.iter().take_while(|tag| tag.reading(buffer) == first.reading(buffer)).count();
            let group;
            (group, rest) = rest.split_at(count);
            builder.begin(key);
            self.capture(first.name, builder);
            group.iter().try_for_each(|tag| builder.add_all(&fields[tag.fields.clone()]))?;
            builder.add_all(outer)?;
            let result = builder.finish(first.part, first.time);
            group.iter().try_for_each(|tag| builder.settle(tag.part, result.clone()))?;
        }
        Ok(())
    }

    fn read_tag(
        &self,
        document: &Document,
        node: usize,
        key: Option<Place>,
        part: u32,
        builder: &mut Builder<'_>,
        Scratch { members, tags, fields, .. }: &mut Scratch,
    ) -> Result<(), String> {
        if !document[node].is_object() && key.is_none() {
            return Err("not an object".to_owned());
        }
        builder.begin(None);
        if document[node].is_object() {
            flatten(document, node, builder.roots.members, None, builder)?;
        } else {
            let name = builder.fixed_name(builder.roots.members, "value");
            add_whole(document, node, name, builder);
        }
        builder.set_aside(members);
        let buffer = &builder.work.buffer;
        let bad = members.iter().find(|member| Some(member.rule) == self.bad);
        let has_fault = bad.is_some_and(|bad| !is_one_of(&buffer[bad.text], &NO_FAULT));
        let mut take = |rule: Option<RuleId>| {
            members.iter().position(|member| Some(member.rule) == rule).map(|index| members.remove(index))
        };

        let name = key.or_else(|| take(self.name).map(|name| name.text));
        let name = name.ok_or("the tag has no name; check `pairs.name`")?;
        let field = self.field_in(&buffer[name])?;
        let time = match (&self.time, take(self.time.as_ref().map(|time| time.rule))) {
            (Some(setting), Some(time)) => Some(setting.read(time, buffer, builder.record.arrival)?),
            (Some(setting), None) if builder.stream.time.is_none() => return Err(setting.missing()),
            _ => None,
        };
        let quality = take(self.good);
        let is_vouched = self.good.is_none() || quality.is_some_and(|quality| is_one_of(&buffer[quality.text], &GOOD));
        let value = if document[node].is_object() { take(Some(self.value)) } else { members.pop() };

        let start = fields.len();
        let tag = builder.name(builder.roots.payload, name.part(field.clone()))?;
        // No rule: a tag that happens to be called `ts` is not the message's time.
        let mut push = |name, member: Field| fields.push(Field { name, rule: RuleId::NONE, ..member });
        if let Some(value) = value {
            push(if is_vouched && !has_fault { tag } else { builder.fixed_name(tag, "bad") }, value);
        }
        if let Some(quality) = quality.filter(|_| !is_vouched) {
            push(builder.fixed_name(tag, "quality"), quality);
        }
        for &member in members.iter() {
            if builder.work.names.get(member.name).label.is_some() {
                builder.spend(name.len())?;
                push(builder.work.names.graft(builder.stream, tag, member.name), member);
            }
        }
        let owner = [name.part(0..field.start), name.part(field.end..name.len())];
        tags.push(Tag { part, name, owner, time, fields: start..fields.len() });
        Ok(())
    }

    /// Where `{field}` is in a tag's name.
    fn field_in(&self, name: &str) -> Result<Range<usize>, String> {
        let (mut hole, mut field) = (0, 0..0);
        let matches = self.pattern.matches(name, |range| {
            if hole == self.field_hole {
                field = range;
            }
            hole += 1;
        });
        matches.then_some(field).ok_or_else(|| format!("the tag {} does not match `pairs.pattern`", quoted(name)))
    }

    fn capture(&self, name: Place, builder: &mut Builder<'_>) {
        // Matching borrows the buffer, and capturing the whole builder.
        let buffer = std::mem::take(&mut builder.work.buffer);
        let mut holes = self.pattern.names();
        self.pattern.matches(&buffer[name], |range| {
            if let Some(hole) = holes.next().filter(|hole| *hole != "field") {
                builder.capture(hole, name.part(range));
            }
        });
        builder.work.buffer = buffer;
    }
}

impl Scratch {
    #[inline]
    pub fn size_bytes(&self) -> usize {
        (self.outer.capacity() + self.members.capacity() + self.fields.capacity()) * size_of::<Field>()
            + self.tags.capacity() * size_of::<Tag>()
    }
}

impl Tag {
    /// Equal for the tags of one reading.
    fn reading<'a>(&self, buffer: &'a Buffer) -> ([&'a [u8]; 2], Option<Time>) {
        (self.owner.map(|place| buffer.bytes(place)), self.time)
    }
}
