//! The counting against a plain model of a send queue, on seeded random programs.

extern crate std;

mod late;

use std::boxed::Box;
use std::cell::Cell;
use std::collections::VecDeque;
use std::vec::Vec;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zerocopy::{FromBytes, FromZeros};

use super::batch::Batch;
use super::*;
use crate::catalogue::EpCounter::{self, *};
use crate::catalogue::EvdCounter;
use crate::functions::{Field, Role};
use crate::tables::{CHUNK_REQUESTS, Key, MAX_RING, matching, stage};
use crate::verbs::{self, SendWr, Sge, Wc, opcode};

/// Two QPs, numbered 0 and 1, on one extended CQ.
#[derive(FromBytes)]
struct World {
    qps: [Qp; 2],
    cq: Cq,
    rings: [[Chunk; (MAX_RING / CHUNK_REQUESTS) as usize]; 2],
    claims: [Claims; 64],
    shared: Shared,
    batch: Batch,
    now_ns: Cell<u64>,
}

impl Engine for &'static World {
    const ALONE: bool = true;

    fn read<T: FromBytes>(self, address: u64) -> Option<T> {
        // SAFETY: the tests pass only addresses of their own live values.
        (address != 0).then(|| unsafe { (address as *const T).read_unaligned() })
    }

    fn add(self, word: &Word, amount: u64) -> u64 {
        word.fetch_add(amount)
    }

    fn replace(self, word: &Word, old: u64, new: u64) -> bool {
        word.compare_and_set(old, new)
    }

    fn now_ns(self) -> u64 {
        self.now_ns.get()
    }

    fn stamp_ns(self, _: &Qp) -> u64 {
        self.now_ns()
    }

    fn shared<'a>(self) -> &'a Shared {
        &self.shared
    }

    fn chunk<'a>(self, qp: &Qp, number: u64, _: bool) -> Option<&'a Chunk> {
        self.rings[qp.identity.id.get() as usize - 1].get(number as usize)
    }

    fn release_chunks(self, qp: &Qp, from: u64, to: u64) {
        each_piece_left(self, qp, from, to, |number| {
            let chunk = self.chunk(qp, number, false).unwrap();
            (0..CHUNK_REQUESTS).for_each(|seq| chunk.place(seq).set(&Default::default()));
        });
    }

    fn qp_numbered<'a>(self, _: &Cq, qp_num: u32) -> Option<&'a Qp> {
        self.qps.get(qp_num as usize)
    }

    fn qp<'a>(self, id: u64) -> Option<&'a Qp> {
        self.qps.get(id as usize - 1)
    }

    fn claims<'a>(self, index: u32) -> Option<&'a Claims> {
        self.claims.get(index as usize % self.claims.len())
    }
}

#[derive(Clone, Copy, Debug)]
struct Wr {
    wr_id: u64,
    opcode: u8,
    bytes: u32,
    signaled: bool,
}

fn write(wr_id: u64, signaled: bool) -> Wr {
    Wr { wr_id, opcode: opcode::WRITE, bytes: 8, signaled }
}

fn address<T>(value: &T) -> u64 {
    std::ptr::from_ref(value) as u64
}

impl World {
    /// If the QPs are `late`, they were busy at the attach.
    fn new(late: bool) -> &'static Self {
        // SAFETY: zeros are a `World`, and it is never freed.
        let world: &Self = Box::leak(unsafe { Box::new_zeroed().assume_init() });
        world.now_ns.set(2);
        world.shared.ring_requests.set(crate::tables::RING_BUDGET);
        world.cq.identity.begin(9, Key { address: 1, number: Key::CQ, pid: 0 }, late);
        lifecycle::cq_began(&world.cq, 0, true);
        for (qp_num, qp) in (0..).zip(&world.qps) {
            let object = verbs::Qp { send_cq: 1, recv_cq: 1, qp_num, ..FromZeros::new_zeroed() };
            qp.identity.begin(u64::from(qp_num) + 1, Key::of_qp(0, &object), late);
            lifecycle::qp_began(qp, [1, 1], late, late);
            lifecycle::qp_joined(world, &world.cq, qp, &object);
        }
        world
    }

    /// ibv_post_send of `list`, of which the provider takes `accepted`.
    fn post(&'static self, qp: usize, list: &[Wr], accepted: usize) {
        let sges: Vec<[Sge; 2]> = list
            .iter()
            .map(|wr| [wr.bytes / 2, wr.bytes.div_ceil(2)].map(|length| Sge { addr: 1, length, lkey: 1 }))
            .collect();
        let mut wrs = std::vec![(SendWr::new_zeroed(), [0_u64; 9]); list.len()];
        for index in 0..list.len() {
            let Wr { wr_id, opcode, signaled, .. } = list[index];
            let (next, send_flags) = (
                wrs.get(index + 1).map_or(0, |next| address(&next.0)),
                u32::from(signaled) * verbs::SEND_SIGNALED,
            );
            wrs[index].0 = SendWr {
                wr_id,
                next,
                sg_list: address(&sges[index]),
                num_sge: 2,
                opcode: opcode.into(),
                send_flags,
                ..wrs[index].0
            };
        }
        let (qp, first) = (&self.qps[qp], address(&wrs[0].0));
        post::offer_list(self, qp, &self.batch, first, |_, at| self.read(at));
        match wrs.get(accepted) {
            Some(bad) => post::refuse_list(self, qp, &self.batch, first, address(&bad.0), 12),
            None => post::accept(self, qp, &self.batch),
        }
    }

    /// The same through ibv_wr_*, where the provider takes all or nothing.
    fn build(&'static self, qp: usize, list: &[Wr], is_accepted: bool) {
        let qp = &self.qps[qp];
        for wr in list {
            let set = verbs::QpExRequest {
                wr_id: wr.wr_id,
                wr_flags: u32::from(wr.signaled) * verbs::SEND_SIGNALED,
                padding: 0,
            };
            let object = address(&set) - verbs::QP_EX_REQUEST;
            post::build(self, qp, object, wr.opcode, 0, 0);
            post::set_data(self, qp, (Role::WrSetSge as u8, 0), [1, 1, wr.bytes.into()]);
        }
        post::seal(self, qp, &self.batch);
        if is_accepted { post::accept(self, qp, &self.batch) } else { post::abort(self, qp, &self.batch) }
    }

    fn poll(&'static self, qp_num: u32, wr_id: u64, status: u32) {
        let wc = Wc { wr_id, status, qp_num, ..FromZeros::new_zeroed() };
        poll::polled(self, &self.cq, address(&wc), 1);
    }

    fn start_poll(&'static self, wr_id: u64) {
        let completion = verbs::CqExCompletion { comp_mask: 0, status: 0, wr_id };
        extended::polled(self, &self.cq, address(&completion) - verbs::CQ_EX_COMPLETION, true, 0);
        extended::count_cqe(self, &self.cq);
    }

    fn counts(&self, counter: EpCounter) -> [u64; 2] {
        self.qps.each_ref().map(|qp| qp.cell(counter).get())
    }

    fn window(&self) -> u64 {
        self.qps[0].head.get() - self.qps[0].tail.get()
    }
}

#[derive(Clone, Debug)]
enum Step {
    Post(Vec<Wr>, usize),
    Build(Vec<Wr>, bool),
    Complete,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let opcodes = prop::sample::select(&[opcode::WRITE, opcode::READ, opcode::SEND][..]);
    let wr = (0..3_u64, opcodes, prop_oneof![Just(64), 0..100_000_u32], any::<bool>());
    let list = || {
        prop::collection::vec(
            wr.clone().prop_map(|(wr_id, opcode, bytes, signaled)| Wr { wr_id, opcode, bytes, signaled }),
            1..6,
        )
    };
    let step = prop_oneof![
        1 => (list(), 0..9_usize).prop_map(|(list, accepted)| Step::Post(list, accepted)),
        1 => (list(), any::<bool>()).prop_map(|(list, is_accepted)| Step::Build(list, is_accepted)),
        2 => Just(Step::Complete),
    ];
    prop::collection::vec(step, 0..150)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn counts_windows_and_times_are_those_of_a_plain_queue(steps in steps()) {
        let world = World::new(false);
        let (mut queue, mut accepted, mut total_ns) = (VecDeque::new(), Vec::new(), 0);
        for step in steps {
            let now_ns = world.now_ns.get() + 1000;
            world.now_ns.set(now_ns);
            let taken = match &step {
                Step::Post(list, taken) => {
                    world.post(0, list, *taken);
                    &list[..list.len().min(*taken)]
                }
                Step::Build(list, is_accepted) => {
                    world.build(0, list, *is_accepted);
                    &list[..if *is_accepted { list.len() } else { 0 }]
                }
                Step::Complete => {
                    if let Some(at) = queue.iter().position(|(wr, _): &(Wr, u64)| wr.signaled) {
                        let (wr, posted_ns) = queue.drain(..=at).next_back().unwrap();
                        world.poll(0, wr.wr_id, 0);
                        total_ns += now_ns - posted_ns;
                    }
                    &[]
                }
            };
            queue.extend(taken.iter().map(|wr| (*wr, now_ns)));
            accepted.extend_from_slice(taken);
            prop_assert_eq!(world.window(), queue.len() as u64);
            prop_assert!(queue.front().is_none_or(|(_, posted_ns)| *posted_ns == world.qps[0].oldest_ns.get()));
        }
        for (code, count, bytes) in [(opcode::WRITE, PostWrite, PostWriteBytes), (opcode::READ, PostRead, PostReadBytes), (opcode::SEND, PostSend, PostSendBytes)] {
            let lengths: Vec<u64> = accepted.iter().filter(|wr| wr.opcode == code).map(|wr| wr.bytes.into()).collect();
            prop_assert_eq!((world.counts(count)[0], world.counts(bytes)[0]), (lengths.len() as u64, lengths.iter().sum()));
        }
        prop_assert_eq!(world.counts(PostSignaled)[0], accepted.iter().filter(|wr| wr.signaled).count() as u64);
        prop_assert_eq!(world.qps[0].timings[..4].iter().map(|timing| timing.total_ns.get()).sum::<u64>(), total_ns);
        prop_assert_eq!(world.qps[0].matching.get(), matching::SURE);
    }
}

#[test]
fn completions_may_overtake_each_other() {
    let world = World::new(false);
    world.post(0, &[write(1, true), write(2, false), write(3, true), write(4, true)], 4);
    world.poll(0, 3, 0);
    assert_eq!(world.window(), 4);
    world.poll(0, 1, 0);
    assert_eq!(world.window(), 1);
    world.poll(0, 4, 0);
    assert_eq!((world.window(), world.qps[0].matching.get()), (0, matching::SURE));
}

#[test]
fn a_ring_that_overflows_loses_the_timing_and_keeps_the_counts() {
    let world = World::new(false);
    world.post(0, &[write(0, true); 5000], 5000);
    world.poll(0, 0, 0);
    assert_eq!((world.counts(PostWrite), world.counts(SendCompletions)), ([5000, 0], [1, 0]));
    assert_eq!((world.qps[0].matching.get(), world.qps[0].timings[1].last_ns.get()), (matching::LOST, 0));
}

#[test]
fn an_error_names_its_request_even_if_that_was_unsignaled() {
    let world = World::new(false);
    world.post(0, &[write(1, false), Wr { bytes: 77, ..write(2, false) }, write(3, true)], 3);
    world.poll(0, 2, 10);
    world.poll(0, 3, verbs::WC_FLUSH);
    let first = &world.qps[0].failures[0];
    assert_eq!((first.status.get(), first.request.get().shape.bytes(), first.ambiguous.get()), (10, 77, 0));
    assert_eq!((world.counts(CompletionErrors), world.counts(Flushes), world.window()), ([1, 0], [1, 0], 0));
}

#[test]
fn after_start_poll_a_completion_goes_to_a_qp_only_where_that_is_certain() {
    let world = World::new(false);
    world.build(0, &[write(7, true), write(9, true)], true);
    world.build(1, &[write(8, true), write(9, true)], true);
    world.start_poll(8);
    world.start_poll(7);
    assert_eq!(world.counts(SendCompletions), [1, 1]);
    world.start_poll(9);
    assert_eq!((world.counts(SendCompletions), world.cq.current_cqe.stage.get()), ([1, 1], stage::STRAY));
    extended::learn(&world.cq, Field::QpNum as usize, 1);
    extended::count_cqe(world, &world.cq);
    assert_eq!(
        (world.counts(SendCompletions), world.cq.cells[EvdCounter::Completions as usize].get()),
        ([1, 2], 3)
    );
}

#[test]
fn the_completion_of_a_vendors_own_request_is_no_receive() {
    const MLX5DV_WC_UMR: u32 = 135;
    let world = World::new(false);
    let wc = Wc { opcode: MLX5DV_WC_UMR, byte_len: 99, ..FromZeros::new_zeroed() };
    poll::polled(world, &world.cq, address(&wc), 1);
    assert_eq!([SendCompletions, RecvCompletions, Recv].map(|counter| world.counts(counter)[0]), [1, 0, 0]);
}

#[test]
fn a_cq_for_receives_alone_has_receives_whatever_their_opcode() {
    let world = World::new(false);
    world.qps[0].cqs[0].set(2);
    world.start_poll(7);
    extended::learn(&world.cq, Field::Opcode as usize, 0);
    extended::learn(&world.cq, Field::QpNum as usize, 0);
    extended::count_cqe(world, &world.cq);
    assert_eq!((world.counts(SendCompletions), world.counts(RecvCompletions)), ([0, 0], [1, 0]));
}

#[test]
fn a_completion_of_an_unknown_qp_is_a_stray_unless_one_was_destroyed() {
    for is_destroyed in [false, true] {
        let world = World::new(false);
        if is_destroyed {
            lifecycle::qp_left(world, &world.cq, &FromZeros::new_zeroed());
        }
        world.poll(77, 0, 0);
        assert_eq!(world.cq.strays.is_set(), !is_destroyed);
    }
}

#[test]
fn a_completion_that_nobody_claimed_does_not_go_to_the_only_qp() {
    let world = World::new(false);
    lifecycle::qp_left(world, &world.cq, &verbs::Qp { qp_num: 1, ..FromZeros::new_zeroed() });
    world.start_poll(7);
    assert_eq!((world.counts(SendCompletions), world.cq.current_cqe.stage.get()), ([0, 0], stage::STRAY));
}
