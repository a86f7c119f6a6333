//! The users file: a `NAME:HASH` line for each user, as `ropeway passwd` writes it.
//!
//! A password is stretched with PBKDF2, which takes no memory from `memory_limit`. A token has 192 random bits, so one
//! SHA-256 protects it, and a whole site can reconnect at once.

use std::{collections::BTreeMap, fmt, num::NonZeroU32, sync::Arc, time::Duration};

use aws_lc_rs::{
    constant_time::verify_slices_are_equal,
    digest::{SHA256, digest},
    pbkdf2::{self, PBKDF2_HMAC_SHA256},
    rand,
};
use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use tokio::{sync::Semaphore, task::spawn_blocking, time::timeout};

use crate::ending::Ending;

/// As OWASP recommends.
const ROUNDS: NonZeroU32 = NonZeroU32::new(600_000).unwrap();
const MAX_ROUNDS: u32 = 10_000_000;
const MAX_USER_BYTES: usize = 256;
/// How long a client waits for its turn at stretching.
const QUEUE_TIME: Duration = Duration::from_secs(10);

type Hash = [u8; 32];

/// The file's content.
#[derive(Default)]
pub struct UserList(BTreeMap<String, Arc<Secret>>);

enum Secret {
    Token(Hash),
    Password {
        rounds: NonZeroU32,
        salt: [u8; 16],
        hash: Hash,
        /// A quick hash of the password once it has been given, so that it is stretched only once.
        proven: Mutex<Option<Hash>>,
    },
}

impl UserList {
    /// An error names the line, and never quotes it.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut list = Self::default();
        for (line, number) in text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty()) {
            let entry = line.rsplit_once(':').and_then(|(name, hash)| Some((name, Secret::parse(hash)?)));
            let (name, secret) =
                entry.ok_or(format!("line {number} is not NAME:HASH as `ropeway passwd` writes it"))?;
            if list.insert(name, secret).map_err(|error| format!("line {number}: {error}"))? {
                return Err(format!("line {number} repeats a user"));
            }
        }
        Ok(list)
    }

    pub fn set_password(&mut self, name: &str, password: &str) -> Result<(), String> {
        let (salt, mut hash) = (random(), Hash::default());
        pbkdf2::derive(PBKDF2_HMAC_SHA256, ROUNDS, &salt, password.as_bytes(), &mut hash);
        self.insert(name, Secret::Password { rounds: ROUNDS, salt, hash, proven: Mutex::default() }).map(drop)
    }

    /// Returns the token, which cannot be had again.
    pub fn set_token(&mut self, name: &str) -> Result<String, String> {
        let token = hex::encode(random::<24>());
        self.insert(name, Secret::Token(sha256(token.as_bytes())))?;
        Ok(token)
    }

    /// Says whether the user was there.
    pub fn remove(&mut self, name: &str) -> bool {
        self.0.remove(name).is_some()
    }

    fn insert(&mut self, name: &str, secret: Secret) -> Result<bool, String> {
        if !(1..=MAX_USER_BYTES).contains(&name.len()) || name.trim() != name || name.contains(char::is_control) {
            return Err(format!(
                "a user name has 1 to {MAX_USER_BYTES} bytes, no control character and no outer space"
            ));
        }
        Ok(self.0.insert(name.to_owned(), Arc::new(secret)).is_some())
    }
}

impl fmt::Display for UserList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(name, secret)| match &**secret {
            Secret::Token(hash) => writeln!(f, "{name}:sha256${}", hex::encode(hash)),
            Secret::Password { rounds, salt, hash, .. } => {
                writeln!(f, "{name}:pbkdf2-sha256${rounds}${}${}", hex::encode(salt), hex::encode(hash))
            }
        })
    }
}

impl Secret {
    fn parse(text: &str) -> Option<Self> {
        fn bytes<const N: usize>(text: &str) -> Option<[u8; N]> {
            hex::decode(text).ok()?.try_into().ok()
        }
        match text.split('$').collect::<Vec<_>>()[..] {
            ["sha256", hash] => Some(Self::Token(bytes(hash)?)),
            ["pbkdf2-sha256", rounds, salt, hash] => Some(Self::Password {
                rounds: rounds.parse().ok().filter(|rounds: &NonZeroU32| rounds.get() <= MAX_ROUNDS)?,
                salt: bytes(salt)?,
                hash: bytes(hash)?,
                proven: Mutex::default(),
            }),
            _ => None,
        }
    }

    /// `None` if only stretching can tell.
    fn check_quickly(&self, offered: &[u8]) -> Option<bool> {
        let (known, offered) = match self {
            Self::Token(hash) => (*hash, sha256(offered)),
            Self::Password { salt, proven, .. } => ((*proven.lock())?, sha256(&[salt, offered].concat())),
        };
        Some(verify_slices_are_equal(&known, &offered).is_ok())
    }

    fn check(&self, offered: &[u8]) -> bool {
        if let Self::Password { rounds, salt, hash, proven } = self
            && proven.lock().is_none()
            && pbkdf2::verify(PBKDF2_HMAC_SHA256, *rounds, salt, offered, hash).is_ok()
        {
            *proven.lock() = Some(sha256(&[salt, offered].concat()));
        }
        self.check_quickly(offered) == Some(true)
    }
}

/// The users of a running listener.
pub struct Users {
    list: RwLock<UserList>,
    /// One password is stretched at a time, so that wrong ones cannot take more than a core.
    stretching: Arc<Semaphore>,
}

impl Users {
    pub fn new(list: UserList) -> Arc<Self> {
        Arc::new(Self { list: RwLock::new(list), stretching: Arc::new(Semaphore::new(1)) })
    }

    /// Applies to later connections.
    pub fn replace(&self, list: UserList) {
        *self.list.write() = list;
    }

    pub(crate) async fn verify(&self, name: &str, offered: Bytes) -> Result<(), Ending> {
        // An unknown name is not logged: it may be a password in the wrong field.
        let secret = self.list.read().0.get(name).cloned().ok_or(Ending::UnknownUser)?;
        let is_right = match secret.check_quickly(&offered) {
            Some(is_right) => is_right,
            None => {
                let turn = timeout(QUEUE_TIME, self.stretching.clone().acquire_owned()).await;
                let turn = turn.map_err(|_| Ending::PasswordQueue)?;
                spawn_blocking(move || (secret.check(&offered), turn)).await.is_ok_and(|(is_right, _)| is_right)
            }
        };
        if is_right { Ok(()) } else { Err(Ending::WrongPassword(name.to_owned())) }
    }
}

impl fmt::Debug for Users {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Users")
    }
}

fn sha256(bytes: &[u8]) -> Hash {
    digest(&SHA256, bytes).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    rand::fill(&mut bytes).expect("the system has random numbers");
    bytes
}
