//! The `ropeway` binary: config, commands and the wiring between the other crates.

mod alarms;
mod commands;
mod config;
mod memory;
mod output;
mod service;
mod wiring;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;

use crate::commands::Command;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The telemetry pipeline that does not fall behind: MQTT in, readings stored, nothing lost.
#[derive(Parser)]
#[command(version, after_help = "Exit codes: 0 success, 1 failure, 2 bad usage or config.")]
struct Cli {
    /// The config file [default: ropeway.toml, if there]
    #[arg(short, long, global = true, value_name = "FILE", display_order = 100)]
    config: Option<PathBuf>,

    #[command(subcommand)]
    command: Command,
}

/// A mistake in the command line or the config, as against a failure while working.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

fn main() -> ExitCode {
    let Cli { config, command } = Cli::parse();
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(command.execute(config.as_deref()));
        // Dropping it would wait for a blocking call to a dead disk or store.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("error: {error:#}"));
            ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
        }
    }
}
