//! What the rules look at in one step.

use std::sync::Arc;

use super::peers::Peers;
use crate::model::*;

/// One step: the worlds on either side of a frame, and what differs.
pub struct RuleContext<'a> {
    pub engine: Engine,
    pub previous: &'a World,
    pub world: &'a World,
    /// The objects that changed, and no others.
    pub changed: &'a Frame,
    pub events: &'a [Event],
    pub is_last: bool,
    pub peers: &'a Peers,
}

/// A QP with what it did.
#[derive(Clone, Copy)]
pub struct Qp<'a> {
    pub ep: &'a Ep,
    pub activity: &'a EpActivity,
}

impl<'a> Qp<'a> {
    pub fn trouble(self) -> Option<&'a QpErrors> {
        self.activity.trouble.as_deref()
    }

    pub fn first_error(self) -> Option<Failure> {
        self.activity.first_error()
    }

    pub fn counter(self, counter: EpCounter) -> Option<u64> {
        self.activity.counters.get(counter)
    }

    /// The receives that it has posted and not polled, unless they go to an SRQ.
    pub fn recv_depth(self) -> Option<u64> {
        self.counter(EpCounter::RecvDepth).filter(|_| self.ep.srq.is_none())
    }

    /// Whether we saw its whole life.
    pub fn is_whole(self) -> bool {
        self.ep.life.created_ns.is_some()
    }
}

impl<'a> RuleContext<'a> {
    pub fn now_ns(&self) -> u64 {
        self.world.time_ns
    }

    /// A span that is at least `least_ns`, and within which the kernel's QPs are surely listed again.
    pub fn next_listing_ns(&self, least_ns: u64) -> u64 {
        least_ns.max(self.world.health.listing_period_s.unwrap_or(0).saturating_mul(2 * SECOND_NS))
    }

    pub fn qp(&self, id: Id) -> Option<Qp<'a>> {
        Some(Qp { ep: self.world.eps.get(&id)?, activity: self.world.activity.get(&id)? })
    }

    /// When the program stopped expecting anything of `ep`.
    pub fn ended_ns(&self, ep: &Ep) -> Option<u64> {
        ep.closed_ns.or_else(|| self.world.gone_ns(ep))
    }

    /// The port `number` of the device of `ia` or, if that is unknown, its first active one.
    pub fn port(&self, ia: Id, number: Option<u8>) -> Option<&'a Port> {
        let device = &self.world.ias.get(&ia)?.device;
        let is_it = |port: &Port| number.map_or_else(|| port.is_active(), |number| port.port == number);
        self.world.ports.values().map(Arc::as_ref).find(|port| port.device == *device && is_it(port))
    }

    pub fn port_of(&self, ep: &Ep) -> Option<&'a Port> {
        self.port(ep.ia, ep.settings.port)
    }

    /// The other end of `ep` at `time_ns`, if that is traced too.
    pub fn peer(&self, ep: &Ep, time_ns: u64) -> Option<Qp<'a>> {
        self.qp(self.peers.find(self, ep, time_ns)?)
    }

    /// The receives that a message to `qp` could take, in its own queue or in its SRQ.
    pub fn free_receives(&self, qp: Qp) -> Option<u64> {
        match qp.ep.srq {
            Some(srq) => self.world.srqs.get(&srq)?.counters.get(SrqCounter::SrqDepth),
            None => qp.recv_depth(),
        }
    }

    /// The least and greatest receive buffer that was posted for `qp`, in bytes.
    pub fn capacity_bytes(&self, qp: Qp) -> Option<(u32, u32)> {
        match qp.ep.srq {
            Some(srq) => self.world.srqs.get(&srq)?.capacity_bytes,
            None => qp.activity.recv_capacity_bytes,
        }
    }
}

/// Whether a request of this kind needs a receive at the peer.
pub fn needs_receive(opcode: Opcode) -> bool {
    is_send(opcode) || opcode == Opcode::WriteImm
}

/// Whether its payload lands in that receive.
pub fn is_send(opcode: Opcode) -> bool {
    matches!(opcode, Opcode::Send | Opcode::SendImm | Opcode::SendInv)
}
