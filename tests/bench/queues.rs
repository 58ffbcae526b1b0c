//! What the default engine and the reading of the queues cost a target, how close the estimates come, and how soon `dump` answers.

use std::time::Instant;

use rdmatrace_tests::{Cmd, Engine, Nccl, Process, QUEUES, Report, Test, best, cmd, counter, read_json};

const RUNS: usize = 5;
const ROUNDS: u64 = 40_000_000;

pub fn run(t: &Test) {
    println!("Medians of {RUNS} whole runs, which take turns.\n");
    for qps in [4, 1000] {
        let engines = [None, Some(QUEUES), Some(Engine("auto"))];
        let runs: Vec<[f64; 3]> = (0..RUNS).map(|_| engines.map(|engine| round_ns(t, qps, engine))).collect();
        let alone = median(runs.iter().map(|run| run[0]));
        let [read, auto] = [1, 2].map(|engine| median(runs.iter().map(|run| run[engine] / run[0])));
        println!(
            "a round with {qps} QPs: {alone:.1} ns alone; times {read:.3} under queues, and {auto:.3} under auto"
        );
    }
    println!("estimated bytes over the true ones, in 10 s: {:.3}", estimate_ratio(t));

    let fabric = t.fabric();
    let mut ranks: Vec<Process<'_>> = (0..8)
        .map(|rank| {
            t.spawn(&t.nccl_rank(&fabric, Nccl::New, rank, 8, if rank == 3 { "--stop-at 4" } else { "" }))
        })
        .collect();
    ranks[3].wait_for_output("stopped");
    println!("dump of 8 NCCL ranks that hang: {:.2} s", dump_s(t, &ranks));
    drop(ranks);
    let mut large = t.spawn(&cmd!("verbs-loop post 1 1 --heap-gib 8"));
    large.wait_for_output("ready");
    println!("dump of one idle QP in a heap of 8 GiB: {:.2} s", dump_s(t, &[large]));
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn round_ns(t: &Test, qps: u32, engine: Option<Engine>) -> f64 {
    let mut target = t.spawn(&cmd!("verbs-loop post {ROUNDS} {qps}"));
    target.wait_for_output("ready");
    let tracer = engine.map(|engine| t.attach(engine.stat(), &[target.pid()]));
    let output = target.wait().success().stdout;
    if let Some(report) = tracer.map(|tracer| tracer.finish()) {
        assert!(counter(&best(report.only_ia(), "totals"), "posts") > Some(ROUNDS / 2));
    }
    crate::loops::reported_ns(&output)
}

fn estimate_ratio(t: &Test) -> f64 {
    let [ready, go, end, ledger] = ["ready", "go", "end", "ledger"].map(|name| t.fresh_path(name));
    let mut generator = t.spawn(&cmd!(
        "rdmatrace-gen --qps 16 --ops write:3,read:1 --size 1-64KiB -d 10 --ready-file {ready} --ledger {ledger} \
         --wait-before-traffic {go} --wait-before-teardown {end}"
    ));
    generator.wait_until("the ready file", |_| std::fs::exists(&ready).unwrap());
    let tracer = t.attach(QUEUES.stat(), &[generator.pid()]);
    std::fs::write(go, "").unwrap();
    generator.wait_for_output("total");
    let estimate = counter(&best(tracer.interrupt().only_ia(), "totals"), "post_write_bytes");
    std::fs::write(end, "").unwrap();
    generator.wait().success();
    let truth = counter(&read_json(ledger)["ias"][0]["totals"], "post_write_bytes");
    estimate.expect("there is an estimate") as f64 / truth.expect("a ledger has no unknowns") as f64
}

/// A dump that has not found the QPs of every target has no time to report.
fn dump_s(t: &Test, targets: &[Process<'_>]) -> f64 {
    let dump: Cmd =
        targets.iter().fold(cmd!("rdmatrace dump --format json"), |dump, it| dump.arg("-p").arg(it.pid()));
    median((0..RUNS).map(|_| {
        let began = Instant::now();
        let output = t.run(&dump).success().stdout;
        let took = began.elapsed().as_secs_f64();
        let report = Report::parse(&output);
        assert!(targets.iter().all(|target| report.ia(target.pid())["eps"][0].is_object()));
        took
    }))
}
