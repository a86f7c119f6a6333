//! The log on a Kafka cluster.

use std::sync::Arc;

use async_trait::async_trait;
use ropeway_core::{
    log::{Backlog, Event, Intake, Log, LogError, ReadOptions, Reader, STORE_READER},
    status::{AlarmKind, Monitor},
};
use tokio::sync::mpsc;

use crate::{
    Cluster, Error, Result, Start, TopicPattern,
    ledger::{Ledger, Scope},
    reader::{KafkaReader, Plan},
    survey,
    worker::Workers,
    writer::{Route, Routed, Writer, WriterOptions},
};

#[derive(Clone, Debug)]
pub struct KafkaLogOptions {
    pub cluster: Cluster,
    /// The topic for every source but the mirrors.
    pub topic: String,
    /// How many partitions to create it with.
    pub partitions: usize,
    pub max_size: u64,
    /// The largest message that a source lets in.
    pub max_message_bytes: usize,
    pub mirrored: Vec<MirroredTopics>,
    /// Existing topics, read in place and never trimmed.
    pub read: Vec<TopicPattern>,
    pub start: Start,
    /// The store's consumer group. Another reader's is `GROUP.READER`.
    pub group: String,
    pub readers: Vec<String>,
}

/// The topics that one mirror writes, whether or not it runs in this process.
#[derive(Clone, Debug)]
pub struct MirroredTopics {
    pub source: String,
    pub topics: Vec<TopicPattern>,
    pub max_size: u64,
}

pub struct KafkaLog {
    options: KafkaLogOptions,
    ledger: Arc<Ledger>,
    intake: Arc<Routed>,
    workers: Workers,
    survey: Workers,
}

impl KafkaLog {
    /// Does not wait for the cluster: an outage is an alarm, and is retried for ever.
    pub fn open(options: KafkaLogOptions, monitor: Arc<Monitor>) -> Result<Arc<Self>> {
        let group = |reader: &String| match &**reader {
            STORE_READER => options.group.clone(),
            _ => format!("{}.{reader}", options.group),
        };
        let ledger = Ledger::new(Scope {
            cluster: options.cluster.clone(),
            managed: options.managed()?,
            foreign: options.read.clone(),
            start: options.start.clone(),
            groups: options.readers.iter().map(group).collect(),
            monitor,
            alarm: (AlarmKind::LogUnavailable, "log".into()),
        })?;
        let route = Route { topic: (*options.topic).into(), partitions: options.partitions, partition: None };
        // A log that is there for other topics leaves no empty one on the cluster.
        let prepare = (options.read.is_empty() && options.mirrored.is_empty()).then(|| route.clone());
        let own = WriterOptions { prepare, ..options.writer("log", vec![options.topic.parse()?], options.max_size) };
        let workers = Workers::default();
        let intake = Arc::new(Routed(Writer::start(&ledger, own, &workers)?, route));
        let log = Arc::new(Self { options, ledger, intake, workers, survey: Workers::default() });
        survey::spawn(&log.ledger, &log.survey)?;
        Ok(log)
    }

    pub(crate) fn ledger(&self) -> &Arc<Ledger> {
        &self.ledger
    }

    pub(crate) fn mirror_writer(&self, source: &str) -> Result<Writer> {
        let mirrored = self.options.mirrored.iter().find(|mirrored| mirrored.source == source);
        let mirrored = mirrored.ok_or_else(|| Error(format!("the log was not opened with the source `{source}`")))?;
        let options = self.options.writer(&format!("source {source}"), mirrored.topics.clone(), mirrored.max_size);
        Writer::start(&self.ledger, options, &self.workers)
    }

    fn reader_index(&self, reader: &str) -> Option<usize> {
        self.options.readers.iter().position(|name| name == reader)
    }
}

impl KafkaLogOptions {
    /// Every topic that ropeway writes.
    pub(crate) fn managed(&self) -> Result<Vec<TopicPattern>> {
        let mirrored = self.mirrored.iter().flat_map(|mirrored| mirrored.topics.iter().cloned());
        Ok([self.topic.parse()?].into_iter().chain(mirrored).collect())
    }

    fn writer(&self, subject: &str, topics: Vec<TopicPattern>, max_size: u64) -> WriterOptions {
        let (max_message_bytes, readers) = (self.max_message_bytes, self.readers.clone());
        WriterOptions { subject: subject.to_owned(), topics, max_size, max_message_bytes, readers, prepare: None }
    }
}

#[async_trait]
impl Log for KafkaLog {
    fn intake(&self, _source: &str) -> Arc<dyn Intake> {
        self.intake.clone()
    }

    fn read(
        &self,
        options: ReadOptions,
        events: mpsc::UnboundedSender<Event>,
    ) -> std::result::Result<Arc<dyn Reader>, LogError> {
        if self.ledger.is_closing() {
            return Err(LogError::Closed);
        }
        let unknown = || LogError::Failed(format!("the log was not opened with the reader `{}`", options.reader));
        let reader = self.reader_index(&options.reader).ok_or_else(unknown)?;
        let plan = Plan { ledger: self.ledger.clone(), reader, resume_from_group: false, options };
        Ok(Arc::new(KafkaReader::start(plan, events, &self.workers).map_err(|error| LogError::Failed(error.0))?))
    }

    fn backlog(&self, reader: &str) -> Option<Backlog> {
        self.ledger.backlog(self.reader_index(reader)?)
    }

    async fn close(&self) {
        self.ledger.close();
        self.workers.finished().await;
        self.ledger.stop();
        self.survey.finished().await;
    }
}

impl Drop for KafkaLog {
    fn drop(&mut self) {
        self.ledger.stop();
    }
}
