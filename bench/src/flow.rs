//! Flow control under overload, and the listener with a whole site connected.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use ropeway_testkit::{
    instance::Instance,
    overload::{MEMORY_LIMIT_BYTES, Overload, SmallDisk},
    packets,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    task::JoinSet,
};

use crate::{
    Setup,
    report::{self, Report},
};

const MIB: u64 = 1 << 20;
const FLOOD_TIME: Duration = Duration::from_secs(5);
const QUIET_PAUSE: Duration = Duration::from_millis(2);
const IDLE_CONNECTIONS: u64 = 50_000;
/// What the listener keeps back from its limit on open files, and a few.
const SPARE_DESCRIPTORS: u64 = 1300;
const TOKEN_CLIENTS: usize = 10_000;
/// Well within the ports that one source address has.
const CLIENTS_PER_ADDRESS: usize = 2000;

#[derive(clap::Args)]
pub struct Options {
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    case: Vec<Case>,
    /// How long the overload lasts, in seconds
    #[arg(long, default_value_t = 300)]
    duration: u64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
    /// A quiet client's acknowledgements beside eight floods
    Quiet,
    /// The memory of an idle connection
    Idle,
    /// Devices with tokens, all at once after a restart
    Reconnect,
    /// Four floods with the store stopped, side by side. One mounts a small disk, which needs root
    Overload,
}

pub fn run(setup: &Setup, options: &Options) -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let connections = limit.maximum.unwrap_or(u64::MAX).saturating_sub(SPARE_DESCRIPTORS).min(IDLE_CONNECTIONS);
    let report = Report::start("Flow control");
    for case in if options.case.is_empty() { Case::value_variants() } else { &options.case } {
        match case {
            Case::Quiet => [1000, u16::MAX].into_iter().try_for_each(|window| quiet(setup, &report, window))?,
            Case::Idle => idle(setup, &report, connections)?,
            Case::Reconnect => reconnect(setup, &report)?,
            Case::Overload => overload(setup, &report, Duration::from_secs(options.duration))?,
        }
    }
    Ok(())
}

fn quiet(setup: &Setup, report: &Report, window: u16) -> Result<()> {
    let mut instance = Instance::new_in(&setup.dir, &setup.ropeway, "")?;
    instance.run(&["--only", "intake"])?;
    let mut client = packets::open(instance.mqtt, &packets::connect("quiet", None, None))?;
    let flags = [format!("--window={window}"), format!("--duration={}s", FLOOD_TIME.as_secs())];
    let mut times = Vec::new();
    let started = Instant::now();
    thread::scope(|scope| {
        let flood = scope.spawn(|| instance.stdout(&["simulate", "--clients=8", &flags[0], &flags[1]]));
        instance.wait_for("the flood", |status| status.accepted > 0)?;
        while !flood.is_finished() {
            let sent = Instant::now();
            client.write_all(&packets::publish("lift/a/quiet", 1, 1, br#"{"speed":5.5}"#))?;
            client.read_exact(&mut [0; 4])?;
            times.push(sent.elapsed().as_secs_f64() * 1000.0);
            thread::sleep(QUIET_PAUSE);
        }
        flood.join().expect("the flood panicked")
    })?;
    let rate = report::rate(instance.status()?.accepted as f64 / started.elapsed().as_secs_f64());
    times.sort_by(f64::total_cmp);
    let (median, p99) = (times[times.len() / 2], times[times.len() * 99 / 100]);
    let title = format!("A quiet client beside 8 × {window}, at {rate}");
    report.judged(&title, format!("median {median:.1} ms, p99 {p99:.1} ms"), "p99 under 20 ms".into(), p99 < 20.0);
    Ok(())
}

fn idle(setup: &Setup, report: &Report, count: u64) -> Result<()> {
    let mut instance = Instance::new_in(&setup.dir, &setup.ropeway, "")?;
    instance.run(&[])?;
    let before = instance.resident_bytes()?;
    let connects = (0..count).map(|number| packets::connect(&format!("device-{number}"), None, None));
    let _streams = crate::block_on(connect_all(instance.mqtt, connects))?;
    let asked = Instant::now();
    ensure!(instance.status()?.connections == count, "some connections have closed");
    let answered = asked.elapsed();
    let each = instance.resident_bytes()?.saturating_sub(before) as f64 / count as f64 / 1024.0;
    report.judged(
        &format!("{count} idle connections"),
        format!("{each:.1} KiB each"),
        "under 8 KiB".into(),
        each < 8.0,
    );
    report.figure("The status with them", format!("{answered:.1?}"));
    Ok(())
}

fn reconnect(setup: &Setup, report: &Report) -> Result<()> {
    let config = "mqtt.users_file = \"users\"\nmqtt.rules = [{ publish = [\"lift/{user}/#\"] }]";
    let mut instance = Instance::new_in(&setup.dir, &setup.ropeway, config)?;
    let users: Vec<_> = (0..TOKEN_CLIENTS).map(|number| format!("device-{number}")).collect();
    let arguments: Vec<_> = ["passwd", "--token"].into_iter().chain(users.iter().map(String::as_str)).collect();
    let tokens = instance.stdout(&arguments)?;
    let logins = tokens.lines().map(|line| line.split_once('\t')).collect::<Option<Vec<_>>>().context("no token")?;
    let connects = || logins.iter().map(|&(user, token)| packets::connect(user, Some([user, token]), None));
    instance.run(&[])?;
    let first = crate::block_on(connect_all(instance.mqtt, connects()))?;
    instance.kill();
    drop(first);

    let started = Instant::now();
    instance.restart()?;
    let streams = crate::block_on(connect_all(instance.mqtt, connects()))?;
    let seconds = started.elapsed().as_secs_f64();
    let title = format!("A restart, and {} clients with tokens back", streams.len());
    report.judged(&title, format!("{seconds:.1} s"), "under 10 s".into(), seconds < 10.0);
    Ok(())
}

/// All at once, from several addresses on loopback.
async fn connect_all(address: SocketAddr, connects: impl Iterator<Item = Vec<u8>>) -> io::Result<Vec<TcpStream>> {
    let mut clients = JoinSet::new();
    for (number, connect) in connects.enumerate() {
        clients.spawn(async move {
            let socket = TcpSocket::new_v4()?;
            socket.bind((Ipv4Addr::new(127, 0, 0, 2 + (number / CLIENTS_PER_ADDRESS) as u8), 0).into())?;
            let (mut stream, mut reply) = (socket.connect(address).await?, [0; 4]);
            stream.write_all(&connect).await?;
            stream.read_exact(&mut reply).await?;
            if reply == packets::ACCEPTED { Ok(stream) } else { Err(io::Error::other(format!("refused: {reply:?}"))) }
        });
    }
    clients.join_all().await.into_iter().collect()
}

fn overload(setup: &Setup, report: &Report, duration: Duration) -> Result<()> {
    let disk = SmallDisk::mount(96 * MIB)?;
    let usual = Overload { qos: 1, payload_bytes: 150, max_size: 32 * MIB, duration };
    let cases = [
        ("QoS 1", usual, &*setup.dir),
        ("QoS 0", Overload { qos: 0, ..usual }, &setup.dir),
        ("1 MiB messages", Overload { payload_bytes: MIB as usize, max_size: 256 * MIB, ..usual }, &setup.dir),
        ("a disk of 96 MiB", Overload { max_size: 10_240 * MIB, ..usual }, disk.path()),
    ];
    thread::scope(|scope| {
        let runs = cases.map(|(title, case, dir)| (title, case, scope.spawn(move || case.run(&setup.ropeway, dir))));
        for (title, case, run) in runs {
            let outcome = run.join().expect("a run panicked").context(title)?;
            let figure = format!(
                "{} resident; {:?} with a log of {}; {} acknowledged, {} stored, none lost",
                report::mebibytes(outcome.peak_resident_bytes),
                outcome.alarm,
                report::mebibytes(outcome.log_bytes),
                outcome.acknowledged,
                outcome.stored,
            );
            let is_met = outcome.peak_resident_bytes < MEMORY_LIMIT_BYTES && outcome.log_bytes <= case.max_size;
            report.judged(&format!("Store stopped for {duration:?}, {title}"), figure, "under 128 MiB".into(), is_met);
        }
        Ok(())
    })
}
