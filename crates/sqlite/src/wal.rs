//! Syncs a file's write-ahead log and copies it into the database, both outside the writer's lock.
//!
//! Left to SQLite, each happens inside a commit, and the writer spends over half its time waiting for the disk.
//! `synchronous = NORMAL` differs from `FULL` only by the sync of the WAL after each commit, which is done here.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use parking_lot::Mutex;
use rusqlite::{Connection, OpenFlags};

use crate::connection::{PAGE_BYTES, Result};

const COPY_AT_PAGES: i64 = (4 << 20) / PAGE_BYTES;
/// The WAL starts over only if a copy ends with no commit under way. At this size the writer waits for that.
const RESTART_AT_PAGES: i64 = (96 << 20) / PAGE_BYTES;

pub struct Wal {
    database: PathBuf,
    /// SQLite holds no lock on this file, so a descriptor of our own is safe. `None` once a sync has failed, because
    /// the system reports that to only one of the commits that it concerns.
    file: Mutex<Option<File>>,
    copying: Mutex<()>,
}

#[must_use]
pub struct Commit {
    uncopied_pages: i64,
}

impl Wal {
    pub fn take_over(writer: &Connection, database: &Path) -> Result<Self> {
        writer.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0")?;
        let file = File::options().write(true).open(format!("{}-wal", writer.path().unwrap_or_default()))?;
        Ok(Self { database: database.to_owned(), file: Mutex::new(Some(file)), copying: Mutex::default() })
    }

    /// Call after each commit, before another can start.
    pub fn committed(&self, writer: &Connection) -> Result<Commit> {
        let (pages, copied) = checkpoint(writer, "NOOP")?;
        if pages < RESTART_AT_PAGES {
            return Ok(Commit { uncopied_pages: pages - copied });
        }
        let _copying = self.copying.lock();
        checkpoint(writer, "PASSIVE")?;
        Ok(Commit { uncopied_pages: 0 })
    }

    pub fn make_durable(&self, commit: Commit) -> Result<()> {
        let mut file = self.file.lock();
        let unsynced = file.take().ok_or_else(|| io::Error::other("an earlier sync failed"))?;
        unsynced.sync_data()?;
        *file = Some(unsynced);
        drop(file);

        if commit.uncopied_pages >= COPY_AT_PAGES
            && let Some(_copying) = self.copying.try_lock()
        {
            checkpoint(&Connection::open_with_flags(&self.database, OpenFlags::SQLITE_OPEN_READ_WRITE)?, "PASSIVE")?;
        }
        Ok(())
    }
}

/// Returns the pages in the WAL, and how many of them have been copied.
fn checkpoint(connection: &Connection, mode: &str) -> Result<(i64, i64)> {
    Ok(connection.query_row(&format!("PRAGMA wal_checkpoint({mode})"), [], |row| Ok((row.get(1)?, row.get(2)?)))?)
}
