//! The 12-byte id of a reading or dead letter: slot (4 bytes), batch number (5), sequence (3), all big-endian, so
//! that one batch is one range and the ids of a partition rise in arrival order.

use std::{fmt, ops::RangeInclusive};

use serde::{Deserialize, Serialize};

/// One batch of one partition. A number is never used twice in a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BatchId {
    pub slot: u32,
    pub number: u64,
}

impl BatchId {
    #[inline]
    pub fn id(self, sequence: u32) -> Id {
        debug_assert!(self.number < 1 << 40 && sequence <= Id::MAX_SEQUENCE);
        let mut bytes = [0; 12];
        bytes[..4].copy_from_slice(&self.slot.to_be_bytes());
        bytes[4..].copy_from_slice(&(self.number << 24 | u64::from(sequence)).to_be_bytes());
        Id(bytes)
    }

    /// Every id that this batch can hold, and no other.
    pub fn ids(self) -> RangeInclusive<Id> {
        self.id(0)..=self.id(Id::MAX_SEQUENCE)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub [u8; 12]);

impl Id {
    pub const MAX_SEQUENCE: u32 = (1 << 24) - 1;
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}
