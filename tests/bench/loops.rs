//! The time that each engine adds to one round of a tight verbs loop, beside the time that bpftrace adds.

use rdmatrace_tests::{ENGINES, Engine, Test, assert_counters, cmd};

use crate::{bpftrace, floor};

/// Each loop, and the writes in one of its rounds.
const LOOPS: [(&str, u64); 4] = [("empty", 0), ("post", 1), ("batch", 16), ("wr", 1)];
const QP_COUNTS: [u64; 3] = [1, 4, 1000];
/// Under uprobes. A slice visits every QP twice, so that it pays for their cache misses.
const FEW_ROUNDS: u64 = 80_000;
/// Otherwise. A slice then lasts about as long, and has its share of the requests that the inline engine times.
const MANY_ROUNDS: u64 = 2_000_000;
const SLICES: u64 = 40;
/// The watchers take turns, so that a slow spell of the machine hits them alike.
const TURNS: usize = 3;

#[derive(Clone, Copy)]
enum Watcher {
    Nobody,
    Bpftrace,
    Floor,
    Rdmatrace(Engine),
}

pub fn run(t: &Test) {
    println!("Nanoseconds: a round alone, then what each watcher adds, and that as a share of bpftrace's.");
    println!("Each is the best of {} slices.", TURNS as u64 * SLICES);
    println!("The floor is empty programs at the probe engine's points.\n");
    let names = ["floor"].into_iter().chain(ENGINES.iter().map(|engine| engine.0));
    let heads: String = names.map(|name| format!("{name:>10}{:>8}", "ratio")).collect();
    println!("{:6}{:>6}{:>10}{:>10}{heads}", "loop", "QPs", "alone", "bpftrace");

    let engines = ENGINES.iter().map(|&engine| Watcher::Rdmatrace(engine));
    let watchers: Vec<Watcher> =
        [Watcher::Nobody, Watcher::Bpftrace, Watcher::Floor].into_iter().chain(engines).collect();
    let mut log_ratio_sums = vec![0.0; 1 + ENGINES.len()];
    for (round, writes) in LOOPS {
        for qps in QP_COUNTS {
            let mut best_ns = vec![f64::INFINITY; watchers.len()];
            for _ in 0..TURNS {
                for (&watcher, best) in watchers.iter().zip(&mut best_ns) {
                    *best = best.min(round_ns(t, watcher, round, writes, qps));
                }
            }
            let (alone, baseline) = (best_ns[0], best_ns[1] - best_ns[0]);
            print!("{round:6}{qps:>6}{alone:>10.1}{baseline:>10.0}");
            for (watched, sum) in best_ns[2..].iter().zip(&mut log_ratio_sums) {
                // The loop prints tenths, so anything less is noise, and has no logarithm.
                let added = (watched - alone).max(0.1);
                *sum += (added / baseline).ln();
                print!("{added:>10.1}{:>8.4}", added / baseline);
            }
            println!();
        }
    }
    let cells = (LOOPS.len() * QP_COUNTS.len()) as f64;
    let means: String = log_ratio_sums.iter().map(|sum| format!("{:>18.4}", (sum / cells).exp())).collect();
    println!("{:32}{means}", "geometric mean");
}

/// A watcher that did not count every round has no time to report.
fn round_ns(t: &Test, watcher: Watcher, round: &str, writes: u64, qps: u64) -> f64 {
    let is_quick = matches!(watcher, Watcher::Nobody | Watcher::Rdmatrace(Engine("inline")));
    let rounds = if is_quick { MANY_ROUNDS } else { FEW_ROUNDS };
    let arguments = format!("{rounds} {qps} --slices {SLICES}");
    let program = cmd!("verbs-loop {round} {arguments}");
    let output = match watcher {
        Watcher::Nobody => t.run(&program).success().stdout,
        Watcher::Bpftrace => bpftrace::trace_loop(t, round, &arguments, rounds),
        Watcher::Floor => {
            let mut target = t.spawn(&program);
            target.wait_for_output("ready");
            let Some(_links) = floor::attach(t, target.pid()) else { return f64::INFINITY };
            target.wait().success().stdout
        }
        Watcher::Rdmatrace(engine) => {
            let mut target = t.spawn(&program);
            target.wait_for_output("ready");
            let tracer = t.attach(engine.stat(), &[target.pid()]);
            let output = target.wait().success().stdout;
            let report = tracer.finish();
            assert_counters(engine.0, &report.only_ia()["totals"], &[("post_write", rounds * writes)]);
            assert_counters(engine.0, &report.only_ia()["evd_totals"], &[("polls", rounds)]);
            output
        }
    };
    reported_ns(&output)
}

/// The time of a round, from the output of `verbs-loop`.
pub fn reported_ns(output: &str) -> f64 {
    output.lines().find_map(|line| line.strip_suffix(" ns a round")?.parse().ok()).expect("the loop's time")
}
