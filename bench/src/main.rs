//! Benchmarks that drive the built binary beside its peers. Run them with `cargo xtask bench`.

mod flow;
mod kafka;
mod mongodb;
mod mqtt;
mod report;
mod usage;

use std::{env, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Arguments {
    #[command(subcommand)]
    benchmark: Benchmark,
    /// The binary to measure [default: the one built beside this program]
    #[arg(long, global = true)]
    ropeway: Option<PathBuf>,
    /// Where data goes [default: the build directory, since the temporary one may not be on a disk]
    #[arg(long, global = true)]
    dir: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Overload with the store stopped, fairness, and many connections
    Flow(flow::Options),
    /// MQTT intake and the SQLite store, beside rumqttd and Mosquitto
    Mqtt(mqtt::Options),
    /// Publishers' confirm styles, and subscribers' prefetch
    Windows,
    /// The MongoDB store, beside the server's own ceilings
    Mongodb(mongodb::Options),
    /// Kafka into MongoDB, beside the usual Java consumers
    Kafka(kafka::Options),
}

/// What every benchmark is given.
pub struct Setup {
    pub ropeway: PathBuf,
    pub dir: PathBuf,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let build_dir = env::current_exe()?.parent().context("this program is in no directory")?.to_owned();
    let setup = Setup {
        ropeway: arguments.ropeway.unwrap_or_else(|| build_dir.join("ropeway")),
        dir: arguments.dir.unwrap_or(build_dir),
    };
    ensure!(setup.ropeway.is_file(), "{} is not built: run `cargo xtask bench`", setup.ropeway.display());
    match &arguments.benchmark {
        Benchmark::Flow(options) => flow::run(&setup, options),
        Benchmark::Mqtt(options) => mqtt::run(&setup, options),
        Benchmark::Windows => mqtt::windows::run(&setup),
        Benchmark::Mongodb(options) => mongodb::run(&setup, options),
        Benchmark::Kafka(options) => kafka::run(&setup, options),
    }
}

fn block_on<T>(future: impl Future<Output = std::io::Result<T>>) -> Result<T> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(future)?)
}
