use std::{fs, path::Path, sync::Arc};

use ropeway_core::{
    BatchId, Value,
    store::{History, Store},
};
use ropeway_sqlite::{SqliteHistory, SqliteStore};
use ropeway_testkit::store_conformance::{self, MONDAY, Row, read_all, write};
use rusqlite::{Connection, types::Value as Sql};
use tempfile::{TempDir, tempdir};

const BATCH: BatchId = BatchId { slot: 1, number: 1 };
const FILE: &str = "gondolas_2027_w01.sqlite";

async fn store_with(rows: &[Row<'_>]) -> (TempDir, SqliteStore) {
    let dir = tempdir().unwrap();
    let store = SqliteStore::open(dir.path()).unwrap();
    write(&store, BATCH, "lift", rows).await;
    (dir, store)
}

fn one_reading() -> [Row<'static>; 1] {
    [("g7", 0, vec![("speed", Value::Float(5.5))])]
}

fn select(file: &Path, sql: &str) -> (Vec<String>, Vec<Vec<Sql>>) {
    let connection = Connection::open(file).unwrap();
    let mut statement = connection.prepare(sql).unwrap();
    let names: Vec<String> = statement.column_names().map(String::from).collect();
    let rows = statement.query_map([], |row| (0..names.len()).map(|column| row.get(column)).collect()).unwrap();
    let rows = rows.map(Result::unwrap).collect();
    (names, rows)
}

#[tokio::test]
async fn conforms() {
    let dir = tempdir().unwrap();
    store_conformance::run(async || {
        Arc::new(SqliteStore::open(&TempDir::new_in(&dir).unwrap().keep()).unwrap()) as Arc<dyn Store>
    })
    .await;
}

#[tokio::test]
async fn the_view_gives_other_tools_one_column_per_field() {
    let values = vec![
        ("temp", Value::Float(21.5)),
        ("Temp", Value::Text("007")),
        ("Temp_2", Value::Bool(true)),
        ("Time", Value::Json("[1,2]")),
        ("a \"b\"", Value::Int(i64::MAX)),
    ];
    let (dir, _store) = store_with(&[("g7", 250_000_017, values)]).await;

    let (names, rows) = select(&dir.path().join(FILE), "SELECT * FROM readings");
    assert_eq!(names, ["time", "device", "temp", "Temp_3", "Temp_2", "Time_2", "a \"b\"", "_more", "_ns", "_minute"]);
    let text = |text: &str| Sql::Text(text.into());
    let expected = [
        text("2027-01-04T06:30:00.250Z"),
        text("g7"),
        Sql::Real(21.5),
        text("007"),
        Sql::Integer(1),
        text("[1,2]"),
        Sql::Integer(i64::MAX),
        Sql::Null,
        Sql::Integer(17),
        Sql::Integer(MONDAY.millis() / 1000),
    ];
    assert_eq!(rows, [expected]);
}

#[tokio::test]
async fn sparse_fields_are_columns_of_the_view_without_widening_every_row() {
    let mut names: Vec<_> = (0..600).map(|number| format!("it's.{number}")).collect();
    names.extend(["\"quoted\"".into(), "long".repeat(100)]);
    let rows: Vec<Row> = (0..).zip(&names).map(|(n, name)| ("g7", n, vec![(&**name, Value::Int(n))])).collect();
    let dir = tempdir().unwrap();
    let store = SqliteStore::open(dir.path()).unwrap();
    let (_, expected) = write(&store, BATCH, "lift", &rows).await;
    assert!(read_all(&store).await == expected);

    let file = dir.path().join(FILE);
    let values = format!(r#"max("it's.0"), max("it's.599"), max("""quoted"""), max(_more ->> '{}')"#, names[601]);
    let sql = format!("SELECT {values} FROM readings");
    assert_eq!(select(&file, &sql).1, [[0, 599, 600, 601].map(Sql::Integer)]);
    assert!(select(&file, "SELECT * FROM rows").0.len() < 150);
}

#[tokio::test]
async fn the_view_seeks_by_minute_and_device() {
    let (dir, _store) = store_with(&one_reading()).await;
    let sql = "EXPLAIN QUERY PLAN SELECT * FROM readings WHERE device = 'g7' AND _minute > 0";
    let plan = format!("{:?}", select(&dir.path().join(FILE), sql).1);
    assert!(plan.contains("(minute=? AND part=? AND device=?)") && !plan.contains("SCAN"), "{plan}");
}

#[tokio::test]
async fn history_needs_no_running_store() {
    let (dir, store) = store_with(&one_reading()).await;
    let expected = read_all(&store).await;
    drop(store);
    assert_eq!(read_all(&SqliteHistory::open(dir.path()).unwrap()).await, expected);

    let absent = dir.path().join("absent");
    assert_eq!(SqliteHistory::open(&absent).unwrap().periods().await.unwrap(), []);
    assert!(!absent.exists());
}

#[tokio::test]
async fn a_file_removed_while_open_is_created_again() {
    let (dir, store) = store_with(&one_reading()).await;
    fs::remove_file(dir.path().join(FILE)).unwrap();
    let (_, expected) = write(&store, BatchId { number: 2, ..BATCH }, "lift", &one_reading()).await;
    assert_eq!(read_all(&store).await, expected);
}

#[tokio::test]
async fn newer_and_foreign_files_are_refused_untouched() {
    for (change, message) in [("PRAGMA user_version = 2", "upgrade"), ("PRAGMA application_id = 0", "did not create")] {
        let (dir, store) = store_with(&one_reading()).await;
        let period = store.periods().await.unwrap().remove(0);
        drop(store);
        let file = dir.path().join(FILE);
        Connection::open(&file).unwrap().execute_batch(change).unwrap();
        let before = fs::read(&file).unwrap();

        let error = SqliteStore::open(dir.path()).unwrap().drop_period(&period).await.unwrap_err().to_string();
        assert!(error.contains(message) && error.contains(FILE), "{error}");
        assert_eq!(fs::read(&file).unwrap(), before);
    }
}
