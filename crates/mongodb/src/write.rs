//! Inserting a batch's readings, and deleting them again.

use std::sync::Arc;

use bson::{Document, doc};
use futures_util::{StreamExt, TryStreamExt, stream};
use ropeway_core::{
    Span,
    store::{Intent, Refusal, Write},
};
use tokio::task::{JoinSet, spawn_blocking};

use crate::{
    Layout, catalog, collections,
    connection::{Connection, WriteError},
    document::{self, Insert, Inserts},
    error::{Error, Result, Tolerate, code},
};

/// Commands of one call that are under way at once, while the next is encoded.
const CONCURRENT_INSERTS: usize = 2;
/// The same for commands that only wait for the journal, such as a few readings for each of many families.
const CONCURRENT_SMALL_COMMANDS: usize = 8;
const SMALL_INSERT_DOCUMENTS: usize = 500;

/// The server's unnamed codes for a value that some kind of index cannot hold.
const UNINDEXABLE: [i32; 12] = [
    16746, 16766, // an array under a numbered path, or under a hashed index
    16732, 17261, 17262, // text
    13027, 13068, 16804, // 2d
    167551, 183493, 183934,  // 2dsphere, in a time-series collection
    5930501, // any array there
];

pub async fn insert(connection: &Arc<Connection>, layout: Layout, writes: &[Write]) -> Result<Vec<Refusal>> {
    let mut inserts = Inserts::new(writes, layout);
    let mut refusals = Vec::new();
    let mut sending: JoinSet<Result<Vec<Refusal>>> = JoinSet::new();
    let mut failure = None;
    // After a failure the others are awaited too: one that landed after the undo would be a visible copy.
    while !sending.is_empty() || failure.is_none() && !inserts.is_finished() {
        let mut next = None;
        if failure.is_none() && !inserts.is_finished() {
            (next, inserts) = spawn_blocking(move || (inserts.next(), inserts)).await?;
        }
        let room = match &next {
            Some(insert) if insert.origins.len() <= SMALL_INSERT_DOCUMENTS => CONCURRENT_SMALL_COMMANDS,
            Some(_) => CONCURRENT_INSERTS,
            None => 1,
        };
        while sending.len() >= room {
            match sending.join_next().await.expect("the set is not empty")? {
                Ok(refused) => refusals.extend(refused),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        if let (Some(insert), None) = (next, &failure) {
            sending.spawn(send(connection.clone(), insert));
        }
    }
    failure.map_or(Ok(()), Err)?;
    if layout == Layout::Timeseries {
        refusals = send_each_alone(connection, writes, refusals).await?;
    }

    let mut periods: Vec<Arc<str>> = writes.iter().filter(|w| !w.range.is_empty()).map(|w| w.period.clone()).collect();
    periods.sort_unstable();
    periods.dedup();
    let confirm = |name: Arc<str>| async move {
        if is_period(connection, &name).await? {
            return Ok(());
        }
        Err(Error::new(format!("{name} was dropped while it was being written")))
    };
    stream::iter(periods).map(Ok).try_for_each_concurrent(CONCURRENT_SMALL_COMMANDS, confirm).await?;

    refusals.extend(inserts.into_refusals());
    refusals.sort_unstable_by_key(|refusal| (refusal.write, refusal.reading));
    Ok(refusals)
}

pub async fn undo(connection: &Connection, intent: &Intent) -> Result<()> {
    let ids = document::id_filter(intent.batch);
    let undo = |(name, span): (String, Span)| undo_in(connection, name, ids.clone(), span);
    stream::iter(intent.periods.clone()).map(Ok).try_for_each_concurrent(CONCURRENT_SMALL_COMMANDS, undo).await
}

async fn undo_in(connection: &Connection, name: String, ids: Document, span: Span) -> Result<()> {
    // A time-series collection has no index on the id; the times let it skip buckets.
    let times = doc! { "$gte": document::date(span.start), "$lte": document::date(span.end) };
    let command = doc! { "delete": &name, "deletes": [{ "q": { "_id": ids, "time": times }, "limit": 0 }] };
    let deleted = connection.slow().write(command).await.tolerate(code::NOT_SUPPORTED_ON_VIEW)?;
    let is_stray = deleted.is_some_and(|deleted| deleted.n > 0)
        && !is_period(connection, &name).await?
        && collections::get(connection, &name).await?.is_some_and(|found| found.options.is_empty())
        && collections::is_empty(connection, &name, doc! {}).await?;
    if is_stray {
        collections::remove(connection, &name).await?;
    }
    Ok(())
}

/// An insert into a dropped period silently creates an ordinary collection, which nothing would ever read.
async fn is_period(connection: &Connection, name: &str) -> Result<bool> {
    if collections::looks_intact(connection, name).await? {
        return Ok(true);
    }
    match catalog::get(connection, name).await? {
        Some(entry) => collections::is_ours(connection, &entry).await,
        None => Ok(false),
    }
}

/// A bucket is written whole, so one reading's fault refuses its neighbours too. None of them has landed, and those
/// that are refused again are to blame. One at a time, or they would share a bucket again.
async fn send_each_alone(
    connection: &Arc<Connection>,
    writes: &[Write],
    suspects: Vec<Refusal>,
) -> Result<Vec<Refusal>> {
    let mut refusals = Vec::new();
    for Refusal { write, reading, .. } in suspects {
        let alone = Write { range: reading..reading + 1, ..writes[write].clone() };
        for insert in Inserts::new(&[alone], Layout::Timeseries) {
            let mut refused = send(connection.clone(), insert.clone()).await?;
            if !refused.is_empty() {
                // The bucket that it joined may have been too full. The refusal closed that one.
                refused = send(connection.clone(), insert).await?;
            }
            refusals.extend(refused.into_iter().map(|refusal| Refusal { write, ..refusal }));
        }
    }
    Ok(refusals)
}

async fn send(connection: Arc<Connection>, Insert { command, origins }: Insert) -> Result<Vec<Refusal>> {
    let written = connection.write_raw(command).await?;
    let refusal = |failed: WriteError| match origins.get(failed.index) {
        Some(&(write, reading)) if is_own_fault(&failed) => {
            let reason =
                format!("MongoDB refused the reading (code {}): {}", failed.error.code.unwrap_or(0), failed.error);
            Ok(Refusal { write: write as usize, reading: reading as usize, reason })
        }
        _ => Err(failed.error),
    };
    written.write_errors.into_iter().map(refusal).collect()
}

/// Whether the document is to blame, perhaps under an index or validator that a user added. All else is an outage.
fn is_own_fault(failed: &WriteError) -> bool {
    match failed.error.code {
        Some(code::DUPLICATE_KEY) => failed.key_pattern.as_ref().is_some_and(|index| index.keys().ne(["_id"])),
        Some(
            code::BAD_VALUE
            | code::OVERFLOW
            | code::OBJECT_TOO_LARGE
            | code::DOCUMENT_VALIDATION_FAILURE
            | code::CANNOT_INDEX_PARALLEL_ARRAYS
            | code::CANNOT_EXTRACT_GEO_KEYS,
        ) => true,
        other => other.is_some_and(|code| UNINDEXABLE.contains(&code)),
    }
}
