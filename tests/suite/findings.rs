//! The findings of ports and of flow control, and `doctor`. Those of the generator's faults are with the generator.

use rdmatrace_tests::{Cmd, Engine, Suite, Test, cmd, counter, list, on};

pub fn register(suite: &mut Suite) {
    suite.test("port_trouble_is_named_on_its_port", on::HOST, ports);
    suite.each_engine("retrying_a_full_queue_is_no_finding", on::CARD, flow_control);
    suite.test("doctor_names_each_problem_with_its_remedy", on::HOST, doctor_on_a_bare_host);
    suite.test("doctor_lists_the_qps_of_a_process", on::NEW_KERNEL, doctor_on_a_process);
}

fn ports(t: &Test) {
    let mut sim = t.spawn(&cmd!("rdmatrace sim tree --nodes 4"));
    sim.tell(r#"PerformanceSet "sim3"[1] PortCounters.SymbolErrorCounter=9"#);
    sim.wait_for_output("has been set");
    let tracer = t.attach(cmd!("rdmatrace stat -i 50ms --sysfs-root tree"), &[]);
    // The last port has old errors, traffic and a little waiting, none of which is trouble.
    sim.tell(
        r#"PerformanceSet "sim0"[1] PortCounters.SymbolErrorCounter=70000
        PerformanceSet "sim1"[1] PortCounters.PortXmitWait=4000000000
        LinkDown "sim2"[1]
        LinkUp "sim2"[1]
        PerformanceSet "sim3"[1] PortCounters.PortXmitWait=1000
        PerformanceSet "sim3"[1] PortCountersExtended.PortXmitData=5000000000"#,
    );
    sim.wait().success();
    let report = tracer.interrupt();
    let mut found: Vec<_> = list(&report["findings"])
        .iter()
        .map(|it| ["device", "id", "severity"].map(|key| it[key].as_str().unwrap()))
        .collect();
    found.sort_unstable();
    assert_eq!(
        found,
        [
            ["sim0", "link-errors", "warning"],
            ["sim1", "congestion", "warning"],
            ["sim2", "link-down", "error"]
        ]
    );
    assert_eq!(report.findings("link-errors")[0]["evidence"]["symbol_error"], 65535);
}

fn flow_control(t: &Test, engine: Engine) {
    let target = Cmd::shell("exec verbs-edge classic backpressure 50000 </dev/null");
    let report = t.launch(engine.stat().arg("--interval=10ms"), &target).finish();
    assert!(counter(&report.only_ia()["totals"], "post_refused_enomem") > Some(1000));
    report.assert_healthy();
}

/// Whether `output` says each of `phrases`, however its lines are broken.
#[track_caller]
fn assert_says(output: &str, phrases: &[&str]) {
    let words = output.split_whitespace().collect::<Vec<_>>().join(" ");
    phrases.iter().for_each(|phrase| assert!(words.contains(phrase), "no {phrase:?} in\n{output}"));
}

fn doctor_on_a_bare_host(t: &Test) {
    std::fs::create_dir(t.path("empty")).unwrap();
    let ended = t.run(&cmd!(
        "setpriv --bounding-set -ipc_lock prlimit --memlock=65536 rdmatrace doctor --sysfs-root empty"
    ));
    assert_says(
        &ended.stdout,
        &["ok probes", "FAIL devices there is no RDMA device -> Load", "only 64.0 KiB -> Lift the limit"],
    );
    assert_eq!(ended.status, 1);
}

fn doctor_on_a_process(t: &Test) {
    let (ready, go, ledger) = (t.path("ready"), t.path("go"), t.path("ledger"));
    let target = t.spawn(&cmd!(
        "rdmatrace-gen --qps 2 -n 20 --ready-file {ready} --wait-before-traffic {go} --ledger {ledger}"
    ));
    t.wait_for("the generator", || std::fs::exists(&ready).unwrap());
    let output = t.run(&cmd!("rdmatrace doctor --pid {}", target.pid())).success().stdout;
    std::fs::write(go, "").unwrap();
    target.wait().success();
    assert_says(
        &output,
        &["ok kernel", "ok netlink", "rxe0/1: ACTIVE", "1 is 192.0.2.1 (RoCE v2)", "we see 4 of 4 QPs"],
    );
    let ledger: serde_json::Value = serde_json::from_str(&std::fs::read_to_string(ledger).unwrap()).unwrap();
    list(&ledger["ias"][0]["eps"])
        .iter()
        .for_each(|ep| assert_says(&output, &[&format!("{} (RC RTS)", ep["qp_num"])]));
}
