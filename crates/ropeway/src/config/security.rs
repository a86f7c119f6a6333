//! `[mqtt.tls]` and `[[mqtt.rules]]`.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use ropeway_mqtt::{Rule, RuleFilter};
use serde::{Deserialize, Deserializer, de::Error};

use super::values;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [mqtt.tls] section")]
pub struct TlsConfig {
    #[serde(default = "default_address", deserialize_with = "values::address")]
    pub listen: SocketAddr,
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
    pub client_ca_file: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an [[mqtt.rules]] section")]
pub struct RuleConfig {
    pub(super) users: Option<Vec<String>>,
    publish: Vec<Filter>,
    subscribe: Vec<Filter>,
    deny_subscribe: Vec<Filter>,
}

struct Filter(RuleFilter);

impl RuleConfig {
    pub fn rule(&self) -> Rule {
        let filters = |filters: &[Filter]| filters.iter().map(|filter| filter.0.clone()).collect();
        Rule {
            users: self.users.clone(),
            publish: filters(&self.publish),
            subscribe: filters(&self.subscribe),
            deny_subscribe: filters(&self.deny_subscribe),
        }
    }
}

impl<'de> Deserialize<'de> for Filter {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        RuleFilter::parse(&String::deserialize(input)?).map(Self).map_err(D::Error::custom)
    }
}

fn default_address() -> SocketAddr {
    (Ipv4Addr::LOCALHOST, 8883).into()
}
