//! `ropeway init`.

use std::{
    fs::File,
    io::{ErrorKind, Write},
    path::Path,
};

use anyhow::{Context, Result, bail};

use crate::{config::DEFAULT_PATH, output::print};

pub fn execute(path: Option<&Path>) -> Result<()> {
    let path = path.unwrap_or(Path::new(DEFAULT_PATH));
    let written = File::create_new(path).and_then(|mut file| file.write_all(include_bytes!("init.toml")));
    if written.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists) {
        bail!("{} already exists and is left as it is; name another file with -c", path.display());
    }
    written.with_context(|| format!("cannot write {}", path.display()))?;
    print(format_args!("wrote {}; edit it, then try `ropeway check` and `ropeway run`", path.display()))
}
