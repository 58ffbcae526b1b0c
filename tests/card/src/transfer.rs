//! What a request does on a fabric: it is checked, and its payload moves.

use std::time::{Duration, Instant};

use nix::errno::Errno;

use crate::abi::*;
use crate::card::Card;
use crate::execute::ROUTING_HEADER_BYTES;
use crate::execute::Setback::{self, Failed, Wait};
use crate::memory::{Direction, Span, copy};
use crate::queues::{Kind, Qp};
use crate::request::{Buffer, Piece, Request};

/// How long a peer has to finish connecting, as a real card's retries would give it.
const RETRY_TIME: Duration = Duration::from_secs(2);
const NO_ANSWER: Setback = Failed(MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR);

/// A copy fails when the peer has just died, or when registered memory has been unmapped.
impl From<Errno> for Setback {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::ESRCH => NO_ANSWER,
            Errno::EFAULT => Failed(MLX5_CQE_SYNDROME_REMOTE_OP_ERR),
            _ => panic!("the card cannot reach the memory of a process on its fabric: {errno}"),
        }
    }
}

impl Card {
    /// Carries out the oldest request of `qp`, as far as the peer's completion.
    pub fn transmit(&mut self, qp: &Qp, request: &Request) -> Result<(), Setback> {
        if qp.state == IBV_QPS_ERR {
            return Err(Failed(MLX5_CQE_SYNDROME_WR_FLUSH_ERR));
        }
        if request.is_local() {
            return Ok(());
        }
        let ours = self.payload(qp, request).ok_or(Failed(MLX5_CQE_SYNDROME_LOCAL_PROT_ERR))?;
        let outcome = self.reach_peer(qp, request, &ours);
        // The sender of a datagram never learns what became of it.
        if qp.kind == Kind::Ud { Ok(()) } else { outcome }
    }

    /// The request's own memory, if its keys are good.
    fn payload(&mut self, qp: &Qp, request: &Request) -> Option<Vec<Span>> {
        let access = match request.opcode {
            MLX5_OPCODE_RDMA_READ | MLX5_OPCODE_ATOMIC_CS | MLX5_OPCODE_ATOMIC_FA => IBV_ACCESS_LOCAL_WRITE,
            _ => 0,
        };
        let mut spans = Vec::new();
        request.each_piece(qp, |piece| match piece {
            Piece::Registered(buffer) => spans.push(self.resolve(qp.owner, buffer, access)),
            Piece::Inline(span) => spans.push(Some(span)),
        });
        spans.into_iter().collect()
    }

    fn reach_peer(&mut self, qp: &Qp, request: &Request, ours: &[Span]) -> Result<(), Setback> {
        let peer = *self.qps.get(self.handle_of(request.peer_qp_num)).ok_or(NO_ANSWER)?;
        let is_alive = peer.owner == self.us || self.fabric.is_some_and(|fabric| fabric.is_alive(peer.owner));
        if !is_alive || matches!(peer.state, IBV_QPS_RESET | IBV_QPS_ERR) {
            return Err(NO_ANSWER);
        }
        if peer.state == IBV_QPS_INIT {
            let since = self.qp(self.handle_of(qp.number))?.unanswered_since.get_or_insert_with(Instant::now);
            return Err(if qp.kind == Kind::Ud || since.elapsed() > RETRY_TIME { NO_ANSWER } else { Wait });
        }
        self.qp(self.handle_of(qp.number))?.unanswered_since = None;
        if request.arrival().is_some() && !self.can_receive(&peer) {
            return Err(Wait);
        }
        let mut remote = |access| {
            self.resolve(peer.owner, request.remote(qp), access)
                .ok_or(Failed(MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR))
        };
        let pid = peer.owner.pid;
        match request.opcode {
            MLX5_OPCODE_SEND | MLX5_OPCODE_SEND_IMM => {
                let theirs =
                    self.landing(&peer, request.bytes).map_err(|why| self.refuse(qp, &peer, request, why))?;
                copy(Direction::Out, ours, pid, &theirs)?;
            }
            MLX5_OPCODE_RDMA_WRITE | MLX5_OPCODE_RDMA_WRITE_IMM => {
                copy(Direction::Out, ours, pid, &[remote(IBV_ACCESS_REMOTE_WRITE)?])?;
            }
            MLX5_OPCODE_RDMA_READ => copy(Direction::In, ours, pid, &[remote(IBV_ACCESS_REMOTE_READ)?])?,
            MLX5_OPCODE_ATOMIC_CS | MLX5_OPCODE_ATOMIC_FA => {
                atomic(qp, request, ours, pid, remote(IBV_ACCESS_REMOTE_ATOMIC)?)?;
            }
            _ => return Err(Failed(MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR)),
        }
        if request.arrival().is_some() {
            self.receive(&peer, qp.number, request, 0);
        }
        Ok(())
    }

    /// Where the oldest receive of `peer` puts a message of this length, or else that receive's syndrome.
    fn landing(&mut self, peer: &Qp, mut wanted: u32) -> Result<Vec<Span>, u32> {
        let memory = self.memory_of(peer.owner);
        let buffers =
            peer.rq.and_then(|rq| self.rqs.get(rq)).map(|rq| rq.buffers(memory)).unwrap_or_default();
        let mut header = if peer.kind == Kind::Ud { ROUTING_HEADER_BYTES } else { 0 };
        let mut spans = Vec::new();
        for buffer in buffers {
            let skipped = header.min(buffer.bytes);
            let bytes = wanted.min(buffer.bytes - skipped);
            let used = Buffer { address: buffer.address.wrapping_add(skipped.into()), bytes, ..buffer };
            spans.push(
                self.resolve(peer.owner, used, IBV_ACCESS_LOCAL_WRITE)
                    .ok_or(MLX5_CQE_SYNDROME_LOCAL_PROT_ERR)?,
            );
            (header, wanted) = (header - skipped, wanted - bytes);
        }
        if wanted == 0 { Ok(spans) } else { Err(MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR) }
    }

    /// Fails the receive that cannot take a send, and with it a connected peer. Gives the sender's fate.
    fn refuse(&mut self, qp: &Qp, peer: &Qp, request: &Request, syndrome: u32) -> Setback {
        self.receive(peer, qp.number, request, syndrome);
        if let Some(peer) = self.qps.get(self.handle_of(peer.number)).filter(|peer| peer.kind == Kind::Rc) {
            peer.state = IBV_QPS_ERR;
        }
        Failed(match syndrome {
            MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR => MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR,
            _ => MLX5_CQE_SYNDROME_REMOTE_OP_ERR,
        })
    }
}

/// The fabric's lock makes it atomic among the card's requests, which is all that `IBV_ATOMIC_HCA` promises.
fn atomic(qp: &Qp, request: &Request, ours: &[Span], pid: i32, theirs: Span) -> Result<(), Setback> {
    if theirs.bytes != 8 || !theirs.start.is_multiple_of(8) {
        return Err(Failed(MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR));
    }
    let mut found = [0; 8];
    copy(Direction::In, &[Span::of(&mut found)], pid, &[theirs])?;
    let (old, [operand, expected]) = (u64::from_ne_bytes(found), request.operands(qp));
    let new = match request.opcode {
        MLX5_OPCODE_ATOMIC_FA => Some(old.wrapping_add(operand)),
        _ => (old == expected).then_some(operand),
    };
    if let Some(new) = new {
        copy(Direction::Out, &[Span::of(&mut new.to_ne_bytes())], pid, &[theirs])?;
    }
    Ok(copy(Direction::Out, &[Span::of(&mut found)], qp.owner.pid, ours)?)
}
