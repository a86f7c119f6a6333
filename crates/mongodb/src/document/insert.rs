//! Cuts writes into `insert` commands, one at a time, so that a batch is never held twice over.

use std::sync::Arc;

use bson::{RawDocumentBuf, doc, spec::ElementType};
use foldhash::HashMap;
use ropeway_core::store::{Refusal, Write};

use super::encode::{Keys, Writer};
use crate::{Layout, connection::write_concern};

const COMMAND_DOCUMENTS: usize = 10_000;
/// A larger document goes alone.
const COMMAND_BYTES: usize = 2 << 20;

#[derive(Clone)]
pub struct Insert {
    pub command: RawDocumentBuf,
    /// For each document, the index of its write and of its reading there.
    pub origins: Vec<(u32, u32)>,
}

pub struct Inserts {
    /// What is left of each write, with its index: those of one period together, and the next one last.
    pending: Vec<(usize, Write)>,
    /// By the address of their batch, which many writes may share.
    keys: HashMap<usize, Keys>,
    layout: Layout,
    refusals: Vec<Refusal>,
}

impl Inserts {
    pub fn new(writes: &[Write], layout: Layout) -> Self {
        let mut pending: Vec<_> = writes.iter().cloned().enumerate().collect();
        pending.sort_by(|(_, a), (_, b)| a.period.cmp(&b.period));
        pending.reverse();
        Self { pending, keys: HashMap::default(), layout, refusals: Vec::new() }
    }

    pub fn is_finished(&self) -> bool {
        self.pending.is_empty()
    }

    /// The readings that were left out for their size.
    pub fn into_refusals(self) -> Vec<Refusal> {
        self.refusals
    }

    /// Adds documents for `period` until it has no more or the command is full.
    fn fill(&mut self, period: &str, writer: &mut Writer, origins: &mut Vec<(u32, u32)>) {
        let limit = max_document_bytes(self.layout);
        while let Some((index, write)) = self.pending.last_mut().filter(|(_, write)| *write.period == *period) {
            let Write { batch, readings, range, .. } = write;
            let keys = self.keys.entry(Arc::as_ptr(readings).addr()).or_insert_with(|| Keys::new(&readings.names));
            writer.bytes.reserve((range.len() * 256).min(COMMAND_BYTES.saturating_sub(writer.bytes.len())));
            while range.start < range.end {
                let reading = readings.get(range.start);
                let element = writer.index(origins.len());
                writer.bytes[element] = ElementType::EmbeddedDocument as u8;
                let start = writer.bytes.len();
                writer.reading(batch.id(reading.head.sequence), reading, keys);
                let size = writer.bytes.len() - start;
                if size > limit {
                    writer.bytes.truncate(element);
                    let reason = too_large(size, self.layout);
                    self.refusals.push(Refusal { write: *index, reading: range.start, reason });
                } else if origins.len() == COMMAND_DOCUMENTS
                    || writer.bytes.len() > COMMAND_BYTES && !origins.is_empty()
                {
                    writer.bytes.truncate(element);
                    return;
                } else {
                    origins.push((*index as u32, range.start as u32));
                }
                range.start += 1;
            }
            self.pending.pop();
        }
    }
}

impl Iterator for Inserts {
    type Item = Insert;

    fn next(&mut self) -> Option<Insert> {
        loop {
            let period = self.pending.last()?.1.period.clone();
            let head = doc! { "insert": &*period, "ordered": false, "writeConcern": write_concern() };
            let mut writer = Writer::default();
            writer.bytes = head.to_vec().expect("the keys hold no NUL");
            // Reopens the document, to add the array in place.
            writer.bytes.pop();
            let element = writer.key("documents");
            writer.bytes[element] = ElementType::Array as u8;
            let array = writer.open();
            let mut origins = Vec::new();
            self.fill(&period, &mut writer, &mut origins);
            writer.close(array);
            writer.close(0);
            if !origins.is_empty() {
                let command = RawDocumentBuf::from_bytes(writer.bytes).expect("the document was closed");
                return Some(Insert { command, origins });
            }
        }
    }
}

/// A bucket holds a reading three times: as itself, as its minimum and as its maximum.
fn max_document_bytes(layout: Layout) -> usize {
    match layout {
        Layout::Timeseries => 4 << 20,
        Layout::Documents => 16 << 20,
    }
}

fn too_large(size: usize, layout: Layout) -> String {
    let remedy = match layout {
        Layout::Timeseries => "(4 MiB) in a time-series collection; layout \"documents\" takes up to 16 MiB",
        Layout::Documents => "(16 MiB) for a document; send it in parts",
    };
    format!(
        "the reading is {size} bytes as BSON, over MongoDB's limit of {} bytes {remedy}",
        max_document_bytes(layout)
    )
}
