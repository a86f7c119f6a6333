//! How many bytes a partition holds below each offset.

use std::collections::VecDeque;

/// The bytes in each run of a partition's offsets, taken to be spread evenly within the run.
#[derive(Debug, Default)]
pub struct Sizes {
    start: u64,
    /// Each run's end and bytes.
    runs: VecDeque<(u64, u64)>,
}

impl Sizes {
    /// Returns the bytes added. The last run grows until it has `run_bytes`.
    pub fn extend(&mut self, end: u64, record_bytes: u64, run_bytes: u64) -> u64 {
        let bytes = end.saturating_sub(self.runs.back().map_or(self.start, |(end, _)| *end)) * record_bytes;
        match self.runs.back_mut() {
            _ if bytes == 0 => {}
            Some(last) if last.1 < run_bytes => *last = (end, last.1 + bytes),
            _ => self.runs.push_back((end, bytes)),
        }
        bytes
    }

    /// Forgets what is below `low`.
    pub fn cut(&mut self, low: u64) {
        while let Some((end, _)) = self.runs.pop_front_if(|(end, _)| *end <= low) {
            self.start = end;
        }
        let gone = self.below(low);
        self.start = self.start.max(low);
        self.runs.front_mut().into_iter().for_each(|(_, bytes)| *bytes -= gone);
    }

    pub fn below(&self, offset: u64) -> u64 {
        let within = |(start, end, bytes): (u64, u64, u64)| part(bytes, offset.clamp(start, end) - start, end - start);
        self.spans().map(within).sum()
    }

    /// The first offset with at least `bytes` below it, or else the end.
    pub fn after(&self, mut bytes: u64) -> u64 {
        let mut offset = self.start;
        for (start, end, run_bytes) in self.spans() {
            if bytes < run_bytes {
                return end - part(end - start, run_bytes - bytes, run_bytes);
            }
            (bytes, offset) = (bytes - run_bytes, end);
        }
        offset
    }

    fn spans(&self) -> impl Iterator<Item = (u64, u64, u64)> {
        self.runs.iter().scan(self.start, |start, &(end, bytes)| Some((std::mem::replace(start, end), end, bytes)))
    }
}

fn part(whole: u64, numerator: u64, denominator: u64) -> u64 {
    (u128::from(whole) * u128::from(numerator) / u128::from(denominator)) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_follow_runs_of_small_and_large_records() {
        let mut sizes = Sizes::default();
        sizes.cut(100);
        assert_eq!(sizes.extend(200, 10, 500), 1000);
        assert_eq!(sizes.extend(210, 1000, 500), 10_000);
        assert_eq!(sizes.extend(205, 1000, 500), 0);
        assert_eq!([0, 150, 200, 205, 999].map(|offset| sizes.below(offset)), [0, 500, 1000, 6000, 11_000]);
        assert_eq!([0, 1, 1000, 1001, 99_999].map(|bytes| sizes.after(bytes)), [100, 101, 200, 201, 210]);
        sizes.cut(202);
        assert_eq!(sizes.below(u64::MAX), 8000);
        sizes.cut(300);
        assert_eq!((sizes.below(u64::MAX), sizes.extend(301, 7, 500)), (0, 7));
    }
}
