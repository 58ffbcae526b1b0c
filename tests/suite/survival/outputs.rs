//! Outputs that block, and files that hold keys.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use rdmatrace_tests::{Cmd, Report, Signal, Suite, Test, cmd, on};

use super::{busy, descriptors, unharmed};

pub fn register(suite: &mut Suite) {
    suite.test("a_blocked_output_delays_no_signal", on::CARD, blocked);
    suite.test("a_report_file_is_private_and_destroys_nothing", on::HOST, report_file);
}

fn blocked(t: &Test) {
    let target = busy(t, "churn");
    for (command, stream) in [("stat", 1), ("record -o -", 1), ("stat -v", 2)] {
        let (pipe, ready, json) = (t.fresh_path("pipe"), t.fresh_path("ready"), t.fresh_path("json"));
        let script = format!(
            "mkfifo {pipe}; exec 7<>{pipe}; head -c 65536 /dev/zero >&7
             exec rdmatrace {command} -i 10ms --pid {} --ready-file {ready} --json {json} {stream}>{pipe}",
            target.pid()
        );
        let mut tracer = t.spawn(&Cmd::shell(&script));
        tracer.wait_until("the ready file", |_| fs::exists(&ready).unwrap());
        assert!(descriptors(tracer.pid()).concat().contains("link_id"));
        tracer.signal(Signal::SIGTERM);
        tracer.wait();
        assert_eq!(Report::read(&json).rdma_pids(), [target.pid()], "of {command}");
    }
    unharmed(target);
}

fn report_file(t: &Test) {
    let stat = |json: &str| cmd!("rdmatrace stat --duration 0 --json {json}");
    let [old, link, other_name] = ["old", "link", "other"].map(|name| t.path(name));
    fs::write(&old, "precious").unwrap();
    symlink(&old, &link).unwrap();
    fs::hard_link(&old, &other_name).unwrap();

    let refused = t.run(&stat(&link));
    assert!(refused.status == 1 && refused.stderr.contains("it is a link"));
    assert_eq!(t.run(&cmd!("rdmatrace record -d 0 --force -o {link}")).status, 1);
    let cut_short = t.run(&cmd!("prlimit --fsize=100").wrapping(&stat(&old)));
    assert_eq!((cut_short.status, fs::read_to_string(&old).unwrap().as_str()), (1, "precious"));

    t.run(&stat(&old)).success();
    Report::read(&old);
    assert_eq!(fs::metadata(&old).unwrap().mode() & 0o777, 0o600);
    assert_eq!(fs::read_to_string(&other_name).unwrap(), "precious");
    assert_eq!(t.run(&Cmd::shell("ls -A | grep -c '^.rdmatrace'")).stdout, "0\n");

    fs::create_dir(t.path("folder")).unwrap();
    for names in ["-o a.jsonl --json folder/../a.jsonl", "-o a.jsonl --rotate 1MB --json a.0001.jsonl"] {
        assert_eq!(t.run(&cmd!("rdmatrace record -d 0 {names}")).status, 2, "with {names}");
    }
}
