//! Queries across periods and collections, for every store.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    sync::Arc,
};

use ropeway_core::{
    Head, Id, Readings, Time,
    store::{History, Page, Period, Selection, StoreError},
};
use tokio::{sync::mpsc, task::JoinHandle};

const MERGED_PAGE_BYTES: usize = 256 << 10;

/// The selected readings of a stream, or of one of its collections, by time and then by arrival.
pub async fn query(history: Arc<dyn History>, stream: &str, selection: Selection) -> Result<Pages, StoreError> {
    let waiting = periods_of(&*history, stream, &selection).await?.into();
    Ok(Pages { history, selection, waiting, sources: Vec::new(), order: BinaryHeap::new() })
}

pub async fn count(history: Arc<dyn History>, stream: &str, selection: Selection) -> Result<u64, StoreError> {
    let mut total = 0;
    for period in periods_of(&*history, stream, &selection).await? {
        total += history.count(&period, &selection).await?;
    }
    Ok(total)
}

async fn periods_of(history: &dyn History, stream: &str, selection: &Selection) -> Result<Vec<Period>, StoreError> {
    let mut periods = history.periods().await?;
    periods.retain(|period| {
        period.span.overlaps(selection.span)
            && (period.collection == stream || period.streams.iter().any(|s| s == stream))
    });
    periods.sort_by_key(|period| period.span);
    Ok(periods)
}

/// Reads together only the periods that overlap in time.
pub struct Pages {
    history: Arc<dyn History>,
    selection: Selection,
    waiting: VecDeque<Period>,
    sources: Vec<Source>,
    /// The next reading of each source that has one.
    order: BinaryHeap<Reverse<(Time, Id, usize)>>,
}

struct Source {
    pages: mpsc::Receiver<Page>,
    task: JoinHandle<Result<(), StoreError>>,
    page: Page,
    next: usize,
    /// The page's name numbers in the merged page, once worked out.
    names: Option<Vec<u32>>,
}

impl Pages {
    pub async fn next(&mut self) -> Result<Option<Readings>, StoreError> {
        while self.order.is_empty() {
            if self.waiting.is_empty() {
                return Ok(None);
            }
            self.open_overlapping().await?;
        }
        if let [source] = &mut self.sources[..] {
            let page = std::mem::take(&mut source.page);
            self.order.clear();
            self.enqueue(0).await?;
            return Ok(Some(page.readings));
        }

        let mut merged = Readings::default();
        self.sources.iter_mut().for_each(|source| source.names = None);
        while merged.size_bytes() < MERGED_PAGE_BYTES
            && let Some(Reverse((time, _, index))) = self.order.pop()
        {
            let Source { page, next, names, .. } = &mut self.sources[index];
            let names =
                names.get_or_insert_with(|| page.readings.names.iter().map(|n| merged.names.intern(n)).collect());
            let reading = page.readings.get(*next);
            let device = merged.devices.intern(reading.device());
            merged.push_copy(reading, names, Head { time, device, ..Head::default() });
            *next += 1;
            self.enqueue(index).await?;
        }
        Ok(Some(merged))
    }

    async fn open_overlapping(&mut self) -> Result<(), StoreError> {
        self.sources.clear();
        let mut end = Time::MIN;
        while let Some(period) = self.waiting.pop_front_if(|period| self.sources.is_empty() || period.span.start < end)
        {
            end = end.max(period.span.end);
            let (history, selection) = (self.history.clone(), self.selection.clone());
            let (sender, pages) = mpsc::channel(1);
            let task = tokio::spawn(async move { history.read(&period, &selection, sender).await });
            self.sources.push(Source { pages, task, page: Page::default(), next: 0, names: None });
        }
        for index in 0..self.sources.len() {
            self.enqueue(index).await?;
        }
        Ok(())
    }

    async fn enqueue(&mut self, index: usize) -> Result<(), StoreError> {
        let source = &mut self.sources[index];
        while source.next == source.page.ids.len() {
            let Some(page) = source.pages.recv().await else {
                return (&mut source.task).await.map_err(|error| StoreError(error.to_string()))?;
            };
            (source.page, source.next, source.names) = (page, 0, None);
        }
        let time = source.page.readings.get(source.next).head.time;
        self.order.push(Reverse((time, source.page.ids[source.next], index)));
        Ok(())
    }
}
