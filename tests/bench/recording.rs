//! The size of a long recording, and the time and memory that its report takes.

use std::fs;
use std::time::Instant;

use rdmatrace_tests::{Test, cmd};

/// QPs, QPs to a CQ, and seconds.
const CASES: [(u64, u64, u64); 4] = [(1000, 10, 360), (1000, 10, 3600), (1000, 1, 360), (10, 10, 36_000)];

pub fn run(t: &Test) {
    println!("    QPs  per CQ   frames    MB  bytes per QP and frame   report: s  CPU s  MB of memory");
    let maker = t.repository_path("target/release/examples/busy_recording");
    for (qps, per_cq, seconds) in CASES {
        let file = t.path("busy.jsonl.zst");
        t.run(&cmd!("{} {file} {qps} {per_cq} {seconds}", maker.display())).success();
        let (bytes, began) = (fs::metadata(&file).unwrap().len(), Instant::now());
        let usage = t.run(&cmd!("/usr/bin/time -f %U,%S,%M rdmatrace report {file}")).success().stderr;
        let usage: Vec<f64> = usage.trim().split(',').map(|figure| figure.parse().unwrap()).collect();
        println!(
            "{qps:7} {per_cq:7} {seconds:8} {:5} {:23} {:11.1} {:6.1} {:13.0}",
            bytes / 1_000_000,
            bytes / (qps * seconds),
            began.elapsed().as_secs_f64(),
            usage[0] + usage[1],
            usage[2] * 1024.0 / 1e6
        );
    }
}
