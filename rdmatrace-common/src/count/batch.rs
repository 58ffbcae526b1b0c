//! The counts of requests that were offered to the provider, held back until it accepts them.

use core::cell::{Cell, UnsafeCell};
use core::mem::MaybeUninit;

use zerocopy::{FromBytes, KnownLayout};

use super::{Engine, bounded_get};
use crate::buckets::SIZE;
use crate::catalogue::EpCounter::{self, *};
use crate::request::{Request, WrBits, WrSlot};
use crate::tables::{Qp, cell};
use crate::verbs::opcode;

/// The cells that a send WR can add to.
const CELLS: usize = cell::of(PostInline) + 1;

/// The cell of `counter`, which must be one of those. Call it in a `const` block, so that a wrong row does not compile.
const fn batched(counter: EpCounter) -> usize {
    assert!(cell::of(counter) < CELLS, "the row of a counter of send WRs must not follow PostInline");
    cell::of(counter)
}

/// The counter of each opcode, in four bits. A jump through a table would cost more than the counting.
const COUNTER_OF_OPCODE: u64 = {
    let (mut table, mut code) = (0, 0);
    while code < 16 {
        let counter = match code {
            opcode::WRITE => PostWrite,
            opcode::WRITE_IMM => PostWriteImm,
            opcode::SEND | opcode::SEND_IMM | opcode::SEND_INV => PostSend,
            opcode::READ => PostRead,
            opcode::CMP_SWAP => PostCmpSwap,
            opcode::FETCH_ADD => PostFetchAdd,
            _ => PostOther,
        };
        (table, code) = (table | (counter as u64) << (4 * code), code + 1);
    }
    table
};

/// The requests of one call to post, or of one ibv_wr_* batch. One thread uses it at a time.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct Batch {
    /// The number of requests.
    pub len: Cell<u64>,
    /// The sequence number of the first in the ring.
    pub first: Cell<u64>,
    /// The current run of WRs with equal [`WrBits`]: those bits, and its length. It is not in `amounts` yet.
    shape: Cell<u64>,
    run_len: Cell<u64>,
    /// A bit for each cell that has an amount.
    used: Cell<u64>,
    /// The request that a refusal of the whole batch is put down to.
    pub suspect: WrSlot,
    /// Never cleared: that would cost more than the counting.
    amounts: [UnsafeCell<MaybeUninit<u64>>; CELLS],
}

// SAFETY: the provider's lock, or a place in a thread's own state, keeps a batch to one thread at a time.
unsafe impl Sync for Batch {}

impl Batch {
    /// An empty batch in `room`.
    #[inline(always)]
    pub fn empty_in(room: &mut MaybeUninit<Self>) -> &Self {
        // SAFETY: every field is a cell, and none is read before it is written: see `len`, `shape` and `used`.
        let batch = unsafe { &*room.as_ptr() };
        batch.clear();
        batch.first.set(0);
        batch
    }

    /// Empties it.
    #[inline(always)]
    pub fn clear(&self) {
        self.len.set(0);
        self.clear_counts();
    }

    /// Forgets the counts, and keeps the requests' place in the ring.
    #[inline(always)]
    pub(super) fn clear_counts(&self) {
        self.shape.set(0);
        self.used.set(0);
    }

    #[inline(always)]
    pub(super) fn add(&self, cell: usize, amount: u64) {
        let Some(place) = bounded_get(&self.amounts, cell) else { return };
        let (used, place) = (self.used.get(), place.get().cast::<u64>());
        // SAFETY: the place is ours, and it was written if its bit is set.
        unsafe { *place = if used >> cell & 1 == 1 { (*place).wrapping_add(amount) } else { amount } };
        self.used.set(used | 1 << cell);
    }

    /// Counts one request.
    #[inline(always)]
    pub(super) fn count(&self, shape: WrBits) {
        if self.shape.get() == shape.0 {
            return self.run_len.set(self.run_len.get() + 1);
        }
        self.for_each_counter_of_run(|cell, amount| self.add(cell, amount));
        self.shape.set(shape.0);
        self.run_len.set(1);
    }

    /// Calls `take(cell, amount)` for each counter of the current run. Every per-WR send counter is counted here.
    #[inline(always)]
    fn for_each_counter_of_run(&self, take: impl Fn(usize, u64)) {
        let shape = WrBits(self.shape.get());
        if !shape.has(WrBits::PRESENT) {
            return;
        }
        let times = self.run_len.get();
        let counter = (COUNTER_OF_OPCODE >> (4 * shape.opcode().min(15)) & 15) as usize;
        take(cell::of(PostSend) + counter, times);
        if counter <= PostRead as usize {
            // In the catalogue, the bytes of each of these follow it.
            take(cell::of(PostSend) + counter + 1, shape.bytes().wrapping_mul(times));
        }
        take(SIZE.index(shape.bytes()), times);
        if shape.has(WrBits::SIGNALED) {
            take(const { batched(PostSignaled) }, times);
        }
        if shape.has(WrBits::INLINE) {
            take(const { batched(PostInline) }, times);
        }
    }

    /// Keeps `request` as the suspect if it is the first, or has more SGEs or more inline data than the one before.
    #[inline(always)]
    pub(super) fn suspect(&self, request: &Request) {
        let weight = |shape: WrBits| {
            if shape.has(WrBits::INLINE) { shape.bytes() } else { shape.sges().saturating_sub(1) << 32 }
        };
        if self.len.get() == 0 || weight(request.shape) > weight(WrBits(self.suspect.shape.get())) {
            self.suspect.set(request);
        }
    }

    /// Hands `take` each cell of `amounts` that has one.
    #[inline(always)]
    fn each<E: Engine>(&self, engine: E, take: impl Fn(usize, u64)) {
        if self.used.get() == 0 {
            return;
        }
        engine.repeat(CELLS as u64, [self.used.get()], move |_, [rest]| {
            let Some(cell) = rest.checked_ilog2() else { return false };
            if let Some(place) = bounded_get(&self.amounts, cell as usize) {
                // SAFETY: its bit is set, so it was written.
                take(cell as usize, unsafe { (*place.get()).assume_init() });
            }
            *rest ^= 1 << cell;
            *rest != 0
        });
    }

    /// Prefetches the counters that `commit` will write, while the provider builds its WQEs.
    #[inline(always)]
    pub(super) fn prefetch<E: Engine>(&self, engine: E, qp: &Qp) {
        let size = SIZE.index(WrBits(self.shape.get()).bytes());
        [size, cell::of(PostWrite), cell::of(PostSignaled), cell::of(SendCompletions)]
            .into_iter()
            .for_each(|cell| engine.prefetch(&qp.cells[cell]));
    }

    /// Adds the counts to those of `qp`.
    #[inline(always)]
    pub(super) fn commit<E: Engine>(&self, engine: E, qp: &Qp) {
        let add = |cell, amount| {
            bounded_get(&qp.cells, cell).into_iter().for_each(|word| _ = engine.add(word, amount))
        };
        self.for_each_counter_of_run(add);
        self.each(engine, add);
    }

    /// Moves all of it to `other`.
    #[inline(always)]
    pub(super) fn move_to<E: Engine>(&self, engine: E, other: &Self) {
        other.clear();
        self.each(engine, |cell, amount| other.add(cell, amount));
        other.shape.set(self.shape.get());
        other.run_len.set(self.run_len.get());
        other.len.set(self.len.get());
        other.first.set(self.first.get());
        other.suspect.set(&self.suspect.get());
        self.clear();
    }
}
