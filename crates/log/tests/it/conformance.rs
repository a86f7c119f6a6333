use std::sync::Arc;

use ropeway_core::{log::Log, status::Monitor};
use ropeway_log::{EmbeddedLog, LogOptions};
use ropeway_testkit::log_conformance::{self, Site};

use crate::rig::{MIB, Rig};

impl Site for Rig {
    async fn open(&self, readers: Vec<String>, monitor: Arc<Monitor>) -> Arc<dyn Log> {
        EmbeddedLog::open(LogOptions { readers, ..self.options.clone() }, monitor).unwrap()
    }
}

#[tokio::test]
async fn the_embedded_log_conforms() {
    log_conformance::run(async || Rig::new(2 * MIB)).await;
}
