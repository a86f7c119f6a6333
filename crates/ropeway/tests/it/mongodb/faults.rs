//! Every acknowledged message is stored once and in order, in both layouts, whatever happens to ropeway or MongoDB.

use anyhow::Result;
use ropeway_core::status::AlarmKind;
use ropeway_testkit::{
    instance::{Instance, wait_until},
    ledger::{self, Ledger},
    mongodb::{Client, Fault, Mongo, Proxy, doc},
};

use super::{LAYOUTS, config};
use crate::support::{BINARY, assert_mentions};

/// Enough for several batches, and little enough for a debug build to store and query in a moment.
const BURST: usize = 1000;

#[test]
#[ignore = "needs MongoDB: run cargo xtask test"]
fn fifty_kills_lose_and_repeat_nothing_in_time_series() -> Result<()> {
    survives_kills(&Mongo::standalone()?, "timeseries", 50)
}

#[test]
#[ignore = "needs MongoDB: run cargo xtask test"]
fn fifty_kills_lose_and_repeat_nothing_in_documents() -> Result<()> {
    survives_kills(&Mongo::standalone()?, "documents", 50)
}

/// Scenario 15.
#[test]
#[ignore = "needs MongoDB: run cargo xtask test"]
fn a_killed_server_is_named_and_caught_up_with() -> Result<()> {
    let mut mongo = Mongo::standalone()?;
    for layout in LAYOUTS {
        let mut run = Run::start(&mongo.url(layout), layout)?;
        run.under_load(|| {
            mongo.servers[0].process.kill();
            Ok(())
        })?;
        // Starting must not need the server either.
        run.instance.restart()?;
        run.burst()?;
        let status = run.instance.wait_for("the outage", |status| !status.alarms.is_empty())?;
        assert_eq!(status.alarms[0].kind, AlarmKind::StoreUnavailable);
        assert_mentions(&status.alarms[0].message, &["MongoDB", &mongo.servers[0].address.to_string()]);
        mongo.servers[0].restart()?;
        run.settle()?;

        run.under_load(|| mongo.servers[0].restart())?;
        run.verify()?;
    }
    Ok(())
}

#[test]
#[ignore = "needs MongoDB: run cargo xtask test"]
fn a_primary_that_steps_down_costs_nothing() -> Result<()> {
    let mongo = Mongo::replica_set()?;
    for layout in LAYOUTS {
        let mut run = Run::start(&mongo.url(layout), layout)?;
        for _ in 0..2 {
            run.under_load(|| mongo.step_down())?;
        }
        run.verify()?;
    }
    Ok(())
}

#[test]
#[ignore = "needs MongoDB: run cargo xtask test"]
fn lost_replies_late_writes_and_crashes_at_the_worst_moments_cost_nothing() -> Result<()> {
    let mongo = Mongo::standalone()?;
    LAYOUTS.into_iter().try_for_each(|layout| survives_spoiled_commands(&mongo, layout))
}

#[test]
#[ignore = "needs MongoDB: run cargo xtask test"]
fn a_two_shard_cluster_spreads_the_load_and_holds_the_same() -> Result<()> {
    let mut mongo = Mongo::sharded()?;
    for layout in LAYOUTS {
        survives_spoiled_commands(&mongo, layout)?;
        survives_kills(&mongo, layout, 5)?;

        let database = format!("{layout}_shards");
        let mut run = Run::start(&mongo.url(&database), layout)?;
        run.under_load(|| mongo.shards[0].restart())?;
        run.verify()?;
        for shard in &mongo.shards {
            let mut client = Client::connect(shard.address, &database)?;
            let prefix = if layout == "timeseries" { "system.buckets.ledger_" } else { "ledger_" };
            let periods = client.collections(prefix)?;
            assert!(!periods.is_empty() && client.count(&periods[0].0)? > 0, "a shard holds no readings");
        }
    }
    Ok(())
}

fn survives_kills(mongo: &Mongo, layout: &str, kills: usize) -> Result<()> {
    // Periods roll throughout, so that some kills land in a roll.
    let settings = format!("max_readings = 20000\n{}", ledger::STREAM);
    let mut instance = Instance::start(BINARY, &config(&mongo.url(&format!("{layout}_kills")), layout, &settings))?;
    ledger::survive_kills(&mut instance, kills, 2027)
}

fn survives_spoiled_commands(mongo: &Mongo, layout: &str) -> Result<()> {
    let proxy = Proxy::start(mongo.servers[0].address)?;
    let url = proxy.url(layout);
    let mut client = mongo.client(layout)?;
    let mut run = Run::start(&url, layout)?;

    println!("{layout}: a reply lost after the server applied the write");
    for (command, target) in [("insert", "ledger_"), ("update", "ropeway.checkpoints")] {
        run.spoil(&proxy, Fault::LoseReply, command, target)?;
        run.settle()?;
    }
    run.verify()?;

    println!("{layout}: a write delivered after its batch was undone and stored again");
    run.spoil(&proxy, Fault::Delay, "insert", "ledger_")?;
    run.settle()?;
    let stored = run.instance.count("ledger")?;
    assert!(proxy.deliver_late()? > 0);
    wait_until("the late copies to go", || Ok((run.instance.count("ledger")? == stored).then_some(())))?;
    run.spoil(&proxy, Fault::Delay, "update", "ropeway.checkpoints")?;
    run.settle()?;
    assert_eq!(proxy.deliver_late()?, 0, "a stale checkpoint was saved");
    run.verify()?;

    println!("{layout}: a crash during a roll");
    let create = if layout == "timeseries" { "create" } else { "createIndexes" };
    let is_sharded = !mongo.shards.is_empty();
    let last_step = if is_sharded { ("shardCollection", layout) } else { ("collMod", "ledger") };
    for (command, target) in [("insert", "ropeway.periods"), (create, "ledger_"), last_step] {
        run.reconfigure(&config(&url, layout, &format!("max_readings = 1\n{}", ledger::STREAM)))?;
        run.spoil(&proxy, Fault::HangAfter, command, target)?;
        run.reconfigure(&config(&url, layout, ledger::STREAM))?;
        run.settle()?;
    }
    run.verify()?;

    // Scenario 14.
    println!("{layout}: a crash in the middle of a batch, then another layout, period and decoding");
    run.spoil(&proxy, Fault::HangAfter, "insert", "ledger_")?;
    let other = LAYOUTS.into_iter().find(|&other| other != layout).expect("there are two");
    let stream = format!("{}period = \"day\"\ncollection = \"moved\"\nflatten = false", ledger::STREAM);
    run.reconfigure(&config(&url, other, &stream))?;
    run.verify()?;
    assert!(!client.collections("moved_")?.is_empty());

    // Any other client sees the same, and every collection is one that the view spans.
    let stored = run.instance.count("ledger")? as usize;
    wait_until("the view to be whole", || Ok((client.count("ledger")? == stored).then_some(())))?;
    let periods = [client.collections("ledger_")?, client.collections("moved_")?].concat();
    assert_eq!(periods.iter().map(|(name, _)| client.count(name)).sum::<Result<usize>>()?, stored);
    let distinct = [doc! { "$group": { "_id": ["$client", "$number"] } }];
    assert_eq!(client.aggregate("ledger", &distinct)?.len(), stored);
    Ok(())
}

struct Run {
    instance: Instance,
    ledger: Ledger,
}

impl Run {
    /// Returns once some readings are stored.
    fn start(url: &str, layout: &str) -> Result<Self> {
        let instance = Instance::start(BINARY, &config(url, layout, ledger::STREAM))?;
        let mut run = Self { instance, ledger: Ledger::default() };
        run.burst()?;
        run.settle()?;
        Ok(run)
    }

    fn burst(&mut self) -> Result<()> {
        let load = self.ledger.start(self.instance.mqtt);
        load.wait_acknowledged(BURST)?;
        self.ledger.record(load)
    }

    /// Does something while the store is at work on a backlog, and sends more afterwards.
    fn under_load(&mut self, fault: impl FnOnce() -> Result<()>) -> Result<()> {
        let before = self.instance.status()?.stored;
        let load = self.ledger.start(self.instance.mqtt);
        self.instance
            .wait_for("the store to be busy", |status| status.stored > before && status.backlog.messages > 0)?;
        // The load is flat out, and would bury a debug build if it went on through an election.
        self.ledger.record(load)?;
        fault()?;
        self.burst()
    }

    fn spoil(&mut self, proxy: &Proxy, fault: Fault, command: &str, target: &str) -> Result<()> {
        proxy.arm(fault, command, target);
        self.burst()?;
        proxy.wait_struck()
    }

    /// kill -9, and a start with another config.
    fn reconfigure(&mut self, config: &str) -> Result<()> {
        self.instance.configure(config)?;
        self.instance.restart()
    }

    fn settle(&self) -> Result<()> {
        self.instance.wait_for("all to clear", |status| status.backlog.messages == 0 && status.alarms.is_empty())?;
        Ok(())
    }

    fn verify(&self) -> Result<()> {
        self.settle()?;
        self.ledger.verify(&self.instance)
    }
}
