//! What the server takes when the client costs nothing: ropeway's exact documents, encoded beforehand, from two
//! writers, unordered and journaled.

use std::{sync::Mutex, thread, time::Instant};

use anyhow::{Context, Result, ensure};
use ropeway_mqtt::load::{Load, Message, STANDARD_DEVICES};
use ropeway_testkit::mongodb::{
    Bson, Client, Document, Mongo,
    bson::{DateTime, RawBsonRef, RawDocumentBuf, oid::ObjectId, raw::CStr, rawdoc},
    doc,
};

use super::{DATABASE, STREAM, Settings};
use crate::Setup;

const WRITERS: usize = 2;
const BATCH: usize = 5000;
const RUN: usize = 100;
/// Where a document's id is: after its length, and the id's type and name.
const ID_BYTES: std::ops::Range<usize> = 9..21;

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    /// An ordinary collection with an index on device and time, in arrival order.
    Usual,
    DocumentRuns,
    TimeseriesRuns,
}

/// The standard load, in arrival order.
pub struct Documents {
    bytes: Vec<u8>,
    /// Where each starts, then where the last ends.
    starts: Vec<usize>,
}

impl Documents {
    pub fn encode(readings: u64) -> Result<Self> {
        let mut generator = Load::ending_now(STANDARD_DEVICES, readings).generator();
        let mut documents = Self { bytes: Vec::new(), starts: vec![0] };
        for _ in 0..readings {
            let document = encode(generator.next_message()).context("not the standard load")?;
            documents.bytes.extend_from_slice(document.as_bytes());
            documents.starts.push(documents.bytes.len());
        }
        Ok(documents)
    }

    /// Whether they have the same names and types as `stored`.
    pub fn resemble(&self, stored: &Document) -> bool {
        Document::from_reader(self.get(0)).is_ok_and(|ours| {
            let is_alike = |(name, value): (&String, &Bson)| {
                stored.get(name).is_some_and(|stored| stored.element_type() == value.element_type())
            };
            ours.len() == stored.len() && ours.iter().all(is_alike)
        })
    }

    /// Readings a second.
    pub fn ceiling(&self, setup: &Setup, shape: Shape) -> Result<f64> {
        let batches = self.batches(if shape == Shape::Usual { 1 } else { RUN });
        let mongo = Mongo::standalone_in(&setup.dir, Settings::DEFAULT.cache_gb)?;
        let mut client = mongo.client(DATABASE)?;
        let index = |order: i32| doc! { "name": "device", "key": { "device": 1, "time": order } };
        if shape == Shape::TimeseriesRuns {
            // As ropeway sets it up, which is faster than with the default index.
            let timeseries = doc! { "timeField": "time", "metaField": "device", "granularity": "minutes" };
            client.run(doc! { "create": STREAM, "timeseries": timeseries })?;
            client.run(doc! { "dropIndexes": STREAM, "index": "*" })?;
            client.run(doc! { "createIndexes": STREAM, "indexes": [index(-1)] })?;
        } else {
            client.run(doc! { "createIndexes": STREAM, "indexes": [index(1)] })?;
        }

        let (queue, address) = (Mutex::new(batches.iter()), mongo.servers[0].address);
        let next = || queue.lock().expect("no writer panics").next();
        let write = || -> Result<()> {
            let mut client = Client::connect(address, DATABASE)?;
            std::iter::from_fn(next).try_for_each(|batch| client.insert_encoded(STREAM, batch))
        };
        let started = Instant::now();
        thread::scope(|scope| {
            let writers = [(); WRITERS].map(|()| scope.spawn(write));
            writers.into_iter().try_for_each(|writer| writer.join().expect("no writer panics"))
        })?;
        let elapsed = started.elapsed();
        let count = client.count(STREAM)?;
        ensure!(count == self.len(), "inserted {} documents, and the server counts {count}", self.len());
        Ok(count as f64 / elapsed.as_secs_f64())
    }

    /// `run` readings of each device in turn, with ids that rise in the order of insertion, as suits the server best.
    fn batches(&self, run: usize) -> Vec<Vec<u8>> {
        let devices = STANDARD_DEVICES as usize;
        let firsts = (0..self.len()).step_by(devices * run).flat_map(|block| block..block + devices);
        let order = firsts.flat_map(|first| (first..self.len()).step_by(devices).take(run));
        let mut batches = vec![Vec::new(); self.len().div_ceil(BATCH)];
        for (position, index) in order.enumerate() {
            let batch = &mut batches[position / BATCH];
            let start = batch.len();
            batch.extend_from_slice(self.get(index));
            batch[start..][ID_BYTES][4..].copy_from_slice(&(position as u64).to_be_bytes());
        }
        batches
    }

    fn get(&self, index: usize) -> &[u8] {
        &self.bytes[self.starts[index]..self.starts[index + 1]]
    }

    fn len(&self) -> usize {
        self.starts.len() - 1
    }
}

/// The load's JSON is flat and holds only numbers, the time first.
fn encode(Message { topic, payload }: Message<'_>) -> Option<RawDocumentBuf> {
    let (line, device) = topic.split_once('/')?.1.split_once('/')?;
    let members = str::from_utf8(payload).ok()?.trim_matches(['{', '}']).split(',');
    let mut members = members.filter_map(|member| member.split_once(':'));
    let time = DateTime::from_millis(members.next()?.1.parse().ok()?);
    let mut document = rawdoc! { "_id": ObjectId::from_bytes([0; 12]), "time": time, "device": device, "line": line };
    for (name, number) in members {
        let value = number.parse().map(RawBsonRef::Int32).or_else(|_| number.parse().map(RawBsonRef::Double)).ok()?;
        document.append(<&CStr>::try_from(name.trim_matches('"')).ok()?, value);
    }
    Some(document)
}
