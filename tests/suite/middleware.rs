//! Communication libraries and benchmarks with verbs code of their own are traced without a complaint.

use rdmatrace_tests::{
    Cmd, Crowd, Engine, Report, Start, Suite, Test, assert_counters, cmd, counter, list, on,
};

const ITERATIONS: u64 = 20;

pub fn register(suite: &mut Suite) {
    suite.each_engine("libfabric", on::NEW_KERNEL, libfabric);
    suite.each_engine("qperf", on::NEW_KERNEL, qperf);
    suite.each_engine("ucx", on::NEW_KERNEL, ucx);
}

/// Runs `server`, and `client` once `port` is open. Gives the report, and the pids of the two.
pub fn trace_pair(t: &Test, tracer: Cmd, server: Cmd, client: &Cmd, port: u16) -> (Report, [u32; 2], String) {
    let held = Cmd::shell(&format!("read -r; exec {client}"));
    let crowd = Crowd::start(t, tracer, Start::Launched, &[server, held], |_| t.wait_for_listener(port));
    crowd.members[1].tell("go");
    let (pids, output) = ([0, 1].map(|index| crowd.members[index].pid), crowd.tracer.process.output.clone());
    (crowd.finish(), pids, output.stdout())
}

fn assert_no_complaint(report: &Report) {
    report.assert_healthy();
    assert!(list(&report["health"]["gaps"]).is_empty(), "{}", report["health"]);
}

/// Whatever else a library sends, one side receives what the other sent.
fn assert_sends_arrive(report: &Report, [from, to]: [u32; 2], least: u64) {
    let [sent, received] =
        [(from, "post_send"), (to, "recv")].map(|(pid, name)| counter(&report.ia(pid)["totals"], name));
    assert!(
        sent >= Some(least) && received >= Some(least) && received <= sent,
        "{sent:?} sent, {received:?} received"
    );
}

fn libfabric(t: &Test, engine: Engine) {
    let port = t.port();
    let program = format!("fi_pingpong -p verbs -e msg -S 1024 -I {ITERATIONS}");
    let (server, client) = (cmd!("{program} -B {port}"), cmd!("{program} -P {port} 192.0.2.1"));
    let (report, [server, client], _) = trace_pair(t, engine.stat(), server, &client, port);
    assert_no_complaint(&report);
    assert_sends_arrive(&report, [client, server], ITERATIONS);
    assert_sends_arrive(&report, [server, client], ITERATIONS);
    assert_counters("the client", &report.ia(client)["counters"], &[("cm_active_est", 1)]);
}

/// Its server forks for each test.
fn qperf(t: &Test, engine: Engine) {
    let port = t.port();
    let client = cmd!("qperf 192.0.2.1 -lp {port} -cm1 -t 1 rc_lat quit");
    let (report, [_, client], _) = trace_pair(t, engine.stat(), cmd!("qperf -lp {port}"), &client, port);
    assert!(list(&report["health"]["gaps"]).is_empty(), "{}", report["health"]);
    // Its server frees the PD while the QP still uses it, which is rightly a finding.
    assert!(list(&report["findings"]).iter().all(|finding| finding["evidence"]["call"] == "ibv_dealloc_pd"));
    let server =
        report.rdma_pids().into_iter().find(|pid| *pid != client).expect("the server's child is traced");
    assert_sends_arrive(&report, [client, server], 1);
}

fn ucx(t: &Test, engine: Engine) {
    let (port, root) = (t.port(), t.rdma_core_65());
    let program =
        format!("{root}/bin/ucx_perftest -p {port} -d rxe0:1 -x rc_verbs -t am_lat -w 1 -n {ITERATIONS}");
    let (report, [server, client], _) =
        trace_pair(t, engine.stat(), cmd!("{program}"), &cmd!("{program} 127.0.0.1"), port);
    assert_no_complaint(&report);
    assert_sends_arrive(&report, [client, server], ITERATIONS);
    assert_sends_arrive(&report, [server, client], ITERATIONS);
}
