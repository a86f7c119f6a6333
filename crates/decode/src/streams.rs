//! All the streams of a config, and which of them takes a message.

use std::{collections::HashMap, ops::Range, sync::Arc, time::Duration};

use indexmap::IndexMap;
use ropeway_core::{DecoderFactory, Record};

use crate::{
    StreamConfig, TopicFilter,
    decoder::StreamDecoder,
    explain,
    router::Router,
    stream::{Invalid, Stream},
};

const DEFAULT_STREAM: &str = "telemetry";

#[derive(Debug)]
pub struct Streams {
    streams: IndexMap<String, Stream>,
    /// The `ignore` list, then each stream's filter.
    router: Router,
    ignored: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("streams.{stream}{}{key}: {message}", if key.is_empty() { "" } else { "." })]
pub struct StreamError {
    pub stream: String,
    /// A key of the stream's table; empty if the fault is in the stream's name.
    pub key: &'static str,
    pub message: String,
}

pub(crate) enum Route<'a> {
    Stream(&'a Stream),
    Ignored,
    Unmatched,
}

impl Streams {
    /// With no streams, every topic goes to `telemetry`.
    pub fn compile(configs: &IndexMap<String, StreamConfig>, ignore: &[TopicFilter]) -> Result<Self, StreamError> {
        if configs.is_empty() {
            return Self::compile(&IndexMap::from([(DEFAULT_STREAM.to_owned(), StreamConfig::default())]), ignore);
        }
        let mut streams = IndexMap::new();
        let mut lowercase_names = HashMap::new();
        for (index, (name, config)) in configs.iter().enumerate() {
            let error = |Invalid(key, message)| StreamError { stream: name.clone(), key, message };
            if let Some(twin) = lowercase_names.insert(name.to_lowercase(), name) {
                let message = format!("differs from `{twin}` only in case, which some file systems ignore");
                return Err(error(Invalid("", message)));
            }
            streams.insert(name.clone(), Stream::compile(index, name, config).map_err(error)?);
        }
        let filters = ignore.iter().chain(streams.values().map(|stream| &stream.filter)).cloned().collect();
        Ok(Self { streams, router: Router::new(filters), ignored: ignore.len() })
    }

    /// In the order of the config.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> + Clone {
        self.streams.keys().map(String::as_str)
    }

    /// How long each stream that has a `keep` keeps its readings.
    pub fn keep(&self) -> HashMap<String, Duration> {
        self.streams.iter().filter_map(|(name, stream)| Some((name.clone(), stream.keep?))).collect()
    }

    pub fn decoders(self: &Arc<Self>) -> DecoderFactory {
        let streams = Arc::clone(self);
        Arc::new(move || Box::new(StreamDecoder::new(Arc::clone(&streams))))
    }

    /// What someone trying `record` on `stream` should know: that its topic leads elsewhere, or that it has a
    /// timestamp which the stream leaves unused.
    pub fn explain(&self, stream: &str, record: &Record<'_>) -> Vec<String> {
        self.get(stream).map_or_else(Vec::new, |stream| explain::notes(self, stream, record))
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Stream> {
        self.streams.get(name)
    }

    #[inline]
    pub(crate) fn route(&self, topic: &str, captures: &mut Vec<Range<usize>>) -> Route<'_> {
        match self.router.route(topic, captures).map(|filter| filter.checked_sub(self.ignored)) {
            Some(Some(stream)) => Route::Stream(&self.streams[stream]),
            Some(None) => Route::Ignored,
            None => Route::Unmatched,
        }
    }
}
