//! The region that the inline engine maps into a target, and that the tracer maps too.
//!
//! It holds the wrappers' code, the thunks that lead to it, one private page, and the [`Table`]. The target can write
//! anything there, so every index that is read from it is bounded before use.

mod hooks;
mod slots;
pub mod syscall;

pub use hooks::{Entry, PRIVATE, Site, THUNK_BYTES, THUNKS_MAX, is_thunk_of};
pub use slots::{CHUNKS_MAX, CqSlot, Owner, Pool, QUEUES_MAX, QpSlot, Slot};
use zerocopy::{FromBytes, KnownLayout};

use crate::tables::{CLAIM_BUCKETS, Chunk, Claims, Shared};
use crate::word::Word;

/// The name of the region's memfd, by which a later tracer finds it.
pub const NAME: &str = "rdmatrace";
/// The offset of the thunks, which is the room for the wrappers' code.
pub const THUNKS: u64 = 0x3e000;
/// The offset of a page that is private to the process and is wiped in a child. Its first word is set once hooked.
pub const MARK: u64 = 0x40000;
/// The offset of the [`Table`].
pub const TABLE: u64 = MARK + 0x1000;
/// The size of the region. Only the pages that are used take memory.
///
/// From [`RESERVED`] on, the target maps it without access, and the wrappers open each part when they first need it.
/// Otherwise `mlockall` would pin it all.
pub const BYTES: u64 = (TABLE + size_of::<Table>() as u64).next_multiple_of(0x1000);
/// See [`BYTES`].
pub const RESERVED: u64 = TABLE + core::mem::offset_of!(Table, claims) as u64;
/// The offset of the first slot of a CQ.
pub const CQ_SLOTS: u64 = TABLE + core::mem::offset_of!(Table, cq_slots) as u64;
/// The bits of [`Lasting::lock`] that hold a thread's id.
pub const LOCK_OWNER: u64 = 0x3fff_ffff;

/// What outlives a tracer, because the target may still call a thunk.
#[derive(FromBytes, KnownLayout)]
#[repr(C, align(4096))]
pub struct Lasting {
    /// A robust futex that the tracer holds. The kernel clears its owner if the tracer dies.
    pub lock: Word,
    /// The address of the region in the target.
    pub base: Word,
    /// That of the wrapper which finds an entry's own at its first call.
    pub resolver: Word,
    /// That of the vDSO's clock_gettime.
    pub clock: Word,
    /// The signal mask of a borrowed thread, which it puts back itself.
    pub signal_mask: Word,
    /// Whether a provider's ibv_wc_read_opcode is not to be believed.
    pub garbled_opcodes: Word,
    /// The start and end of each provider's code.
    pub providers: [[Word; 2]; 13],
    pub entries: [Entry; THUNKS_MAX],
}

/// How often requests are timed.
#[derive(FromBytes, KnownLayout)]
#[repr(C, align(64))]
pub struct Pace {
    /// A recent time: that of the last timed request, or of the tracer's last tick.
    pub recent_ns: Word,
    /// When the timed requests so far will have been paid for, at the rate that is allowed.
    pub paid_ns: Word,
}

/// The function pointers that a borrowed thread is to replace, each only if it still is what the tracer read.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct Swaps {
    pub next: Word,
    pub len: Word,
    /// The address of each pointer, its old value and its new one.
    pub list: [[Word; 3]; 1024],
}

/// The buckets of the table of claims, which only a CQ that cannot tell a completion's QP needs.
#[derive(FromBytes, KnownLayout)]
#[repr(C, align(4096))]
pub struct ClaimTable(pub [Claims; CLAIM_BUCKETS as usize]);

/// All that the wrappers and the tracer share. What follows `lasting` is zeros when a tracer begins.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct Table {
    pub lasting: Lasting,
    pub pace: Pace,
    pub shared: Shared,
    /// As in [`crate::calls::Target`]. The layout's first word is written last.
    pub idle_ns: Word,
    pub layout: [Word; 4],
    /// Calls that a forked child made on objects that it inherited.
    pub forked_calls: Word,
    /// How often a second thread could not wait for the first to finish counting.
    pub races: Word,
    pub swaps: Swaps,
    index: slots::Index,
    cq_ids: slots::Ids<QUEUES_MAX>,
    qp_ids: slots::Ids<QUEUES_MAX>,
    chunk_ids: slots::Ids<CHUNKS_MAX>,
    pub claims: ClaimTable,
    cq_slots: slots::Items<CqSlot, QUEUES_MAX>,
    qp_slots: slots::Items<QpSlot, QUEUES_MAX>,
    chunks: slots::Items<Chunk, CHUNKS_MAX>,
}
