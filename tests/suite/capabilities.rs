//! The capabilities that docs/install.md lists stand in for root, and none can be left out.

use rdmatrace_tests::{Cmd, Engine, Suite, Test, assert_traffic, cmd, on};

pub fn register(suite: &mut Suite) {
    suite.each_engine("the_listed_ones_suffice_and_each_is_needed", on::CARD, suffice_and_are_needed);
}

/// The tracer runs as nobody, and its target as root.
fn suffice_and_are_needed(t: &Test, engine: Engine) {
    let files = if engine == Engine("inline") { "dac_override" } else { "dac_read_search" };
    let needed = ["bpf", "perfmon", "sys_ptrace", "checkpoint_restore", files];
    let copy = t.path("rdmatrace");
    t.run(&Cmd::shell(&format!("install -m 755 \"$(command -v rdmatrace)\" {copy}"))).success();
    let without = |left_out: &str| {
        let set = needed.iter().filter(|name| **name != left_out).map(|name| format!("+{name}"));
        let set = set.collect::<Vec<_>>().join(",");
        cmd!("setpriv --reuid 65534 --regid 65534 --clear-groups --inh-caps {set} --ambient-caps {set}")
            .wrapping(&cmd!("{copy} -v stat --engine {engine}"))
    };

    let mut target = t.spawn(&cmd!("verbs-edge classic unsignaled 100 10"));
    target.wait_for_output("ready");
    for name in needed {
        let ended = t.run(&without(name).wrapping(&cmd!("--duration 1 --pid {}", target.pid())));
        assert_eq!(ended.status, 1, "without {name}");
        assert!(ended.stderr.contains(&format!("CAP_{}", name.to_uppercase())), "{}", ended.stderr);
    }
    let tracer = t.attach(without(""), &[target.pid()]);
    target.tell("go");
    let report = tracer.finish();
    report.assert_complete();
    assert_traffic("the IA", &report.only_ia()["totals"], &[("post_write", 100), ("post_write_bytes", 6400)]);
}
