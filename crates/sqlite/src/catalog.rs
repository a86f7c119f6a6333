//! `catalog.db`: checkpoints, the periods that ropeway created, and dead letters.

use std::path::{Path, PathBuf};

use ropeway_core::{
    BatchId, Id, Span, Time,
    log::Partition,
    store::{Checkpoint, DeadLetter, Period, PeriodNeed},
};
use rusqlite::{Connection, params};

use crate::connection::{Result, open_to_read, open_to_write};

const SCHEMA: &str = "
    CREATE TABLE checkpoints (
        slot INTEGER PRIMARY KEY, partition TEXT NOT NULL UNIQUE, number INTEGER NOT NULL, state TEXT NOT NULL
    );
    CREATE TABLE periods (
        name TEXT, stream TEXT, collection TEXT NOT NULL, start_ns INTEGER NOT NULL, end_ns INTEGER NOT NULL,
        PRIMARY KEY (name, stream)
    ) WITHOUT ROWID;
    CREATE TABLE dead_letters (
        id BLOB NOT NULL UNIQUE, arrival_ns INTEGER NOT NULL, topic TEXT NOT NULL, stream TEXT, reason TEXT NOT NULL,
        parts TEXT NOT NULL, attributes BLOB NOT NULL, payload BLOB NOT NULL
    );
    CREATE INDEX dead_letters_by_arrival ON dead_letters (arrival_ns, id)";

pub struct Catalog(Connection);

impl Catalog {
    pub fn path(dir: &Path) -> PathBuf {
        dir.join("catalog.db")
    }

    pub fn open_to_write(path: &Path) -> Result<Self> {
        open_to_write(path, SCHEMA).map(Self)
    }

    pub fn open_to_read(path: &Path) -> Result<Option<Self>> {
        Ok(open_to_read(path)?.map(Self))
    }

    pub fn checkpoints(&mut self, partitions: Vec<Partition>) -> Result<Vec<Checkpoint>> {
        self.for_each(partitions, |connection, partition| {
            connection
                .prepare_cached("INSERT OR IGNORE INTO checkpoints (partition, number, state) VALUES (?, 0, '')")?
                .execute([&*partition.0])?;
            let (slot, number, state) = connection
                .prepare_cached("SELECT slot, number, state FROM checkpoints WHERE partition = ?")?
                .query_row([&*partition.0], |row| <(u32, i64, String)>::try_from(row))?;
            Ok(Checkpoint { partition, slot, number: number as u64, state })
        })
    }

    pub fn advance(&mut self, checkpoints: Vec<Checkpoint>) -> Result<Vec<bool>> {
        self.for_each(checkpoints, |connection, Checkpoint { slot, number, state, .. }| {
            let sql = "UPDATE checkpoints SET number = ?2, state = ?3 WHERE slot = ?1 AND number = ?2 - 1";
            Ok(connection.prepare_cached(sql)?.execute(params![slot, number as i64, state])? == 1)
        })
    }

    /// Writes nothing for periods that are already listed.
    pub fn list_periods(&mut self, needs: Vec<PeriodNeed>) -> Result<Vec<String>> {
        self.for_each(needs, |connection, PeriodNeed { collection, span, .. }| {
            let name = collection.period_name(span.start);
            connection.prepare_cached("INSERT OR IGNORE INTO periods VALUES (?, ?, ?, ?, ?)")?.execute(params![
                name,
                &*collection.stream,
                &*collection.name,
                span.start.0,
                span.end.0
            ])?;
            Ok(name)
        })
    }

    pub fn forget_period(&self, name: &str) -> Result<()> {
        self.0.execute("DELETE FROM periods WHERE name = ?", [name])?;
        Ok(())
    }

    pub fn periods(&self) -> Result<Vec<Period>> {
        let sql = "SELECT name, collection, json_group_array(stream), start_ns, end_ns FROM periods GROUP BY name";
        (self.0.prepare(sql)?)
            .query_and_then([], |row| {
                let (name, collection, streams, start, end): (_, _, String, _, _) = row.try_into()?;
                let span = Span { start: Time(start), end: Time(end) };
                Ok(Period { name, collection, streams: serde_json::from_str(&streams)?, span })
            })?
            .collect()
    }

    pub fn add_dead_letters(&mut self, dead_letters: Vec<DeadLetter>) -> Result<()> {
        self.for_each(dead_letters, |connection, letter| {
            connection.prepare_cached("INSERT INTO dead_letters VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?.execute(params![
                letter.id.0,
                letter.arrival.0,
                letter.topic,
                letter.stream,
                letter.reason,
                serde_json::to_string(&letter.parts)?,
                &*letter.attributes,
                &*letter.payload,
            ])?;
            Ok(())
        })?;
        Ok(())
    }

    pub fn undo_dead_letters(&self, batch: BatchId) -> Result<()> {
        let ids = batch.ids();
        self.0.execute("DELETE FROM dead_letters WHERE id BETWEEN ? AND ?", [ids.start().0, ids.end().0])?;
        Ok(())
    }

    /// Stops when `take` returns false.
    pub fn dead_letters(&self, mut take: impl FnMut(DeadLetter) -> bool) -> Result<()> {
        let mut statement = self.0.prepare("SELECT * FROM dead_letters ORDER BY arrival_ns, id")?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            let (id, arrival, topic, stream, reason, parts, attributes, payload): (
                _,
                _,
                _,
                _,
                _,
                String,
                Vec<u8>,
                Vec<u8>,
            ) = row.try_into()?;
            let (id, arrival, parts) = (Id(id), Time(arrival), serde_json::from_str(&parts)?);
            let (attributes, payload) = (attributes.into(), payload.into());
            if !take(DeadLetter { id, arrival, topic, attributes, payload, stream, reason, parts }) {
                break;
            }
        }
        Ok(())
    }

    /// All in one transaction.
    fn for_each<I, O>(&mut self, items: Vec<I>, step: impl Fn(&Connection, I) -> Result<O>) -> Result<Vec<O>> {
        let transaction = self.0.transaction()?;
        let outcomes = items.into_iter().map(|item| step(&transaction, item)).collect::<Result<_>>()?;
        transaction.commit()?;
        Ok(outcomes)
    }
}
