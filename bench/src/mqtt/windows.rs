//! What the size of a window costs: a publisher's way of waiting for confirms, and a subscriber's prefetch.

use std::time::Instant;

use anyhow::{Result, ensure};
use ropeway_mqtt::{
    load::{Load, Message, STANDARD_DEVICES},
    publisher::Publisher,
};
use ropeway_testkit::instance::Instance;

use super::subscriber::Subscriber;
use crate::{
    Setup, block_on,
    report::{self, Table},
};

pub fn run(setup: &Setup) -> Result<()> {
    let table = Table::start("One publisher at QoS 1", &["Waits for confirms", "Messages", "Rate"]);
    for (title, window, is_batched, messages) in [
        ("After each message", 1, true, 10_000),
        ("After each batch of 100", 100, true, 500_000),
        ("Only with 1,000 outstanding", 1000, false, 2_000_000),
    ] {
        let instance = start(setup, "")?;
        let elapsed = block_on(async {
            let mut generator = Load::ending_now(STANDARD_DEVICES, messages).share(0, 1);
            let mut publisher = Publisher::connect(instance.mqtt, "confirms", window).await?;
            let started = Instant::now();
            for sent in 1..=messages {
                let Message { topic, payload } = generator.next_message();
                publisher.publish(topic, payload).await?;
                if is_batched && sent % u64::from(window) == 0 {
                    publisher.drain().await?;
                }
            }
            publisher.close().await.map(|()| started.elapsed())
        })?;
        table.row(&[title.into(), messages.to_string(), report::rate(messages as f64 / elapsed.as_secs_f64())]);
    }

    let table = Table::start("One subscriber at QoS 1, beside 8 × 1,000 publishers", &["Prefetch", "Messages", "Rate"]);
    for (prefetch, messages) in [(1, 60_000), (10, 400_000), (100, 2_000_000), (1000, 2_000_000)] {
        let instance = start(setup, &format!("[mqtt]\nprefetch = {prefetch}"))?;
        let subscriber = Subscriber::start(instance.mqtt, messages)?;
        let elapsed = block_on(Load::ending_now(STANDARD_DEVICES, messages).publish(instance.mqtt, 8, 1000, messages))?;
        let started = Instant::now() - elapsed;
        let (delivered, ended) = subscriber.finish()?;
        ensure!(delivered == messages, "{delivered} of {messages} messages were delivered");
        let rate = report::rate(messages as f64 / (ended - started).as_secs_f64());
        table.row(&[prefetch.to_string(), messages.to_string(), rate]);
    }
    Ok(())
}

fn start(setup: &Setup, config: &str) -> Result<Instance> {
    let mut instance = Instance::new_in(&setup.dir, &setup.ropeway, config)?;
    instance.run(&["--only", "intake"])?;
    Ok(instance)
}
