//! `[log]`.

use bytesize::ByteSize;
use serde::Deserialize;

use super::{Invalid, values};

const MIN_SIZE: ByteSize = ByteSize::mb(1);

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [log] section")]
pub struct LogConfig {
    #[serde(deserialize_with = "values::size")]
    pub max_size: ByteSize,
}

impl LogConfig {
    pub(super) fn validate(&self) -> Result<(), Invalid> {
        if self.max_size < MIN_SIZE {
            let message = format!("max_size of {} is too small to work; give it at least 1MiB", self.max_size);
            return Err(Invalid::at(&["log", "max_size"], message));
        }
        Ok(())
    }
}

impl Default for LogConfig {
    fn default() -> Self {
        Self { max_size: ByteSize::gib(10) }
    }
}
