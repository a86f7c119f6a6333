//! Copies one slice into the log.

use std::{sync::Arc, time::Duration};

use ropeway_core::{
    Attribute, Attributes, Credit, Offset, Origin, Protocol, Record, RecordIter, Records,
    log::{Intake, LogError, Receipt, Slice},
    status::AlarmKind,
};

use crate::{
    Rename, check_name,
    ledger::{Ledger, Scope},
    writer::{Route, Writer},
};

const RETRY_PAUSE: Duration = Duration::from_secs(2);

pub struct Copier {
    pub name: String,
    pub to: Rename,
    pub source: Arc<Ledger>,
    pub sink: Sink,
}

pub enum Sink {
    Kafka(Writer, Arc<Ledger>),
    Other(Arc<dyn Intake>),
}

impl Drop for Copier {
    fn drop(&mut self) {
        self.source.stop();
    }
}

impl Copier {
    /// Returns once the log has the whole slice, or with `false` once it is closed.
    pub async fn copy(&self, slice: &Slice) -> bool {
        let (topic, number, topic_id, cluster_id) = crate::ledger::parts(&slice.partition);
        let partitions = self.source.catalog().topics.get(topic).map_or(0, Vec::len).max(number as usize + 1);
        let to = self.to.apply(self.source.scope.cluster.name(), topic);
        let route = Route { topic: to.into(), partitions, partition: Some(number) };
        let hop = format!("{}@{cluster_id}/", self.name);
        let producer = format!("{hop}{topic_id}/{number}");
        let mut outage = self.source.outage(&format!("{topic}-{number}"));

        let mut rest = RecordIter(&slice.records);
        let mut at_most = usize::MAX;
        while let Some(first) = rest.clone().next() {
            self.source.scope.monitor.gate.pass().await;
            let mut after = rest.clone();
            let outcome = match self.obstacle(&route, cluster_id).await {
                Some(obstacle) => Err(LogError::Failed(obstacle)),
                None => self.append(&route, self.rewrite(after.by_ref().take(at_most), &route, &hop, &producer)).await,
            };
            let tried = rest.clone().take(at_most).count();
            match outcome {
                Ok(()) => (rest, at_most) = (after, at_most.saturating_mul(2)),
                Err(LogError::Closed) => return false,
                // Halving lets everything before a refused record through, and finds that record.
                Err(LogError::Failed(_)) if tried > 1 => at_most = tried / 2,
                Err(LogError::Failed(reason)) => {
                    let Offset(offset) = first.offset;
                    outage.raise(format!("{topic}-{number} waits at offset {offset}: {reason}"));
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
        }
        true
    }

    /// Why nothing may be copied along `route`, if so. Two lists of brokers can turn out to be one cluster.
    async fn obstacle(&self, route: &Route, cluster_id: &str) -> Option<String> {
        let Sink::Kafka(_, log) = &self.sink else { return None };
        while log.catalog().cluster_id.is_empty() && !log.is_closing() {
            tokio::time::sleep(RETRY_PAUSE / 20).await;
        }
        let Scope { cluster, foreign, .. } = &self.source.scope;
        let looped = (log.catalog().cluster_id == cluster_id).then(|| self.to.refuse_loop(cluster.name(), foreign));
        looped.unwrap_or(Ok(())).and(check_name(&route.topic)).err().map(|error| error.0)
    }

    /// Gives each record its new topic and its origin. One that a mirror wrote keeps that origin under this `hop`, so
    /// that a repeat is still known for one, and so that the clusters it has been through can be seen.
    fn rewrite<'a>(
        &self,
        records: impl Iterator<Item = Record<'a>>,
        route: &Route,
        hop: &str,
        producer: &str,
    ) -> Records {
        let home = match &self.sink {
            Sink::Kafka(_, log) => Some(format!("@{}/", log.catalog().cluster_id)),
            Sink::Other(_) => None,
        };
        let (mut copies, mut attributes, mut chain) = (Records::default(), Vec::new(), String::from(hop));
        let mut has_looped = false;
        let (mut epoch, mut in_epoch) = (0, format!("{producer}/0"));
        for record in records {
            attributes.clear();
            // A partition that is cut back uses offsets again, under a new leader. Those records are not repeats.
            let written_in = record.attributes.leader_epoch();
            if written_in != epoch {
                (epoch, in_epoch) = (written_in, format!("{producer}/{written_in}"));
            }
            let mut origin = Origin { producer: &in_epoch, sequence: record.offset.0 };
            if let Some(earlier) = record.attributes.origin() {
                if home.as_ref().is_some_and(|home| earlier.producer.contains(home)) {
                    has_looped = true;
                    continue;
                }
                chain.replace_range(hop.len().., earlier.producer);
                origin = Origin { producer: &chain, sequence: earlier.sequence };
            }
            let kept = record
                .attributes
                .filter(|attribute| !matches!(attribute, Attribute::Origin(_) | Attribute::LeaderEpoch(_)));
            kept.for_each(|attribute| attribute.encode(&mut attributes));
            Attribute::Origin(origin).encode(&mut attributes);
            let topic = if record.protocol == Protocol::Kafka { route.topic.as_bytes() } else { record.topic };
            copies.push(&Record { topic, attributes: Attributes(&attributes), ..record });
        }
        if has_looped {
            let message = format!(
                "this is a loop: records that were mirrored from the log's own cluster are not copied back to {}; \
                 leave their topic out of `topics`",
                route.topic
            );
            let subject = format!("source {}: loop", self.name);
            self.source.scope.monitor.raise(AlarmKind::SourceUnavailable, &subject, message);
        }
        copies
    }

    /// The slice holds the credit.
    fn append(&self, route: &Route, records: Records) -> Receipt {
        match &self.sink {
            _ if records.is_empty() => {
                let (confirm, receipt) = Receipt::pending();
                let _ = confirm.send(Ok(()));
                receipt
            }
            Sink::Kafka(writer, _) => writer.append(route.clone(), records, Credit::default()),
            Sink::Other(intake) => intake.append(records, Credit::default()),
        }
    }
}
