//! Which periods exist: creating them within the limit on collections, and dropping them after `keep`.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use ropeway_core::{
    Collection, Time,
    store::{Period, PeriodNeed, Store, StoreError},
};
use tokio::sync::{Mutex, RwLock, RwLockReadGuard};

const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

/// The names of each stream's collections.
type Collections = HashMap<String, HashSet<String>>;

pub struct Periods {
    store: Arc<dyn Store>,
    keep: HashMap<String, Duration>,
    max_collections: usize,
    /// Read from the store when first needed.
    collections: Mutex<Option<Collections>>,
    dropping: RwLock<()>,
}

impl Periods {
    pub fn new(store: Arc<dyn Store>, keep: HashMap<String, Duration>, max_collections: usize) -> Self {
        Self { store, keep, max_collections, collections: Mutex::default(), dropping: RwLock::default() }
    }

    /// No period is dropped while this is held.
    pub async fn hold(&self) -> RwLockReadGuard<'_, ()> {
        self.dropping.read().await
    }

    /// For each need, the period to write to or the reason why its readings become dead letters.
    pub async fn prepare(&self, needs: Vec<&PeriodNeed>) -> Result<Vec<Result<Arc<str>, String>>, StoreError> {
        if needs.is_empty() {
            return Ok(Vec::new());
        }
        let mut known = self.collections.lock().await;
        let collections = match &mut *known {
            Some(collections) => collections,
            None => known.insert(collections_of(self.store.periods().await?)),
        };
        let verdicts: Vec<_> = needs.iter().map(|need| self.admit(collections, &need.collection)).collect();
        drop(known);

        let admitted = needs.into_iter().zip(&verdicts).filter(|(_, verdict)| verdict.is_ok());
        let admitted: Vec<_> = admitted.map(|(need, _)| need.clone()).collect();
        let mut names = self.store.prepare(&admitted).await?.into_iter();
        Ok(verdicts.into_iter().map(|verdict| verdict.map(|()| names.next().expect("a name for each need"))).collect())
    }

    pub async fn expire_for_ever(&self) {
        if self.keep.is_empty() {
            return;
        }
        loop {
            if let Err(error) = self.expire(Time::now()).await {
                tracing::warn!(%error, "cannot drop expired periods");
            }
            tokio::time::sleep(EXPIRY_INTERVAL).await;
        }
    }

    fn admit(&self, collections: &mut Collections, collection: &Collection) -> Result<(), String> {
        let Collection { name, stream, .. } = collection;
        let names = collections.entry(stream.to_string()).or_default();
        if !names.contains(&**name) {
            if names.len() >= self.max_collections {
                return Err(format!(
                    "collection {name} would be one more than the {} that stream {stream} may have; \
                     capture fewer values in `collection`, or raise `max_collections` under [store]",
                    self.max_collections
                ));
            }
            names.insert(name.to_string());
        }
        Ok(())
    }

    /// A period that several streams share goes only when it has expired for all of them.
    async fn expire(&self, now: Time) -> Result<(), StoreError> {
        for period in self.store.periods().await? {
            let has_expired = |stream| self.keep.get(stream).is_some_and(|&keep| period.span.end <= now.minus(keep));
            if !period.streams.is_empty() && period.streams.iter().all(has_expired) {
                let _no_round_writes = self.dropping.write().await;
                self.store.drop_period(&period).await?;
                *self.collections.lock().await = None;
                tracing::info!(period = period.name, "dropped a period that is older than `keep`");
            }
        }
        Ok(())
    }
}

fn collections_of(periods: Vec<Period>) -> Collections {
    let mut collections = Collections::new();
    for period in periods {
        for stream in period.streams {
            collections.entry(stream).or_default().insert(period.collection.clone());
        }
    }
    collections
}
