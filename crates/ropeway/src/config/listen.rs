//! `[mqtt]` and `[http]`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use bytesize::ByteSize;
use serde::Deserialize;

use super::{Invalid, values};

/// Less than this leaves no room for a CONNECT with an ordinary client id.
const MIN_PACKET: ByteSize = ByteSize::b(128);
/// The most that MQTT can express.
const MAX_PACKET: ByteSize = ByteSize::mib(256);

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an [mqtt] section")]
pub struct MqttConfig {
    #[serde(deserialize_with = "values::address")]
    pub listen: SocketAddr,
    #[serde(deserialize_with = "values::size")]
    pub max_packet_size: ByteSize,
    #[serde(deserialize_with = "values::flag")]
    allow_anonymous: bool,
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
        refuse_exposure("mqtt", self.listen, self.allow_anonymous, "publish")
    }
}

impl HttpConfig {
    /// Where a command on this machine reaches the API.
    pub fn local_address(&self) -> SocketAddr {
        reachable(self.listen)
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        refuse_exposure("http", self.listen, self.allow_anonymous, "read the status")
    }
}

impl Default for MqttConfig {
    fn default() -> Self {
        Self { listen: (Ipv4Addr::LOCALHOST, 1883).into(), max_packet_size: ByteSize::mib(1), allow_anonymous: false }
    }
}

impl Default for HttpConfig {
    fn default() -> Self {
        Self { listen: (Ipv4Addr::LOCALHOST, 8080).into(), allow_anonymous: false }
    }
}

fn refuse_exposure(section: &str, listen: SocketAddr, allow_anonymous: bool, action: &str) -> Result<(), Invalid> {
    if allow_anonymous || listen.ip().to_canonical().is_loopback() {
        return Ok(());
    }
    let message = format!(
        "this address is beyond loopback and there is no authentication, so anyone who reaches it could {action}; \
         if the network is trusted, add `allow_anonymous = true` to [{section}]"
    );
    Err(Invalid::at(&[section, "listen"], message))
}

fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    address
}
