//! `ropeway demo`.

use std::{collections::HashSet, fs, net::TcpListener, path::Path, process::Command};

use anyhow::Result;
use ropeway_testkit::instance::{Instance, json_lines, wait_until};

use crate::support::{BINARY, assert_mentions, ran};

#[test]
fn the_demo_splits_its_cabins_and_every_command_that_it_prints_works() -> Result<()> {
    let mut instance = Instance::new(BINARY, "")?;
    let introduction = start(&mut instance)?;
    assert_mentions(&introduction, &[&format!("http://{}", instance.http)]);
    instance.wait_for("a second of every site", |status| status.stored >= 120 + 24 + 4 && status.dead_letters == 1)?;

    let commands: Vec<_> = introduction.lines().filter(|line| line.contains(" -c ")).collect();
    assert_eq!(commands.len(), 5);
    for command in &commands {
        wait_until(command, || {
            let ran = ran(Command::new("sh").args(["-c", command]).current_dir("/"))?.expect(0, &[]);
            Ok((ran.stdout.lines().count() > 1).then_some(()))
        })?;
    }

    let config = commands[0].split_whitespace().skip_while(|&word| word != "-c").nth(1).unwrap();
    let cabins = json_lines(&instance.stdout(&["-c", config, "query", "cabins", "--format", "jsonl"])?)?;
    let first_packet = cabins.iter().filter(|cabin| cabin["time"] == cabins[0]["time"] && cabin["speed"] == 5.5);
    assert_eq!(first_packet.map(|cabin| cabin["device"].as_str()).collect::<HashSet<_>>().len(), 120);
    assert_eq!(instance.status()?.dead_letters, 1, "only the message that is broken on purpose");

    instance.terminate()?;
    assert!(!Path::new(config).parent().unwrap().exists(), "the demo left its data");
    assert!(!instance.data_dir().exists(), "the demo used the real data directory");
    Ok(())
}

#[test]
fn the_demo_runs_beside_an_instance_that_has_the_ports() -> Result<()> {
    let mut instance = Instance::new(BINARY, "")?;
    let _holders = [TcpListener::bind(instance.http)?, TcpListener::bind(instance.mqtt)?];
    let introduction = start(&mut instance)?;
    instance.http = introduction.split_once("http://").unwrap().1.lines().next().unwrap().parse()?;
    instance.wait_for("readings", |status| status.stored > 0)?;
    assert!(!fs::exists(instance.data_dir())?);
    instance.terminate()
}

fn start(instance: &mut Instance) -> Result<String> {
    instance.spawn(&["demo"])?;
    wait_until("the introduction", || Ok(Some(instance.logs()).filter(|printed| printed.contains("Ctrl-C"))))
}
