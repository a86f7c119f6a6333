//! A reading's time from a field, exact to the nanosecond. A time in doubt is refused, never guessed.

use std::{ops::RangeInclusive, time::Duration};

use jiff::{
    Timestamp,
    civil::DateTime,
    fmt::{strtime, temporal::DateTimeParser},
    tz::{AmbiguousOffset, TimeZone},
};
use ropeway_core::Time;

use crate::{
    TimeConfig,
    field::{Buffer, Field, Kind, quoted, scaled_decimal},
    rules::{RuleId, Rules},
};

/// Earlier times come from clocks that were never set.
const YEAR_2000: Time = Time::from_millis(946_684_800_000);
const DAY: Duration = Duration::from_secs(86_400);
/// Each unix format, with the power of ten that makes nanoseconds of it.
const UNITS: [(&str, u32); 4] = [("unix_s", 9), ("unix_ms", 6), ("unix_us", 3), ("unix_ns", 0)];

#[derive(Debug)]
pub(crate) struct TimeField {
    pub rule: RuleId,
    name: String,
    /// The config key that reasons point to.
    setting: &'static str,
    format: Format,
    zone: Option<TimeZone>,
    keep: Option<Duration>,
}

#[derive(Debug)]
enum Format {
    /// Milliseconds if it is a number, otherwise RFC 3339.
    Unstated,
    Unix(u32),
    Rfc3339,
    Strftime(String),
}

impl TimeField {
    pub fn compile(
        config: &TimeConfig,
        setting: &'static str,
        keep: Option<Duration>,
        rules: &mut Rules,
    ) -> Result<Self, String> {
        let zone = config.zone.as_deref().map(|zone| {
            DateTimeParser::new()
                .parse_time_zone(zone)
                .map_err(|_| format!("unknown zone `{zone}`; use a name such as Asia/Shanghai, UTC, or +08:00"))
        });
        Ok(Self {
            rule: rules.refer(&config.field),
            name: config.field.clone(),
            setting,
            format: config.format.as_deref().map_or(Ok(Format::Unstated), Format::parse)?,
            zone: zone.transpose()?,
            keep,
        })
    }

    pub fn missing(&self) -> String {
        format!("the time field `{}` is missing; check `{}.field`", self.name, self.setting)
    }

    #[inline]
    pub fn read(&self, field: Field, buffer: &Buffer, arrival: Time) -> Result<Time, String> {
        let time = match (&self.format, field.kind) {
            (Format::Unix(power), Kind::Int(count)) => Time(count.saturating_mul(10_i64.pow(*power))),
            (Format::Unstated, Kind::Int(millis)) => Time::from_millis(millis),
            _ => self.parse(buffer[field.text].trim()).map_err(|problem| self.reason(&buffer[field.text], &problem))?,
        };
        if plausible(arrival).contains(&time) && self.keep.is_none_or(|keep| time >= arrival.minus(keep)) {
            return Ok(time);
        }
        Err(self.out_of_range(&buffer[field.text], time, arrival))
    }

    fn parse(&self, text: &str) -> Result<Time, String> {
        let unreadable = |expected: &str| format!("is not {expected}; check `{}.format`", self.setting);
        let rfc3339 = || match text.parse::<Timestamp>() {
            Ok(timestamp) => Ok(Time::saturating_from(timestamp)),
            Err(_) => self.in_zone(text.parse().map_err(|_| unreadable("an RFC 3339 time"))?),
        };
        match &self.format {
            Format::Unstated => unix(text, 6).map_or_else(rfc3339, Ok),
            Format::Unix(power) => unix(text, *power).ok_or_else(|| unreadable("a unix time")),
            Format::Rfc3339 => rfc3339(),
            Format::Strftime(format) => {
                let unreadable = |_| unreadable(&format!("a time of the form `{format}`"));
                let parts = strtime::parse(format, text).map_err(unreadable)?;
                if parts.offset().is_some() || parts.timestamp().is_some() {
                    return parts.to_timestamp().map(Time::saturating_from).map_err(unreadable);
                }
                self.in_zone(parts.to_datetime().map_err(unreadable)?)
            }
        }
    }

    fn in_zone(&self, local: DateTime) -> Result<Time, String> {
        let setting = self.setting;
        let zone = self.zone.as_ref().ok_or_else(|| format!("has no zone; set `{setting}.zone`"))?;
        let happens = match zone.to_ambiguous_timestamp(local).offset() {
            AmbiguousOffset::Unambiguous { offset } => {
                return Ok(offset.to_timestamp(local).map_or(Time::MAX, Time::saturating_from));
            }
            AmbiguousOffset::Gap { .. } => "never happens",
            AmbiguousOffset::Fold { .. } => "happens twice",
        };
        Err(format!(
            "{happens} in `{setting}.zone`, as the clocks change; send an offset, or set a zone such as +01:00"
        ))
    }

    #[cold]
    fn out_of_range(&self, text: &str, time: Time, arrival: Time) -> String {
        let setting = self.setting;
        if plausible(arrival).contains(&time) {
            return self.reason(text, &format!("is {time}, already older than `keep` on arrival at {arrival}"));
        }
        let problem = if time < YEAR_2000 { "before 2000" } else { "over a day past the message's arrival" };
        let remedy = match plausible_unit(text, arrival) {
            Some(unit) => format!("it would fit `{setting}.format = \"{unit}\"`"),
            None => format!("check the sender's clock and `{setting}.format`, or remove `{setting}` to use arrival"),
        };
        self.reason(text, &format!("is {problem}; {remedy}"))
    }

    fn reason(&self, text: &str, problem: &str) -> String {
        format!("the time {} in `{}` {problem}", quoted(text), self.name)
    }
}

impl Format {
    fn parse(text: &str) -> Result<Self, String> {
        if let Some(&(_, power)) = UNITS.iter().find(|(name, _)| *name == text) {
            return Ok(Self::Unix(power));
        }
        if text == "rfc3339" {
            return Ok(Self::Rfc3339);
        }
        if !text.contains('%') {
            return Err(format!(
                "unknown time format `{text}`; use unix_s, unix_ms, unix_us, unix_ns, rfc3339, \
                 or a strftime pattern such as %Y-%m-%d %H:%M:%S"
            ));
        }
        // A pattern that cannot read back what it writes would turn every message into a dead letter.
        let sample = YEAR_2000.timestamp().to_zoned_datetime(TimeZone::UTC);
        strtime::format(text, &sample)
            .and_then(|written| strtime::parse(text, written))
            .and_then(|parts| if parts.timestamp().is_some() { Ok(()) } else { parts.to_datetime().map(drop) })
            .map_err(|error| format!("`{text}` cannot read a date and time: {error}"))?;
        Ok(Self::Strftime(text.to_owned()))
    }
}

/// The unix format in which `text` is a believable time. Their ranges do not overlap.
pub(crate) fn plausible_unit(text: &str, arrival: Time) -> Option<&'static str> {
    let fits = |power| unix(text, power).is_some_and(|time| plausible(arrival).contains(&time));
    UNITS.iter().find(|(_, power)| fits(*power)).map(|(name, _)| *name)
}

#[inline]
fn plausible(arrival: Time) -> RangeInclusive<Time> {
    YEAR_2000..=Time(arrival.0.saturating_add(DAY.as_nanos() as i64))
}

fn unix(text: &str, power: u32) -> Option<Time> {
    let (nanos, _) = scaled_decimal(text, power as i32)?;
    Some(Time(nanos.clamp(i64::MIN.into(), i64::MAX.into()) as i64))
}
