//! Finds libmlx5's queues with no table of its private offsets, and without running any of its code.
//!
//! Its public `mlx5dv_init_obj` tells where an object's rings are. We interpret that function on a copy of the target's
//! pages. The indexes are private, but lie right beside words that the function reads, and those are found by changing
//! a word of the copy and asking again. Each reading is then checked against the ring itself.

use std::cell::RefCell;
use std::collections::HashMap;
use std::mem::offset_of;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use rdmatrace_common::verbs;

use super::cq::{Cq, MAX_ENTRIES};
use super::qp::{Offsets, Qp, ReceiveQueue, Writer};
use super::wqe::{Addressing, BLOCK_BYTES, MAX_BLOCKS, SendRing};
use crate::model::QpType;
use crate::source::arch::emulator::{Emulator, SCRATCH};
use crate::source::arch::{PAGE_BYTES, Text};
use crate::source::process::memory::{Memory, Peek};
use crate::source::queues::provider::{FoundCq, FoundQp};

/// The function, which every libmlx5 exports.
pub const INIT_OBJ: &str = "mlx5dv_init_obj";
/// More than the size of libmlx5's QP and of its CQ.
const OBJECT_BYTES: u64 = 1600;
/// More than the size of its context.
const CONTEXT_BYTES: u64 = 512 << 10;
/// The entries of one of the tables by which it finds a QP from a completion.
const TABLE_ENTRIES: usize = 4096;
/// The most such tables that are read of one context.
const MAX_TABLES: usize = 256;
/// What comes before the `ibv_qp` in its QP: its type, and its index in the table.
const RESOURCE_BYTES: u64 = 8;
/// Where the function is to put its answer.
const ANSWER: u64 = SCRATCH + 0x1000;

/// A kind of object: its bit in the function's second argument, and the offset of its pair of pointers in the first.
type Kind = (u64, u64);
const QP: Kind = (1, 0);
const CQ: Kind = (2, 16);

/// The offsets in the answers, which are `struct mlx5dv_qp` and `struct mlx5dv_cq`.
mod answer {
    pub const DOORBELL: u64 = 0;
    pub const SEND_BUFFER: u64 = 8;
    pub const SEND_BLOCKS: u64 = 16;
    pub const SEND_STRIDE: u64 = 20;
    pub const RECEIVE_ENTRIES: u64 = 32;
    pub const CQ_BUFFER: u64 = 0;
    pub const CQ_ENTRIES: u64 = 16;
    pub const CQ_STRIDE: u64 = 20;
    pub const CQ_NUMBER: u64 = 32;
    pub const BYTES: u64 = 40;
}

/// A copy of the target's private pages, made as they are asked for.
pub struct Copy<'a> {
    memory: &'a Memory,
    pages: RefCell<HashMap<u64, Option<Vec<u8>>>>,
}

impl<'a> Copy<'a> {
    /// With no page so far.
    pub fn of(memory: &'a Memory) -> Self {
        Self { memory, pages: RefCell::default() }
    }
}

impl Text for Copy<'_> {
    fn code(&self, range: Range<u64>) -> Option<Vec<u8>> {
        let mut code = vec![0; (range.end - range.start) as usize];
        self.data(range.start, &mut code).filter(|()| self.memory.is_executable(range.start)).map(|()| code)
    }

    fn function_around(&self, _: u64) -> Option<Range<u64>> {
        None
    }

    fn data(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        let (page, within) = (address / PAGE_BYTES * PAGE_BYTES, (address % PAGE_BYTES) as usize);
        let (here, rest) = bytes.split_at_mut(bytes.len().min(PAGE_BYTES as usize - within));
        {
            let mut pages = self.pages.borrow_mut();
            let copy = || self.memory.is_private(page).then(|| self.memory.bytes(page, PAGE_BYTES))?;
            here.copy_from_slice(&pages.entry(page).or_insert_with(copy).as_ref()?[within..][..here.len()]);
        }
        if rest.is_empty() { Some(()) } else { self.data(page + PAGE_BYTES, rest) }
    }

    fn import(&self, slot: u64) -> Option<u64> {
        self.memory.read(slot)
    }
}

/// One libmlx5 in one process, with what has been learnt of it.
pub struct Library {
    /// The address of [`INIT_OBJ`].
    function: u64,
    pub offsets: Offsets,
    /// The offset of a CQ's number, which its consumer index follows.
    cq_number: u64,
}

/// The addresses that the tables in `context` give for its live QPs. A destroyed one leaves its table.
///
/// The tables hang from arrays of a pointer and a count of entries, which are zeros but for the few in use.
pub fn live_qps(memory: &Memory, context: u64) -> Vec<u64> {
    let end = memory.mapping(context).map_or(context, |map| map.address.1);
    let words =
        memory.read_words(context, ((end - context).min(CONTEXT_BYTES) / 8) as usize).unwrap_or_default();
    let is_table = |pair: &[u64]| (1..=TABLE_ENTRIES as u64).contains(&pair[1]) && memory.is_private(pair[0]);
    let is_array = |pairs: &[u64]| pairs.chunks_exact(2).all(|pair| pair == [0, 0] || is_table(pair));
    let tables = words.windows(32).filter(|pairs| pairs[1] != 0 && is_array(pairs)).take(MAX_TABLES);
    let entries = tables.flat_map(|pairs| memory.read_words(pairs[0], TABLE_ENTRIES).unwrap_or_default());
    entries.filter(|entry| *entry != 0).map(|entry| entry.wrapping_add(RESOURCE_BYTES)).collect()
}

impl Library {
    /// The library whose [`INIT_OBJ`] is at `function`.
    pub fn new(function: u64) -> Self {
        Self { function, offsets: Offsets::default(), cq_number: 0 }
    }

    /// The function's answer for `object`, as 32-bit words, if the word at `changed` had another value.
    fn ask(
        &self,
        copy: &Copy,
        (kind, pair): Kind,
        object: u64,
        changed: Option<(u64, u32)>,
    ) -> Option<Vec<u32>> {
        let mut emulator = Emulator::new(copy, self.function, &[SCRATCH, kind]);
        emulator.store(SCRATCH + pair, object, 8);
        emulator.store(SCRATCH + pair + 8, ANSWER, 8);
        if let Some((address, value)) = changed {
            emulator.store(address, value.into(), 4);
        }
        emulator.result().filter(|result| *result as u32 == 0)?;
        (0..answer::BYTES).step_by(4).map(|offset| Some(emulator.load(ANSWER + offset, 4)? as u32)).collect()
    }

    /// The offset of the word in `object` from which the function takes the `value` at `output` in its answer.
    fn source(&self, copy: &Copy, kind: Kind, object: u64, output: u64, value: u32) -> Option<u64> {
        let other = value ^ 1 << 30;
        (size_of::<verbs::Qp>() as u64..OBJECT_BYTES).step_by(4).find(|offset| {
            copy.memory.read(object + offset) == Some(value)
                && self
                    .ask(copy, kind, object, Some((object + offset, other)))
                    .is_some_and(|it| word(&it, output) == other)
        })
    }

    /// The CQ whose `ibv_cq` is at `object`.
    pub fn cq(&mut self, copy: &Copy, object: u64) -> Result<FoundCq> {
        let answer = self.ask(copy, CQ, object, None).context("its mlx5dv_init_obj cannot be followed")?;
        let [entries, stride, number] =
            [answer::CQ_ENTRIES, answer::CQ_STRIDE, answer::CQ_NUMBER].map(|at| word(&answer, at));
        let is_ring =
            entries.is_power_of_two() && u64::from(entries) <= MAX_ENTRIES && matches!(stride, 64 | 128);
        ensure!(is_ring, "a CQ has no ring that we know");
        if self.cq_number == 0 {
            self.cq_number = self
                .source(copy, CQ, object, answer::CQ_NUMBER, number)
                .context("a CQ's index is not to be found")?;
        }
        let public: verbs::Cq = copy.memory.read(object).context("a CQ cannot be read")?;
        let size = offset_of!(verbs::Cq, cqe) as u64;
        let constants = vec![(0, public.context as u32), (size, public.cqe), (self.cq_number, number)];
        let (buffer, [entries, stride]) =
            (pointer(&answer, answer::CQ_BUFFER), [entries, stride].map(u64::from));
        let ring =
            Cq { buffer, entries, stride, object, consumer_offset: self.cq_number + 4, constants, polled: 0 };
        Ok(FoundCq {
            context: public.context,
            buffer,
            address: object,
            is_direct: false,
            ring: Box::new(ring),
        })
    }

    /// The QP whose `ibv_qp` is at `object` and begins as `public`, with the address of its send ring and without its CQs.
    /// None if it has no send queue whose requests we can decode.
    pub fn qp(&mut self, copy: &Copy, object: u64, public: verbs::Qp) -> Result<Option<(FoundQp, u64)>> {
        let kind = QpType::from(public.qp_type);
        let addressing = match kind {
            QpType::Rc | QpType::Uc => Addressing::Connected,
            QpType::Ud | QpType::Driver => Addressing::Addressed,
            _ => return Ok(None),
        };
        // For a DC target the function follows a null pointer.
        let answer = self.ask(copy, QP, object, None);
        if kind == QpType::Driver && answer.is_none() {
            return Ok(None);
        }
        let answer = answer.context("its mlx5dv_init_obj cannot be followed")?;
        let [blocks, stride, entries] =
            [answer::SEND_BLOCKS, answer::SEND_STRIDE, answer::RECEIVE_ENTRIES].map(|at| word(&answer, at));
        let buffer = pointer(&answer, answer::SEND_BUFFER);
        if blocks == 0 {
            return Ok(None);
        }
        let is_ring =
            blocks.is_power_of_two() && u64::from(blocks) <= MAX_BLOCKS && u64::from(stride) == BLOCK_BYTES;
        ensure!(is_ring, "a QP has no send ring that we know");
        if self.offsets.send == 0 {
            let count = self
                .source(copy, QP, object, answer::SEND_BLOCKS, blocks)
                .context("a QP's indexes are not to be found")?;
            let mut before = (1..8).map(|words| count / 8 * 8 - 8 * words);
            let start = before.find(|offset| copy.memory.read(object + offset) == Some(buffer));
            (self.offsets.wr_ids, self.offsets.send) =
                (start.context("a QP's wr_ids are not to be found")? + 8, count + 8);
        }
        let receives = match (public.srq, entries) {
            (0, 0) => ReceiveQueue::Absent,
            (0, _) => ReceiveQueue::Own,
            _ => ReceiveQueue::Shared,
        };
        if self.offsets.receive == 0 && receives == ReceiveQueue::Own {
            let count = self.source(copy, QP, object, answer::RECEIVE_ENTRIES, entries);
            self.offsets.receive = count.context("a QP's receive indexes are not to be found")? + 8;
        }
        let doorbell = pointer(&answer, answer::DOORBELL).wrapping_add(4);
        let ring = SendRing { qp_num: public.qp_num, buffer, blocks: blocks.into(), doorbell, addressing };
        let rings = Box::new(Qp::new(
            ring,
            Writer::Library { object, identity: public, offsets: self.offsets, receives },
        ));
        let srq = Some(public.srq).filter(|srq| *srq != 0);
        Ok(Some((
            FoundQp { context: public.context, qp_num: public.qp_num, kind, cqs: [None; 2], srq, rings },
            buffer,
        )))
    }
}

fn word(answer: &[u32], offset: u64) -> u32 {
    answer[offset as usize / 4]
}

fn pointer(answer: &[u32], offset: u64) -> u64 {
    u64::from(word(answer, offset)) | u64::from(word(answer, offset + 4)) << 32
}
