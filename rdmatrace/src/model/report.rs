//! The report: one window of time, as the dashboard, the text and the JSON show it.
//!
//! Fields named `recent` hold the gain over the last interval, for rates. They are not in the JSON.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::{
    Engine, Ep, EpValues, EvdValues, Event, Finding, Health, Histogram, IaValues, Id, Inexact, Life, Packets,
    Port, QpErrors, Request, SrqValues, Timed, Values,
};

/// The value of `format` in every report.
pub const REPORT_FORMAT: &str = "rdmatrace-report";
/// The value of `version`.
pub const REPORT_VERSION: u32 = 1;

/// What happened over one window of time.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct Report {
    pub format: &'static str,
    pub version: u32,
    /// Of several runs, the one that sees least. `fleet.runs` has each run's own.
    pub engine: Engine,
    pub host: String,
    pub kernel: String,
    /// The version of rdmatrace.
    pub tracer: String,
    /// When counting began, in nanoseconds since 1970. Every other moment is counted from there.
    pub started_unix_ns: u64,
    /// When the window began.
    pub from_s: f64,
    /// The length of the window.
    pub elapsed_s: f64,
    /// The length of the last interval.
    #[serde(skip)]
    pub recent_s: f64,
    /// The estimated time that tracing added to the targets over the last interval.
    #[serde(skip)]
    pub recent_cost_ns: Option<u64>,
    /// The gravest first, and among equals the earliest.
    pub findings: Vec<Finding>,
    pub processes: Vec<ProcessReport>,
    pub ports: Vec<PortReport>,
    /// The latest events of the window, oldest first.
    pub events: Vec<Arc<Event>>,
    /// How many earlier events of the window are left out.
    pub events_omitted: u64,
    pub health: Health,
    /// Only in the report of several runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fleet: Option<super::Fleet>,
}

impl Report {
    /// Every IA, with its process.
    pub fn ias(&self) -> impl Iterator<Item = (&ProcessReport, &IaReport)> {
        self.processes.iter().flat_map(|process| process.ias.iter().map(move |ia| (process, ia)))
    }

    /// Whether it covers every RDMA user on the host, rather than given targets.
    pub fn is_of_host(&self) -> bool {
        !self.engine.sees_calls() && !self.processes.iter().any(|process| process.named)
    }

    /// The ports of the device that `ia` uses.
    pub fn ports_of<'a>(&'a self, ia: &'a IaReport) -> impl Iterator<Item = &'a PortReport> {
        self.ports.iter().filter(|port| port.port.device == ia.device)
    }

    /// The end of the window, in seconds since counting began.
    pub fn until_s(&self) -> f64 {
        self.from_s + self.elapsed_s
    }

    /// A gain over the last interval, per second.
    pub fn rate(&self, recent: Option<u64>) -> Option<f64> {
        recent.filter(|_| self.recent_s > 0.0).map(|gain| gain as f64 / self.recent_s)
    }

    /// The time that tracing added to the targets over the last interval, as a share of one core.
    pub fn cost(&self) -> Option<f64> {
        self.rate(self.recent_cost_ns).map(|ns_per_s| ns_per_s / 1e9)
    }
}

/// One process.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct ProcessReport {
    pub id: Id,
    pub host: String,
    /// Only in the report of several runs: its place in `fleet.runs`. An id names one object within its run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<usize>,
    /// Null for a user in the kernel.
    pub pid: Option<u32>,
    pub comm: String,
    /// Whether it was named by `--pid` or is the launched command itself.
    pub named: bool,
    /// If this stands for processes that exited too long ago to be listed, how many. It has their counts, and no pid.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stands_for: Option<u64>,
    pub exited: bool,
    /// The file name of its libibverbs.
    pub verbs_library: Option<String>,
    pub ias: Vec<IaReport>,
}

/// One process's use of one device.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct IaReport {
    pub id: Id,
    pub device: String,
    /// The file name of the provider library.
    pub provider: Option<String>,
    /// The IA's own.
    #[serde(serialize_with = "Values::serialize_all")]
    pub counters: IaValues,
    /// Its EPs summed, destroyed ones too.
    #[serde(serialize_with = "Values::serialize_all")]
    pub totals: EpValues,
    /// Of `counters` and `totals`.
    #[serde(flatten)]
    pub inexact: Inexact,
    /// Its EVDs summed, destroyed ones too.
    #[serde(serialize_with = "Values::serialize_all")]
    pub evd_totals: EvdValues,
    /// Its SRQs summed, destroyed ones too.
    #[serde(serialize_with = "Values::serialize_all")]
    pub srq_totals: SrqValues,
    #[serde(skip)]
    pub recent: IaValues,
    #[serde(skip)]
    pub recent_totals: EpValues,
    #[serde(skip)]
    pub recent_evd_totals: EvdValues,
    /// The least and greatest send window among the EPs that exist; null if that of any is unknown.
    pub send_windows: Option<(u64, u64)>,
    /// The least and greatest receive depth among them.
    pub recv_depths: Option<(u64, u64)>,
    /// The packets of its EPs whose PSNs the kernel tells.
    #[serde(skip)]
    pub packets: Packets,
    #[serde(skip)]
    pub recent_packets: Packets,
    pub checks: Checks,
    pub eps: Vec<EpReport>,
    pub srqs: Vec<SrqReport>,
    pub evds: Vec<EvdReport>,
}

/// Whether an IA's counts since counting began agree with each other; null where that cannot be told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Checks {
    /// No more receives completed than were posted.
    pub receives: Option<bool>,
    /// The receives completed are the sum of their kinds.
    pub kinds: Option<bool>,
}

/// The name of a QP's estimated time from post to polled completion.
pub const MEAN_LATENCY: &str = "mean_latency_ns";

/// One queue pair.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct EpReport {
    #[serde(flatten)]
    pub ep: Arc<Ep>,
    #[serde(serialize_with = "Values::serialize_all")]
    pub counters: EpValues,
    /// Of `counters`, and `mean_latency_ns` where only its queue tells that.
    #[serde(flatten)]
    pub inexact: Inexact,
    #[serde(skip)]
    pub recent: EpValues,
    /// From the PSNs.
    pub packets: Packets,
    #[serde(skip)]
    pub recent_packets: Packets,
    /// By kind, for the kinds that completed; null where requests cannot be matched with completions.
    pub latency: Option<BTreeMap<Timed, LatencyReport>>,
    /// The sizes of its send-queue requests: bucket 0 is empty messages, and bucket N starts at 2^(N-1) bytes.
    pub sizes: Option<Histogram>,
    /// The age of the oldest request that is not retired.
    pub oldest_age_ns: Option<u64>,
    /// The oldest signaled request without a completion, once the queue has stood still for 50 ms.
    pub waiting: Option<Request>,
    /// The oldest few requests that are not retired, as its send queue has them, while that stands still.
    pub open_requests: Vec<Request>,
    /// What went wrong since counting began.
    pub trouble: Option<Box<QpErrors>>,
}

/// The times from post to polled completion of one kind of operation.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct LatencyReport {
    pub count: u64,
    /// Exact in a window that starts with counting; in a later one, the edge of a bucket.
    pub min_ns: u64,
    /// Likewise.
    pub max_ns: u64,
    pub mean_ns: u64,
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub total_ns: u64,
    /// From the first post to the last completion.
    pub elapsed_ns: u64,
    /// That time per operation; null if only some were timed.
    pub elapsed_per_op_ns: Option<u64>,
    /// Whether only some of the requests were timed.
    pub sampled: bool,
    /// On the latency scale.
    #[serde(skip)]
    pub buckets: Histogram,
}

/// One shared receive queue.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct SrqReport {
    pub id: Id,
    pub number: u32,
    pub life: Life,
    #[serde(serialize_with = "Values::serialize_all")]
    pub counters: SrqValues,
    #[serde(flatten)]
    pub inexact: Inexact,
    #[serde(skip)]
    pub recent: SrqValues,
}

/// One completion queue.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct EvdReport {
    pub id: Id,
    pub number: u32,
    pub size: Option<u32>,
    pub life: Life,
    #[serde(serialize_with = "Values::serialize_all")]
    pub counters: EvdValues,
    #[serde(flatten)]
    pub inexact: Inexact,
    #[serde(skip)]
    pub recent: EvdValues,
}

/// One port.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct PortReport {
    pub host: String,
    /// As of a process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<usize>,
    /// With its differences taken over the window.
    #[serde(flatten)]
    pub port: Port,
    /// The share of the link's rate that sending used over the window, from 0 to 1.
    pub tx_utilisation: Option<f64>,
    /// The same for receiving.
    pub rx_utilisation: Option<f64>,
    #[serde(skip)]
    pub recent: Port,
}
