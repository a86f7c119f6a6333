//! Turns readings in arrival order into a run for each period and device, which is what stores take fastest.

use foldhash::HashMap;
use ropeway_core::{Collection, Decoded, Head, Readings, Span, Time, store::PeriodNeed};

use crate::batch::Group;

/// A reading on its way to its place.
#[derive(Clone, Copy, Default)]
struct Entry {
    time: Time,
    chunk: u32,
    index: u32,
}

#[derive(Clone, Copy)]
struct Run {
    group: u32,
    device: u32,
    length: usize,
}

/// A chunk's numbers in terms of the whole batch.
struct Renumbering {
    names: Vec<u32>,
    first_message: u32,
    first_sequence: u32,
}

/// Finds each reading's run, asking a hash table only when the previous answer does not fit.
#[derive(Default)]
struct Sorter {
    out: Readings,
    collection_numbers: HashMap<Collection, u32>,
    /// A collection's number and a period.
    groups: Vec<(u32, Span)>,
    group_numbers: HashMap<(u32, Span), u32>,
    last_group_of_collection: Vec<Option<u32>>,
    runs: Vec<Run>,
    last_run_of_device: Vec<u32>,
    /// Only for devices that are in more than one group.
    run_numbers: HashMap<(u32, u32), u32>,
}

/// Joins consecutive chunks. Within a run, readings are by time, then by arrival.
pub fn regroup(chunks: &[Decoded]) -> (Readings, Vec<Group>) {
    let total = chunks.iter().map(|chunk| chunk.readings.len()).sum();
    let mut sorter = Sorter::default();
    let mut run_of_reading = Vec::with_capacity(total);
    let mut renumberings = Vec::with_capacity(chunks.len());
    let mut first_message = 0;
    for chunk in chunks {
        let names = chunk.readings.names.iter().map(|name| sorter.out.names.intern(name)).collect();
        renumberings.push(Renumbering { names, first_message, first_sequence: run_of_reading.len() as u32 });
        first_message += chunk.messages as u32;
        sorter.assign_runs(&chunk.readings, &mut run_of_reading);
    }

    // A counting sort, which keeps arrival order within each run.
    let Sorter { mut out, groups: periods, runs, .. } = sorter;
    let mut run_order: Vec<usize> = (0..runs.len()).collect();
    run_order.sort_by_key(|&run| runs[run].group);
    let mut next_place = vec![0; runs.len()];
    run_order.iter().fold(0, |place, &run| {
        next_place[run] = place;
        place + runs[run].length
    });
    let mut entries = vec![Entry::default(); total];
    let mut run_of_reading = run_of_reading.into_iter();
    for (chunk, decoded) in (0..).zip(chunks) {
        for ((index, reading), run) in (0..).zip(decoded.readings.iter()).zip(&mut run_of_reading) {
            entries[next_place[run as usize]] = Entry { time: reading.head.time, chunk, index };
            next_place[run as usize] += 1;
        }
    }

    out.reserve(total, chunks.iter().map(|chunk| chunk.readings.value_count()).sum());
    let mut groups = Vec::with_capacity(periods.len());
    for group_runs in run_order.chunk_by(|&a, &b| runs[a].group == runs[b].group) {
        let (collection, span) = periods[runs[group_runs[0]].group as usize];
        let first = out.len();
        let (mut earliest, mut latest) = (Time::MAX, Time::MIN);
        for &run in group_runs {
            let Run { device, length, .. } = runs[run];
            let entries = &mut entries[out.len()..][..length];
            entries.sort_by_key(|entry| entry.time);
            (earliest, latest) = (earliest.min(entries[0].time), latest.max(entries[length - 1].time));
            for entry in entries {
                let renumbering = &renumberings[entry.chunk as usize];
                let reading = chunks[entry.chunk as usize].readings.get(entry.index as usize);
                let message = renumbering.first_message + reading.head.message;
                let sequence = renumbering.first_sequence + entry.index;
                out.push_copy(
                    reading,
                    &renumbering.names,
                    Head { device, collection, message, sequence, ..*reading.head },
                );
            }
        }
        let collection = out.collections[collection as usize].clone();
        groups.push(Group {
            need: PeriodNeed { collection, span, readings: out.len() - first },
            range: first..out.len(),
            bounds: Span { start: earliest, end: Time(latest.0.saturating_add(1)) },
        });
    }
    (out, groups)
}

impl Sorter {
    const NO_RUN: u32 = u32::MAX;

    fn assign_runs(&mut self, chunk: &Readings, run_of_reading: &mut Vec<u32>) {
        let devices: Vec<u32> = chunk.devices.iter().map(|device| self.out.devices.intern(device)).collect();
        let collections: Vec<u32> = chunk.collections.iter().map(|collection| self.collection(collection)).collect();
        self.last_run_of_device.resize(self.out.devices.len(), Self::NO_RUN);
        for reading in chunk.iter() {
            let group = self.group(collections[reading.head.collection as usize], reading.head.time);
            let run = self.run(group, devices[reading.head.device as usize]);
            self.runs[run as usize].length += 1;
            run_of_reading.push(run);
        }
    }

    fn collection(&mut self, collection: &Collection) -> u32 {
        *self.collection_numbers.entry(collection.clone()).or_insert_with(|| {
            self.out.collections.push(collection.clone());
            self.last_group_of_collection.push(None);
            self.out.collections.len() as u32 - 1
        })
    }

    #[inline]
    fn group(&mut self, collection: u32, time: Time) -> u32 {
        let last = &mut self.last_group_of_collection[collection as usize];
        if let Some(group) = last.filter(|&group| self.groups[group as usize].1.contains(time)) {
            return group;
        }
        let key = (collection, self.out.collections[collection as usize].period.span(time));
        *last.insert(*self.group_numbers.entry(key).or_insert_with(|| {
            self.groups.push(key);
            self.groups.len() as u32 - 1
        }))
    }

    #[inline]
    fn run(&mut self, group: u32, device: u32) -> u32 {
        let last = &mut self.last_run_of_device[device as usize];
        let new = self.runs.len() as u32;
        *last = match self.runs.get(*last as usize) {
            Some(run) if run.group == group => return *last,
            Some(run) => {
                self.run_numbers.insert((run.group, device), *last);
                self.run_numbers.get(&(group, device)).copied().unwrap_or(new)
            }
            None => new,
        };
        if *last == new {
            self.runs.push(Run { group, device, length: 0 });
        }
        *last
    }
}
