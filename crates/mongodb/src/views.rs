//! A view for each stream and each collection family, spanning its periods.
//!
//! One task brings views in line with the catalog. Changing a view makes the server reload all of them, so storing
//! waits for this task only briefly, and never fails because of it. Instances do not coordinate: each looks again
//! after it has changed a view, so the last change is always checked against the latest catalog.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bson::{Bson, Document, doc};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    catalog::{self, Entry, State},
    collections::{self, Found},
    connection::Connection,
    error::{Result, Tolerate, code},
    format::META,
};

/// The server's time to define or query a view grows with the square of this: some seconds at the limit.
const MAX_COLLECTIONS: usize = 5000;
/// A pipeline may have 200 stages, so a view is a union of groups.
const GROUP: usize = 100;

const CATCH_UP_WAIT: Duration = Duration::from_secs(2);
const RETRY_WAIT: Duration = Duration::from_secs(5);
/// Mends a view that a user dropped, or that an instance left behind when it died.
const SWEEP_INTERVAL: Duration = Duration::from_secs(300);

const VIEWS_PER_PASS: usize = 32;
/// Two instances with different `include` settings would otherwise go on for ever.
const MAX_PASSES: usize = 4;

pub struct Views {
    shared: Arc<Shared>,
    /// Whether anything was touched since the last [`Views::catch_up`].
    touched: AtomicBool,
    _task: AbortOnDropHandle<()>,
}

struct Shared {
    connection: Connection,
    include: BTreeMap<String, Vec<String>>,
    stale: Mutex<BTreeSet<String>>,
    wake: Notify,
    /// Changed only while `stale` is locked.
    is_idle: watch::Sender<bool>,
}

impl Views {
    pub fn start(connection: Arc<Connection>, include: BTreeMap<String, Vec<String>>) -> Self {
        let shared = Arc::new(Shared {
            connection: connection.slow(),
            include,
            stale: Mutex::default(),
            wake: Notify::new(),
            is_idle: watch::Sender::new(false),
        });
        let task = AbortOnDropHandle::new(tokio::spawn(shared.clone().run()));
        Self { shared, touched: AtomicBool::new(false), _task: task }
    }

    /// Notes that the views over this period may be out of date.
    pub fn touch(&self, entry: &Entry) {
        self.shared.mark_stale(subjects(entry));
        self.touched.store(true, Relaxed);
    }

    /// Gives what was touched time to be done, so that a reading is normally in its view as soon as it is stored.
    pub async fn catch_up(&self) {
        if self.touched.load(Relaxed) {
            let _ = timeout(CATCH_UP_WAIT, self.shared.is_idle.subscribe().wait_for(|&is_idle| is_idle)).await;
            self.touched.store(false, Relaxed);
        }
    }
}

impl Shared {
    async fn run(self: Arc<Self>) {
        let mut next_sweep = Instant::now();
        loop {
            let outcome = if Instant::now() >= next_sweep {
                self.mark_all_stale().await.map(|()| next_sweep = Instant::now() + SWEEP_INTERVAL)
            } else if let Some(subjects) = self.take_stale() {
                self.refresh(&subjects).await.inspect_err(|_| self.mark_stale(subjects.iter()))
            } else {
                let _ = timeout_at(next_sweep, self.wake.notified()).await;
                Ok(())
            };
            if let Err(error) = outcome {
                tracing::warn!("cannot update MongoDB's views, which may lack periods until this succeeds: {error}");
                sleep(RETRY_WAIT).await;
            }
        }
    }

    fn mark_stale<'a>(&self, subjects: impl Iterator<Item = &'a String>) {
        let mut stale = self.stale.lock();
        stale.extend(subjects.cloned());
        self.is_idle.send_replace(false);
        self.wake.notify_one();
    }

    async fn mark_all_stale(&self) -> Result<()> {
        let entries = catalog::find(&self.connection, doc! { "state": State::Ready }).await?;
        self.mark_stale(entries.iter().flat_map(subjects).chain(self.include.keys()));
        Ok(())
    }

    fn take_stale(&self) -> Option<Vec<String>> {
        let mut stale = self.stale.lock();
        let subjects: Vec<String> = std::iter::from_fn(|| stale.pop_first()).take(VIEWS_PER_PASS).collect();
        self.is_idle.send_replace(subjects.is_empty());
        Some(subjects).filter(|subjects| !subjects.is_empty())
    }

    /// `subjects` are names of streams and families.
    async fn refresh(&self, subjects: &[String]) -> Result<()> {
        for _ in 0..MAX_PASSES {
            let names: Vec<&str> = subjects.iter().map(String::as_str).collect();
            let mut existing = collections::list(&self.connection, &names).await?;
            let wanted = doc! { "$in": &names };
            let filter = doc! { "state": State::Ready, "$or": [{ "streams": &wanted }, { "collection": &wanted }] };
            let entries = catalog::find(&self.connection, filter).await?;
            let mut changed = false;
            for subject in subjects {
                let found = existing.iter().position(|found| found.name == *subject).map(|at| existing.swap_remove(at));
                let definition = definition(&self.sources(subject, &entries));
                match self.define(subject, found, definition).await {
                    Ok(is_new) => changed |= is_new,
                    // Only a new `include` can mend this one, and the others must not wait for it.
                    Err(error) if error.code.is_some_and(|code| code::BAD_VIEW.contains(&code)) => {
                        tracing::error!(view = subject, "MongoDB refuses the view; check its `include`: {error}");
                    }
                    Err(error) => return Err(error),
                }
            }
            if !changed {
                break;
            }
        }
        Ok(())
    }

    /// Where a stream and another stream's family share a name, the view is the stream's.
    fn sources<'a>(&'a self, subject: &str, entries: &'a [Entry]) -> Vec<&'a str> {
        let is_of_stream = |entry: &Entry| entry.streams.iter().any(|stream| stream == subject);
        let is_stream = entries.iter().any(is_of_stream);
        let periods = entries.iter().filter(|e| if is_stream { is_of_stream(e) } else { e.collection == subject });
        let mut seen = BTreeSet::new();
        let names = periods.map(|entry| &entry.name).chain(self.include.get(subject).into_iter().flatten());
        names.map(String::as_str).filter(|name| seen.insert(*name)).collect()
    }

    /// Says whether anything had to change.
    async fn define(&self, subject: &str, found: Option<Found>, definition: Document) -> Result<bool> {
        let connection = &self.connection;
        let (name, current) = locate(connection, &self.include, subject, found).await?;
        let command =
            |verb: &str| [(verb.to_owned(), Bson::from(&name))].into_iter().chain(definition.clone()).collect();
        if let Some(current) = current {
            if definition.iter().all(|(key, value)| current.options.get(key) == Some(value)) {
                return Ok(false);
            }
            if connection.write(command("collMod")).await.tolerate(code::UNAUTHORIZED)?.is_some() {
                return Ok(true);
            }
            // The `readWrite` role may not change a view, but may replace it.
            collections::remove(connection, &name).await?;
        } else if name != subject {
            tracing::warn!("the name {subject} is taken in MongoDB, so the view over its periods is {name}");
        }
        connection.write(command("create")).await.tolerate(code::NAMESPACE_EXISTS)?;
        Ok(true)
    }
}

/// The first of `NAME`, `NAME_all`, `NAME_all_2`… that is free or is ropeway's view, given what has the first.
pub async fn locate(
    connection: &Connection,
    include: &BTreeMap<String, Vec<String>>,
    subject: &str,
    mut found: Option<Found>,
) -> Result<(String, Option<Found>)> {
    let mut name = subject.to_owned();
    for attempt in 1.. {
        let is_included = include.get(subject).is_some_and(|included| included.contains(&name));
        let is_ours = |found: &Found| {
            found.options.get_array("pipeline").is_ok_and(|pipeline| pipeline.first() == Some(&marker().into()))
        };
        if !is_included && found.as_ref().is_none_or(is_ours) {
            break;
        }
        name = if attempt == 1 { format!("{subject}_all") } else { format!("{subject}_all_{attempt}") };
        found = collections::get(connection, &name).await?;
    }
    Ok((name, found))
}

fn subjects(entry: &Entry) -> impl Iterator<Item = &String> {
    entry.streams.iter().chain([&entry.collection])
}

/// A stage that does nothing but say whose view this is.
fn marker() -> Document {
    doc! { "$match": { "$comment": "maintained by ropeway" } }
}

fn definition(sources: &[&str]) -> Document {
    let unions = |group: &[&str]| group[1..].iter().map(|name| doc! { "$unionWith": name }).collect::<Vec<_>>();
    let (base, stages) = if sources.is_empty() {
        (META, vec![doc! { "$match": { "$expr": false } }])
    } else if sources.len() > MAX_COLLECTIONS {
        // A view that left periods out would give wrong answers. This one fails, with these words in the error.
        let reason = format!("this view would span over {MAX_COLLECTIONS} collections; query a family's view: ");
        (META, vec![doc! { "$replaceWith": { "error": { "$toInt": { "$concat": [reason, "$_id"] } } } }])
    } else {
        let (first, rest) = sources.split_at(sources.len().min(GROUP));
        let groups = rest.chunks(GROUP).map(|group| {
            doc! { "$unionWith": { "coll": group[0], "pipeline": unions(group) } }
        });
        (first[0], unions(first).into_iter().chain(groups).collect())
    };
    doc! { "viewOn": base, "pipeline": Vec::from_iter([marker()].into_iter().chain(stages)) }
}
