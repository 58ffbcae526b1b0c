//! Targets in every state, the commands that the tracer launches, and the limits that it must own up to.

use std::fs;
use std::time::Duration;

use rdmatrace_tests::{
    Cmd, Engine, Signal, Suite, Test, assert_counters, assert_traffic, best, cmd, counter, list, on,
};

pub fn register(suite: &mut Suite) {
    suite.each_engine(
        "a_launched_command_is_counted_from_its_first_request",
        on::EVERY_DEVICE,
        first_request,
    );
    suite.each_engine("a_stopped_process_is_shown_and_stays_stopped", on::CARD, stopped);
    suite.each_engine(
        "a_process_without_rdma_is_said_to_be_so_and_is_watched",
        on::EVERY_DEVICE,
        without_rdma,
    );
    suite.each_engine("a_running_perftest_shows_live", on::CARD, running_perftest);
    suite.each_engine("calls_that_outrun_the_probes_make_the_report_incomplete", on::CARD, |t, engine| {
        outrun(t, engine, "0")
    });
    suite
        .each_engine("complete_is_never_wrong_on_a_loaded_machine", on::CARD, outrun_often)
        .long(Duration::from_secs(3600));
    suite.each_engine("a_shared_extended_cq_is_exact_and_its_qps_are_never_wrong", on::CARD, shared_cq);
    suite.each_engine("brief_processes_keep_their_counts_while_others_start", on::CARD, brief_processes);
    suite.test("the_exit_status_is_the_commands", on::HOST, exit_status);
    suite.test("under_sudo_the_command_runs_as_the_caller", on::HOST, under_sudo);
}

/// The loop's first request follows its QP by microseconds.
fn first_request(t: &Test, engine: Engine) {
    const ROUNDS: u64 = 100;
    let report =
        t.launch(engine.stat(), &Cmd::shell(&format!("exec verbs-loop wr {ROUNDS} </dev/null"))).finish();
    let writes = [("post_write", ROUNDS), ("post_write_bytes", ROUNDS * 64)];
    assert_traffic("the loop", &report.only_ia()["totals"], &writes);
    let made = [("pd_alloc", 1), ("mr_reg", 1), ("cq_create", 1), ("qp_create", 1)];
    assert_counters("the loop", &report.only_ia()["counters"], &made);
    report.assert_complete();
}

const HUNDRED_WRITES: &[(&str, u64)] = &[("post_write", 100), ("post_write_bytes", 100 * 64)];

fn stopped(t: &Test, engine: Engine) {
    let mut target = t.spawn(&cmd!("verbs-edge classic unsignaled 100 10"));
    target.wait_for_output("ready");
    target.signal(Signal::SIGSTOP);
    let pid = target.pid();
    let is_stopped = || fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("T (stopped)");
    t.wait_for("the target to stop", is_stopped);

    let idle = t.attach(engine.stat(), &[pid]).interrupt();
    let eps = list(&idle.ia(pid)["eps"]);
    assert_eq!(eps.len(), 1);
    assert_eq!((&eps[0]["type"], &eps[0]["state"]), (&"RC".into(), &"RTS".into()));
    assert_counters("the idle QP", &eps[0]["counters"], &[("post_write", 0)]);
    assert_eq!(list(&idle.ia(pid)["evds"]).len(), 2);
    t.wait_for("the target to be stopped still", is_stopped);

    let tracer = t.attach(engine.stat(), &[pid]);
    target.signal(Signal::SIGCONT);
    target.wait().success();
    let report = tracer.finish();
    assert_traffic("the target", &report.ia(pid)["totals"], HUNDRED_WRITES);
    report.assert_complete();
}

fn without_rdma(t: &Test, engine: Engine) {
    let mut target = t.spawn(&Cmd::shell("read; exec verbs-edge classic unsignaled 100 10"));
    let pid = target.pid();
    let mut tracer = t.attach(engine.stat().arg("--interval=100ms"), &[pid]);
    tracer.process.wait_for_output("no RDMA");
    target.tell("load libibverbs");
    target.wait_for_output("ready");
    tracer.wait_for_hooks(t.device());
    target.wait().success();
    // Nothing holds it, so it may open its device before that is probed. Its counts are then called lower bounds.
    assert_traffic("the target", &best(tracer.finish().ia(pid), "totals"), HUNDRED_WRITES);
}

fn running_perftest(t: &Test, engine: Engine) {
    const SIZE: u64 = 4096;
    let (server, client, relay) = t.pair(&cmd!("stdbuf -oL ib_write_bw -F -q 2 -s {SIZE} --run_infinitely"));
    let [_server, mut client] = [server, client].map(|command| t.spawn(&command));
    relay.release();
    client.wait_for_output("#bytes");

    let mut tracer = t.attach(engine.stat().arg("--interval=100ms"), &[client.pid()]);
    tracer.process.wait_until("three lines", |output| output.stdout().matches(t.device()).count() >= 3);
    let report = tracer.interrupt();
    assert!(client.is_running());
    let ia = report.ia(client.pid());
    assert_eq!(report.process(client.pid())["comm"], "ib_write_bw");
    assert_eq!(list(&ia["eps"]).len(), 2);
    for ep in list(&ia["eps"]) {
        let writes = counter(&ep["counters"], "post_write").unwrap();
        assert!(writes > 0);
        assert_traffic(
            "a QP",
            &ep["counters"],
            &[("post_write", writes), ("post_write_bytes", writes * SIZE)],
        );
    }
}

/// A process given by `--pid` is never held, so its first calls may come before the probes.
///
/// It execs and opens its device `delay_s` after counting has begun.
fn outrun(t: &Test, engine: Engine, delay_s: &str) {
    const ROUNDS: u64 = 20_000;
    let target = t.spawn(&Cmd::shell(&format!("read; sleep {delay_s}; exec verbs-loop wr {ROUNDS}")));
    let tracer = t.attach(engine.stat(), &[target.pid()]);
    target.wait().success();
    let report = tracer.finish();
    if report["health"]["complete"] == true {
        assert_counters("a complete report", &report.only_ia()["totals"], &[("post_write", ROUNDS)]);
    } else {
        report.assert_gap("hooked-late");
        let ias = list(&report["processes"]).iter().flat_map(|process| list(&process["ias"]));
        ias.for_each(|ia| {
            assert!(counter(&ia["totals"], "post_write").is_none_or(|it| it == ROUNDS), "{ia}")
        });
    }
}

/// With the other engine's, a thousand attaches.
fn outrun_often(t: &Test, engine: Engine) {
    let (_load, mut random) = (t.spawn(&Cmd::shell("while true; do :; done")), fastrand::Rng::with_seed(1));
    (0..500).for_each(|_| outrun(t, engine, &format!("0.00{}", random.u8(..10))));
}

/// Each exits while the tracer is still busy with the calls of the next ones.
fn brief_processes(t: &Test, engine: Engine) {
    let script = Cmd::shell("seq 60 | xargs -P8 -I{} verbs-loop post 10");
    let report = t.launch(engine.stat(), &script).finish();
    let writes = report.rdma_pids().into_iter().map(|pid| counter(&report.ia(pid)["totals"], "post_write"));
    assert_eq!(Vec::from_iter(writes), [Some(10); 60], "{}", report["health"]);
    assert!(
        list(&report["health"]["gaps"]).iter().all(|gap| gap["id"] != "queues-unread"),
        "{}",
        report["health"]
    );
}

/// Four QPs share a CQ and a wr_id, and the program reads no field of its completions.
fn shared_cq(t: &Test, engine: Engine) {
    const QPS: u64 = 4;
    const ROUNDS: u64 = 1000;
    let report = t.launch(engine.stat(), &cmd!("verbs-loop wr {ROUNDS} {QPS}")).finish();
    let ia = report.only_ia();
    assert_counters("the CQ", &ia["evds"][0]["counters"], &[("polls", ROUNDS), ("completions", ROUNDS)]);
    assert_eq!(list(&ia["eps"]).len() as u64, QPS);
    for ep in list(&ia["eps"]) {
        assert_counters("a QP", &ep["counters"], &[("post_write", ROUNDS / QPS)]);
        match counter(&ep["counters"], "send_completions") {
            Some(completions) => assert_eq!(completions, ROUNDS / QPS),
            None => report.assert_gap("completions-unattributed"),
        }
    }
    report.assert_complete();
}

fn exit_status(t: &Test) {
    for (script, status) in [("true", 0), ("exit 7", 7), ("kill -TERM $$", 128 + 15)] {
        let (ended, _) = t.launch(cmd!("rdmatrace stat"), &Cmd::shell(script)).wait();
        assert_eq!(ended.status, status, "after {script}");
    }
}

fn under_sudo(t: &Test) {
    let tracer =
        cmd!("rdmatrace stat").env("SUDO_UID", 65534).env("SUDO_GID", 65533).env("SUDO_USER", "nobody");
    let (ended, _) =
        t.launch(tracer, &Cmd::shell("echo ids $(id -u) $(id -ru) $(id -g) groups $(id -G) .")).wait();
    let output = ended.success().stdout;
    let line = output.lines().find(|line| line.starts_with("ids ")).unwrap();
    assert!(line.starts_with("ids 65534 65534 65533 groups"), "{line}");
    assert!(!line.contains(" 0 "), "the command kept root's group: {line}");
}
