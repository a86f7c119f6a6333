//! Checkpoints with many partitions and rival instances.

use std::collections::HashSet;

use anyhow::Result;
use ropeway_core::{
    log::Partition,
    store::{Checkpoint, Store},
};
use ropeway_mongodb::Layout;
use ropeway_testkit::mongodb::Mongo;

use crate::open;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB: run cargo xtask test"]
async fn rivals_agree_on_distinct_slots_and_each_of_20_000_checkpoints_has_one_winner() -> Result<()> {
    let mongo = Mongo::standalone()?;
    let [a, b] = [(); 2].map(|()| open(&mongo.url("plant"), Layout::Timeseries));
    let partitions: Vec<_> = (0..20_000).map(|number| Partition(format!("topic/{number}").into())).collect();
    let (of_a, of_b) = tokio::try_join!(a.checkpoints(&partitions[..12_000]), b.checkpoints(&partitions[8_000..]))?;
    assert!(of_a[8_000..] == of_b[..4_000]);
    let all = [&of_a[..8_000], &of_b].concat();
    assert_eq!(all.iter().map(|checkpoint| checkpoint.slot).collect::<HashSet<_>>().len(), partitions.len());

    let next = |state: &str| -> Vec<_> {
        all.iter().map(|checkpoint| Checkpoint { number: 1, state: state.repeat(300), ..checkpoint.clone() }).collect()
    };
    let (by_a, mut by_b) = (next("a"), next("b"));
    by_b.reverse();
    let (won_by_a, mut won_by_b) = tokio::try_join!(a.advance(&by_a), b.advance(&by_b))?;
    won_by_b.reverse();
    for (index, stored) in a.checkpoints(&partitions).await?.iter().enumerate() {
        assert_eq!((won_by_a[index], won_by_b[index]), (stored.state.starts_with('a'), stored.state.starts_with('b')));
        assert_eq!(stored.number, 1);
    }
    Ok(())
}
