//! A libmlx5 and a card in a few pages of made-up memory, which can move between any two reads of it.

use std::cell::RefCell;
use std::collections::VecDeque;

use rdmatrace_common::verbs;
use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::cq::Cq;
use super::qp::{Offsets, Qp, ReceiveQueue, Writer};
use super::wqe::{Addressing, SendRing};
use crate::model::QpType;
use crate::source::process::memory::Peek;
use crate::source::queues::provider::{Found, FoundCq, FoundQp};

pub const QP_NUM: u32 = 0x123;
pub const BLOCKS: u64 = 64;
const ENTRIES: u64 = 64;
const CONTEXT: u64 = 0x77;
const OFFSETS: Offsets = Offsets { send: 200, receive: 220, wr_ids: 184 };
/// Where each thing lies.
const QP: u64 = 0x100;
const CQ: u64 = 0x300;
const DOORBELL: u64 = 0x404;
const WR_IDS: u64 = 0x800;
const SEND_RING: u64 = 0x1000;
const CQ_RING: u64 = 0x2000;

/// A write, whose length, address and wr_id all follow from its number, so that a mixture of two shows.
#[derive(Clone, Copy, Debug)]
pub struct Write {
    pub number: u32,
    pub is_signaled: bool,
    index: u16,
}

/// See the module.
pub struct Model {
    pub bytes: Vec<u8>,
    /// Requests posted and retired, and blocks filled, as libmlx5 counts them.
    counts: [u32; 3],
    /// Those that are not retired, and how many of them the card has finished.
    pub open: VecDeque<Write>,
    pub finished: usize,
    written: u32,
    polled: u32,
    /// How many were posted, whatever the resets, and their bytes.
    pub posts: u64,
    pub payload: u64,
}

/// The bytes of write `number`. One in four has three SGEs, and so takes two blocks.
pub fn length_of(number: u32) -> u32 {
    (100 + number % 1000) * sges_of(number)
}

fn sges_of(number: u32) -> u32 {
    if number % 4 == 3 { 3 } else { 1 }
}

impl Model {
    /// An idle QP, whose three counts all stand at `start`.
    pub fn new(start: u32) -> Self {
        let mut model = Self {
            bytes: vec![0; 0x3000],
            counts: [start; 3],
            open: VecDeque::new(),
            finished: 0,
            written: 0,
            polled: 0,
            posts: 0,
            payload: 0,
        };
        model.put(QP, Self::public());
        model.put(QP + OFFSETS.wr_ids, WR_IDS);
        model.put(CQ, CONTEXT);
        (0..ENTRIES).for_each(|entry| model.put(CQ_RING + entry * 64 + 63, 0xf0_u8));
        model.publish();
        model
    }

    fn public() -> verbs::Qp {
        verbs::Qp {
            context: CONTEXT,
            send_cq: CQ,
            qp_num: QP_NUM,
            state: 3,
            qp_type: 2,
            ..FromZeros::new_zeroed()
        }
    }

    fn put(&mut self, address: u64, value: impl IntoBytes + Immutable) {
        value.write_to_prefix(&mut self.bytes[address as usize..]).unwrap();
    }

    fn publish(&mut self) {
        self.put(QP + OFFSETS.send, self.counts);
        self.put(DOORBELL, (self.counts[2] & 0xffff).to_be_bytes());
        self.put(CQ + 8, self.polled);
    }

    /// Its queues, as a search would find them.
    pub fn found() -> Found {
        let ring = SendRing {
            qp_num: QP_NUM,
            buffer: SEND_RING,
            blocks: BLOCKS,
            doorbell: DOORBELL,
            addressing: Addressing::Connected,
        };
        let writer = Writer::Library {
            object: QP,
            identity: Self::public(),
            offsets: OFFSETS,
            receives: ReceiveQueue::Absent,
        };
        let rings = Box::new(Qp::new(ring, writer));
        let cq = Cq {
            buffer: CQ_RING,
            entries: ENTRIES,
            stride: 64,
            object: CQ,
            consumer_offset: 8,
            constants: vec![(0, CONTEXT as u32)],
            polled: 0,
        };
        Found {
            qps: vec![FoundQp {
                context: CONTEXT,
                qp_num: QP_NUM,
                kind: QpType::Rc,
                cqs: [Some(CQ_RING); 2],
                srq: None,
                rings,
            }],
            cqs: vec![FoundCq {
                context: CONTEXT,
                buffer: CQ_RING,
                address: CQ,
                is_direct: false,
                ring: Box::new(cq),
            }],
            srqs: Vec::new(),
        }
    }

    /// Posts the next write, if there is room. Unless `is_whole`, the program is stopped before its control segment.
    pub fn post(&mut self, is_signaled: bool, is_whole: bool) {
        if self.open.len() as u64 >= BLOCKS / 2 - 1 {
            return;
        }
        let (number, index) = (self.posts as u32, self.counts[2] as u16);
        let (is_signaled, sges) = (is_signaled || self.open.len() % 8 == 7, sges_of(number));
        let place =
            |segment: u32| SEND_RING + (u64::from(index) * 4 + u64::from(segment)) % (BLOCKS * 4) * 16;
        self.put(place(1), [0, number, 0xbad00, 0].map(u32::to_be_bytes));
        for sge in 0..sges {
            self.put(place(2 + sge), [length_of(number) / sges, 1, 0, number].map(u32::to_be_bytes));
        }
        if is_whole {
            self.put(
                place(0),
                [u32::from(index) << 8 | 8, QP_NUM << 8 | (2 + sges), u32::from(is_signaled) << 3, 0]
                    .map(u32::to_be_bytes),
            );
            self.put(WR_IDS + u64::from(index) % BLOCKS * 8, u64::from(number));
            self.open.push_back(Write { number, is_signaled, index });
            self.counts = [
                self.counts[0].wrapping_add(1),
                self.counts[1],
                self.counts[2].wrapping_add((2 + sges).div_ceil(4)),
            ];
            (self.posts, self.payload) = (self.posts + 1, self.payload + u64::from(length_of(number)));
            self.publish();
        }
    }

    /// The card finishes the requests up to the next signaled one, with `syndrome` if that is not zero.
    pub fn finish(&mut self, syndrome: u8) {
        let Some(more) = self.open.iter().skip(self.finished).position(|write| write.is_signaled) else {
            return;
        };
        self.finished += more + 1;
        let (entry, lap) =
            (CQ_RING + u64::from(self.written) % ENTRIES * 64, (u64::from(self.written) / ENTRIES % 2) as u8);
        self.put(entry + 54, [0x88, syndrome]);
        self.put(entry + 56, (8 << 24 | QP_NUM).to_be_bytes());
        self.put(entry + 60, self.open[self.finished - 1].index.to_be_bytes());
        self.put(entry + 63, if syndrome == 0 { 0 } else { 13 << 4 } | lap);
        self.written += 1;
    }

    /// The program polls one completion, if there is one.
    pub fn poll(&mut self) {
        if let Some(first) = self.open.iter().take(self.finished).position(|write| write.is_signaled) {
            self.open.drain(..=first);
            (self.finished, self.polled) = (self.finished - first - 1, self.polled + 1);
            self.counts[1] = self.counts[1].wrapping_add(first as u32 + 1);
            self.publish();
        }
    }

    /// The program moves the QP to RESET, and back to RTS.
    pub fn reset(&mut self) {
        (self.counts, self.finished, self.polled) = ([0; 3], 0, self.written);
        self.open.clear();
        self.publish();
    }

    /// The program destroys the QP, and the allocator takes the first word of its memory.
    pub fn destroy(&mut self) {
        self.put(QP, 0x5555_u64);
    }
}

/// The memory of a model that `race` moves on before each read.
pub struct Racing<'a, F>(pub &'a RefCell<Model>, pub F);

impl<F: Fn(&mut Model)> Peek for Racing<'_, F> {
    fn peek(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        let mut model = self.0.borrow_mut();
        self.1(&mut model);
        bytes.copy_from_slice(model.bytes.get(address as usize..)?.get(..bytes.len())?);
        Some(())
    }
}
