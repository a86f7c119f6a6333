//! The collections behind periods: making them, and telling ropeway's from anything else of the same name.

use bson::{Bson, Document, doc};
use serde::Deserialize;

use crate::{
    Layout,
    catalog::Entry,
    connection::Connection,
    error::{Result, Tolerate, code},
};

/// Also marks an ordinary collection as ropeway's in a way that survives a dump and restore.
const DEVICE_INDEX: &str = "ropeway_device_time";

/// What the server says about a collection or view.
#[derive(Debug, Deserialize)]
pub struct Found {
    pub name: String,
    #[serde(default)]
    pub options: Document,
    #[serde(default)]
    info: Document,
}

#[derive(Deserialize)]
struct Index {
    name: String,
}

impl Found {
    pub fn uuid(&self) -> Option<&Bson> {
        self.info.get("uuid")
    }

    /// Whether [`create`] could have made it.
    pub fn has_layout(&self, layout: Layout) -> bool {
        match layout {
            Layout::Documents => self.options.is_empty(),
            Layout::Timeseries => self.options.get_document("timeseries").is_ok_and(|timeseries| {
                timeseries.get_str("timeField").ok() == Some("time")
                    && timeseries.get_str("metaField").ok() == Some("device")
            }),
        }
    }
}

pub async fn list(connection: &Connection, names: &[&str]) -> Result<Vec<Found>> {
    connection.list(doc! { "listCollections": 1, "filter": { "name": { "$in": names } } }).await
}

pub async fn get(connection: &Connection, name: &str) -> Result<Option<Found>> {
    Ok(list(connection, &[name]).await?.pop())
}

pub async fn is_empty(connection: &Connection, name: &str, filter: Document) -> Result<bool> {
    let command = doc! { "find": name, "filter": filter, "projection": { "_id": 1 }, "limit": 1 };
    Ok(connection.list::<Document>(command).await?.is_empty())
}

/// Safe to repeat, and for several instances at once.
pub async fn create(connection: &Connection, name: &str, layout: Layout, sharded: bool) -> Result<()> {
    let index = |time_order: i32| {
        doc! { "createIndexes": name, "indexes": [{ "name": DEVICE_INDEX, "key": { "device": 1, "time": time_order } }] }
    };
    if layout == Layout::Timeseries {
        // A bucket spans up to a day and starts on the hour. With `seconds` a device that reports every 15 minutes
        // gets four readings to a bucket; with `hours` a query unpacks a whole day of a device that reports at 1 Hz.
        let timeseries = doc! { "timeField": "time", "metaField": "device", "granularity": "minutes" };
        connection.write(doc! { "create": name, "timeseries": timeseries }).await.tolerate(code::NAMESPACE_EXISTS)?;
        // Given its default index, the server searches for a bucket to reopen whenever a device has none open, which
        // costs as much as inserting fifty readings. A descending one serves queries as well, and is not used for that.
        connection.write(index(-1)).await?;
        let drop_default = doc! { "dropIndexes": name, "index": { "device": 1, "time": 1 } };
        connection.write(drop_default).await.tolerate(code::INDEX_NOT_FOUND)?;
    } else {
        connection.write(index(1)).await?;
    }
    if sharded {
        // Hashing splits an empty collection over every shard at once, and keeps each device's run on one.
        let database = connection.database_name();
        connection.write_admin(doc! { "enableSharding": database }).await?;
        let command = doc! { "shardCollection": format!("{database}.{name}"), "key": { "device": "hashed" } };
        connection.write_admin(command).await?;
    }
    Ok(())
}

pub async fn remove(connection: &Connection, name: &str) -> Result<()> {
    connection.slow().write(doc! { "drop": name }).await.tolerate(code::NAMESPACE_NOT_FOUND).map(drop)
}

/// Whether the entry's name still belongs to the collection that was created for it.
pub async fn is_ours(connection: &Connection, entry: &Entry) -> Result<bool> {
    let Some(found) = get(connection, &entry.name).await? else { return Ok(false) };
    Ok(match entry.layout {
        Layout::Timeseries => found.has_layout(Layout::Timeseries),
        Layout::Documents => {
            entry.uuid.is_some() && found.uuid() == entry.uuid.as_ref()
                || index_names(connection, &entry.name).await?.iter().any(|name| name == DEVICE_INDEX)
        }
    })
}

/// A quick test that passes for a period as [`create`] left it, and never for the ordinary collection that an insert
/// makes of a dropped one. Listing collections would cost as much as the database has views.
pub async fn looks_intact(connection: &Connection, name: &str) -> Result<bool> {
    let names = index_names(connection, name).await?;
    let is_timeseries = !names.is_empty() && names.iter().all(|name| name != "_id_");
    Ok(is_timeseries || names.iter().any(|name| name == DEVICE_INDEX))
}

async fn index_names(connection: &Connection, name: &str) -> Result<Vec<String>> {
    let indexes = connection.list::<Index>(doc! { "listIndexes": name }).await;
    let indexes = indexes.tolerate(code::NAMESPACE_NOT_FOUND).tolerate(code::NOT_SUPPORTED_ON_VIEW)?;
    Ok(indexes.flatten().into_iter().flatten().map(|index| index.name).collect())
}
