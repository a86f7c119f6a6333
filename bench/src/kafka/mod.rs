//! Kafka into MongoDB beside the usual Java consumers, and what intake and the mirror cost. The broker, a fresh
//! standalone `mongod` for each figure, and whatever is measured all share this machine. ropeway has its default settings.

mod baseline;
mod drain;
mod meter;
mod site;
mod skew;
mod wide;
mod writing;

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use ropeway_mqtt::load::STANDARD_DEVICES;

use self::{baseline::Baseline, site::Site};
use crate::{Setup, report::Report};

#[derive(clap::Args)]
pub struct Options {
    /// The cases to run [default: all]
    #[arg(long, value_delimiter = ',')]
    case: Vec<Case>,
    /// The baselines that `drain` runs [default: all]
    #[arg(long, value_delimiter = ',')]
    baseline: Vec<Baseline>,
    /// Measure ropeway alone
    #[arg(long, conflicts_with = "baseline")]
    no_baselines: bool,
    /// Stop a baseline after this long, and rate it on what it has stored [default: let it finish]
    #[arg(long)]
    baseline_seconds: Option<u64>,
    /// Records in each backlog
    #[arg(long, default_value_t = 6_000_000, value_parser = clap::value_parser!(u64).range(100_000..))]
    records: u64,
    /// The devices that they come from
    #[arg(long, default_value_t = STANDARD_DEVICES, value_parser = clap::value_parser!(u32).range(8..))]
    devices: u32,
    /// Topics in `wide`, of 16 partitions each. The broker keeps a file open for every partition
    #[arg(long, default_value_t = 1200, value_parser = clap::value_parser!(u32).range(1..))]
    topics: u32,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
    /// A backlog in 64 partitions into MongoDB, beside the baselines
    Drain,
    /// One partition of 64 whose records cost a hundred times as much
    Slow,
    /// The whole backlog in one partition
    Hot,
    /// MQTT into a Kafka log, and from there into MongoDB
    Intake,
    /// A backlog from one cluster into a Kafka log on another
    Mirror,
    /// Many topics through one stream block: memory, idle processor time and connections
    Wide,
}

pub fn run(setup: &Setup, options: &Options) -> Result<()> {
    let site = Site::start(setup, options.records, options.devices)?;
    let report = Report::start(&format!("{} records of the standard load on Kafka", options.records));
    let baselines = match &options.baseline[..] {
        [] if !options.no_baselines => Baseline::value_variants(),
        chosen => chosen,
    };
    for case in Case::value_variants().iter().filter(|case| options.case.is_empty() || options.case.contains(case)) {
        match case {
            Case::Drain => drain::run(&site, &report, baselines, options.baseline_seconds.map(Duration::from_secs))?,
            Case::Slow => skew::slow(&site, &report)?,
            Case::Hot => skew::hot(&site, &report)?,
            Case::Intake => writing::intake(&site, &report)?,
            Case::Mirror => writing::mirror(&site, &report)?,
            Case::Wide => wide::run(&site, &report, options.topics)?,
        }
    }
    Ok(())
}
