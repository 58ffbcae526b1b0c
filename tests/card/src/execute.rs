//! Turns requests into completions.

use crate::abi::*;
use crate::card::Card;
use crate::memory::Memory;
use crate::queues::{Completion, Kind, Qp};
use crate::request::Request;

/// The room that a UD receive leaves for a routing header.
pub const ROUTING_HEADER_BYTES: u32 = 40;

/// Why a request did not succeed.
pub enum Setback {
    /// It must wait for a receive, or for room in the peer's CQ.
    Wait,
    /// It completes with this syndrome.
    Failed(u32),
}

impl Card {
    /// Executes what it can on every QP of this process. Whether that was anything.
    pub fn drain_all(&mut self) -> bool {
        let Some(fabric) = self.fabric else {
            return (0..self.qps.end()).fold(false, |worked, handle| self.drain_leniently(handle) | worked);
        };
        // An idle process keeps off the fabric's lock, so that stopping it does not stop the others.
        let mut busy: Vec<u32> = self.our_qps.iter().copied().collect();
        busy.retain(|&handle| !fabric.is_paused() && self.has_work(handle));
        !busy.is_empty()
            && fabric.exclusively(|| {
                busy.iter().fold(false, |worked, &handle| self.drain_strictly(handle) | worked)
            })
    }

    /// Executes what it can on one QP.
    pub fn drain_numbered(&mut self, qp_num: u32) {
        let handle = self.handle_of(qp_num);
        match self.fabric {
            Some(fabric) => fabric.exclusively(|| self.drain_strictly(handle)),
            None => self.drain_leniently(handle),
        };
    }

    fn has_work(&mut self, handle: u32) -> bool {
        self.qps.get(handle).is_some_and(|qp| qp.state >= IBV_QPS_RTS && qp.has_request())
            || self.with_receive_to_flush(handle).is_some()
    }

    fn drain_leniently(&mut self, handle: u32) -> bool {
        let mut worked = false;
        while self.execute_leniently(handle).is_some() {
            worked = true;
        }
        worked
    }

    #[inline(never)]
    fn drain_strictly(&mut self, handle: u32) -> bool {
        let mut worked = false;
        while !self.fabric.is_some_and(|fabric| fabric.is_paused())
            && self.execute_strictly(handle).or_else(|| self.flush_receive(handle)).is_some()
        {
            worked = true;
        }
        worked
    }

    /// Moves nothing and never fails. A peer in another process is taken to have had a receive.
    ///
    /// `None` when there is no request, or it must wait for a receive or for room in a CQ.
    fn execute_leniently(&mut self, handle: u32) -> Option<()> {
        let qp = self.qps.get(handle).filter(|qp| qp.state == IBV_QPS_RTS)?;
        let (request, kind, number) = (qp.oldest_request()?, qp.kind, qp.number);
        if request.is_signaled && !self.cqs.get(qp.send_cq)?.has_room(Memory::Ours) {
            return None;
        }
        if request.arrival().is_some()
            && let Some(&mut peer) = self.qps.get(self.handle_of(request.peer_qp_num))
        {
            if self.can_receive(&peer) {
                self.receive(&peer, number, &request, 0);
            } else if kind != Kind::Ud {
                return None;
            }
        }
        self.retire(handle, &request, 0)
    }

    /// As a real card would. `None` means what it does above.
    fn execute_strictly(&mut self, handle: u32) -> Option<()> {
        let qp = *self.qps.get(handle).filter(|qp| matches!(qp.state, IBV_QPS_RTS | IBV_QPS_ERR))?;
        let request = qp.oldest_request()?;
        // Even an unsignaled request completes if it fails.
        if !self.cqs.get(qp.send_cq)?.has_room(Memory::Ours) {
            return None;
        }
        match self.transmit(&qp, &request) {
            Ok(()) => self.retire(handle, &request, 0),
            Err(Setback::Wait) => None,
            Err(Setback::Failed(syndrome)) => {
                self.qps.get(handle)?.state = IBV_QPS_ERR;
                self.retire(handle, &request, syndrome)
            }
        }
    }

    /// Takes the oldest request off the ring, and completes it if that is due.
    #[inline(always)]
    fn retire(&mut self, handle: u32, request: &Request, syndrome: u32) -> Option<()> {
        let qp = self.qps.get(handle)?;
        if request.is_signaled || syndrome != 0 {
            let completion = Completion {
                kind: if syndrome == 0 { MLX5_CQE_REQ } else { MLX5_CQE_REQ_ERR },
                opcode: request.opcode,
                position: qp.blocks_consumed,
                bytes: request.bytes,
                syndrome,
                ..Default::default()
            };
            self.cqs.get(qp.send_cq)?.complete(Memory::Ours, qp, completion);
        }
        qp.blocks_consumed = qp.blocks_consumed.wrapping_add(request.blocks());
        Some(())
    }

    /// Whether `qp` has a receive posted, and room for its completion.
    pub fn can_receive(&mut self, qp: &Qp) -> bool {
        let memory = self.memory_of(qp.owner);
        qp.rq.and_then(|rq| self.rqs.get(rq)).is_some_and(|rq| rq.has_receive(memory))
            && self.cqs.get(qp.recv_cq).is_some_and(|cq| cq.has_room(memory))
    }

    /// Completes the oldest receive of `peer` with `request`, after `can_receive`.
    pub fn receive(&mut self, peer: &Qp, source_qp_num: u32, request: &Request, syndrome: u32) {
        let completion = Completion {
            kind: request.arrival().filter(|_| syndrome == 0).unwrap_or(MLX5_CQE_RESP_ERR),
            bytes: request.bytes + if peer.kind == Kind::Ud { ROUTING_HEADER_BYTES } else { 0 },
            immediate: request.immediate,
            source_qp_num,
            syndrome,
            ..Default::default()
        };
        self.complete_receive(peer, completion);
    }

    fn complete_receive(&mut self, qp: &Qp, completion: Completion) -> Option<()> {
        let memory = self.memory_of(qp.owner);
        let position = self.rqs.get(qp.rq?)?.take(memory);
        self.cqs.get(qp.recv_cq)?.complete(memory, qp, Completion { position, ..completion });
        Some(())
    }

    /// The QP, if it has failed and a receive of its own can be flushed now.
    fn with_receive_to_flush(&mut self, handle: u32) -> Option<Qp> {
        let qp = *self.qps.get(handle).filter(|qp| qp.state == IBV_QPS_ERR)?;
        (!self.rqs.get(qp.rq?)?.is_shared && self.can_receive(&qp)).then_some(qp)
    }

    fn flush_receive(&mut self, handle: u32) -> Option<()> {
        let qp = self.with_receive_to_flush(handle)?;
        let syndrome = MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
        self.complete_receive(&qp, Completion { kind: MLX5_CQE_RESP_ERR, syndrome, ..Default::default() })
    }
}
