//! Users, tokens and TLS, from the command line to an independent client.

use std::{
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    process::Command,
};

use anyhow::Result;
use ropeway_testkit::{
    instance::{Instance, wait_until},
    packets,
    process::free_port,
};

use crate::support::{BINARY, assert_mentions, ran};

const USERS: &str = "mqtt.users_file = \"users\"";
const PASSWORD: &str = "correct horse";

fn token(instance: &Instance, user: &str) -> Result<String> {
    Ok(instance.stdout(&["passwd", "--token", user])?.trim().replacen(&format!("{user}\t"), "", 1))
}

#[test]
fn passwd_admits_and_removes_users_of_a_running_instance_and_no_secret_is_kept_or_shown() -> Result<()> {
    let mut instance = Instance::new(BINARY, USERS)?;
    ran(&mut instance.command(&["run"]))?.expect(2, &["ropeway passwd"]);
    let (typed, users) = (instance.dir().join("typed"), instance.dir().join("users"));
    fs::write(&typed, format!("{PASSWORD}\r\n"))?;
    ran(instance.command(&["passwd", "ada"]).stdin(File::open(typed)?))?.expect(0, &[]);
    assert_eq!(fs::metadata(&users)?.permissions().mode() & 0o777, 0o600);
    instance.run(&[])?;
    let login = |login| packets::open(instance.mqtt, &packets::connect("c", login, None)).map_err(|it| it.to_string());

    assert_eq!(login(None).unwrap_err(), "refused with code 5");
    assert_eq!(login(Some(["ada", "correct horsf"])).unwrap_err(), "refused with code 4");
    assert_eq!(login(Some([PASSWORD, "ada"])).unwrap_err(), "refused with code 4");
    login(Some(["ada", PASSWORD])).unwrap();
    let token = token(&instance, "g7")?;
    wait_until("the new user", || Ok(login(Some(["g7", &token])).ok()))?;
    let shown = [instance.logs(), instance.get("/api/v1/status")?.1, fs::read_to_string(&users)?].concat();
    assert!(!shown.contains("correct hors") && !shown.contains(&token), "{shown}");

    instance.stdout(&["passwd", "--delete", "g7"])?;
    wait_until("the user to go", || Ok(login(Some(["g7", &token])).err()))?;
    fs::write(&users, format!("ada:{PASSWORD}\n"))?;
    wait_until("a warning", || Ok(instance.logs().contains("line 1 is not NAME:HASH").then_some(())))?;
    login(Some(["ada", PASSWORD])).unwrap();
    let refusal = ran(&mut instance.command(&["check"]))?.expect(2, &["line 1"]);
    assert!(!(refusal.stderr + &instance.logs()).contains(PASSWORD));
    Ok(())
}

#[test]
fn a_config_that_would_not_protect_is_refused() -> Result<()> {
    let instance = Instance::new(BINARY, "")?;
    let tls = "[mqtt.tls]\ncert_file = \"ropeway.toml\"\nkey_file = \"none\"";
    for (config, phrase) in [
        (format!("{tls}\nlisten = \"0.0.0.0:8883\""), "beyond loopback"),
        (format!("mqtt.listen = \"0.0.0.0:1883\"\n{tls}\nclient_ca_file = \"ca\""), "beyond loopback"),
        (tls.into(), "no certificate in PEM format"),
        ("[[mqtt.rules]]\nusers = [\"ada\"]".into(), "nothing proves who a client is"),
        ("[[mqtt.rules]]\npublish = [\"lift-{user}/#\"]".into(), "as whole levels"),
    ] {
        fs::write(instance.dir().join("ropeway.toml"), config)?;
        ran(&mut instance.command(&["check"]))?.expect(2, &[phrase]);
    }
    fs::write(instance.dir().join("ropeway.toml"), format!("{USERS}\nmqtt.listen = \"0.0.0.0:1883\""))?;
    token(&instance, "g7")?;
    ran(&mut instance.command(&["check"]))?.expect(0, &[]);
    Ok(())
}

#[test]
#[ignore = "needs openssl and mosquitto_pub: run cargo xtask test"]
fn tls_admits_a_token_or_a_certificate_of_the_right_authority_as_its_user() -> Result<()> {
    let port = free_port();
    let config = format!(
        "{USERS}\nmqtt.rules = [{{ publish = [\"lift/{{user}}\"] }}]\n\
         [mqtt.tls]\nlisten = {port}\ncert_file = \"server.pem\"\nkey_file = \"server.key\"\n"
    );
    let mut instance = Instance::new(BINARY, &config)?;
    let dir = instance.dir().to_owned();
    let run = |line: String| {
        let mut words = line.split_whitespace();
        ran(Command::new(words.next().unwrap()).args(words).current_dir(&dir))
    };
    let signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:false";
    for (file, subject, extras) in [
        ("ca", "/CN=site", ""),
        ("server", "/CN=localhost", &format!("{signed} -addext subjectAltName=IP:127.0.0.1")),
        ("g7", "/O=lifts/CN=g7", signed),
        ("nameless", "/O=lifts", signed),
        ("stranger", "/CN=g7", "-addext basicConstraints=CA:false"),
    ] {
        let key = format!("-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {file}.key");
        run(format!("openssl req -x509 {key} -out {file}.pem -subj {subject} {extras}"))?.expect(0, &[]);
    }
    let publish = |flags: &str| {
        let ran = run(format!("mosquitto_pub -h 127.0.0.1 -p {port} --cafile ca.pem -V 5 -q 1 -m 1 {flags}"))?;
        anyhow::Ok(ran.code == Some(0) && ran.stderr.is_empty())
    };
    let token = token(&instance, "g8")?;
    instance.run(&[])?;
    assert!(publish(&format!("-t lift/g8 -u g8 -P {token}"))?);
    assert!(!publish("-t lift/g8")?);
    assert_eq!(instance.status()?.accepted, 1);

    instance.configure(&(config + "client_ca_file = \"ca.pem\""))?;
    instance.restart()?;
    assert!(publish("-t lift/g7 --cert g7.pem --key g7.key")?);
    for flags in [
        "-t lift/g8 -u g8 --cert g7.pem --key g7.key",
        "-t lift/g7 --cert stranger.pem --key stranger.key",
        "-t lift/g7 --cert nameless.pem --key nameless.key",
        &format!("-t lift/g8 -u g8 -P {token}"),
    ] {
        assert!(!publish(flags)?, "{flags}");
    }
    assert_eq!(instance.status()?.accepted, 1);
    assert_mentions(&instance.logs(), &["exactly one common name", "publish to \"lift/g8\""]);
    Ok(())
}
