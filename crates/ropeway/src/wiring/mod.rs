//! From the config to the log and the store that it names. The only place that knows their implementations.

pub mod kafka;
pub mod log;
pub mod security;
pub mod store;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, access};

/// Whether `dir` can be written to, or else created. Changes nothing.
fn probe_directory(dir: &Path) -> Result<()> {
    let existing = dir.ancestors().find(|path| path.exists()).unwrap_or(dir);
    ensure!(existing.is_dir(), "{} is not a directory; check data_dir", existing.display());
    access(existing, Access::WRITE_OK | Access::EXEC_OK)
        .with_context(|| format!("cannot write to {}; check data_dir", existing.display()))
}
