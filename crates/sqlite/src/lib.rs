//! The SQLite store: a file for each collection and period, and a catalog beside them. `docs/sqlite.md` has the layout.

mod catalog;
mod connection;
mod fields;
mod history;
mod insert;
mod period_file;
mod runs;
mod select;
mod store;
mod wal;

pub use history::SqliteHistory;
pub use store::SqliteStore;
