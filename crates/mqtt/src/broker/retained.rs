//! The last retained message of each topic.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use foldhash::HashMap;
use ropeway_core::{Record, Time};

use crate::publish::expires;

const OVERHEAD_BYTES: usize = 128;

#[derive(Default)]
pub(super) struct Retained {
    offsets: BTreeMap<Box<[u8]>, u64>,
    /// Encoded, by offset.
    records: HashMap<u64, Box<[u8]>>,
    /// When and at which offset, for those that expire.
    expiries: BTreeSet<(i64, u64)>,
    bytes: usize,
}

impl Retained {
    /// An empty payload only removes.
    pub fn keep(&mut self, record: &Record<'_>) {
        if let Some(&old) = self.offsets.get(record.topic) {
            self.remove(old);
        }
        if !record.payload.is_empty() {
            let mut encoded = Vec::new();
            record.encode(&mut encoded);
            self.offsets.insert(record.topic.into(), record.offset.0);
            self.records.insert(record.offset.0, encoded.into());
            self.expiries.extend(expires(record).map(|due| (due, record.offset.0)));
            self.bytes += cost(record);
        }
    }

    pub fn expire(&mut self, now: Time) {
        while self.expiries.first().is_some_and(|&(due, _)| due <= now.0)
            && let Some((_, offset)) = self.expiries.pop_first()
        {
            self.remove(offset);
        }
    }

    /// By how much keeping `record` would raise [`Retained::bytes`].
    pub fn growth(&self, record: &Record<'_>) -> usize {
        cost(record).saturating_sub(self.of_topic(record.topic).map_or(0, |old| cost(&old)))
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn at(&self, offset: u64) -> Option<Record<'_>> {
        Some(Record::parse(self.records.get(&offset)?)?.0)
    }

    /// By topic.
    pub fn starting_at<'a>(&'a self, topic: &[u8]) -> impl Iterator<Item = Record<'a>> + use<'a> {
        let offsets = self.offsets.range::<[u8], _>((Bound::Included(topic), Bound::Unbounded));
        offsets.filter_map(|(_, &offset)| self.at(offset))
    }

    fn remove(&mut self, offset: u64) {
        let Some(encoded) = self.records.remove(&offset) else { return };
        let Some((record, _)) = Record::parse(&encoded) else { return };
        self.offsets.remove(record.topic);
        if let Some(due) = expires(&record) {
            self.expiries.remove(&(due, offset));
        }
        self.bytes -= cost(&record);
    }

    fn of_topic(&self, topic: &[u8]) -> Option<Record<'_>> {
        self.at(*self.offsets.get(topic)?)
    }
}

fn cost(record: &Record<'_>) -> usize {
    record.encoded_len() + record.topic.len() + OVERHEAD_BYTES
}
