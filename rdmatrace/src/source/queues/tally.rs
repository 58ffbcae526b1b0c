//! Counts from samples: what a ring still holds stands for all that went through it since the reading before.

use super::ring::{Advance, Cqe, Wqe};
use crate::model::EpCounter::{self, *};
use crate::model::{Certainty, Counter, EpValues, Known, Opcode, Status};

/// The status of a request that was flushed.
pub const FLUSHED: Status = Status(rdmatrace_common::verbs::WC_FLUSH);

/// What the requests in a send ring tell.
#[rustfmt::skip]
const OF_REQUESTS: [EpCounter; 15] = [
    PostSend, PostSendBytes, PostWrite, PostWriteBytes, PostWriteImm, PostWriteImmBytes, PostRead, PostReadBytes,
    PostCmpSwap, PostFetchAdd, PostOther, PostSignaled, PostInline, PostSendUd, PostSendUdBytes,
];
/// What the completions of receives tell.
pub const OF_RECEIVES: [EpCounter; 9] = [
    RecvCompletions,
    Recv,
    RecvBytes,
    RecvImm,
    RecvImmBytes,
    RecvRdmaImm,
    RecvRdmaImmBytes,
    RecvUd,
    RecvUdBytes,
];

/// The sums of one QP.
#[derive(Clone, Debug)]
pub struct Tally {
    is_datagram: bool,
    sums: [f64; EpCounter::COUNT],
    /// The blocks, and the requests if those are counted, that no sample has stood for yet.
    unsampled: (u64, u64),
    /// The requests, where the provider counts them.
    requests: Option<u64>,
    /// Whether it is proven that no request was missed, and whether each was decoded.
    is_whole: bool,
    is_sampled: bool,
    latest_sample: Vec<Wqe>,
}

impl Tally {
    /// Of a QP that has done nothing.
    pub fn new(is_datagram: bool) -> Self {
        Self {
            is_datagram,
            sums: [0.0; EpCounter::COUNT],
            unsampled: (0, 0),
            requests: None,
            is_whole: true,
            is_sampled: false,
            latest_sample: Vec::new(),
        }
    }

    fn add(&mut self, counter: EpCounter, amount: f64) {
        self.sums[counter.index()] += amount;
    }

    /// Adds to `counter`, and `bytes` to the counter that follows it in the catalogue.
    fn add_with_bytes(&mut self, counter: EpCounter, bytes: u32, weight: f64) {
        self.add(counter, weight);
        self.sums[counter.index() + 1] += f64::from(bytes) * weight;
    }

    /// Takes in `advance`, with the `sample` that was still in the ring.
    pub fn posted(&mut self, advance: &Advance, sample: &[Wqe]) {
        self.is_whole &= advance.is_whole;
        self.requests = advance.requests.map(|more| self.requests.unwrap_or(0) + more);
        self.unsampled =
            (self.unsampled.0 + advance.blocks, self.unsampled.1 + advance.requests.unwrap_or(0));
        // A fast queue may go round while it is read. An estimate that waited for the next sample would lag without bound.
        let stands_in = sample.is_empty() && self.is_sampled && self.unsampled.0 > 0;
        let latest = std::mem::take(&mut self.latest_sample);
        self.count(if stands_in { &latest } else { sample });
        self.latest_sample = if self.is_sampled && !sample.is_empty() { sample.to_vec() } else { latest };
    }

    /// Has `sample` stand for all the requests that no sample has stood for.
    fn count(&mut self, sample: &[Wqe]) {
        if sample.is_empty() {
            return;
        }
        let ((blocks, requests), sampled) =
            (std::mem::take(&mut self.unsampled), sample.iter().map(|it| u64::from(it.blocks)).sum::<u64>());
        // The two counts do not move at one instant, so only that of the blocks can say that nothing was missed.
        let weight = match requests {
            _ if blocks == sampled => 1.0,
            0 => blocks as f64 / sampled as f64,
            requests => requests as f64 / sample.len() as f64,
        };
        self.is_sampled |= blocks != sampled;
        for Wqe { request, .. } in sample {
            match request.opcode {
                Opcode::Send | Opcode::SendImm if self.is_datagram => {
                    self.add_with_bytes(PostSendUd, request.length, weight)
                }
                Opcode::Send | Opcode::SendImm | Opcode::SendInv => {
                    self.add_with_bytes(PostSend, request.length, weight)
                }
                Opcode::Write => self.add_with_bytes(PostWrite, request.length, weight),
                Opcode::WriteImm => self.add_with_bytes(PostWriteImm, request.length, weight),
                Opcode::Read => self.add_with_bytes(PostRead, request.length, weight),
                Opcode::CmpSwap => self.add(PostCmpSwap, weight),
                Opcode::FetchAdd => self.add(PostFetchAdd, weight),
                _ => self.add(PostOther, weight),
            }
            self.add(PostSignaled, f64::from(u8::from(request.signaled)) * weight);
            self.add(PostInline, f64::from(u8::from(request.inline)) * weight);
            self.add(Posts, weight);
        }
    }

    /// Takes in a completion that was polled, and that stands for `weight` of them.
    pub fn polled(&mut self, cqe: &Cqe, weight: f64) {
        match (cqe.status, cqe.received) {
            (FLUSHED, _) => self.add(Flushes, weight),
            (Status(1..), _) => self.add(CompletionErrors, weight),
            (_, None) => self.add(SendCompletions, weight),
            (_, Some((kind, bytes))) => {
                let payload = bytes.saturating_sub(rdmatrace_common::verbs::GRH_BYTES as u32);
                let (kind, bytes) = if self.is_datagram { (RecvUd, payload) } else { (kind, bytes) };
                self.add(RecvCompletions, weight);
                self.add_with_bytes(kind, bytes, weight);
            }
        }
    }

    /// The counters. Those of completions are known as well as the send CQ's and the receive CQ's, if those are read.
    pub fn counters(&self, [sends, receives]: [Option<Certainty>; 2]) -> EpValues {
        let mut counters = EpValues::UNKNOWN;
        let mut set = |which: &[EpCounter], certainty: Option<Certainty>| {
            for (&counter, certainty) in which.iter().filter_map(|counter| Some((counter, certainty?))) {
                counters.set(counter, Known { value: self.sums[counter.index()].round() as u64, certainty });
            }
        };
        let decoded = match self.is_whole && self.unsampled.0 == 0 {
            _ if self.is_sampled => Certainty::Estimated,
            true => Certainty::Exact,
            false => Certainty::AtLeast,
        };
        set(&OF_REQUESTS, Some(decoded));
        set(&[Posts], Some(decoded));
        set(&[SendCompletions], sends);
        set(&OF_RECEIVES, receives);
        set(&[CompletionErrors, Flushes], sends.zip(receives).map(|(sends, receives)| sends.max(receives)));
        if let Some(requests) = self.requests {
            counters.set(Posts, Known::exactly(requests).whole_if(self.is_whole));
        }
        counters
    }
}
