use std::sync::Arc;

use ropeway_core::{log::Log, status::Monitor};
use ropeway_kafka::{KafkaLog, KafkaLogOptions};
use ropeway_testkit::log_conformance;

use crate::support::Site;

impl log_conformance::Site for Site {
    async fn open(&self, readers: Vec<String>, monitor: Arc<Monitor>) -> Arc<dyn Log> {
        KafkaLog::open(KafkaLogOptions { readers, ..self.options() }, monitor).unwrap()
    }
}

#[tokio::test]
#[ignore = "needs Kafka: run cargo xtask test"]
async fn the_kafka_log_keeps_every_promise_of_a_log() {
    log_conformance::run(async || Site::new().unwrap()).await;
}
