//! Follows an mlx5 QP by the indexes of whoever writes its send ring.

use rdmatrace_common::verbs;

use super::wqe::{SendRing, opcode_of};
use crate::model::{Known, QpState, Request};
use crate::source::process::memory::Peek;
use crate::source::queues::ring::{Advance, Cqe, Hint, OPEN_SHOWN, QpRings, Receives, Wqe, field};

/// The most blocks of one request, and so how far beyond its index a program may be writing.
const LONGEST_WQE: u64 = 16;
/// The indexes that the doorbell has.
const INDEXES: u64 = 1 << 16;

/// Where libmlx5 keeps the indexes in its QP, from the `ibv_qp` on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offsets {
    /// Of three 32-bit counts: requests posted, requests retired, and blocks filled.
    pub send: u64,
    /// Of two: receives posted and receives polled. Zero until a QP with a receive queue has shown it.
    pub receive: u64,
    /// Of the pointer to the wr_id of each block.
    pub wr_ids: u64,
}

/// Where a QP's receives are posted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReceiveQueue {
    Own,
    Shared,
    /// It takes none.
    Absent,
}

/// Who writes the ring.
pub enum Writer {
    /// libmlx5, for the `ibv_qp` at `object`, which has these first bytes for as long as it lives.
    Library { object: u64, identity: verbs::Qp, offsets: Offsets, receives: ReceiveQueue },
    /// UCX, whose description begins at `index` with two 16-bit indexes: the next block, and the latest request's.
    Ucx {
        index: u64,
        /// The address of its count of free blocks, and what that is when none is in use. A datagram QP has none.
        credits: Option<(u64, u16)>,
        /// The addresses of 64-bit words that stay the same for as long as the QP lives, and their values.
        constants: [(u64, u64); 2],
    },
}

/// A QP with its latest reading.
pub struct Qp {
    ring: SendRing,
    writer: Writer,
    /// libmlx5's counts, in the order of [`Offsets`].
    send: [u32; 3],
    receive: [u32; 2],
    /// The index of the next block.
    end: u16,
    /// The index of the latest request that is retired, where UCX tells it.
    retired: Option<u16>,
    /// How many readings in a row have found the doorbell ahead of libmlx5. Two show that somebody else rings it.
    rung_ahead: u8,
}

impl Qp {
    /// Before its first reading.
    pub fn new(ring: SendRing, writer: Writer) -> Self {
        Self { ring, writer, send: [0; 3], receive: [0; 2], end: 0, retired: None, rung_ahead: 0 }
    }

    fn is_librarys(&self) -> bool {
        matches!(self.writer, Writer::Library { .. }) && self.rung_ahead < 2
    }

    /// The advance to `end`, of which only 16 bits are known. The completions tell how often those have gone round.
    fn advance_to(&mut self, end: u16, hint: Option<Hint>, state: QpState) -> Advance {
        let mut blocks = u64::from(end.wrapping_sub(std::mem::replace(&mut self.end, end)));
        let mut is_whole = blocks == 0;
        if let Some(Hint { polled, blocks: expected, is_whole: has_all }) = hint {
            // No more than one ring's worth is posted without a completion being polled.
            let is_bounded = polled.saturating_add(1).saturating_mul(self.ring.blocks) < INDEXES;
            if !is_bounded {
                blocks += (expected + INDEXES / 2).saturating_sub(blocks) / INDEXES * INDEXES;
            }
            is_whole = is_bounded || (has_all && 4 * self.ring.blocks <= INDEXES / 2);
        }
        let open = self.retired.map(|retired| u64::from(end.wrapping_sub(retired).wrapping_sub(1)));
        let window = match open.filter(|open| *open <= self.ring.blocks) {
            Some(0) => Known::exactly(0),
            Some(blocks) => Known::about(blocks),
            None => Known::UNKNOWN,
        };
        let retired_mark = self.retired.unwrap_or(0).into();
        Advance { blocks, requests: None, is_whole, retired_mark, window, receives: None, state }
    }

    /// The advance by libmlx5's counts in `object`.
    fn advance_in_library(
        &mut self,
        object: &[u8],
        offsets: Offsets,
        queue: ReceiveQueue,
        state: QpState,
    ) -> Advance {
        let send: [u32; 3] = field(object, offsets.send);
        let receive: [u32; 2] =
            if queue == ReceiveQueue::Own { field(object, offsets.receive) } else { [0; 2] };
        // A reset starts every count from zero. The first reading may be of counts that have any value.
        let has_gone_back = |now: u32, before: u32| before != 0 && now.wrapping_sub(before) > u32::MAX / 2;
        let was_reset = has_gone_back(send[0], self.send[0]) || has_gone_back(receive[0], self.receive[0]);
        if was_reset {
            (self.send, self.receive) = Default::default();
        }
        let gain = |now: u32, before: u32| u64::from(now.wrapping_sub(before));
        // The counts are not read at one instant, so a busy QP may seem to have retired more than it has posted.
        let level =
            |[posted, retired]: [u32; 2]| Some(gain(posted, retired)).filter(|level| *level <= INDEXES);
        let receives = Some(Receives {
            posted: Known::exactly(gain(receive[0], self.receive[0])).whole_if(!was_reset),
            polled: (queue != ReceiveQueue::Shared).then(|| gain(receive[1], self.receive[1])),
            depth: level(receive).into(),
        });
        // An aborted batch takes its blocks back.
        let blocks =
            Some(gain(send[2], self.send[2])).filter(|_| !has_gone_back(send[2], self.send[2])).unwrap_or(0);
        let advance = Advance {
            blocks,
            requests: Some(gain(send[0], self.send[0])),
            is_whole: !was_reset,
            retired_mark: send[1].into(),
            window: level([send[0], send[1]]).filter(|window| *window <= self.ring.blocks).into(),
            receives,
            state,
        };
        (self.send, self.receive, self.end) = (send, receive, send[2] as u16);
        advance
    }

    /// The index of the next block, as it is now.
    fn end_now(&self, memory: &dyn Peek) -> Option<u16> {
        match self.writer {
            Writer::Library { object, offsets, .. } if self.is_librarys() => {
                memory.get(object + offsets.send + 8)
            }
            _ => self.ring.rung(memory),
        }
    }

    fn with_wr_id(&self, memory: &dyn Peek, Wqe { index, mut request, .. }: Wqe) -> Request {
        if let Writer::Library { object, offsets, .. } = self.writer
            && self.is_librarys()
        {
            let place = |wr_ids: u64| wr_ids.checked_add(u64::from(index) % self.ring.blocks * 8);
            request.wr_id = memory.get(object + offsets.wr_ids).and_then(|wr_ids| memory.get(place(wr_ids)?));
        }
        request
    }
}

impl QpRings for Qp {
    fn advance(&mut self, memory: &dyn Peek, hint: Option<Hint>) -> Option<Advance> {
        match self.writer {
            Writer::Library { object, identity, offsets, receives } => {
                // The doorbell is read first, so that it cannot be ahead of an index that libmlx5 has just moved.
                let is_quiet = self.send[2] == 0 || !self.is_librarys();
                let rung = if is_quiet { self.ring.rung(memory)? } else { 0 };
                let bytes = memory.bytes(object, (offsets.send + 12).max(offsets.receive + 8))?;
                let now: verbs::Qp = field(&bytes, 0);
                if (now.context, now.qp_num, now.send_cq)
                    != (identity.context, identity.qp_num, identity.send_cq)
                {
                    return None;
                }
                if self.is_librarys() {
                    let is_ahead = rung != 0 && field::<[u32; 3]>(&bytes, offsets.send) == [0; 3];
                    self.rung_ahead = if is_ahead { self.rung_ahead + 1 } else { 0 };
                }
                Some(match self.is_librarys() {
                    true => self.advance_in_library(&bytes, offsets, receives, now.state.into()),
                    false => self.advance_to(rung, None, now.state.into()),
                })
            }
            Writer::Ucx { index, credits, constants } => {
                let [end, latest] = memory.get::<[u16; 2]>(index)?;
                let free = credits.and_then(|(place, most)| Some(most.wrapping_sub(memory.get(place)?)));
                let is_steady = memory.get(index) == Some([end, latest]);
                self.retired = free.filter(|_| is_steady).map(|in_use| latest.wrapping_sub(in_use));
                let is_alive = constants.iter().all(|(place, value)| memory.get(*place) == Some(*value));
                is_alive.then(|| self.advance_to(end, hint, QpState::Unknown))
            }
        }
    }

    fn latest(&self, memory: &dyn Peek, blocks: u64) -> Vec<Wqe> {
        let mut chain = self.ring.chain(memory, self.end, blocks);
        let Some(end_now) = self.end_now(memory) else { return Vec::new() };
        let reach = LONGEST_WQE.min(self.ring.blocks / 2);
        chain.retain(|wqe| u64::from(end_now.wrapping_sub(wqe.index as u16)) + reach <= self.ring.blocks);
        chain
    }

    fn open(&self, memory: &dyn Peek) -> Option<Vec<Wqe>> {
        // Requests that are being built lie beyond the doorbell, and are not posted yet.
        let rung = self.ring.rung(memory)?;
        let mut open = if self.is_librarys() {
            let window = u64::from(self.send[0].wrapping_sub(self.send[1]));
            let mut chain = self.ring.chain(memory, rung, window.checked_mul(LONGEST_WQE)?);
            chain.split_off(chain.len().checked_sub(window as usize)?)
        } else {
            let retired = self.retired?;
            let mut chain = self.ring.chain(memory, rung, rung.wrapping_sub(retired).into());
            match chain.first() {
                Some(first) if first.index == u32::from(retired) && first.request.signaled => {
                    chain.split_off(1)
                }
                // Nothing was retired so far.
                first if retired == u16::MAX && first.is_none_or(|first| first.index == 0) => chain,
                _ => return None,
            }
        };
        let is_unmoved = match self.writer {
            Writer::Library { object, offsets, .. } => {
                memory.get(object + offsets.send) == Some([self.send[0], self.send[1]])
            }
            Writer::Ucx { .. } => rung == self.end,
        };
        // Each wr_id takes a read, and only the oldest requests are ever shown.
        let shown = open.iter().position(|wqe| wqe.request.signaled).unwrap_or(0).max(OPEN_SHOWN);
        for wqe in open.iter_mut().take(shown + 1) {
            wqe.request = self.with_wr_id(memory, *wqe);
        }
        is_unmoved.then_some(open)
    }

    fn request_of(&self, memory: &dyn Peek, cqe: &Cqe, _: usize) -> Option<Request> {
        let (index, opcode) = cqe.wqe?;
        let rung = self.ring.rung(memory)?;
        let wqe = *self.ring.chain(memory, rung, rung.wrapping_sub(index).into()).first()?;
        (wqe.index == u32::from(index) && wqe.request.opcode == opcode_of(opcode))
            .then(|| self.with_wr_id(memory, wqe))
    }

    fn is_direct(&self) -> bool {
        !self.is_librarys()
    }
}
