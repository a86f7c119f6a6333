//! `[flow]`, and the budgets that follow from it.

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer};

use super::{Invalid, values};
use crate::memory;

const MIN_MEMORY: ByteSize = ByteSize::mib(16);
/// A message is held whole by the listener, the log, a decoder and the store.
const PACKETS_IN_MEMORY: u64 = 4;
const MAX_INTAKE_BYTES: u64 = 32 << 20;
const MAX_BROKER_BYTES: u64 = 256 << 20;
const MAX_DEFAULT_RETAINED: ByteSize = ByteSize::mib(128);
/// Larger budgets than these shares buy little, so a large machine gets them only by asking.
const MAX_DEFAULT_BUDGETS: ByteSize = ByteSize::mib(512);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [flow] section")]
pub struct FlowConfig {
    #[serde(deserialize_with = "some_size")]
    memory_limit: Option<ByteSize>,
    /// `None` leaves it to the size of the disk.
    #[serde(deserialize_with = "some_size")]
    pub disk_reserve: Option<ByteSize>,
}

impl FlowConfig {
    /// By default 60% of what there is: the rest is for sockets, the page cache and other programs.
    pub fn memory_limit(&self) -> ByteSize {
        let default = || memory::allowed_bytes().map_or(MAX_DEFAULT_BUDGETS, |bytes| ByteSize(bytes / 10 * 6));
        self.memory_limit.unwrap_or_else(|| default().max(MIN_MEMORY))
    }

    pub fn reader_bytes(&self) -> usize {
        (self.budgets() / 2) as usize
    }

    /// Credits come back at every sync, so more than a few syncs' worth buys no speed.
    pub fn intake_bytes(&self) -> usize {
        (self.budgets() / 16).min(MAX_INTAKE_BYTES) as usize
    }

    /// What the budgets of subscribers, sessions and retained messages are shares of.
    pub fn broker_bytes(&self) -> usize {
        (self.budgets() / 8).min(MAX_BROKER_BYTES) as usize
    }

    /// Beyond it messages are refused, so it grows with the machine.
    pub fn retained_size(&self) -> ByteSize {
        ByteSize(self.memory_limit().as_u64() / 16).min(MAX_DEFAULT_RETAINED)
    }

    /// For the slices of all Kafka sources together. Their copies and librdkafka take about twice as much again.
    pub(super) fn mirror_bytes(&self) -> usize {
        (self.budgets() / 32) as usize
    }

    pub(super) fn validate(&self, max_packet_size: ByteSize) -> Result<(), Invalid> {
        let (limit, for_packets) = (ByteSize(self.budgets()), max_packet_size * PACKETS_IN_MEMORY);
        if limit < MIN_MEMORY {
            let message = format!("memory_limit of {limit} is too small to work; give it at least {MIN_MEMORY}");
            return Err(Invalid::at(&["flow", "memory_limit"], message));
        }
        if limit < for_packets {
            let message = format!("packets of {max_packet_size} need a [flow] memory_limit of at least {for_packets}");
            return Err(Invalid::at(&["mqtt", "max_packet_size"], message));
        }
        Ok(())
    }

    /// What the budgets are shares of.
    fn budgets(&self) -> u64 {
        self.memory_limit.unwrap_or_else(|| self.memory_limit().min(MAX_DEFAULT_BUDGETS)).as_u64()
    }
}

pub(super) fn some_size<'de, D: Deserializer<'de>>(input: D) -> Result<Option<ByteSize>, D::Error> {
    values::size(input).map(Some)
}
