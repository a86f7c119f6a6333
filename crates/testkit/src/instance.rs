//! The built `ropeway` binary as a user runs it: a config on free loopback ports, in a directory of its own.
//! Every call blocks, and every wait has a deadline. The process is killed on drop.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Output, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use ropeway_core::status::Status;
use serde_json::Value;
use tempfile::TempDir;

use crate::process::{self, Process, Signal, free_port};

/// Generous, because a debug build shares its cores with other tests. Only a failure waits this long.
pub const DEADLINE: Duration = Duration::from_secs(120);

pub struct Instance {
    pub mqtt: SocketAddr,
    pub http: SocketAddr,
    binary: PathBuf,
    /// Declared before `dir`, so that it ends before its files go.
    process: Option<Process>,
    arguments: Vec<String>,
    dir: TempDir,
}

impl Instance {
    /// [`Instance::new`], then [`Instance::run`].
    pub fn start(binary: impl AsRef<Path>, config: &str) -> Result<Self> {
        let mut instance = Self::new(binary, config)?;
        instance.run(&[])?;
        Ok(instance)
    }

    /// Writes the config and starts nothing.
    pub fn new(binary: impl AsRef<Path>, config: &str) -> Result<Self> {
        Self::new_in(std::env::temp_dir(), binary, config)
    }

    /// Like [`Instance::new`], on the disk that holds `parent`.
    pub fn new_in(parent: impl AsRef<Path>, binary: impl AsRef<Path>, config: &str) -> Result<Self> {
        let instance = Self {
            mqtt: (Ipv4Addr::LOCALHOST, free_port()).into(),
            http: (Ipv4Addr::LOCALHOST, free_port()).into(),
            binary: std::path::absolute(binary)?,
            dir: TempDir::with_prefix_in("ropeway-", parent)?,
            process: None,
            arguments: Vec::new(),
        };
        instance.configure(config)?;
        Ok(instance)
    }

    /// Replaces `ropeway.toml` with `config` plus this instance's two `listen` keys.
    pub fn configure(&self, config: &str) -> Result<()> {
        let mut config: toml::Table = config.parse()?;
        for (section, address) in [("mqtt", self.mqtt), ("http", self.http)] {
            let section = config.entry(section).or_insert_with(|| toml::Table::new().into());
            section.as_table_mut().context("not a table")?.insert("listen".into(), address.to_string().into());
        }
        Ok(fs::write(self.dir().join("ropeway.toml"), config.to_string())?)
    }

    /// Holds `ropeway.toml`, and is the working directory of every command.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir().join("ropeway-data")
    }

    /// Starts `ropeway run` with `flags` and waits for `/readyz`.
    pub fn run(&mut self, flags: &[&str]) -> Result<()> {
        self.spawn(&[&["run"], flags].concat())?;
        self.wait_ready()
    }

    /// Starts a lasting command without waiting for it. Both its outputs go to [`Instance::logs`].
    pub fn spawn(&mut self, arguments: &[&str]) -> Result<()> {
        ensure!(self.process.is_none(), "the instance is already running");
        self.process = Some(Process::spawn(&mut self.command(arguments), &self.dir().join("ropeway.log"))?);
        self.arguments = arguments.iter().map(|&argument| argument.to_owned()).collect();
        Ok(())
    }

    pub fn wait_ready(&mut self) -> Result<()> {
        let mut process = self.process.take().context("not running")?;
        process.wait_until(DEADLINE, || matches!(self.get("/readyz"), Ok((200, _))))?;
        self.process = Some(process);
        Ok(())
    }

    /// [`Instance::respawn`], and waits for `/readyz`.
    pub fn restart(&mut self) -> Result<()> {
        self.respawn()?;
        self.wait_ready()
    }

    /// Kills the process if it runs, and starts it again with the same arguments.
    pub fn respawn(&mut self) -> Result<()> {
        self.kill();
        let arguments = self.arguments.clone();
        self.spawn(&arguments.iter().map(String::as_str).collect::<Vec<_>>())
    }

    /// kill -9, and waits for the end.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// SIGTERM, and waits for the end, which must be exit code 0.
    pub fn terminate(&mut self) -> Result<()> {
        self.signal(Signal::TERM)?;
        let exit = self.wait_exit()?;
        ensure!(exit.success(), "ropeway ended with {exit}\n{}", self.logs());
        Ok(())
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        self.process.as_mut().context("not running")?.signal(signal);
        Ok(())
    }

    pub fn wait_exit(&mut self) -> Result<ExitStatus> {
        let mut process = self.process.take().context("not running")?;
        wait_until("the process to end", || Ok(process.exit_status())).with_context(|| self.logs())
    }

    pub fn pid(&self) -> Result<u32> {
        Ok(self.process.as_ref().context("not running")?.id())
    }

    /// What every process started here has printed.
    pub fn logs(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.dir().join("ropeway.log")).unwrap_or_default()).into_owned()
    }

    /// The status code and body.
    pub fn get(&self, path: &str) -> Result<(u16, String)> {
        let request = ureq::get(format!("http://{}{path}", self.http)).config();
        let request = request.proxy(None).http_status_as_error(false).timeout_global(Some(DEADLINE)).build();
        let mut response = request.call()?;
        Ok((response.status().as_u16(), response.body_mut().read_to_string()?))
    }

    /// Fails while the backlog is unknown; [`Instance::get`] has the alarms even then.
    pub fn status(&self) -> Result<Status> {
        let (_, body) = self.get("/api/v1/status")?;
        serde_json::from_str(&body).with_context(|| format!("status: {body}"))
    }

    /// The first status that meets `condition`.
    pub fn wait_for(&self, what: &str, mut condition: impl FnMut(&Status) -> bool) -> Result<Status> {
        wait_until(what, || Ok(Some(self.status()?).filter(&mut condition)))
            .with_context(|| format!("{:?}\n{}", self.status().ok(), self.logs()))
    }

    /// Waits until everything accepted is committed to the store.
    pub fn wait_drained(&self) -> Result<Status> {
        self.wait_for("an empty backlog", |status| status.backlog.messages == 0)
    }

    /// `ropeway ARGUMENTS`, which finds this instance's config.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(arguments).current_dir(self.dir()).stdin(Stdio::null());
        command
    }

    pub fn output(&self, arguments: &[&str]) -> Result<Output> {
        Ok(self.command(arguments).output()?)
    }

    /// The standard output of a command that must succeed.
    pub fn stdout(&self, arguments: &[&str]) -> Result<String> {
        let Output { status, stdout, stderr } = self.output(arguments)?;
        ensure!(status.success(), "ropeway {arguments:?} ended with {status}: {}", String::from_utf8_lossy(&stderr));
        Ok(String::from_utf8(stdout)?)
    }

    /// Every stored reading of a stream, by time.
    pub fn readings(&self, stream: &str) -> Result<Vec<Value>> {
        json_lines(&self.stdout(&["query", stream, "--format", "jsonl"])?)
    }

    pub fn count(&self, stream: &str) -> Result<u64> {
        Ok(self.stdout(&["query", stream, "--count"])?.trim().parse()?)
    }

    pub fn dead_letters(&self) -> Result<Vec<Value>> {
        json_lines(&self.stdout(&["dead-letters", "list", "--format", "jsonl"])?)
    }

    pub fn resident_bytes(&self) -> Result<u64> {
        process::resident_bytes(self.pid()?)
    }

    pub fn peak_resident_bytes(&self) -> Result<u64> {
        process::peak_resident_bytes(self.pid()?)
    }
}

/// Calls `attempt` until it gives a value or an error, for at most [`DEADLINE`].
pub fn wait_until<T>(what: &str, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        ensure!(start.elapsed() < DEADLINE, "gave up waiting for {what} after {DEADLINE:?}");
        thread::sleep(Duration::from_millis(10));
    }
}

pub fn json_lines(text: &str) -> Result<Vec<Value>> {
    text.lines().map(|line| serde_json::from_str(line).with_context(|| format!("not JSON: {line}"))).collect()
}
