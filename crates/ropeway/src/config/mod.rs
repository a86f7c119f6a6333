//! `ropeway.toml`. Every key is optional, and every mistake is reported with its line.

mod environment;
mod flow;
mod kafka;
mod listen;
pub mod log;
mod security;
mod source;
mod sources;
pub mod store;
pub mod values;

use std::{
    fs, io,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::Arc,
};

use indexmap::IndexMap;
use ropeway_decode::{StreamConfig, Streams, TopicFilter};
use ropeway_kafka::{ClusterConfig, KafkaLogOptions};
use serde::Deserialize;

use self::{
    flow::FlowConfig,
    kafka::Clusters,
    listen::{HttpConfig, MqttConfig},
    log::LogConfig,
    source::Source,
    sources::{MirrorConfig, SourceConfig},
    store::StoreConfig,
};
use crate::Usage;

pub const DEFAULT_PATH: &str = "ropeway.toml";

const MAX_WORKERS: usize = 1024;

/// A config that has passed every check that needs no service.
pub struct Config {
    /// `None` if there is no file and everything has its default.
    pub path: Option<PathBuf>,
    /// Absolute.
    pub data_dir: PathBuf,
    pub mqtt: MqttConfig,
    pub http: HttpConfig,
    pub flow: FlowConfig,
    pub log: LogConfig,
    /// `None` for the embedded log.
    pub kafka_log: Option<KafkaLogOptions>,
    pub mirrors: Vec<MirrorConfig>,
    pub store: StoreConfig,
    pub workers: WorkersConfig,
    pub streams: Arc<Streams>,
}

/// The file as written.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    data_dir: Option<PathBuf>,
    ignore: Vec<TopicFilter>,
    mqtt: MqttConfig,
    http: HttpConfig,
    flow: FlowConfig,
    log: LogConfig,
    kafka: IndexMap<String, ClusterConfig>,
    sources: IndexMap<String, SourceConfig>,
    store: StoreConfig,
    workers: WorkersConfig,
    streams: IndexMap<String, StreamConfig>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [workers] section")]
pub struct WorkersConfig {
    #[serde(deserialize_with = "values::count")]
    pub max: usize,
}

/// A value that parses but cannot work. It is shown at the line of `key`, or of as much of `key` as the file has.
pub struct Invalid {
    key: Vec<String>,
    message: String,
}

impl Invalid {
    pub fn at(key: &[&str], message: impl Into<String>) -> Self {
        Self { key: key.iter().map(|&part| part.to_owned()).collect(), message: message.into() }
    }
}

impl Config {
    /// Reads the named file, which must exist, or else `ropeway.toml` if it does.
    pub fn load(named: Option<&Path>) -> Result<Self, Usage> {
        let path = named.unwrap_or(Path::new(DEFAULT_PATH));
        match fs::read_to_string(path) {
            Ok(text) => Self::parse(&text, Some(path)),
            Err(error) if error.kind() == io::ErrorKind::NotFound && named.is_none() => Self::parse("", None),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                Err(Usage(format!("{} is not UTF-8 text; save it with that encoding", path.display())))
            }
            Err(error) => Err(Usage(format!("cannot read the config {}: {error}", path.display()))),
        }
    }

    pub fn parse(text: &str, path: Option<&Path>) -> Result<Self, Usage> {
        let source = Source::parse(text, path.unwrap_or(Path::new(DEFAULT_PATH)))?;
        source.deserialize::<File>()?.into_config(path).map_err(|invalid| source.explain(&invalid))
    }

    /// Where the settings came from, for a person.
    pub fn origin(&self) -> String {
        self.path
            .as_ref()
            .map_or_else(|| format!("defaults (no {DEFAULT_PATH} here)"), |path| path.display().to_string())
    }

    pub fn stream_names(&self) -> Vec<String> {
        self.streams.names().map(str::to_owned).collect()
    }
}

impl File {
    fn into_config(self, path: Option<&Path>) -> Result<Config, Invalid> {
        let Self { data_dir, ignore, mut mqtt, http, flow, log, kafka, sources, mut store, workers, streams } = self;
        mqtt.validate()?;
        mqtt.locate_files(path);
        http.validate()?;
        flow.validate(mqtt.max_packet_size)?;
        log.validate()?;
        let clusters = Clusters::new(kafka, path)?;
        let mirrors = sources::resolve(sources, &clusters, &log, &flow)?;
        let kafka_log = log.on_kafka(&clusters, &mirrors, mqtt.max_packet_size)?;
        store.resolve(&streams)?;
        workers.validate()?;
        let streams = Streams::compile(&streams, &ignore).map_err(|error| {
            let key: Vec<&str> = ["streams", &error.stream].into_iter().chain(error.key.split('.')).collect();
            Invalid::at(&key, format!("stream `{}`: {}", error.stream, error.message))
        })?;
        let data_dir = resolve_data_dir(data_dir.as_deref().unwrap_or(Path::new("ropeway-data")), path)?;
        let (path, streams) = (path.map(Path::to_owned), Arc::new(streams));
        Ok(Config { path, data_dir, mqtt, http, flow, log, kafka_log, mirrors, store, workers, streams })
    }
}

/// Relative to the config file, so that every command finds the same data wherever it is typed.
fn resolve_data_dir(dir: &Path, config: Option<&Path>) -> Result<PathBuf, Invalid> {
    let invalid = |message: String| Invalid::at(&["data_dir"], message);
    if dir.as_os_str().is_empty() {
        return Err(invalid("data_dir is empty; name a directory or remove the key".into()));
    }
    if dir.starts_with("~") {
        return Err(invalid("`~` is not expanded here; write `${HOME}`".into()));
    }
    let base = config.and_then(Path::parent).unwrap_or(Path::new(""));
    std::path::absolute(base.join(dir)).map_err(|error| invalid(format!("cannot locate data_dir: {error}")))
}

impl WorkersConfig {
    fn validate(&self) -> Result<(), Invalid> {
        if self.max > MAX_WORKERS {
            return Err(Invalid::at(&["workers", "max"], format!("there can be at most {MAX_WORKERS} workers")));
        }
        Ok(())
    }
}

impl Default for WorkersConfig {
    fn default() -> Self {
        Self { max: std::thread::available_parallelism().map_or(1, NonZeroUsize::get).min(MAX_WORKERS) }
    }
}
