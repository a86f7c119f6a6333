//! Notes for someone trying a message on a stream.

use jiff::{Timestamp, civil::DateTime};
use ropeway_core::{Decoded, Record, Time, Value};

use crate::{
    Streams,
    decoder::{Scratch, capture_if_matching},
    field::quoted,
    stream::Stream,
    streams::Route,
    time::plausible_unit,
};

pub(crate) fn notes(streams: &Streams, stream: &Stream, record: &Record<'_>) -> Vec<String> {
    let topic = record.topic_path();
    topic_note(streams, stream, &topic).into_iter().chain(time_note(stream, record, &topic)).collect()
}

fn topic_note(streams: &Streams, stream: &Stream, topic: &str) -> Option<String> {
    let outcome = match streams.route(topic, &mut Vec::new()) {
        Route::Stream(taker) if taker.index == stream.index => return None,
        Route::Stream(taker) => format!("goes to the stream `{}`", taker.name),
        Route::Ignored => "is in the `ignore` list, so nothing is stored".to_owned(),
        Route::Unmatched => "matches no stream, so it becomes a dead letter".to_owned(),
    };
    let (name, filter) = (&stream.name, &stream.filter);
    let mismatch = if filter.matches(topic) { String::new() } else { format!("; `{name}` takes `{filter}`") };
    Some(format!("when published, the topic {} {outcome}{mismatch}", quoted(topic)))
}

fn time_note(stream: &Stream, record: &Record<'_>, topic: &str) -> Option<String> {
    if stream.time.is_some() || stream.layout.has_own_times() {
        return None;
    }
    let (mut captures, mut decoded) = (Vec::new(), Decoded::default());
    capture_if_matching(stream, topic, &mut captures);
    Scratch::default().decode(stream, record, topic, &captures, &mut decoded);
    let reading = decoded.readings.iter().next()?;
    reading.fields().find_map(|(name, value)| {
        let settings = time_settings(name, value, record.arrival)?;
        let field = quoted(if name == "payload_time" { "time" } else { name });
        Some(format!(
            "{field} looks like a timestamp, but readings carry their arrival time; \
             to use it, set time = {{ field = {field}, {settings} }}"
        ))
    })
}

/// What would read `value` as a time. Any counter can pass for a unix time, so a number also needs a telling name.
fn time_settings(name: &str, value: Value<'_>, arrival: Time) -> Option<String> {
    let text = match value {
        Value::Text(text) => text.to_owned(),
        Value::Int(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        Value::Bool(_) | Value::Json(_) => return None,
    };
    if let Some(unit) = plausible_unit(&text, arrival) {
        let name = name.to_lowercase();
        let telling = ["time", "date", "stamp", "epoch"].iter().any(|word| name.contains(word))
            || name.split('_').any(|word| ["t", "ts", "tst", "bt", "at", "utc", "seen"].contains(&word));
        return telling.then(|| format!("format = \"{unit}\""));
    }
    if text.parse::<Timestamp>().is_ok() {
        return Some("format = \"rfc3339\"".to_owned());
    }
    let is_local = text.contains(':') && text.parse::<DateTime>().is_ok();
    is_local.then(|| "format = \"rfc3339\", zone = \"Area/City\"".to_owned())
}
