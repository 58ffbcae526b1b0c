//! The counting's view of the kernel: user memory, maps, loops and atomic instructions.

use core::ffi::c_void;
use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg, atomic_xadd};
use core::mem::MaybeUninit;

use aya_ebpf::helpers::{bpf_copy_from_user, bpf_ktime_get_ns, bpf_loop};
use rdmatrace_common::count::{Engine, each_piece_left, obscured, poll, wr_id_index};
use rdmatrace_common::tables::{Chunk, Claims, Cq, Qp, Shared};
use rdmatrace_common::word::Word;
use zerocopy::FromBytes;

use crate::maps::{self, CHUNKS, CLAIMS, CQS, GLOBALS, QPS};
use crate::slots;

/// One run of a probe, with the time at which it runs.
#[derive(Clone, Copy)]
pub struct Probe {
    now_ns: u64,
}

impl Probe {
    /// For what needs no time.
    pub const UNTIMED: Self = Self { now_ns: 0 };

    /// Reads the clock.
    #[inline(always)]
    pub fn now() -> Self {
        // SAFETY: the helper takes no argument.
        Self { now_ns: unsafe { bpf_ktime_get_ns() } }
    }
}

/// Fills `words` from `address` in the target, or with zeros if that cannot be read. Tells which.
#[inline(always)]
pub fn copy<T>(words: *mut T, bytes: usize, address: u64) -> bool {
    // SAFETY: the verifier checks the destination, and the helper the source.
    unsafe { bpf_copy_from_user(words.cast(), bytes as u32, address as *const c_void) == 0 }
}

/// An exported function takes only numbers, and the verifier goes through it once rather than at each step of each
/// loop that calls it. That takes most of the time out of loading.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn sent_or_failed(cq_and_qp: u64, wr_id: u64, status: u32, vendor_error: u64, now_ns: u64) -> u32 {
    let (cq, qp) = (maps::get(&CQS, &((cq_and_qp >> 32) as u32)), maps::get(&QPS, &(cq_and_qp as u32)));
    cq.zip(qp)
        .is_some_and(|(cq, qp)| poll::sent_or_failed(Probe { now_ns }, cq, qp, wr_id, status, vendor_error))
        .into()
}

/// Likewise.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn update_claim(cq: u64, wr_id: u64, owner: u64) -> u64 {
    wr_id_index::update(Probe::UNTIMED, cq, wr_id, owner)
}

/// Likewise.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn release_chunks(id: u64, from: u64, to: u64) -> u32 {
    if let Some(qp) = maps::get(&QPS, &(id as u32)) {
        each_piece_left(Probe::UNTIMED, qp, from, to, move |number| _ = CHUNKS.remove(id << 32 | number));
    }
    0
}

impl Engine for Probe {
    #[inline(always)]
    fn release_chunks(self, qp: &Qp, from: u64, to: u64) {
        release_chunks(qp.identity.id.get(), from, to);
    }

    #[inline(always)]
    fn update_claim(self, cq: u64, wr_id: u64, owner: u64) -> u64 {
        update_claim(cq, wr_id, owner)
    }

    #[inline(always)]
    fn sent_or_failed(self, cq: &Cq, qp: &Qp, wr_id: u64, status: u32, vendor_error: u64) -> bool {
        sent_or_failed(
            cq.identity.id.get() << 32 | qp.identity.id.get(),
            wr_id,
            status,
            vendor_error,
            self.now_ns,
        ) != 0
    }

    #[inline(always)]
    fn read<T: FromBytes>(self, address: u64) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the copy has written all of it, and any bytes are a `T`.
        copy(value.as_mut_ptr(), size_of::<T>(), address).then(|| unsafe { value.assume_init() })
    }

    #[inline(always)]
    fn repeat<const N: usize>(
        self,
        limit: u64,
        state: [u64; N],
        step: impl Fn(u64, &mut [u64; N]) -> bool,
    ) -> [u64; N] {
        extern "C" fn callback<const N: usize, F: Fn(u64, &mut [u64; N]) -> bool>(
            index: u64,
            both: &mut (F, [u64; N]),
        ) -> u64 {
            if both.0(index, &mut both.1) { 0 } else { 1 }
        }
        #[inline(always)]
        fn run<const N: usize, F: Fn(u64, &mut [u64; N]) -> bool>(limit: u64, both: &mut (F, [u64; N])) {
            // SAFETY: the callback has the signature that the helper calls, and gets `both` back.
            unsafe {
                bpf_loop(limit as u32, callback::<N, F> as *mut c_void, core::ptr::from_mut(both).cast(), 0)
            };
        }
        let mut both = (step, state.map(obscured));
        run(obscured(limit), &mut both);
        both.1.map(obscured)
    }

    #[inline(always)]
    fn add(self, word: &Word, amount: u64) -> u64 {
        // SAFETY: a word is aligned and may be changed through a shared reference.
        unsafe { atomic_xadd::<u64, u64, { SeqCst }>(word.as_ptr(), amount) }
    }

    #[inline(always)]
    fn replace(self, word: &Word, old: u64, new: u64) -> bool {
        // SAFETY: as above.
        unsafe { atomic_cxchg::<u64, { SeqCst }, { SeqCst }>(word.as_ptr(), old, new).1 }
    }

    #[inline(always)]
    fn now_ns(self) -> u64 {
        self.now_ns
    }

    #[inline(always)]
    fn stamp_ns(self, _: &Qp) -> u64 {
        self.now_ns & !1
    }

    #[inline(always)]
    fn shared<'a>(self) -> &'a Shared {
        &GLOBALS.shared
    }

    #[inline(always)]
    fn chunk<'a>(self, qp: &Qp, number: u64, make: bool) -> Option<&'a Chunk> {
        let key = (qp.identity.id.get() << 32) | number;
        match maps::get(&CHUNKS, &key) {
            // SAFETY: the pointer is to a value of the map.
            None if make => Some(unsafe { &*maps::get_or_make(&CHUNKS, &key)? }),
            chunk => chunk,
        }
    }

    #[inline(always)]
    fn qp_numbered<'a>(self, cq: &Cq, qp_num: u32) -> Option<&'a Qp> {
        slots::qp_numbered(cq, qp_num)
    }

    #[inline(always)]
    fn qp<'a>(self, id: u64) -> Option<&'a Qp> {
        maps::get(&QPS, &(id as u32))
    }

    #[inline(always)]
    fn claims<'a>(self, index: u32) -> Option<&'a Claims> {
        CLAIMS.get(index)
    }
}
