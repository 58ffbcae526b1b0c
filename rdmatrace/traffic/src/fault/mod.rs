//! Failures on demand. Each is put on a connection, a CQ and a thread of its own, so that other traffic carries on.

mod control;
mod faulty;
mod requests;
mod run;

use anyhow::{Context, Result};

pub use self::control::limit_locked_memory;
use self::run::FaultRun;
pub use self::run::{Trigger, run, run_without_device};
use crate::meter::say;
use crate::protocol::Lane;
use crate::workload::{Api, Op, Workload};

/// The size of a fault's requests.
const MESSAGE_BYTES: u32 = 4096;
const QUEUE_DEPTH: u32 = 64;
const INLINE_BYTES: u32 = 64;

/// Causes a fault, and returns what the verbs library said of it.
type Cause = fn(&mut FaultRun) -> Result<String>;

/// One way to fail.
pub struct Fault {
    /// The id of the finding that it should give, and a suffix if there are several ways.
    pub name: &'static str,
    pub finding: &'static str,
    /// What it does.
    pub action: &'static str,
    op: Op,
    cause: Option<Cause>,
}

macro_rules! faults {
    ($($finding:literal $($variant:literal)?, $op:ident, $cause:expr, $action:literal;)*) => {
        &[$(Fault { name: concat!($finding $(, "-", $variant)?), finding: $finding, action: $action, op: Op::$op, cause: $cause }),*]
    };
}

const FAULTS: &[Fault] = faults! {
    "peer-unreachable", Write, Some(requests::peer_unreachable), "writes to a QP that was never connected";
    "peer-lost", Write, Some(requests::peer_lost), "writes, has the peer destroy its QP, and writes again";
    "receiver-not-ready" "exhausted", Send, Some(requests::rnr_exhausted), "sends with rnr_retry 1 to a QP with no receive";
    "receiver-not-ready" "stall", Send, Some(requests::rnr_stall), "sends with rnr_retry 7 to a QP with no receive";
    "receiver-not-ready" "crawl", Send, Some(requests::rnr_crawl), "sends to a QP with min_rnr_timer 0 whose receives come late";
    "stalled" "silent-peer", Write, Some(requests::silent_peer), "writes with timeout 0 to a QP that never answers";
    "stalled" "unpolled", Write, Some(requests::unpolled), "writes, and does not poll the CQ";
    "send-queue-full", Write, Some(requests::send_queue_full), "posts unsignaled writes that are never retired";
    "too-many-sges", Write, Some(requests::too_many_sges), "posts one SGE more than the QP takes";
    "inline-too-long", Write, Some(requests::inline_too_long), "posts one inline byte more than the QP takes";
    "remote-access" "right", Write, Some(requests::missing_right), "writes to a region that lacks remote write";
    "remote-access" "overrun", Write, Some(requests::remote_overrun), "writes 64 bytes past the end of the peer's region";
    "remote-access" "rkey", Write, Some(requests::unknown_rkey), "writes with an rkey that was never issued";
    "local-protection" "lkey", Read, Some(requests::unknown_lkey), "reads into a buffer with an lkey that was never issued";
    "local-protection" "overrun", Read, Some(requests::local_overrun), "reads into a buffer that ends 64 bytes past its region";
    "recv-too-small", Send, Some(requests::recv_too_small), "sends 4096 bytes into a receive of 1024";
    "qp-failed", Write, Some(requests::closed_qp), "writes through a QP whose access flags forbid it";
    "cq-overrun", Write, Some(requests::cq_overrun), "completes one request more than its CQ holds";
    "memlock-limit", Write, Some(control::memlock_limit), "gives up CAP_IPC_LOCK and registers more than ulimit -l";
    "call-failed" "gid", Write, Some(control::empty_gid), "connects a QP from an empty GID index";
    "call-failed" "depth", Write, Some(control::deep_queue), "creates a QP deeper than the device allows";
    "resource-leak" "qps", Write, Some(control::leak_qps), "creates 100 QPs a second and destroys none";
    "resource-leak" "regions", Write, Some(control::leak_regions), "registers 100 regions a second and frees none";
    "connect-failed" "no-listener", Write, Some(control::no_listener), "connects with rdma_cm to a port where nobody listens";
    "connect-failed" "rejected", Write, Some(control::rejected), "connects with rdma_cm to a listener that rejects";
    "rail-imbalance", Write, Some(requests::rail_imbalance), "writes ten times as much on one port as on a second";
    "no-rdma", Write, None, "opens no device";
};

/// What `--fault` was given.
#[derive(Clone, Copy)]
pub enum Choice {
    List,
    Cause(&'static Fault),
}

impl Choice {
    /// A finding's id stands for the first of its faults.
    pub fn parse(text: &str) -> Result<Self> {
        if text == "list" {
            return Ok(Self::List);
        }
        let fault = FAULTS.iter().find(|fault| fault.name == text || fault.finding == text);
        fault.map(Self::Cause).context("there is no such fault; --fault list names them")
    }
}

/// Prints each fault's name, finding and action.
pub fn list() {
    for Fault { name, finding, action, .. } in FAULTS {
        say(format_args!("{name:<30}{finding:<20}{action}"));
    }
}

impl Fault {
    /// Whether it needs a device at all.
    pub fn uses_device(&self) -> bool {
        self.cause.is_some()
    }

    /// Whether the process must run under a memlock limit.
    pub fn needs_memlock_limit(&self) -> bool {
        self.finding == "memlock-limit"
    }

    /// What its responder is told to expect.
    pub fn lane(&self, api: Api) -> Lane {
        let inline = if self.finding == "inline-too-long" { INLINE_BYTES } else { 0 };
        let cm = self.finding == "connect-failed";
        let workload =
            Workload { depth: QUEUE_DEPTH, inline, cm, ..Workload::plain(self.op, MESSAGE_BYTES, api) };
        Lane { workload, connections: 1, paced: true }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_has_a_row_for_each_fault() {
        let manual = include_str!("../../../../docs/generator.md");
        for fault in super::FAULTS {
            assert!(manual.contains(&format!("| `{}` | {} |", fault.name, fault.action)), "{}", fault.name);
        }
    }
}
