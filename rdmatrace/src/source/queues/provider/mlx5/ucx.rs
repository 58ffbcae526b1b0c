//! Finds the queues that UCX's mlx5 transports drive themselves, by the shapes of its descriptions of them.
//!
//! Those check themselves: a send queue is four pointers that must fit each other, and a CQ has its size three times
//! over. The order of their fields is the same from UCX 1.8 to 1.22, though the distances between them are not.

use std::collections::HashMap;

use zerocopy::big_endian::U32;

use super::cq::{CQE_BYTES, Cq, MAX_ENTRIES};
use super::qp::{Qp, Writer};
use super::wqe::{Addressing, BLOCK_BYTES, MAX_BLOCKS, SendRing};
use crate::model::{Known, QpType};
use crate::source::arch::PAGE_BYTES;
use crate::source::process::memory::{Memory, Peek};
use crate::source::queues::provider::{Found, FoundCq, FoundQp, FoundSrq};
use crate::source::queues::ring::SrqRing;

/// The words from which either description is known.
const SHAPE_WORDS: usize = 6;
/// The words before a send queue's pointers in which the rest of its endpoint lies.
const ENDPOINT_WORDS: usize = 32;
/// The most bytes between an interface's start and its CQs, and between those two.
const INTERFACE_BYTES: u64 = 1 << 16;
const CQ_PAIR_BYTES: u64 = 512;
/// The type of libmlx5's handle of a DEVX object that is a QP.
const DEVX_QP: u32 = 4;

/// The addresses of what looks like a description.
#[derive(Default)]
pub struct Shapes {
    send_queues: Vec<u64>,
    cqs: Vec<u64>,
}

/// A QP that was made through the verbs, and that UCX may have taken over.
#[derive(Clone, Copy)]
pub struct VerbsQp {
    pub object: u64,
    pub context: u64,
    pub qp_num: u32,
    pub kind: QpType,
    pub cqs: [Option<u64>; 2],
}

/// The blocks in the ring, if `words` are the next block, the doorbell, the ring, its end, and the most blocks in use.
fn send_ring_blocks(words: &[u64]) -> Option<u64> {
    let &[next, doorbell, start, end, most, ..] = words else { return None };
    let blocks = end.wrapping_sub(start) / BLOCK_BYTES;
    let is_ring =
        blocks.is_power_of_two() && (16..=MAX_BLOCKS).contains(&blocks) && (start | end) % BLOCK_BYTES == 0;
    (is_ring
        && (start..end).contains(&next)
        && doorbell % 8 == 4
        && (1..=blocks - 8).contains(&(most & 0xffff)))
    .then_some(blocks)
}

/// The entries of the ring and their size, if `words` are a CQ: the ring, its indexes, and its sizes.
fn cq_size(words: &[u64]) -> Option<[u64; 2]> {
    let &[first_cqe, _, both, third, ..] = words else { return None };
    let (low, high) = (both & 0xffff_ffff, both >> 32);
    // Before UCX 1.14 the count stands in place of its logarithm and its mask.
    let (entries, stride_log) = if (1..23).contains(&low) && high == (1 << low) - 1 {
        (high + 1, third & 0xffff_ffff)
    } else {
        (low, high)
    };
    let stride = 1 << Some(stride_log).filter(|log| matches!(log, 6 | 7))?;
    let is_ring = entries.is_power_of_two()
        && (2..=MAX_ENTRIES).contains(&entries)
        && first_cqe % PAGE_BYTES == stride - CQE_BYTES;
    is_ring.then_some([entries, stride])
}

impl Shapes {
    /// Looks through `words`, which are at `start`.
    pub fn search(&mut self, memory: &Memory, start: u64, words: &[u64]) {
        for (index, word) in words.iter().enumerate() {
            // Either begins with a pointer to a block of 64 bytes.
            if word % BLOCK_BYTES != 0 || !(1 << 16..1 << 47).contains(word) {
                continue;
            }
            let address = start + 8 * index as u64;
            let beyond = (index + SHAPE_WORDS > words.len())
                .then(|| memory.read_words(address, SHAPE_WORDS))
                .flatten();
            let shape = beyond.as_deref().unwrap_or(&words[index..]);
            if send_ring_blocks(shape).is_some() {
                self.send_queues.push(address);
            } else if cq_size(shape).is_some() {
                self.cqs.push(address);
            }
        }
    }

    /// The queues among these shapes. `context_of` gives the context that has the device whose page is at an address,
    /// `is_context` tells an open one, and `verbs_qps` has the live QPs of libmlx5 by the address of their send ring.
    pub fn queues(
        mut self,
        memory: &Memory,
        context_of: impl Fn(u64) -> Option<u64>,
        is_context: impl Fn(u64) -> bool,
        verbs_qps: &HashMap<u64, VerbsQp>,
    ) -> Found {
        self.cqs.sort_unstable();
        let cqs: Vec<FoundCq> =
            self.cqs.iter().filter_map(|address| cq(memory, *address, &context_of)).collect();
        let pairs = || cqs.windows(2).filter(|pair| pair[1].address - pair[0].address < CQ_PAIR_BYTES);
        let srqs: Vec<FoundSrq> = pairs().filter_map(|pair| srq(memory, &pair[0])).collect();
        // An interface has its SRQ, its receive CQ and its send CQ, in that order.
        let of_interface = |interface: u64| {
            let is_within = |address: u64| address.wrapping_sub(interface) < INTERFACE_BYTES;
            let pair = pairs().find(|pair| is_within(pair[0].address))?;
            let srq = srqs
                .iter()
                .map(|srq| srq.address)
                .find(|address| pair[0].address.wrapping_sub(*address) < CQ_PAIR_BYTES);
            Some(([pair[1].buffer, pair[0].buffer].map(Some), srq))
        };
        let qps = self
            .send_queues
            .iter()
            .filter_map(|address| qp(memory, *address, &is_context, verbs_qps, of_interface));
        Found { qps: qps.collect(), cqs, srqs }
    }
}

fn cq(memory: &Memory, address: u64, context_of: impl Fn(u64) -> Option<u64>) -> Option<FoundCq> {
    let words = memory.read_words(address, SHAPE_WORDS)?;
    let ([entries, stride], first_cqe) = (cq_size(&words)?, words[0]);
    let buffer = Some(first_cqe + CQE_BYTES - stride).filter(|buffer| memory.is_private(*buffer))?;
    let constants = vec![(0, first_cqe as u32), (16, words[2] as u32)];
    let ring = Cq { buffer, entries, stride, object: address, consumer_offset: 8, constants, polled: 0 };
    Some(FoundCq { context: context_of(words[4])?, buffer, address, is_direct: true, ring: Box::new(ring) })
}

/// The QP whose send queue's four pointers are at `address`, if it is alive and its transport is certain.
fn qp(
    memory: &Memory,
    address: u64,
    is_context: impl Fn(u64) -> bool,
    verbs_qps: &HashMap<u64, VerbsQp>,
    of_interface: impl Fn(u64) -> Option<([Option<u64>; 2], Option<u64>)>,
) -> Option<FoundQp> {
    let place = |words_back: usize| address - 8 * words_back as u64;
    let words =
        memory.read_words(address.checked_sub(8 * ENDPOINT_WORDS as u64)?, ENDPOINT_WORDS + SHAPE_WORDS)?;
    let (back, shape) = (|words_back: usize| words[ENDPOINT_WORDS - words_back], &words[ENDPOINT_WORDS..]);
    let (blocks, doorbell, buffer, most) = (send_ring_blocks(shape)?, shape[1], shape[2], shape[4] as u16);
    // Both an `ibv_qp` and the handle of a DEVX object begin with their context, which freeing them spoils.
    let verbs = verbs_qps.get(&buffer);
    let (handle, context, qp_num) = match verbs {
        Some(verbs) => (verbs.object, verbs.context, verbs.qp_num),
        None => {
            let [context, kind, number] = memory.read::<[u64; 3]>(back(3))?;
            (is_context(context) && (kind >> 32) as u32 == DEVX_QP).then_some((
                back(3),
                context,
                number as u32,
            ))?
        }
    };
    // UCX's wrapper of the QP begins with its type and its number.
    let wrapper = (3..12).find(|at| back(*at) >> 32 == u64::from(qp_num) && (back(*at) as u32) < 2)?;
    // Before that, a reliable queue has a list's head and tail, and then a word with its credits.
    let has_credits = |at: usize| {
        let (head, tail) = (back(at + 2), back(at + 1));
        let is_list = tail == place(at + 2) || (memory.is_private(head) && memory.is_private(tail));
        is_list && (-8..=i32::from(most)).contains(&i32::from((back(at) >> 16) as i16))
    };
    // An RC endpoint begins with its interface, whose first word points to code. A DC initiator has nothing in between.
    let interface = |at: usize| {
        Some(back(at + 3)).filter(|it| memory.read(*it).is_some_and(|code| memory.is_executable(code)))
    };
    let mut cqs = verbs.map_or([None; 2], |verbs| verbs.cqs);
    let (kind, credits, srq) = if verbs.is_some_and(|verbs| verbs.kind == QpType::Ud) {
        (QpType::Ud, None, None)
    } else if has_credits(wrapper + 1) {
        (QpType::Driver, Some(wrapper + 1), None)
    } else {
        let at = (wrapper + 2..ENDPOINT_WORDS - 2).find(|at| has_credits(*at) && interface(*at).is_some())?;
        let (own_cqs, srq) = of_interface(interface(at)?).unwrap_or((cqs, None));
        cqs = own_cqs;
        (QpType::Rc, Some(at), srq)
    };
    let addressing = if kind == QpType::Rc { Addressing::Connected } else { Addressing::Addressed };
    let writer = Writer::Ucx {
        index: place(2),
        credits: credits.map(|at| (place(at) + 2, most)),
        constants: [(handle, context), (place(wrapper), back(wrapper))],
    };
    let rings = Box::new(Qp::new(SendRing { qp_num, buffer, blocks, doorbell, addressing }, writer));
    Some(FoundQp { context, qp_num, kind, cqs, srq, rings })
}

/// An SRQ, each of whose receives is taken by one completion of one CQ.
struct Srq {
    doorbell: u64,
    entries: u64,
    /// The address of the CQ's description.
    cq: u64,
    buffer: u64,
}

/// The SRQ just before the receive CQ `cq`: a ring, a doorbell, and four 16-bit numbers, the last two its count and mask.
fn srq(memory: &Memory, cq: &FoundCq) -> Option<FoundSrq> {
    let start = cq.address.checked_sub(16 * 8)?;
    let words = memory.read_words(start, 16)?;
    words.windows(3).zip((start..).step_by(8)).find_map(|(words, address)| {
        let (entries, doorbell) = ((words[2] >> 48) + 1, words[1]);
        let is_ring = words[0] % PAGE_BYTES == 0
            && memory.is_private(words[0])
            && entries > 1
            && entries.is_power_of_two();
        let distance = (memory.read::<U32>(doorbell)?.get() as u16).wrapping_sub((words[2] >> 32) as u16);
        let ring = Box::new(Srq { doorbell, entries, cq: cq.address, buffer: words[0] });
        (is_ring && u64::from(distance) <= entries).then(|| FoundSrq { context: cq.context, address, ring })
    })
}

impl SrqRing for Srq {
    fn depth(&self, memory: &dyn Peek, unpolled_on: &dyn Fn(u64) -> Known) -> Option<Known> {
        memory.get::<u64>(self.buffer)?;
        let (polled, unpolled) = (memory.get::<u16>(self.cq + 8)?, unpolled_on(self.cq));
        let posted = memory.get::<U32>(self.doorbell)?.get() as u16;
        let depth = u64::from(posted.wrapping_sub(polled))
            .checked_sub(unpolled.value)
            .filter(|depth| *depth <= self.entries);
        Some(depth.map_or(Known::UNKNOWN, |depth| {
            if unpolled.exact().is_some() { Known::exactly(depth) } else { Known::about(depth) }
        }))
    }
}
