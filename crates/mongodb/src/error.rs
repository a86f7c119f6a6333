//! One error for the whole crate: the server's code, where it gave one, and words for the operator.

use mongodb::error::ErrorKind;
use serde::Deserialize;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The server's error codes that ropeway acts on.
pub mod code {
    pub const BAD_VALUE: i32 = 2;
    pub const UNAUTHORIZED: i32 = 13;
    pub const OVERFLOW: i32 = 15;
    pub const NAMESPACE_NOT_FOUND: i32 = 26;
    pub const INDEX_NOT_FOUND: i32 = 27;
    pub const NAMESPACE_EXISTS: i32 = 48;
    pub const DOCUMENT_VALIDATION_FAILURE: i32 = 121;
    pub const NOT_SUPPORTED_ON_VIEW: i32 = 166;
    pub const CANNOT_INDEX_PARALLEL_ARRAYS: i32 = 171;
    pub const OBJECT_TOO_LARGE: i32 = 10334;
    pub const DUPLICATE_KEY: i32 = 11000;
    pub const CANNOT_EXTRACT_GEO_KEYS: i32 = 16755;

    /// A cycle, too deep a nest, clashing collations, too long a pipeline, or a name that cannot be one.
    pub const BAD_VIEW: [i32; 5] = [93, 165, 167, 195, 73];
}

#[derive(Clone, Debug, Deserialize, thiserror::Error)]
#[error("{message}{}", self.remedy())]
pub struct Error {
    pub code: Option<i32>,
    #[serde(rename = "errmsg", default)]
    pub message: String,
}

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        Self { code: None, message: message.into() }
    }

    pub fn is(&self, code: i32) -> bool {
        self.code == Some(code)
    }

    fn remedy(&self) -> &'static str {
        if self.is(code::UNAUTHORIZED) { "; `ropeway check` names the rights to grant" } else { "" }
    }
}

pub trait Tolerate<T> {
    /// Turns the error with this code into `None`.
    fn tolerate(self, code: i32) -> Result<Option<T>>;
}

impl<T> Tolerate<T> for Result<T> {
    fn tolerate(self, code: i32) -> Result<Option<T>> {
        self.map(Some).or_else(|error| if error.is(code) { Ok(None) } else { Err(error) })
    }
}

impl From<mongodb::error::Error> for Error {
    fn from(error: mongodb::error::Error) -> Self {
        match *error.kind {
            ErrorKind::Command(error) if error.code == code::UNAUTHORIZED => {
                // What follows is the command, with readings in it.
                let message = error.message.split(" { ").next().unwrap_or_default().to_owned();
                Self { code: Some(error.code), message }
            }
            ErrorKind::Command(error) => Self { code: Some(error.code), message: error.message },
            ErrorKind::Authentication { message, .. } => {
                Self::new(format!("authentication failed ({message}); check the user, password and authSource"))
            }
            ErrorKind::ServerSelection { message, .. } => {
                // The rest is a dump of the topology, which holds the last error of each server.
                let cause = message.split_once("Error: Kind: ").and_then(|(_, rest)| rest.split(", labels:").next());
                Self::new(format!("no primary is reachable{}", cause.map(|c| format!(" ({c})")).unwrap_or_default()))
            }
            kind => Self::new(kind.to_string()),
        }
    }
}

impl From<bson::error::Error> for Error {
    fn from(error: bson::error::Error) -> Self {
        Self::new(format!("unexpected document: {error}"))
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::new(error.to_string())
    }
}
