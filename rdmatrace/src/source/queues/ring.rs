//! What every provider's queues can tell, whatever their format.

use crate::model::{EpCounter, Known, QpState, Request, Status};
use crate::source::process::memory::Peek;

/// How many of the oldest open requests of a QP are shown.
pub const OPEN_SHOWN: usize = 4;

/// One request in a send ring.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wqe {
    /// Its place in the ring, which tells it from its neighbours.
    pub index: u32,
    /// How many of the ring's blocks it takes.
    pub blocks: u32,
    /// Without a time.
    pub request: Request,
}

/// One completion in a CQ's ring.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cqe {
    pub qp_num: u32,
    pub status: Status,
    pub vendor_error: Option<u32>,
    /// None for an error that does not tell its queue.
    pub is_receive: Option<bool>,
    /// For a successful receive: the counter of its kind, and its length.
    pub received: Option<(EpCounter, u32)>,
    /// What names its request: the index and opcode of an mlx5 WQE, or else the wr_id.
    pub wqe: Option<(u16, u8)>,
    pub wr_id: Option<u64>,
}

/// How far a QP has come since its previous reading. The first reading starts from the QP's creation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Advance {
    /// The blocks of the send ring that were filled.
    pub blocks: u64,
    /// The requests in those, where the provider counts them.
    pub requests: Option<u64>,
    /// Whether it is proven that no lap of an index, and no reset, has hidden more.
    pub is_whole: bool,
    /// Changes whenever a request is retired.
    pub retired_mark: u64,
    /// The requests that are not retired.
    pub window: Known,
    /// Those of its own receive queue.
    pub receives: Option<Receives>,
    /// As the program last set it or asked for it.
    pub state: QpState,
}

/// How far a receive queue has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Receives {
    pub posted: Known,
    /// Those that were polled, where the provider counts them.
    pub polled: Option<u64>,
    pub depth: Known,
}

/// What the completions of a QP say of how far it has come, for an index that is too short to tell.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hint {
    /// The completions that its CQ has given since the previous reading, to all its QPs.
    pub polled: u64,
    /// About how many blocks its own completions span.
    pub blocks: u64,
    /// Whether every one of those completions was read.
    pub is_whole: bool,
}

/// The queues of one QP.
pub trait QpRings {
    /// Reads its indexes. None once it is gone.
    fn advance(&mut self, memory: &dyn Peek, hint: Option<Hint>) -> Option<Advance>;

    /// The requests in the last `blocks` before the latest reading, oldest first, without any that was being overwritten.
    fn latest(&self, memory: &dyn Peek, blocks: u64) -> Vec<Wqe>;

    /// The requests that were not retired at the latest reading, oldest first. None if the ring does not bear them out.
    fn open(&self, memory: &dyn Peek) -> Option<Vec<Wqe>>;

    /// The request that `cqe` completes, if it is still there. `later` completions with the same wr_id follow that one.
    fn request_of(&self, memory: &dyn Peek, cqe: &Cqe, later: usize) -> Option<Request>;

    /// Whether a request leaves the ring when the card has finished it, rather than when its completion is polled.
    fn is_retired_by_card(&self) -> bool {
        false
    }

    /// Whether the program writes the ring itself, with no verbs call.
    fn is_direct(&self) -> bool {
        false
    }
}

/// The ring of one CQ. Completions are numbered in order, from no fixed start.
pub trait CqRing {
    /// How many completions the ring has room for.
    fn entries(&self) -> u64;

    /// The number of the first completion that the ring could ever hold.
    fn first(&self) -> u64;

    /// The number of the next completion to be polled. None once the CQ is gone.
    fn consumer(&mut self, memory: &dyn Peek) -> Option<u64>;

    /// Whether a lap can pass unnoticed between two readings of that number.
    fn can_hide_laps(&self) -> bool {
        false
    }

    /// The `len` completions from number `from` on; none for one that is not written yet, or is overwritten.
    fn read(&self, memory: &dyn Peek, from: u64, len: u64) -> Vec<Option<Cqe>>;
}

/// The ring of one shared receive queue.
pub trait SrqRing {
    /// The receives that no message has taken. None once it is gone. `unpolled_on` tells of the CQ at an address.
    fn depth(&self, memory: &dyn Peek, unpolled_on: &dyn Fn(u64) -> Known) -> Option<Known>;
}

/// `len` entries of `stride` bytes from entry `from` on, in the ring of `entries` at `buffer`.
pub fn read_entries(
    memory: &dyn Peek,
    buffer: u64,
    [entries, stride]: [u64; 2],
    from: u64,
    len: u64,
) -> Option<Vec<u8>> {
    let (first, mut bytes) = (from % entries, vec![0; (len.min(entries) * stride) as usize]);
    let (to_end, from_start) = bytes.split_at_mut((len.min(entries - first) * stride) as usize);
    memory.peek(buffer.checked_add(first * stride)?, to_end)?;
    if !from_start.is_empty() {
        memory.peek(buffer, from_start)?;
    }
    Some(bytes)
}

/// The value that lies `offset` bytes into `bytes`, which must reach that far.
pub fn field<T: zerocopy::FromBytes>(bytes: &[u8], offset: u64) -> T {
    T::read_from_prefix(&bytes[offset as usize..]).expect("the caller has read the whole structure").0
}
