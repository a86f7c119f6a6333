//! Real MongoDB deployments on loopback, with small caches. Every call blocks, and every process is killed on drop.

mod client;
mod proxy;

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
pub use bson::{self, Bson, Document, doc};
use tempfile::TempDir;

pub use self::{
    client::Client,
    proxy::{Fault, Proxy},
};
use crate::{
    instance::{DEADLINE, wait_until},
    process::{Process, free_port},
};

const SMALL_CACHE_GB: f64 = 0.25;

pub struct Mongo {
    /// What clients connect to: the one server, the members of the set, or the router.
    pub servers: Vec<Server>,
    pub shards: Vec<Server>,
    _config_server: Option<Server>,
    url_options: String,
    /// Declared last, so that the processes end before their files go.
    dir: TempDir,
}

/// One `mongod` or `mongos`.
pub struct Server {
    pub address: SocketAddr,
    pub process: Process,
    command: Command,
    log: PathBuf,
}

impl Mongo {
    pub fn standalone() -> Result<Self> {
        Self::standalone_in(&std::env::temp_dir(), SMALL_CACHE_GB)
    }

    /// On the disk that holds `parent`.
    pub fn standalone_in(parent: &Path, cache_gb: f64) -> Result<Self> {
        let dir = TempDir::with_prefix_in("ropeway-mongodb-", parent)?;
        let mut server = Server::mongod(dir.path(), cache_gb, &[])?;
        server.wait_listening()?;
        Ok(Self::of(vec![server], dir))
    }

    /// Three members, one of them primary.
    pub fn replica_set() -> Result<Self> {
        let dir = TempDir::with_prefix("ropeway-mongodb-")?;
        let member = |_| Server::mongod(dir.path(), SMALL_CACHE_GB, &["--replSet", "set"]);
        let mut servers = (0..3).map(member).collect::<Result<Vec<_>>>()?;
        initiate("set", &mut servers)?;
        let set = Self { url_options: "?replicaSet=set".into(), ..Self::of(servers, dir) };
        set.primary()?;
        Ok(set)
    }

    /// A router in front of two shards.
    pub fn sharded() -> Result<Self> {
        let dir = TempDir::with_prefix("ropeway-mongodb-")?;
        let sets = [("config", "--configsvr"), ("a", "--shardsvr"), ("b", "--shardsvr")];
        let member = |(set, role)| Server::mongod(dir.path(), SMALL_CACHE_GB, &["--replSet", set, role]);
        let mut behind = sets.into_iter().map(member).collect::<Result<Vec<_>>>()?;
        let mut seeds = Vec::new();
        for ((set, _), server) in sets.iter().zip(&mut behind) {
            initiate(set, std::slice::from_mut(server))?;
            seeds.push(format!("{set}/{}", server.address));
        }
        let mut router = Server::spawn(Command::new("mongos").args(["--configdb", &seeds[0]]), dir.path())?;
        router.wait_listening()?;
        for shard in &seeds[1..] {
            wait_until("a shard to join", || Ok(router.admin(doc! { "addShard": shard }).ok()))?;
        }
        Ok(Self { shards: behind.split_off(1), _config_server: behind.pop(), ..Self::of(vec![router], dir) })
    }

    /// A standalone server that requires TLS and a login, and so refuses [`Client`]. Each user is a name, a password
    /// and roles on `database`. Needs `openssl`.
    pub fn secured(database: &str, users: &[(&str, &str, &[&str])]) -> Result<Self> {
        let mut mongo = Self::standalone()?;
        let mut client = mongo.client(database)?;
        for &(name, password, roles) in users {
            client.run(doc! { "createUser": name, "pwd": password, "roles": roles, "writeConcern": { "j": true } })?;
        }
        let (authority, key) = issue_certificate(mongo.dir.path())?;
        let server = &mut mongo.servers[0];
        server.command.args(["--auth", "--tlsMode", "requireTLS", "--tlsAllowConnectionsWithoutCertificates"]);
        server.command.arg("--tlsCAFile").arg(&authority).arg("--tlsCertificateKeyFile").arg(key);
        server.restart()?;
        mongo.url_options = format!("?tls=true&tlsCAFile={}", authority.display());
        Ok(mongo)
    }

    pub fn url(&self, database: &str) -> String {
        let hosts: Vec<String> = self.servers.iter().map(|server| server.address.to_string()).collect();
        format!("mongodb://{}/{database}{}", hosts.join(","), self.url_options)
    }

    /// A connection to the primary.
    pub fn client(&self, database: &str) -> Result<Client> {
        Client::connect(self.primary()?.address, database)
    }

    /// Waits for a server that takes writes.
    pub fn primary(&self) -> Result<&Server> {
        let is_primary = |server: &&Server| {
            server.admin(doc! { "hello": 1 }).is_ok_and(|hello| hello.get_bool("isWritablePrimary").unwrap_or(false))
        };
        wait_until("a primary", || Ok(self.servers.iter().find(is_primary)))
    }

    /// Has the primary step down, and waits until another member has taken over.
    pub fn step_down(&self) -> Result<()> {
        let old = self.primary()?.address;
        wait_until("another primary", || {
            let primary = self.primary()?;
            if primary.address == old {
                // Refused while no secondary has caught up.
                let _ = primary.admin(doc! { "replSetStepDown": 3, "secondaryCatchUpPeriodSecs": 2 });
            }
            Ok((primary.address != old).then_some(()))
        })
    }

    fn of(servers: Vec<Server>, dir: TempDir) -> Self {
        Self { servers, shards: Vec::new(), _config_server: None, url_options: String::new(), dir }
    }
}

impl Server {
    /// `kill -9` if it runs, then starts it on the same files and port.
    pub fn restart(&mut self) -> Result<()> {
        self.process.kill();
        self.process = Process::spawn(&mut self.command, &self.log)?;
        self.wait_listening()
    }

    pub fn admin(&self, command: Document) -> Result<Document> {
        Client::connect(self.address, "admin")?.run(command)
    }

    fn mongod(parent: &Path, cache_gb: f64, flags: &[&str]) -> Result<Self> {
        let files = TempDir::new_in(parent)?.keep();
        let mut command = Command::new("mongod");
        command.arg("--dbpath").arg(files).args(["--wiredTigerCacheSizeGB", &cache_gb.to_string()]).args(flags);
        Self::spawn(&mut command, parent)
    }

    fn spawn(base: &mut Command, dir: &Path) -> Result<Self> {
        let port = free_port();
        let mut command = Command::new(base.get_program());
        command.args(base.get_args()).args(["--bind_ip", "127.0.0.1", "--nounixsocket", "--port", &port.to_string()]);
        command.args(["--setParameter", "diagnosticDataCollectionEnabled=false"]);
        let log = dir.join(format!("{port}.log"));
        let process = Process::spawn(&mut command, &log)?;
        Ok(Self { address: (Ipv4Addr::LOCALHOST, port).into(), process, command, log })
    }

    fn wait_listening(&mut self) -> Result<()> {
        let address = self.address;
        self.process.wait_until(DEADLINE, || std::net::TcpStream::connect(address).is_ok())
    }
}

fn initiate(set: &str, servers: &mut [Server]) -> Result<()> {
    let mut members = Vec::new();
    for (id, server) in (0..).zip(servers.iter_mut()) {
        server.wait_listening()?;
        members.push(doc! { "_id": id, "host": server.address.to_string() });
    }
    let settings = doc! { "electionTimeoutMillis": 4000, "heartbeatIntervalMillis": 500 };
    servers[0].admin(doc! { "replSetInitiate": { "_id": set, "members": members, "settings": settings } })?;
    Ok(())
}

/// Makes an authority and a certificate from it for 127.0.0.1. Returns the authority's file and the server's.
fn issue_certificate(dir: &Path) -> Result<(PathBuf, PathBuf)> {
    let common = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2";
    for particular in [
        "-subj /CN=authority -keyout authority.key -out authority.pem",
        "-subj /CN=server -keyout server.key -out server.crt -CA authority.pem -CAkey authority.key \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE",
    ] {
        let arguments = common.split_whitespace().chain(particular.split_whitespace());
        let output = Command::new("openssl").args(arguments).current_dir(dir).output().context("cannot run openssl")?;
        ensure!(output.status.success(), "openssl failed: {}", String::from_utf8_lossy(&output.stderr));
    }
    let server = dir.join("server.pem");
    fs::write(&server, [fs::read(dir.join("server.crt"))?, fs::read(dir.join("server.key"))?].concat())?;
    Ok((dir.join("authority.pem"), server))
}
