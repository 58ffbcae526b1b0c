//! The counting itself, written once. It compiles into the eBPF programs, the inline wrappers and the tests.
//!
//! For BPF's sake every function is inlined, nothing can panic, and every loop goes through [`Engine::repeat`].
//! An `Option` of a number is not kept across a branch: the verifier refuses the undefined half of its `None`.

pub mod align;
pub mod batch;
pub mod extended;
pub mod lifecycle;
pub mod poll;
pub mod post;
mod ring;
#[cfg(test)]
mod tests;
pub mod wr_id_index;

pub use ring::{each_piece_left, is_written, piece_of};
use zerocopy::FromBytes;

use crate::tables::{Chunk, Claims, Cq, Qp, Shared};
use crate::word::Word;

/// How the counting reads the target, finds its tables and changes them.
pub trait Engine: Copy {
    /// Whether no other thread does to the same queue what this one does.
    const ALONE: bool = false;

    /// The value at `address` in the target.
    fn read<T: FromBytes>(self, address: u64) -> Option<T>;

    /// Calls `step` with 0, 1, 2 and so on while it returns true, at most `limit` times, and returns the state.
    ///
    /// All that changes from step to step is in `state`, because older BPF verifiers look at one step only, and
    /// would take any other variable's first value for a constant.
    #[inline(always)]
    fn repeat<const N: usize>(
        self,
        limit: u64,
        mut state: [u64; N],
        step: impl Fn(u64, &mut [u64; N]) -> bool,
    ) -> [u64; N] {
        let mut index = 0;
        while index < limit && step(index, &mut state) {
            index += 1;
        }
        state
    }

    /// Adds to `word`, and returns what it held.
    fn add(self, word: &Word, amount: u64) -> u64;

    /// Sets `word` to `new` if it holds `old`, and tells whether it did.
    fn replace(self, word: &Word, old: u64, new: u64) -> bool;

    /// The monotonic clock.
    fn now_ns(self) -> u64;

    /// The stamp for the requests that `qp` is given now: the time, made odd if they are not to be timed.
    fn stamp_ns(self, qp: &Qp) -> u64;

    /// What all queues share.
    fn shared<'a>(self) -> &'a Shared;

    /// Piece `number` of the ring of `qp`. If it has no memory yet, it gets some only if `make` is set.
    fn chunk<'a>(self, qp: &Qp, number: u64, make: bool) -> Option<&'a Chunk>;

    /// Gives back the memory of the pieces of the ring of `qp` that had the requests `from` to `to`, but for the last.
    fn release_chunks(self, qp: &Qp, from: u64, to: u64);

    /// The QP that a completion on `cq` names.
    fn qp_numbered<'a>(self, cq: &Cq, qp_num: u32) -> Option<&'a Qp>;

    /// The QP whose slot has `id`.
    fn qp<'a>(self, id: u64) -> Option<&'a Qp>;

    /// Bucket `index` of the table of claims.
    fn claims<'a>(self, index: u32) -> Option<&'a Claims>;

    /// Does `work` that is rare, and that an engine may want to keep out of the usual path's registers.
    #[inline(always)]
    fn cold<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    /// Says that `word` will soon be changed.
    #[inline(always)]
    fn prefetch(self, _word: &Word) {}

    /// Like [`Self::add`], on a word that any thread may be changing even where the engine has `qp` to itself.
    #[inline(always)]
    fn add_shared(self, word: &Word, amount: u64) -> u64 {
        self.add(word, amount)
    }

    /// Like [`Self::replace`], on such a word.
    #[inline(always)]
    fn replace_shared(self, word: &Word, old: u64, new: u64) -> bool {
        self.replace(word, old, new)
    }

    /// Calls [`poll::sent_or_failed`], which an engine may want to have as a function of its own.
    #[inline(always)]
    fn sent_or_failed(self, cq: &Cq, qp: &Qp, wr_id: u64, status: u32, vendor_error: u64) -> bool {
        poll::sent_or_failed(self, cq, qp, wr_id, status, vendor_error)
    }

    /// Calls [`wr_id_index::update`], likewise.
    #[inline(always)]
    fn update_claim(self, cq: u64, wr_id: u64, owner: u64) -> u64 {
        wr_id_index::update(self, cq, wr_id, owner)
    }

    /// Makes `word` at least `value`. Of three racing threads, one may fail to.
    #[inline(always)]
    fn raise(self, word: &Word, value: u64) {
        if Self::ALONE {
            return word.set(word.get().max(value));
        }
        let attempt = || {
            let old = word.get();
            old >= value || self.replace(word, old, value)
        };
        let _ = attempt() || attempt();
    }
}

/// `value`, of which neither the compiler nor the BPF verifier knows anything any more.
#[inline(always)]
pub fn obscured(value: u64) -> u64 {
    static ZERO: Word = Word::new(0);
    if cfg!(target_arch = "bpf") { value ^ ZERO.get() } else { value }
}

/// Item `index`, if there is one.
///
/// The compiler would drop a check that it can prove, though the verifier cannot follow the proof, or work out the
/// address before the check; and the verifier would go through all that follows once for each value of the index.
#[inline(always)]
pub fn bounded_get<const N: usize, T>(items: &[T; N], index: usize) -> Option<&T> {
    (index < N).then(|| &items[(obscured(index as u64) as usize).min(N - 1)])
}
