//! `ropeway query`.

use std::{io::Write, path::PathBuf};

use anyhow::Result;
use jiff::{Timestamp, tz::TimeZone};
use ropeway_core::{
    Span, Time,
    store::{Period, Selection},
};
use ropeway_engine::history;

use super::times;
use crate::{
    Usage,
    config::Config,
    output::{self, Format, ReadingsWriter},
    service, wiring,
};

#[derive(clap::Args)]
pub struct Query {
    /// A stream, or one of its collections
    stream: String,
    /// Only this device
    #[arg(long)]
    device: Option<String>,
    /// From this time on: 2027-01-04, "2027-01-04 06:30", 2027-01-04T06:30:00+08:00, today, or 1h for an hour ago
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    from: Option<String>,
    /// Up to but not including this time
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    to: Option<String>,
    /// The zone of the output, and of times without an offset: Europe/Zurich or +08:00 [default: UTC]
    #[arg(long, value_parser = times::parse_zone, allow_hyphen_values = true)]
    zone: Option<TimeZone>,
    /// Print only the number of readings
    #[arg(long)]
    count: bool,
    /// [default: table, or as the extension of -o says]
    #[arg(long, ignore_case = true)]
    format: Option<Format>,
    /// Write to this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Query {
    pub async fn execute(self, config: &Config) -> Result<()> {
        let selection = Selection { device: self.device.clone(), span: self.span()? };
        let store = wiring::store::history(config).await?;
        let periods = store.periods().await?;
        if !periods.iter().any(|period| period.collection == self.stream) {
            super::require_stream(&self.stream, &known_streams(config, periods), config)?;
        }

        if self.count {
            let count = history::count(store, &self.stream, selection).await?;
            let mut out = output::file_or_stdout(self.output.as_deref())?;
            writeln!(out, "{count}")?;
            return Ok(out.flush()?);
        }

        // A stream's collections are all read at once, and in SQLite each is a file.
        service::raise_open_file_limit();
        let mut pages = history::query(store, &self.stream, selection).await?;
        let format = self.format();
        let mut writer = ReadingsWriter::new(output::file_or_stdout(self.output.as_deref())?, format, self.zone)?;
        let mut found = 0;
        while let Some(readings) = pages.next().await? {
            found += readings.len();
            writer.write(&readings)?;
        }
        writer.finish()?;
        if found == 0 && format == Format::Table {
            output::note(format_args!("no readings match ({})", wiring::store::describe(config)));
        }
        Ok(())
    }

    fn span(&self) -> Result<Span, Usage> {
        let (zone, now) = (self.zone.clone().unwrap_or(TimeZone::UTC), Timestamp::now());
        let bound = |flag: &str, text: &Option<String>, default: Time| match text {
            Some(text) => times::parse_time(text, &zone, now).map_err(|why| Usage(format!("{flag} {text}: {why}"))),
            None => Ok(default),
        };
        let (start, end) = (bound("--from", &self.from, Time::MIN)?, bound("--to", &self.to, Time::MAX)?);
        if start > end {
            return Err(Usage(format!("--from ({start}) is after --to ({end})")));
        }
        Ok(Span { start, end })
    }

    fn format(&self) -> Format {
        let extension = self.output.as_ref().and_then(|path| path.extension()?.to_str());
        let named = extension.and_then(|extension| clap::ValueEnum::from_str(extension, true).ok());
        self.format.or(named).unwrap_or(Format::Table)
    }
}

/// A stream that has left the config can still be read.
fn known_streams(config: &Config, periods: Vec<Period>) -> Vec<String> {
    let mut known = config.stream_names();
    known.extend(periods.into_iter().flat_map(|period| period.streams));
    known.sort_unstable();
    known.dedup();
    known
}
