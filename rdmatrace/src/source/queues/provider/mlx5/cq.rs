//! Reads the ring of an mlx5 CQ. Polling leaves an entry as it is, until the ring comes round.

use zerocopy::big_endian::{U16, U32};

use crate::model::{EpCounter, Status};
use crate::source::process::memory::Peek;
use crate::source::queues::ring::{CqRing, Cqe, field, read_entries};

/// The part of an entry that describes the completion, which is its last.
pub const CQE_BYTES: u64 = 64;
/// The most entries that a card gives a CQ.
pub const MAX_ENTRIES: u64 = 1 << 22;
/// In an entry's last byte, where it stands for several completions.
const COMPRESSED: u8 = 0x0c;
/// The number of the first completion. It leaves room to count back, and is a multiple of every ring's size.
const FIRST: u64 = 1 << 32;

/// A CQ, with where its owner keeps the index of the next completion.
pub struct Cq {
    pub buffer: u64,
    /// A power of two.
    pub entries: u64,
    pub stride: u64,
    /// The address of the owner's description, and the offset of that index in it.
    pub object: u64,
    pub consumer_offset: u64,
    /// The offsets of 32-bit words in the description that stay the same for as long as the CQ lives, and their values.
    pub constants: Vec<(u64, u32)>,
    /// The completions polled since its creation, as of the latest reading.
    pub polled: u64,
}

/// The `ibv_wc_status` of an error's syndrome.
fn status(syndrome: u8) -> Status {
    Status(match syndrome {
        0x01 | 0x02 | 0x04..=0x06 => syndrome.into(),
        0x10..=0x16 => u32::from(syndrome) - 0x10 + 7,
        0x22 => 16,
        _ => 21,
    })
}

fn decode(bytes: &[u8], is_odd_lap: bool) -> Option<Cqe> {
    let last = bytes[63];
    if (last & 1 == 1) != is_odd_lap || last & COMPRESSED == COMPRESSED {
        return None;
    }
    let (qp_num, length) = (field::<U32>(bytes, 56).get() & 0xff_ffff, field::<U32>(bytes, 44).get());
    let sent = Cqe {
        qp_num,
        is_receive: Some(false),
        wqe: Some((field::<U16>(bytes, 60).get(), bytes[56])),
        ..Cqe::default()
    };
    let receive = Cqe { qp_num, is_receive: Some(true), ..Cqe::default() };
    let failed = |cqe: Cqe| Cqe { status: status(bytes[55]), vendor_error: Some(bytes[54].into()), ..cqe };
    Some(match last >> 4 {
        0 => sent,
        1 => Cqe { received: Some((EpCounter::RecvRdmaImm, length)), ..receive },
        2 | 4 => Cqe { received: Some((EpCounter::Recv, length)), ..receive },
        3 => Cqe { received: Some((EpCounter::RecvImm, length)), ..receive },
        13 => failed(sent),
        14 => failed(receive),
        _ => return None,
    })
}

impl CqRing for Cq {
    fn entries(&self) -> u64 {
        self.entries
    }

    fn first(&self) -> u64 {
        FIRST
    }

    fn consumer(&mut self, memory: &dyn Peek) -> Option<u64> {
        let end = self.constants.iter().map(|(offset, _)| *offset).fold(self.consumer_offset, u64::max) + 4;
        let object = memory.bytes(self.object, end)?;
        let gain = field::<u32>(&object, self.consumer_offset).wrapping_sub(self.polled as u32);
        // An index that has gone back is that of another CQ in the same place.
        let is_same = self.constants.iter().all(|(offset, value)| field::<u32>(&object, *offset) == *value);
        if !is_same || (self.polled != 0 && gain > u32::MAX / 2) {
            return None;
        }
        self.polled += u64::from(gain);
        Some(FIRST + self.polled)
    }

    fn read(&self, memory: &dyn Peek, from: u64, len: u64) -> Vec<Option<Cqe>> {
        let bytes =
            read_entries(memory, self.buffer, [self.entries, self.stride], from, len).unwrap_or_default();
        let entries = bytes
            .chunks_exact(self.stride as usize)
            .map(|entry| &entry[(self.stride - CQE_BYTES) as usize..]);
        entries.zip(from..).map(|(entry, number)| decode(entry, number & self.entries != 0)).collect()
    }
}
