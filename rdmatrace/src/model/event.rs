//! Things that happened at one moment.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{AsyncEvent, Connection, Errno, Id, QpState, Status};

/// Whom an event or a finding is about, as far as is known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Subject {
    /// Only in the report of several runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// Likewise: its place in `fleet.runs`, within which `object` is one object's id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<usize>,
    pub pid: Option<u32>,
    pub device: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u8>,
    pub qp_num: Option<u32>,
    /// The id of the narrowest object concerned: an EP, EVD, SRQ, IA, port or process.
    pub object: Option<Id>,
}

impl fmt::Display for Subject {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let parts = [
            self.host.clone(),
            self.pid.map(|pid| format!("pid {pid}")),
            self.device.clone(),
            self.port.map(|port| format!("port {port}")),
            self.qp_num.map(|qp_num| format!("QP {qp_num}")),
        ];
        formatter.pad(&parts.into_iter().flatten().collect::<Vec<_>>().join(" "))
    }
}

/// Something that happened at one moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Event {
    pub time_ns: u64,
    #[serde(flatten)]
    pub subject: Subject,
    #[serde(flatten)]
    pub what: EventKind,
}

/// What an event says. It displays as a short phrase.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum EventKind {
    /// A process opened a device.
    DeviceOpened,
    /// A process that had used RDMA, or that was named, exited.
    Exited,
    /// A QP changed state; `asked` if by a call of the program.
    QpState { from: QpState, to: QpState, asked: bool },
    /// A port changed its logical state, such as from "ACTIVE" to "DOWN". `from` is null for a new port.
    PortState { from: Option<String>, to: String },
    /// A QP's first completion with an error other than a flush.
    CompletionError { status: Status },
    /// A control call failed. `arguments` has what it was given, and the process's use of its limits at the time.
    CallFailed { call: String, errno: Option<Errno>, arguments: BTreeMap<String, u64> },
    /// A control call succeeded after the same call had failed on that IA.
    CallRecovered { call: String },
    /// The connection manager took a step.
    Connection(Connection),
    /// The kernel raised an asynchronous error, whether or not the program reads it. A QP or CQ has each once.
    AsyncError { event: AsyncEvent },
    /// A kind of event that a newer rdmatrace recorded.
    #[serde(other)]
    Unknown,
}

impl fmt::Display for EventKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::DeviceOpened => write!(formatter, "opened the device"),
            Self::Exited => write!(formatter, "exited"),
            Self::QpState { from, to, asked: true } => write!(formatter, "{from} -> {to}"),
            Self::QpState { from, to, asked: false } => {
                write!(formatter, "{from} -> {to}, with no call seen")
            }
            Self::PortState { from: Some(from), to } => write!(formatter, "{from} -> {to}"),
            Self::PortState { from: None, to } => write!(formatter, "appeared, {to}"),
            Self::CompletionError { status } => write!(formatter, "completion with {status}"),
            Self::CallFailed { call, errno: Some(errno), .. } => write!(formatter, "{call} failed: {errno}"),
            Self::CallFailed { call, errno: None, .. } => write!(formatter, "{call} failed"),
            Self::CallRecovered { call } => write!(formatter, "{call} succeeded again"),
            Self::Unknown => write!(formatter, "an event that only a newer rdmatrace knows"),
            Self::Connection(connection) => connection.fmt(formatter),
            Self::AsyncError { event } => write!(formatter, "asynchronous error {event}"),
        }
    }
}
