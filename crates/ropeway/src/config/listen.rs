//! `[mqtt]` and `[http]`.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
};

use bytesize::ByteSize;
use ropeway_mqtt::{BrokerOptions, ListenerOptions};
use serde::Deserialize;

use super::{
    Invalid,
    flow::some_size,
    security::{RuleConfig, TlsConfig},
    values,
};

/// Less than this leaves no room for a CONNECT with an ordinary client id.
const MIN_PACKET: ByteSize = ByteSize::b(128);
/// The most that MQTT can express.
const MAX_PACKET: ByteSize = ByteSize::mib(256);
/// Retained messages are saved together, while intake waits.
const MAX_RETAINED: ByteSize = ByteSize::gib(1);

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an [mqtt] section")]
pub struct MqttConfig {
    #[serde(deserialize_with = "values::address")]
    pub listen: SocketAddr,
    #[serde(deserialize_with = "values::size")]
    pub max_packet_size: ByteSize,
    #[serde(deserialize_with = "values::flag")]
    pub allow_anonymous: bool,
    #[serde(deserialize_with = "values::count")]
    pub max_connections: usize,
    pub users_file: Option<PathBuf>,
    pub tls: Option<TlsConfig>,
    pub rules: Vec<RuleConfig>,
    #[serde(deserialize_with = "values::count")]
    pub prefetch: usize,
    #[serde(deserialize_with = "values::count")]
    pub max_subscriptions: usize,
    #[serde(deserialize_with = "some_size")]
    pub max_retained_size: Option<ByteSize>,
    pub websocket: Option<WebSocketConfig>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an [mqtt.websocket] section")]
pub struct WebSocketConfig {
    #[serde(deserialize_with = "values::address")]
    pub listen: SocketAddr,
    /// With the certificates of `[mqtt.tls]`.
    #[serde(deserialize_with = "values::flag")]
    pub tls: bool,
    pub origins: Vec<String>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an [http] section")]
pub struct HttpConfig {
    #[serde(deserialize_with = "values::address")]
    pub listen: SocketAddr,
    #[serde(deserialize_with = "values::flag")]
    allow_anonymous: bool,
}

impl MqttConfig {
    /// Where a command on this machine reaches the listener.
    pub fn local_address(&self) -> SocketAddr {
        reachable(self.listen)
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        if !(MIN_PACKET..=MAX_PACKET).contains(&self.max_packet_size) {
            let message = format!("max_packet_size must be from {MIN_PACKET} to {MAX_PACKET}");
            return Err(Invalid::at(&["mqtt", "max_packet_size"], message));
        }
        if !self.has_authentication() && self.rules.iter().any(|rule| rule.users.is_some()) {
            let message = "a rule names users, but nothing proves who a client is; set `users_file` under [mqtt]";
            return Err(Invalid::at(&["mqtt", "rules"], message));
        }
        let action = "publish and subscribe; set `users_file` under [mqtt] and run `ropeway passwd`, or";
        if !(1..=u16::MAX.into()).contains(&self.prefetch) {
            return Err(Invalid::at(&["mqtt", "prefetch"], "prefetch must be from 1 to 65535"));
        }
        if self.max_retained_size > Some(MAX_RETAINED) {
            let message = format!("max_retained_size must be at most {MAX_RETAINED}");
            return Err(Invalid::at(&["mqtt", "max_retained_size"], message));
        }
        if let Some(websocket) = &self.websocket {
            websocket.validate(self.tls.is_some())?;
            let is_checked = if websocket.tls { self.has_authentication() } else { self.users_file.is_some() };
            refuse_exposure(&["mqtt", "websocket"], websocket.listen, self.allow_anonymous || is_checked, action)?;
        }
        if let Some(tls) = &self.tls {
            refuse_exposure(&["mqtt", "tls"], tls.listen, self.allow_anonymous || self.has_authentication(), action)?;
        }
        refuse_exposure(&["mqtt"], self.listen, self.allow_anonymous || self.users_file.is_some(), action)
    }

    pub fn has_authentication(&self) -> bool {
        self.users_file.is_some() || self.tls.as_ref().is_some_and(|tls| tls.client_ca_file.is_some())
    }

    /// A relative path starts at the config file's directory.
    pub(super) fn locate_files(&mut self, config: Option<&Path>) {
        let base = config.and_then(Path::parent).filter(|dir| *dir != Path::new("")).unwrap_or(Path::new("."));
        let tls = self
            .tls
            .iter_mut()
            .flat_map(|tls| [&mut tls.cert_file, &mut tls.key_file].into_iter().chain(&mut tls.client_ca_file));
        tls.chain(&mut self.users_file).for_each(|file| *file = base.join(&file));
    }
}

impl WebSocketConfig {
    fn validate(&self, has_certificate: bool) -> Result<(), Invalid> {
        if self.tls && !has_certificate {
            let message = "this needs the certificate and key of an [mqtt.tls] section";
            return Err(Invalid::at(&["mqtt", "websocket", "tls"], message));
        }
        let is_origin = |text: &String| text.split_once("://").is_some_and(|(_, host)| !host.contains(['/', '*']));
        if !self.origins.iter().all(is_origin) {
            let message = "an origin is a scheme, a host and any port, such as \"https://hmi.example:8443\"";
            return Err(Invalid::at(&["mqtt", "websocket", "origins"], message));
        }
        Ok(())
    }
}

impl HttpConfig {
    /// Where a command on this machine reaches the API.
    pub fn local_address(&self) -> SocketAddr {
        reachable(self.listen)
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        refuse_exposure(&["http"], self.listen, self.allow_anonymous, "read the status;")
    }
}

impl Default for MqttConfig {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 1883).into(),
            max_packet_size: ByteSize::mib(1),
            allow_anonymous: false,
            max_connections: ListenerOptions::default().max_connections as usize,
            users_file: None,
            tls: None,
            rules: Vec::new(),
            prefetch: BrokerOptions::default().prefetch.into(),
            max_subscriptions: BrokerOptions::default().max_subscriptions,
            max_retained_size: None,
            websocket: None,
        }
    }
}

impl Default for WebSocketConfig {
    fn default() -> Self {
        Self { listen: (Ipv4Addr::LOCALHOST, 8083).into(), tls: false, origins: Vec::new() }
    }
}

impl Default for HttpConfig {
    fn default() -> Self {
        Self { listen: (Ipv4Addr::LOCALHOST, 8080).into(), allow_anonymous: false }
    }
}

fn refuse_exposure(table: &[&str], listen: SocketAddr, is_permitted: bool, action: &str) -> Result<(), Invalid> {
    if is_permitted || listen.ip().to_canonical().is_loopback() {
        return Ok(());
    }
    let message = format!(
        "this address is beyond loopback and there is no authentication, so anyone who reaches it could {action} \
         if the network is trusted, add `allow_anonymous = true` to [{}]",
        table[0]
    );
    Err(Invalid::at(&[table, &["listen"]].concat(), message))
}

fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    address
}
