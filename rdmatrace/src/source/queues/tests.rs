//! The reading of an mlx5 QP against a model of it, on seeded random programs.

use std::cell::RefCell;

use fastrand::Rng;

use super::facts::QpFacts;
use super::provider::mlx5::model::{Model, Racing, length_of};
use super::set::QueueSet;
use crate::model::EpCounter::*;
use crate::model::{Certainty, Known, Opcode, Request, Status};

struct Bench {
    model: RefCell<Model>,
    queues: QueueSet,
    facts: QpFacts,
    now_ns: u64,
}

impl Bench {
    /// Attached to `model`, with one reading taken.
    fn attach(model: Model) -> Self {
        let mut bench = Self {
            model: RefCell::new(model),
            queues: QueueSet::default(),
            facts: QpFacts::default(),
            now_ns: 0,
        };
        bench.queues.add(Model::found(), |_| Some("mlx5_0".into()), false);
        bench.read(|_| ());
        bench
    }

    fn read(&mut self, race: impl Fn(&mut Model)) -> &QpFacts {
        self.now_ns += 60_000_000;
        self.queues.advance(&Racing(&self.model, race), self.now_ns);
        self.facts = self.queues.take_facts().qps.pop().unwrap_or(self.facts.clone());
        &self.facts
    }

    /// The facts once it has stood still for a while.
    fn settle(&mut self) -> &QpFacts {
        self.read(|_| ());
        self.read(|_| ());
        self.read(|_| ())
    }
}

fn run(model: &mut Model, rng: &mut Rng, steps: u32) {
    for _ in 0..steps {
        match rng.u8(..3) {
            0 => model.post(rng.bool(), true),
            1 => model.finish(0),
            _ => model.poll(),
        }
    }
    // It may be stopped half way through a request.
    model.post(true, rng.bool());
}

#[track_caller]
fn assert_is_write(request: &Request, number: u32) {
    let Request { opcode, length, remote_address, address, rkey, wr_id, .. } = *request;
    let number_in_full = u64::from(number);
    assert_eq!((opcode, length, rkey), (Opcode::Write, length_of(number), 0xbad00));
    assert_eq!((remote_address, address, wr_id), (number_in_full, number_in_full, Some(number_in_full)));
}

#[track_caller]
fn assert_fits(known: Known, truth: u64) {
    match known.certainty {
        Certainty::Exact => assert_eq!(known.value, truth),
        Certainty::AtLeast => assert!(known.value <= truth, "{known:?} is above {truth}"),
        Certainty::Estimated => {}
    }
}

#[test]
fn counts_are_right_or_marked_through_wraps_torn_reads_resets_and_destruction() {
    let mut exact_bytes = 0;
    for seed in 0..300 {
        let rng = RefCell::new(Rng::with_seed(seed));
        // Each is a few requests short of where the 16-bit index, or the 32-bit counts, go round.
        let mut bench = Bench::attach(Model::new([0, 0xfff0, u32::MAX - 20][seed as usize % 3]));
        let (pace, is_racing) = ([10, 60, 2000][seed as usize / 3 % 3], seed % 2 == 0);
        let resets_at = (seed % 5 == 0 && seed % 3 != 2).then_some(10);
        for round in 0..20 {
            if resets_at == Some(round) {
                bench.model.borrow_mut().reset();
                bench.settle();
            }
            run(&mut bench.model.borrow_mut(), &mut rng.borrow_mut(), pace);
            bench.read(|model| run(model, &mut rng.borrow_mut(), if is_racing { pace } else { 0 }));
            let facts = bench.settle().clone();
            let model = bench.model.borrow();
            assert_fits(facts.counters.known(Posts), model.posts);
            assert_fits(facts.counters.known(PostWrite), model.posts);
            assert_fits(facts.counters.known(PostWriteBytes), model.payload);
            assert!(facts.counters.get(Posts).is_some() || resets_at.is_some(), "seed {seed}");
            assert_eq!(facts.counters.get(SendWindow), Some(model.open.len() as u64), "seed {seed}");
            assert_eq!(facts.open_requests.len(), model.open.len().min(4), "seed {seed}");
            for (request, write) in facts.open_requests.iter().zip(&model.open) {
                assert_is_write(request, write.number);
            }
            let awaited = model.open.iter().find(|write| write.is_signaled);
            assert_eq!(
                facts.waiting.map(|(_, is_done)| is_done),
                awaited.map(|_| Some(model.finished > 0)),
                "seed {seed}"
            );
            exact_bytes += u32::from(facts.counters.get(PostWriteBytes).is_some());
        }
        run(&mut bench.model.borrow_mut(), &mut rng.borrow_mut(), pace);
        bench.model.borrow_mut().destroy();
        let facts = bench.read(|_| ()).clone();
        assert!(facts.is_gone && facts.counters.get(Posts).is_none());
        assert_fits(facts.counters.known(Posts), bench.model.borrow().posts);
    }
    assert!(
        exact_bytes > 500,
        "a ring that is read once a lap gives exact bytes, and did so {exact_bytes} times"
    );
}

#[test]
fn bytes_are_estimated_well_from_a_ring_that_has_gone_round_many_times() {
    let (mut bench, mut rng) = (Bench::attach(Model::new(0)), Rng::with_seed(1));
    for _ in 0..400 {
        let steps = rng.u32(1000..9000);
        run(&mut bench.model.borrow_mut(), &mut rng, steps);
        bench.read(|_| ());
    }
    let (bytes, truth) = (bench.settle().counters.known(PostWriteBytes), bench.model.borrow().payload);
    assert!(
        bytes.certainty == Certainty::Estimated && bytes.value.abs_diff(truth) < truth / 20,
        "{bytes:?} of {truth}"
    );
}

#[test]
fn an_error_that_was_polled_long_ago_names_its_request_unless_the_qp_has_worked_since() {
    for has_recovered in [false, true] {
        let mut model = Model::new(0);
        for number in 0..200 {
            model.post(true, true);
            model.finish(if number == 199 - u32::from(has_recovered) { 0x13 } else { 0 });
            model.poll();
        }
        let error = Bench::attach(model).settle().error;
        assert_eq!(
            error.map(|it| (it.status, it.vendor_error)),
            (!has_recovered).then_some((Status(10), Some(0x88)))
        );
        error.iter().for_each(|error| assert_is_write(&error.request.unwrap(), 199));
    }
}

#[test]
fn garbage_in_the_rings_gives_no_request_and_garbage_everywhere_no_crash() {
    for seed in 0..200 {
        let (mut model, mut rng) = (Model::new(0), Rng::with_seed(seed));
        (0..5).for_each(|_| model.post(true, true));
        let mut bench = Bench::attach(model);
        rng.fill(&mut bench.model.borrow_mut().bytes[0x1000..]);
        let facts = bench.settle();
        assert_eq!((facts.waiting, facts.open_requests.len(), facts.error), (None, 0, None));
        for from in [0x140, 0] {
            rng.fill(&mut bench.model.borrow_mut().bytes[from..]);
            assert_eq!(bench.settle().waiting, None);
        }
    }
}
