//! `ropeway status`.

use std::{
    io::{self, IsTerminal, Write},
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use ropeway_core::{
    flow::{Flow, FlowStatus},
    status::{Alarm, BacklogStatus},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    config::Config,
    output::{self, print, printable},
};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const ANSWER_LIMIT: Duration = Duration::from_secs(5);
const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[J";

/// Each counter's key in the API, its label and its unit.
const COUNTERS: [(&str, &str, &str); 4] = [
    ("accepted", "accepted", " messages"),
    ("stored", "stored", " readings"),
    ("dead_letters", "dead letters", ""),
    ("mistyped", "mistyped", " values"),
];

#[derive(clap::Args)]
pub struct ShowStatus {
    /// Print the body of /api/v1/status on one line
    #[arg(long)]
    json: bool,
    /// Repeat every second, with rates, until interrupted
    #[arg(long)]
    watch: bool,
}

struct Sample {
    status: Value,
    taken: Instant,
}

impl ShowStatus {
    pub fn execute(self, config: &Config) -> Result<()> {
        let address = config.http.local_address();
        if !self.watch {
            return self.show(&fetch(address)?, None);
        }
        let mut previous = None;
        loop {
            let sample = fetch(address);
            if !self.json && io::stdout().is_terminal() {
                io::stdout().write_all(CLEAR_SCREEN).and_then(|()| io::stdout().flush())?;
            }
            match &sample {
                Ok(sample) => self.show(sample, previous.as_ref())?,
                // A restart is just what one watches for.
                Err(error) => output::note(format_args!("{error:#}")),
            }
            previous = sample.ok();
            thread::sleep(WATCH_INTERVAL);
        }
    }

    fn show(&self, sample: &Sample, previous: Option<&Sample>) -> Result<()> {
        if self.json {
            return print(&sample.status);
        }
        print(sample.describe(previous)?.join("\n") + if self.watch { "\n" } else { "" })
    }
}

fn fetch(address: SocketAddr) -> Result<Sample> {
    let request = ureq::get(format!("http://{address}/api/v1/status")).config();
    let request = request.proxy(None).max_redirects(0).timeout_global(Some(ANSWER_LIMIT)).build();
    let body = request
        .call()
        .and_then(|mut response| response.body_mut().read_to_vec())
        .with_context(|| format!("no ropeway answers at {address}; is it running with this config?"))?;
    let status = serde_json::from_slice::<Value>(&body).ok().filter(|status| status["accepted"].is_u64());
    Ok(Sample {
        status: status.with_context(|| format!("what answers at {address} is not ropeway"))?,
        taken: Instant::now(),
    })
}

/// As the API spells it.
fn word(variant: impl Serialize) -> String {
    json!(variant).as_str().unwrap_or_default().to_owned()
}

impl Sample {
    fn describe(&self, previous: Option<&Self>) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        let mut line = |label: &str, text: String| lines.push(format!("{label:<14}{}", printable(&text)));
        for (key, label, unit) in COUNTERS {
            let rate = previous.map(|previous| {
                let added = self.counter(key).saturating_sub(previous.counter(key));
                format!(" ({:.0}/s)", added as f64 / (self.taken - previous.taken).as_secs_f64())
            });
            line(label, format!("{}{unit}{}", self.counter(key), rate.unwrap_or_default()));
        }
        if let [delivered, skipped] = ["delivered", "skipped"].map(|key| self.counter(key))
            && delivered + skipped > 0
        {
            line("delivered", format!("{delivered} messages to subscribers, {skipped} skipped"));
        }
        let flow = Option::<FlowStatus>::deserialize(&self.status["flow"])?.unwrap_or_default();
        let states: Vec<_> = flow.connections.iter().map(|(state, count)| format!("{count} {}", word(state))).collect();
        let states = if states.is_empty() { String::new() } else { format!(" ({})", states.join(", ")) };
        line("connections", format!("{}{states}", self.counter("connections")));
        for (label, flows) in [("stage", flow.stages), ("client", flow.most_waiting)] {
            for Flow { name, state, waiting } in flows {
                line(label, format!("{name}: {}, waiting {:.0}%", word(state), waiting * 100.0));
            }
        }
        let backlog = match Option::<BacklogStatus>::deserialize(&self.status["backlog"])? {
            None => "not known yet".to_owned(),
            Some(BacklogStatus { messages: 0, .. }) => "0 messages".to_owned(),
            Some(BacklogStatus { messages, age_seconds }) => format!("{messages} messages, oldest {age_seconds:.1} s"),
        };
        line("backlog", backlog);
        let alarms = Vec::<Alarm>::deserialize(&self.status["alarms"])?;
        if alarms.is_empty() {
            line("alarms", "none".to_owned());
        }
        for Alarm { kind, subject, message, since, .. } in alarms {
            line("ALARM", format!("{} ({subject}) since {since}: {message}", word(kind)));
        }
        Ok(lines)
    }

    fn counter(&self, key: &str) -> u64 {
        self.status[key].as_u64().unwrap_or_default()
    }
}
