//! The engine's part of a checkpoint, as the JSON that every store keeps.

use std::time::Duration;

use ropeway_core::{
    Offset, Time,
    log::Partition,
    status::{AlarmKind, Monitor},
    store::{Checkpoint, Intent, StoreError},
};
use serde::{Deserialize, Serialize};

use crate::assemble::Assembler;

const VERSION: u32 = 1;
/// How long void intents and losses are remembered, and how many of each.
const MEMORY: Duration = Duration::from_secs(30 * 86_400);
const MAX_VOIDS: usize = 100;
const MAX_LOSSES: usize = 20;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct State {
    version: u32,
    /// Random for each claim, so that two owners never write the same text.
    owner: u64,
    pub cursor: Option<Offset>,
    pub assembler: Assembler,
    pub open: Option<Intent>,
    pub voids: Vec<Void>,
    losses: Vec<Loss>,
}

/// A batch that will never be committed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Void {
    pub intent: Intent,
    pub since: Time,
    /// Whether it has been deleted at least once.
    pub undone: bool,
}

/// A gap in the log, remembered so that its alarm outlasts a restart.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Loss {
    pub noticed: Time,
    pub description: String,
}

impl State {
    /// The state in which a new owner starts: the open intent is void.
    pub fn take_over(checkpoint: &Checkpoint, now: Time) -> Result<Self, StoreError> {
        let mut state = if checkpoint.state.is_empty() { Self::default() } else { Self::parse(checkpoint)? };
        (state.version, state.owner) = (VERSION, fastrand::u64(..));
        state.voids.extend(state.open.take().map(|intent| Void { intent, since: now, undone: false }));
        let mut excess = state.voids.len().saturating_sub(MAX_VOIDS);
        state.voids.retain(|void| {
            let forget = void.undone && (excess > 0 || now.since(void.since) > MEMORY);
            excess = excess.saturating_sub(forget.into());
            !forget
        });
        state.losses.retain(|loss| now.since(loss.noticed) <= MEMORY);
        Ok(state)
    }

    pub fn to_text(&self) -> String {
        serde_json::to_string(self).expect("the state has only text keys")
    }

    pub fn add_loss(&mut self, loss: Loss) {
        self.losses.drain(..self.losses.len().saturating_sub(MAX_LOSSES - 1));
        self.losses.push(loss);
    }

    pub fn report_losses(&self, partition: &Partition, monitor: &Monitor) {
        if !self.losses.is_empty() {
            let descriptions: Vec<&str> = self.losses.iter().map(|loss| loss.description.as_str()).collect();
            monitor.raise(AlarmKind::DataLost, &partition.0, descriptions.join("; "));
        }
    }

    fn parse(checkpoint: &Checkpoint) -> Result<Self, StoreError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let partition = &checkpoint.partition;
        let damaged = |error| StoreError(format!("the checkpoint of {partition} is damaged: {error}"));
        let Versioned { version } = serde_json::from_str(&checkpoint.state).map_err(damaged)?;
        if version > VERSION {
            return Err(StoreError(format!(
                "the checkpoint of {partition} has format {version}, and this ropeway reads up to {VERSION}; upgrade it"
            )));
        }
        serde_json::from_str(&checkpoint.state).map_err(damaged)
    }
}
