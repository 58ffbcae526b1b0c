//! The counting's view of the process that it runs in.
//!
//! An atomic instruction costs as much as all the rest of the counting. So the first thread to use a queue owns its
//! counts and changes them with plain instructions, until a second comes; from then on all use atomic ones.

use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use core::mem::offset_of;
use core::sync::atomic::{Ordering, compiler_fence};

use rdmatrace_common::count::{Engine, each_piece_left, wr_id_index};
use rdmatrace_common::inline::{Owner, QpSlot, Slot, syscall};
use rdmatrace_common::tables::{Chunk, Claims, Cq, Qp, Shared};
use rdmatrace_common::word::Word;
use zerocopy::FromBytes;

use crate::{slots, table};

/// Stands for the owner while its thread is being waited for.
const HANDING_OVER: u64 = 1;
/// Stands for the owner afterwards.
const EVERYONE: u64 = 2;
/// Far longer than a store takes to reach the other cores.
const VISIBLE_NS: u64 = 20_000;
/// The longest that a thread waits for the owner, which may have been preempted. It sleeps meanwhile.
const HANDOVER_NS: u64 = 50_000_000;

/// On average, a process's timed requests are this far apart at the least. Each reads the clock twice.
const TIMED_EVERY_NS: u64 = 10_000;
/// A burst may run this far ahead of that rate and still be timed whole.
const BURST_NS: u64 = 4096 * TIMED_EVERY_NS;
/// One of a sample is charged this many times as much, because it finds the caches cold.
const SAMPLE_WEIGHT: u64 = 8;
const MAX_STRIDE: u64 = 1023;
/// A QP that was not timed for this long is timed at its next post.
const STALE_NS: u64 = 100_000_000;

/// Counts for a queue that this thread has to itself if `ALONE`.
#[derive(Clone, Copy)]
pub struct Inside<const ALONE: bool>;

/// Runs `$count` with the engine that suits the counts of `$owner`.
macro_rules! counting {
    ($owner:expr, |$engine:ident| $count:expr) => {{
        let owner = $owner;
        if $crate::engine::enter(owner) {
            let $engine = $crate::engine::Inside::<true>;
            $count;
            $crate::engine::exit(owner);
        } else {
            core::hint::cold_path();
            let $engine = $crate::engine::Inside::<false>;
            $crate::engine::apart(move || $count);
        }
    }};
}
pub(crate) use counting;

/// Keeps the rarer way of counting out of the usual one's registers and cache lines.
#[inline(never)]
pub fn apart<T>(count: impl FnOnce() -> T) -> T {
    count()
}

#[inline(always)]
fn this_thread() -> u64 {
    let address;
    // SAFETY: by the x86-64 ABI, the first word of a thread's control block points to itself.
    unsafe { core::arch::asm!("mov {}, fs:0", out(reg) address, options(pure, nomem, nostack)) };
    address
}

/// Whether this thread has the counts of `owner` to itself, until [`exit`].
#[inline(always)]
pub fn enter(owner: &Owner) -> bool {
    let me = this_thread();
    if owner.thread.get() != me && (owner.thread.get() == EVERYONE || !claim(owner, me)) {
        return false;
    }
    owner.busy.set(1);
    compiler_fence(Ordering::SeqCst);
    let is_still_mine = owner.thread.get() == me;
    if !is_still_mine {
        owner.busy.set(0);
    }
    is_still_mine
}

/// See [`enter`].
#[inline(always)]
pub fn exit(owner: &Owner) {
    compiler_fence(Ordering::SeqCst);
    owner.busy.set(0);
}

/// Makes `me` the owner if there is none. Otherwise ends the ownership, and waits for the owner to finish.
#[cold]
#[inline(never)]
fn claim(owner: &Owner, me: u64) -> bool {
    if owner.thread.compare_and_set(0, me) {
        return true;
    }
    let thread = owner.thread.get();
    if thread > EVERYONE {
        owner.thread.compare_and_set(thread, HANDING_OVER);
    }
    // The owner sets `busy` and then looks at `thread`, with no fence between. Time stands in for that fence.
    let began_ns = now_ns();
    while owner.thread.get() != EVERYONE {
        let waited_ns = now_ns().wrapping_sub(began_ns);
        if waited_ns > VISIBLE_NS && (!owner.busy.is_set() || waited_ns > HANDOVER_NS) {
            table().races.fetch_add(owner.busy.get());
            owner.thread.set(EVERYONE);
        } else if waited_ns > VISIBLE_NS {
            syscall::sleep(VISIBLE_NS);
        }
        core::hint::spin_loop();
    }
    false
}

/// The monotonic clock.
#[inline(never)]
pub fn now_ns() -> u64 {
    const CLOCK_MONOTONIC: i32 = 1;
    // SAFETY: the tracer put the vDSO's clock_gettime there before it hooked anything.
    let clock: extern "C" fn(i32, &mut [u64; 2]) -> i32 =
        unsafe { core::mem::transmute(table().lasting.clock.get()) };
    let mut time = [0; 2];
    clock(CLOCK_MONOTONIC, &mut time);
    time[0].wrapping_mul(1_000_000_000).wrapping_add(time[1])
}

#[inline(always)]
fn slot_of(qp: &Qp) -> &'static QpSlot {
    // SAFETY: here every `Qp` is the one in a slot.
    unsafe { &*core::ptr::from_ref(qp).byte_sub(offset_of!(QpSlot, qp)).cast() }
}

/// Times a post, and chooses how many of the QP's next ones are not. Threads may race here: it only sets the pace.
#[cold]
#[inline(never)]
fn timed_stamp(slot: &QpSlot) -> u64 {
    let (now_ns, pace, stride) = (now_ns(), &table().pace, slot.stride.get());
    let ahead_ns = pace.paid_ns.get().saturating_sub(now_ns).min(2 * BURST_NS);
    let stride = if ahead_ns > BURST_NS { MAX_STRIDE } else { stride / 2 };
    pace.paid_ns
        .set(now_ns.wrapping_add(ahead_ns + TIMED_EVERY_NS * if stride == 0 { 1 } else { SAMPLE_WEIGHT }));
    pace.recent_ns.set(now_ns);
    slot.stride.set(stride);
    slot.timed_ns.set(now_ns);
    // A fixed stride could fall in step with the program's signaling, and never time a signaled request.
    slot.skip.set(stride / 2 + (now_ns.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48 & stride));
    now_ns & !1
}

impl<const ALONE: bool> Engine for Inside<ALONE> {
    const ALONE: bool = ALONE;

    #[inline(always)]
    fn read<T: FromBytes>(self, address: u64) -> Option<T> {
        // A null list is the program's mistake to make in the provider, not here.
        (address >= 4096).then(|| crate::read(address))
    }

    #[inline(always)]
    fn prefetch(self, word: &Word) {
        // SAFETY: every x86-64 has the instruction, and it changes nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(word.as_ptr().cast()) };
    }

    #[inline(always)]
    fn cold<T>(self, work: impl FnOnce() -> T) -> T {
        core::hint::cold_path();
        apart(work)
    }

    #[inline(always)]
    fn update_claim(self, cq: u64, wr_id: u64, owner: u64) -> u64 {
        apart(move || wr_id_index::update(self, cq, wr_id, owner))
    }

    #[inline(always)]
    fn add(self, word: &Word, amount: u64) -> u64 {
        if !ALONE {
            return word.fetch_add(amount);
        }
        let old = word.get();
        word.set(old.wrapping_add(amount));
        old
    }

    #[inline(always)]
    fn replace(self, word: &Word, old: u64, new: u64) -> bool {
        if ALONE {
            (word.get() == old).then(|| word.set(new)).is_some()
        } else {
            word.compare_and_set(old, new)
        }
    }

    #[inline(always)]
    fn add_shared(self, word: &Word, amount: u64) -> u64 {
        word.fetch_add(amount)
    }

    #[inline(always)]
    fn replace_shared(self, word: &Word, old: u64, new: u64) -> bool {
        word.compare_and_set(old, new)
    }

    #[inline(always)]
    fn now_ns(self) -> u64 {
        now_ns()
    }

    #[inline(always)]
    fn stamp_ns(self, qp: &Qp) -> u64 {
        let (slot, recent_ns) = (slot_of(qp), table().pace.recent_ns.get());
        let skip = slot.skip.get();
        if skip == 0 || recent_ns > slot.timed_ns.get().wrapping_add(STALE_NS) {
            return timed_stamp(slot);
        }
        slot.skip.set(skip - 1);
        recent_ns | 1
    }

    #[inline(always)]
    fn shared<'a>(self) -> &'a Shared {
        &table().shared
    }

    #[inline(always)]
    fn chunk<'a>(self, qp: &Qp, number: u64, make: bool) -> Option<&'a Chunk> {
        table().chunk(slot_of(qp), number, make)
    }

    #[inline(always)]
    fn release_chunks(self, qp: &Qp, from: u64, to: u64) {
        each_piece_left(self, qp, from, to, |number| table().release_chunk(slot_of(qp), number));
    }

    #[inline(always)]
    fn qp_numbered<'a>(self, cq: &Cq, qp_num: u32) -> Option<&'a Qp> {
        slots::qp_numbered(cq, qp_num).map(|slot| &slot.qp)
    }

    #[inline(always)]
    fn qp<'a>(self, id: u64) -> Option<&'a Qp> {
        QpSlot::pool(table()).get(id).map(|slot| &slot.qp).filter(|qp| qp.identity.born_ns.is_set())
    }

    #[inline(always)]
    fn claims<'a>(self, index: u32) -> Option<&'a Claims> {
        table().claims.0.get(index as usize)
    }
}
