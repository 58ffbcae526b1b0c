//! The counters of the control path, on a program whose every call is known.

use rdmatrace_tests::{Counts, Engine, Suite, Test, assert_counters, cmd, list, on};

pub fn register(suite: &mut Suite) {
    suite.each_engine("every_call_is_counted", on::BOTH_KERNELS, every_call);
}

/// Opening the device makes a PD and a region of 128 KiB. The waits take a CQ and a QP.
#[rustfmt::skip]
pub const IA: &Counts = &[
    ("pd_alloc", 3), ("pd_free", 1), ("pd_live", 2),
    ("mr_reg", 4), ("mr_dereg", 2), ("mr_live", 2),
    ("mr_reg_bytes", (128 << 10) + 3 * 4096), ("mr_live_bytes", (128 << 10) + 4096),
    ("mw_alloc", 4), ("mw_free", 3),
    ("cq_create", 7), ("cq_destroy", 4), ("cq_live", 3),
    ("srq_create", 6), ("srq_destroy", 5), ("srq_live", 1),
    ("ah_create", 7), ("ah_destroy", 6),
    ("qp_create", 9), ("qp_destroy", 7), ("qp_live", 2),
    ("calls_failed", 3),
];

#[rustfmt::skip]
pub const WAITED_ON: &Counts = &[
    ("arms", 3), ("waits", 3), ("waits_blocked", 1), ("events", 3),
    ("polls", 9), ("polls_found", 3), ("polls_empty", 6), ("completions", 3),
];

fn every_call(t: &Test, engine: Engine) {
    let (ended, report) = t.launch(engine.stat(), &cmd!("verbs-control")).wait();
    let stdout = ended.success().stdout;
    report.assert_complete();
    let ia = report.only_ia();
    assert_counters("the IA", &ia["counters"], IA);
    assert_counters(
        "its QPs, which it connects by hand",
        &ia["totals"],
        &[("connect", 9), ("disconnect", 7)],
    );
    assert_counters("its last CQ", &ia["evds"][6]["counters"], WAITED_ON);

    let failures = list(&report["events"]).iter().filter(|event| event["kind"] == "call_failed");
    let seen: Vec<_> =
        failures.map(|event| format!("{} {}", event["call"], event["errno"]).replace('"', "")).collect();
    assert_eq!(seen, stdout.lines().filter(|line| line.starts_with("ibv_")).collect::<Vec<_>>());
}
