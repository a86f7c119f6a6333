//! Sizes, durations and the like as people write them. Each is also taken in quotes, so that `"${VAR}"` can give it.

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use bytesize::ByteSize;
use serde::de::{self, Deserializer, Unexpected, Visitor};

pub fn size<'de, D: Deserializer<'de>>(input: D) -> Result<ByteSize, D::Error> {
    input.deserialize_any(Scalar {
        expected: "a size such as \"512MiB\" or \"1.5 GB\"",
        parse: |text| text.parse().ok(),
    })
}

pub fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    input.deserialize_any(Scalar {
        expected: "a duration with its unit, such as \"500ms\" or \"2s\"",
        parse: |text| humantime::parse_duration(text).ok(),
    })
}

pub fn count<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    input.deserialize_any(Scalar {
        expected: "a whole number of at least 1",
        parse: |text| text.parse().ok().filter(|&count| count > 0),
    })
}

pub fn flag<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    input.deserialize_any(Scalar { expected: "true or false", parse: |text| text.parse().ok() })
}

/// A port alone means loopback. Host names other than `localhost` are refused: a listener binds to an address.
pub fn address<'de, D: Deserializer<'de>>(input: D) -> Result<SocketAddr, D::Error> {
    input.deserialize_any(Scalar {
        expected: "an IP address and a port, such as \"127.0.0.1:1883\"",
        parse: |text| match text.strip_prefix("localhost:").unwrap_or(text).parse::<u16>() {
            Ok(port) => Some((Ipv4Addr::LOCALHOST, port).into()),
            Err(_) => text.parse().ok(),
        },
    })
}

/// Parses the text of a string, number or boolean.
struct Scalar<T> {
    expected: &'static str,
    parse: fn(&str) -> Option<T>,
}

impl<T> Scalar<T> {
    fn read<E: de::Error>(self, text: impl ToString, found: Unexpected<'_>) -> Result<T, E> {
        (self.parse)(text.to_string().trim()).ok_or_else(|| E::invalid_value(found, &self))
    }
}

impl<T> Visitor<'_> for Scalar<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.expected)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        self.read(text, Unexpected::Str(text))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.read(number, Unexpected::Signed(number))
    }

    fn visit_bool<E: de::Error>(self, flag: bool) -> Result<T, E> {
        self.read(flag, Unexpected::Bool(flag))
    }
}
