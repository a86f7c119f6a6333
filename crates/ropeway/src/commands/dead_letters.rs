//! `ropeway dead-letters`.

use std::io::Write;

use anyhow::Result;
use ropeway_core::{Attributes, store::DeadLetter};
use serde_json::json;
use tokio::sync::mpsc;

use crate::{
    config::Config,
    output::{self, Grid},
    wiring,
};

/// Each may be as large as a packet.
const LETTERS_AHEAD: usize = 8;
const PREVIEW_BYTES: usize = 80;

#[derive(clap::Subcommand)]
pub enum DeadLetters {
    /// Print them by arrival, with topic, stream, reason and payload
    List {
        /// A table shortens long payloads; jsonl has every byte
        #[arg(long, default_value = "table", ignore_case = true)]
        format: ListFormat,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum ListFormat {
    Table,
    Jsonl,
}

impl DeadLetters {
    pub async fn execute(self, config: &Config) -> Result<()> {
        let Self::List { format } = self;
        let mut out = output::stdout();
        match format {
            ListFormat::Jsonl => {
                for_each(config, |letter| write_json(&mut out, letter)).await?;
            }
            ListFormat::Table => {
                let mut table = Grid::table()?;
                match for_each(config, |letter| add_row(&mut table, letter)).await? {
                    0 => output::note(format_args!("no dead letters ({})", wiring::store::describe(config))),
                    _ => table.write(&mut out)?,
                }
            }
        }
        Ok(out.flush()?)
    }
}

/// Returns how many there were.
async fn for_each(config: &Config, mut visit: impl FnMut(&DeadLetter) -> Result<()>) -> Result<u64> {
    let store = wiring::store::history(config).await?;
    let (sender, mut letters) = mpsc::channel(LETTERS_AHEAD);
    let reading = tokio::spawn(async move { store.dead_letters(sender).await });
    let mut count = 0;
    while let Some(letter) = letters.recv().await {
        visit(&letter)?;
        count += 1;
    }
    reading.await??;
    Ok(count)
}

fn write_json(out: &mut impl Write, letter: &DeadLetter) -> Result<()> {
    let mut line = json!({
        "time": letter.arrival.to_string(),
        "topic": letter.topic,
        "stream": letter.stream,
        "reason": letter.reason,
    });
    if !letter.parts.is_empty() {
        line["parts"] = json!(letter.parts);
    }
    let key = Attributes(&letter.attributes).key().map(|key| ("key", key));
    for (name, bytes) in key.into_iter().chain([("payload", &letter.payload[..])]) {
        if let Ok(text) = str::from_utf8(bytes) {
            line[name] = text.into();
        }
        line[format!("{name}_hex")] = hex::encode(bytes).into();
    }
    line["id"] = letter.id.to_string().into();
    Ok(writeln!(out, "{line}")?)
}

fn add_row(table: &mut Grid, letter: &DeadLetter) -> Result<()> {
    for (name, text) in [
        ("time", letter.arrival.to_string().as_str()),
        ("topic", &letter.topic),
        ("stream", letter.stream.as_deref().unwrap_or("-")),
        ("reason", &letter.reason),
        ("payload", &preview(&letter.payload)),
    ] {
        let column = table.column(name);
        table.text(column, text);
    }
    table.end_row()
}

fn preview(payload: &[u8]) -> String {
    let (start, whole) = match str::from_utf8(payload) {
        Ok(text) => (text[..text.floor_char_boundary(PREVIEW_BYTES)].to_owned(), payload.len() <= PREVIEW_BYTES),
        Err(_) => {
            let start = &payload[..payload.len().min(PREVIEW_BYTES / 2)];
            (format!("hex {}", hex::encode(start)), start.len() == payload.len())
        }
    };
    if whole { start } else { format!("{start}… ({} bytes; --format jsonl has them all)", payload.len()) }
}
