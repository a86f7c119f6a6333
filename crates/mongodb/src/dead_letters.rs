//! Dead letters, one document each. One that is too large for a document is cut into chunks, which are written
//! before the short document that stands for them and deleted after it.

use bson::{Binary, DateTime, Document, RawDocumentBuf, doc, oid::ObjectId, spec::BinarySubtype};
use ropeway_core::{BatchId, Id, store::DeadLetter};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::{
    connection::Connection,
    document,
    error::{Result, code},
    format::{self, DEAD_LETTER_CHUNKS, DEAD_LETTERS},
};

const CHUNK_BYTES: usize = 8 << 20;
/// How much of its topic and reason stands for a letter in chunks.
const SUMMARY_BYTES: usize = 4096;

#[derive(Serialize, Deserialize)]
struct Stored {
    #[serde(rename = "_id")]
    id: ObjectId,
    arrival: DateTime,
    #[serde(rename = "_ns")]
    nanos: i32,
    topic: String,
    stream: Option<String>,
    reason: String,
    parts: Vec<u32>,
    attributes: Binary,
    payload: Binary,
}

#[derive(Deserialize)]
struct Chunk {
    bytes: Binary,
}

pub async fn set_up(connection: &Connection) -> Result<()> {
    let index = doc! { "name": "arrival", "key": order() };
    connection.write(doc! { "createIndexes": DEAD_LETTERS, "indexes": [index] }).await.map(drop)
}

pub async fn write(connection: &Connection, dead_letters: &[DeadLetter]) -> Result<()> {
    let mut documents = Vec::with_capacity(dead_letters.len());
    for letter in dead_letters {
        let stored = Stored::from(letter);
        let whole = bson::serialize_to_raw_document_buf(&stored)?;
        if whole.as_bytes().len() <= CHUNK_BYTES {
            documents.push(whole);
            continue;
        }
        let chunks = whole.as_bytes().chunks(CHUNK_BYTES);
        for (number, bytes) in chunks.clone().enumerate() {
            let chunk = doc! { "_id": chunk_id(letter.id, number as u32), "bytes": binary(bytes) };
            insert(connection, DEAD_LETTER_CHUNKS, vec![RawDocumentBuf::try_from(chunk)?]).await?;
        }
        let summary = |text: &str| text[..text.floor_char_boundary(SUMMARY_BYTES)].to_owned();
        documents.push(RawDocumentBuf::try_from(doc! {
            "_id": stored.id,
            "arrival": stored.arrival,
            "_ns": stored.nanos,
            "topic": summary(&stored.topic),
            "stream": stored.stream,
            "reason": summary(&stored.reason),
            "chunks": chunks.len() as i32,
        })?);
    }
    insert(connection, DEAD_LETTERS, documents).await
}

pub async fn undo(connection: &Connection, batch: BatchId) -> Result<()> {
    let (first, last) = batch.ids().into_inner();
    for (collection, ids) in [(DEAD_LETTERS, document::id_filter(batch)), (DEAD_LETTER_CHUNKS, chunk_ids(first, last))]
    {
        let command = doc! { "delete": collection, "deletes": [{ "q": { "_id": ids }, "limit": 0 }] };
        connection.slow().write(command).await?;
    }
    Ok(())
}

pub async fn send(connection: &Connection, out: mpsc::Sender<DeadLetter>) -> Result<()> {
    if !format::is_claimed(connection).await? {
        return Ok(());
    }
    let mut cursor = connection.aggregate(DEAD_LETTERS, vec![doc! { "$sort": order() }]).await?;
    while cursor.advance().await? {
        let found = cursor.current();
        let stored: Stored = if let Ok(count) = found.get_i32("chunks") {
            let id = Id(found.get_object_id("_id")?.bytes());
            let command =
                doc! { "find": DEAD_LETTER_CHUNKS, "filter": { "_id": chunk_ids(id, id) }, "sort": { "_id": 1 } };
            let chunks = connection.slow().list::<Chunk>(command).await?;
            if chunks.len() != count as usize {
                tracing::warn!(%id, "skipping a dead letter that lacks chunks, as it does while its batch is undone");
                continue;
            }
            bson::deserialize_from_slice(&chunks.into_iter().flat_map(|chunk| chunk.bytes.bytes).collect::<Vec<_>>())?
        } else {
            bson::deserialize_from_slice(found.as_bytes())?
        };
        if out.send(stored.into()).await.is_err() {
            break;
        }
    }
    Ok(())
}

async fn insert(connection: &Connection, collection: &str, documents: Vec<RawDocumentBuf>) -> Result<()> {
    let written = connection.write_bulk(doc! { "insert": collection }, "documents", documents).await?;
    written.tolerating(code::DUPLICATE_KEY).whole().map(drop)
}

fn order() -> Document {
    doc! { "arrival": 1, "_ns": 1, "_id": 1 }
}

/// The letter's id, then the chunk's number, so that a letter or a batch is one range.
fn chunk_id(letter: Id, number: u32) -> Binary {
    binary(&[&letter.0[..], &number.to_be_bytes()].concat())
}

fn chunk_ids(first: Id, last: Id) -> Document {
    doc! { "$gte": chunk_id(first, 0), "$lte": chunk_id(last, u32::MAX) }
}

fn binary(bytes: &[u8]) -> Binary {
    Binary { subtype: BinarySubtype::Generic, bytes: bytes.to_vec() }
}

impl From<&DeadLetter> for Stored {
    fn from(letter: &DeadLetter) -> Self {
        Self {
            id: ObjectId::from_bytes(letter.id.0),
            arrival: document::date(letter.arrival),
            nanos: document::nanos(letter.arrival),
            topic: letter.topic.clone(),
            stream: letter.stream.clone(),
            reason: letter.reason.clone(),
            parts: letter.parts.clone(),
            attributes: binary(&letter.attributes),
            payload: binary(&letter.payload),
        }
    }
}

impl From<Stored> for DeadLetter {
    fn from(stored: Stored) -> Self {
        Self {
            id: Id(stored.id.bytes()),
            arrival: document::time(stored.arrival, stored.nanos),
            topic: stored.topic,
            attributes: stored.attributes.bytes.into(),
            payload: stored.payload.bytes.into(),
            stream: stored.stream,
            reason: stored.reason,
            parts: stored.parts,
        }
    }
}
