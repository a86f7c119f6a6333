//! Numbered load with a record of what was acknowledged, to prove after any fault that every acknowledged message is
//! stored, none twice, each device in order. It works with any log and store: add [`STREAM`] to the config.

use std::{net::SocketAddr, ops::Range, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use ropeway_core::Time;
use serde::Deserialize;

use crate::{
    instance::{Instance, wait_until},
    publisher::{Message, Publisher},
};

/// The stream that takes the ledger's messages.
pub const STREAM: &str = r#"
[streams.ledger]
topic = "ledger/{device}"
time = { field = "ts", format = "unix_ms" }
"#;

const CLIENTS: usize = 4;
const DEVICES_PER_CLIENT: usize = 16;
/// A device's messages share their time in long runs, so that only the order of arrival can put them in order.
const MESSAGES_PER_TICK: usize = 50 * DEVICES_PER_CLIENT;

/// kill -9 at `kills` moments under load, chosen by `seed`, and some more during recovery; then [`Ledger::verify`].
/// `instance` must be running.
pub fn survive_kills(instance: &mut Instance, kills: usize, seed: u64) -> Result<()> {
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let mut ledger = Ledger::default();
    for _ in 0..kills {
        let load = ledger.start(instance.mqtt);
        load.wait_acknowledged(1)?;
        thread::sleep(Duration::from_micros(random.u64(..250_000)));
        instance.kill();
        ledger.record(load)?;
        if random.u8(..4) == 0 {
            instance.respawn()?;
            thread::sleep(Duration::from_micros(random.u64(..50_000)));
        }
        instance.restart()?;
    }
    instance.wait_drained()?;
    ledger.verify(instance)
}

/// Each client numbers its messages from 0, across connections, and sends them to its devices in turn.
pub struct Ledger {
    clients: [Client; CLIENTS],
    start: Time,
}

#[derive(Default)]
struct Client {
    offered: usize,
    acknowledged: Vec<Range<usize>>,
}

/// Endless load under way. Give it back to [`Ledger::record`] before starting another.
pub struct Load(Vec<Publisher>);

#[derive(Deserialize)]
struct Stored {
    device: String,
    client: usize,
    number: usize,
}

impl Default for Ledger {
    fn default() -> Self {
        Self { clients: Default::default(), start: Time::now() }
    }
}

impl Ledger {
    pub fn start(&self, address: SocketAddr) -> Load {
        let start = self.start;
        let publishers = self.clients.iter().enumerate().map(|(index, client)| {
            Publisher::start(address, (client.offered..).map(move |number| message(start, index, number)))
        });
        Load(publishers.collect())
    }

    /// Ends the load and notes what was acknowledged.
    pub fn record(&mut self, load: Load) -> Result<()> {
        for (client, publisher) in self.clients.iter_mut().zip(load.0) {
            let outcome = publisher.stop()?;
            client.acknowledged.push(client.offered..client.offered + outcome.acknowledged);
            client.offered += outcome.offered;
        }
        Ok(())
    }

    pub fn acknowledged(&self) -> usize {
        self.clients.iter().flat_map(|client| &client.acknowledged).map(Range::len).sum()
    }

    /// Compares the ledger with what `query` returns now.
    pub fn verify(&self, instance: &Instance) -> Result<()> {
        ensure!(self.acknowledged() > 0, "nothing was acknowledged, so nothing is proved");
        let mut seen = self.clients.each_ref().map(|client| vec![false; client.offered]);
        let mut latest = [[None; DEVICES_PER_CLIENT]; CLIENTS];
        let readings = instance.stdout(&["query", "ledger", "--format", "jsonl"])?;
        for line in readings.lines() {
            let Stored { device: name, client, number } = serde_json::from_str(line)?;
            let seen = seen.get_mut(client).and_then(|seen| seen.get_mut(number));
            let seen = seen.with_context(|| format!("never sent: {line}"))?;
            ensure!(!std::mem::replace(seen, true), "stored twice: {line}");
            ensure!(name == device(client, number), "stored under another device: {line}");
            let before = latest[client][number % DEVICES_PER_CLIENT].replace(number);
            ensure!(before < Some(number), "out of order, after {before:?}: {line}");
        }
        for (index, (client, seen)) in self.clients.iter().zip(&seen).enumerate() {
            let lost: Vec<_> = client.acknowledged.iter().cloned().flatten().filter(|&number| !seen[number]).collect();
            ensure!(lost.is_empty(), "client {index} lost {} acknowledged messages, from {}", lost.len(), lost[0]);
        }
        ensure!(instance.dead_letters()?.is_empty(), "good messages became dead letters");
        println!("{} acknowledged, {} stored", self.acknowledged(), readings.lines().count());
        Ok(())
    }
}

impl Load {
    pub fn acknowledged(&self) -> usize {
        self.0.iter().map(Publisher::acknowledged).sum()
    }

    pub fn wait_acknowledged(&self, count: usize) -> Result<()> {
        wait_until("acknowledgements", || {
            let ended = self.0.iter().all(Publisher::has_ended);
            let reached = self.acknowledged() >= count;
            ensure!(reached || !ended, "every connection ended, after {} acknowledgements", self.acknowledged());
            Ok(reached.then_some(()))
        })
    }
}

fn message(start: Time, client: usize, number: usize) -> Message {
    let time = start.millis() + (number / MESSAGES_PER_TICK) as i64;
    let payload = format!(r#"{{"ts":{time},"client":{client},"number":{number}}}"#);
    (format!("ledger/{}", device(client, number)), payload.into())
}

fn device(client: usize, number: usize) -> String {
    format!("c{client}d{}", number % DEVICES_PER_CLIENT)
}
