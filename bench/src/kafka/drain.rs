//! One backlog, drained by ropeway and then by each baseline.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, ensure};
use ropeway_testkit::mongodb::{Mongo, bson::spec::ElementType, doc};

use super::{
    baseline::Baseline,
    meter::Usage,
    site::{DATABASE, PARTITIONS, STREAM, Site},
};
use crate::report::Report;

const TARGET_SPEED: f64 = 3.0;
const TARGET_MEMORY: f64 = 0.25;

pub fn run(site: &Site, report: &Report, baselines: &[Baseline], limit: Option<Duration>) -> Result<()> {
    let topic = site.backlog(PARTITIONS)?;
    let mut deployment = site.deploy(&[&topic], &Site::standard_stream())?;
    let ours = site.drain(&mut deployment)?;
    report.figure("ropeway", ours.to_string());
    let our_fields = stored_fields(&deployment.mongo)?;
    drop(deployment);

    let mut usages: Vec<Usage> = Vec::new();
    for baseline in baselines {
        let mongo = site.start_mongodb()?;
        let (usage, stored) = baseline.drain(site, &topic, &mongo, limit)?;
        let fields = stored_fields(&mongo)?;
        ensure!(fields == our_fields, "{} stored {fields:?}, and ropeway {our_fields:?}", baseline.title());
        let note = if stored < site.records { format!("; stopped at {stored} records") } else { String::new() };
        report.figure(&baseline.title(), format!("{usage}{note}"));
        usages.push(usage);
    }
    if let Some(best) = usages.iter().max_by(|a, b| a.per_second().total_cmp(&b.per_second())) {
        report.ratio("Against the fastest baseline", ours.per_second(), Some(best.per_second()), TARGET_SPEED);
        let share = ours.peak_bytes as f64 / best.peak_bytes as f64;
        let target = format!("at most {TARGET_MEMORY}×");
        report.judged("Peak memory against that baseline's", format!("{share:.2}×"), target, share <= TARGET_MEMORY);
    }
    Ok(())
}

/// The names and types in one stored document.
fn stored_fields(mongo: &Mongo) -> Result<BTreeMap<String, ElementType>> {
    let sample = mongo.client(DATABASE)?.aggregate(STREAM, &[doc! { "$limit": 1 }])?.pop();
    Ok(sample.context("nothing is stored")?.into_iter().map(|(name, value)| (name, value.element_type())).collect())
}
