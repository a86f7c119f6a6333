//! Opens a database file: ours, of a format that we know, and durable at each commit.

use std::{path::Path, time::Duration};

use ropeway_core::store::StoreError;
use rusqlite::{Connection, OpenFlags};

/// "rope"
const APPLICATION_ID: i32 = 0x726f_7065;
const FORMAT_VERSION: i32 = 1;
pub const PAGE_BYTES: i64 = 16 << 10;
/// A WAL that a long query made larger than this shrinks again.
const KEPT_WAL_BYTES: i64 = 128 << 20;
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("ropeway did not create this file and will not touch it; move it away")]
    Foreign,
    #[error("it has format {0}, and this ropeway reads up to {FORMAT_VERSION}; upgrade it")]
    Newer(i32),
}

pub type Result<T> = std::result::Result<T, Error>;

/// Runs `work`, and names the file in any error.
pub fn in_file<T>(path: &Path, work: impl FnOnce() -> Result<T>) -> std::result::Result<T, StoreError> {
    work().map_err(|error| StoreError(format!("{}: {error}", path.display())))
}

/// Creates the file with `schema` if it is new.
pub fn open_to_write(path: &Path, schema: &str) -> Result<Connection> {
    let connection = Connection::open_with_flags(path, OpenFlags::default() - OpenFlags::SQLITE_OPEN_URI)?;
    let is_new = !is_initialised(&connection)?;
    // In WAL mode readers never hold up the store. Below FULL, a power cut could undo a commit that the log relied on.
    connection.execute_batch(&format!(
        "PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
         PRAGMA journal_size_limit = {KEPT_WAL_BYTES}"
    ))?;
    if is_new {
        connection.execute_batch(&format!(
            "BEGIN; {schema}; PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION}; COMMIT"
        ))?;
    }
    Ok(connection)
}

/// `None` if nothing has been written there.
pub fn open_to_read(path: &Path) -> Result<Option<Connection>> {
    if !path.try_exists()? {
        return Ok(None);
    }
    let connection =
        Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    // A query can have thousands of files open, and reads each page about once.
    connection.execute_batch("PRAGMA cache_size = 8")?;
    Ok(is_initialised(&connection)?.then_some(connection))
}

fn is_initialised(connection: &Connection) -> Result<bool> {
    connection.busy_timeout(BUSY_TIMEOUT)?;
    let (application, version, is_empty) = connection.query_row(
        "SELECT *, NOT EXISTS (SELECT 1 FROM sqlite_schema) FROM pragma_application_id, pragma_user_version",
        [],
        |row| <(i32, i32, bool)>::try_from(row),
    )?;
    match application {
        APPLICATION_ID if version > FORMAT_VERSION => Err(Error::Newer(version)),
        APPLICATION_ID => Ok(true),
        _ if is_empty => Ok(false),
        _ => Err(Error::Foreign),
    }
}
