//! The test bed itself, with no tracer: when these fail, the others say nothing about rdmatrace.

use std::time::Duration;
use std::{fs, thread};

use rdmatrace_tests::{Place, Suite, Test, cmd, on};

pub fn register(suite: &mut Suite) {
    suite.test("perftest_runs_with_both_versions_of_rdma_core", on::EVERY_DEVICE, perftest_runs);
    suite.test("the_idle_card_leaves_the_core_alone", on::CARD, idle_card);
}

fn perftest_runs(t: &Test) {
    let gid = if t.place == Place::Card { "" } else { "-x 1" };
    let program = cmd!("ib_write_bw {gid} -n 10 -s 64");
    let (server, client, relay) = t.pair(&program);
    let client = client.env("LD_LIBRARY_PATH", format!("{}/lib", t.rdma_core_65()));
    let [server, client] = [server, client].map(|command| t.spawn(&command));
    relay.release();
    for side in [server, client] {
        assert!(side.wait().success().stdout.contains(t.device()));
    }
}

fn idle_card(t: &Test) {
    let mut program = t.spawn(&cmd!("verbs-edge classic opcodes"));
    program.wait_for_output("ready");
    let cpu_ns = || -> u64 {
        let threads = fs::read_dir(format!("/proc/{}/task", program.pid())).unwrap().flatten();
        let statistics = threads.map(|thread| fs::read_to_string(thread.path().join("schedstat")).unwrap());
        statistics.map(|line| line.split(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    };
    let before = cpu_ns();
    thread::sleep(Duration::from_millis(300));
    let used = Duration::from_nanos(cpu_ns() - before);
    assert!(used < Duration::from_millis(60), "it used {used:?} of 300 ms");
    program.wait().success();
}
