//! Just enough of MongoDB's wire protocol to run commands. It shares nothing with the driver under test, and costs a
//! benchmark next to nothing.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
};

use anyhow::{Context, Result, ensure};
use bson::{Bson, Document, RawDocument, doc};

use crate::instance::DEADLINE;

const OP_MSG: i32 = 2013;
/// The header, the flags and the first section's kind.
const BODY_START: usize = 21;

pub struct Client {
    socket: TcpStream,
    database: String,
}

impl Client {
    pub fn connect(address: SocketAddr, database: &str) -> Result<Self> {
        let socket = TcpStream::connect(address)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(DEADLINE))?;
        Ok(Self { socket, database: database.to_owned() })
    }

    /// Fails if the command or any of its statements does.
    pub fn run(&mut self, command: Document) -> Result<Document> {
        self.exchange(command, &[])
    }

    /// An unordered, majority, journaled insert of documents that are already encoded, end to end.
    pub fn insert_encoded(&mut self, collection: &str, documents: &[u8]) -> Result<()> {
        let command = doc! { "insert": collection, "ordered": false, "writeConcern": { "w": "majority", "j": true } };
        self.exchange(command, documents).map(drop)
    }

    /// Every document of a command that opens a cursor.
    pub fn list(&mut self, command: Document) -> Result<Vec<Document>> {
        let mut documents = Vec::new();
        let mut reply = self.run(command)?;
        loop {
            let cursor = reply.get_document("cursor")?;
            let batch = cursor.get_array("firstBatch").or_else(|_| cursor.get_array("nextBatch"))?;
            documents.extend(batch.iter().filter_map(Bson::as_document).cloned());
            let (_, collection) = cursor.get_str("ns")?.split_once('.').context("not a namespace")?;
            match cursor.get_i64("id")? {
                0 => return Ok(documents),
                id => reply = self.run(doc! { "getMore": id, "collection": collection })?,
            }
        }
    }

    pub fn find(&mut self, collection: &str, filter: Document) -> Result<Vec<Document>> {
        self.list(doc! { "find": collection, "filter": filter })
    }

    pub fn aggregate(&mut self, collection: &str, pipeline: &[Document]) -> Result<Vec<Document>> {
        self.list(doc! { "aggregate": collection, "pipeline": pipeline, "cursor": {} })
    }

    pub fn count(&mut self, collection: &str) -> Result<usize> {
        let counted = self.aggregate(collection, &[doc! { "$count": "n" }])?;
        Ok(counted.first().map_or(Ok(0), |count| count.get_i32("n"))? as usize)
    }

    /// The name and type (`collection`, `timeseries` or `view`) of everything whose name starts with `prefix`, sorted.
    pub fn collections(&mut self, prefix: &str) -> Result<Vec<(String, String)>> {
        let mut found = Vec::new();
        for collection in self.list(doc! { "listCollections": 1, "nameOnly": true })? {
            found.push((collection.get_str("name")?.to_owned(), collection.get_str("type")?.to_owned()));
        }
        found.retain(|(name, _)| name.starts_with(prefix));
        found.sort();
        Ok(found)
    }

    fn exchange(&mut self, mut command: Document, documents: &[u8]) -> Result<Document> {
        command.insert("$db", &self.database);
        let mut sections = [&[0][..], &command.to_vec()?].concat();
        if !documents.is_empty() {
            let name = b"documents\0";
            sections.push(1);
            sections.extend(((4 + name.len() + documents.len()) as i32).to_le_bytes());
            sections.extend(name);
        }
        let length = (BODY_START - 1 + sections.len() + documents.len()) as i32;
        let header = [length, 1, 0, OP_MSG, 0].map(i32::to_le_bytes);
        self.socket.write_all(&[header.as_flattened(), &sections].concat())?;
        self.socket.write_all(documents)?;

        let reply = Document::from_reader(&read_message(&mut self.socket)?[BODY_START..])?;
        let failed = ["errmsg", "writeErrors", "writeConcernError"].iter().any(|key| reply.contains_key(key));
        ensure!(!failed, "MongoDB answered {reply}");
        Ok(reply)
    }
}

/// One whole message, with its header.
pub fn read_message(socket: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let mut message = length.to_vec();
    message.resize((u32::from_le_bytes(length) as usize).max(length.len()), 0);
    socket.read_exact(&mut message[length.len()..])?;
    Ok(message)
}

/// The command in a request.
pub fn command_of(message: &[u8]) -> Option<&RawDocument> {
    let body = message.get(BODY_START..)?;
    RawDocument::from_bytes(body.get(..u32::from_le_bytes(*body.first_chunk()?) as usize)?).ok()
}
