//! What `ropeway check` finds out about a cluster. It changes nothing.

use foldhash::HashMap;

use crate::{Cluster, KafkaLogOptions, Result, Start, TopicPattern, admin::Admin};

/// Beyond this many topics, a warning of one kind says no more.
const WARNINGS_OF_A_KIND: usize = 3;

#[derive(Debug)]
pub struct Probe {
    pub cluster_id: String,
    pub summary: String,
    pub warnings: Vec<String>,
}

/// Looks at the topics to be `read`, and with `log` also at those to be written. Blocks for some seconds at most.
pub fn probe(cluster: &Cluster, read: &[TopicPattern], start: &Start, log: Option<&KafkaLogOptions>) -> Result<Probe> {
    let admin = Admin::new(cluster, log.map_or("ropeway", |log| &log.group))?;
    let metadata = admin.metadata()?;
    let written = log.map(KafkaLogOptions::managed).transpose()?.unwrap_or_default();
    let matching = |patterns: &[TopicPattern]| -> Vec<_> {
        metadata.topics().iter().filter(|topic| patterns.iter().any(|it| it.matches(topic.name()))).collect()
    };
    let mut warnings = Vec::new();
    if cluster.sends_password_in_clear() {
        warnings.push("SASL PLAIN without TLS sends the password in the clear; set `tls = true`".to_owned());
    }
    let unmatched = read.iter().filter(|&pattern| matching(std::slice::from_ref(pattern)).is_empty());
    warnings.extend(unmatched.map(|pattern| format!("no topic matches `{pattern}` yet")));
    if let Start::Group(old) = start
        && admin.members(old)? > 0
    {
        warnings.push(format!("the group {old} is still running; partitions with no checkpoint wait until it stops"));
    }

    let brokers = metadata.brokers().len();
    if log.is_some() && brokers < 3 {
        warnings.push(format!(
            "Kafka acknowledges before it syncs to disk, and relies on replicas: with {brokers} of the usual 3 brokers, \
             and so min.insync.replicas of 1, a power cut can lose acknowledged messages"
        ));
    }
    let ours = matching(&written);
    let settings = admin.settings(&ours.iter().map(|topic| topic.name()).collect::<Vec<_>>())?;
    let (mut thin, mut expiring, mut small) = (Vec::new(), Vec::new(), Vec::new());
    for (topic, settings) in ours.iter().zip(&settings) {
        let number = |key: &str| settings.get(key).and_then(|value| value.parse::<usize>().ok()).unwrap_or(0);
        let (name, in_sync, limit) = (topic.name(), number("min.insync.replicas"), number("max.message.bytes"));
        let replicas = topic.partitions().iter().map(|partition| partition.replicas().len()).min().unwrap_or(0);
        if replicas < 3 || in_sync < 2 {
            thin.push(format!(
                "the topic {name} has a replication factor of {replicas} and min.insync.replicas of {in_sync}; it takes \
                 3 and 2 for an acknowledged message to outlive a broker"
            ));
        }
        expiring.extend(retention_warning(name, settings));
        if let Some(log) = log.filter(|log| log.topic == name && limit < log.max_message_bytes + 1024) {
            let largest = log.max_message_bytes;
            small
                .push(format!("the topic {name} has max.message.bytes of {limit}, too few for a message of {largest}"));
        }
    }
    warnings.extend([thin, expiring, small].into_iter().flat_map(|kind| kind.into_iter().take(WARNINGS_OF_A_KIND)));

    let topics = matching(&[read, &written].concat());
    let partitions: usize = topics.iter().map(|topic| topic.partitions().len()).sum();
    let summary = format!("brokers: {brokers}, topics: {}, partitions: {partitions}", topics.len());
    Ok(Probe { cluster_id: admin.cluster_id()?, summary, warnings })
}

/// For a topic that ropeway writes but someone else created.
pub fn retention_warning(topic: &str, settings: &HashMap<String, String>) -> Option<String> {
    let wanted = [("retention.ms", "-1"), ("retention.bytes", "-1"), ("cleanup.policy", "delete")];
    let (key, value) = wanted.into_iter().find(|(key, value)| settings.get(*key).is_some_and(|set| set != value))?;
    Some(format!("Kafka may delete unread records from the topic {topic}: set its {key} to {value}"))
}
