//! What the recordings of several runs show together. Each moment is counted from the start of its own run.

use schemars::JsonSchema;
use serde::Serialize;

use super::{Engine, Failure, Id, QpState, Timed};

/// The part of a report that joins several runs.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct Fleet {
    /// By host, then by start.
    pub runs: Vec<FleetRun>,
    /// The connections whose two ends were both recorded.
    pub connections: Vec<Pair>,
    /// How many QPs have a peer that is not among the runs, or that cannot be told from another.
    pub unpaired: u64,
    /// Who asks what of whom, the most bytes first.
    pub flows: Vec<Flow>,
    /// The QPs with the longest 99th percentile of latency, the slowest first.
    pub slowest: Vec<Slow>,
    /// The QPs that are stuck, or were.
    pub stalled: Vec<Incident>,
    /// The QPs whose work failed.
    pub failures: Vec<Incident>,
}

/// One run.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct FleetRun {
    pub host: String,
    pub kernel: String,
    pub engine: Engine,
    /// When counting began by that host's clock, in nanoseconds since 1970.
    pub started_unix_ns: u64,
    pub from_s: f64,
    pub elapsed_s: f64,
    pub qps: u64,
    pub findings: u64,
    /// Whether no verbs call was missed.
    pub complete: bool,
}

/// One process's use of one device, in one run.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
pub struct Party {
    /// Its place in `runs`.
    pub run: usize,
    pub host: String,
    pub pid: Option<u32>,
    pub comm: String,
    pub device: String,
}

/// One QP.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct End {
    #[serde(flatten)]
    pub party: Party,
    pub qp_num: u32,
    /// Its id within its run.
    pub id: Id,
}

/// Two QPs that each name the other's address and number.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Pair {
    pub ends: [End; 2],
    /// False where the same two numbers were used several times, so that time or order had to decide.
    pub certain: bool,
}

/// What the QPs of one party asked of one peer.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Flow {
    pub from: Party,
    /// Null if the other end was not paired.
    pub to: Option<Party>,
    /// The GID or LID of an end that was not paired.
    pub to_address: Option<String>,
    pub qps: u64,
    pub requests: Option<u64>,
    /// The payload of sends and writes.
    pub sent_bytes: Option<u64>,
    /// The payload of reads, which flows the other way.
    pub read_bytes: Option<u64>,
    /// From the PSNs.
    pub packets: Option<u64>,
}

/// The slowest kind of operation of one QP.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Slow {
    pub end: End,
    pub peer: Option<End>,
    pub operation: Timed,
    pub count: u64,
    pub p99_ns: u64,
    /// The median of that percentile, among all QPs with this kind of operation.
    pub typical_p99_ns: u64,
}

/// A QP in trouble, and its other end.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Incident {
    pub end: Witness,
    /// The address to which it is connected.
    pub peer_address: Option<String>,
    /// Null if that end was not recorded.
    pub other_end: Option<Witness>,
    /// Whether the other end is connected back to it, rather than to another QP or to none.
    pub mutual: bool,
}

/// What one QP saw, by the end of the window.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Witness {
    #[serde(flatten)]
    pub end: End,
    pub state: QpState,
    pub destroyed_ns: Option<u64>,
    /// Whether its process has exited.
    pub exited: bool,
    /// The receives that it has posted and not used.
    pub recv_depth: Option<u64>,
    /// The age of its oldest request, if a signaled one has no completion.
    pub waiting_ns: Option<u64>,
    pub first_error: Option<Failure>,
    /// The ids of the findings about it.
    pub findings: Vec<String>,
}
