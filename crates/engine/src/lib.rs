//! The store reader: slices are assembled, decoded by workers, regrouped by device, and stored once by commit or undo.
//! It knows the traits of `ropeway_core`, never a client.

mod assemble;
mod batch;
mod checkpoint;
mod claim;
mod coordinator;
mod decode_job;
mod outage;
mod overdraft;
mod periods;
mod reader;
mod regroup;
mod round;
mod workers;

pub mod history;

pub use reader::{StoreReader, StoreReaderOptions};
