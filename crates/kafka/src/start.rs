//! Where reading begins in a partition that has no checkpoint.

use std::{str::FromStr, sync::Arc};

use rdkafka::consumer::BaseConsumer;
use ropeway_core::Time;
use serde::Deserialize;

use crate::{
    Error, Result,
    admin::{Admin, Edge},
    cluster::Quiet,
    ledger::{Ledger, Track},
    reader::commit,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Start {
    #[default]
    Earliest,
    Latest,
    Time(Time),
    /// Where this consumer group stopped.
    Group(String),
}

impl FromStr for Start {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match (text, text.strip_prefix("group:")) {
            ("earliest", _) => Self::Earliest,
            ("latest", _) => Self::Latest,
            (_, Some(group)) if !group.is_empty() => Self::Group(group.to_owned()),
            _ => Self::Time(Time::saturating_from(text.parse::<jiff::Timestamp>().map_err(|_| {
                Error(format!("{text:?} is not \"earliest\", \"latest\", \"group:NAME\" or a time such as \"2027-01-04T06:30:00Z\""))
            })?)),
        })
    }
}

impl TryFrom<String> for Start {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// On a group's first start, turns `latest` or a time into group offsets for the partitions that exist. Those that
/// appear afterwards, even while no instance runs, have no such offset and are read whole.
pub fn pin(ledger: &Ledger, tracks: &[Arc<Track>]) -> Result<()> {
    let Ledger { scope, admin, .. } = ledger;
    let time = match scope.start {
        Start::Earliest | Start::Group(_) => return Ok(()),
        Start::Latest => None,
        Start::Time(time) => Some(time),
    };
    let foreign: Vec<_> = tracks.iter().filter(|track| !track.managed).cloned().collect();
    for group in &scope.groups {
        if foreign.is_empty() || admin.committed(group, tracks)?.iter().any(Option::is_some) {
            continue;
        }
        // The ends come first: a record written between the two questions is then not skipped.
        let mut offsets = all_offsets(admin, &foreign, Edge::End)?;
        if let Some(time) = time {
            let found = admin.offsets(&foreign, Edge::Time(time.millis()))?;
            // No offset means that no record is that late, provided that the partition is still answering.
            all_offsets(admin, &foreign, Edge::End)?;
            offsets.iter_mut().zip(found).for_each(|(offset, found)| *offset = found.unwrap_or(*offset));
        }
        let consumer: BaseConsumer<_> = scope.cluster.lone_consumer(group, &[]).create_with_context(Quiet)?;
        commit(&consumer, &foreign.iter().cloned().zip(offsets).collect::<Vec<_>>())?;
    }
    Ok(())
}

/// The first offset to read in each track. With `resume`, the group's own offsets are its checkpoints.
pub fn resolve(ledger: &Ledger, reader: usize, resume: bool, tracks: &[Arc<Track>]) -> Result<Vec<Option<u64>>> {
    let Ledger { scope, admin, .. } = ledger;
    let mut offsets = vec![None; tracks.len()];
    if resume || matches!(scope.start, Start::Latest | Start::Time(_)) {
        for (index, committed) in admin.committed(&scope.groups[reader], tracks)?.into_iter().enumerate() {
            let track = &tracks[index];
            // One without a note was set with Kafka's tools.
            let usable = committed.filter(|it| !track.managed && (it.note.is_empty() || *it.note == *track.topic_id));
            offsets[index] = usable.map(|committed| committed.offset);
        }
    }
    let open = |index: usize| offsets[index].is_none() && !tracks[index].managed;
    if let Start::Group(old) = &scope.start
        && (0..tracks.len()).any(open)
    {
        check_handover(ledger, old)?;
        for (index, committed) in admin.committed(old, tracks)?.into_iter().enumerate() {
            offsets[index] = offsets[index].or(committed.filter(|_| !tracks[index].managed).map(|it| it.offset));
        }
    }
    let lows = admin.offsets(tracks, Edge::Start)?;
    Ok(offsets.into_iter().zip(lows).map(|(offset, low)| offset.or(low)).collect())
}

fn check_handover(ledger: &Ledger, old: &str) -> Result<()> {
    let members = ledger.admin.members(old)?;
    if members > 0 {
        return Err(Error(format!(
            "waiting for the group {old} to stop: it still has {members} running, and starting now would repeat what they read"
        )));
    }
    // Kafka forgets an idle group's offsets after a week, so once the handover is made their absence means nothing.
    let tracks: Vec<_> = ledger.catalog().tracks().filter(|track| !track.managed).cloned().collect();
    for group in [old].into_iter().chain(ledger.scope.groups.iter().map(|group| &**group)) {
        if ledger.admin.committed(group, &tracks)?.iter().any(Option::is_some) {
            return Ok(());
        }
    }
    Err(Error(format!("the group {old} has no offsets in these topics: correct its name in `start`")))
}

fn all_offsets(admin: &Admin, tracks: &[Arc<Track>], edge: Edge) -> Result<Vec<u64>> {
    let offsets = tracks.iter().zip(admin.offsets(tracks, edge)?);
    offsets.map(|(track, offset)| offset.ok_or_else(|| Error(format!("{} does not answer", track.label())))).collect()
}
