//! What a requester asks of its responder, by a call within a process or as lines of JSON between two.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::verbs::{Address, Remote};
use crate::workload::Workload;

/// Both ends must have the same.
pub const VERSION: u32 = 1;

/// The first line on each TCP connection. A run has one connection for each of its threads.
#[derive(Deserialize, Serialize)]
pub struct Hello {
    pub rdmatrace_gen: u32,
    /// The same on all of a run's connections.
    pub run: u64,
    pub lanes: u32,
    /// Whether any of them uses rdma_cm.
    pub cm: bool,
}

/// What one thread will do.
#[derive(Clone, Deserialize, Serialize)]
pub struct Lane {
    pub workload: Workload,
    /// The most that it has open at once.
    pub connections: u32,
    /// Whether it sleeps between posts, so that its responder may too.
    pub paced: bool,
}

/// Something that a responder gets wrong on purpose.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Defect {
    /// It posts a receive only when asked to.
    NoReceives,
    /// Its receives hold a quarter of a message.
    SmallReceives,
    /// Its region may be read but not written.
    ReadOnlyRegion,
    /// Its QP allows no remote access.
    ClosedQp,
}

/// A responder's QP, and the memory behind it.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Endpoint {
    pub address: Address,
    pub qp: u32,
    pub region: Remote,
}

/// A step for the responder. `qp` is always the responder's own.
#[derive(Debug, Deserialize, Serialize)]
pub enum Order {
    /// Make a QP in INIT; under rdma_cm, make it for the pending request, and accept. Answered with `Created`.
    Create { defect: Option<Defect> },
    /// Bring the QP to RTS; under rdma_cm, wait until it is established.
    Connect { qp: u32, peer: Address, peer_qp: u32, min_rnr_timer: u8 },
    /// Take an rdma_cm port, and perhaps listen on it. Answered with `Bound`.
    Bind { listen: bool },
    /// Reject the pending rdma_cm request.
    Reject,
    /// Post one receive.
    PostReceive { qp: u32 },
    /// Wait until `arrivals` messages have come in all, and check that `written_bytes` were written since the last
    /// time. Answered with `Settled`.
    Settle { qp: u32, arrivals: u64, written_bytes: Option<u64> },
    /// Destroy the QP.
    Close { qp: u32 },
    /// The run is over.
    Finish,
}

/// A responder's answer.
#[derive(Debug, Deserialize, Serialize)]
pub enum Answer {
    Done,
    Created(Endpoint),
    Bound {
        ip: IpAddr,
        port: u16,
    },
    /// How many messages never came, and the status of the receive that failed on a defective QP.
    Settled {
        lost: u64,
        failure: Option<String>,
    },
    /// The responder has given up. This may come unasked.
    Failed(String),
}
