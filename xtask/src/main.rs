//! `cargo xtask`: runs the tests or a benchmark, after installing the programs that they need.

mod programs;

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::Path,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result, ensure};

use crate::programs::{MONGODB, MOSQUITTO, Programs};

const USAGE: &str = "\
usage: cargo xtask test [CARGO ARGS] [FILTER] [-- TEST ARGS]   every test, those against real services included
       cargo xtask bench [mqtt|mongodb|kafka] [ARGS]           a benchmark, by default mqtt; try --help";

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let outcome = match arguments.split_first() {
        Some((task, arguments)) if task == "test" => test(arguments),
        Some((task, arguments)) if task == "bench" => bench(arguments),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    if let Err(error) = outcome {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn test(arguments: &[String]) -> Result<()> {
    let mut skipped = Vec::new();
    for (name, can_run, need) in [
        ("shared_data", workspace().join("../shared/data").is_dir(), "the folder ../shared/data"),
        ("as_root", fs::metadata("/proc/self")?.uid() == 0, "root, to mount a small disk"),
    ] {
        if !can_run {
            ensure!(env::var_os("CI").is_none(), "the tests named {name} need {need}, and CI may not skip them");
            eprintln!("skipping the tests named {name}: they need {need}");
            skipped.extend(["--skip", name]);
        }
    }
    let mut programs = Programs::new()?;
    programs.add_conda(&MOSQUITTO)?;
    programs.add_conda(&MONGODB)?;
    programs.add_kafka()?;

    let mut halves = arguments.splitn(2, |argument| argument == "--");
    let (for_cargo, for_tests) = (halves.next().unwrap_or_default(), halves.next().unwrap_or_default());
    let names_package =
        for_cargo.iter().any(|argument| argument.starts_with("-p") || argument.starts_with("--package"));
    let mut command = cargo(&["test", "--locked", "--no-fail-fast"]);
    command.args((!names_package).then_some("--workspace")).args(for_cargo);
    command.args(["--", "--include-ignored"]).args(for_tests).args(skipped);
    run(programs.provide(&mut command)?)
}

fn bench(arguments: &[String]) -> Result<()> {
    let (name, arguments) = match arguments.split_first() {
        Some((name, arguments)) if !name.starts_with('-') => (name.as_str(), arguments),
        _ => ("mqtt", arguments),
    };
    let mut programs = Programs::new()?;
    if name == "mqtt" {
        programs.add_conda(&MOSQUITTO)?;
        programs.add_rumqttd()?;
    } else if !matches!(name, "flow" | "windows") {
        programs.add_conda(&MONGODB)?;
    }
    if name == "kafka" {
        programs.add_kafka()?;
        programs.build_baseline()?;
    }
    // Built alone, it has the features that users get. The benchmark finds it beside itself.
    run(&mut cargo(&["build", "--locked", "--release", "--package", "ropeway"]))?;
    let mut command = cargo(&["run", "--locked", "--release", "--package", "ropeway-bench", "--", name]);
    run(programs.provide(command.args(arguments))?)
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

fn cargo(arguments: &[&str]) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.args(arguments).current_dir(workspace());
    // These describe xtask itself, and build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            command.env_remove(name);
        }
    }
    command
}

fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.status().with_context(|| format!("cannot start {program}"))?;
    ensure!(status.success(), "{program} ended with {status}");
    Ok(())
}
