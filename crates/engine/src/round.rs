//! The "commit" of commit or undo, for many partitions at once.
//!
//! One conditional update commits a partition's last batch, advances its cursor and declares its next intent. Readings
//! are written only once that is confirmed, so whatever lands in the store is either committed or named by an intent.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use ropeway_core::{
    BatchId, Offset,
    status::Monitor,
    store::{Intent, StoreError, Write},
};

use crate::{assemble::Assembler, batch::Batch, checkpoint::Loss, claim::Claim, reader::Context};

/// One partition's part in a round. Without a batch it only commits.
pub struct Turn {
    pub claim: Claim,
    pub batch: Option<Batch>,
    /// Set by the round if another owner has raised the number.
    pub replaced: bool,
}

/// What committing a written batch makes true.
pub struct Written {
    pub cursor: Offset,
    assembler: Assembler,
    loss: Option<Loss>,
    stored: u64,
    dead_letters: u64,
    mistyped: u64,
}

impl Written {
    pub fn count(&self, monitor: &Monitor) {
        monitor.counters.stored.fetch_add(self.stored, Relaxed);
        monitor.counters.dead_letters.fetch_add(self.dead_letters, Relaxed);
        monitor.counters.mistyped.fetch_add(self.mistyped, Relaxed);
    }
}

/// Where each group of a batch goes: a period's name, or the reason why it has none.
type Targets = Vec<Result<Arc<str>, String>>;

/// After an error none of the claims can be used again.
pub async fn run(context: &Context, turns: &mut [Turn]) -> Result<(), StoreError> {
    let _periods_stay = context.periods.hold().await;
    let groups = turns.iter().flat_map(|turn| &turn.batch).flat_map(|batch| &batch.groups);
    let mut targets = context.periods.prepare(groups.map(|group| &group.need).collect()).await?.into_iter();
    let targets: Vec<Targets> = (turns.iter())
        .map(|turn| targets.by_ref().take(turn.batch.as_ref().map_or(0, |batch| batch.groups.len())).collect())
        .collect();
    commit_and_declare(context, turns, &targets).await?;
    write(context, turns, &targets).await
}

async fn commit_and_declare(context: &Context, turns: &mut [Turn], targets: &[Targets]) -> Result<(), StoreError> {
    let mut checkpoints = Vec::with_capacity(turns.len());
    let mut last_intents = Vec::with_capacity(turns.len());
    for (Turn { claim, batch, .. }, targets) in turns.iter_mut().zip(targets) {
        if let Some(written) = &claim.written {
            claim.state.cursor = Some(written.cursor);
            claim.state.assembler.clone_from(&written.assembler);
            if let Some(loss) = &written.loss {
                claim.state.add_loss(loss.clone());
                claim.state.report_losses(&claim.partition, &context.monitor);
            }
        }
        last_intents.push(claim.state.open.take());
        claim.state.open = batch.as_ref().map(|batch| Intent {
            batch: BatchId { slot: claim.slot, number: claim.number + 1 },
            periods: (targets.iter().zip(&batch.groups))
                .filter_map(|(target, group)| Some((target.as_ref().ok()?.to_string(), group.bounds)))
                .collect(),
        });
        checkpoints.push(claim.next_checkpoint());
    }

    let confirmed = context.store.advance(&checkpoints).await?;
    let mut voids = Vec::new();
    for ((turn, confirmed), last_intent) in turns.iter_mut().zip(confirmed).zip(last_intents) {
        let written = turn.claim.written.take();
        if !confirmed {
            (turn.replaced, turn.batch) = (true, None);
            voids.extend(last_intent);
        } else if let Some(written) = written {
            // Counted first, so that whoever sees an empty backlog also sees the final counts.
            written.count(&context.monitor);
            context.reader.finish(&turn.claim.partition, written.cursor);
        }
    }
    // The new owner voided these, but may have deleted them before they landed.
    for intent in voids {
        context.store.undo(&intent).await?;
    }
    Ok(())
}

async fn write(context: &Context, turns: &mut [Turn], targets: &[Targets]) -> Result<(), StoreError> {
    let id_of = |claim: &Claim| BatchId { slot: claim.slot, number: claim.number };
    let mut writes = Vec::new();
    let mut turn_of_write = Vec::new();
    let mut refused = vec![Vec::new(); turns.len()];
    for (index, turn) in turns.iter().enumerate() {
        let Some(batch) = &turn.batch else { continue };
        for (group, target) in batch.groups.iter().zip(&targets[index]) {
            let range = group.range.clone();
            match target {
                Ok(period) => {
                    let readings = batch.readings.clone();
                    writes.push(Write { batch: id_of(&turn.claim), period: period.clone(), readings, range });
                    turn_of_write.push(index);
                }
                Err(reason) => refused[index].extend(range.map(|reading| (reading, reason.clone()))),
            }
        }
    }
    if !writes.is_empty() {
        for refusal in context.store.write(&writes).await? {
            refused[turn_of_write[refusal.write]].push((refusal.reading, refusal.reason));
        }
    }

    let mut dead_letters = Vec::new();
    let mut written = Vec::with_capacity(turns.len());
    for (turn, refused) in turns.iter().zip(&refused) {
        written.push(turn.batch.as_ref().map(|batch| {
            let before = dead_letters.len();
            dead_letters.extend(batch.dead_letters(id_of(&turn.claim), refused));
            Written {
                cursor: batch.input.end,
                assembler: batch.assembler.clone(),
                loss: batch.input.loss.clone(),
                stored: (batch.readings.len() - refused.len()) as u64,
                dead_letters: (dead_letters.len() - before) as u64,
                mistyped: batch.mistyped,
            }
        }));
    }
    if !dead_letters.is_empty() {
        context.store.write_dead_letters(&dead_letters).await?;
    }
    for (turn, written) in turns.iter_mut().zip(written) {
        (turn.claim.written, turn.batch) = (written, None);
    }
    Ok(())
}
