use std::{net::SocketAddr, process::Command};

use anyhow::{Context, Result, ensure};
use ropeway_testkit::{
    instance::Instance,
    publisher::{self, Message},
};
use serde_json::Value;

pub const BINARY: &str = env!("CARGO_BIN_EXE_ropeway");

/// What a finished command left.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn ran(command: &mut Command) -> Result<Ran> {
    let output = command.output()?;
    let (stdout, stderr) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    Ok(Ran { code: output.status.code(), stdout, stderr })
}

impl Ran {
    /// Asserts the exit code and what standard error says.
    #[track_caller]
    pub fn expect(self, code: i32, phrases: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        assert_mentions(&self.stderr, phrases);
        self
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "`{phrase}` is missing from:\n{text}");
    }
}

pub fn message(topic: &str, payload: impl AsRef<[u8]>) -> Message {
    (topic.to_owned(), payload.as_ref().to_vec())
}

/// A running instance that has finished with `messages`.
pub fn stored(config: &str, messages: impl IntoIterator<Item = Message>) -> Result<Instance> {
    let instance = Instance::start(BINARY, config)?;
    publisher::publish(instance.mqtt, messages)?;
    instance.wait_drained()?;
    Ok(instance)
}

/// One field of every reading.
pub fn column(readings: &[Value], name: &str) -> Value {
    readings.iter().map(|reading| reading[name].clone()).collect()
}

pub fn mosquitto_pub(address: SocketAddr, arguments: &[&str]) -> Result<()> {
    let (host, port) = (address.ip().to_string(), address.port().to_string());
    let ran = ran(Command::new("mosquitto_pub").args(["-h", &host, "-p", &port]).args(arguments))
        .context("cannot run mosquitto_pub; `cargo xtask test` installs it")?;
    ensure!(ran.code == Some(0) && ran.stderr.is_empty(), "mosquitto_pub {arguments:?}: {ran:?}");
    Ok(())
}
