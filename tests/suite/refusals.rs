//! What cannot be traced gets one sentence, with the cause and the remedy.

use rdmatrace_tests::{Cmd, Suite, Test, cmd, on};

pub fn register(suite: &mut Suite) {
    suite.test("a_wrong_pid", on::HOST, wrong_pid);
    suite.test("a_command_that_does_not_exist", on::HOST, wrong_command);
    suite.test("missing_privileges", on::HOST, missing_privileges);
    suite.test("a_kernel_that_is_too_old", on::HOST, old_kernel);
}

/// One line, which holds `cause` and then `remedy`.
#[track_caller]
fn assert_refused(t: &Test, tracer: &Cmd, status: i32, cause: &str, remedy: &str) {
    let ended = t.run(tracer);
    let message = ended.stderr.trim_end();
    assert_eq!((ended.status, ended.stdout.as_str()), (status, ""));
    assert_eq!(message.lines().count(), 1, "{message}");
    let (_, after_cause) = message.split_once(cause).expect("the message names the cause");
    assert!(after_cause.contains(remedy), "no remedy in: {message}");
}

fn wrong_pid(t: &Test) {
    // Above the greatest pid_max.
    assert_refused(t, &cmd!("rdmatrace --pid 4194305"), 1, "4194305", "pgrep");
}

/// The status is the one that a shell gives.
fn wrong_command(t: &Test) {
    assert_refused(t, &cmd!("rdmatrace -- no-such-program"), 127, "no-such-program", "full path");
}

/// The target is the user's own, so only BPF is out of reach.
fn missing_privileges(t: &Test) {
    let copy = t.path("rdmatrace");
    t.run(&Cmd::shell(&format!("install -m 755 \"$(command -v rdmatrace)\" {copy}"))).success();
    let as_nobody = cmd!("setpriv --reuid 65534 --regid 65534 --clear-groups");
    let mut target = t.spawn(&as_nobody.clone().wrapping(&Cmd::shell("echo ready; read")));
    target.wait_for_output("ready");
    assert_refused(
        t,
        &as_nobody.wrapping(&cmd!("{copy} --engine probe --pid {}", target.pid())),
        1,
        "root",
        "sudo",
    );
}

/// setarch makes uname report Linux 2.6.
fn old_kernel(t: &Test) {
    let target = t.spawn(&cmd!("cat"));
    assert_refused(
        t,
        &cmd!("setarch --uname-2.6 rdmatrace --engine probe --pid {}", target.pid()),
        1,
        "2.6.",
        "--engine passive",
    );
}
