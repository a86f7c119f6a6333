//! Which period a reading belongs to.

use std::sync::Arc;

use jiff::{ToSpan, civil::Date, tz::TimeZone};
use serde::Deserialize;

use crate::{Span, Time};

/// A family of periods that one stream writes to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Collection {
    /// Safe as a file name and as a MongoDB collection name.
    pub name: Arc<str>,
    pub stream: Arc<str>,
    pub period: PeriodLength,
}

/// How often a collection rolls, by the reading's time in UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PeriodLength {
    Day,
    #[default]
    Week,
    Month,
}

impl PeriodLength {
    /// The period that holds `time`. Weeks are ISO weeks.
    pub fn span(self, time: Time) -> Span {
        let date = date_of(time);
        let (first, length) = match self {
            Self::Day => (date, 1.day()),
            Self::Week => (date - date.weekday().to_monday_zero_offset().days(), 1.week()),
            Self::Month => (date.first_of_month(), 1.month()),
        };
        Span { start: midnight(first), end: midnight(first + length) }
    }
}

impl Collection {
    /// `gondolas_2027_01_04`, `gondolas_2027_w01` or `gondolas_2027_01`, for the period that holds `time`.
    pub fn period_name(&self, time: Time) -> String {
        let pattern = match self.period {
            PeriodLength::Day => "%Y_%m_%d",
            PeriodLength::Week => "%G_w%V",
            PeriodLength::Month => "%Y_%m",
        };
        format!("{}_{}", self.name, date_of(time).strftime(pattern))
    }
}

fn date_of(time: Time) -> Date {
    TimeZone::UTC.to_datetime(time.timestamp()).date()
}

fn midnight(date: Date) -> Time {
    Time::saturating_from(TimeZone::UTC.to_timestamp(date.into()).expect("the date came from a time"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Time {
        Time::saturating_from(text.parse().unwrap())
    }

    #[test]
    fn periods_follow_the_calendar_in_utc() {
        let time = at("2027-01-02T23:59:59.999999999Z");
        for (period, name, start, end) in [
            (PeriodLength::Day, "g_2027_01_02", "2027-01-02T00:00Z", "2027-01-03T00:00Z"),
            (PeriodLength::Week, "g_2026_w53", "2026-12-28T00:00Z", "2027-01-04T00:00Z"),
            (PeriodLength::Month, "g_2027_01", "2027-01-01T00:00Z", "2027-02-01T00:00Z"),
        ] {
            assert_eq!(Collection { name: "g".into(), stream: "g".into(), period }.period_name(time), name);
            assert_eq!(period.span(time), Span { start: at(start), end: at(end) });
        }
    }
}
