//! What a subscriber has yet to be sent: a cursor, refined to a few stretches of the log so that one that wants little
//! need not read the rest. Its size does not depend on how far behind it is.

use std::{collections::VecDeque, ops::Range};

use ropeway_core::Record;
use serde::{Deserialize, Serialize};

use super::{delivery::Stop, passages::Passages};

const MAX_STRETCHES: usize = 16;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Stretch {
    pub start: u64,
    pub end: u64,
    /// A message counts once for each filter that it matched. Those not found again were skipped.
    pub matches: u64,
    has_gap: bool,
    /// It was put back, so what follows it may have been delivered.
    #[serde(default)]
    is_restored: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Backlog(VecDeque<Stretch>);

impl Stretch {
    pub fn new(Range { start, end }: Range<u64>, matches: u64) -> Self {
        Self { start, end, matches, has_gap: false, is_restored: false }
    }
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self) -> u64 {
        self.0.iter().take(MAX_STRETCHES).map(|stretch| stretch.matches).sum()
    }

    /// One commit's stretches may come in any order. One with a gap is not extended, so that it ends and is reported.
    pub fn push(&mut self, mut new: Stretch) {
        let mut is_full = self.0.len() >= MAX_STRETCHES;
        while let Some(last) =
            self.0.pop_back_if(|last| !last.has_gap && !last.is_restored && (is_full || new.start <= last.end))
        {
            is_full = false;
            new = Stretch::new(last.start.min(new.start)..last.end.max(new.end), last.matches + new.matches);
        }
        self.0.push_back(new);
    }

    /// Puts back one message that was taken.
    pub fn restore(&mut self, offset: u64) {
        match self.0.front_mut() {
            Some(next) if next.start == offset + 1 => (next.start, next.matches) = (offset, next.matches + 1),
            _ => self.0.push_front(Stretch { is_restored: true, ..Stretch::new(offset..offset + 1, 1) }),
        }
    }

    /// Shows `take` each record before `before` until it stops at one. It returns how many filters matched.
    pub fn drain(
        &mut self,
        passages: &Passages<'_>,
        before: u64,
        skipped: &mut u64,
        mut take: impl FnMut(&Record<'_>) -> Result<u64, Stop>,
    ) -> Result<(), Stop> {
        while let Some(stretch) = self.0.front_mut().filter(|stretch| stretch.start < before) {
            let chunk = passages.find(stretch.start..stretch.end)?;
            stretch.has_gap |= chunk.has_gap;
            let end = stretch.end.min(chunk.offsets.end).min(before);
            for record in chunk.records_from(stretch.start).take_while(|record| record.offset.0 < end) {
                stretch.start = record.offset.0;
                stretch.matches = stretch.matches.saturating_sub(take(&record)?);
            }
            stretch.start = end;
            if end == stretch.end {
                *skipped += if stretch.has_gap { stretch.matches } else { 0 };
                self.0.pop_front();
            }
        }
        Ok(())
    }
}
