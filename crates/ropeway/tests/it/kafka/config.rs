use std::fs;

use anyhow::Result;
use ropeway_testkit::{instance::Instance, process::free_port};

use super::Site;
use crate::support::{BINARY, Ran, assert_mentions, ran};

/// With one cluster, `main`, on a port where nothing listens.
fn command(arguments: &[&str], config: &str) -> Result<Ran> {
    let instance = Instance::new(BINARY, "")?;
    let cluster = format!("[kafka.main]\nbrokers = [\"127.0.0.1:{}\"]", free_port());
    fs::write(instance.dir().join("ropeway.toml"), config.replace("MAIN", &cluster))?;
    ran(&mut instance.command(arguments))
}

#[test]
fn a_mistake_in_the_kafka_settings_shows_its_line_and_the_remedy() -> Result<()> {
    let source = "MAIN\n[sources.a]\nkind = \"kafka\"\ncluster = \"main\"";
    for (config, phrases) in [
        ("[log]\nkafka = \"other\"\nMAIN", &["line 2", "add [kafka.other]"][..]),
        ("[log]\nread = [\"a\"]", &["line 2", "is for a Kafka log"]),
        ("[log]\nkafka = \"main\"\nread = [\"iot/#\"]\nMAIN", &["line 3", "not a Kafka topic or pattern"]),
        ("[log]\nkafka = \"main\"\nstart = \"latest\"\nMAIN", &["line 3", "for the topics in `read`"]),
        ("[log]\nkafka = \"main\"\nread = [\"a\"]\nstart = \"now\"\nMAIN", &["line 4", "group:NAME"]),
        ("[log]\nkafka = \"main\"\nread = [\"a\"]\nstart = \"group:ropeway\"\nMAIN", &["line 4", "own group"]),
        ("[kafka.main]", &["line 1", "`brokers`"]),
        ("MAIN\nbroker = []", &["line 3", "did you mean `brokers`?"]),
        ("MAIN\nsasl = \"plain\"", &["give all three"]),
        ("MAIN\nproperties = { acks = 1 }", &["`acks`", "promises"]),
        ("MAIN\nproperties = { client.rack = \"a\" }", &["line 3", "in quotes"]),
        (&format!("{source}\ntopics = []"), &["line 6", "at least one"]),
        (&format!("{source}\ntopics = [\"a\"]\nto = \"{{topik}}\""), &["line 7", "{topic}"]),
        (&format!("{source}\ntopics = [\"a\"]\nmax_size = \"1GiB\""), &["line 7", "only on a Kafka log"]),
        (&format!("{source}\ntopics = [\"*\"]\n[log]\nkafka = \"main\""), &["line 6", "this is a loop"]),
        (
            &format!(
                "{source}\ntopics = [\"iot.*\"]{}\ntopics = [\"iot.hot.*\"]",
                source.replace("MAIN", "").replace(".a]", ".b]")
            ),
            &["line 10", "the source `a` also copies", "stored twice"],
        ),
    ] {
        command(&["check"], config)?.expect(2, phrases);
    }
    Ok(())
}

#[test]
fn no_error_shows_a_secret() -> Result<()> {
    for line in [
        "password = \"hunter2\"",
        "pasword = 1\npassword = \"hunter2\"",
        "properties = { \"ssl.key.password\" = \"hunter2\", a = [] }",
        "properties = { \"sasl.oauthbearer.client.secret\" = \"hunter2\", a = [] }",
        "properties = { \"ssl.key.pem\" = \"hunter2\", a = [] }",
        "properties = { \"no.such.property\" = \"hunter2\" }",
    ] {
        let ran = command(&["check"], &format!("MAIN\n{line}"))?.expect(2, &[]);
        assert!(!ran.stderr.contains("hunter2"), "{}", ran.stderr);
    }
    Ok(())
}

#[test]
fn sqlite_is_refused_for_a_kafka_log_with_the_reason() -> Result<()> {
    for arguments in [&["check"][..], &["run"], &["run", "--only", "readers"]] {
        let phrases = ["several instances can share", "SQLite", "`url` under [store]", "kind = \"kafka\""];
        command(arguments, "[log]\nkafka = \"main\"\nMAIN")?.expect(2, &phrases);
    }
    Ok(())
}

#[test]
fn check_names_a_cluster_that_is_down() -> Result<()> {
    let config = "MAIN\n[sources.a]\nkind = \"kafka\"\ncluster = \"main\"\ntopics = [\"a\"]";
    command(&["check"], config)?.expect(1, &["Kafka cluster `main`", "Connection refused"]);
    Ok(())
}

#[test]
#[ignore = "needs Kafka and MongoDB: run cargo xtask test"]
fn check_warns_about_replication_and_finds_a_loop_under_another_address() -> Result<()> {
    let site = Site::new()?;
    site.client.create(&site.name, 2, &[])?;
    let instance = Instance::new(BINARY, &site.config(""))?;
    let expected =
        ["partitions: 2", "replication factor of 1 and min.insync.replicas of 1", "retention.ms", "no topic matches"];
    assert_mentions(&instance.stdout(&["check"])?, &expected);

    let alias = site.kafka.address().replace("127.0.0.1", "localhost");
    let source = "[sources.a]\nkind = \"kafka\"\ncluster = \"alias\"\ntopics = [\"*\"]";
    instance.configure(&format!("{}[kafka.alias]\nbrokers = [\"{alias}\"]\n{source}", site.config("")))?;
    ran(&mut instance.command(&["check"]))?.expect(2, &["this is a loop"]);
    Ok(())
}
