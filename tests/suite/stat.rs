//! What `stat` prints, and when.

use std::fs;

use rdmatrace_tests::{Cmd, Signal, Suite, Test, cmd, on};

pub fn register(suite: &mut Suite) {
    suite.test("relative_lines_add_up", on::CARD, relative_lines_add_up);
    suite.test("sigusr1_ends_a_window", on::CARD, sigusr1_ends_a_window);
    suite.test("a_closed_pipe_ends_it_quietly", on::HOST, a_closed_pipe_ends_it_quietly);
    suite.test(
        "a_command_without_rdma_is_watched_and_left",
        on::HOST,
        a_command_without_rdma_is_watched_and_left,
    );
}

fn relative_lines_add_up(t: &Test) {
    let stat = cmd!("rdmatrace stat --engine probe --relative --interval 50ms");
    let (ended, _) =
        t.launch(stat, &cmd!("rdmatrace-gen --ops send --size 100 --count 600 --rate 1500")).wait();
    let text = ended.success().stdout;
    let lines: Vec<&str> = text.lines().filter(|line| line.contains(" qps=")).collect();
    let (last, numbered) = lines.split_last().unwrap();
    let value = |line: &str, name| {
        line.split(' ').find_map(|word| word.strip_prefix(name)?.parse::<u64>().ok()).unwrap()
    };
    for (name, total) in [("posts=", 600), ("recvs=", 600), ("tx_bytes=", 60_000)] {
        assert_eq!(
            (numbered.iter().map(|line| value(line, name)).sum(), value(last, name)),
            (total, total),
            "{name}"
        );
    }
    assert!(last.starts_with("final: ") && last.contains("recv_check=good sum_check=good"), "{last}");
}

fn sigusr1_ends_a_window(t: &Test) {
    let mut target = t.spawn(&cmd!("verbs-edge classic unsignaled 100 10"));
    target.wait_for_output("ready");
    let other = t.spawn(&cmd!("sleep 1000"));
    let stat = cmd!("rdmatrace stat --engine probe --interval 1h --format dapl --match EP_POST_WRITE_DATA");
    let mut tracer = t.attach(stat, &[target.pid(), other.pid()]);
    let line = format!(
        " {}:{:#x}: DCNT_EP_POST_WRITE_DATA = 6400 \n",
        fs::read_to_string("/proc/sys/kernel/hostname").unwrap().trim(),
        target.pid()
    );
    target.tell("go");
    target.wait().success();
    tracer.process.signal(Signal::SIGUSR1);
    tracer.process.wait_for_output(&line);
    tracer.process.signal(Signal::SIGINT);
    assert_eq!(tracer.wait().0.success().stdout, line, "the second window is empty");
}

fn a_closed_pipe_ends_it_quietly(t: &Test) {
    let ended = t
        .run(&Cmd::shell("set -o pipefail; rdmatrace --interval 10ms --json report.json | head -n 1"))
        .success();
    assert_eq!(ended.stderr, "");
    assert!(fs::read_to_string(t.path("report.json")).unwrap().contains("rdmatrace-report"));
}

fn a_command_without_rdma_is_watched_and_left(t: &Test) {
    // The command would ignore the signal, so it is for the tracer alone.
    let stat = cmd!("env --ignore-signal=TERM rdmatrace stat --engine passive --interval 20ms");
    let mut tracer = t.launch(stat, &cmd!("sleep 1000"));
    tracer.process.wait_for_output("uses no RDMA so far");
    tracer.process.signal(Signal::SIGTERM);
    let (ended, report) = tracer.wait();
    let pid = &report["processes"][0]["pid"];
    assert!(ended.success().stderr.contains(&format!("still running, untraced, as pid {pid}")));
    assert!(fs::exists(format!("/proc/{pid}")).unwrap());
}
