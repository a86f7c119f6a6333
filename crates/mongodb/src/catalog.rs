//! The record of every period that ropeway created.
//!
//! An entry is inserted while its name is still free, and only moves forward: `creating`, `ready`, `dropping`,
//! `gone`. Any instance may finish a step that another began. A name is never used twice, so a write that lands after
//! its period was dropped cannot mix with a later period.

use bson::{Bson, Document, doc};
use ropeway_core::{Span, Time, store::Period};
use serde::{Deserialize, Serialize};

use crate::{
    Layout,
    connection::Connection,
    error::{Result, Tolerate, code},
    format::{self, CATALOG},
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    #[serde(rename = "_id")]
    pub name: String,
    pub collection: String,
    /// Nanoseconds, like `end`.
    pub start: i64,
    pub end: i64,
    /// 1 for the first period of a day, week or month, 2 for the one whose name ends in `_2`.
    pub ordinal: i64,
    pub layout: Layout,
    pub state: State,
    pub streams: Vec<String>,
    /// Roughly how many it holds.
    pub readings: i64,
    /// The server's own id for an ordinary collection.
    pub uuid: Option<Bson>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Creating,
    Ready,
    Dropping,
    Gone,
}

impl From<State> for Bson {
    fn from(state: State) -> Self {
        bson::serialize_to_bson(&state).expect("a state is a string")
    }
}

impl Entry {
    pub fn span(&self) -> Span {
        Span { start: Time(self.start), end: Time(self.end) }
    }
}

pub async fn set_up(connection: &Connection) -> Result<()> {
    let index = doc! { "name": "latest", "key": { "collection": 1, "start": 1, "end": 1, "ordinal": 1 } };
    connection.write(doc! { "createIndexes": CATALOG, "indexes": [index] }).await.map(drop)
}

/// Includes a period whose drop was interrupted, so that it is dropped again.
pub async fn periods(connection: &Connection) -> Result<Vec<Period>> {
    if !format::is_claimed(connection).await? {
        return Ok(Vec::new());
    }
    let entries = find(connection, doc! { "state": { "$in": [State::Ready, State::Dropping] } }).await?;
    let period = |entry: Entry| Period {
        span: entry.span(),
        name: entry.name,
        collection: entry.collection,
        streams: entry.streams,
    };
    Ok(entries.into_iter().map(period).collect())
}

/// Oldest first.
pub async fn find(connection: &Connection, filter: Document) -> Result<Vec<Entry>> {
    let mut entries = connection.find::<Entry>(CATALOG, filter).await?;
    entries.sort_by(|a, b| (a.start, a.ordinal, &a.name).cmp(&(b.start, b.ordinal, &b.name)));
    Ok(entries)
}

pub async fn get(connection: &Connection, name: &str) -> Result<Option<Entry>> {
    Ok(find(connection, doc! { "_id": name }).await?.pop())
}

/// False when the server cannot say.
pub async fn is_dropped(connection: &Connection, name: &str) -> bool {
    matches!(get(connection, name).await, Ok(Some(Entry { state: State::Dropping | State::Gone, .. })))
}

pub async fn latest_ordinal(connection: &Connection, collection: &str, span: Span) -> Result<i64> {
    let filter = doc! { "collection": collection, "start": span.start.0, "end": span.end.0 };
    let command = doc! { "find": CATALOG, "filter": filter, "sort": { "ordinal": -1 }, "limit": 1 };
    Ok(connection.list::<Entry>(command).await?.pop().map_or(1, |entry| entry.ordinal))
}

/// Does nothing if the name already has an entry.
pub async fn insert(connection: &Connection, entry: &Entry) -> Result<()> {
    let command = doc! { "insert": CATALOG, "documents": [bson::serialize_to_document(entry)?] };
    connection.write(command).await.tolerate(code::DUPLICATE_KEY).map(drop)
}

/// Updates an entry if it is in `state`, and returns it as it then is.
pub async fn update(connection: &Connection, name: &str, state: State, update: Document) -> Result<Option<Entry>> {
    let query = doc! { "_id": name, "state": state };
    let written = connection.write(doc! { "findAndModify": CATALOG, "query": query, "update": update, "new": true });
    Ok(written.await?.value.map(bson::deserialize_from_document).transpose()?)
}

pub async fn move_on(connection: &Connection, name: &str, from: State, to: State) -> Result<()> {
    update(connection, name, from, doc! { "$set": { "state": to } }).await.map(drop)
}
