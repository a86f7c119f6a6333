//! Publishers flat out at an instance whose store is stopped, and the proof afterwards that nothing acknowledged is lost.

use std::{
    collections::HashSet,
    fs,
    io::{Read, Write},
    net::{Shutdown, TcpStream},
    path::Path,
    process::Command,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use ropeway_core::{flow::FlowState, status::AlarmKind};
use tempfile::TempDir;

use crate::{instance::Instance, packets};

pub const MEMORY_LIMIT_BYTES: u64 = 128 << 20;
const CLIENTS: usize = 8;
/// Nearly all the packet ids that there are.
const WINDOW: usize = 65_000;

#[derive(Clone, Copy)]
pub struct Overload {
    pub qos: u8,
    pub payload_bytes: usize,
    pub max_size: u64,
    /// How long the publishers go on after they are blocked.
    pub duration: Duration,
}

#[derive(Debug)]
pub struct Outcome {
    pub alarm: AlarmKind,
    /// While blocked, or while storing afterwards.
    pub peak_resident_bytes: u64,
    pub log_bytes: u64,
    pub acknowledged: usize,
    pub stored: usize,
}

impl Overload {
    /// Fails unless every accepted message, and so every acknowledged one, is stored exactly once.
    pub fn run(self, binary: &Path, dir: &Path) -> Result<Outcome> {
        let config = format!("flow.memory_limit = {MEMORY_LIMIT_BYTES}\nlog.max_size = {}", self.max_size);
        let mut instance = Instance::new_in(dir, binary, &config)?;
        instance.run(&["--only", "intake"])?;
        let connect = |client| packets::open(instance.mqtt, &packets::connect(&format!("flood-{client}"), None, None));
        let streams = (0..CLIENTS).map(connect).collect::<Result<Vec<_>>>()?;
        let acknowledged = [const { AtomicUsize::new(0) }; CLIENTS];
        let (status, mut peak_resident_bytes) = thread::scope(|scope| {
            for (client, (stream, acknowledged)) in streams.iter().zip(&acknowledged).enumerate() {
                scope.spawn(move || self.flood(client, stream, acknowledged));
                scope.spawn(move || count_acknowledgements(stream, acknowledged));
            }
            let observed = self.observe(&instance);
            instance.kill();
            for (stream, acknowledged) in streams.iter().zip(&acknowledged) {
                _ = stream.shutdown(Shutdown::Both);
                acknowledged.fetch_or(ENDED, SeqCst);
            }
            observed
        })?;
        let files = fs::read_dir(instance.data_dir().join("log"))?;
        let log_bytes = files.map(|file| Ok(file?.metadata()?.len())).sum::<Result<u64>>()?;

        instance.run(&[])?;
        instance.wait_drained()?;
        peak_resident_bytes = peak_resident_bytes.max(instance.peak_resident_bytes()?);
        let mut stored = HashSet::new();
        for reading in instance.readings("telemetry")? {
            let key = reading["client"].as_u64().zip(reading["n"].as_u64()).context("a reading has lost a field")?;
            ensure!(stored.insert(key), "{reading} is stored twice");
        }
        ensure!(stored.len() as u64 >= status.accepted, "{} accepted, {} stored", status.accepted, stored.len());
        let acknowledged = acknowledged.map(|count| count.into_inner() & !ENDED);
        for (client, count) in (0..).zip(acknowledged) {
            ensure!((0..count as u64).all(|n| stored.contains(&(client, n))), "client {client} has lost a message");
        }
        let (alarm, acknowledged) = (status.alarms[0].kind, acknowledged.iter().sum());
        Ok(Outcome { alarm, peak_resident_bytes, log_bytes, acknowledged, stored: stored.len() })
    }

    fn observe(self, instance: &Instance) -> Result<(ropeway_core::status::Status, u64)> {
        let all_blocked = [(FlowState::Blocked, CLIENTS as u64)].into();
        instance.wait_for("every publisher to be blocked", |status| status.flow.connections == all_blocked)?;
        thread::sleep(self.duration);
        let status = instance.status()?;
        ensure!(status.flow.connections == all_blocked, "publishers did not stay blocked and connected: {status:?}");
        Ok((status, instance.peak_resident_bytes()?))
    }

    fn flood(self, client: usize, mut stream: &TcpStream, acknowledged: &AtomicUsize) {
        let (topic, mut unwritten) = (format!("flood/{client}"), Vec::new());
        for n in 0.. {
            while self.qos > 0 && n >= acknowledged.load(SeqCst) + WINDOW {
                thread::sleep(Duration::from_millis(10));
            }
            let mut payload = format!(r#"{{"client":{client},"n":{n}}}"#).into_bytes();
            payload.resize(self.payload_bytes, b' ');
            unwritten.extend(packets::publish(&topic, self.qos, (n % WINDOW) as u16 + 1, &payload));
            if unwritten.len() >= 64 << 10 && stream.write_all(&std::mem::take(&mut unwritten)).is_err() {
                return;
            }
        }
    }
}

/// Added to a count of acknowledgements, it opens the window for good, so that the sender finds the socket closed.
const ENDED: usize = 1 << (usize::BITS - 2);

fn count_acknowledgements(stream: &TcpStream, acknowledged: &AtomicUsize) {
    let (mut stream, mut packet) = (std::io::BufReader::new(stream), [0; 4]);
    while stream.read_exact(&mut packet).is_ok() {
        assert_eq!(packet[..2], [0x40, 2], "not a PUBACK");
        acknowledged.fetch_add(1, SeqCst);
    }
}

/// A file system of its own that really fills, unmounted on drop. Mounting needs root.
pub struct SmallDisk(TempDir);

impl SmallDisk {
    pub fn mount(bytes: u64) -> Result<Self> {
        let dir = TempDir::with_prefix("ropeway-disk-")?;
        let size = format!("size={bytes}");
        let mounted = Command::new("mount").args(["-t", "tmpfs", "-o", &size, "tmpfs"]).arg(dir.path()).output()?;
        ensure!(mounted.status.success(), "cannot mount a tmpfs: {}", String::from_utf8_lossy(&mounted.stderr));
        Ok(Self(dir))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        _ = Command::new("umount").arg("--lazy").arg(self.path()).status();
    }
}
