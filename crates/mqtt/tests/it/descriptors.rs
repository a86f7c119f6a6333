//! Running out of file descriptors.

use std::{env, fs::File, process::Command, time::Duration};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::time::timeout;

use crate::{support::*, wire::*};

const IN_CHILD: &str = "ROPEWAY_TEST_CHILD";

#[tokio::test]
async fn clients_wait_while_descriptors_are_short_and_are_served_afterwards() {
    // The limit belongs to the whole process, so the test runs itself in another.
    if env::var_os(IN_CHILD).is_none() {
        let child = Command::new(env::current_exe().unwrap()).arg("descriptors::").env(IN_CHILD, "1").output().unwrap();
        let report = String::from_utf8_lossy(&child.stdout);
        assert!(child.status.success() && report.contains("1 passed"), "{report}");
        return;
    }
    limit_descriptors(32);
    let broker = Broker::start().await;
    limit_descriptors(128);

    let mut hoard: Vec<File> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    hoard.pop();
    let mut first = left_waiting(&broker).await;
    drop(hoard);
    first.expect([0x20, 2, 0, 0]).await;

    // A quarter of the 32 is kept for the log and the store.
    let mut others = Vec::new();
    for _ in 1..24 {
        others.push(V4.to(&broker).await);
    }
    let mut last = left_waiting(&broker).await;
    drop(first);
    last.expect([0x20, 2, 0, 0]).await;
}

fn limit_descriptors(count: u64) {
    setrlimit(Resource::Nofile, Rlimit { current: Some(count), ..getrlimit(Resource::Nofile) }).unwrap();
}

async fn left_waiting(broker: &Broker) -> Client {
    let mut client = Client::open(broker).await;
    client.send(V4.packet()).await;
    assert!(timeout(Duration::from_millis(300), client.next()).await.is_err(), "the client was answered");
    client
}
