//! A real Apache Kafka broker, in KRaft mode on loopback, from the jars that `xtask/kafka/pom.xml` resolves.

mod client;

use std::{
    env, fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

pub use self::client::{Client, KafkaRecord, Member, Writer};
use crate::process::{Process, Signal, free_port};

/// The one account on the SASL listener, for PLAIN and both kinds of SCRAM.
pub const USER: &str = "plant";
pub const PASSWORD: &str = "gondola-4711";

const START_LIMIT: Duration = Duration::from_secs(180);
const STARTED: &str = "Kafka Server started";
/// A short-lived JVM spends more on its optimizing compiler and parallel collector than it gets back.
const QUICK_JVM: [&str; 3] = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"];

#[derive(Clone, Debug, Default)]
pub struct KafkaOptions {
    /// Adds a TLS listener that demands a client certificate, and a SASL listener over TLS.
    pub secure: bool,
    /// For measurements: this much heap, and the JVM's usual compilers and collector.
    pub full_speed_heap_mib: Option<usize>,
    /// More lines for `server.properties`, which override the usual ones.
    pub properties: Vec<String>,
}

/// Killed on drop.
#[derive(Debug)]
pub struct Kafka {
    process: Option<Process>,
    options: KafkaOptions,
    port: u16,
    tls_port: u16,
    sasl_port: u16,
    dir: TempDir,
}

struct Quorum {
    cluster_id: String,
    controller: String,
}

impl Quorum {
    fn new() -> Self {
        // 128 bits in base 64.
        let cluster_id = (0..21).map(|_| fastrand::alphanumeric()).chain(['A']).collect();
        Self { cluster_id, controller: format!("127.0.0.1:{}", free_port()) }
    }
}

impl Kafka {
    pub fn start() -> Result<Self> {
        Self::start_with(KafkaOptions::default())
    }

    /// One broker for all the tests that are running, which must use topics and groups of their own.
    pub fn shared() -> Result<Arc<Self>> {
        static SHARED: Mutex<Weak<Kafka>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap();
        if let Some(kafka) = shared.upgrade() {
            return Ok(kafka);
        }
        let kafka = Arc::new(Self::start()?);
        *shared = Arc::downgrade(&kafka);
        Ok(kafka)
    }

    pub fn start_with(options: KafkaOptions) -> Result<Self> {
        Self::start_node(options, &Quorum::new(), 1)
    }

    /// Three brokers. The first is also the one controller, so the other two are those to kill.
    pub fn cluster() -> Result<[Self; 3]> {
        let properties = ["offsets.topic.replication.factor=3", "broker.session.timeout.ms=5000"].map(String::from);
        let (options, quorum) = (KafkaOptions { properties: properties.into(), ..Default::default() }, Quorum::new());
        let [first, second, third] = std::thread::scope(|scope| {
            let (options, quorum) = (&options, &quorum);
            let nodes = [1, 2, 3].map(|node| scope.spawn(move || Self::start_node(options.clone(), quorum, node)));
            nodes.map(|node| node.join().expect("starting a broker does not panic"))
        });
        Ok([first?, second?, third?])
    }

    fn start_node(options: KafkaOptions, quorum: &Quorum, node: u8) -> Result<Self> {
        let [port, tls_port, sasl_port] = [(); 3].map(|()| free_port());
        let mut kafka = Self { process: None, options, port, tls_port, sasl_port, dir: tempfile::tempdir()? };
        kafka.format(quorum, node)?;
        kafka.restart()?;
        Ok(kafka)
    }

    /// The plaintext listener, as `host:port`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn client(&self) -> Result<Client> {
        Client::connect(&self.address())
    }

    pub fn tls_address(&self) -> String {
        format!("127.0.0.1:{}", self.tls_port)
    }

    pub fn sasl_address(&self) -> String {
        format!("127.0.0.1:{}", self.sasl_port)
    }

    /// Self-signed: it serves as the broker's certificate, the client's, and the authority for both.
    pub fn certificate(&self) -> PathBuf {
        self.dir.path().join("certificate.pem")
    }

    pub fn private_key(&self) -> PathBuf {
        self.dir.path().join("key.pem")
    }

    /// Holds a folder `TOPIC-PARTITION` for each partition.
    pub fn data_dir(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    pub fn process_id(&self) -> Option<u32> {
        self.process.as_ref().map(Process::id)
    }

    pub fn signal(&mut self, signal: Signal) {
        self.process.as_mut().expect("the broker is running").signal(signal);
    }

    /// `kill -9`. The data and the ports are kept for [`Self::restart`].
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills the broker if it is running, and returns once it serves again.
    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        let log = self.dir.path().join("broker.log");
        fs::write(&log, "")?;
        let mut command = match self.options.full_speed_heap_mib {
            Some(heap) => java(&[&format!("-Xms{heap}m"), &format!("-Xmx{heap}m"), "-XX:+UseG1GC"], "kafka.Kafka")?,
            None => java(&[&QUICK_JVM[..], &["-Xms256m", "-Xmx768m"]].concat(), "kafka.Kafka")?,
        };
        let process = self.process.insert(Process::spawn(command.arg(self.properties_file()), &log)?);
        process.wait_until(START_LIMIT, || fs::read_to_string(&log).is_ok_and(|log| log.contains(STARTED)))
    }

    /// Runs one of Kafka's own tools, such as `consumer.group.ConsumerGroupCommand`, and returns what it prints.
    pub fn tool(&self, class: &str, arguments: &[&str], input: &str) -> Result<String> {
        let mut command = java(&QUICK_JVM, &format!("org.apache.kafka.tools.{class}"))?;
        run(command.args(["--bootstrap-server", &self.address()]).args(arguments), input)
    }

    fn properties_file(&self) -> PathBuf {
        self.dir.path().join("server.properties")
    }

    fn format(&self, Quorum { cluster_id, controller }: &Quorum, node: u8) -> Result<()> {
        let (roles, controller_listener) = match node {
            1 => ("broker,controller", format!(",CONTROLLER://{controller}")),
            _ => ("broker", String::new()),
        };
        let mut listeners = format!("PLAINTEXT://{}", self.address());
        let mut format = java(&QUICK_JVM, "kafka.tools.StorageTool")?;
        format.args(["format", "--cluster-id", cluster_id, "--config"]).arg(self.properties_file());
        let mut security = String::new();
        if self.options.secure {
            listeners += &format!(",SSL://{},SASL_SSL://{}", self.tls_address(), self.sasl_address());
            security = self.security_properties()?;
            for bits in [256, 512] {
                format.args(["--add-scram", &format!("SCRAM-SHA-{bits}=[name={USER},password={PASSWORD}]")]);
            }
        }
        let properties = format!(
            "process.roles={roles}
             node.id={node}
             controller.quorum.voters=1@{controller}
             controller.listener.names=CONTROLLER
             listeners={listeners}{controller_listener}
             advertised.listeners={listeners}
             listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL
             log.dirs={data}
             offsets.topic.replication.factor=1
             offsets.topic.num.partitions=1
             transaction.state.log.replication.factor=1
             transaction.state.log.min.isr=1
             transaction.state.log.num.partitions=1
             group.initial.rebalance.delay.ms=0
             group.min.session.timeout.ms=1000
             log.cleaner.dedupe.buffer.size=4194304
             log.cleaner.backoff.ms=500
             log.initial.task.delay.ms=1000
             log.index.size.max.bytes=1048576
             {security}
             {more}",
            data = self.data_dir().display(),
            more = self.options.properties.join("\n"),
        );
        fs::write(self.properties_file(), properties)?;
        run(&mut format, "").map(drop)
    }

    fn security_properties(&self) -> Result<String> {
        let mut openssl = Command::new("openssl");
        openssl.args("req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test".split(' '));
        openssl.args(["-addext", "subjectAltName=IP:127.0.0.1", "-keyout"]).arg(self.private_key());
        run(openssl.arg("-out").arg(self.certificate()), "")?;
        let keystore = self.dir.path().join("keystore.pem");
        fs::write(&keystore, [fs::read(self.private_key())?, fs::read(self.certificate())?].concat())?;
        let (listener, security) = ("listener.name.sasl_ssl", "org.apache.kafka.common.security");
        Ok(format!(
            "ssl.keystore.type=PEM
             ssl.keystore.location={keystore}
             ssl.truststore.type=PEM
             ssl.truststore.location={certificate}
             listener.name.ssl.ssl.client.auth=required
             sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
             {listener}.plain.sasl.jaas.config={security}.plain.PlainLoginModule required user_{USER}=\"{PASSWORD}\";
             {listener}.scram-sha-256.sasl.jaas.config={security}.scram.ScramLoginModule required;
             {listener}.scram-sha-512.sasl.jaas.config={security}.scram.ScramLoginModule required;",
            keystore = keystore.display(),
            certificate = self.certificate().display(),
        ))
    }
}

/// The folder of Kafka's jars.
pub fn libraries() -> Result<PathBuf> {
    let cached = || env::home_dir().map(|home| home.join(".cache/ropeway/kafka"));
    let dir = env::var_os("ROPEWAY_KAFKA_LIBS").map(PathBuf::from).or_else(cached);
    dir.filter(|dir| Path::is_dir(dir)).context("Kafka's jars are missing: `cargo xtask test` installs them")
}

fn java(flags: &[&str], class: &str) -> Result<Command> {
    let mut command = Command::new("java");
    command.args(flags).arg("-cp").arg(libraries()?.join("*"));
    command.args([
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
        "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
    ]);
    command.arg(class);
    Ok(command)
}

fn run(command: &mut Command, input: &str) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().with_context(|| format!("cannot start {program}: is it on PATH?"))?;
    child.stdin.take().expect("it is piped").write_all(input.as_bytes())?;
    let output = child.wait_with_output()?;
    let printed = String::from_utf8_lossy(&output.stdout).into_owned();
    ensure!(output.status.success(), "{program} failed:\n{printed}{}", String::from_utf8_lossy(&output.stderr));
    Ok(printed)
}
