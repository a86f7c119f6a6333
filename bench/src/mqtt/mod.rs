//! MQTT in and readings stored, beside rumqttd and Mosquitto. One thread generates the same load for all three.

mod peer;
mod subscriber;
pub mod windows;

use std::{net::SocketAddr, thread, time::Duration, time::Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use ropeway_mqtt::load::{Load, STANDARD_DEVICES, TOPIC_FILTER};
use ropeway_testkit::instance::Instance;

use self::{peer::Peer, subscriber::Subscriber};
use crate::{
    Setup,
    report::{self, Table},
};

const MAX_PEAK_BYTES: u64 = 256 << 20;
const MAX_IDLE_BYTES: u64 = 30 << 20;

/// Start-up work must be over before memory counts as idle.
const SETTLE_TIME: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    /// The cases to run [default: all]
    #[arg(long, value_delimiter = ',')]
    case: Vec<Case>,
    /// The brokers to run [default: all]
    #[arg(long, value_delimiter = ',')]
    broker: Vec<Broker>,
    /// Messages in each windowed case. `crowd` sends a tenth as many, and `single` a hundredth
    #[arg(long, default_value_t = 6_000_000, value_parser = clap::value_parser!(u64).range(100..))]
    messages: u64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
    /// Acknowledged, 8 clients × window 1,000, under `--only intake`
    Windowed,
    /// Acknowledged, 1 client × window 1, under `--only intake`
    Single,
    /// Acknowledged, 1,000 clients × window 1, under `--only intake`
    Crowd,
    /// Delivered to one subscriber, 8 clients × window 1,000, under `--only intake`
    Delivered,
    /// Stored in SQLite, 8 clients × window 1,000; for the peers, delivered to one subscriber
    Stored,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Broker {
    Ropeway,
    Rumqttd,
    Mosquitto,
}

struct Plan {
    title: &'static str,
    clients: u32,
    window: u16,
    messages: u64,
    is_stored: bool,
    is_delivered: bool,
    /// The multiple of a peer's rate to reach.
    target: Option<(f64, Broker)>,
}

struct Figure {
    per_second: f64,
    lost: u64,
}

/// Our largest resident sizes in any case so far.
#[derive(Default)]
struct Memory {
    idle_bytes: u64,
    peak_bytes: u64,
}

pub fn run(setup: &Setup, options: &Options) -> Result<()> {
    let title = "The standard load at QoS 1";
    let table = Table::start(title, &["Case", "Messages", "ropeway", "rumqttd", "Mosquitto", "Target", "Result"]);
    let mut memory = Memory::default();
    for &case in Case::value_variants().iter().filter(|case| is_chosen(&options.case, case)) {
        let plan = Plan::of(case, options.messages);
        let mut figures = Vec::new();
        for &broker in Broker::value_variants() {
            figures.push(match broker {
                _ if !is_chosen(&options.broker, &broker) => None,
                Broker::Ropeway => Some(plan.run_ropeway(setup, &mut memory)?),
                Broker::Rumqttd => Some(plan.run_peer(&Peer::rumqttd()?)?),
                Broker::Mosquitto => Some(plan.run_peer(&Peer::mosquitto()?)?),
            });
        }
        table.row(&plan.row(&figures));
    }
    if is_chosen(&options.broker, &Broker::Ropeway) {
        for (title, bytes, limit) in [
            ("Resident, peak", memory.peak_bytes, MAX_PEAK_BYTES),
            ("Resident, idle", memory.idle_bytes, MAX_IDLE_BYTES),
        ] {
            let (figure, target) = (report::mebibytes(bytes), format!("under {} MiB", limit >> 20));
            table.row(&[title, "", &figure, "", "", &target, report::verdict(bytes < limit)].map(String::from));
        }
    }
    Ok(())
}

fn is_chosen<T: PartialEq>(chosen: &[T], item: &T) -> bool {
    chosen.is_empty() || chosen.contains(item)
}

impl Plan {
    fn of(case: Case, messages: u64) -> Self {
        let twice_rumqttd = Some((2.0, Broker::Rumqttd));
        let (title, clients, window, messages, target) = match case {
            Case::Windowed => ("Acknowledged, 8 × 1,000", 8, 1000, messages, twice_rumqttd),
            Case::Single => ("Acknowledged, 1 × 1", 1, 1, messages / 100, None),
            Case::Crowd => ("Acknowledged, 1,000 × 1", 1000, 1, messages / 10, Some((1.0, Broker::Mosquitto))),
            Case::Delivered => ("Delivered, 8 × 1,000", 8, 1000, messages, twice_rumqttd),
            Case::Stored => ("Stored (peers: delivered), 8 × 1,000", 8, 1000, messages, twice_rumqttd),
        };
        let (is_stored, is_delivered) = (case == Case::Stored, case == Case::Delivered);
        Self { title, clients, window, messages, is_stored, is_delivered, target }
    }

    fn run_ropeway(&self, setup: &Setup, memory: &mut Memory) -> Result<Figure> {
        let config =
            format!("[streams.lifts]\ntopic = \"{TOPIC_FILTER}\"\ntime = {{ field = \"ts\", format = \"unix_ms\" }}");
        let mut instance = Instance::new_in(&setup.dir, &setup.ropeway, &config)?;
        instance.run(if self.is_stored { &[] } else { &["--only", "intake"] })?;
        thread::sleep(SETTLE_TIME);
        memory.idle_bytes = memory.idle_bytes.max(instance.resident_bytes()?);

        let subscriber = self.is_delivered.then(|| Subscriber::start(instance.mqtt, self.messages)).transpose()?;
        let (started, mut ended) = self.publish(instance.mqtt)?;
        if let Some(subscriber) = subscriber {
            let delivered;
            (delivered, ended) = subscriber.finish()?;
            ensure!(delivered == self.messages, "sent {} messages, and {delivered} were delivered", self.messages);
        }
        if self.is_stored {
            let status = instance.wait_for("everything to be stored", |status| {
                status.backlog.messages == 0 && status.stored + status.dead_letters >= self.messages
            })?;
            ended = Instant::now();
            ensure!(status.stored == self.messages, "sent {} messages, and the status is {status:?}", self.messages);
        }
        memory.peak_bytes = memory.peak_bytes.max(instance.peak_resident_bytes()?);
        let accepted = instance.status()?.accepted;
        ensure!(accepted == self.messages, "{} messages were acknowledged and {accepted} accepted", self.messages);
        if self.is_stored {
            let count = instance.count("lifts")?;
            ensure!(count == self.messages, "sent {} messages, and a query counts {count}", self.messages);
        }
        Ok(Figure { per_second: self.messages as f64 / (ended - started).as_secs_f64(), lost: 0 })
    }

    fn run_peer(&self, peer: &Peer) -> Result<Figure> {
        let subscriber = (self.is_stored || self.is_delivered)
            .then(|| Subscriber::start(peer.address, self.messages))
            .transpose()?;
        let (started, acknowledged) = self.publish(peer.address)?;
        let (messages, ended) = subscriber.map_or(Ok((self.messages, acknowledged)), Subscriber::finish)?;
        Ok(Figure {
            per_second: messages as f64 / (ended - started).as_secs_f64(),
            lost: self.messages.saturating_sub(messages),
        })
    }

    /// The moments of the first publish and the last acknowledgement.
    fn publish(&self, address: SocketAddr) -> Result<(Instant, Instant)> {
        let load = Load::ending_now(STANDARD_DEVICES, self.messages);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let elapsed = runtime.block_on(load.publish(address, self.clients, self.window, self.messages))?;
        let ended = Instant::now();
        Ok((ended - elapsed, ended))
    }

    /// `figures` is in the order of [`Broker`].
    fn row(&self, figures: &[Option<Figure>]) -> Vec<String> {
        let mut cells = vec![self.title.to_owned(), self.messages.to_string()];
        cells.extend(figures.iter().map(|figure| match *figure {
            None => String::new(),
            Some(Figure { per_second, lost: 0 }) => report::rate(per_second),
            Some(Figure { per_second, lost }) => {
                format!("{}, {:.1}% lost", report::rate(per_second), 100.0 * lost as f64 / self.messages as f64)
            }
        }));
        let rate_of = |broker: Broker| figures[broker as usize].as_ref().map(|figure| figure.per_second);
        let target = self.target.map(|(factor, peer)| {
            format!("{factor}× {}", if peer == Broker::Rumqttd { "rumqttd" } else { "Mosquitto" })
        });
        let result = self.target.and_then(|(factor, peer)| {
            let ratio = rate_of(Broker::Ropeway)? / rate_of(peer)?;
            Some(format!("{ratio:.2}×, {}", report::verdict(ratio >= factor)))
        });
        cells.extend([target, result].map(Option::unwrap_or_default));
        cells
    }
}
