//! Decodes one input in parallel chunks and puts them back in order.
//!
//! How much a message expands is known only afterwards, so a job has an allowance. If that runs out, the batch ends
//! early and the rest of the input waits for its own turn.

use std::{mem, sync::Arc};

use parking_lot::Mutex;
use ropeway_core::{Credit, Decoded, Decoder, Rejection};

use crate::{
    assemble::Assembler,
    batch::{Batch, Input, message_at},
    overdraft::Overdraft,
    regroup::regroup,
    workers::Job,
};

/// Small enough to stay in a core's cache with what it decodes to.
const CHUNK_BYTES: u32 = 256 << 10;
/// Bounds what chunks already under way can add once the allowance is spent.
const MAX_DECODED_CHUNK_BYTES: usize = 4 << 20;
/// A rejection, and the dead letter that it becomes.
const REJECTION_BYTES: usize = 384;

/// Takes the batch and whatever of the input it does not cover.
pub type OnDecoded = Box<dyn FnOnce(Batch, Option<Input>) + Send>;

pub struct DecodeJob {
    input: Input,
    starts: Vec<u32>,
    /// The first message of each chunk, then the number of messages.
    chunk_bounds: Vec<usize>,
    before: Assembler,
    after: Assembler,
    allowance: usize,
    overdraft: Arc<Overdraft>,
    progress: Mutex<Progress>,
}

struct Progress {
    decoded: Vec<Decoded>,
    decoded_bytes: usize,
    unfinished: usize,
    ending: Option<(Credit, OnDecoded)>,
}

impl DecodeJob {
    /// The credit to ask for, given how many times its size the partition's last batch decoded to.
    pub fn allowance(input: &Input, expansion: f64) -> usize {
        (input.records.len() as f64 * expansion.max(1.0) * 1.25) as usize + CHUNK_BYTES as usize
    }

    pub fn new(
        input: Input,
        before: Assembler,
        credit: Credit,
        overdraft: Arc<Overdraft>,
        on_decoded: OnDecoded,
    ) -> Self {
        let mut after = before.clone();
        let starts = after.assemble(&input.records);
        let mut chunk_bounds = vec![0];
        let mut first = 0;
        while chunk_bounds.len() == 1 || first < starts.len() {
            first += starts[first..].partition_point(|start| start - starts[first] < CHUNK_BYTES);
            chunk_bounds.push(first);
        }
        let chunks = chunk_bounds.len() - 1;
        let allowance = credit.bytes();
        let progress = Mutex::new(Progress {
            decoded: (0..chunks).map(|_| Decoded::default()).collect(),
            decoded_bytes: 0,
            unfinished: chunks,
            ending: Some((credit, on_decoded)),
        });
        Self { input, starts, chunk_bounds, before, after, allowance, overdraft, progress }
    }

    fn finish(&self, mut chunks: Vec<Decoded>, mut credit: Credit, on_decoded: OnDecoded) {
        let is_whole = |(chunk, bounds): (&Decoded, &[usize])| chunk.messages == bounds[1] - bounds[0];
        chunks.truncate(chunks.iter().zip(self.chunk_bounds.windows(2)).take_while(|pair| is_whole(*pair)).count() + 1);
        let starts = self.starts[..chunks.iter().map(|chunk| chunk.messages).sum()].to_vec();

        let mut input = self.input.clone();
        let (assembler, rest) = match self.starts.get(starts.len()) {
            None => (self.after.clone(), None),
            Some(&cut) => {
                let rest = Input { records: input.records.split_off(cut as usize), ..self.input.clone() };
                input.end = message_at(&rest.records, 0).offset;
                let mut assembler = self.before.clone();
                assembler.assemble(&input.records);
                (assembler, Some(rest))
            }
        };

        let (readings, groups) = regroup(&chunks);
        let mistyped = chunks.iter().map(|chunk| chunk.mistyped).sum();
        let mut rejections = Vec::new();
        for (chunk, &first) in chunks.into_iter().zip(&self.chunk_bounds) {
            let renumber = |rejection: Rejection| Rejection { message: first as u32 + rejection.message, ..rejection };
            rejections.extend(chunk.rejections.into_iter().map(renumber));
        }
        let size = readings.size_bytes() + rejections.len() * REJECTION_BYTES;
        credit.shrink_to(size);
        let debt = self.overdraft.draw(size - credit.bytes());
        let readings = readings.into();
        on_decoded(Batch { input, starts, assembler, readings, groups, rejections, mistyped, credit, debt }, rest);
    }
}

impl Job for DecodeJob {
    fn chunks(&self) -> usize {
        self.chunk_bounds.len() - 1
    }

    fn run(&self, chunk: usize, decoder: &mut dyn Decoder) -> bool {
        let room = self.allowance.saturating_sub(self.progress.lock().decoded_bytes);
        let starts = &self.starts[self.chunk_bounds[chunk]..self.chunk_bounds[chunk + 1]];
        let mut decoded = Decoded::default();
        // The first chunk always runs, so that every job moves the cursor.
        if room > 0 || chunk == 0 {
            self.overdraft.wait_until_within_limit();
            let messages: Vec<_> = starts.iter().map(|&start| message_at(&self.input.records, start)).collect();
            decoded = decoder.decode(&messages, room.min(MAX_DECODED_CHUNK_BYTES));
        }

        let mut progress = self.progress.lock();
        progress.decoded_bytes += decoded.readings.size_bytes() + decoded.rejections.len() * REJECTION_BYTES;
        if decoded.messages < starts.len() {
            // The batch ends here, so later chunks would be decoded in vain.
            progress.decoded_bytes += self.allowance;
        }
        progress.decoded[chunk] = decoded;
        progress.unfinished -= 1;
        let is_spent = progress.decoded_bytes >= self.allowance;
        if progress.unfinished == 0 {
            let (credit, on_decoded) = progress.ending.take().expect("only one chunk is the last");
            let chunks = mem::take(&mut progress.decoded);
            drop(progress);
            self.finish(chunks, credit, on_decoded);
        }
        is_spent
    }
}
