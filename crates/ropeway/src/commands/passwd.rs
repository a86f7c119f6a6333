//! `ropeway passwd`.

use std::{
    fs::{self, File},
    io::{self, IsTerminal, Write},
    os::unix::fs::{MetadataExt, fchown},
    path::Path,
};

use anyhow::{Context, Result};
use indexmap::IndexSet;
use ropeway_mqtt::UserList;
use tempfile::NamedTempFile;

use crate::{Usage, config::Config, output, wiring::security::read_users};

#[derive(clap::Args)]
pub struct Passwd {
    /// One user, or with --token or --delete several
    #[arg(required = true, value_name = "USER")]
    users: Vec<String>,
    /// Generate a token for each, and print USER, a tab and the token
    #[arg(long)]
    token: bool,
    /// Remove them
    #[arg(long, conflicts_with = "token")]
    delete: bool,
}

impl Passwd {
    pub fn execute(self, config: &Config) -> Result<()> {
        let remedy = "there is no users file; add `users_file = \"users\"` under [mqtt] in the config";
        let file = config.mqtt.users_file.as_ref().ok_or(Usage(remedy.into()))?;
        let file = fs::canonicalize(file).unwrap_or_else(|_| file.clone());
        let password = if self.token || self.delete { None } else { Some(self.read_password()?) };

        // The file itself is replaced, so its directory is what two of us can both lock.
        let dir = file.parent().context("the users file is not a file")?;
        let lock = File::open(dir).and_then(|lock| lock.lock().map(|()| lock));
        let lock = lock.with_context(|| format!("cannot open {}", dir.display()))?;
        let mut list = read_users(&file)?.unwrap_or_default();
        let mut tokens = Vec::new();
        for user in IndexSet::<&String>::from_iter(&self.users) {
            match &password {
                Some(password) => list.set_password(user, password).map_err(Usage)?,
                None if self.token => tokens.push(format!("{user}\t{}", list.set_token(user).map_err(Usage)?)),
                None if list.remove(user) => {}
                None => return Err(Usage(format!("there is no user {user:?}; nothing was changed")).into()),
            }
        }
        let saved = save(&list, &file, dir).and_then(|()| lock.sync_all());
        saved.with_context(|| format!("cannot write {}", file.display()))?;
        output::note(format_args!("updated {}", file.display()));
        tokens.into_iter().try_for_each(output::print)
    }

    /// Never from the command line, which other users and the shell's history can see.
    fn read_password(&self) -> Result<String> {
        if self.users.len() > 1 {
            return Err(Usage("name one user; the password is asked for, or read from standard input".into()).into());
        }
        let password = if io::stdin().is_terminal() {
            let password = rpassword::prompt_password("Password: ")?;
            if password != rpassword::prompt_password("Again: ")? {
                return Err(Usage("the passwords differ".into()).into());
            }
            password
        } else {
            io::stdin().lines().next().transpose().context("cannot read the password")?.unwrap_or_default()
        };
        if password.is_empty() {
            return Err(Usage("the password is empty; give one, or use --token".into()).into());
        }
        Ok(password)
    }
}

/// A new file is private. An old one keeps its owner and mode, so that `sudo` does not lock the service out.
fn save(list: &UserList, file: &Path, dir: &Path) -> io::Result<()> {
    let mut new = NamedTempFile::new_in(dir)?;
    if let Ok(old) = fs::metadata(file) {
        fchown(new.as_file(), Some(old.uid()), Some(old.gid()))?;
        new.as_file().set_permissions(old.permissions())?;
    }
    new.write_all(list.to_string().as_bytes())?;
    new.as_file().sync_all()?;
    new.persist(file)?;
    Ok(())
}
