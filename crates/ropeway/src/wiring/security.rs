//! Reads the files that secure the MQTT listener. Only `run` and `check` do, so other commands need no right to them.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use ropeway_mqtt::{Policy, Tls, UserList, Users};
use tracing::{info, warn};

use crate::{Usage, config::Config};

const USERS_POLL: Duration = Duration::from_millis(500);

/// The policy follows the users file for as long as it lives.
pub fn policy(config: &Config) -> Result<Policy, Usage> {
    let mqtt = &config.mqtt;
    let open = |file: &PathBuf| {
        let seen = version(file);
        let missing = || Usage(format!("{} does not exist; create a user with `ropeway passwd NAME`", file.display()));
        let users = Users::new(read_users(file)?.ok_or_else(missing)?);
        tokio::spawn(follow(file.clone(), seen, users.clone()));
        Ok(users)
    };
    Ok(Policy {
        users: mqtt.users_file.as_ref().map(open).transpose()?,
        refuse_anonymous: mqtt.has_authentication() && !mqtt.allow_anonymous,
        rules: mqtt.rules.iter().map(|rule| rule.rule()).collect(),
    })
}

pub fn tls(config: &Config) -> Result<Option<Tls>, Usage> {
    let loaded =
        config.mqtt.tls.as_ref().map(|tls| Tls::load(&tls.cert_file, &tls.key_file, tls.client_ca_file.as_deref()));
    loaded.transpose().map_err(|error| Usage(format!("[mqtt.tls] cannot use {error}")))
}

/// `None` if there is no such file.
pub fn read_users(file: &Path) -> Result<Option<UserList>, Usage> {
    let list = match fs::read_to_string(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.map_err(|error| error.to_string()).and_then(|text| UserList::parse(&text)),
    };
    list.map(Some).map_err(|error| Usage(format!("cannot use the users file {}: {error}", file.display())))
}

async fn follow(file: PathBuf, mut seen: Option<Version>, users: Arc<Users>) {
    while Arc::strong_count(&users) > 1 {
        tokio::time::sleep(USERS_POLL).await;
        let current = version(&file);
        if std::mem::replace(&mut seen, current) == current {
            continue;
        }
        match read_users(&file) {
            Ok(Some(list)) => {
                users.replace(list);
                info!("read the users file again");
            }
            Ok(None) => warn!("{} has gone; its users stay as they were", file.display()),
            Err(error) => warn!("{error}; the users stay as they were"),
        }
    }
}

type Version = (u64, i64, i64);

fn version(file: &Path) -> Option<Version> {
    fs::metadata(file).ok().map(|found| (found.ino(), found.ctime(), found.ctime_nsec()))
}
