//! `ropeway simulate`.

mod client;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::value_parser;
use ropeway_core::Time;
use ropeway_mqtt::load::{Load, Message, STANDARD_DEVICES};
use tokio::{
    task::JoinSet,
    time::{Instant, interval_at, sleep, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use self::client::Client;
use crate::{config::Config, output, service};

/// Messages between two looks at the clock and two reports of progress, unless the window is smaller.
const BURST: u64 = 256;
const SECOND: Duration = Duration::from_secs(1);
/// How long the last acknowledgements may take once the run has been cut short.
const LAST_ACKNOWLEDGEMENTS: Duration = Duration::from_secs(10);
/// Simulated time starts afresh after this long, since flat out it would run on to times that a stream refuses.
const LAP: Duration = Duration::from_secs(12 * 3600);

#[derive(clap::Args)]
pub struct Simulate {
    /// The MQTT listener or broker [default: the config's listener]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    address: Option<(String, u16)>,
    /// Devices, which report in turn
    #[arg(long, default_value_t = STANDARD_DEVICES, value_parser = value_parser!(u32).range(1..=10_000_000))]
    devices: u32,
    /// Messages per second in all [default: flat out with --count or --duration, else one for each device]
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    rate: Option<u64>,
    /// End after this many messages
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// End after this long, such as 30s
    #[arg(long, value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    /// Connections, at most one for each device
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u32).range(1..))]
    clients: u32,
    /// Unacknowledged messages on each connection
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u16).range(1..))]
    window: u16,
    /// 0, 1 or 2
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u8).range(0..=2))]
    qos: u8,
}

/// What the clients share.
struct Run {
    load: Load,
    clients: u32,
    burst: u64,
    rate: Option<u64>,
    count: Option<u64>,
    started: Instant,
    stop: CancellationToken,
    published: AtomicU64,
    completed: AtomicU64,
}

impl Simulate {
    pub async fn execute(self, config: &Config) -> Result<()> {
        service::raise_open_file_limit();
        let local = config.mqtt.local_address();
        let (host, port) = self.address.clone().unwrap_or((local.ip().to_string(), local.port()));
        let mut clients = Vec::new();
        for number in 0..self.clients.min(self.devices) {
            let id = format!("simulate-{:08x}-{number}", fastrand::u32(..));
            let client = Client::connect(&host, port, &id, self.window, self.qos).await;
            clients
                .push(client.with_context(|| format!("cannot connect to {host}:{port}; is ropeway running there?"))?);
        }

        let run = Arc::new(self.plan(clients.len() as u32)?);
        let mut tasks = JoinSet::new();
        for (client, number) in clients.into_iter().zip(0..) {
            tasks.spawn(run.clone().drive(client, number));
        }
        let verb = if self.qos == 0 { "sent" } else { "acknowledged" };
        let outcome = self.supervise(&run, tasks, verb).await;

        let (completed, seconds) = (run.completed.load(Relaxed), run.started.elapsed().as_secs_f64());
        output::print(format_args!(
            "{completed} messages {verb} in {seconds:.2} s: {:.0}/s",
            completed as f64 / seconds
        ))?;
        outcome.with_context(|| format!("{} messages were not {verb}", run.published.load(Relaxed) - completed))
    }

    fn plan(&self, clients: u32) -> Result<Run> {
        let endless = self.count.is_none() && self.duration.is_none();
        let rate = self.rate.or(endless.then_some(self.devices.into()));
        let paced = rate.zip(self.duration).map(|(rate, time)| (rate as f64 * time.as_secs_f64()).round() as u64);
        let count = self.count.into_iter().chain(paced).min();
        // Dated back by as much as simulated time will gain on the clock, so that the run ends at the present.
        let gain = count
            .map_or(0, |count| count.div_ceil(self.devices.into()).saturating_sub(rate.map_or(0, |rate| count / rate)));
        Ok(Run {
            load: Load { devices: self.devices, start: Time::now().minus(Duration::from_secs(gain).min(LAP)) },
            clients,
            burst: BURST.min(self.window.into()),
            rate,
            count,
            started: Instant::now(),
            stop: service::stop_signal()?,
            published: AtomicU64::new(0),
            completed: AtomicU64::new(0),
        })
    }

    /// Reports progress, keeps the duration, and ends every client if one fails.
    async fn supervise(&self, run: &Run, mut tasks: JoinSet<Result<()>>, verb: &str) -> Result<()> {
        // A paced run ends by its count, unless the receiver has fallen behind.
        let grace = if run.rate.is_some() { SECOND } else { Duration::ZERO };
        let mut time_up = std::pin::pin!(sleep(self.duration.unwrap_or(Duration::MAX).saturating_add(grace)));
        let mut ticks = interval_at(run.started + SECOND, SECOND);
        let (mut outcome, mut reported) = (Ok(()), 0);
        loop {
            tokio::select! {
                ended = tasks.join_next() => {
                    let Some(ended) = ended else { return outcome };
                    outcome = outcome.and(ended?.inspect_err(|_| run.stop.cancel()));
                }
                () = &mut time_up, if !run.stop.is_cancelled() => run.stop.cancel(),
                _ = ticks.tick() => {
                    let completed = run.completed.load(Relaxed);
                    output::note(format_args!("{completed} {verb}, {}/s", completed - reported));
                    reported = completed;
                }
            }
        }
    }
}

impl Run {
    async fn drive(self: Arc<Self>, mut client: Client, number: u32) -> Result<()> {
        let mut reported = (0, 0);
        let mut report = |client: &Client| {
            let progress = client.progress();
            self.published.fetch_add(progress.0 - reported.0, Relaxed);
            self.completed.fetch_add(progress.1 - reported.1, Relaxed);
            reported = progress;
        };
        let outcome = match self.stop.run_until_cancelled(self.publish(&mut client, number, &mut report)).await {
            Some(outcome) => outcome,
            None => timeout(LAST_ACKNOWLEDGEMENTS, client.drain())
                .await
                .unwrap_or_else(|_| Err(anyhow!("the receiver is holding back; `ropeway status` says why"))),
        };
        report(&client);
        outcome?;
        client.close().await
    }

    async fn publish(&self, client: &mut Client, number: u32, report: &mut impl FnMut(&Client)) -> Result<()> {
        let share = |messages| self.load.share_of(messages, number, self.clients);
        let total = self.count.map_or(u64::MAX, share);
        let devices = share(self.load.devices.into());
        let rate = self.rate.map(|rate| rate as f64 * devices as f64 / f64::from(self.load.devices));
        let mut generator = self.load.share(number, self.clients);
        let (mut sent, mut lap_end) = (0, devices * LAP.as_secs());
        while sent < total {
            let mut due = total.min(sent + self.burst);
            if let Some(rate) = rate {
                let next = self.started + Duration::from_secs_f64(sent as f64 / rate);
                if next > Instant::now() {
                    client.flush().await?;
                    sleep_until(next).await;
                }
                due = due.min(((self.started.elapsed().as_secs_f64() * rate) as u64).max(sent) + 1);
            }
            if sent == lap_end {
                generator = Load { start: Time::now(), ..self.load }.share(number, self.clients);
                lap_end += devices * LAP.as_secs();
            }
            while sent < due.min(lap_end) {
                let Message { topic, payload } = generator.next_message();
                client.publish(topic, payload).await?;
                sent += 1;
            }
            report(client);
        }
        client.drain().await
    }
}

fn parse_address(text: &str) -> Result<(String, u16)> {
    let address = text.strip_prefix("mqtt://").unwrap_or(text);
    let (host, port) = address.rsplit_once(':').context("write a host and a port, such as 127.0.0.1:1883")?;
    ensure!(!host.is_empty() && !host.contains(['/', '@']), "write a host and a port, such as 127.0.0.1:1883");
    Ok((host.trim_matches(['[', ']']).to_owned(), port.parse().context("the port is not a number up to 65535")?))
}
