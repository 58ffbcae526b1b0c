//! The state that counting keeps for each queue. It lies in BPF maps, or in memory shared with the target.
//!
//! All zeros is the state of a queue that has done nothing.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::buckets::{LATENCY, SIZE};
use crate::catalogue::{EpCounter, EvdCounter};
use crate::count::batch::Batch;
use crate::request::WrSlot;
use crate::verbs;
use crate::word::Word;

/// The most QPs and SRQs that can exist at once. As many CQs can.
pub const MAX_QUEUES: u32 = 65_536;
/// The requests in one piece of a ring. Each ring has at least one.
pub const CHUNK_REQUESTS: u64 = 64;
/// The most requests in one ring.
pub const MAX_RING: u64 = 4096;
/// Once the rings can hold this many requests in all, each gives back the pieces that it has done with.
pub const RING_BUDGET: u64 = 1 << 20;
/// The buckets of the table of claims.
pub const CLAIM_BUCKETS: u32 = 1 << 15;

/// One bucket of the table of claims.
pub type Claims = [Word; 8];

/// One piece of a ring. It runs backwards, so that a shallow queue uses only what lies next to the slot that follows.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct Chunk([WrSlot; CHUNK_REQUESTS as usize]);

impl Chunk {
    /// The place of request `seq`, if this is its piece.
    #[inline(always)]
    pub fn place(&self, seq: u64) -> &WrSlot {
        &self.0[(!seq % CHUNK_REQUESTS) as usize]
    }
}

/// Names a queue among those that exist at one time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Key {
    /// A QP's context, or the address of a CQ or SRQ.
    pub address: u64,
    /// A QP's number, or [`Key::CQ`] or [`Key::SRQ`].
    pub number: u32,
    pub pid: u32,
}

impl Key {
    /// The number of every CQ. A QP number has 24 bits.
    pub const CQ: u32 = 1 << 24;
    /// The number of every SRQ.
    pub const SRQ: u32 = 2 << 24;

    #[inline(always)]
    fn number_and_pid(self) -> u64 {
        u64::from(self.pid) << 32 | u64::from(self.number)
    }

    /// The key of a QP of process `pid`.
    #[inline(always)]
    pub fn of_qp(pid: u32, qp: &verbs::Qp) -> Self {
        Self { address: qp.context, number: qp.qp_num % Self::CQ, pid }
    }
}

/// Which queue a slot is for.
#[derive(FromBytes, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Identity {
    pub address: Word,
    /// The key's number in the low half, and its pid in the high one.
    pub number_and_pid: Word,
    /// The slot's number in its engine's table; never zero.
    pub id: Word,
    /// When the slot was taken; zero until the rest is filled in.
    pub born_ns: Word,
    /// Whether the queue was destroyed, so that these counts are final.
    pub dead: Word,
    /// Whether the queue existed before we watched.
    pub late: Word,
}

impl Identity {
    /// Gives a fresh slot to the queue `key`. The tracer ignores it until `born_ns` is set.
    #[inline(always)]
    pub fn begin(&self, id: u64, key: Key, late: bool) {
        self.id.set(id);
        self.address.set(key.address);
        self.number_and_pid.set(key.number_and_pid());
        self.late.set(late.into());
    }

    /// Whether it is for the queue `key`.
    #[inline(always)]
    pub fn is(&self, key: Key) -> bool {
        self.address.get() == key.address && self.number_and_pid.get() == key.number_and_pid()
    }

    /// The queue that it is for.
    #[inline(always)]
    pub fn key(&self) -> Key {
        let both = self.number_and_pid.get();
        Key { address: self.address.get(), number: both as u32, pid: (both >> 32) as u32 }
    }
}

/// The state of a queue.
pub trait Identified {
    /// Which queue it is for.
    fn identity(&self) -> &Identity;
}

impl Identified for Qp {
    #[inline(always)]
    fn identity(&self) -> &Identity {
        &self.identity
    }
}

impl Identified for Cq {
    #[inline(always)]
    fn identity(&self) -> &Identity {
        &self.identity
    }
}

/// How far a QP's completions can be matched with its requests.
pub mod matching {
    /// Every outstanding request is in the ring.
    pub const SURE: u64 = 0;
    /// Requests from before we watched may be outstanding: see [`crate::count::align`].
    pub const UNSURE: u64 = 1;
    /// The ring overflowed, or a completion fitted no request.
    pub const LOST: u64 = 2;
}

/// What is known of `sq_sig_all`.
pub mod signaling {
    pub const UNKNOWN: u64 = 0;
    pub const FLAGGED: u64 = 1;
    pub const ALL: u64 = 2;
    /// Taken to be as flagged, though a completion could also have been that of an unflagged request with its wr_id.
    pub const GUESSED: u64 = 3;
}

/// Indexes into [`Qp::cells`]: the size histogram, then `UNREAD`, then each [`EpCounter`] up to `Flushes`.
pub mod cell {
    use super::{EpCounter, SIZE};

    /// Requests whose data could not be read whole. The size buckets come before it.
    pub const UNREAD: usize = SIZE.len;
    /// The number of cells.
    pub const COUNT: usize = of(EpCounter::Flushes) + 1;

    /// The cell of a counter that the data path moves.
    pub const fn of(counter: EpCounter) -> usize {
        UNREAD + 1 + counter as usize
    }
}

/// The state of a QP. An SRQ has the same, and uses the part for receives.
///
/// Datagrams are counted as plain sends and receives: the tracer knows the QP's type, and moves them.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct Qp {
    /// The sequence number of the next request.
    pub head: Word,
    /// That of the oldest request that is not retired.
    pub tail: Word,
    /// The ring's capacity, a power of two; zero before the first request.
    pub ring_len: Word,
    /// One of [`matching`].
    pub matching: Word,
    /// One of [`signaling`].
    pub signaling: Word,
    /// The stamp of the request at the tail.
    pub oldest_ns: Word,
    pub window_max: Word,
    /// The id of the send CQ, if completions there need claims to find this QP.
    pub send_claims: Word,
    /// Whether a completion ever overtook another.
    pub disordered: Word,
    /// Whether some completed request was not timed.
    pub sampled: Word,
    /// Every post touches the fields above and this key; in an inline slot they fill two cache lines.
    pub identity: Identity,
    /// How many SGEs of a request may be read; zero for the general limit.
    pub max_sges: Word,
    pub cells: [Word; cell::COUNT],
    /// Receives that left the queue other than by succeeding.
    pub recv_dropped: Word,
    pub recv_depth_max: Word,
    /// The least capacity of a receive, inverted so that zero means none.
    pub recv_least: Word,
    pub recv_greatest: Word,
    /// Like `send_claims`.
    pub recv_claims: Word,
    /// Whether receives can complete that were not seen posted to it.
    pub recv_unseen: Word,
    /// Whether a receive completed whose kind or length the program did not read.
    pub recv_unread: Word,
    /// The addresses of the send CQ and the receive CQ; zero if unknown.
    pub cqs: [Word; 2],
    /// What was granted at creation; zero if unknown.
    pub max_send_wr: Word,
    /// While matching is unsure: how often in a row the ring has agreed with the provider's queue.
    pub agreements: Word,
    /// The count of send completions when it last did.
    pub agreed_completions: Word,
    /// When an ibv_wr_* builder first ran since the QP was last modified.
    pub first_build_ns: Word,
    /// The request that the ibv_wr_* calls are building.
    pub open: WrSlot,
    /// The requests that they have built since the last ibv_wr_complete.
    pub staged: Batch,
    /// Send, write, read, atomic, and whole transfers.
    pub timings: [Timing; 5],
    /// Completions with an error by status, two to a word.
    pub statuses: [Word; 12],
    /// The first error other than a flush, and the first flush.
    pub failures: [Failure; 2],
    /// The first refusal, and the latest.
    pub refusals: [Refusal; 2],
}

// With the hash map's own header, a slot must fit in one page of kernel memory.
const _: () = assert!(size_of::<Qp>() <= 4096 - 64);

impl Qp {
    /// The cell of `counter`.
    #[inline(always)]
    pub fn cell(&self, counter: EpCounter) -> &Word {
        &self.cells[cell::of(counter)]
    }

    /// Whether its window and its times can be believed.
    ///
    /// A wrong guess leaves completions over, so one stands if the queue `is_gone` with none having come.
    #[inline(always)]
    pub fn is_matched(&self, is_gone: bool) -> bool {
        let is_borne_out = is_gone && self.head.get() == self.tail.get();
        self.matching.get() == matching::SURE && (self.signaling.get() != signaling::GUESSED || is_borne_out)
    }

    /// Receives posted and not yet polled.
    #[inline(always)]
    pub fn recv_depth(&self) -> u64 {
        let gone = self.cell(EpCounter::RecvCompletions).get().wrapping_add(self.recv_dropped.get());
        self.cell(EpCounter::PostRecv).get().saturating_sub(gone)
    }

    /// Send-queue requests accepted.
    #[inline(always)]
    pub fn posts(&self) -> u64 {
        use EpCounter::*;
        let posts = |counter| self.cell(counter).get();
        (posts(PostSend)
            .wrapping_add(posts(PostWrite))
            .wrapping_add(posts(PostWriteImm))
            .wrapping_add(posts(PostRead)))
        .wrapping_add(posts(PostCmpSwap).wrapping_add(posts(PostFetchAdd)).wrapping_add(posts(PostOther)))
    }
}

/// The times of one kind of operation.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct Timing {
    pub total_ns: Word,
    /// Inverted, so that zero means none.
    pub least_ns: Word,
    pub greatest_ns: Word,
    pub first_ns: Word,
    pub last_ns: Word,
    /// Two counts to a word, the even bucket in the low half. A carry between them is the reader's to undo.
    pub buckets: [Word; LATENCY.len / 2],
}

/// A completion with an error.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct Failure {
    /// Written last.
    pub time_ns: Word,
    /// Written first, by whoever takes this place.
    pub status: Word,
    /// The vendor's error plus one; zero if unknown.
    pub vendor_error: Word,
    /// The QP's successful completions before it.
    pub successes: Word,
    /// Whether the request may be a later one with the same wr_id.
    pub ambiguous: Word,
    /// The request; only the wr_id is set if it was not found among those of the send queue.
    pub request: WrSlot,
}

/// A post that the provider refused.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct Refusal {
    pub errno: Word,
    /// The requests in that queue in the low half, and the signaled ones among them in the high one.
    pub depth: Word,
    /// The requests refused with it.
    pub batch: Word,
    /// The requests that the queue had accepted until then.
    pub accepted: Word,
    pub request: WrSlot,
}

/// The state of a CQ.
#[derive(FromBytes, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Cq {
    pub identity: Identity,
    pub context: Word,
    /// By [`EvdCounter`]. The tracer derives the totals that are sums of others.
    pub cells: [Word; EvdCounter::COUNT],
    /// Whether claims are needless here, or unsound: it may hold completions that nobody claimed, or whose claim
    /// was left behind.
    pub claims_void: Word,
    /// The number of its QPs in the high half and the sum of their numbers in the low one, where `counted` is set.
    pub qps: Word,
    pub counted: Word,
    /// Whether one of its QPs was destroyed, and may have left completions behind.
    pub has_departed: Word,
    /// Completions whose QP could not be told.
    pub strays: Word,
    pub current_cqe: CurrentCqe,
}

/// The completion that ibv_start_poll or ibv_next_poll last returned.
#[derive(FromBytes, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct CurrentCqe {
    /// One of [`stage`].
    pub stage: Word,
    pub wr_id: Word,
    pub status: Word,
    /// The id of its QP; zero if unknown.
    pub qp: Word,
    /// Whether it is a receive, plus one; zero if unknown.
    pub receive: Word,
    /// By [`crate::functions::Field`], each plus one; zero if the program has not read it.
    pub fields: [Word; 5],
}

/// How far the present completion has been counted.
pub mod stage {
    pub const DONE: u64 = 0;
    /// Its QP, or whether it is a receive, is still unknown.
    pub const STRAY: u64 = 1;
    /// It is a receive whose kind or length is still unknown.
    pub const UNREAD: u64 = 2;
    /// It is its QP's first error, and the vendor's error is still unknown.
    pub const FAILED: u64 = 3;
}

/// What all the queues of one engine share.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct Shared {
    /// The requests that all rings can hold.
    pub ring_requests: Word,
    /// Calls whose arguments could not be read, or whose list was too long.
    pub unread_calls: Word,
    /// Calls on a queue for which no slot was free.
    pub unlisted_calls: Word,
}
