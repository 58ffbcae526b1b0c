//! `--fault`, as the tracer names it.

use std::time::Duration;

use rdmatrace_tests::{Cmd, Engine, Place, Report, Suite, Test, cmd, list, on};
use serde_json::Value;

use super::{Cable, Generator};

/// Starting so many traced processes at once can keep one end waiting for long.
const PATIENCE: &str = "--timeout 10m";
const LONG: Duration = Duration::from_secs(600);

pub fn register(suite: &mut Suite) {
    suite.each_engine("each_fault_is_named", on::BOTH_KERNELS, each_fault).in_turns(0);
    suite.each_engine("a_target_without_rdma_is_named", on::CARD, no_rdma);
    suite.each_engine("rail_imbalance_is_named", on::BOTH_KERNELS, rail_imbalance).long(LONG);
    suite.each_engine("idle_qps_have_no_finding", on::NEW_KERNEL, idle).long(LONG);
}

/// Each fault with what its finding must say and, where the other end matters, what it must say without that end.
const FAULTS: [(&str, &str, Option<&str>); 25] = [
    ("peer-unreachable", "still in INIT", Some("never answered")),
    ("peer-lost", "was destroyed", Some("stopped answering")),
    ("receiver-not-ready-exhausted", "rnr_retry 1 ran out", None),
    ("receiver-not-ready-stall", ": the peer has no receive", Some("likely the peer has no receive")),
    ("receiver-not-ready-crawl", "posts its receives late", Some("posts its receives late")),
    ("stalled-silent-peer", "still in INIT", Some("does not answer")),
    ("stalled-unpolled", "does not poll", None),
    ("send-queue-full", "of which 0 are signaled", None),
    ("too-many-sges", "SGEs, and the QP takes", None),
    ("inline-too-long", "bytes inline, and the QP takes", None),
    ("remote-access-right", "lacks IBV_ACCESS_REMOTE_WRITE", Some("cannot tell which")),
    ("remote-access-overrun", "64 bytes past the end", None),
    ("remote-access-rkey", "of no region", None),
    ("local-protection-lkey", "of no region", None),
    ("local-protection-overrun", "64 bytes past the end", None),
    ("recv-too-small", "hold only 1024 bytes", Some("likely it is longer")),
    ("qp-failed", "qp_access_flags of that QP lack", Some("refused it as invalid")),
    ("cq-overrun", "overflowed and lost completions: the queues", None),
    ("memlock-limit", "may lock", None),
    ("call-failed-gid", "is empty", None),
    ("call-failed-depth", "max_send_wr", None),
    ("resource-leak-qps", "live QPs rose", None),
    ("resource-leak-regions", "live memory regions rose", None),
    ("connect-failed-no-listener", "nobody listens on that port", None),
    ("connect-failed-rejected", "CONSUMER_DEFINED (28)", Some("CONSUMER_DEFINED (28)")),
];

/// What is wrong, unless the fault of `generator` has its one finding, on its QP, which says `expected`.
fn fault_in(report: &Report, generator: &Generator, expected: &str) -> Option<String> {
    let ledger = generator.ledger();
    let fault = &ledger["fault"];
    let own: Vec<&Value> = list(&report["findings"]).iter().filter(|it| it["pid"] == ledger["pid"]).collect();
    let is_it = |finding: &Value| {
        // An overrun is the CQ's.
        let is_on_it = finding["qp_num"] == fault["qp_num"] || fault["finding"] == "cq-overrun";
        finding["id"] == fault["finding"]
            && is_on_it
            && finding["summary"].as_str().is_some_and(|it| it.contains(expected))
    };
    (!matches!(own[..], [only] if is_it(only)))
        .then(|| format!("{}: wanted {expected:?} for {fault}, found {own:?}", generator.command))
}

/// All under one tracer. Each process exits as soon as its fault has come about.
fn each_fault(t: &Test, engine: Engine) {
    let listing = t.run(&cmd!("rdmatrace-gen --fault list")).success().stdout;
    assert_eq!(listing.lines().count(), FAULTS.len() + ["rail-imbalance", "no-rdma"].len());
    let [api, other_api] =
        if t.place == Place::Linux6_1 { ["extended", "classic"] } else { ["classic", "extended"] };
    let (mut runs, mut listeners) = (Vec::new(), Vec::new());
    for (name, whole, alone) in FAULTS {
        runs.push((Generator::new(t, &format!("--fault {name} --api {api}")), whole));
        if let Some(alone) = alone {
            let (_, listener, address) = Generator::listening(t, "192.0.2.1", PATIENCE);
            runs.push((
                Generator::new(
                    t,
                    &format!("--fault {name} --api {other_api} --connect {address} {PATIENCE}"),
                ),
                alone,
            ));
            listeners.push(listener);
        }
    }
    // Those that take time run side by side, and start last, so that the tracer keeps its pace while they run.
    let line = |(generator, _): &(Generator, _)| generator.command.to_string();
    let takes_time = |line: &String| ["stall", "crawl", "leak"].iter().any(|word| line.contains(word));
    let (slow, quick): (Vec<String>, Vec<String>) = runs.iter().map(line).partition(takes_time);
    let script = format!("{} & wait; {} & wait", quick.join(" & "), slow.join(" & "));
    let (ended, report) = t.launch(engine.stat().arg("--fail-on=error"), &Cmd::shell(&script)).wait();
    listeners.into_iter().for_each(|listener| _ = listener.wait().success());

    let wrong: Vec<String> =
        runs.iter().filter_map(|(generator, expected)| fault_in(&report, generator, expected)).collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n  "));
    assert_eq!((list(&report["findings"]).len(), ended.status), (runs.len(), 3), "{}", report["findings"]);
}

fn no_rdma(t: &Test, engine: Engine) {
    let generator = Generator::new(t, "--fault no-rdma -d 50ms");
    let report = t.launch(engine.stat().arg("--fail-on=warning"), &generator.command).finish();
    assert_eq!(fault_in(&report, &generator, "no RDMA device"), None);
}

fn rail_imbalance(t: &Test, engine: Engine) {
    let _cable = Cable::lay(t);
    let generator = Generator::new(t, "--fault rail-imbalance");
    let report = t.launch(engine.stat(), &generator.command).finish();
    assert_eq!(fault_in(&report, &generator, "a port of the same speed"), None);
}

/// A thousand QPs that are created at start-up, hold their receives for a minute, and then see a little traffic.
fn idle(t: &Test, engine: Engine) {
    let (ready, go) = (t.path("set-up"), t.path("go"));
    let options = format!(
        "--qps 500 --ops send --size 64 --depth 2 -n 500 --ready-file {ready} --wait-before-traffic {go}"
    );
    let tracer = t.launch(engine.stat(), &Generator::new(t, &options).command);
    t.wait_for("the QPs", || std::fs::exists(&ready).unwrap());
    std::thread::sleep(Duration::from_secs(60));
    std::fs::write(go, "").unwrap();
    tracer.finish().assert_healthy();
}
