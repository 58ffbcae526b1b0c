//! One work request in six words, and a place to keep one.

use zerocopy::{FromBytes, KnownLayout};

use crate::verbs::{SEND_INLINE, SEND_SIGNALED};
use crate::word::Word;

/// What is remembered of a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Request {
    pub wr_id: u64,
    /// When it was posted. An odd stamp is only some earlier time: the request is not timed.
    pub stamp_ns: u64,
    /// Of its first SGE.
    pub address: u64,
    pub remote_address: u64,
    /// The first SGE's lkey in the low half, and the rkey in the high one.
    pub keys: u64,
    pub shape: WrBits,
}

/// A WR's shape. Bits 0-31: bytes; 32-39: SGEs; 40-47: opcode; 48-51: the flags below; 52-63: the ring's lap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WrBits(pub u64);

impl WrBits {
    /// The request asks for a completion.
    pub const SIGNALED: u64 = (SEND_SIGNALED as u64) << 48;
    /// Its data is inline.
    pub const INLINE: u64 = (SEND_INLINE as u64) << 48;
    /// Its CQE has been polled. IBV_SEND_FENCE would shift to this bit, so [`Self::new`] masks it out.
    pub const DONE: u64 = 1 << 48;
    /// There is a WR here. IBV_SEND_SOLICITED would shift to this bit, and is masked out too.
    pub const PRESENT: u64 = 1 << 50;
    /// The bits that tell one lap of the ring from the next.
    pub const LAP: u64 = 0xfff << 52;

    /// A WR with no SGEs yet. Of `send_flags`, only SIGNALED and INLINE are kept.
    #[inline(always)]
    pub fn new(opcode: u8, send_flags: u32) -> Self {
        Self(
            Self::PRESENT
                | u64::from(opcode) << 40
                | u64::from(send_flags & (SEND_SIGNALED | SEND_INLINE)) << 48,
        )
    }

    /// The same with `bytes` of data in `sges` pieces.
    #[inline(always)]
    pub fn with_data(self, bytes: u64, sges: u64) -> Self {
        Self(self.0 >> 40 << 40 | sges.min(0xff) << 32 | bytes.min(u32::MAX.into()))
    }

    /// The sum of its SGEs.
    #[inline(always)]
    pub fn bytes(self) -> u64 {
        self.0 & 0xffff_ffff
    }

    /// The number of its SGEs, up to 255.
    #[inline(always)]
    pub fn sges(self) -> u64 {
        self.0 >> 32 & 0xff
    }

    /// Its opcode.
    #[inline(always)]
    pub fn opcode(self) -> u8 {
        (self.0 >> 40) as u8
    }

    /// Whether it has `flag`.
    #[inline(always)]
    pub fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }
}

/// A place for a request in a shared table.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct WrSlot {
    /// Written last, so that a reader who finds it finds the rest.
    pub shape: Word,
    pub wr_id: Word,
    pub stamp_ns: Word,
    pub address: Word,
    pub remote_address: Word,
    pub keys: Word,
}

impl WrSlot {
    /// The request kept here.
    #[inline(always)]
    pub fn get(&self) -> Request {
        Request {
            shape: WrBits(self.shape.get()),
            wr_id: self.wr_id.get(),
            stamp_ns: self.stamp_ns.get(),
            address: self.address.get(),
            remote_address: self.remote_address.get(),
            keys: self.keys.get(),
        }
    }

    /// Keeps `request` here.
    #[inline(always)]
    pub fn set(&self, request: &Request) {
        self.wr_id.set(request.wr_id);
        self.stamp_ns.set(request.stamp_ns);
        self.address.set(request.address);
        self.remote_address.set(request.remote_address);
        self.keys.set(request.keys);
        self.shape.set(request.shape.0);
    }
}
