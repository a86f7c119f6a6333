//! One module for each command.

mod check;
mod dead_letters;
mod demo;
mod init;
mod passwd;
mod query;
mod run;
mod simulate;
mod status;
mod times;
mod trial;

use std::path::Path;

use anyhow::Result;

use crate::{Usage, config::Config};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Watch a simulated cableway, solar plant and mine, in a temporary directory
    Demo,
    /// Accept MQTT messages and store their readings
    Run(run::Run),
    /// Write a commented config
    Init,
    /// Validate the config and probe the log and the store
    Check,
    /// Show the counters, backlog and alarms of the running instance
    Status(status::ShowStatus),
    /// Print a stream's stored readings by time
    Query(query::Query),
    /// Decode sample messages offline and print the readings as JSON Lines
    Try(trial::Trial),
    /// Messages that could not become readings
    #[command(subcommand)]
    DeadLetters(dead_letters::DeadLetters),
    /// Set an MQTT user's password, generate device tokens, or remove users
    Passwd(passwd::Passwd),
    /// Publish a standard load over MQTT and report the acknowledged rate
    Simulate(simulate::Simulate),
}

impl Command {
    pub async fn execute(self, config_path: Option<&Path>) -> Result<()> {
        let config = || Config::load(config_path);
        match self {
            Self::Demo => demo::execute(&config()?).await,
            Self::Run(run) => run.execute(&config()?).await,
            Self::Init => init::execute(config_path),
            Self::Check => check::execute(&config()?).await,
            Self::Status(status) => status.execute(&config()?),
            Self::Query(query) => query.execute(&config()?).await,
            Self::Try(trial) => trial.execute(&config()?),
            Self::DeadLetters(dead_letters) => dead_letters.execute(&config()?).await,
            Self::Passwd(passwd) => passwd.execute(&config()?),
            Self::Simulate(simulate) => simulate.execute(&config()?).await,
        }
    }
}

fn require_stream(stream: &str, known: &[String], config: &Config) -> Result<(), Usage> {
    if known.iter().any(|name| name == stream) {
        return Ok(());
    }
    let hint = if config.path.is_none() { " (there is no ropeway.toml here; name the config with -c)" } else { "" };
    Err(Usage(format!("there is no stream `{stream}`; the streams are: {}{hint}", known.join(", "))))
}
