//! One stream's config, checked and compiled.

use std::{sync::Arc, time::Duration};

use ropeway_core::PeriodLength;

use crate::{
    StreamConfig, TopicFilter,
    collection::{CollectionTemplate, check_name},
    json::Layout,
    names::RESERVED,
    pattern::Pattern,
    rules::{RuleId, Rules},
    template::Template,
    time::TimeField,
};

const PLANNED_FORMATS: [&str; 6] = ["frame", "modbus", "sparkplug", "script", "csv", "text"];

#[derive(Debug)]
pub(crate) struct Stream {
    pub index: usize,
    pub name: Arc<str>,
    pub filter: TopicFilter,
    /// The topic's captures, then those of tag names.
    pub captures: Vec<String>,
    pub device: Option<Template>,
    pub device_capture: RuleId,
    /// Whatever is in the device's name is not repeated as a field.
    pub device_uses_capture: bool,
    pub device_uses_key: bool,
    pub time: Option<TimeField>,
    pub collection: CollectionTemplate,
    pub period: PeriodLength,
    pub keep: Option<Duration>,
    pub rules: Rules,
    pub layout: Layout,
}

/// The key that is wrong, and why.
pub(crate) struct Invalid(pub &'static str, pub String);

pub(crate) trait Setting<T> {
    /// Blames an error on a key of the stream's table.
    fn of(self, key: &'static str) -> Result<T, Invalid>;
}

impl<T> Setting<T> for Result<T, String> {
    fn of(self, key: &'static str) -> Result<T, Invalid> {
        self.map_err(|message| Invalid(key, message))
    }
}

impl Stream {
    pub fn compile(index: usize, name: &str, config: &StreamConfig) -> Result<Self, Invalid> {
        check_name(name).of("")?;
        check_format(config.format.as_deref().unwrap_or("json")).of("format")?;
        if config.keep.is_some_and(|keep| keep.is_zero()) {
            return Err("this would keep nothing; leave it out to keep readings for ever".to_owned()).of("keep");
        }
        let mut rules = Rules::compile(config)?;
        let time = config.time.as_ref().map(|time| TimeField::compile(time, "time", config.keep, &mut rules));
        let time = time.transpose().of("time")?;
        let layout = Layout::compile(config, &mut rules)?;

        let filter = config.topic.clone().unwrap_or_else(TopicFilter::everything);
        let mut captures = Vec::new();
        add_captures(&mut captures, filter.capture_names()).of("topic")?;
        add_captures(&mut captures, layout.capture_names()).of("pairs")?;

        let device = match config.device.as_deref() {
            Some("") => return Err("a device needs a name".to_owned()).of("device"),
            Some(text) => Some(Template::new(Pattern::parse(text).of("device")?, &mut rules)),
            None => None,
        };
        let has_device_capture = captures.iter().any(|capture| capture == "device");
        let collection = config.collection.as_deref().unwrap_or(name);
        Ok(Self {
            index,
            name: name.into(),
            filter,
            captures,
            device_capture: rules.refer("device"),
            device_uses_capture: device.as_ref().is_none_or(|device| device.uses("device")),
            device_uses_key: device.as_ref().map_or(!has_device_capture, |device| device.uses("key")),
            device,
            time,
            collection: CollectionTemplate::compile(collection, &mut rules).of("collection")?,
            period: config.period,
            keep: config.keep,
            rules,
            layout,
        })
    }
}

fn check_format(format: &str) -> Result<(), String> {
    match format {
        "json" => Ok(()),
        _ if PLANNED_FORMATS.contains(&format) => Err(format!("this version decodes only `json`, not `{format}`")),
        _ => Err(format!("unknown format `{format}`; this version decodes only `json`")),
    }
}

fn add_captures(captures: &mut Vec<String>, names: Vec<&str>) -> Result<(), String> {
    for name in names {
        if name != "device" && RESERVED.contains(&name) || name.contains(char::is_control) {
            return Err(format!("a capture becomes a field, and no field can be called {name:?}"));
        }
        if captures.iter().any(|capture| capture == name) {
            return Err(format!("{{{name}}} is captured twice"));
        }
        captures.push(name.to_owned());
    }
    Ok(())
}
