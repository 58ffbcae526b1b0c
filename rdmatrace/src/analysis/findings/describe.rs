//! The phrases and pieces of evidence that several rules share.

use super::context::{Qp, RuleContext};
use super::store::FindingBuilder;
pub use crate::human::{bytes, duration, moment};
use crate::model::*;

/// How to lift RLIMIT_MEMLOCK.
pub const MEMLOCK_REMEDY: &str = "Lift the limit where the process starts: `ulimit -l unlimited` in a shell, \
    LimitMEMLOCK=infinity in a systemd unit (slurmd's too, for a job), or `--ulimit memlock=-1` for a container.";

pub fn hex(value: impl Into<u64>) -> String {
    format!("{:#x}", value.into())
}

/// Such as "write of 4096 bytes".
pub fn request(request: Option<Request>) -> String {
    request.map_or("request".to_owned(), |it| format!("{} of {} bytes", it.opcode, it.length))
}

/// Such as "QP 18 at 192.0.2.2".
pub fn peer(ep: &Ep) -> String {
    match (ep.settings.peer_qp_num, ep.settings.peer()) {
        (Some(number), Some(address)) => format!("QP {number} at {address}"),
        (Some(number), None) => format!("the peer's QP {number}"),
        (None, address) => address.unwrap_or_else(|| "the peer".to_owned()),
    }
}

/// Why the traced `peer` of `ep` could not answer at `time_ns`, if it could not.
pub fn why_deaf(context: &RuleContext, ep: &Ep, peer: Qp, time_ns: u64) -> Option<String> {
    let by_then = |moment: Option<u64>| moment.filter(|moment| *moment <= time_ns).map(self::moment);
    let (other, failed) = (peer.ep, peer.first_error().filter(|error| error.time_ns <= time_ns));
    Some(if let Some(error) = failed {
        format!("that QP had itself failed, with {}", error.status)
    } else if let Some(at) = by_then(other.life.destroyed_ns) {
        format!("that QP was destroyed at {at}")
    } else if let Some(at) = by_then(context.world.gone_ns(other)) {
        format!("its process exited at {at}")
    } else if let Some(at) = by_then(other.closed_ns) {
        format!("that QP was closed at {at}")
    } else if matches!(other.state, QpState::Reset | QpState::Init) && other.closed_ns.is_none() {
        format!("that QP is still in {}, and drops what it is sent", other.state)
    } else {
        let number = other.settings.peer_qp_num.filter(|number| *number != ep.qp_num)?;
        format!("that QP is connected to QP {number}, not to this one")
    })
}

/// A min_rnr_timer as its code and its time.
fn rnr_timer(settings: &QpSettings) -> Option<String> {
    Some(format!("{} ({})", settings.min_rnr_timer?, duration(settings.rnr_delay_ns()?)))
}

impl FindingBuilder {
    /// With what was posted.
    pub fn with_request(self, request: Option<Request>) -> Self {
        let Some(it) = request else { return self };
        let is_remote = it.opcode.is_remote();
        self.with("opcode", it.opcode)
            .with("length", it.length)
            .with("wr_id", it.wr_id.map(hex))
            .with("remote_address", is_remote.then(|| hex(it.remote_address)))
            .with("rkey", is_remote.then(|| hex(it.rkey)))
    }

    /// With the other end's names.
    pub fn with_peer(self, ep: &Ep) -> Self {
        self.with("peer", ep.settings.peer()).with("peer_qp_num", ep.settings.peer_qp_num)
    }

    /// With what governs a wait for a receive. The timer that counts is the receiver's.
    pub fn with_rnr(self, qp: Qp, peer: Option<Qp>) -> Self {
        self.with("rnr_retry", qp.ep.settings.rnr_retry)
            .with("min_rnr_timer", rnr_timer(&qp.ep.settings))
            .with("peer_min_rnr_timer", peer.and_then(|peer| rnr_timer(&peer.ep.settings)))
            .with("peer_recv_depth", peer.and_then(Qp::recv_depth))
            .with(
                "peer_recvs_posted",
                peer.filter(|peer| peer.ep.srq.is_none()).and_then(|peer| peer.counter(EpCounter::PostRecv)),
            )
    }
}
