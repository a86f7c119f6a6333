//! The other brokers. Neither writes to disk, and each has its shipped settings except where those would hold it back.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, TcpStream},
    process::Command,
};

use anyhow::Result;
use ropeway_testkit::{
    instance::DEADLINE,
    process::{Process, free_port},
};
use tempfile::TempDir;

pub struct Peer {
    pub address: SocketAddr,
    _process: Process,
    _dir: TempDir,
}

impl Peer {
    pub fn rumqttd() -> Result<Self> {
        Self::start("rumqttd", "rumqttd.toml", |address| {
            format!(
                r#"
id = 0
[router]
id = 0
max_connections = 10010
max_outgoing_packet_count = 200
max_segment_size = 104857600
max_segment_count = 10
[v4.1]
name = "v4-1"
listen = "{address}"
next_connection_delay_ms = 1
[v4.1.connections]
connection_timeout_ms = 60000
max_payload_size = 20480
max_inflight_count = 1000
dynamic_filters = true
"#
            )
        })
    }

    /// By default it would queue 1,000 messages for a subscriber, drop the rest, and keep only 20 in flight.
    pub fn mosquitto() -> Result<Self> {
        Self::start("mosquitto", "mosquitto.conf", |address| {
            let listener = format!("listener {} {}", address.port(), address.ip());
            format!(
                "{listener}\nallow_anonymous true\nmax_queued_messages 0\nmax_inflight_messages 1000\nlog_type error\n"
            )
        })
    }

    fn start(program: &str, config_name: &str, config: impl FnOnce(SocketAddr) -> String) -> Result<Self> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, free_port()));
        let dir = TempDir::new()?;
        let config_path = dir.path().join(config_name);
        fs::write(&config_path, config(address))?;
        let mut process = Process::spawn(Command::new(program).arg("-c").arg(config_path), &dir.path().join("log"))?;
        process.wait_until(DEADLINE, || TcpStream::connect(address).is_ok())?;
        Ok(Self { address, _process: process, _dir: dir })
    }
}
