//! The "undo" of commit or undo: taking a partition over, at first and after any error.
//!
//! One conditional update raises the batch number, which fences every earlier owner, and voids the open intent. That
//! batch is deleted, and decoding starts again from the cursor. A batch is never resent.

use std::{sync::Arc, time::Duration};

use ropeway_core::{
    Time,
    log::Partition,
    store::{Checkpoint, Store, StoreError},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    checkpoint::{State, Void},
    reader::Context,
    round::Written,
};

const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(86_400);
/// However old a void batch is, a new owner looks for it this soon, in case it does not live for a day.
const FIRST_SWEEP: Duration = Duration::from_secs(3600);

/// The right to change one checkpoint, until another owner raises its number.
pub struct Claim {
    pub partition: Partition,
    /// Tells this claim's slices and batches from those of an earlier claim on the same partition.
    pub epoch: u64,
    pub slot: u32,
    pub number: u64,
    pub state: State,
    /// The open batch, once all of it is in the store.
    pub written: Option<Written>,
    sweeper: Option<AbortOnDropHandle<()>>,
}

impl Claim {
    /// Raises the number, and returns the checkpoint that saves this claim's state under it.
    pub fn next_checkpoint(&mut self) -> Checkpoint {
        self.number += 1;
        Checkpoint {
            partition: self.partition.clone(),
            slot: self.slot,
            number: self.number,
            state: self.state.to_text(),
        }
    }
}

/// Claims each partition under its epoch. `None` means that someone else changed the checkpoint meanwhile.
pub async fn claim(context: &Context, wanted: &[(Partition, u64)]) -> Result<Vec<Option<Claim>>, StoreError> {
    let store = &context.store;
    let partitions: Vec<_> = wanted.iter().map(|(partition, _)| partition.clone()).collect();
    let mut claims = Vec::with_capacity(wanted.len());
    for (checkpoint, &(_, epoch)) in store.checkpoints(&partitions).await?.into_iter().zip(wanted) {
        let state = State::take_over(&checkpoint, Time::now())?;
        let Checkpoint { partition, slot, number, .. } = checkpoint;
        claims.push(Claim { partition, epoch, slot, number, state, written: None, sweeper: None });
    }
    let confirmed = store.advance(&claims.iter_mut().map(Claim::next_checkpoint).collect::<Vec<_>>()).await?;
    let mut claims: Vec<_> = claims.into_iter().zip(confirmed).map(|(claim, won)| won.then_some(claim)).collect();

    for claim in claims.iter_mut().flatten() {
        for void in claim.state.voids.iter_mut().filter(|void| !void.undone) {
            store.undo(&void.intent).await?;
            void.undone = true;
        }
        if !store.profile().shared {
            claim.state.voids.clear();
        } else if !claim.state.voids.is_empty() {
            claim.sweeper = Some(AbortOnDropHandle::new(tokio::spawn(sweep(store.clone(), claim.state.voids.clone()))));
        }
        claim.state.report_losses(&claim.partition, &context.monitor);
    }
    Ok(claims)
}

/// A frozen owner or a delayed write can land a void batch at any time, so each is deleted again and again, at
/// intervals of half its age.
async fn sweep(store: Arc<dyn Store>, voids: Vec<Void>) {
    let next =
        |void: &Void, longest| tokio::time::Instant::now() + (Time::now().since(void.since) / 2).clamp(SECOND, longest);
    let mut schedule: Vec<_> = voids.into_iter().map(|void| (next(&void, FIRST_SWEEP), void)).collect();
    while let Some((due, void)) = schedule.iter_mut().min_by_key(|(due, _)| *due) {
        tokio::time::sleep_until(*due).await;
        if let Err(error) = store.undo(&void.intent).await {
            tracing::debug!(%error, "cannot repeat an undo");
        }
        *due = next(void, DAY);
    }
}
