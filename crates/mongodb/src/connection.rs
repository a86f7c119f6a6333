//! Commands to one database: always to the primary, sent once, and given up on when the connection hangs.

use std::{sync::Arc, time::Duration};

use bson::{Document, RawDocumentBuf, Timestamp, doc};
use futures_util::TryStreamExt;
use mongodb::{Cursor, Database};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::sync::Mutex;

use crate::{
    MongoUrl,
    error::{Error, Result},
};

/// How many times the usual patience a command gets if its work grows with the data.
const SLOW_FACTOR: u32 = 10;

/// A command holds at most 16 MiB and 100,000 statements.
const BULK_BYTES: usize = 4 << 20;
const BULK_STATEMENTS: usize = 50_000;

/// Documents in one reply of a long read. A query may have a cursor open on each of a thousand collections.
const CURSOR_BATCH: u32 = 1000;

#[derive(Clone)]
pub struct Connection {
    url: MongoUrl,
    patience: Duration,
    database: Arc<Mutex<Option<Database>>>,
}

/// The reply to a write.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Written {
    /// How many documents were inserted, matched or deleted.
    pub n: u64,
    /// The document that `findAndModify` found.
    pub value: Option<Document>,
    /// Absent on a standalone server.
    pub operation_time: Option<Timestamp>,
    pub write_errors: Vec<WriteError>,
    write_concern_error: Option<Error>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WriteError {
    pub index: usize,
    /// The index that a duplicate key clashed on.
    pub key_pattern: Option<Document>,
    #[serde(flatten)]
    pub error: Error,
}

impl Connection {
    pub fn new(url: MongoUrl, patience: Duration) -> Self {
        Self { url, patience, database: Arc::default() }
    }

    pub fn database_name(&self) -> &str {
        self.url.database()
    }

    /// The same connection, for commands whose work grows with the data.
    pub fn slow(&self) -> Self {
        Self { patience: self.patience * SLOW_FACTOR, ..self.clone() }
    }

    pub async fn run<T: DeserializeOwned>(&self, command: Document) -> Result<T> {
        let reply = self.call(async |database| database.run_command(command).await).await?;
        Ok(bson::deserialize_from_document(reply)?)
    }

    /// Runs a write, and fails unless all of it is durable.
    pub async fn write(&self, mut command: Document) -> Result<Written> {
        command.insert("writeConcern", write_concern());
        self.write_raw(RawDocumentBuf::try_from(&command)?).await?.whole()
    }

    /// Like [`Connection::write`], on the `admin` database.
    pub async fn write_admin(&self, mut command: Document) -> Result<Written> {
        command.insert("writeConcern", write_concern());
        let reply = self.call(async |database| database.client().database("admin").run_command(command).await).await?;
        Written::durable(reply)
    }

    /// Runs a write that already carries [`write_concern`]. Statements that failed are left to the caller.
    pub async fn write_raw(&self, command: RawDocumentBuf) -> Result<Written> {
        Written::durable(self.call(async |database| database.run_raw_command(command).await).await?)
    }

    /// Runs any number of unordered statements in as few commands as hold them, and adds up the replies.
    pub async fn write_bulk(&self, head: Document, list: &str, statements: Vec<RawDocumentBuf>) -> Result<Written> {
        let mut total = Written::default();
        let mut statements = statements.into_iter().peekable();
        while statements.peek().is_some() {
            let mut array = bson::RawArrayBuf::new();
            for statement in statements.by_ref().take(BULK_STATEMENTS) {
                array.push(statement);
                if array.as_bytes().len() >= BULK_BYTES {
                    break;
                }
            }
            let mut command = head.clone();
            command.extend(doc! { "ordered": false, "writeConcern": write_concern() });
            let mut command = RawDocumentBuf::try_from(&command)?;
            command.append(<&bson::raw::CStr>::try_from(list)?, array);
            let written = self.write_raw(command).await?;
            total.n += written.n;
            total.operation_time = total.operation_time.max(written.operation_time);
            total.write_errors.extend(written.write_errors);
        }
        Ok(total)
    }

    /// Every document of a command that opens a cursor.
    pub async fn list<T: DeserializeOwned + Send + Sync + 'static>(&self, command: Document) -> Result<Vec<T>> {
        self.call(async |database| database.run_cursor_command(command).await?.with_type::<T>().try_collect().await)
            .await
    }

    /// The matching documents that cannot be rolled back.
    pub async fn find<T>(&self, collection: &str, filter: Document) -> Result<Vec<T>>
    where
        T: DeserializeOwned + Send + Sync + 'static,
    {
        self.list(doc! { "find": collection, "filter": filter, "readConcern": { "level": "majority" } }).await
    }

    /// A read that takes as long as it takes: the driver's heartbeat ends it if the server goes.
    pub async fn aggregate(&self, collection: &str, pipeline: Vec<Document>) -> Result<Cursor<Document>> {
        let command = doc! {
            "aggregate": collection,
            "pipeline": pipeline,
            "allowDiskUse": true,
            "cursor": { "batchSize": CURSOR_BATCH as i32 },
            "readConcern": { "level": "majority" },
        };
        Ok(self.database().await?.run_cursor_command(command).batch_size(CURSOR_BATCH).await?)
    }

    /// The driver has no socket timeout, and its futures must not be dropped while their client lives on. So each
    /// runs as a task, and a hung one takes its client with it.
    async fn call<T, F>(&self, operation: impl FnOnce(Database) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = mongodb::error::Result<T>> + Send + 'static,
    {
        let mut task = tokio::spawn(operation(self.database().await?));
        let Ok(outcome) = tokio::time::timeout(self.patience, &mut task).await else {
            self.database.lock().await.take();
            task.abort();
            return Err(Error::new(format!("no reply within {:?}", self.patience)));
        };
        Ok(outcome??)
    }

    async fn database(&self) -> Result<Database> {
        let mut current = self.database.lock().await;
        match &*current {
            Some(database) => Ok(database.clone()),
            None => Ok(current.insert(self.url.connect().await?).clone()),
        }
    }
}

/// The timeout makes a set that has a primary but no majority say so, before its connection counts as hung.
pub fn write_concern() -> Document {
    doc! { "w": "majority", "j": true, "wtimeout": 20_000 }
}

impl Written {
    fn durable(reply: Document) -> Result<Self> {
        match bson::deserialize_from_document::<Self>(reply)? {
            Self { write_concern_error: Some(error), .. } => {
                Err(Error::new(format!("a majority did not confirm the write: {error}")))
            }
            written => Ok(written),
        }
    }

    /// Fails if any statement did.
    pub fn whole(mut self) -> Result<Self> {
        self.write_errors.drain(..).next().map_or(Ok(()), |failed| Err(failed.error))?;
        Ok(self)
    }

    /// Forgets the statements that failed with this code.
    pub fn tolerating(mut self, code: i32) -> Self {
        self.write_errors.retain(|failed| !failed.error.is(code));
        self
    }
}
