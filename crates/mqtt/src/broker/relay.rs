//! With a log that is not one sequence, the broker is shown what this instance appends, once the log has accepted it.

use std::sync::{Arc, Weak};

use ropeway_core::{
    Credit, Offset, Records,
    log::{Confirm, Follower, Intake, Receipt},
};
use tokio::sync::mpsc;

use super::Broker;

pub(super) struct Relay {
    log: Arc<dyn Intake>,
    broker: Weak<Broker>,
    /// Bounded by the credit that the log holds for the originals.
    copies: mpsc::UnboundedSender<(Records, Receipt, Confirm)>,
}

impl Relay {
    pub fn start(log: Arc<dyn Intake>, broker: &Arc<Broker>) -> Self {
        let (copies, mut waiting) = mpsc::unbounded_channel::<(Records, Receipt, Confirm)>();
        let relay = Self { log, broker: Arc::downgrade(broker), copies };
        let broker = broker.clone();
        tokio::spawn(async move {
            let mut next = 0;
            while let Some((records, receipt, confirm)) = waiting.recv().await {
                let outcome = receipt.await;
                if outcome.is_ok() {
                    broker.accepted(Offset(next), &[records.as_bytes()]);
                    next += records.len() as u64;
                }
                _ = confirm.send(outcome);
            }
        });
        relay
    }
}

impl Intake for Relay {
    fn append(&self, records: Records, credit: Credit) -> Receipt {
        let has_subscribers =
            self.broker.upgrade().is_some_and(|broker| !broker.state.lock().sessions.index.is_empty());
        if !has_subscribers && !records.iter().any(|record| record.retain) {
            return self.log.append(records, credit);
        }
        let (confirm, receipt) = Receipt::pending();
        _ = self.copies.send((records.clone(), self.log.append(records, credit), confirm));
        receipt
    }
}
