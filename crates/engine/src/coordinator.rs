//! Moves each partition along: claim, decode, write, commit. It decides; workers and spawned tasks do the work.
//!
//! A partition has at most one batch being decoded or waiting, and one being written. Partitions wait for credit and
//! for a lane in turn, never for each other.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use ropeway_core::{
    Credits, Time,
    flow::Waiting,
    log::{Event, Partition},
    store::StoreError,
};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::{
    assemble::Assembler,
    batch::{Batch, Input},
    checkpoint::Loss,
    claim::{Claim, claim},
    decode_job::DecodeJob,
    overdraft::Overdraft,
    reader::Context,
    round::{self, Turn, Written},
    workers::Workers,
};

/// An owner that finds itself replaced gives the log this long to say that the partition is lost.
const REPLACED_DELAY: Duration = Duration::from_secs(5);
const MAX_PARTITIONS_PER_CALL: usize = 1000;

pub struct Coordinator {
    context: Arc<Context>,
    workers: Workers,
    decoded_credits: Credits,
    /// Times the wait for `decoded_credits`.
    credit_wait: Option<Waiting>,
    overdraft: Arc<Overdraft>,
    reports: mpsc::UnboundedSender<Report>,
    inbox: mpsc::UnboundedReceiver<Report>,
    /// The current epoch of each assigned partition.
    epochs: HashMap<Partition, u64>,
    last_epoch: u64,
    /// By epoch, so that whatever belongs to an earlier claim finds nothing.
    owned: HashMap<u64, Owned>,
    to_claim: VecDeque<u64>,
    to_decode: VecDeque<u64>,
    to_write: VecDeque<u64>,
    is_claiming: bool,
    rounds: usize,
}

struct Owned {
    partition: Partition,
    inputs: VecDeque<Input>,
    /// The state before `inputs`; away with the job while a batch is being decoded or waits.
    assembler: Option<Assembler>,
    /// How many times its size the last batch decoded to.
    expansion: f64,
    batch: Option<Batch>,
    claim: ClaimState,
    /// A batch whose commit had no answer. The next claim shows whether to count it.
    in_doubt: Option<Written>,
    /// Set once the partition is no longer assigned, while its last batch is committed.
    leaving: Option<Arc<Option<oneshot::Sender<()>>>>,
}

enum ClaimState {
    Wanted,
    Idle(Box<Claim>),
    InRound,
}

enum Report {
    RetryClaims(Vec<u64>),
    Claimed(Vec<u64>, Result<Vec<Option<Claim>>, StoreError>),
    Decoded { epoch: u64, batch: Box<Batch>, rest: Option<Input> },
    RoundEnded(Vec<Turn>, Result<(), StoreError>),
}

impl Coordinator {
    pub fn new(context: Arc<Context>, workers: Workers, decoded_credits: Credits) -> Self {
        let (reports, inbox) = mpsc::unbounded_channel();
        Self {
            context,
            workers,
            overdraft: Overdraft::new(decoded_credits.capacity() / 2),
            decoded_credits,
            credit_wait: None,
            reports,
            inbox,
            epochs: HashMap::new(),
            last_epoch: 0,
            owned: HashMap::new(),
            to_claim: VecDeque::new(),
            to_decode: VecDeque::new(),
            to_write: VecDeque::new(),
            is_claiming: false,
            rounds: 0,
        }
    }

    pub async fn run(mut self, mut events: mpsc::UnboundedReceiver<Event>, stop: CancellationToken) {
        loop {
            tokio::select! {
                biased;
                () = stop.cancelled() => break,
                Some(report) = self.inbox.recv() => self.on_report(report),
                Some(event) = events.recv() => self.on_event(event),
                () = tokio::time::sleep(Duration::from_secs(1)), if self.context.outage.is_raised() => {
                    self.clear_outage_if_idle();
                }
            }
            // Taking everything that is ready first makes for fewer, larger rounds.
            if self.inbox.is_empty() && events.is_empty() {
                self.start_work();
            }
        }
        self.leave(self.epochs.keys().cloned().collect(), None);
        self.start_work();
        while !self.owned.is_empty()
            && let Some(report) = self.inbox.recv().await
        {
            self.on_report(report);
            self.start_work();
        }
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Assigned(partitions) => {
                self.leave(partitions.clone(), None);
                for partition in partitions {
                    let epoch = self.new_epoch(partition, None);
                    self.to_claim.push_back(epoch);
                }
            }
            Event::Revoked { partitions, released } => self.leave(partitions, Some(released)),
            // The commit is conditional, so it is as safe to try here as after a revocation.
            Event::Lost(partitions) => self.leave(partitions, None),
            Event::Gap(gap) => {
                let loss = Some(Loss { noticed: Time::now(), description: gap.description });
                self.on_input(
                    gap.epoch,
                    Input { records: Bytes::new(), end: gap.offsets.end, loss, _credit: Arc::default() },
                );
            }
            Event::Slice(slice) => {
                let input = Input { records: slice.records, end: slice.end, loss: None, _credit: slice.credit.into() };
                self.on_input(slice.epoch, input);
            }
        }
    }

    fn on_input(&mut self, epoch: u64, input: Input) {
        if let Some(owned) = self.owned.get_mut(&epoch).filter(|owned| owned.leaving.is_none()) {
            owned.inputs.push_back(input);
            self.to_decode.push_back(epoch);
        }
    }

    fn on_report(&mut self, report: Report) {
        match report {
            Report::RetryClaims(epochs) => self.to_claim.extend(epochs),
            Report::Claimed(epochs, outcome) => self.on_claimed(epochs, outcome.unwrap_or_default()),
            Report::Decoded { epoch, batch, rest } => {
                if let Some(owned) = self.owned.get_mut(&epoch).filter(|owned| owned.leaving.is_none()) {
                    rest.into_iter().for_each(|rest| owned.inputs.push_front(rest));
                    owned.expansion = batch.size_bytes() as f64 / batch.input.records.len().max(1) as f64;
                    owned.batch = Some(*batch);
                    self.to_write.push_back(epoch);
                }
            }
            Report::RoundEnded(turns, outcome) => self.on_round_ended(turns, outcome.is_ok()),
        }
    }

    fn on_claimed(&mut self, mut epochs: Vec<u64>, claims: Vec<Option<Claim>>) {
        self.is_claiming = false;
        for claim in claims.into_iter().flatten() {
            let Some(owned) = self.owned.get_mut(&claim.epoch) else { continue };
            if let Some(written) = owned.in_doubt.take().filter(|written| Some(written.cursor) == claim.state.cursor) {
                written.count(&self.context.monitor);
            }
            self.context.reader.seek(&claim.partition, claim.state.cursor, claim.epoch);
            owned.assembler = Some(claim.state.assembler.clone());
            owned.claim = ClaimState::Idle(claim.into());
        }
        epochs.retain(|epoch| self.owned.get(epoch).is_some_and(|owned| matches!(owned.claim, ClaimState::Wanted)));
        self.claim_later(epochs, self.context.outage.retry_delay());
    }

    fn on_round_ended(&mut self, turns: Vec<Turn>, succeeded: bool) {
        self.rounds -= 1;
        let (mut failed, mut replaced) = (Vec::new(), Vec::new());
        for Turn { claim, replaced: is_replaced, .. } in turns {
            let Some(owned) = self.owned.get_mut(&claim.epoch) else { continue };
            let is_valid = succeeded && !is_replaced;
            if is_valid && claim.written.is_some() {
                self.context.outage.clear();
            }
            if is_valid && (owned.leaving.is_none() || claim.written.is_some()) {
                self.to_write.push_back(claim.epoch);
                owned.claim = ClaimState::Idle(claim.into());
            } else if self.owned.remove(&claim.epoch).is_some_and(|owned| owned.leaving.is_none()) {
                let epoch = self.new_epoch(claim.partition, claim.written);
                if is_replaced { &mut replaced } else { &mut failed }.push(epoch);
            }
        }
        if !replaced.is_empty() {
            tracing::warn!(partitions = replaced.len(), "another instance has taken over checkpoints");
        }
        self.claim_later(failed, self.context.outage.retry_delay());
        self.claim_later(replaced, REPLACED_DELAY);
    }

    /// Gives up partitions. `released` is dropped once what they had written is committed.
    fn leave(&mut self, partitions: Vec<Partition>, released: Option<oneshot::Sender<()>>) {
        let released = Arc::new(released);
        for epoch in partitions.iter().filter_map(|partition| self.epochs.remove(partition)) {
            let Some(owned) = self.owned.remove(&epoch) else { continue };
            if matches!(owned.claim, ClaimState::InRound) || owned.has_to_commit() {
                let leaving = Some(released.clone());
                self.owned.insert(epoch, Owned { inputs: VecDeque::new(), batch: None, leaving, ..owned });
            }
        }
    }

    fn new_epoch(&mut self, partition: Partition, in_doubt: Option<Written>) -> u64 {
        self.last_epoch += 1;
        self.epochs.insert(partition.clone(), self.last_epoch);
        let (inputs, claim) = (VecDeque::new(), ClaimState::Wanted);
        let owned =
            Owned { partition, inputs, assembler: None, expansion: 1.0, batch: None, claim, in_doubt, leaving: None };
        self.owned.insert(self.last_epoch, owned);
        self.last_epoch
    }

    fn claim_later(&self, epochs: Vec<u64>, delay: Duration) {
        if !epochs.is_empty() {
            self.spawn(async move {
                tokio::time::sleep(delay).await;
                Report::RetryClaims(epochs)
            });
        }
    }

    /// A written batch ends an outage. With nothing to write, holding every claim has to do.
    fn clear_outage_if_idle(&self) {
        let holds_every_claim = self.owned.values().all(|owned| matches!(owned.claim, ClaimState::Idle(_)));
        if holds_every_claim && (self.owned.is_empty() || self.context.is_caught_up()) {
            self.context.outage.clear();
        }
    }

    fn start_work(&mut self) {
        self.start_claims();
        let lanes = self.context.store.profile().lanes;
        // One share of the budget is left for decoding while every lane writes.
        while self.rounds < lanes && self.start_round(self.decoded_credits.capacity() / (lanes + 1)) {}
        self.start_decoding();
    }

    fn start_claims(&mut self) {
        if self.is_claiming {
            return;
        }
        self.to_claim.retain(|epoch| self.owned.contains_key(epoch));
        if self.to_claim.is_empty() {
            return;
        }
        self.is_claiming = true;
        let epochs: Vec<_> = self.to_claim.drain(..self.to_claim.len().min(MAX_PARTITIONS_PER_CALL)).collect();
        let wanted: Vec<_> = epochs.iter().map(|epoch| (self.owned[epoch].partition.clone(), *epoch)).collect();
        let context = self.context.clone();
        self.spawn(async move { Report::Claimed(epochs, context.outage.watch(claim(&context, &wanted)).await) });
    }

    fn start_decoding(&mut self) {
        self.credit_wait = None;
        while let Some(&epoch) = self.to_decode.front() {
            if let Some(owned) = self.owned.get_mut(&epoch).filter(|owned| owned.assembler.is_some())
                && let Some(input) = owned.inputs.front()
            {
                let allowance = DecodeJob::allowance(input, owned.expansion).min(self.decoded_credits.capacity() / 3);
                let Some(credit) = self.decoded_credits.try_acquire(allowance) else {
                    self.credit_wait = Some(self.decoded_credits.meter().wait());
                    return;
                };
                let (input, assembler) = owned.inputs.pop_front().zip(owned.assembler.take()).expect("just seen");
                let reports = self.reports.clone();
                let on_decoded =
                    move |batch, rest| drop(reports.send(Report::Decoded { epoch, batch: Box::new(batch), rest }));
                let job = DecodeJob::new(input, assembler, credit, self.overdraft.clone(), Box::new(on_decoded));
                self.workers.submit(Arc::new(job));
            }
            self.to_decode.pop_front();
        }
    }

    fn start_round(&mut self, max_bytes: usize) -> bool {
        let mut turns = Vec::new();
        let mut bytes = 0;
        while bytes < max_bytes.max(1)
            && turns.len() < MAX_PARTITIONS_PER_CALL
            && let Some(epoch) = self.to_write.pop_front()
        {
            let Some(turn) = self.owned.get_mut(&epoch).and_then(Owned::take_turn) else { continue };
            if let Some(batch) = &turn.batch {
                bytes += batch.size_bytes();
                self.to_decode.push_back(epoch);
            }
            turns.push(turn);
        }
        if turns.is_empty() {
            return false;
        }
        self.rounds += 1;
        let context = self.context.clone();
        self.spawn(async move {
            let outcome = context.outage.watch(round::run(&context, &mut turns)).await;
            Report::RoundEnded(turns, outcome)
        });
        true
    }

    fn spawn(&self, task: impl Future<Output = Report> + Send + 'static) {
        let reports = self.reports.clone();
        tokio::spawn(async move { drop(reports.send(task.await)) });
    }
}

impl Owned {
    fn has_to_commit(&self) -> bool {
        matches!(&self.claim, ClaimState::Idle(claim) if claim.written.is_some())
    }

    fn take_turn(&mut self) -> Option<Turn> {
        let has_work = self.batch.is_some() || self.has_to_commit();
        match std::mem::replace(&mut self.claim, ClaimState::InRound) {
            ClaimState::Idle(claim) if has_work => {
                let batch = self.batch.take().inspect(|batch| self.assembler = Some(batch.assembler.clone()));
                Some(Turn { claim: *claim, batch, replaced: false })
            }
            unchanged => {
                self.claim = unchanged;
                None
            }
        }
    }
}
