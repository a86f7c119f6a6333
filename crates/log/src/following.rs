//! The follower and its snapshots. Two files are overwritten in turn, so that one is always whole.

use std::{io, sync::Arc};

use bytes::{Buf, BufMut};
use ropeway_core::{
    Offset,
    log::{Follower, Sequence},
};

use crate::{
    catalog::Shared,
    envelope::{self, Magic, Newer},
};

const MAGIC: &Magic = b"ROPEWSNP";
const NAMES: [&str; 2] = ["snapshot.0", "snapshot.1"];
const REPLAY_BYTES: usize = 4 << 20;

/// Snapshots add at most this fraction to what is written, unless retention needs one sooner.
const LOG_BYTES_PER_SNAPSHOT_BYTE: usize = 8;

pub struct Following {
    follower: Arc<dyn Follower>,
    /// Counts saves. Its parity picks the file.
    generation: u64,
    /// The offset that the last snapshot reaches.
    saved_to: u64,
    saved_bytes: usize,
    bytes_since: usize,
}

impl Following {
    /// With no snapshot, the follower starts at the head.
    pub fn start(shared: &Shared, follower: Arc<dyn Follower>) -> io::Result<Self> {
        let head = shared.catalog.lock().head();
        let (generation, saved_to, records) = load(shared)?.unwrap_or((0, head, Vec::new()));
        follower.replay(&records, Offset(saved_to.min(head)));
        let mut cursor = Offset(saved_to);
        while cursor.0 < head {
            let passage = shared.read(cursor..Offset(head), REPLAY_BYTES).map_err(io::Error::other)?;
            follower.replay(&passage.records, passage.end);
            cursor = passage.end;
        }
        let mut following = Self { follower, generation, saved_to, saved_bytes: 0, bytes_since: 0 };
        following.save(shared);
        Ok(following)
    }

    /// The first `bytes` of `appends` are now durable.
    pub fn accepted<'a>(&mut self, first: u64, appends: impl Iterator<Item = &'a [u8]>, mut bytes: usize) {
        self.bytes_since += bytes;
        let written = appends.map_while(|append| {
            let taken = (bytes > 0).then(|| &append[..append.len().min(bytes)])?;
            bytes -= taken.len();
            Some(taken)
        });
        self.follower.accepted(Offset(first), &written.collect::<Vec<_>>());
    }

    /// Called between segments, before the files of released ones are touched.
    pub fn save_if_due(&mut self, shared: &Shared) {
        let start = shared.catalog.lock().state.start;
        if self.saved_to < start || self.bytes_since > LOG_BYTES_PER_SNAPSHOT_BYTE * self.saved_bytes {
            self.save(shared);
        }
    }

    /// A failure stops nothing: on a full disk, waiting for it would keep the log from making room.
    pub fn save(&mut self, shared: &Shared) {
        let (generation, head) = (self.generation + 1, shared.catalog.lock().head());
        let mut body = self.follower.snapshot();
        body.put_u64_le(shared.identity.name);
        body.put_u64_le(generation);
        body.put_u64_le(head);
        let saved = shared.directory.overwrite(NAMES[generation as usize % 2], &envelope::wrap(MAGIC, &body));
        match saved.and_then(|()| if generation <= 2 { shared.directory.sync() } else { Ok(()) }) {
            Ok(()) => (self.generation, self.saved_to, self.saved_bytes) = (generation, head, body.len()),
            Err(error) => tracing::warn!(%error, "cannot save the snapshot of sessions and retained messages"),
        }
        self.bytes_since = 0;
    }
}

/// The generation, offset and records of the latest intact snapshot.
fn load(shared: &Shared) -> io::Result<Option<(u64, u64, Vec<u8>)>> {
    let mut latest = None;
    for (name, length) in shared.directory.list()?.into_iter().filter(|(name, _)| NAMES.contains(&name.as_str())) {
        let bytes = shared.directory.read(&name, 0, length as usize)?;
        let body = envelope::unwrap(MAGIC, &bytes).map_err(|Newer(version)| {
            io::Error::other(format!("{name} has format {version}, which needs a newer ropeway"))
        })?;
        let Some((records, trailer)) = body.and_then(<[u8]>::split_last_chunk::<24>) else {
            tracing::warn!(file = name, "a snapshot of sessions and retained messages is torn or damaged");
            continue;
        };
        let mut trailer = trailer.as_slice();
        if trailer.get_u64_le() == shared.identity.name {
            latest = latest.max(Some((trailer.get_u64_le(), trailer.get_u64_le(), records.to_vec())));
        }
    }
    Ok(latest)
}
