use std::time::Duration;

use ropeway_core::{Record, Span, Time, store::Selection};
use ropeway_engine::history;
use ropeway_testkit::store_conformance::dead_letters;

use crate::rig::{Rig, message};

const DAY: Duration = Duration::from_secs(86_400);

async fn publish_a_reading_a_day(rig: &Rig, now: Time) {
    for days in 0..6 {
        let (topic, payload) = (format!("c{}/d", days % 2), days.to_string());
        rig.log.append(0, Record { arrival: now.minus(DAY * days), ..message(&topic, &payload) });
    }
    let instance = rig.start();
    rig.drained().await;
    instance.reader.stop().await;
}

#[tokio::test]
async fn a_query_spans_periods_and_collections_and_excludes_its_end() {
    let (rig, now) = (Rig::new(), Time::now());
    publish_a_reading_a_day(&rig, now).await;
    let selection = Selection { device: None, span: Span { start: now.minus(DAY * 4), end: now.minus(DAY) } };
    for (name, expected) in [("lift", &[4, 3, 2][..]), ("c0", &[4, 2]), ("other", &[])] {
        let numbers: Vec<_> = rig.query(name, selection.clone()).await.into_iter().map(|(_, n)| n).collect();
        assert_eq!(numbers, expected);
        assert_eq!(history::count(rig.store.clone(), name, selection.clone()).await.unwrap(), expected.len() as u64);
    }
}

#[tokio::test]
async fn keep_drops_only_periods_that_have_wholly_expired() {
    let rig = Rig::new();
    // At noon, so that the day cannot change under the test.
    let now = Time::now();
    let noon = ropeway_core::PeriodLength::Day.span(now).start.plus(DAY / 2);
    publish_a_reading_a_day(&rig, noon).await;
    let keep = now.since(noon.minus(DAY * 3));
    let _instance = rig.start_with(|options| options.keep = [("lift".to_owned(), keep)].into());
    rig.until("two periods are gone", async || rig.store.periods().await.unwrap().len() <= 4).await;
    assert_eq!(rig.numbers("d").await, [3, 2, 1, 0]);
}

#[tokio::test]
async fn a_collection_beyond_the_limit_makes_dead_letters_also_after_a_restart() {
    let rig = Rig::new();
    for topics in [["a/d", "b/d"], ["c/d", "a/d"]] {
        topics.iter().for_each(|topic| rig.log.append(0, message(topic, "1 bad 2")));
        let instance = rig.start_with(|options| options.max_collections = 2);
        rig.drained().await;
        instance.reader.stop().await;
    }
    rig.log.append(0, message("c/d", "3"));
    let _instance = rig.start_with(|options| options.max_collections = 2);
    rig.drained().await;

    assert_eq!(rig.numbers("d").await, [1, 2, 1, 2, 1, 2]);
    let letters = dead_letters(&*rig.store).await;
    let summary: Vec<_> = letters.iter().map(|letter| (&*letter.topic, &*letter.parts)).collect();
    assert_eq!(summary, [("a/d", &[1][..]), ("b/d", &[1]), ("c/d", &[]), ("a/d", &[1]), ("c/d", &[])]);
    assert!(letters[4].reason.contains("max_collections") && letters[4].payload == "3");
}
