//! An attach at a random moment, to two QPs that share a CQ, repeat their wr_ids, leave requests unsignaled and pause.

use super::*;
use crate::tables::signaling;

#[derive(Clone, Debug)]
enum Step {
    Post {
        qp: usize,
        wr_id: u64,
        flagged: bool,
    },
    /// The card finishes the next request that gives a completion.
    Finish {
        qp: usize,
    },
    Poll,
    Pause,
}

/// A request as the provider has it.
#[derive(Clone, Copy)]
struct Open {
    wr_id: u64,
    posted_ns: u64,
    is_signaled: bool,
    is_finished: bool,
}

/// What became of the first QP.
#[derive(Debug, PartialEq)]
struct Outcome {
    is_sure: bool,
    timed: u64,
}

/// Runs `steps`, counting from step `attach` on, and checks after each that every value is right or is marked as unknown.
fn run(steps: &[Step], attach: usize, signals_all: bool, queue_tells: bool) -> Outcome {
    let world = World::new(true);
    let (mut queues, mut cq) = ([VecDeque::<Open>::new(), VecDeque::new()], VecDeque::new());
    let (mut posts, mut signaled, mut total_ns, mut timed) = ([0; 2], [0; 2], [0; 2], [0; 2]);
    let is_sure = |qp: usize| world.qps[qp].matching.get() == matching::SURE;
    for (index, step) in steps.iter().enumerate() {
        let (is_attached, now_ns) = (index >= attach, world.now_ns.get() + 2);
        world.now_ns.set(now_ns);
        match *step {
            Step::Post { qp, wr_id, flagged } => {
                if is_attached {
                    if align::is_due(&world.qps[qp]) {
                        let open = if queue_tells { queues[qp].len() as u64 } else { align::UNTOLD };
                        align::align(world, &world.qps[qp], open);
                    }
                    world.post(qp, &[write(wr_id, flagged)], 1);
                    posts[qp] += 1;
                    signaled[qp] += u64::from(flagged || signals_all);
                }
                let is_signaled = flagged || signals_all;
                queues[qp].push_back(Open { wr_id, posted_ns: now_ns, is_signaled, is_finished: false });
            }
            Step::Finish { qp } => {
                if let Some(next) = queues[qp].iter_mut().find(|it| it.is_signaled && !it.is_finished) {
                    next.is_finished = true;
                    cq.push_back(qp);
                }
            }
            Step::Poll => {
                let Some(qp) = cq.pop_front() else { continue };
                let retired = queues[qp].iter().position(|it| it.is_finished).unwrap();
                let done = queues[qp].drain(..=retired).next_back().unwrap();
                if is_attached {
                    world.poll(qp as u32, done.wr_id, 0);
                    total_ns[qp] += if is_sure(qp) { now_ns - done.posted_ns } else { 0 };
                    timed[qp] += u64::from(is_sure(qp));
                }
            }
            Step::Pause => world.now_ns.set(now_ns + 100_000_000),
        }
        assert_eq!(world.counts(PostWrite), posts);
        for (qp, slot) in world.qps.iter().enumerate() {
            let flagged = slot.cell(PostSignaled).get();
            assert!(flagged <= signaled[qp]);
            if slot.is_matched(false) {
                assert_eq!(slot.head.get() - slot.tail.get(), queues[qp].len() as u64, "the window");
                assert_eq!(slot.timings[1].total_ns.get(), total_ns[qp], "the latency");
                match slot.signaling.get() {
                    signaling::ALL => assert_eq!(posts[qp], signaled[qp]),
                    signaling::FLAGGED => assert_eq!(flagged, signaled[qp]),
                    _ => {}
                }
            }
        }
    }
    Outcome { is_sure: is_sure(0), timed: timed[0] }
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let post = (0..2_usize, 0..3_u64, prop::bool::weighted(0.7));
    let step = prop_oneof![
        6 => post.prop_map(|(qp, wr_id, flagged)| Step::Post { qp, wr_id, flagged }),
        6 => (0..2_usize).prop_map(|qp| Step::Finish { qp }),
        6 => Just(Step::Poll),
        1 => Just(Step::Pause),
    ];
    prop::collection::vec(step, 200..900)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn each_value_is_right_or_unknown(steps in steps(), attach in 0..200_usize, signals_all: bool, queue_tells: bool) {
        let outcome = run(&steps, attach, signals_all, queue_tells);
        prop_assert!(queue_tells || !outcome.is_sure);
    }
}

#[test]
fn a_full_pipeline_of_one_wr_id_is_timed_once_the_older_requests_are_gone() {
    let post = Step::Post { qp: 0, wr_id: 7, flagged: true };
    let round = [Step::Finish { qp: 0 }, Step::Poll, post.clone()];
    let steps: Vec<Step> =
        std::iter::repeat_n(post, 8).chain(round.into_iter().cycle().take(3 * 10_000)).collect();
    // Eight rounds replace the eight older requests, and three more agree with the queue.
    assert_eq!(run(&steps, 8, false, true), Outcome { is_sure: true, timed: 10_000 - 11 });
    assert_eq!(run(&steps, 8, false, false), Outcome { is_sure: false, timed: 0 });
}
