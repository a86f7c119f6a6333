//! What the log remembers besides records. Two files are overwritten in turn, so that one is always whole and a save
//! needs no free space.

use std::io;

use bytes::{Buf, BufMut, TryGetError};

use crate::{
    disk::{Directory, is_full},
    envelope::{self, Magic},
    partition::{PARTITIONS, PerPartition},
    segment::{Head, Identity},
};

pub const MAGIC: &Magic = b"ROPEWSTA";
pub const NAMES: [&str; 2] = ["state.0", "state.1"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct State {
    pub head: Head,
    /// Retention has given up the segments that begin before this offset.
    pub start: u64,
    /// One past each partition's last offset in those segments.
    pub released: PerPartition<u64>,
    pub readers: Vec<Cursors>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursors {
    pub reader: String,
    pub cursors: PerPartition<u64>,
}

pub struct StateFiles {
    pub identity: Identity,
    /// Counts saves. Its parity picks the file.
    pub generation: u64,
}

impl StateFiles {
    /// A failure leaves the other file alone, and the next save rewrites every byte of this one.
    pub fn save(&mut self, directory: &(dyn Directory + 'static), state: &State) -> io::Result<()> {
        let generation = self.generation + 1;
        let mut body = Vec::new();
        self.identity.encode(&mut body);
        body.put_u64_le(generation);
        state.head.encode(&mut body);
        body.put_u64_le(state.start);
        state.released.iter().for_each(|&offset| body.put_u64_le(offset));
        for Cursors { reader, cursors } in &state.readers {
            body.put_u32_le(reader.len() as u32);
            body.put_slice(reader.as_bytes());
            cursors.iter().for_each(|&cursor| body.put_u64_le(cursor));
        }
        directory.overwrite(NAMES[generation as usize % 2], &envelope::wrap(MAGIC, &body))?;
        self.generation = generation;
        Ok(())
    }

    /// A copy-on-write file system needs room even to overwrite. Waiting for it would keep the log from making any.
    pub fn save_unless_full(&mut self, directory: &(dyn Directory + 'static), state: &State) -> io::Result<()> {
        self.save(directory, state).or_else(|error| if is_full(&error) { Ok(()) } else { Err(error) })
    }

    pub fn decode(mut body: &[u8]) -> Result<(Self, State), TryGetError> {
        let body = &mut body;
        let files = Self { identity: Identity::decode(body)?, generation: body.try_get_u64_le()? };
        let (head, start) = (Head::decode(body)?, body.try_get_u64_le()?);
        let mut state = State { head, start, released: offsets(body)?, readers: Vec::new() };
        while body.has_remaining() {
            let length = body.try_get_u32_le()? as usize;
            let reader = String::from_utf8_lossy(&body.copy_to_bytes(length.min(body.len()))).into_owned();
            state.readers.push(Cursors { reader, cursors: offsets(body)? });
        }
        Ok((files, state))
    }
}

fn offsets(body: &mut &[u8]) -> Result<PerPartition<u64>, TryGetError> {
    let mut offsets = [0; PARTITIONS];
    for offset in &mut offsets {
        *offset = body.try_get_u64_le()?;
    }
    Ok(offsets)
}
