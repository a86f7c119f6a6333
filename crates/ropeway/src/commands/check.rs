//! `ropeway check`.

use anyhow::{Context, Result};

use crate::{config::Config, output::print, wiring};

pub async fn execute(config: &Config) -> Result<()> {
    wiring::log::refuse_unshared_store(config)?;
    wiring::security::policy(config)?;
    wiring::security::tls(config)?;
    print(format_args!("config   {}", config.origin()))?;
    print(format_args!("mqtt     {}", config.mqtt.listen))?;
    if let Some(tls) = &config.mqtt.tls {
        print(format_args!("tls      {}", tls.listen))?;
    }
    print(format_args!("http     {}", config.http.listen))?;
    print(format_args!("memory   up to {}", config.flow.memory_limit()))?;
    print(format_args!("streams  {}", config.stream_names().join(", ")))?;
    print(format_args!("log      {}", wiring::log::probe(config).await.context("the log cannot be used")?))?;
    for mirror in &config.mirrors {
        let found = wiring::kafka::probe_mirror(config, &mirror.options).await.context("a source cannot be used")?;
        print(format_args!("source   {found}"))?;
    }
    print(format_args!("store    {}", wiring::store::probe(config).await.context("the store cannot be used")?))?;
    print("ok")
}
