//! The servers and clients that tests and benchmarks run: from PATH if there, otherwise from `~/.cache/ropeway`.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{cargo, run, workspace};

const RUMQTTD_VERSION: &str = "0.20.0";

pub struct CondaPackage {
    name: &'static str,
    version: &'static str,
    programs: &'static [&'static str],
}

pub const MONGODB: CondaPackage = CondaPackage { name: "mongodb", version: "8.0", programs: &["mongod", "mongos"] };
pub const MOSQUITTO: CondaPackage =
    CondaPackage { name: "mosquitto", version: "2.0", programs: &["mosquitto", "mosquitto_pub", "mosquitto_sub"] };

pub struct Programs {
    cache: PathBuf,
    /// The cache's folders come last, so that their other programs hide none of the system's.
    path: Vec<PathBuf>,
    kafka_libs: Option<PathBuf>,
}

impl Programs {
    pub fn new() -> Result<Self> {
        Ok(Self {
            cache: env::home_dir().context("there is no home directory to keep programs in")?.join(".cache/ropeway"),
            path: env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect(),
            kafka_libs: None,
        })
    }

    pub fn add_conda(&mut self, package: &CondaPackage) -> Result<()> {
        let CondaPackage { name, version, programs } = *package;
        let prefix = self.cache.join(name);
        self.path.extend([prefix.join("bin"), prefix.join("sbin")]);
        if self.has(programs) {
            return Ok(());
        }
        let needed = programs.join(", ");
        ensure!(
            self.has(&["micromamba"]),
            "{needed} must be on PATH: install {name} {version}, or install micromamba and this command will fetch it"
        );
        eprintln!("installing {name} {version} into {}", prefix.display());
        let mut create = Command::new("micromamba");
        create.args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"]);
        run(create.arg(&prefix).arg(format!("{name}={version}")))?;
        ensure!(self.has(programs), "{} lacks one of {needed}: delete it and try again", prefix.display());
        Ok(())
    }

    pub fn add_kafka(&mut self) -> Result<()> {
        ensure!(self.has(&["java"]), "Kafka needs `java` on PATH: install Java 17 or later");
        let libs = self.cache.join("kafka");
        let pom = workspace().join("xtask/kafka/pom.xml");
        // Copied last, so it tells both that the jars are complete and which ones they are.
        let installed_pom = libs.join("pom.xml");
        if fs::read(&installed_pom).ok() != Some(fs::read(&pom)?) {
            let mut copy = self.maven("fetching Kafka", &pom)?;
            eprintln!("installing Kafka into {}", libs.display());
            if libs.exists() {
                fs::remove_dir_all(&libs)?;
            }
            run(copy.arg("dependency:copy-dependencies").arg(format!("-DoutputDirectory={}", libs.display())))?;
            fs::copy(&pom, &installed_pom)?;
        }
        self.kafka_libs = Some(libs);
        Ok(())
    }

    /// The Java consumers that the Kafka benchmark measures. It finds them in `bench/baseline/target`.
    pub fn build_baseline(&self) -> Result<()> {
        run(self.maven("building the baseline", &workspace().join("bench/baseline/pom.xml"))?.arg("compile"))
    }

    pub fn add_rumqttd(&mut self) -> Result<()> {
        let root = self.cache.join("rumqttd");
        self.path.push(root.join("bin"));
        if self.has(&["rumqttd"]) {
            return Ok(());
        }
        // Not `--locked`: its lock file pins a `metrics` that no longer compiles. The features are TLS and WebSocket.
        run(cargo(&["install", "rumqttd", "--no-default-features", "--version", RUMQTTD_VERSION, "--root"]).arg(root))
    }

    /// Lets `command` find everything added.
    pub fn provide<'a>(&self, command: &'a mut Command) -> Result<&'a mut Command> {
        let kafka_libs = self.kafka_libs.iter().map(|libs| ("ROPEWAY_KAFKA_LIBS", libs));
        Ok(command.env("PATH", env::join_paths(&self.path)?).envs(kafka_libs))
    }

    fn maven(&self, purpose: &str, pom: &Path) -> Result<Command> {
        ensure!(self.has(&["mvn"]), "{purpose} needs `mvn` on PATH: install Maven");
        let mut command = Command::new("mvn");
        command.args(["--batch-mode", "--quiet", "--file"]).arg(pom);
        Ok(command)
    }

    fn has(&self, programs: &[&str]) -> bool {
        programs.iter().all(|program| self.path.iter().any(|folder| folder.join(program).is_file()))
    }
}
