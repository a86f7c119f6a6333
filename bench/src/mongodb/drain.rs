//! Fills the log under `--only intake`, then times `--only readers` from its start to the last commit.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use ropeway_mqtt::load::Load;
use ropeway_testkit::mongodb::{Document, doc};

use super::{DATABASE, STREAM, Settings, block_on};
use crate::{Setup, report, usage::processor_micros};

const POLL_INTERVAL: Duration = Duration::from_millis(25);
const STALL: Duration = Duration::from_secs(300);
const MILLION: u64 = 1_000_000;

#[derive(Clone, Copy)]
pub struct Drain {
    pub readings: u64,
    pub devices: u32,
    pub settings: Settings,
}

pub struct Drained {
    /// Each rise in the count of committed readings, with its time since the start.
    progress: Vec<(Duration, u64)>,
    /// Processor time for each reading: ropeway's, and the server's.
    micros: [f64; 2],
    peak_bytes: u64,
    /// One stored document.
    pub sample: Document,
}

impl Drain {
    pub fn run(self, setup: &Setup) -> Result<Drained> {
        let (mongo, mut instance) = self.settings.deploy(setup)?;
        instance.run(&["--only", "intake"])?;
        block_on(Load::ending_now(self.devices, self.readings).publish(instance.mqtt, 8, 1000, self.readings))?;
        instance.terminate()?;

        let server = mongo.servers[0].process.id();
        let (started, server_before) = (Instant::now(), processor_micros(server)?);
        instance.run(&["--only", "readers"])?;
        let mut progress = Vec::new();
        let mut latest = (Duration::ZERO, 0);
        while latest.1 < self.readings {
            thread::sleep(POLL_INTERVAL);
            let status = instance.status()?;
            if status.stored > latest.1 {
                latest = (started.elapsed(), status.stored);
                progress.push(latest);
            }
            ensure!(status.dead_letters == 0 && started.elapsed() < latest.0 + STALL, "not draining: {status:?}");
        }
        let micros = [processor_micros(instance.pid()?)?, processor_micros(server)? - server_before];
        let peak_bytes = instance.peak_resident_bytes()?;

        let count = instance.count(STREAM)?;
        ensure!(count == self.readings, "sent {} readings, and a query counts {count}", self.readings);
        let mut client = mongo.client(DATABASE)?;
        let sample = client.aggregate(STREAM, &[doc! { "$limit": 1 }])?.pop().context("the view is empty")?;
        Ok(Drained { progress, micros: micros.map(|micros| micros / count as f64), peak_bytes, sample })
    }
}

impl Drained {
    pub fn per_second(&self) -> f64 {
        rate_between((Duration::ZERO, 0), self.end())
    }

    /// The first is timed from the first commit, so that starting up does not make it look slow.
    pub fn first_and_last_million(&self) -> (f64, f64) {
        let (start, end) = (self.progress[0], self.end());
        let after_first = self.progress.iter().find(|(_, stored)| *stored >= start.1 + MILLION).unwrap_or(&end);
        let before_last = self.progress.iter().rfind(|(_, stored)| *stored + MILLION <= end.1).unwrap_or(&start);
        (rate_between(start, *after_first), rate_between(*before_last, end))
    }

    pub fn describe(&self) -> String {
        let ([ours, server], peak) = (self.micros, report::mebibytes(self.peak_bytes));
        format!("{}; {ours:.2} µs each in ropeway, {server:.2} in mongod; peak {peak}", report::rate(self.per_second()))
    }

    fn end(&self) -> (Duration, u64) {
        self.progress[self.progress.len() - 1]
    }
}

fn rate_between(from: (Duration, u64), to: (Duration, u64)) -> f64 {
    (to.1 - from.1) as f64 / (to.0 - from.0).as_secs_f64()
}
