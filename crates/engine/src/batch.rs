//! What travels from the workers to the store: the decoded front of one partition.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use bytes::Bytes;
use ropeway_core::{
    BatchId, Credit, Offset, Readings, Record, Rejection, Span,
    store::{DeadLetter, PeriodNeed},
};

use crate::{assemble::Assembler, checkpoint::Loss, overdraft::Debt};

/// Records waiting to be decoded: a slice, the rest of one, or a gap.
#[derive(Clone)]
pub struct Input {
    pub records: Bytes,
    pub end: Offset,
    pub loss: Option<Loss>,
    /// Returned when the last batch made from the slice has been written.
    pub _credit: Arc<Credit>,
}

pub struct Batch {
    /// The records that this batch covers, kept because the store may yet refuse a reading.
    pub input: Input,
    /// Where each message starts in the input.
    pub starts: Vec<u32>,
    /// The assemble state after the input.
    pub assembler: Assembler,
    pub readings: Arc<Readings>,
    pub groups: Vec<Group>,
    pub rejections: Vec<Rejection>,
    pub mistyped: u64,
    pub credit: Credit,
    pub debt: Debt,
}

/// The readings of a batch that belong to one period.
pub struct Group {
    pub need: PeriodNeed,
    pub range: Range<usize>,
    /// The earliest and latest of their times.
    pub bounds: Span,
}

impl Batch {
    pub fn size_bytes(&self) -> usize {
        self.credit.bytes() + self.debt.bytes()
    }

    /// One dead letter for each message that the decoder rejected or of which `refused` lists a reading.
    pub fn dead_letters(&self, id: BatchId, refused: &[(usize, String)]) -> Vec<DeadLetter> {
        let mut by_message: BTreeMap<u32, Rejection> =
            self.rejections.iter().map(|rejection| (rejection.message, rejection.clone())).collect();
        for (index, reason) in refused {
            let head = self.readings.get(*index).head;
            let rejection = by_message.entry(head.message).or_insert_with(|| Rejection {
                message: head.message,
                stream: Some(self.readings.collections[head.collection as usize].stream.clone()),
                reason: reason.clone(),
                parts: Vec::new(),
            });
            rejection.parts.push(head.part);
        }
        if !refused.is_empty() {
            let mut stored = vec![0_i64; self.starts.len()];
            self.readings.iter().for_each(|reading| stored[reading.head.message as usize] += 1);
            refused.iter().for_each(|(index, _)| stored[self.readings.get(*index).head.message as usize] -= 1);
            for rejection in by_message.values_mut() {
                rejection.parts.sort_unstable();
                rejection.parts.dedup();
                if stored[rejection.message as usize] == 0 {
                    rejection.parts.clear();
                }
            }
        }
        by_message.into_values().map(|rejection| self.dead_letter(id, rejection)).collect()
    }

    fn dead_letter(&self, id: BatchId, rejection: Rejection) -> DeadLetter {
        let records = &self.input.records;
        let record = message_at(records, self.starts[rejection.message as usize]);
        DeadLetter {
            id: id.id(rejection.message),
            arrival: record.arrival,
            topic: record.topic_path().into_owned(),
            attributes: records.slice_ref(record.attributes.0),
            payload: records.slice_ref(record.payload),
            stream: rejection.stream.map(|stream| stream.to_string()),
            reason: rejection.reason,
            parts: rejection.parts,
        }
    }
}

#[inline]
pub fn message_at(records: &[u8], start: u32) -> Record<'_> {
    Record::parse(&records[start as usize..]).expect("assemble found a record here").0
}
