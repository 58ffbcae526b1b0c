//! The steps of the connection manager, and the reasons that it gives.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Errno;

/// One step in the life of a listener or a connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Connection {
    pub step: ConnectionStep,
    /// This side's address and port.
    pub address: Option<String>,
    /// The peer's.
    pub peer_address: Option<String>,
    /// The time since the request was sent or received, if we saw that. At `established` it is the set-up time.
    pub elapsed_ns: Option<u64>,
    /// Why, for a reject.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<RejectReason>,
    /// Why, for any other failure.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub errno: Option<Errno>,
}

/// What became of a listener or a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ConnectionStep {
    /// This side began to listen.
    Listening,
    /// This side asked for a connection, or for a datagram address.
    RequestSent,
    /// A peer asked.
    RequestReceived,
    /// A peer's request was dropped, because the listener's backlog was full. The peer will ask again.
    BacklogFull,
    /// The connection is ready, or the datagram address was granted.
    Established,
    /// The peer rejected the connection.
    Rejected,
    /// This side rejected the connection, or gave up on its own request.
    RejectSent,
    /// The peer never answered during set-up.
    TimedOut,
    /// The peer's address could not be resolved to a device and a neighbour.
    AddressFailed,
    /// No path to the peer was found.
    RouteFailed,
    /// Set-up failed in some other way.
    Failed,
    /// This side ended the connection. The errno is ETIMEDOUT in a second event, if the peer never answers.
    Disconnected,
    /// The peer ended it, or the peer's process exited.
    PeerDisconnected,
    /// A step that a newer rdmatrace recorded.
    #[serde(other)]
    Unknown,
}

/// Why a connection was rejected, as the InfiniBand connection manager numbers it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RejectReason {
    pub code: u32,
    /// The name of the kernel's constant, without its prefix.
    pub name: String,
}

impl RejectReason {
    /// The sender gave up waiting.
    pub const TIMEOUT: u32 = 4;
    /// Nobody listens on that port.
    pub const INVALID_SERVICE_ID: u32 = 8;
    /// The QP is still known from an earlier connection.
    pub const STALE_CONN: u32 = 10;
    /// The program rejected it.
    pub const CONSUMER_DEFINED: u32 = 28;

    /// The reason numbered `code`.
    pub fn new(code: u32) -> Self {
        const NAMES: &str = "UNKNOWN NO_QP NO_EEC NO_RESOURCES TIMEOUT UNSUPPORTED INVALID_COMM_ID \
            INVALID_COMM_INSTANCE INVALID_SERVICE_ID INVALID_TRANSPORT_TYPE STALE_CONN RDC_NOT_EXIST INVALID_GID \
            INVALID_LID INVALID_SL INVALID_TRAFFIC_CLASS INVALID_HOP_LIMIT INVALID_PACKET_RATE INVALID_ALT_GID \
            INVALID_ALT_LID INVALID_ALT_SL INVALID_ALT_TRAFFIC_CLASS INVALID_ALT_HOP_LIMIT INVALID_ALT_PACKET_RATE \
            PORT_CM_REDIRECT PORT_REDIRECT INVALID_MTU INSUFFICIENT_RESP_RESOURCES CONSUMER_DEFINED \
            INVALID_RNR_RETRY DUPLICATE_LOCAL_COMM_ID INVALID_CLASS_VERSION INVALID_FLOW_LABEL \
            INVALID_ALT_FLOW_LABEL UNKNOWN VENDOR_OPTION_NOT_SUPPORTED";
        Self { code, name: NAMES.split(' ').nth(code as usize).unwrap_or("UNKNOWN").to_owned() }
    }

    /// What it means in plain words, where the name does not say.
    pub fn meaning(&self) -> Option<&'static str> {
        match self.code {
            Self::TIMEOUT => Some("the side that asked gave up waiting"),
            Self::INVALID_SERVICE_ID => Some("nobody listens on that port"),
            Self::STALE_CONN => Some("the QP is still known from an earlier connection"),
            Self::CONSUMER_DEFINED => Some("the program refused, or nobody listens on that address"),
            _ => None,
        }
    }
}

impl fmt::Display for RejectReason {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} ({})", self.name, self.code)?;
        self.meaning().map_or(Ok(()), |meaning| write!(formatter, ", {meaning}"))
    }
}

impl fmt::Display for Connection {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        use ConnectionStep::*;
        let [here, peer] = [&self.address, &self.peer_address]
            .map(|address| address.as_deref().unwrap_or("an unknown address"));
        match self.step {
            Listening => write!(formatter, "listening on {here}"),
            RequestSent => write!(formatter, "connecting from {here} to {peer}"),
            RequestReceived => write!(formatter, "request from {peer} to {here}"),
            BacklogFull => write!(formatter, "request from {peer} dropped: the backlog of {here} is full"),
            Established => write!(formatter, "connected {here} with {peer}"),
            Rejected => write!(formatter, "rejected by {peer}"),
            RejectSent => write!(formatter, "rejected {peer}"),
            TimedOut => write!(formatter, "no answer from {peer}"),
            AddressFailed => write!(formatter, "cannot resolve {peer}"),
            RouteFailed => write!(formatter, "no path to {peer}"),
            Failed => write!(formatter, "connection with {peer} failed"),
            Disconnected => write!(formatter, "disconnected from {peer}"),
            PeerDisconnected => write!(formatter, "disconnected by {peer}"),
            Unknown => write!(formatter, "a step with {peer} that only a newer rdmatrace knows"),
        }?;
        if let Some(elapsed_ns) = self.elapsed_ns.filter(|elapsed_ns| *elapsed_ns > 0) {
            write!(formatter, " after {:.1?}", std::time::Duration::from_nanos(elapsed_ns))?;
        }
        match (&self.reason, self.errno) {
            (Some(reason), _) => write!(formatter, ": {reason}"),
            (None, Some(errno)) => write!(formatter, ": {errno}"),
            (None, None) => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reasons_have_the_numbers_of_the_kernels_header() {
        let names = [1, 8, 26, 28, 33, 35, 36].map(|code| RejectReason::new(code).name);
        assert_eq!(
            names.join(" "),
            "NO_QP INVALID_SERVICE_ID INVALID_MTU CONSUMER_DEFINED INVALID_ALT_FLOW_LABEL \
             VENDOR_OPTION_NOT_SUPPORTED UNKNOWN"
        );
    }
}
