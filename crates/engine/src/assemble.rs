//! The sequential stage of reading. It owns all of a partition's state, which commits with the cursor.

use ropeway_core::{Origin, Record, RecordKind};
use serde::{Deserialize, Serialize};

/// Beyond this many producers in one partition, the one silent for longest is forgotten.
const MAX_MARKS: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Assembler {
    /// Each producer's highest sequence, the most recent producer last.
    marks: Vec<(String, u64)>,
}

impl Assembler {
    /// Where each message to decode starts in `records`: all but control entries, tombstones and repeats.
    pub fn assemble(&mut self, records: &[u8]) -> Vec<u32> {
        let mut starts = Vec::new();
        let mut start = 0;
        while let Some((record, length)) = Record::parse(&records[start..]) {
            if record.attributes.origin().is_none_or(|origin| self.is_new(origin)) && record.kind == RecordKind::Message
            {
                starts.push(start as u32);
            }
            start += length;
        }
        starts
    }

    fn is_new(&mut self, origin: Origin<'_>) -> bool {
        match self.marks.iter().rposition(|(producer, _)| producer == origin.producer) {
            Some(index) if origin.sequence <= self.marks[index].1 => return false,
            Some(index) => {
                self.marks[index].1 = origin.sequence;
                self.marks[index..].rotate_left(1);
            }
            None => {
                self.marks.drain(..self.marks.len().saturating_sub(MAX_MARKS - 1));
                self.marks.push((origin.producer.to_owned(), origin.sequence));
            }
        }
        true
    }
}
