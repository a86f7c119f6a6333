//! The config file, through `ropeway check`.

use std::fs;

use anyhow::Result;
use ropeway_testkit::instance::Instance;

use crate::support::{BINARY, Ran, assert_mentions, ran};

fn check(config: &str) -> Result<Ran> {
    check_with(config, "")
}

fn check_with(config: &str, variable: &str) -> Result<Ran> {
    let instance = Instance::new(BINARY, "")?;
    fs::write(instance.dir().join("ropeway.toml"), config)?;
    ran(instance.command(&["check"]).env("GIVEN", variable).env_remove("NOT_GIVEN"))
}

#[test]
fn no_file_and_an_empty_file_give_the_defaults() -> Result<()> {
    let instance = Instance::new(BINARY, "")?;
    fs::remove_file(instance.dir().join("ropeway.toml"))?;
    for report in [instance.stdout(&["check"])?, check("")?.expect(0, &[]).stdout] {
        assert_mentions(&report, &["127.0.0.1:1883", "127.0.0.1:8080", "telemetry", "10.0 GiB"]);
    }
    assert_eq!(fs::read_dir(instance.dir())?.count(), 0, "check changes nothing");
    Ok(())
}

#[test]
fn a_named_file_comes_before_or_after_the_command_and_holds_the_data_beside_it() -> Result<()> {
    let instance = Instance::new(BINARY, "")?;
    fs::create_dir(instance.dir().join("site"))?;
    fs::write(instance.dir().join("site/plant.toml"), "data_dir = \"data\"")?;
    for arguments in [["-c", "site/plant.toml", "check"], ["check", "-c", "site/plant.toml"]] {
        assert_mentions(&instance.stdout(&arguments)?, &["/site/data/log"]);
    }
    ran(&mut instance.command(&["run", "-c", "plant.toml"]))?.expect(2, &["cannot read the config plant.toml"]);
    Ok(())
}

#[test]
fn a_mistake_shows_its_line_and_the_remedy() -> Result<()> {
    for (config, phrases) in [
        ("\n[mqtt]\nlisen = \"x\"", &["ropeway.toml:3:", "lisen = ", "did you mean `listen`?"][..]),
        ("[stream.a]\ntopic = \"a\"", &["line 1", "did you mean `streams`?"]),
        ("[streams.a]\ntopic = \"a\"\nsplitt = \"b\"", &["line 3", "did you mean `split`?"]),
        ("[streams.a]\ntopic = \"a\"\nperiod = \"weekly\"", &["line 3", "did you mean `week`?"]),
        ("[streams.a]\ntopic = \"a\"\n[streams.b]\n\ntopic = \"a/#/b\"", &["line 5", "#"]),
        ("[streams.a]\ntopic = \"a\"\n\ndevice = \"{open\"", &["line 4"]),
        ("\n\nignore = [\"a/#/b\"]", &["line 3"]),
        ("[log]\nmax_size = 10GiB", &["line 2", "must be quoted"]),
        ("[log]\nmax_size = ${GIVEN}", &["line 2", "put the variable in quotes"]),
        ("[log]\nmax_size\u{a0}= \"1GiB\"", &["line 2", "non-breaking space"]),
        ("data_dir = “data”", &["line 1", "straight quotes"]),
        ("data_dir = \"plant\\data\"", &["line 1", "single quotes"]),
        ("listen = 1883", &["line 1", "the nearest valid name is"]),
        ("[log]\nmax_size = \"lots\"", &["line 2", "512MiB"]),
        ("[log]\nmax_size = 10", &["line 2", "10 B", "at least 1MiB"]),
        ("[flow]\nmemory_limit = \"1MiB\"", &["line 2", "at least 16.0 MiB"]),
        ("[mqtt]\nmax_packet_size = \"200MiB\"", &["line 2", "memory_limit of at least 800.0 MiB"]),
        ("[mqtt]\nmax_packet_size = \"1GiB\"", &["line 2", "256.0 MiB"]),
        ("[store]\nmax_delay = 2", &["line 2", "with its unit"]),
        ("[workers]\nmax = 0", &["line 2", "at least 1"]),
        ("[http]\nlisten = \"127.0.0.1\"", &["line 2", "and a port"]),
        ("data_dir = \"~/data\"", &["line 1", "${HOME}"]),
        ("\ndata_dir = \"${NOT_GIVEN}\"", &["line 2", "NOT_GIVEN is not set"]),
    ] {
        check(config)?.expect(2, phrases);
    }
    Ok(())
}

#[test]
fn values_are_read_as_people_write_them_also_from_windows() -> Result<()> {
    let config = "\u{feff}[mqtt]\r\nlisten = \"localhost:1999\"\r\nmax_packet_size = 65536\r\n[http]\r\nlisten = 8999\r\n\
                  [flow]\r\nmemory_limit = \"1 gb\"\r\n[log]\r\nmax_size = \"1.5GiB\"\r\n[store]\r\nmax_delay = \"0.5 s\"\r\n";
    assert_mentions(&check(config)?.expect(0, &[]).stdout, &["127.0.0.1:1999", "127.0.0.1:8999", "1.5 GiB"]);
    check(&format!("{config}max_dealy = 1\r\n"))?.expect(2, &["ropeway.toml:12:1", "did you mean `max_delay`?"]);
    Ok(())
}

#[test]
fn listening_beyond_loopback_needs_consent_in_that_section() -> Result<()> {
    for (section, other) in [("mqtt", "http"), ("http", "mqtt")] {
        let exposed = format!("[{section}]\nlisten = \"0.0.0.0:1999\"\n");
        let remedy = format!("`allow_anonymous = true` to [{section}]");
        check(&format!("{exposed}[{other}]\nallow_anonymous = true"))?
            .expect(2, &["line 2", "no authentication", &remedy]);
        check(&format!("{exposed}allow_anonymous = true"))?.expect(0, &[]);
    }
    Ok(())
}

#[test]
fn a_variable_stays_one_value_and_comments_are_left_alone() -> Result<()> {
    let value = "a\" # \\n ${NOT_GIVEN} '\n[mqtt]";
    let report = check_with("# ${NOT_GIVEN}\ndata_dir = \"x-${GIVEN}-$${GIVEN}\"", value)?.expect(0, &[]).stdout;
    assert_mentions(&report, &[&format!("/x-{value}-${{GIVEN}}/log")]);
    check_with("workers.max = \"${GIVEN}\"", "3")?.expect(0, &[]);
    Ok(())
}

#[test]
fn secrets_never_show_in_errors() -> Result<()> {
    for config in [
        "log.max_size = \"${GIVEN}\"",
        "mqtt = \"${GIVEN}\"",
        "ignore = [\"${GIVEN}\"]",
        "streams.a.topic = \"${GIVEN}\"",
        "streams.a = { topic = \"a\", period = \"${GIVEN}\" }",
        "streams.a = { topic = \"a\", time = { field = \"t\", zone = \"${GIVEN}\" } }",
        "[stor]\nurl = \"mongodb://user:hunter2@host\"\n[mqtt]\npassword = \"hunter2",
        "[store]\nuri = \"mongodb://user:hunter2@host\"",
    ] {
        let ran = check_with(config, "1 \"hunter2\"/#/{")?.expect(2, &["line "]);
        assert!(!ran.stderr.contains("hunter2"), "{}", ran.stderr);
    }
    Ok(())
}

#[test]
fn a_data_directory_that_cannot_exist_fails_the_check() -> Result<()> {
    check("data_dir = \"ropeway.toml/data\"")?.expect(1, &["ropeway.toml is not a directory", "data_dir"]);
    Ok(())
}
