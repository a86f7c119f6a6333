//! `ropeway demo`.

mod sites;

use std::{
    env, fs,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result};
use ropeway_core::Time;
use ropeway_mqtt::publisher::Publisher;
use tempfile::TempDir;
use tokio::time::{MissedTickBehavior, interval};
use tracing::level_filters::LevelFilter;

use crate::{
    config::{Config, DEFAULT_PATH},
    output,
    service::{self, Service},
};

const STREAMS: &str = include_str!("streams.toml");
const WINDOW: u16 = 100;

/// Of the user's config only the HTTP address is used. The MQTT port is never the real one: devices would find it, and
/// what the demo acknowledged would be deleted with it.
pub async fn execute(user: &Config) -> Result<()> {
    output::start_logging(LevelFilter::WARN);
    let stop = service::stop_signal()?;
    let dir = TempDir::with_prefix("ropeway-demo-").context("cannot create a temporary directory")?;
    let path = dir.path().join(DEFAULT_PATH);

    let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    let http = TcpListener::bind(user.http.listen).map_or(any_port, |_| user.http.listen);
    let service = Service::start(&Config::parse(&config_text(any_port, http), Some(&path))?, None).await?;
    let mqtt = service.mqtt.context("the demo has no listener")?;
    fs::write(&path, config_text(mqtt, service.http))?;

    output::print(introduction(&path, mqtt, service.http)?)?;
    let outcome = stop.run_until_cancelled(publish(mqtt)).await.transpose();
    service.stop().await;
    outcome.context("the simulated sites lost their connection")?;
    Ok(())
}

fn config_text(mqtt: SocketAddr, http: SocketAddr) -> String {
    // An HTTP address beyond loopback comes from a config that already allows it.
    let consent = if http.ip().is_loopback() { "" } else { "allow_anonymous = true\n" };
    format!("[mqtt]\nlisten = \"{mqtt}\"\n\n[http]\nlisten = \"{http}\"\n{consent}\n{STREAMS}")
}

fn introduction(config: &Path, mqtt: SocketAddr, http: SocketAddr) -> Result<String> {
    let ropeway = format!("{} -c {}", shell_word(&env::current_exe()?), shell_word(config));
    Ok(format!(
        "\
A cableway with 120 cabins, a solar plant and a mine are publishing over MQTT.

  Console  http://{http}
  MQTT     {mqtt}

Paste these in another terminal:

  {ropeway} status
  {ropeway} query cabins --device north/17 --from 1m
  {ropeway} query inverters --from 10s --format csv
  {ropeway} query mine --from 10s --format jsonl
  {ropeway} dead-letters list

That config file shows how each is decoded. Ctrl-C ends the demo and deletes its data."
    ))
}

async fn publish(address: SocketAddr) -> Result<()> {
    let mut publisher = Publisher::connect(address, "demo", WINDOW).await?;
    let mut broken = Some(sites::broken_message());
    let mut seconds = interval(Duration::from_secs(1));
    seconds.set_missed_tick_behavior(MissedTickBehavior::Skip);
    loop {
        seconds.tick().await;
        for (topic, payload) in sites::messages(Time::now()).into_iter().chain(broken.take()) {
            publisher.publish(&topic, payload.as_bytes()).await?;
        }
        publisher.drain().await?;
    }
}

fn shell_word(path: &Path) -> String {
    let word = path.to_string_lossy();
    if word.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c)) {
        return word.into_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
