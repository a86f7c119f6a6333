//! Flow control between stages, counted in bytes. Waiters are served in turn.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::flow::{Gate, Meter};

/// A budget of bytes. Clones share it.
#[derive(Clone, Debug)]
pub struct Credits {
    free: Arc<Semaphore>,
    capacity: u32,
    meter: Meter,
    gate: Option<Arc<Gate>>,
}

/// Bytes taken from a [`Credits`], returned on drop. The default holds none.
#[derive(Debug, Default)]
pub struct Credit(Option<OwnedSemaphorePermit>);

impl Credits {
    pub fn new(bytes: usize) -> Self {
        let capacity = u32::try_from(bytes).unwrap_or(u32::MAX).max(1);
        Self { free: Arc::new(Semaphore::new(capacity as usize)), capacity, meter: Meter::default(), gate: None }
    }

    /// The same budget, granting nothing through this handle while `gate` is closed.
    pub fn behind(&self, gate: Arc<Gate>) -> Self {
        Self { gate: Some(gate), ..self.clone() }
    }

    /// Times the waits in [`Credits::acquire`]. A refused [`Credits::try_acquire`] is a wait of no length.
    pub fn meter(&self) -> &Meter {
        &self.meter
    }

    /// A request above the capacity takes the whole budget, so that one large message passes alone.
    pub async fn acquire(&self, bytes: usize) -> Credit {
        if let Some(credit) = self.take(bytes) {
            return credit;
        }
        let _waiting = self.meter.wait();
        if let Some(gate) = &self.gate {
            gate.pass().await;
        }
        let permit = self.free.clone().acquire_many_owned(self.clamp(bytes)).await;
        Credit(Some(permit.expect("credits are never closed")))
    }

    /// Never overtakes a waiter.
    pub fn try_acquire(&self, bytes: usize) -> Option<Credit> {
        let credit = self.take(bytes);
        if credit.is_none() {
            drop(self.meter.wait());
        }
        credit
    }

    pub fn capacity(&self) -> usize {
        self.capacity as usize
    }

    pub fn available(&self) -> usize {
        self.free.available_permits()
    }

    fn take(&self, bytes: usize) -> Option<Credit> {
        if self.gate.as_ref().is_some_and(|gate| gate.is_closed()) {
            return None;
        }
        self.free.clone().try_acquire_many_owned(self.clamp(bytes)).ok().map(|permit| Credit(Some(permit)))
    }

    fn clamp(&self, bytes: usize) -> u32 {
        bytes.min(self.capacity()) as u32
    }
}

impl Credit {
    pub fn bytes(&self) -> usize {
        self.0.as_ref().map_or(0, OwnedSemaphorePermit::num_permits)
    }

    /// Moves up to `bytes` into a credit of their own.
    pub fn split(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes());
        Self(self.0.as_mut().and_then(|permit| permit.split(bytes)))
    }

    /// Returns whatever is held above `bytes`.
    pub fn shrink_to(&mut self, bytes: usize) {
        drop(self.split(self.bytes().saturating_sub(bytes)));
    }

    /// Both must come from the same budget.
    pub fn merge(&mut self, other: Self) {
        match (&mut self.0, other.0) {
            (Some(mine), Some(theirs)) => mine.merge(theirs),
            (None, theirs) => self.0 = theirs,
            (Some(_), None) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_large_request_passes_alone_and_is_not_overtaken() {
        let credits = Credits::new(100);
        let mut first = credits.acquire(60).await;
        let large = tokio::spawn({
            let credits = credits.clone();
            async move { credits.acquire(1000).await }
        });
        tokio::task::yield_now().await;
        first.shrink_to(10);
        assert!(credits.try_acquire(1).is_none());
        drop(first);
        assert_eq!(large.await.unwrap().bytes(), 100);
        assert_eq!(credits.available(), 100);
    }
}
