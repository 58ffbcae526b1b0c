//! What the reading of one process's queues has shown. Its moments are on the monotonic clock.

use std::ops::Range;
use std::sync::Arc;

use rdmatrace_common::count::align::QueueLayout;

use crate::model::{EpValues, EvdValues, Failure, Known, QpState, QpType, Request};

/// A device's name.
pub type Device = Arc<str>;

/// One QP.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QpFacts {
    pub device: Device,
    pub qp_num: u32,
    pub kind: QpType,
    /// As the program last set it or asked for it.
    pub state: QpState,
    /// The addresses of its send CQ, its receive CQ and its SRQ, where those are known.
    pub queues: [Option<u64>; 3],
    /// Whether the program writes its ring itself, with no verbs call.
    pub is_direct: bool,
    pub is_gone: bool,
    /// When it was sought, and last read. A QP that is made anew with the same number, at the same address, seems to go on.
    pub read_ns: [u64; 2],
    /// Since counting began.
    pub counters: EpValues,
    /// The sum over time of its window.
    pub queued_ns: u64,
    /// Once it stands still: its oldest few open requests.
    pub open_requests: Vec<Request>,
    /// The request that it waits for then, and whether the card has written that one's completion.
    pub waiting: Option<(Request, Option<bool>)>,
    /// Its first error other than a flush.
    pub error: Option<Failure>,
}

/// One CQ.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CqFacts {
    pub device: Device,
    pub address: u64,
    pub entries: u32,
    /// Whether the program polls its ring itself, with no verbs call.
    pub is_direct: bool,
    pub is_gone: bool,
    /// Since counting began.
    pub counters: EvdValues,
}

/// One SRQ.
#[derive(Clone, Debug, PartialEq)]
pub struct SrqFacts {
    pub device: Device,
    pub address: u64,
    /// None once it is gone.
    pub depth: Option<Known>,
}

/// One process: the queues that have changed since it was last told of, and how far the reading has come.
#[derive(Debug, Default)]
pub struct ProcessFacts {
    /// The devices that it has open, each with the file name of its provider.
    pub devices: Vec<(Device, String)>,
    pub qps: Vec<QpFacts>,
    pub cqs: Vec<CqFacts>,
    pub srqs: Vec<SrqFacts>,
    /// Whether the first search for the queues of some open device is still going on.
    pub is_searching: bool,
    /// Why some of its queues cannot be read. It goes after "process N".
    pub failure: Option<String>,
    /// A span up to the latest reading, in which no QP of the verbs moved or had a completion to come.
    pub idle_ns: Option<Range<u64>>,
    pub layout: QueueLayout,
}
