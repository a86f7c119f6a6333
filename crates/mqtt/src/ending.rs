//! Why a connection ends: one place for the log's wording and the MQTT 5 reason code.

use std::{io, time::Duration};

use rmqtt_codec::{error::DecodeError, v5::DisconnectReasonCode};
use ropeway_core::log::LogError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Ending {
    #[error("the client disconnected")]
    Disconnected,
    #[error("the client closed the socket")]
    Closed,
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("another connection took over its client id")]
    TakenOver,
    #[error("ropeway is shutting down")]
    ShuttingDown,

    #[error("malformed packet: {0}")]
    Malformed(&'static str),
    #[error("malformed packet: {0}")]
    Undecodable(#[from] DecodeError),
    #[error("protocol error: {0}")]
    Violation(&'static str),
    #[error("invalid topic: {0}")]
    Topic(&'static str),
    #[error("topic alias {0} is outside the advertised range")]
    Alias(u16),
    #[error("its topic aliases exceed {0} bytes; use fewer or shorter ones")]
    AliasQuota(usize),
    #[error("a {what} of {bytes} bytes is over the limit of {limit}; send less or raise [mqtt] max_packet_size")]
    TooLarge { what: &'static str, bytes: usize, limit: usize },
    #[error("a packet of {bytes} bytes is over the limit of {limit} for anything but PUBLISH")]
    ControlTooLarge { bytes: usize, limit: usize },
    #[error("not MQTT 3.1, 3.1.1 or 5")]
    Version,
    #[error("an empty client id needs a clean session")]
    ClientId,
    #[error("enhanced authentication is not supported")]
    AuthMethod,

    #[error("its topic has more than {0} levels")]
    TooDeep(usize),
    #[error("its client id is longer than {0} bytes")]
    LongClientId(usize),
    #[error("it gave no user name or certificate; create one with `ropeway passwd`, or set [mqtt] allow_anonymous")]
    Anonymous,
    #[error("its user name is not in the users file")]
    UnknownUser,
    #[error("wrong password or token for user {0:?}")]
    WrongPassword(String),
    #[error("too many passwords are waiting to be checked; give devices tokens")]
    PasswordQueue,
    #[error("no rule under [[mqtt.rules]] lets it publish to {0:?}")]
    Forbidden(String),
    #[error("{0} connections are open; raise [mqtt] max_connections and the limit on open files (ulimit -n)")]
    Crowded(u64),

    #[error("no CONNECT within {0:?}")]
    NoConnect(Duration),
    #[error("nothing heard for {0:?}, one and a half times its keep-alive")]
    KeepAlive(Duration),
    #[error("it stalled after {received} of a packet's {bytes} bytes while others waited for the room")]
    Stalled { received: usize, bytes: usize },
    #[error("an earlier connection with its client id is still waiting for the log")]
    Busy,
    #[error("its messages were not accepted: {0}")]
    Log(LogError),
    #[error("it sent more than {0} messages without waiting for an acknowledgement, its Receive Maximum")]
    ReceiveMaximum(u16),
    #[error("retained messages would exceed {0} bytes; clear some, or raise [mqtt] max_retained_size")]
    RetainedQuota(usize),
    #[error("it has not read its messages for {0:?} while other subscribers waited for the room")]
    NotReading(Duration),
    #[error("its messages cannot be delivered: {0}")]
    Unreadable(LogError),
}

impl Ending {
    #[cold]
    pub fn forbidden(topic: &[u8]) -> Self {
        Self::Forbidden(String::from_utf8_lossy(&topic[..topic.len().min(200)]).into_owned())
    }

    /// Whether the operator should hear of it.
    pub fn is_fault(&self) -> bool {
        !matches!(self, Self::Disconnected | Self::Closed | Self::Io(_) | Self::ShuttingDown)
    }

    /// What an MQTT 5 client is told in DISCONNECT, unless it has gone.
    pub fn reason_code(&self) -> Option<DisconnectReasonCode> {
        use DisconnectReasonCode as Code;
        Some(match self {
            Self::Disconnected | Self::Closed | Self::Io(_) | Self::NoConnect(_) => return None,
            Self::TakenOver => Code::SessionTakenOver,
            Self::ShuttingDown => Code::ServerShuttingDown,
            Self::Malformed(_) | Self::Undecodable(_) => Code::MalformedPacket,
            Self::Violation(_) | Self::Version | Self::ClientId => Code::ProtocolError,
            Self::LongClientId(_) => Code::ProtocolError,
            Self::Anonymous | Self::UnknownUser | Self::WrongPassword(_) | Self::Forbidden(_) => Code::NotAuthorized,
            Self::Crowded(_) => Code::QuotaExceeded,
            Self::Topic(_) | Self::TooDeep(_) => Code::TopicNameInvalid,
            Self::Alias(_) => Code::TopicAliasInvalid,
            Self::AliasQuota(_) | Self::Stalled { .. } => Code::QuotaExceeded,
            Self::TooLarge { .. } | Self::ControlTooLarge { .. } => Code::PacketTooLarge,
            Self::AuthMethod => Code::BadAuthenticationMethod,
            Self::KeepAlive(_) => Code::KeepAliveTimeout,
            Self::Busy | Self::PasswordQueue => Code::ServerBusy,
            Self::Log(_) | Self::Unreadable(_) => Code::UnspecifiedError,
            Self::ReceiveMaximum(_) => Code::ReceiveMaximumExceeded,
            Self::RetainedQuota(_) | Self::NotReading(_) => Code::QuotaExceeded,
        })
    }
}
