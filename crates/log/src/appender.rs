//! The log's files as the writer changes them: frames, segments, retention and the saved state.
//!
//! A segment is written by one run and until one error. After either it is sealed, and never written again under that
//! name, so a failed sync is never repeated and a torn frame is never written over.

use std::{collections::VecDeque, io, sync::Arc};

use ropeway_core::Record;

use crate::{
    block::Block,
    catalog::Shared,
    disk::{Access, File, PAGE, Pages, unless_absent},
    frame::FrameBuilder,
    index,
    queue::Append,
    recovery::remove_files,
    segment::{Header, Segment, index_name, segment_name},
    state::StateFiles,
};

const SEGMENTS_PER_LOG: u64 = 8;
const MIN_SEGMENT_BYTES: u64 = 16 << 10;
/// Bounds what a start after a crash has to scan.
const MAX_SEGMENT_BYTES: u64 = 64 << 20;
/// Bounds the index in memory when frames are tiny.
const MAX_SEGMENT_BLOCKS: usize = 1 << 16;

/// Finished segments give way when the disk, which the store may share, has less than this free.
const DISK_HEADROOM_BYTES: u64 = 1 << 30;

/// A write that grows a file must sync its metadata too, which doubles a small commit's time. So while frames are
/// small, the one at the end of a file takes zeros along for the next to overwrite. Large ones would gain nothing.
const ZEROS_AHEAD_BYTES: usize = 512 << 10;
const SMALL_FRAME_BYTES: usize = 64 << 10;
const SMALL_FRAMES_IN_A_ROW: u64 = 8;

pub enum Obstacle {
    /// The log is at `max_size`, and these readers have not finished its oldest segment.
    Readers(Vec<String>),
    Io(io::Error),
}

impl From<io::Error> for Obstacle {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

pub struct Appender {
    shared: Arc<Shared>,
    state_files: StateFiles,
    pub max_size: u64,
    next_offset: u64,
    active: Option<Active>,
    /// Segments that retention has given up, whose files are still there.
    released: Vec<Segment>,
    /// The disk has refused a write for want of room, whatever it says is free.
    pub starved: bool,
    small_frames: u64,
    builder: FrameBuilder,
    pages: Pages,
}

struct Active {
    file: Box<dyn File>,
    first: u64,
    /// What the file and its index may take.
    capacity: usize,
    /// Where the next frame goes.
    position: usize,
    /// The bytes of the page that `position` is in, which the next write repeats.
    partial_page: Vec<u8>,
    file_length: usize,
    blocks: usize,
    /// Of the disk, when the segment was started.
    free_bytes: u64,
}

impl Appender {
    pub fn new(shared: Arc<Shared>, state_files: StateFiles, max_size: u64, next_offset: u64) -> Self {
        let (active, released, starved, small_frames, builder, pages) = Default::default();
        Self { shared, state_files, max_size, next_offset, active, released, starved, small_frames, builder, pages }
    }

    /// Writes and syncs one frame from the front of `pending`. Returns its segment's first offset and its blocks.
    /// After an I/O error, call [`Self::seal`].
    pub fn commit(&mut self, pending: &VecDeque<Append>) -> Result<(u64, &[Block]), Obstacle> {
        let records = || pending.iter().map(Append::unwritten);
        let needed = FrameBuilder::room_for(records().find_map(Record::parse).map_or(0, |(_, length)| length));
        if self.active.as_ref().is_some_and(|active| active.room() < needed || active.blocks >= MAX_SEGMENT_BLOCKS) {
            self.seal();
        }
        let active = match self.active.take() {
            Some(active) => active,
            None => self.start_segment(needed)?,
        };
        let active = self.active.insert(active);

        // A frame is all or nothing, so one larger than the room on the disk would never pass.
        let affordable = (active.free_bytes / 4).max(SMALL_FRAME_BYTES.max(needed) as u64);
        self.builder.plan(records(), self.next_offset, affordable.min(active.room() as u64) as usize);
        self.next_offset = self.builder.end();
        let start = active.position - active.partial_page.len();
        let end = active.position + self.builder.length();
        let mut padded = end.next_multiple_of(PAGE);
        self.small_frames = if self.builder.length() <= SMALL_FRAME_BYTES { self.small_frames + 1 } else { 0 };
        let zeros_pay = self.small_frames >= SMALL_FRAMES_IN_A_ROW && active.free_bytes >= DISK_HEADROOM_BYTES;
        if padded > active.file_length && zeros_pay {
            padded = (padded + ZEROS_AHEAD_BYTES).min(active.capacity);
        }
        let pages = self.pages.take(padded - start);
        pages[..active.partial_page.len()].copy_from_slice(&active.partial_page);
        let (frame, padding) = pages[active.partial_page.len()..].split_at_mut(self.builder.length());
        self.builder.write(records(), frame, self.shared.identity.marker(active.first), active.position);
        padding.fill(0);
        active.file.write_at(pages, start as u64)?;
        active.file.sync()?;

        active.partial_page.clear();
        active.partial_page.extend_from_slice(&pages[end - end % PAGE - start..end - start]);
        active.position = end;
        active.file_length = active.file_length.max(padded);
        active.blocks += self.builder.blocks().len();
        self.starved = false;
        Ok((active.first, self.builder.blocks()))
    }

    /// Ends the active segment at its last synced frame. Errors do no harm: the next start does what is left undone.
    pub fn seal(&mut self) {
        let Some(Active { file, first, .. }) = self.active.take() else { return };
        let directory = &*self.shared.directory;
        let segment = self.shared.catalog.lock().segment(first).cloned();
        match segment {
            Some(mut segment) => {
                let _ = file.set_len(segment.length);
                index::save(directory, &mut segment, self.shared.identity.marker(first));
                self.shared.catalog.lock().replace(segment);
            }
            None => _ = remove_files(directory, first),
        }
    }

    /// Removes finished segments, the active one included, until the disk has `wanted` bytes free.
    pub fn give_way(&mut self, wanted: u64) -> Result<(), Obstacle> {
        let catalog = self.shared.catalog.lock();
        let can_release = !catalog.segments.is_empty() && catalog.holding_back().is_empty();
        drop(catalog);
        if can_release {
            self.seal();
            if let Some(last) = self.make_room(0, self.shared.directory.free_bytes()?, wanted)? {
                remove_files(&*self.shared.directory, last.first).inspect_err(|_| self.released.push(last))?;
            }
        }
        Ok(())
    }

    pub fn save_state(&mut self) -> io::Result<()> {
        let state = self.shared.catalog.lock().state.clone();
        self.state_files.save_unless_full(&*self.shared.directory, &state)
    }

    pub fn free_buffers(&mut self) {
        (self.builder, self.pages) = Default::default();
    }

    /// Starts a segment with room for a frame that needs `needed` bytes.
    fn start_segment(&mut self, needed: usize) -> Result<Active, Obstacle> {
        let usual = (self.max_size / SEGMENTS_PER_LOG).clamp(MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES) as usize;
        let capacity = (usual - usual % PAGE).max((Active::overhead(PAGE, 0) + needed).next_multiple_of(PAGE));
        let free = if self.starved { 0 } else { self.shared.directory.free_bytes()? };
        let recycled = self.make_room(capacity as u64, free, DISK_HEADROOM_BYTES)?;

        let shared = self.shared.clone();
        let first = self.next_offset;
        let name = segment_name(first);
        let mut file_length = 0;
        let mut begin = || {
            if let Some(old) = &recycled {
                unless_absent(shared.directory.remove(&index_name(old.first)))?;
                let renamed = unless_absent(shared.directory.rename(&segment_name(old.first), &name))?;
                file_length = renamed.map_or(0, |()| capacity.min(old.length as usize));
            }
            // A reader would fill the cache anyway, and from the disk, which is the scarcer.
            let was_reread = std::mem::take(&mut shared.catalog.lock().was_reread);
            let is_read = was_reread || !shared.catalog.lock().watchers.is_empty();
            let access = if is_read { Access::Write } else { Access::Direct };
            let file = shared.directory.open(&name, access)?;
            file.set_len(file_length as u64)?;
            let previous = shared.catalog.lock().state.head;
            let header = Header { identity: shared.identity, first, previous }.encode();
            let page = self.pages.take(PAGE);
            page.fill(0);
            page[..header.len()].copy_from_slice(&header);
            file.write_at(page, 0)?;
            file.sync()?;
            shared.directory.sync()?;
            Ok::<_, io::Error>(file)
        };
        let file = begin().inspect_err(|_| {
            self.released.extend(recycled);
            self.released.push(Segment::new(first));
            self.next_offset += 1;
        })?;
        Ok(Active {
            file,
            first,
            capacity,
            position: PAGE,
            partial_page: Vec::new(),
            file_length,
            blocks: 0,
            free_bytes: free,
        })
    }

    /// Gives up finished segments until `capacity` more bytes fit, and returns one of them to recycle. A segment larger
    /// than `max_size` fits once it is alone.
    fn make_room(&mut self, capacity: u64, mut free: u64, wanted: u64) -> Result<Option<Segment>, Obstacle> {
        let mut catalog = self.shared.catalog.lock();
        let mut size = capacity + catalog.segments.iter().map(index::disk_bytes).sum::<u64>();
        while (size > self.max_size || free < wanted)
            && let Some(segment) = catalog.release()
        {
            size -= index::disk_bytes(&segment);
            free += index::disk_bytes(&segment);
            self.released.push(segment);
        }
        let holding_back = catalog.holding_back();
        drop(catalog);
        if size > self.max_size && !holding_back.is_empty() {
            return Err(Obstacle::Readers(holding_back));
        }

        if let Some(following) = &mut *self.shared.following.lock() {
            following.save_if_due(&self.shared);
        }
        if !self.released.is_empty() {
            // Saved first, or a crash would make these segments look lost.
            self.save_state()?;
        }
        self.released.sort_by_key(|segment| std::cmp::Reverse(segment.length));
        while let [_, .., smallest] = self.released.as_slice() {
            remove_files(&*self.shared.directory, smallest.first)?;
            self.released.pop();
        }
        Ok(self.released.pop())
    }
}

impl Active {
    fn room(&self) -> usize {
        self.capacity.saturating_sub(Self::overhead(self.position, self.blocks))
    }

    /// What is taken before the next frame, allowing for both files to be rounded up to whole pages.
    fn overhead(position: usize, blocks: usize) -> usize {
        position + index::length(blocks) + PAGE
    }
}
