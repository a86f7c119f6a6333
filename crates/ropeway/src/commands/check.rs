//! `ropeway check`.

use anyhow::{Context, Result};

use crate::{config::Config, output::print, wiring};

pub async fn execute(config: &Config) -> Result<()> {
    print(format_args!("config   {}", config.origin()))?;
    print(format_args!("mqtt     {}", config.mqtt.listen))?;
    print(format_args!("http     {}", config.http.listen))?;
    print(format_args!("streams  {}", config.stream_names().join(", ")))?;
    print(format_args!("log      {}", wiring::log::probe(config).await.context("the log cannot be used")?))?;
    print(format_args!("store    {}", wiring::store::probe(config).await.context("the store cannot be used")?))?;
    print("ok")
}
