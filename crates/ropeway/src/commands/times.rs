//! Times and zones as people type them on a command line.

use jiff::{
    Timestamp,
    civil::Date,
    fmt::temporal::{DateTimeParser, Pieces},
    tz::TimeZone,
};
use ropeway_core::Time;

const FORMS: &str = "write a date (2027-01-04), a date and time (\"2027-01-04 06:30\", 2027-01-04T06:30:00+08:00), \
                     a time ago (90s, 1h, 7d), now, today or yesterday";

/// A time without an offset is in `zone`.
pub fn parse_time(text: &str, zone: &TimeZone, now: Timestamp) -> Result<Time, String> {
    let text = text.trim();
    let today = zone.to_datetime(now).date();
    let timestamp = match text.to_ascii_lowercase().as_str() {
        "now" => Ok(now),
        "today" => start_of(today, zone),
        "yesterday" => start_of(today.yesterday().unwrap_or(today), zone),
        relative => {
            let ago = relative.trim_start_matches("now").trim_start_matches('-').trim_end_matches("ago");
            if let Ok(ago) = humantime::parse_duration(ago.trim()) {
                return Ok(Time::saturating_from(now).minus(ago));
            }
            parse_absolute(text, zone)
        }
    };
    timestamp.map(Time::saturating_from)
}

pub fn parse_zone(text: &str) -> Result<TimeZone, String> {
    DateTimeParser::new()
        .parse_time_zone(text)
        .map_err(|_| "unknown zone; write a name such as Europe/Zurich or UTC, or an offset such as +08:00".to_owned())
}

fn parse_absolute(text: &str, zone: &TimeZone) -> Result<Timestamp, String> {
    let pieces = Pieces::parse(text).map_err(|_| format!("not a time; {FORMS}"))?;
    let named = pieces.to_time_zone().map_err(|error| error.to_string())?;
    let zone = pieces.to_numeric_offset().map(TimeZone::fixed).or(named).unwrap_or_else(|| zone.clone());
    let Some(time) = pieces.time() else { return start_of(pieces.date(), &zone) };
    let candidates = zone.to_ambiguous_timestamp(pieces.date().to_datetime(time));
    if candidates.is_ambiguous() {
        return Err("the clocks changed then, so it happened twice or never; add its offset, such as +01:00".into());
    }
    candidates.unambiguous().map_err(|error| error.to_string())
}

fn start_of(date: Date, zone: &TimeZone) -> Result<Timestamp, String> {
    zone.to_timestamp(date.into()).map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str, zone: &str) -> Result<String, String> {
        let now = "2027-01-04T20:00:00Z".parse().unwrap();
        parse_time(text, &parse_zone(zone)?, now).map(|time| time.to_string())
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        for (text, zone, expected) in [
            ("2027-01-04", "UTC", "2027-01-04T00:00:00.000Z"),
            ("2027-01-04", "Asia/Shanghai", "2027-01-03T16:00:00.000Z"),
            ("2027-01-04 06:30", "-05:00", "2027-01-04T11:30:00.000Z"),
            ("2027-01-04T06:30:00.000000001Z", "Asia/Shanghai", "2027-01-04T06:30:00.000000001Z"),
            ("2027-01-04 06:30:15+0100", "Asia/Shanghai", "2027-01-04T05:30:15.000Z"),
            ("2027-01-04T06:30[Europe/Zurich]", "UTC", "2027-01-04T05:30:00.000Z"),
            ("1h", "UTC", "2027-01-04T19:00:00.000Z"),
            ("-90m", "UTC", "2027-01-04T18:30:00.000Z"),
            ("now-1d", "UTC", "2027-01-03T20:00:00.000Z"),
            ("2 hours ago", "UTC", "2027-01-04T18:00:00.000Z"),
            ("now", "UTC", "2027-01-04T20:00:00.000Z"),
            ("Today", "Asia/Shanghai", "2027-01-04T16:00:00.000Z"),
            ("yesterday", "UTC", "2027-01-03T00:00:00.000Z"),
        ] {
            assert_eq!(parse(text, zone).as_deref(), Ok(expected), "{text} in {zone}");
        }
    }

    #[test]
    fn an_ambiguous_time_is_refused_rather_than_guessed() {
        for text in ["01/02/2027", "1799044200", "06:30", "", "2027-02-30"] {
            assert!(parse(text, "UTC").unwrap_err().starts_with("not a time"), "{text}");
        }
        for text in ["2026-10-25 02:30", "2027-03-28 02:30"] {
            assert!(parse(text, "Europe/Zurich").unwrap_err().contains("add its offset"), "{text}");
        }
    }
}
