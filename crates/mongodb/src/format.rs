//! ropeway's own collections, and the version of what is stored in them.

use bson::{Document, doc};
use serde::Deserialize;

use crate::{
    collections,
    connection::{Connection, Written},
    error::{Error, Result, Tolerate, code},
};

// No stream or period can have a dot in its name.
pub const CATALOG: &str = "ropeway.periods";
pub const CHECKPOINTS: &str = "ropeway.checkpoints";
pub const DEAD_LETTERS: &str = "ropeway.dead_letters";
pub const DEAD_LETTER_CHUNKS: &str = "ropeway.dead_letter_chunks";
/// One document: the format version, and the count of slots given out.
pub const META: &str = "ropeway.meta";

const VERSION: i32 = 1;
const META_ID: &str = "ropeway";

#[derive(Deserialize)]
pub struct Meta {
    format: i32,
    pub slots: i64,
}

/// Whether ropeway has written to the database. Fails if a newer one has.
pub async fn is_claimed(connection: &Connection) -> Result<bool> {
    let meta = connection.find::<Meta>(META, doc! { "_id": META_ID }).await?.pop();
    Ok(meta.map(Meta::supported).transpose()?.is_some())
}

/// Fails if ropeway must not write to the database, and otherwise says whether it already has.
pub async fn check(connection: &Connection) -> Result<bool> {
    // In this order, because another instance creates these only after its claim.
    let names = [CATALOG, CHECKPOINTS, DEAD_LETTERS, DEAD_LETTER_CHUNKS];
    let mut taken = collections::list(connection, &names).await?.pop().map(|found| found.name);
    if !collections::is_empty(connection, META, doc! { "_id": { "$ne": META_ID } }).await? {
        taken = Some(META.into());
    }
    match (is_claimed(connection).await?, taken) {
        (false, Some(name)) => Err(Error::new(format!(
            "the database has a collection {name} but no record in {META} that ropeway created it; rename it or use \
             another database"
        ))),
        (claimed, _) => Ok(claimed),
    }
}

pub async fn claim(connection: &Connection) -> Result<()> {
    if !check(connection).await? {
        let meta = doc! { "_id": META_ID, "format": VERSION, "slots": 0i64 };
        connection.write(doc! { "insert": META, "documents": [meta] }).await.tolerate(code::DUPLICATE_KEY)?;
    }
    Ok(())
}

/// Takes `count` slots, the last ones below [`Meta::slots`]. It changes the document even for none, so its success
/// proves that the server was still the primary.
pub async fn take_slots(connection: &Connection, count: usize) -> Result<(Meta, Written)> {
    let update = doc! { "$inc": { "slots": count as i64, "revision": 1i64 } };
    let command = doc! { "findAndModify": META, "query": { "_id": META_ID }, "update": update, "new": true };
    let mut written = connection.write(command).await?;
    let meta: Document = written.value.take().ok_or_else(|| {
        Error::new(format!("{META} was dropped while ropeway ran; restore it, or restart ropeway on an empty database"))
    })?;
    Ok((bson::deserialize_from_document::<Meta>(meta)?.supported()?, written))
}

impl Meta {
    fn supported(self) -> Result<Self> {
        if self.format > VERSION {
            return Err(Error::new(format!(
                "the database is in format {}, and this ropeway knows format {VERSION}; upgrade ropeway",
                self.format
            )));
        }
        Ok(self)
    }
}
