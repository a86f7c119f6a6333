//! Readings into MongoDB, beside what the same server takes from a client that costs nothing. Every figure has a
//! fresh standalone server on this machine, and ropeway's default settings.

mod ceiling;
mod drain;
mod steady;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use ropeway_mqtt::load::{STANDARD_DEVICES, TOPIC_FILTER};
use ropeway_testkit::{instance::Instance, mongodb::Mongo};

use self::{
    ceiling::{Documents, Shape},
    drain::Drain,
};
use crate::{
    Setup, block_on,
    report::{Report, rate},
};

const DATABASE: &str = "plant";
const STREAM: &str = "lifts";

/// The default `max_delay`, plus one second.
const MAX_LATENCY: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Options {
    /// The cases to run [default: all]
    #[arg(long, value_delimiter = ',')]
    case: Vec<Case>,
    /// Readings in each backlog. `small-cache` has five times as many
    #[arg(long, default_value_t = 6_000_000, value_parser = clap::value_parser!(u64).range(1_000_000..))]
    readings: u64,
    /// How long `latency` and `steady` send for
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u64).range(6..))]
    seconds: u64,
    /// Measure ropeway alone
    #[arg(long)]
    no_ceilings: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
    /// A backlog into time-series collections
    Timeseries,
    /// The same from 100,000 devices; implies measuring 10,000
    Devices,
    /// A backlog into ordinary collections
    Documents,
    /// A long backlog into a server with a 0.25 GB cache
    SmallCache,
    /// A backlog into 1,200 collection families, creating them included
    Families,
    /// Time until queryable, at 10,000 readings a second
    Latency,
    /// The backlog at 250,000 readings a second
    Steady,
}

pub fn run(setup: &Setup, options: &Options) -> Result<()> {
    let report = Report::start("The standard load into MongoDB");
    let is_chosen = |case| options.case.is_empty() || options.case.contains(&case);
    let standard = Drain { readings: options.readings, devices: STANDARD_DEVICES, settings: Settings::DEFAULT };

    let has_ceilings = !options.no_ceilings && (is_chosen(Case::Timeseries) || is_chosen(Case::Documents));
    let documents = has_ceilings.then(|| Documents::encode(options.readings)).transpose()?;
    let ceiling = |title: &str, shape: Shape| -> Result<Option<f64>> {
        let per_second = documents.as_ref().map(|documents| documents.ceiling(setup, shape)).transpose()?;
        Ok(per_second.inspect(|&per_second| report.figure(title, rate(per_second))))
    };
    let drain = |title: &str, drain: Drain| -> Result<f64> {
        let drained = drain.run(setup)?;
        let is_comparable = documents.as_ref().is_none_or(|documents| documents.resemble(&drained.sample));
        ensure!(is_comparable, "the ceilings' documents differ from ropeway's, such as {}", drained.sample);
        report.figure(title, drained.describe());
        Ok(drained.per_second())
    };

    let usual = ceiling("Ceiling: ordinary collection, arrival order (the usual layout)", Shape::Usual)?;
    if is_chosen(Case::Timeseries) || is_chosen(Case::Devices) {
        let ours = drain("ropeway, `timeseries`", standard)?;
        if is_chosen(Case::Timeseries) {
            let best = ceiling("Ceiling: time-series, runs of 100", Shape::TimeseriesRuns)?;
            report.ratio("`timeseries` against the usual layout's ceiling", ours, usual, 3.0);
            report.ratio("`timeseries` against its own ceiling", ours, best, 0.7);
        }
        if is_chosen(Case::Devices) {
            let many = drain("ropeway, 100,000 devices", Drain { devices: 100_000, ..standard })?;
            report.ratio("100,000 devices against 10,000", many, Some(ours), 0.5);
        }
    }
    if is_chosen(Case::Documents) {
        let settings = Settings { layout: "documents", ..Settings::DEFAULT };
        let ours = drain("ropeway, `documents`", Drain { settings, ..standard })?;
        let in_runs = ceiling("Ceiling: ordinary collection, runs of 100", Shape::DocumentRuns)?;
        let best = usual.zip(in_runs).map(|(usual, in_runs)| usual.max(in_runs));
        report.ratio("`documents` against the higher of its ceilings", ours, best, 0.85);
    }
    drop(documents);

    if is_chosen(Case::SmallCache) {
        let settings = Settings { cache_gb: 0.25, ..Settings::DEFAULT };
        let drained = Drain { readings: options.readings * 5, settings, ..standard }.run(setup)?;
        let (first, last) = drained.first_and_last_million();
        report.figure(&format!("ropeway, 0.25 GB cache, {} readings", options.readings * 5), drained.describe());
        report.figure("Its first million, and its last", format!("{}, {}", rate(first), rate(last)));
        report.ratio("The last million against the first", last, Some(first), 0.8);
    }
    if is_chosen(Case::Families) {
        let settings = Settings { collection: "lift_{device}", ..Settings::DEFAULT };
        let drained = Drain { devices: 1200, settings, ..standard }.run(setup)?;
        report.figure("ropeway, 1,200 families", drained.describe());
    }
    if is_chosen(Case::Latency) {
        let p99 = steady::latency(setup, options.seconds)?;
        let (title, target) = ("Until queryable at 10,000/s, 99th percentile", format!("within {MAX_LATENCY:?}"));
        report.judged(title, format!("{p99:.2?}"), target, p99 <= MAX_LATENCY);
    }
    if is_chosen(Case::Steady) {
        let backlog = steady::backlog(setup, options.seconds)?;
        let [first, middle, last] = backlog.thirds.map(|messages| format!("{:.0}k", messages / 1e3));
        let figure = format!("{first}, {middle}, {last} at {}", rate(backlog.offered_per_second));
        report.judged("Mean backlog in each third of a steady run", figure, "levels off".into(), backlog.levels_off());
    }
    Ok(())
}

/// All that a case may change.
#[derive(Clone, Copy)]
struct Settings {
    cache_gb: f64,
    layout: &'static str,
    collection: &'static str,
}

impl Settings {
    const DEFAULT: Self = Self { cache_gb: 4.0, layout: "timeseries", collection: STREAM };

    /// A fresh server, and an instance that is set to use it.
    fn deploy(self, setup: &Setup) -> Result<(Mongo, Instance)> {
        let Self { cache_gb, layout, collection } = self;
        let mongo = Mongo::standalone_in(&setup.dir, cache_gb)?;
        let url = mongo.url(DATABASE);
        let config = format!(
            r#"
            store = {{ url = "{url}", layout = "{layout}" }}
            [streams.{STREAM}]
            topic = "{TOPIC_FILTER}"
            time = {{ field = "ts", format = "unix_ms" }}
            collection = "{collection}"
            "#
        );
        let instance = Instance::new_in(&setup.dir, &setup.ropeway, &config)?;
        Ok((mongo, instance))
    }
}
