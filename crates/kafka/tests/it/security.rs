use std::collections::HashMap;

use anyhow::Result;
use ropeway_core::status::AlarmKind;
use ropeway_kafka::{ClusterConfig, Mechanism, Secret};
use ropeway_testkit::kafka::{Kafka, KafkaOptions, PASSWORD, USER};

use crate::support::{Opened, config, options};

#[test]
#[ignore = "needs Kafka: run cargo xtask test"]
fn tls_and_every_sasl_mechanism_work_and_a_refusal_is_explained_without_the_password() -> Result<()> {
    let kafka = Kafka::start_with(KafkaOptions { secure: true, ..KafkaOptions::default() })?;
    let (ca_file, key_file) = (Some(kafka.certificate()), Some(kafka.private_key()));
    let sasl = |mechanism, password: &str| ClusterConfig {
        ca_file: ca_file.clone(),
        sasl: Some(mechanism),
        username: Some(USER.into()),
        password: Some(Secret(password.into())),
        ..config(kafka.sasl_address())
    };
    let wrong_password = Opened::new(options(sasl(Mechanism::ScramSha256, "not-the-password"), "refused"))?;
    let untrusted = ClusterConfig { ca_file: None, tls: Some(true), ..sasl(Mechanism::Plain, PASSWORD) };
    let untrusted = Opened::new(options(untrusted, "refused"))?;

    let mutual = ClusterConfig {
        ca_file: ca_file.clone(),
        certificate_file: ca_file.clone(),
        key_file,
        ..config(kafka.tls_address())
    };
    let mechanisms = [Mechanism::Plain, Mechanism::ScramSha256, Mechanism::ScramSha512];
    for (number, config) in mechanisms.map(|it| sasl(it, PASSWORD)).into_iter().chain([mutual]).enumerate() {
        let opened = Opened::new(options(config, &format!("secure{number}")))?;
        opened.confirm(opened.send("a", ["7"]))?;
        let mut follower = opened.follow(HashMap::new())?;
        follower.until_read(1)?;
        assert_eq!(follower.numbers(), [7]);
    }

    let alarm = wrong_password.wait_alarm(AlarmKind::LogUnavailable, "Authentication failed")?;
    assert!(!alarm.message.contains("not-the-password"));
    untrusted.wait_alarm(AlarmKind::LogUnavailable, "certificate verify failed").map(drop)
}
