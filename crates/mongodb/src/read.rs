//! Reading a period back. The server sorts, on disk if it must, and this side holds one page.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use bson::{Document, doc};
use ropeway_core::{
    Span, Time,
    store::{Page, Period, Selection},
};
use serde::Deserialize;
use tokio::sync::mpsc;

use crate::{
    Layout,
    connection::Connection,
    document::{self, PageBuilder},
    error::Result,
};

const PAGE_READINGS: usize = 1000;
const PAGE_BYTES: usize = 1 << 20;

/// Buckets start on the hour, so a shorter window unpacks the same ones again.
const SHORTEST_WINDOW: Duration = Duration::from_secs(3600);
const LONGEST_WINDOW: Duration = Duration::from_secs(24 * 3600);
/// A window is longer than the shortest only if it holds no more than this.
const WINDOW_READINGS: u64 = 200_000;

/// The server keeps a sorted window for each, so the periods that are being read share the limits above.
static OPEN_READS: AtomicU32 = AtomicU32::new(0);

struct OpenRead;

impl OpenRead {
    fn begin() -> Self {
        OPEN_READS.fetch_add(1, Relaxed);
        Self
    }

    /// This read's shortest window, and the most readings for a longer one.
    fn share(&self) -> (Duration, u64) {
        let reads = OPEN_READS.load(Relaxed);
        (SHORTEST_WINDOW / reads, WINDOW_READINGS / u64::from(reads))
    }
}

impl Drop for OpenRead {
    fn drop(&mut self) {
        OPEN_READS.fetch_sub(1, Relaxed);
    }
}

pub async fn send(
    connection: &Connection,
    layout: Layout,
    period: &Period,
    selection: &Selection,
    pages: mpsc::Sender<Page>,
) -> Result<()> {
    // Sorting a window at a time gets the first page out early. Without an index on time alone, an ordinary
    // collection would be scanned once for each.
    let is_windowed = layout == Layout::Timeseries && selection.device.is_none();
    let Span { mut start, end } = overlap(period.span, selection.span);
    let (read, mut window) = (OpenRead::begin(), LONGEST_WINDOW);
    let mut page = PageBuilder::new(layout);
    while start < end && !pages.is_closed() {
        let span = Span { start, end: if is_windowed { start.plus(window).min(end) } else { end } };
        if is_windowed {
            let readings = count(connection, period, &Selection { device: None, span }).await?;
            let (shortest, most) = read.share();
            if readings > most && window > shortest {
                window = window.mul_f64(most as f64 / readings as f64 / 2.0).max(shortest);
                continue;
            }
            if readings <= most / 2 {
                window = (window * 2).min(LONGEST_WINDOW);
            }
            if readings == 0 {
                start = span.end;
                continue;
            }
        }
        let pipeline = vec![matching(selection, span), doc! { "$sort": { "time": 1, "_ns": 1, "_id": 1 } }];
        let mut cursor = connection.aggregate(&period.name, pipeline).await?;
        while cursor.advance().await? {
            page.push(cursor.current())?;
            let is_full = page.readings().len() >= PAGE_READINGS || page.readings().size_bytes() >= PAGE_BYTES;
            if is_full && pages.send(page.take()).await.is_err() {
                return Ok(());
            }
        }
        start = span.end;
    }
    if !page.readings().is_empty() {
        let _ = pages.send(page.take()).await;
    }
    Ok(())
}

pub async fn count(connection: &Connection, period: &Period, selection: &Selection) -> Result<u64> {
    #[derive(Deserialize)]
    struct Count {
        readings: u64,
    }
    let pipeline = vec![matching(selection, overlap(period.span, selection.span)), doc! { "$count": "readings" }];
    let mut cursor = connection.aggregate(&period.name, pipeline).await?.with_type::<Count>();
    Ok(if cursor.advance().await? { cursor.deserialize_current()?.readings } else { 0 })
}

fn overlap(a: Span, b: Span) -> Span {
    Span { start: a.start.max(b.start), end: a.end.min(b.end) }
}

/// Bounds on the date, which indexes and buckets can use, less what `_ns` puts outside the first and last millisecond.
fn matching(selection: &Selection, Span { start, end }: Span) -> Document {
    let from = |time: Time| doc! { "$gte": document::nanos(time) };
    let mut outside = Vec::new();
    if document::nanos(start) > 0 {
        outside.push(doc! { "time": document::date(start), "_ns": { "$not": from(start) } });
    }
    if document::nanos(end) > 0 {
        outside.push(doc! { "time": document::date(end), "_ns": from(end) });
    }
    let below = if document::nanos(end) > 0 { "$lte" } else { "$lt" };
    let mut filter = doc! { "time": { "$gte": document::date(start), below: document::date(end) } };
    if let Some(device) = &selection.device {
        filter.insert("device", device);
    }
    if !outside.is_empty() {
        filter.insert("$nor", outside);
    }
    doc! { "$match": filter }
}
