//! `ropeway try`.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use ropeway_core::{Attribute, Attributes, Decoded, Record, Time};

use crate::{
    config::Config,
    output::{self, Format, ReadingsWriter},
};

#[derive(clap::Args)]
#[command(override_usage = "ropeway try <STREAM> --topic <TOPIC> (<FILE>... | --hex <HEX>...)")]
pub struct Trial {
    stream: String,
    /// The topic that the messages arrive on
    #[arg(long, value_parser = parse_topic)]
    topic: String,
    /// One message in each file; - is standard input
    #[arg(value_name = "FILE", required_unless_present = "hex", conflicts_with = "hex")]
    files: Vec<PathBuf>,
    /// One message in each argument, such as "7B 7D"
    #[arg(long, num_args = 1.., value_parser = parse_hex)]
    hex: Vec<Box<[u8]>>,
}

impl Trial {
    pub fn execute(self, config: &Config) -> Result<()> {
        super::require_stream(&self.stream, &config.stream_names(), config)?;
        let mut attributes = Vec::new();
        Attribute::Stream(&self.stream).encode(&mut attributes);
        let template =
            Record { topic: self.topic.as_bytes(), attributes: Attributes(&attributes), ..Record::default() };

        let files = self.files.iter().map(|path| (path.display().to_string(), read(path, config.mqtt.max_packet_size)));
        let hex = self.hex.iter().zip(1..).map(|(bytes, number)| (format!("message {number}"), Ok(bytes.to_vec())));
        let mut decoder = config.streams.decoders()();
        let mut writer = ReadingsWriter::new(output::stdout(), Format::Jsonl, None)?;
        let mut noted = HashSet::new();
        let mut failed = 0;
        for (name, payload) in files.chain(hex) {
            let failure = match payload {
                Err(error) => Some(format!("{error:#}")),
                Ok(payload) => {
                    let record = Record { arrival: Time::now(), payload: &payload, ..template };
                    let mut decoded = decoder.decode(&[record], usize::MAX);
                    writer.write(&decoded.readings)?;
                    let notes =
                        config.streams.explain(&self.stream, &record).into_iter().chain(remark(&name, &decoded));
                    notes
                        .filter(|note| noted.insert(note.clone()))
                        .for_each(|note| output::note(format_args!("note: {note}")));
                    decoded.rejections.pop().map(|rejection| rejection.reason)
                }
            };
            if let Some(reason) = failure {
                output::note(format_args!("{name}: {}", output::printable(&reason)));
                failed += 1;
            }
        }
        writer.finish()?;
        ensure!(failed == 0, "{failed} of {} messages failed", self.files.len() + self.hex.len());
        Ok(())
    }
}

fn remark(name: &str, decoded: &Decoded) -> Option<String> {
    if decoded.mistyped > 0 {
        return Some(format!("{name}: {} values do not fit their type and are kept as NAME_text", decoded.mistyped));
    }
    (decoded.readings.is_empty() && decoded.rejections.is_empty()).then(|| format!("{name} gives no readings"))
}

fn read(path: &Path, limit: ByteSize) -> Result<Vec<u8>> {
    let input: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path).context("cannot open it")?) };
    let mut payload = Vec::new();
    input.take(limit.as_u64() + 1).read_to_end(&mut payload).context("cannot read it")?;
    ensure!(
        payload.len() as u64 <= limit.as_u64(),
        "larger than [mqtt] max_packet_size of {limit}, so it would be refused"
    );
    Ok(payload)
}

fn parse_topic(topic: &str) -> Result<String, &'static str> {
    if topic.is_empty() || topic.len() > u16::MAX.into() {
        return Err("a topic has 1 to 65,535 bytes");
    }
    if topic.contains(['+', '#']) {
        return Err("give the topic of one message, without wildcards");
    }
    Ok(topic.to_owned())
}

/// Takes bytes as manuals and serial monitors print them: `A55A02`, `a5 5a 02`, `A5:5A:02`, `0xA5, 0x5A`.
fn parse_hex(text: &str) -> Result<Box<[u8]>, String> {
    let mut bytes = Vec::new();
    for group in text.split(|c: char| c.is_whitespace() || matches!(c, ':' | ',' | '-')) {
        let digits = group.strip_prefix("0x").or(group.strip_prefix("0X")).unwrap_or(group);
        bytes.extend(hex::decode(digits).map_err(|_| format!("`{group}` is not pairs of hexadecimal digits"))?);
    }
    Ok(bytes.into())
}
