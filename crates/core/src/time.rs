//! Time as an integer; `jiff` is used only at the edges.

use std::{fmt, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Nanoseconds since 1970 in UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(pub i64);

impl Time {
    pub const MIN: Self = Self(i64::MIN);
    pub const MAX: Self = Self(i64::MAX);

    pub fn now() -> Self {
        Self::saturating_from(Timestamp::now())
    }

    pub const fn from_millis(millis: i64) -> Self {
        Self(millis.saturating_mul(1_000_000))
    }

    /// Times outside the years 1677 to 2262 become [`Time::MIN`] or [`Time::MAX`].
    pub fn saturating_from(timestamp: Timestamp) -> Self {
        Self::clamped(timestamp.as_nanosecond())
    }

    pub fn timestamp(self) -> Timestamp {
        Timestamp::from_nanosecond(self.0.into()).expect("jiff covers every i64 of nanoseconds")
    }

    /// Whole milliseconds, rounded towards the past.
    pub const fn millis(self) -> i64 {
        self.0.div_euclid(1_000_000)
    }

    pub fn plus(self, duration: Duration) -> Self {
        Self::clamped(i128::from(self.0) + duration.as_nanos() as i128)
    }

    pub fn minus(self, duration: Duration) -> Self {
        Self::clamped(i128::from(self.0) - duration.as_nanos() as i128)
    }

    /// Zero if `earlier` is in fact later, as after a clock jump.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0).max(0) as u64)
    }

    /// How many decimals of a second show this time exactly: 3, 6 or 9.
    pub const fn decimals(self) -> usize {
        match self.0 {
            nanos if nanos % 1_000_000 == 0 => 3,
            nanos if nanos % 1_000 == 0 => 6,
            _ => 9,
        }
    }

    fn clamped(nanos: i128) -> Self {
        Self(nanos.clamp(i64::MIN.into(), i64::MAX.into()) as i64)
    }
}

/// RFC 3339 in UTC with 3, 6 or 9 decimals, whichever is the shortest that is exact.
impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimals = self.decimals();
        write!(f, "{:.decimals$}", self.timestamp())
    }
}

/// From `start` up to, but not including, `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Span {
    pub start: Time,
    pub end: Time,
}

impl Span {
    pub const ALL: Self = Self { start: Time::MIN, end: Time::MAX };

    #[inline]
    pub fn contains(self, time: Time) -> bool {
        self.start <= time && time < self.end
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn display_keeps_every_nanosecond() {
        assert_eq!(Time(1_799_044_200_000_000_000).to_string(), "2027-01-04T06:30:00.000Z");
        assert_eq!(Time(1_799_044_200_250_000_000).to_string(), "2027-01-04T06:30:00.250Z");
        assert_eq!(Time(1_799_044_200_250_010_000).to_string(), "2027-01-04T06:30:00.250010Z");
        assert_eq!(Time(1_799_044_200_000_000_001).to_string(), "2027-01-04T06:30:00.000000001Z");
    }
}
