//! One document per partition, changed only from the number that its writer last saw.

use bson::{Timestamp, doc, oid::ObjectId, rawdoc};
use foldhash::{HashMap, HashSet};
use ropeway_core::{log::Partition, store::Checkpoint};
use serde::Deserialize;

use crate::{
    connection::Connection,
    error::{Error, Result, code},
    format::{self, CHECKPOINTS},
};

/// Keeps a filter well below the size of a command.
const PARTITIONS_PER_READ: usize = 10_000;

#[derive(Deserialize)]
struct Stored {
    #[serde(rename = "_id")]
    partition: String,
    slot: u32,
    number: u64,
    state: String,
    /// Which update made it so.
    update: Option<ObjectId>,
}

pub async fn current(connection: &Connection, partitions: &[Partition]) -> Result<Vec<Checkpoint>> {
    let names: Vec<&str> = partitions.iter().map(|partition| &*partition.0).collect();
    // A deposed primary would answer a read, but cannot confirm a write.
    let (_, barrier) = format::take_slots(connection, 0).await?;
    let mut stored = read(connection, &names, barrier.operation_time).await?;
    let missing: HashSet<&str> = names.iter().copied().filter(|name| !stored.contains_key(*name)).collect();
    if !missing.is_empty() {
        let missing = Vec::from_iter(missing);
        let created_at = create(connection, &missing).await?;
        stored.extend(read(connection, &missing, created_at).await?);
    }
    let checkpoint = |partition: &Partition| {
        let Stored { slot, number, state, .. } = stored
            .get(&*partition.0)
            .ok_or_else(|| Error::new(format!("the checkpoint of {partition} was deleted")))?;
        Ok(Checkpoint { partition: partition.clone(), slot: *slot, number: *number, state: state.clone() })
    };
    partitions.iter().map(checkpoint).collect()
}

pub async fn advance(connection: &Connection, checkpoints: &[Checkpoint]) -> Result<Vec<bool>> {
    let ids: Vec<ObjectId> = checkpoints.iter().map(|_| ObjectId::new()).collect();
    let updates = checkpoints.iter().zip(&ids).map(|(checkpoint, id)| {
        let number = checkpoint.number as i64;
        rawdoc! {
            "q": { "_id": &*checkpoint.partition.0, "number": number - 1 },
            "u": { "$set": { "number": number, "state": checkpoint.state.as_str(), "update": *id } },
        }
    });
    let written = connection.write_bulk(doc! { "update": CHECKPOINTS }, "updates", updates.collect()).await?.whole()?;
    let applied = written.n as usize;
    if applied == checkpoints.len() || applied == 0 {
        return Ok(vec![applied > 0; checkpoints.len()]);
    }

    let names: Vec<&str> = checkpoints.iter().map(|checkpoint| &*checkpoint.partition.0).collect();
    let stored = read(connection, &names, written.operation_time).await?;
    let is_ours = |(name, id): (&&str, &ObjectId)| stored.get(*name).is_some_and(|stored| stored.update == Some(*id));
    let saved: Vec<bool> = names.iter().zip(&ids).map(is_ours).collect();
    // Calling an update unsaved that was saved, then overtaken, would have its committed batch undone.
    if saved.iter().filter(|&&saved| saved).count() != applied {
        return Err(Error::new("another instance took a partition over while its checkpoint was being saved"));
    }
    Ok(saved)
}

/// Where two instances create the same checkpoint, one slot goes unused.
async fn create(connection: &Connection, names: &[&str]) -> Result<Option<Timestamp>> {
    let (meta, _) = format::take_slots(connection, names.len()).await?;
    let slots = meta.slots - names.len() as i64..;
    let documents = names.iter().zip(slots).map(|(name, slot)| {
        rawdoc! { "_id": *name, "slot": slot, "number": 0i64, "state": "" }
    });
    let written = connection.write_bulk(doc! { "insert": CHECKPOINTS }, "documents", documents.collect()).await?;
    Ok(written.tolerating(code::DUPLICATE_KEY).whole()?.operation_time)
}

/// Reads what a majority holds, no earlier than the write at `after`.
async fn read(connection: &Connection, names: &[&str], after: Option<Timestamp>) -> Result<HashMap<String, Stored>> {
    let mut concern = doc! { "level": "majority" };
    concern.extend(after.map(|time| ("afterClusterTime".to_owned(), time.into())));
    let mut stored = HashMap::default();
    for names in names.chunks(PARTITIONS_PER_READ) {
        let command = doc! { "find": CHECKPOINTS, "filter": { "_id": { "$in": names } }, "readConcern": &concern };
        let found = connection.list::<Stored>(command).await?;
        stored.extend(found.into_iter().map(|stored| (stored.partition.clone(), stored)));
    }
    Ok(stored)
}
