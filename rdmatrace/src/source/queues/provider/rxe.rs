//! The queues of Soft-RoCE: mappings of the device, in the format of the kernel's rdma_user_rxe.h.
//!
//! Their indexes wrap at the ring's size. The kernel retires a request as soon as it is finished.

use procfs::process::MMapPath;
use rdmatrace_common::verbs::{self, rxe};

use super::{FoundCq, FoundQp, FoundSrq};
use crate::model::{EpCounter, Known, Opcode, Request, Status};
use crate::source::process::memory::{Memory, Peek};
use crate::source::queues::ring::{
    Advance, CqRing, Cqe, Hint, QpRings, Receives, SrqRing, Wqe, field, read_entries,
};

/// More than the words of librxe's QP, CQ and SRQ.
const OBJECT_WORDS: usize = 80;

/// The offsets in a `rxe_send_wqe`.
mod wqe {
    pub const OPCODE: u64 = 12;
    pub const FLAGS: u64 = 16;
    pub const REMOTE_ADDRESS: u64 = 24;
    pub const RKEY: u64 = 32;
    pub const ATOMIC_RKEY: u64 = 48;
    pub const STATUS: u64 = 144;
    pub const PSNS: u64 = 164;
    pub const LENGTH: u64 = 184;
    pub const SGES: u64 = 196;
    pub const FIRST_SGE: u64 = 208;
    pub const BYTES: u64 = 224;
}

/// The start of an `ib_uverbs_wc`.
#[derive(zerocopy::FromBytes)]
#[repr(C)]
struct Completion {
    wr_id: u64,
    status: u32,
    opcode: u32,
    _vendor_error: u32,
    length: u32,
    _immediate: u32,
    qp_num: u32,
    _source_qp: u32,
    flags: u32,
}

/// One ring, which lives for as long as the object at `owner` begins with `context` and points to it.
#[derive(Clone, Copy)]
pub struct Ring {
    /// The address of the mapping.
    pub start: u64,
    /// The offset of the pointer to it in its owner.
    pub offset: u64,
    owner: u64,
    context: u64,
    entries: u64,
    stride: u64,
}

impl Ring {
    /// The rings of the object at `owner`, in order: pointers that follow the offset and the size of their mapping.
    fn all_of(memory: &Memory, owner: u64, least_stride: u64) -> Vec<Self> {
        let words: Vec<u64> =
            (0..OBJECT_WORDS as u64).map_while(|index| memory.read(owner + 8 * index)).collect();
        let ring = |(words_there, offset): (&[u64], u64)| {
            let map = memory.mapping(words_there[2]).filter(|map| is_ring_mapping(&map.pathname))?;
            let (start, bytes) = (map.address.0, map.address.1 - map.address.0);
            (words_there == [map.offset, words_there[1] >> 32 << 32 | bytes, start]).then_some(())?;
            let [stride_log, mask] = (memory as &dyn Peek).get::<[u32; 2]>(start)?.map(u64::from);
            let (entries, stride) = (mask + 1, 1 << stride_log.min(20));
            let fits = entries.is_power_of_two()
                && stride >= least_stride
                && rxe::ENTRIES + entries * stride <= bytes;
            fits.then_some(Self { start, offset, owner, context: words[0], entries, stride })
        };
        words.windows(3).zip((16..).step_by(8)).filter_map(ring).collect()
    }

    /// Its producer's and its consumer's index. None once it is gone.
    fn indexes(&self, memory: &dyn Peek) -> Option<[u64; 2]> {
        let head = memory.bytes(self.start, rxe::CONSUMER + 4)?;
        let owner = memory.bytes(self.owner, self.offset + 8)?;
        let is_alive =
            [0, self.offset].map(|offset| field::<u64>(&owner, offset)) == [self.context, self.start];
        is_alive.then(|| {
            [rxe::PRODUCER, rxe::CONSUMER].map(|offset| u64::from(field::<u32>(&head, offset)) % self.entries)
        })
    }

    /// The entries from index `from` to index `to`.
    fn distance(&self, from: u64, to: u64) -> u64 {
        to.wrapping_sub(from) % self.entries
    }

    fn read(&self, memory: &dyn Peek, from: u64, len: u64) -> Vec<u8> {
        read_entries(memory, self.start + rxe::ENTRIES, [self.entries, self.stride], from, len)
            .unwrap_or_default()
    }
}

/// Whether a mapping of `path` may be a ring.
pub fn is_ring_mapping(path: &MMapPath) -> bool {
    matches!(path, MMapPath::Path(path) if path.to_string_lossy().contains("/infiniband/uverbs"))
}

struct Qp {
    public: verbs::Qp,
    send: Ring,
    receive: Option<Ring>,
    /// The send ring's producer and consumer, and the receive ring's producer, at the latest reading.
    indexes: [u64; 3],
    /// The index and the sequence numbers of the request that was then the latest retired. A lap overwrites them.
    witness: Option<(u64, [u32; 2])>,
}

/// The QP whose `ibv_qp` is at `object` and begins as `public`, with its send ring and without its CQs.
pub fn qp(memory: &Memory, object: u64, public: verbs::Qp) -> Option<(FoundQp, Ring)> {
    // Its receive ring comes first, unless it has an SRQ.
    let rings = Ring::all_of(memory, object, 0);
    let (receive, send) =
        if public.srq == 0 { (Some(*rings.first()?), *rings.get(1)?) } else { (None, *rings.first()?) };
    let rings = Box::new(Qp { public, send, receive, indexes: [0; 3], witness: None });
    let (srq, kind) = (Some(public.srq).filter(|srq| *srq != 0), public.qp_type.into());
    let found = FoundQp { context: public.context, qp_num: public.qp_num, kind, cqs: [None; 2], srq, rings };
    (send.stride >= wqe::BYTES).then_some((found, send))
}

impl Qp {
    /// `len` requests from index `from` on, each with its status.
    fn requests(&self, memory: &dyn Peek, from: u64, len: u64) -> Vec<(Wqe, Status)> {
        let decode = |(bytes, index): (&[u8], u64)| {
            let (opcode, flags) =
                (Opcode::from(field::<u32>(bytes, wqe::OPCODE)), field::<u32>(bytes, wqe::FLAGS));
            let (inline, sges) = (flags & verbs::SEND_INLINE != 0, field(bytes, wqe::SGES));
            let mut request = Request {
                found: true,
                opcode,
                wr_id: Some(field(bytes, 0)),
                length: field(bytes, wqe::LENGTH),
                sges,
                signaled: flags & verbs::SEND_SIGNALED != 0,
                inline,
                ..Request::default()
            };
            // Inline data lies where the SGEs would.
            if !inline && sges != 0 {
                let sge: verbs::Sge = field(bytes, wqe::FIRST_SGE);
                (request.address, request.lkey) = (sge.addr, sge.lkey);
            }
            if opcode.is_remote() {
                let rkey = if matches!(opcode, Opcode::CmpSwap | Opcode::FetchAdd) {
                    wqe::ATOMIC_RKEY
                } else {
                    wqe::RKEY
                };
                (request.remote_address, request.rkey) =
                    (field(bytes, wqe::REMOTE_ADDRESS), field(bytes, rkey));
            }
            (
                Wqe { index: (index % self.send.entries) as u32, blocks: 1, request },
                Status(field(bytes, wqe::STATUS)),
            )
        };
        self.send
            .read(memory, from, len)
            .chunks_exact(self.send.stride as usize)
            .zip(from..)
            .map(decode)
            .collect()
    }

    fn psns(&self, memory: &dyn Peek, index: u64) -> Option<[u32; 2]> {
        memory.get(self.send.start + rxe::ENTRIES + index * self.send.stride + wqe::PSNS)
    }
}

impl QpRings for Qp {
    fn advance(&mut self, memory: &dyn Peek, _: Option<Hint>) -> Option<Advance> {
        let now = memory.get::<verbs::Qp>(self.send.owner).filter(|now| now.qp_num == self.public.qp_num)?;
        let [producer, consumer] = self.send.indexes(memory)?;
        let latest_retired = self.send.distance(1, consumer);
        let witness = (latest_retired, self.psns(memory, latest_retired)?);
        // Before the first reading, the ring's last place is still zeros unless the ring has come round.
        let (index, psns) = self.witness.replace(witness).unwrap_or((self.send.entries - 1, [0; 2]));
        let is_whole = self.psns(memory, index)? == psns
            && self.send.distance(self.indexes[0], producer) <= self.send.distance(self.indexes[0], index);
        let requests = self.send.distance(self.indexes[0], producer);
        let mut receives =
            Some(Receives { posted: Known::exactly(0), polled: None, depth: Known::exactly(0) });
        if let Some(ring) = self.receive {
            let [posted, taken] = ring.indexes(memory)?;
            let gain = ring.distance(std::mem::replace(&mut self.indexes[2], posted), posted);
            receives = Some(Receives {
                posted: Known::at_least(gain),
                polled: None,
                depth: Known::exactly(ring.distance(taken, posted)),
            });
        }
        (self.indexes[0], self.indexes[1]) = (producer, consumer);
        Some(Advance {
            blocks: requests,
            requests: Some(requests),
            is_whole,
            retired_mark: consumer << 32 | u64::from(witness.1[1]),
            window: Known::exactly(self.send.distance(consumer, producer)),
            receives,
            state: now.state.into(),
        })
    }

    fn latest(&self, memory: &dyn Peek, blocks: u64) -> Vec<Wqe> {
        let (end, len) = (self.indexes[0], blocks.min(self.send.entries - 1));
        let requests = self.requests(memory, self.send.distance(len, end), len);
        let Some([producer, _]) = self.send.indexes(memory) else { return Vec::new() };
        let overwritten = (len + self.send.distance(end, producer) + 1).saturating_sub(self.send.entries);
        requests.into_iter().skip(overwritten as usize).map(|(wqe, _)| wqe).collect()
    }

    fn open(&self, memory: &dyn Peek) -> Option<Vec<Wqe>> {
        let [producer, consumer, _] = self.indexes;
        let open = self.requests(memory, consumer, self.send.distance(consumer, producer));
        (self.send.indexes(memory)?[1] == consumer).then(|| open.into_iter().map(|(wqe, _)| wqe).collect())
    }

    fn request_of(&self, memory: &dyn Peek, cqe: &Cqe, later: usize) -> Option<Request> {
        let [producer, consumer, _] = self.indexes;
        let retired =
            self.requests(memory, producer, self.send.entries - self.send.distance(consumer, producer));
        let mut named = retired.into_iter().filter(|(wqe, _)| wqe.request.wr_id == cqe.wr_id);
        let (wqe, _) = match cqe.status {
            Status(0) => named.rev().nth(later)?,
            // Linux 6.1 marks the failed request as flushed, like those after it.
            _ => named.find(|(_, status)| *status != Status(0))?,
        };
        Some(wqe.request)
    }

    fn is_retired_by_card(&self) -> bool {
        true
    }
}

struct Cq {
    ring: Ring,
    /// The numbers of the next completions to be written and to be polled, at the latest reading.
    producer: u64,
    consumer: u64,
}

/// The CQ whose `ibv_cq` is at `object`, with its ring.
pub fn cq(memory: &Memory, object: u64) -> Option<(FoundCq, Ring)> {
    let ring = *Ring::all_of(memory, object, size_of::<Completion>() as u64).first()?;
    let cq = Box::new(Cq { ring, producer: ring.entries, consumer: ring.entries });
    Some((
        FoundCq { context: ring.context, buffer: ring.start, address: object, is_direct: false, ring: cq },
        ring,
    ))
}

impl CqRing for Cq {
    fn entries(&self) -> u64 {
        self.ring.entries
    }

    fn first(&self) -> u64 {
        self.ring.entries
    }

    fn consumer(&mut self, memory: &dyn Peek) -> Option<u64> {
        let [producer, consumer] = self.ring.indexes(memory)?;
        self.consumer += self.ring.distance(self.consumer, consumer);
        self.producer = self.consumer + self.ring.distance(consumer, producer);
        Some(self.consumer)
    }

    fn can_hide_laps(&self) -> bool {
        true
    }

    fn read(&self, memory: &dyn Peek, from: u64, len: u64) -> Vec<Option<Cqe>> {
        let decode = |(bytes, number): (&[u8], u64)| {
            let Completion { wr_id, status, opcode, length, qp_num, flags, .. } = field(bytes, 0);
            let is_receive = (status == 0).then(|| verbs::is_receive(opcode));
            let kind = match opcode {
                verbs::WC_RECV_RDMA_WITH_IMM => EpCounter::RecvRdmaImm,
                _ if flags & verbs::WC_WITH_IMM != 0 => EpCounter::RecvImm,
                _ => EpCounter::Recv,
            };
            let received = (is_receive == Some(true)).then_some((kind, length));
            let cqe = Cqe {
                qp_num,
                status: Status(status),
                is_receive,
                received,
                wr_id: Some(wr_id),
                ..Cqe::default()
            };
            (qp_num != 0 && number + self.ring.entries >= self.producer).then_some(cqe)
        };
        let len = len.min(self.producer.saturating_sub(from));
        self.ring
            .read(memory, from, len)
            .chunks_exact(self.ring.stride as usize)
            .zip(from..)
            .map(decode)
            .collect()
    }
}

/// The SRQ whose `ibv_srq` is at `object`.
pub fn srq(memory: &Memory, object: u64) -> Option<FoundSrq> {
    let ring = *Ring::all_of(memory, object, 0).first()?;
    Some(FoundSrq { context: ring.context, address: object, ring: Box::new(ring) })
}

impl SrqRing for Ring {
    fn depth(&self, memory: &dyn Peek, _: &dyn Fn(u64) -> Known) -> Option<Known> {
        self.indexes(memory).map(|[producer, consumer]| Known::exactly(self.distance(consumer, producer)))
    }
}
