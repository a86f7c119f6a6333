//! Opening a log: read every header and summary, changing nothing; scan what has no index; then tidy up.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    path::Path,
};

use ropeway_core::Time;

use crate::{
    LogOptions, OpenError,
    block::Block,
    disk::{Access, Directory, PAGE, unless_absent},
    envelope::{self, Magic, Newer},
    frame::MAX_FRAME_BYTES,
    index,
    scan::{End, scan},
    segment::{self, Head, Header, Identity, Segment, index_name, parse_name, segment_name},
    state::{self, Cursors, State, StateFiles},
};

/// More offsets than a frame can hold.
const FRAME_OFFSETS: u64 = MAX_FRAME_BYTES as u64 / 16;

pub struct Recovered {
    pub files: StateFiles,
    pub state: State,
    pub segments: VecDeque<Segment>,
    pub next_offset: u64,
}

/// What the directory holds, or ought to, under one first offset.
#[derive(Default)]
struct Found {
    /// Of the segment file, if there is one.
    length: Option<u64>,
    header: Option<Header>,
    summary: Option<Vec<u8>>,
    end: Option<End>,
}

pub fn recover(directory: &(dyn Directory + 'static), options: &LogOptions) -> Result<Recovered, OpenError> {
    let failed = |error| OpenError::Io { path: options.dir.clone(), error };
    let (mut found, saved) = survey(directory, &options.dir)?;
    let is_new = found.is_empty() && saved.is_none();
    let (mut files, mut state) = match saved {
        Some(saved) => saved,
        None if is_new => (StateFiles { identity: Identity::random(), generation: 0 }, State::default()),
        None => {
            let header = found.values().find_map(|found| found.header);
            let header = header.ok_or_else(|| OpenError::Unrecognizable { dir: options.dir.clone() })?;
            tracing::warn!("the log's state files are damaged or missing; its readers will restore their cursors");
            let start = found.keys().copied().fold(header.first, u64::min);
            (StateFiles { identity: header.identity, generation: 0 }, State { start, ..State::default() })
        }
    };
    let identity = files.identity;
    if let Some(header) = found.values().filter_map(|found| found.header).find(|header| header.identity != identity) {
        return Err(OpenError::Foreign { file: options.dir.join(segment_name(header.first)) });
    }

    note_ends(&mut found, &state);
    let last_first = found.keys().next_back().copied().unwrap_or(0);
    let mut segments = VecDeque::new();
    let mut leftovers = Vec::new();
    for (first, found) in found {
        let previous_end = segments.back().map_or(state.start, |segment: &Segment| segment.end);
        let segment = if first < state.start {
            Segment::new(first)
        } else {
            load(directory, identity, first, &found, previous_end).map_err(failed)?
        };
        if segment.is_empty() {
            leftovers.push(first);
        } else {
            state.head = Head { segment: first, end: segment.end };
            segments.push_back(segment);
        }
    }

    let cursors_of = |reader: &String| {
        let saved = state.readers.iter().find(|saved| saved.reader == *reader);
        Cursors { reader: reader.clone(), cursors: saved.map_or(state.released, |saved| saved.cursors) }
    };
    state.readers = options.readers.iter().map(cursors_of).collect();
    let save = if is_new { StateFiles::save } else { StateFiles::save_unless_full };
    state::NAMES.iter().try_for_each(|_| save(&mut files, directory, &state)).map_err(failed)?;
    leftovers.into_iter().try_for_each(|first| remove_files(directory, first)).map_err(failed)?;
    directory.sync().map_err(failed)?;

    // A log takes less than a record a nanosecond, so its age is above every offset that it has ever given out, even
    // those that it has forgotten by being restored from a backup.
    let age = Time::now().since(identity.created).as_nanos() as u64;
    let next_offset = if is_new { 0 } else { age.max(state.head.end.max(last_first) + FRAME_OFFSETS) };
    Ok(Recovered { files, state, segments, next_offset })
}

pub fn remove_files(directory: &dyn Directory, first: u64) -> io::Result<()> {
    [index_name(first), segment_name(first)].iter().try_for_each(|name| unless_absent(directory.remove(name)).map(drop))
}

type Survey = (BTreeMap<u64, Found>, Option<(StateFiles, State)>);

fn survey(directory: &(dyn Directory + 'static), dir: &Path) -> Result<Survey, OpenError> {
    let body = |name: &str, magic: &Magic, length: usize| {
        let bytes = directory.read(name, 0, length).map_err(|error| OpenError::Io { path: dir.join(name), error })?;
        let newer = |Newer(version)| OpenError::Newer { file: dir.join(name), version };
        Ok::<_, OpenError>(envelope::unwrap(magic, &bytes).map_err(newer)?.map(<[u8]>::to_vec))
    };
    let mut found = BTreeMap::<u64, Found>::new();
    let mut saved = Vec::new();
    for (name, length) in directory.list().map_err(|error| OpenError::Io { path: dir.to_owned(), error })? {
        if state::NAMES.contains(&name.as_str()) {
            saved.extend(body(&name, state::MAGIC, length as usize)?.and_then(|body| StateFiles::decode(&body).ok()));
        } else if let Some(first) = parse_name(&name) {
            let found = found.entry(first).or_default();
            if name == index_name(first) {
                found.summary = body(&name, index::MAGIC, PAGE)?;
            } else {
                let header = body(&name, segment::MAGIC, PAGE)?.and_then(|body| Header::decode(&body).ok());
                // A crash while recycling can leave the header of the file's other name.
                found.header = header.filter(|header| header.first == first);
                found.length = Some(length);
            }
        }
    }
    Ok((found, saved.into_iter().max_by_key(|(files, _)| files.generation)))
}

/// Notes where the state and the following headers say that each segment ends, which also brings missing ones to light.
fn note_ends(found: &mut BTreeMap<u64, Found>, state: &State) {
    if state.head.end > state.start {
        found.entry(state.head.segment).or_default().end = Some(End::AtLeast(state.head.end));
    }
    let headers: Vec<_> = found.values().filter_map(|found| found.header).collect();
    for Header { first, previous, .. } in headers {
        // Whatever lies between was abandoned before its first frame was acknowledged.
        for (&abandoned, found) in found.range_mut(previous.end.min(first)..first) {
            found.end.get_or_insert(End::Exactly(abandoned));
        }
        if previous.end > state.start {
            found.entry(previous.segment).or_default().end = Some(End::Exactly(previous.end));
        }
    }
}

fn load(
    directory: &(dyn Directory + 'static),
    identity: Identity,
    first: u64,
    found: &Found,
    previous_end: u64,
) -> io::Result<Segment> {
    let (name, marker) = (segment_name(first), identity.marker(first));
    let indexed = found.summary.as_ref().and_then(|summary| index::decode_summary(summary, first, marker));
    let mut segment = match (indexed, found.length, found.end) {
        (Some(segment), ..) => segment,
        (None, None, Some(End::Exactly(end) | End::AtLeast(end))) if end > first => {
            // Files just before this one may be missing too, with nothing left to name them.
            let mut missing = Segment::new(first);
            missing.add(Block::lost(previous_end..end, 0));
            missing
        }
        (None, _, end) => scan(directory, first, marker, end.unwrap_or(End::AtLeast(first)))?,
    };
    if found.header.is_none() && found.length.is_some() && !segment.is_empty() {
        tracing::warn!(file = name, position = 0, "a log segment's header is damaged; its records do not need it");
    }

    // Files with unreadable parts stay as they are, for the operator to examine or put back.
    let has_losses = segment.blocks.iter().flat_map(|blocks| blocks.iter().flatten()).any(Block::is_lost);
    if !has_losses && !segment.is_empty() {
        if found.length.is_some_and(|length| length > segment.length) {
            directory.open(&name, Access::Write)?.set_len(segment.length)?;
        }
        index::save(directory, &mut segment, marker);
    }
    Ok(segment)
}
