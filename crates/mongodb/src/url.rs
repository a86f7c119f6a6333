//! A connection string that never shows its credentials.

use std::{fmt, str::FromStr, time::Duration};

use mongodb::{
    Client, Database,
    options::{ClientOptions, ConnectionString, HostInfo},
};

use crate::error::Result;

const DEFAULT_DATABASE: &str = "ropeway";

// The driver's defaults would take 20 to 30 s to name an outage.
const SELECTION_TIMEOUT: Duration = Duration::from_secs(3);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const HEARTBEAT: Duration = Duration::from_secs(2);

/// Displays as its hosts and database.
#[derive(Clone)]
pub struct MongoUrl(Box<ConnectionString>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct UrlError(String);

impl FromStr for MongoUrl {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Self, UrlError> {
        let Some((scheme @ ("mongodb" | "mongodb+srv"), rest)) = text.split_once("://") else {
            return Err(UrlError("the URL must start with mongodb:// or mongodb+srv://".into()));
        };
        let error = match ConnectionString::parse(text) {
            Ok(parsed) => return Ok(Self(Box::new(parsed))),
            Err(error) => error,
        };
        // What the driver cannot parse may be part of a password, which it must not quote. Ask it again without.
        let error = match rest.rsplit_once('@') {
            Some((_, hosts)) => ConnectionString::parse(format!("{scheme}://user:password@{hosts}")).err(),
            None => Some(error),
        };
        Err(UrlError(match error {
            Some(error) => error.kind.to_string(),
            None => "the user name or password is malformed; percent-encode any of : / ? # [ ] @ % in them".into(),
        }))
    }
}

impl MongoUrl {
    pub fn database(&self) -> &str {
        self.0.default_database.as_deref().unwrap_or(DEFAULT_DATABASE)
    }

    /// A new client. It waits for no server, only for DNS if the scheme is `mongodb+srv`.
    pub(crate) async fn connect(&self) -> Result<Database> {
        let mut options = ClientOptions::parse((*self.0).clone()).await?;
        // A resent write could land twice, and each command states its own concerns.
        options.retry_writes = Some(false);
        options.retry_reads = Some(false);
        options.write_concern = None;
        options.read_concern = None;
        options.selection_criteria = None;
        options.server_selection_timeout.get_or_insert(SELECTION_TIMEOUT);
        options.connect_timeout.get_or_insert(CONNECT_TIMEOUT);
        options.heartbeat_freq.get_or_insert(HEARTBEAT);
        options.max_pool_size.get_or_insert(32);
        options.app_name.get_or_insert_with(|| "ropeway".into());
        Ok(Client::with_options(options)?.database(self.database()))
    }
}

impl fmt::Display for MongoUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts = match &self.0.host_info {
            HostInfo::HostIdentifiers(hosts) => hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join(","),
            HostInfo::DnsRecord(name) => name.clone(),
            _ => String::new(),
        };
        write!(f, "{hosts}/{}", self.database())
    }
}

impl fmt::Debug for MongoUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_shows_only_its_hosts_and_database() {
        for (text, shown) in [
            ("mongodb://me:s3cret@a:1,b:2/plant?tls=true", "a:1,b:2/plant"),
            ("mongodb+srv://me:s3cret@cluster.plant.example", "cluster.plant.example/ropeway"),
        ] {
            let url: MongoUrl = text.parse().unwrap();
            assert_eq!((url.to_string(), format!("{url:?}")), (shown.into(), shown.into()));
        }
    }

    #[test]
    fn a_malformed_url_names_the_fault_and_not_the_password() {
        for (text, fault) in [
            ("mongodb://me:s3cret?x@host/db", "percent-encode"),
            ("mongodb://me:s3cret/x@host/db", "percent-encode"),
            ("mongodb://me:s3cret%@host/db", "percent-encode"),
            ("mongodb://me:s3cret@host/db?colour=red", "Unsupported option"),
            ("postgres://me:s3cret@host/db", "mongodb://"),
        ] {
            let error = text.parse::<MongoUrl>().unwrap_err().to_string();
            assert!(error.contains(fault) && !error.contains("s3cret"), "{text}: {error}");
        }
    }
}
