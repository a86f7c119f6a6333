//! `ropeway run`.

use anyhow::Result;
use tracing::{info, level_filters::LevelFilter};

use crate::{
    config::Config,
    output,
    service::{self, Role, Service},
};

#[derive(clap::Args)]
pub struct Run {
    /// Run one half of an instance
    #[arg(long, value_name = "HALF")]
    only: Option<Role>,
}

impl Run {
    pub async fn execute(self, config: &Config) -> Result<()> {
        output::start_logging(LevelFilter::INFO);
        let stop = service::stop_signal()?;
        let (version, streams) = (env!("CARGO_PKG_VERSION"), config.stream_names().join(", "));
        info!("ropeway {version} with {}; streams: {streams}", config.origin());
        // Recovering a log or reaching a service can take long, and a signal must be obeyed then too.
        let Some(service) = stop.run_until_cancelled(Service::start(config, self.only)).await.transpose()? else {
            return Ok(());
        };
        stop.cancelled().await;
        service.stop().await;
        Ok(())
    }
}
