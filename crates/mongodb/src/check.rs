//! Whether a server will do, and if not, what to do about it.

use bson::{Document, doc};
use serde::Deserialize;

use crate::{
    Layout, MongoOptions, collections,
    connection::Connection,
    error::{Error, Result, Tolerate, code},
    format, views,
};

/// MongoDB 7.0, the first that deletes from a time-series collection by any field, as undoing a batch does.
const TIMESERIES_WIRE_VERSION: i32 = 21;

/// All of these are in the `readWrite` role.
const NEEDED_ACTIONS: [&str; 10] = [
    "find",
    "insert",
    "update",
    "remove",
    "createCollection",
    "dropCollection",
    "createIndex",
    "dropIndex",
    "listCollections",
    "listIndexes",
];

/// What [`crate::MongoStore::check`] found on a server that will do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// Such as "8.0.23, replica set rs0".
    pub server: String,
    /// What works, but perhaps not as the user expects.
    pub notes: Vec<String>,
}

pub struct Server {
    version: String,
    wire_version: i32,
    replica_set: Option<String>,
    pub sharded: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Hello {
    max_wire_version: i32,
    set_name: Option<String>,
    msg: Option<String>,
}

#[derive(Deserialize)]
struct BuildInfo {
    version: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ConnectionStatus {
    auth_info: Rights,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Rights {
    authenticated_users: Vec<Document>,
    #[serde(default)]
    authenticated_user_privileges: Vec<Privilege>,
}

#[derive(Deserialize)]
struct Privilege {
    resource: Document,
    actions: Vec<String>,
}

pub async fn run(connection: &Connection, options: &MongoOptions) -> Result<Report> {
    let database = connection.database_name();
    let status: ConnectionStatus = connection.run(doc! { "connectionStatus": 1, "showPrivileges": true }).await?;
    if status.auth_info.authenticated_users.is_empty()
        && collections::get(connection, format::META).await.tolerate(code::UNAUTHORIZED)?.is_none()
    {
        return Err(Error::new(
            "the server requires a login; write the URL as mongodb://USER:${PASSWORD}@HOST/DATABASE",
        ));
    }
    let server = Server::probe(connection).await?;
    server.require(options.layout)?;
    let mut notes = status.auth_info.require(database, server.sharded)?;
    format::check(connection).await?;

    for (stream, included) in &options.include {
        for name in included {
            if collections::get(connection, name).await?.is_none() {
                notes.push(format!("stream {stream} includes {name}, which is not in database {database}"));
            }
        }
        let found = collections::get(connection, stream).await?;
        let (view, _) = views::locate(connection, &options.include, stream, found).await?;
        if view != *stream {
            notes.push(format!("the name {stream} is taken, so that stream's view is {view}"));
        }
    }
    Ok(Report { server: server.describe(), notes })
}

impl Server {
    pub async fn probe(connection: &Connection) -> Result<Self> {
        let hello: Hello = connection.run(doc! { "hello": 1 }).await?;
        let BuildInfo { version } = connection.run(doc! { "buildInfo": 1 }).await?;
        let sharded = hello.msg.as_deref() == Some("isdbgrid");
        Ok(Self { version, wire_version: hello.max_wire_version, replica_set: hello.set_name, sharded })
    }

    /// The driver itself refuses what is too old for `documents`.
    pub fn require(&self, layout: Layout) -> Result<()> {
        if layout == Layout::Timeseries && self.wire_version < TIMESERIES_WIRE_VERSION {
            return Err(Error::new(format!(
                "the server is version {}, and layout \"timeseries\" needs 7.0; upgrade it, or set layout = \
                 \"documents\" under [store]",
                self.version
            )));
        }
        Ok(())
    }

    fn describe(&self) -> String {
        match &self.replica_set {
            _ if self.sharded => format!("{}, sharded cluster", self.version),
            Some(name) => format!("{}, replica set {name}", self.version),
            None => format!("{}, standalone", self.version),
        }
    }
}

impl Rights {
    /// Returns notes on rights that are only nice to have.
    fn require(&self, database: &str, sharded: bool) -> Result<Vec<String>> {
        let Some(user) = self.authenticated_users.first() else { return Ok(Vec::new()) };
        let grant = |role: &str, on: &str| {
            let (name, home) = (user.get_str("user").unwrap_or_default(), user.get_str("db").unwrap_or_default());
            format!("db.getSiblingDB({home:?}).grantRolesToUser({name:?}, [{{role: {role:?}, db: {on:?}}}])")
        };
        let missing: Vec<&str> = NEEDED_ACTIONS.into_iter().filter(|action| !self.allow(action, database)).collect();
        if !missing.is_empty() {
            let (missing, remedy) = (missing.join(", "), grant("readWrite", database));
            return Err(Error::new(format!("the user lacks the rights {missing} on {database}; run {remedy}")));
        }
        if sharded && !self.allow("enableSharding", database) {
            let remedy = grant("enableSharding", "admin");
            return Err(Error::new(format!("the user lacks the right enableSharding on {database}; run {remedy}")));
        }
        let note = (!self.allow("collMod", database)).then(|| {
            let remedy = grant("dbAdmin", database);
            format!(
                "without the right collMod, a view is missing for an instant at each roll; to avoid it run {remedy}"
            )
        });
        Ok(note.into_iter().collect())
    }

    /// Periods are named as they come, so only a right on every collection of the database will do.
    fn allow(&self, action: &str, database: &str) -> bool {
        self.authenticated_user_privileges.iter().any(|Privilege { resource, actions }| {
            let covers_database = resource.get_str("collection").is_ok_and(str::is_empty)
                && resource.get_str("db").is_ok_and(|name| name.is_empty() || name == database);
            (covers_database || resource.contains_key("anyResource"))
                && actions.iter().any(|allowed| allowed == action || allowed == "anyAction")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_too_old_for_time_series_is_told_the_remedy() {
        let server = Server { version: "6.0.14".into(), wire_version: 17, replica_set: None, sharded: false };
        let error = server.require(Layout::Timeseries).unwrap_err().to_string();
        assert!(error.contains("6.0.14") && error.contains("7.0") && error.contains("\"documents\""), "{error}");
        server.require(Layout::Documents).unwrap();
    }

    #[test]
    fn a_sharded_cluster_also_needs_the_right_to_shard() {
        let privilege = Privilege {
            resource: doc! { "db": "plant", "collection": "" },
            actions: NEEDED_ACTIONS.map(From::from).into(),
        };
        let user = doc! { "user": "me", "db": "admin" };
        let rights = Rights { authenticated_users: vec![user], authenticated_user_privileges: vec![privilege] };
        assert!(rights.require("plant", false).is_ok());
        assert!(rights.require("plant", true).unwrap_err().to_string().contains("role: \"enableSharding\""));
        assert!(rights.require("other", false).unwrap_err().to_string().contains("role: \"readWrite\", db: \"other\""));
    }
}
