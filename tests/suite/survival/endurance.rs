//! The long tests: twenty minutes of churn, and rdma-core's own test suite.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use rdmatrace_tests::{Cmd, ENGINES, Suite, Test, cmd, on};

use super::{descriptors, numbers_after, parked, proc_text, status_kb, unharmed, writes_in};

const MINUTE: Duration = Duration::from_secs(60);

pub fn register(suite: &mut Suite) {
    suite.test("twenty_minutes_of_churn_leave_everything_flat", on::CARD, soak).long(25 * MINUTE);
    suite.test("rdma_cores_python_tests_give_the_same_results", on::NEW_KERNEL, python).long(60 * MINUTE);
}

/// What may not grow, by name and with the growth that is only noise.
fn gauges(tracer: u32, target: u32) -> [(&'static str, u64, u64); 7] {
    let mappings = |pid| proc_text(pid, "maps").lines().count() as u64;
    let open = descriptors(tracer);
    [
        ("the tracer's kB", status_kb(tracer, "VmRSS:"), 8192),
        ("its descriptors", open.len() as u64, 8),
        ("its mappings", mappings(tracer), 16),
        ("its BPF maps' kB", numbers_after(&open.concat(), "memlock:").sum::<u64>() / 1024, 2048),
        ("the target's kB", status_kb(target, "VmRSS:"), 4096),
        ("its descriptors", descriptors(target).len() as u64, 8),
        ("its mappings", mappings(target), 32),
    ]
}

/// Both engines at once. The first half fills the list of the latest destroyed objects.
fn soak(t: &Test) {
    let runs: Vec<_> = (ENGINES.iter())
        .map(|engine| {
            let mut target = parked(t, &cmd!("verbs-busy churn reopen fork spawn --pause 2000"));
            let tracer = t.attach(engine.stat(), &[target.pid()]);
            target.tell("go");
            (engine, tracer, target)
        })
        .collect();
    let history: Vec<Vec<_>> = (1..=20)
        .map(|minute| {
            thread::sleep(MINUTE);
            let now: Vec<_> = runs.iter().map(|run| gauges(run.1.process.pid(), run.2.pid())).collect();
            let values: Vec<_> = now.iter().map(|gauges| gauges.map(|(_, value, _)| value)).collect();
            println!("minute {minute}: {values:?}");
            now
        })
        .collect();
    for (index, (engine, tracer, target)) in runs.into_iter().enumerate() {
        for ((name, early, noise), (_, late, _)) in history[9][index].into_iter().zip(history[19][index]) {
            assert!(late <= early + noise, "under {engine}, {name} grew from {early} to {late}");
        }
        let output = target.output.clone();
        let (writes, report) = (unharmed(target), tracer.finish());
        let text = output.stdout();
        let fresh: u64 =
            text.lines().find_map(|line| line.strip_suffix(" on fresh devices")?.parse().ok()).unwrap();
        // A process given by pid can use a device before the wrappers are in it. Nothing else may be missed.
        let may_miss = if report["health"]["complete"] == true { 0 } else { fresh };
        let counted = writes_in(&report).unwrap();
        println!("{engine} counted {counted} of {writes}, of which {fresh} were on fresh devices");
        assert!((writes - may_miss..=writes).contains(&counted));
    }
}

/// Each test's name and verdict.
fn verdicts(output: &str) -> BTreeSet<String> {
    // That one expects completions without waiting for them, so its verdict varies from run to run.
    output
        .lines()
        .filter(|line| !line.contains("test_resize_cq"))
        .filter_map(|line| Some(line.split_once("verdict: ")?.1.to_owned()))
        .collect()
}

fn python(t: &Test) {
    let suite =
        cmd!("/usr/bin/python3").arg(t.repository_path("tests/workloads/foreign/pyverbs_suite.py").display());
    let suite: Cmd = suite.arg("--dev").arg(t.device());
    let untraced = verdicts(&t.run(&suite).success().stdout);
    let passed = untraced.iter().filter(|line| line.ends_with(" ok")).count();
    println!("{passed} of {} pass untraced", untraced.len());
    assert!(passed > 50);
    for engine in ENGINES {
        let (ended, report) = t.launch(engine.stat().arg("--interval=10s"), &suite).wait();
        let traced = verdicts(&ended.success().stdout);
        let differences: Vec<_> = untraced.symmetric_difference(&traced).collect();
        assert!(differences.is_empty(), "under {engine}: {differences:#?}");
        assert!(!report.rdma_pids().is_empty());
        println!("{engine}: the same, with health {}", report["health"]);
    }
}
