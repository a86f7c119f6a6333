//! Which collection to write to: opening, counting, rolling and dropping periods.

use std::sync::Arc;

use bson::doc;
use foldhash::HashMap;
use futures_util::{StreamExt, TryStreamExt, stream};
use ropeway_core::{
    Span,
    store::{Period, PeriodNeed, Write},
};
use tokio::sync::Mutex;

use crate::{
    Layout, MongoOptions,
    catalog::{self, Entry, State},
    collections,
    connection::Connection,
    error::Result,
    format,
    views::Views,
};

/// How many times a period's count is saved while it fills. A crash forgets at most one such step.
const COUNT_STEPS: i64 = 1000;

/// How many families are opened at once, as when a thousand roll at midnight.
const CONCURRENT_FAMILIES: usize = 8;

/// A collection name and a day, week or month.
type Key = (Arc<str>, Span);

pub struct Periods {
    connection: Arc<Connection>,
    layout: Layout,
    max_readings: i64,
    sharded: bool,
    views: Views,
    open: parking_lot::Mutex<HashMap<Key, Arc<Mutex<Option<Open>>>>>,
}

/// The period that a family's readings of one span now go to.
struct Open {
    name: Arc<str>,
    streams: Vec<String>,
    /// The catalog's count, from every instance, when this one last saved its own.
    saved: i64,
    unsaved: i64,
    /// A write failed, perhaps because the collection is no longer there.
    doubted: bool,
}

impl Periods {
    pub fn new(connection: Arc<Connection>, options: &MongoOptions, sharded: bool, views: Views) -> Self {
        let max_readings = options.max_readings.get().try_into().unwrap_or(i64::MAX);
        Self { connection, layout: options.layout, max_readings, sharded, views, open: Default::default() }
    }

    /// Sends no command while the periods are open and have room.
    pub async fn prepare(&self, needs: &[PeriodNeed]) -> Result<Vec<Arc<str>>> {
        let mut families: HashMap<Key, Vec<usize>> = HashMap::default();
        for (index, need) in needs.iter().enumerate() {
            families.entry((need.collection.name.clone(), need.span)).or_default().push(index);
        }
        let assigned: Vec<_> = stream::iter(families)
            .map(|(key, indices)| self.assign_family(key, indices, needs))
            .buffer_unordered(CONCURRENT_FAMILIES)
            .try_collect()
            .await?;
        self.views.catch_up().await;
        let mut names = assigned.concat();
        names.sort_unstable_by_key(|(index, _)| *index);
        Ok(names.into_iter().map(|(_, name)| name).collect())
    }

    /// Takes back the count of a write that failed, and has its periods looked at again before the next.
    pub async fn doubt(&self, writes: &[Write]) {
        let mut failed: HashMap<&str, i64> = HashMap::default();
        for write in writes {
            *failed.entry(&write.period).or_default() += write.range.len() as i64;
        }
        let families: Vec<_> = self.open.lock().values().cloned().collect();
        for family in families {
            if let Some(open) = &mut *family.lock().await
                && let Some(readings) = failed.get(&*open.name)
            {
                open.unsaved -= readings;
                open.doubted = true;
            }
        }
    }

    pub async fn drop_period(&self, period: &Period) -> Result<()> {
        let connection = &self.connection;
        catalog::move_on(connection, &period.name, State::Ready, State::Dropping).await?;
        self.open.lock().remove(&(period.collection.as_str().into(), period.span));
        if let Some(entry) = catalog::get(connection, &period.name).await?
            && entry.state == State::Dropping
        {
            if collections::is_ours(connection, &entry).await? {
                collections::remove(connection, &entry.name).await?;
            }
            self.retire(&entry).await?;
        }
        Ok(())
    }

    async fn assign_family(
        &self,
        key: Key,
        indices: Vec<usize>,
        needs: &[PeriodNeed],
    ) -> Result<Vec<(usize, Arc<str>)>> {
        let family = self.open.lock().entry(key).or_default().clone();
        let mut current = family.lock().await;
        let mut names = Vec::with_capacity(indices.len());
        for index in indices {
            names.push((index, self.assign(&mut current, &needs[index]).await?));
        }
        Ok(names)
    }

    async fn assign(&self, current: &mut Option<Open>, need: &PeriodNeed) -> Result<Arc<str>> {
        let stream = &*need.collection.stream;
        loop {
            let open = match current {
                Some(open) => open,
                None => current.insert(self.open_period(need).await?),
            };
            if open.doubted || open.saved + open.unsaved >= self.max_readings {
                self.save(open, None).await?;
                *current = None;
                continue;
            }
            open.unsaved += need.readings as i64;
            let is_saved = open.unsaved <= self.max_readings / COUNT_STEPS && open.streams.iter().any(|s| s == stream);
            if is_saved || self.save(open, Some(stream)).await? {
                return Ok(open.name.clone());
            }
            *current = None;
        }
    }

    /// Records the count and the stream in the catalog, and says whether the period is still there.
    async fn save(&self, open: &mut Open, stream: Option<&str>) -> Result<bool> {
        // Taken first: an outage must not count the same readings at every try.
        let readings = std::mem::take(&mut open.unsaved);
        let mut update = doc! { "$inc": { "readings": readings } };
        if let Some(stream) = stream {
            update.insert("$addToSet", doc! { "streams": stream });
        }
        let Some(entry) = catalog::update(&self.connection, &open.name, State::Ready, update).await? else {
            return Ok(false);
        };
        if entry.streams != open.streams {
            self.views.touch(&entry);
        }
        (open.saved, open.streams) = (entry.readings, entry.streams);
        Ok(true)
    }

    /// Finds the latest period for the need that has room, or creates the next.
    async fn open_period(&self, need: &PeriodNeed) -> Result<Open> {
        let connection = &self.connection;
        let PeriodNeed { collection, span, .. } = need;
        let mut ordinal = catalog::latest_ordinal(connection, &collection.name, *span).await?;
        loop {
            let first = collection.period_name(span.start);
            let name = if ordinal == 1 { first } else { format!("{first}_{ordinal}") };
            // Before the entry is read, because an instance inserts its entry before it creates the collection.
            let is_taken = collections::get(connection, &name).await?.is_some();
            match catalog::get(connection, &name).await? {
                None if is_taken => {
                    tracing::warn!(name, "a collection that ropeway did not create has a period's name; skipping it");
                    ordinal += 1;
                }
                None => {
                    // Fails if the database was dropped: a catalog created now would pass for someone else's.
                    format::take_slots(connection, 0).await?;
                    catalog::insert(connection, &self.new_entry(name, need, ordinal)).await?;
                }
                Some(entry) if !self.is_candidate(&entry, need) => ordinal += 1,
                Some(entry) if entry.state == State::Creating => self.finish_creating(&entry).await?,
                Some(entry) if collections::is_ours(connection, &entry).await? => {
                    self.views.touch(&entry);
                    let Entry { name, streams, readings, .. } = entry;
                    return Ok(Open { name: name.into(), streams, saved: readings, unsaved: 0, doubted: false });
                }
                Some(entry) => {
                    tracing::warn!(name, "a period was dropped or replaced from outside; continuing in a new one");
                    self.retire(&entry).await?;
                }
            }
        }
    }

    fn new_entry(&self, name: String, need: &PeriodNeed, ordinal: i64) -> Entry {
        Entry {
            name,
            collection: need.collection.name.to_string(),
            start: need.span.start.0,
            end: need.span.end.0,
            ordinal,
            layout: self.layout,
            state: State::Creating,
            streams: vec![need.collection.stream.to_string()],
            readings: 0,
            uuid: None,
        }
    }

    /// Names can clash: `g_2027_01_12` is a day, and also the twelfth period of a month.
    fn is_candidate(&self, entry: &Entry, need: &PeriodNeed) -> bool {
        (&*entry.collection, entry.span(), entry.layout) == (&*need.collection.name, need.span, self.layout)
            && matches!(entry.state, State::Creating | State::Ready)
            && entry.readings < self.max_readings
    }

    async fn finish_creating(&self, entry: &Entry) -> Result<()> {
        let (connection, name) = (&self.connection, &entry.name);
        // Nothing is written before the entry is ready, so a collection with documents came from someone else. If
        // instead the entry has become ready meanwhile, the update below does nothing.
        let is_foreign = match collections::get(connection, name).await? {
            Some(found) => !found.has_layout(entry.layout) || !collections::is_empty(connection, name, doc! {}).await?,
            None => false,
        };
        if is_foreign {
            return catalog::move_on(connection, name, State::Creating, State::Gone).await;
        }
        collections::create(connection, name, entry.layout, self.sharded).await?;
        let uuid = collections::get(connection, name).await?.and_then(|found| found.uuid().cloned());
        let update = doc! { "$set": { "state": State::Ready, "uuid": uuid } };
        catalog::update(connection, name, State::Creating, update).await.map(drop)
    }

    async fn retire(&self, entry: &Entry) -> Result<()> {
        catalog::move_on(&self.connection, &entry.name, entry.state, State::Gone).await?;
        self.views.touch(entry);
        Ok(())
    }
}
