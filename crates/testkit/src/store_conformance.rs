//! What the engine relies on in every store.

use std::{collections::BTreeMap, sync::Arc};

use ropeway_core::{
    BatchId, Collection, Head, Id, PeriodLength, Readings, Span, Time, Value,
    log::Partition,
    store::{Checkpoint, DeadLetter, History, Intent, Period, PeriodNeed, Selection, Store, Write},
};
use tokio::sync::mpsc;

/// 2027-01-04T06:30:00Z, a Monday.
pub const MONDAY: Time = Time(1_799_044_200 * SECOND);
const SECOND: i64 = 1_000_000_000;
const WEEK: i64 = 7 * 86_400 * SECOND;

/// A device, nanoseconds after [`MONDAY`], and values.
pub type Row<'a> = (&'a str, i64, Vec<(&'a str, Value<'a>)>);

/// A reading as a store gave it back, with each value as JSON.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    pub id: Id,
    pub device: String,
    pub time: Time,
    pub values: BTreeMap<String, String>,
}

/// `fresh` gives an empty store each time.
pub async fn run(fresh: impl AsyncFn() -> Arc<dyn Store>) {
    checkpoints_change_only_from_the_number_last_seen(&*fresh().await).await;
    values_come_back_intact(&*fresh().await).await;
    fields_come_go_and_outnumber_columns(&*fresh().await).await;
    reads_are_selected_and_ordered_by_time_then_id(&*fresh().await).await;
    undo_removes_one_batch_and_can_be_repeated(&*fresh().await).await;
    periods_are_listed_and_dropped_whole(&*fresh().await).await;
}

async fn checkpoints_change_only_from_the_number_last_seen(store: &dyn Store) {
    let partitions: Vec<_> = ["log/0", "log/1", "$a.b/'2\""].map(|name| Partition(name.into())).into();
    let new = store.checkpoints(&partitions).await.unwrap();
    assert!(new.iter().zip(&partitions).all(|(c, p)| c.partition == *p && c.number == 0 && c.state.is_empty()));
    assert!(new[0].slot != new[1].slot && new[1].slot != new[2].slot && new[0].slot != new[2].slot);

    let next = |index: usize, number, state: &str| Checkpoint { number, state: state.into(), ..new[index].clone() };
    assert_eq!(store.advance(&[next(0, 1, "a"), next(1, 2, "skips one")]).await.unwrap(), [true, false]);
    assert_eq!(store.advance(&[next(0, 1, "a rival"), next(2, 1, "c")]).await.unwrap(), [false, true]);
    assert_eq!(store.checkpoints(&partitions).await.unwrap(), [next(0, 1, "a"), new[1].clone(), next(2, 1, "c")]);
}

async fn values_come_back_intact(store: &dyn Store) {
    let values = vec![
        ("int", Value::Int(i64::MIN)),
        ("odd", Value::Int((1 << 53) + 1)),
        ("one", Value::Int(1)),
        ("u64", Value::Json("18446744073709551615")),
        ("float", Value::Float(320.8)),
        ("whole", Value::Float(50.0)),
        ("tiny", Value::Float(5e-324)),
        ("on", Value::Bool(true)),
        ("On", Value::Bool(false)),
        ("TIME", Value::Text("007")),
        ("empty", Value::Text("")),
        ("looks like json", Value::Text("[1]")),
        ("温度", Value::Text("a\0\"b'\n")),
        ("a.b", Value::Json(r#"[1,2.5,"x",null,true,[],{"k":18446744073709551615}]"#)),
        ("$set", Value::Json(r#"{"b":{"c":1},"a":[]}"#)),
        ("\"); DROP TABLE rows; --", Value::Int(2)),
    ];
    let rows = [("g'7\"", 123_456_789, values), ("g'7\"", 123_456_790, vec![])];
    assert_round_trip(store, &[&rows]).await;
}

async fn fields_come_go_and_outnumber_columns(store: &dyn Store) {
    let names: Vec<_> = (0..2100).map(|number| format!("field{number}")).collect();
    let kinds = [Value::Int(7), Value::Float(7.0), Value::Text("7"), Value::Bool(true), Value::Json("[7]")];
    let wide = names.iter().map(String::as_str).zip(kinds.into_iter().cycle()).collect();
    let changing: Vec<Row> =
        (0..200).map(|n| ("a", n, vec![(&*names[n as usize % 3], kinds[n as usize % 5])])).collect();
    let last = vec![(&*names[2099], Value::Json("18446744073709551615")), ("new", Value::Float(1e300))];
    assert_round_trip(store, &[&changing, &[("a", 200, wide)], &[("a", 201, last)]]).await;
}

async fn reads_are_selected_and_ordered_by_time_then_id(store: &dyn Store) {
    let mut rng = fastrand::Rng::with_seed(7);
    let mut all = Vec::new();
    // The later batch goes first, and times tie within and across batches, at and below the millisecond.
    for number in [2, 1] {
        let rows: Vec<Row> = (0..3000)
            .map(|n| {
                (["a", "b", "c"][rng.usize(..3)], rng.i64(0..300) * SECOND + rng.i64(0..2), vec![("n", Value::Int(n))])
            })
            .collect();
        all.extend(write(store, BatchId { slot: 1, number }, "lift", &rows).await.1);
    }
    all.sort_by_key(|stored| (stored.time, stored.id));

    let period = &store.periods().await.unwrap()[0];
    let span = |start, end| Span { start: Time(MONDAY.0 + start), end: Time(MONDAY.0 + end) };
    for span in [Span::ALL, span(30 * SECOND + 1, 200 * SECOND + 1), span(60 * SECOND, 120 * SECOND), span(5, 6)] {
        for device in [None, Some("b"), Some("absent")] {
            let is_selected =
                |stored: &&Stored| span.contains(stored.time) && device.is_none_or(|d| d == stored.device);
            let expected: Vec<_> = all.iter().filter(is_selected).cloned().collect();
            let selection = Selection { device: device.map(String::from), span };
            assert!(read(store, period, &selection).await == expected, "wrong readings for {selection:?}");
            assert_eq!(store.count(period, &selection).await.unwrap(), expected.len() as u64, "{selection:?}");
        }
    }

    let (pages, closed) = mpsc::channel(1);
    drop(closed);
    store.read(period, &Selection::ALL, pages).await.unwrap();
}

async fn undo_removes_one_batch_and_can_be_repeated(store: &dyn Store) {
    let rows: Vec<Row> = [0, 1, 90 * SECOND, WEEK].map(|time| ("a", time, vec![("n", Value::Int(time))])).into();
    let (mut kept, mut kept_letters, mut void) = (Vec::new(), Vec::new(), None);
    for (slot, number) in [(1, 4), (1, 5), (1, 6), (2, 5)] {
        let batch = BatchId { slot, number };
        let (intent, stored) = write(store, batch, "lift", &rows).await;
        let letters = [0, Id::MAX_SEQUENCE].map(|sequence| DeadLetter {
            id: batch.id(sequence),
            arrival: Time(MONDAY.0 - i64::from(sequence)),
            topic: "lift/a".into(),
            attributes: vec![1, 0, 0, 0, 0].into(),
            payload: vec![0xff, 0, b'{'].into(),
            stream: (sequence == 0).then(|| "lift".into()),
            reason: "not JSON".into(),
            parts: vec![3; sequence as usize % 2],
        });
        store.write_dead_letters(&letters).await.unwrap();
        if (slot, number) == (1, 5) {
            void = Some(intent);
        } else {
            kept.extend(stored);
            kept_letters.extend(letters);
        }
    }
    kept.sort_by_key(|stored| (stored.time, stored.id));
    kept_letters.sort_by_key(|letter| (letter.arrival, letter.id));

    let void = void.unwrap();
    let never_written = Intent { batch: BatchId { slot: 9, number: 9 }, ..void.clone() };
    for intent in [&void, &void, &never_written] {
        store.undo(intent).await.unwrap();
        assert_eq!(read_all(store).await, kept);
        assert_eq!(dead_letters(store).await, kept_letters);
    }
}

async fn periods_are_listed_and_dropped_whole(store: &dyn Store) {
    assert_eq!(store.periods().await.unwrap(), []);
    let rows = [("a", 0, vec![("n", Value::Int(1))]), ("a", WEEK, vec![("n", Value::Int(2))])];
    let (intent, stored) = write(store, BatchId { slot: 1, number: 1 }, "lift", &rows).await;
    let (_, other) = write(store, BatchId { slot: 1, number: 2 }, "other", &rows[1..]).await;

    let mut periods = store.periods().await.unwrap();
    periods.sort_by_key(|period| period.span);
    periods.iter_mut().for_each(|period| period.streams.sort());
    let period = |name: &str, streams: &[&str], time| Period {
        name: name.into(),
        collection: "gondolas".into(),
        streams: streams.iter().map(|&stream| stream.into()).collect(),
        span: PeriodLength::Week.span(time),
    };
    let second = period("gondolas_2027_w02", &["lift", "other"], stored[1].time);
    assert_eq!(periods, [period("gondolas_2027_w01", &["lift"], MONDAY), second]);

    store.drop_period(&periods[0]).await.unwrap();
    assert_eq!(read_all(store).await, [stored[1].clone(), other[0].clone()]);
    store.undo(&intent).await.unwrap();
    assert_eq!(store.periods().await.unwrap().len(), 1);

    let (_, late) = write(store, BatchId { slot: 1, number: 3 }, "lift", &rows[..1]).await;
    assert_eq!(read_all(store).await, [late[0].clone(), other[0].clone()]);
}

async fn assert_round_trip(store: &dyn Store, batches: &[&[Row<'_>]]) {
    let mut expected = Vec::new();
    for (number, rows) in (1..).zip(batches) {
        expected.extend(write(store, BatchId { slot: 1, number }, "lift", rows).await.1);
    }
    let stored = read_all(store).await;
    assert_eq!(stored.len(), expected.len());
    stored.iter().zip(&expected).for_each(|(stored, expected)| assert_eq!(stored, expected));
}

/// Writes `rows` to the weekly collection `gondolas` as the engine would. Returns what should come back.
pub async fn write(store: &dyn Store, batch: BatchId, stream: &str, rows: &[Row<'_>]) -> (Intent, Vec<Stored>) {
    let collection = Collection { name: "gondolas".into(), stream: stream.into(), period: PeriodLength::Week };
    let time_of = |row: &Row| Time(MONDAY.0 + row.1);
    let span_of = |row: &Row| collection.period.span(time_of(row));
    let mut order: Vec<_> = (0..).zip(rows).collect();
    order.sort_by_key(|(_, row)| (span_of(row), row.0, row.1));

    let mut readings = Readings::default();
    readings.collections.push(collection.clone());
    for &(sequence, row) in &order {
        for &(name, value) in &row.2 {
            let name = readings.names.intern(name);
            readings.push_value(name, value);
        }
        let device = readings.devices.intern(row.0);
        readings.push_head(Head { time: time_of(row), device, sequence, ..Head::default() });
    }
    let readings = Arc::new(readings);

    let (mut intent, mut writes, mut first) = (Intent { batch, periods: Vec::new() }, Vec::new(), 0);
    for group in order.chunk_by(|a, b| span_of(a.1) == span_of(b.1)) {
        let need = PeriodNeed { collection: collection.clone(), span: span_of(group[0].1), readings: group.len() };
        let period = store.prepare(&[need]).await.unwrap().remove(0);
        let times = group.iter().map(|(_, row)| time_of(row));
        let bounds = Span { start: times.clone().min().unwrap(), end: Time(times.max().unwrap().0 + 1) };
        intent.periods.push((period.to_string(), bounds));
        writes.push(Write { batch, period, readings: readings.clone(), range: first..first + group.len() });
        first += group.len();
    }
    assert_eq!(store.write(&writes).await.unwrap(), []);
    let ids: Vec<_> = order.iter().map(|&(sequence, _)| batch.id(sequence)).collect();
    (intent, stored(&readings, &ids))
}

/// Every reading, period by period.
pub async fn read_all(history: &dyn History) -> Vec<Stored> {
    let mut periods = history.periods().await.unwrap();
    periods.sort_by_key(|period| period.span);
    let mut all = Vec::new();
    for period in periods {
        all.extend(read(history, &period, &Selection::ALL).await);
    }
    all
}

pub async fn dead_letters(history: &dyn History) -> Vec<DeadLetter> {
    let (sender, receiver) = mpsc::channel(1);
    let (outcome, letters) = tokio::join!(history.dead_letters(sender), collect(receiver));
    outcome.unwrap();
    letters
}

async fn read(history: &dyn History, period: &Period, selection: &Selection) -> Vec<Stored> {
    let (sender, receiver) = mpsc::channel(1);
    let (outcome, pages) = tokio::join!(history.read(period, selection, sender), collect(receiver));
    outcome.unwrap();
    pages.iter().flat_map(|page| stored(&page.readings, &page.ids)).collect()
}

async fn collect<T>(mut receiver: mpsc::Receiver<T>) -> Vec<T> {
    let mut items = Vec::new();
    while receiver.recv_many(&mut items, 64).await > 0 {}
    items
}

fn stored(readings: &Readings, ids: &[Id]) -> Vec<Stored> {
    assert_eq!(readings.len(), ids.len());
    let json = |value: Value| {
        let mut json = Vec::new();
        value.write_json(&mut json).unwrap();
        String::from_utf8(json).unwrap()
    };
    (readings.iter().zip(ids))
        .map(|(reading, &id)| Stored {
            id,
            device: reading.device().to_owned(),
            time: reading.head.time,
            values: reading.fields().map(|(name, value)| (name.to_owned(), json(value))).collect(),
        })
        .collect()
}
