//! A launched command has what it would have had without the tracer, and ends as it would have.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rdmatrace_tests::{Cmd, ENGINES, Signal, Suite, Test, cmd, on};

pub fn register(suite: &mut Suite) {
    suite.test("a_command_inherits_what_the_tracer_did", on::HOST, inheritance);
    suite.test("a_command_gets_each_signal_once_and_is_waited_for", on::HOST, signals);
    suite.test("ctrl_z_and_fg_work_on_a_command", on::HOST, job_control);
    suite.test("a_command_gets_back_what_sudo_took", on::HOST, sudo);
    suite.test("a_command_outlives_a_failed_output_and_gives_its_status", on::HOST, failed_output);
    suite.test("a_child_that_is_not_the_commands_is_not_waited_for", on::HOST, stranger);
    suite.test("a_command_is_not_launched_after_a_signal_to_stop", on::HOST, early_signal);
}

/// Prints all that a process inherits, and whether a probe was ever hit in it.
const SELF_PORTRAIT: &str =
    "grep -E '^(Sig(Blk|Ign)|TracerPid|Umask|Uid|Gid|Groups|Seccomp|NoNewPrivs)' /proc/self/status
    cat /proc/self/limits; ls /proc/self/fd; nice; pwd; env | grep -Ev '^(_|SHLVL|SUDO_.*)=' | sort
    grep -c uprobes /proc/$$/maps";

/// The portrait of a command that `caller`, a line of bash, runs with `tracer` before it.
fn portrait(t: &Test, caller: &Cmd, setup: &str, tracer: &str) -> String {
    let (script, out) = (t.path("portrait"), t.fresh_path("out"));
    fs::write(&script, format!("exec >$1; {SELF_PORTRAIT}; true")).unwrap();
    let line = format!("{setup} {tracer} bash {script} {out}; exit $?");
    t.run(&caller.clone().wrapping(&Cmd::shell(&line))).success();
    fs::read_to_string(out).unwrap()
}

fn inheritance(t: &Test) {
    let odd = "ulimit -Sn 777; umask 027; exec 7</dev/null <&-; env --ignore-signal=HUP,CHLD,RTMIN --block-signal=USR2,TERM";
    for (setup, engine) in ["", odd].into_iter().zip(ENGINES) {
        let bare = portrait(t, &cmd!("env"), setup, "");
        assert!(bare.contains("TracerPid:\t0") && bare.ends_with("\n0\n"));
        assert_eq!(portrait(t, &cmd!("env"), setup, &format!("{} --", engine.stat())), bare);
    }
}

/// The real sudo, with a policy of the test's own in a private mount namespace.
fn sudo(t: &Test) {
    let policy = t.path("sudoers");
    fs::write(
        &policy,
        "Defaults env_reset, umask=0077, rlimit_nofile=\"500,800\"\nnobody ALL=(root) NOPASSWD: ALL\n",
    )
    .unwrap();
    fs::set_permissions(&policy, PermissionsExt::from_mode(0o440)).unwrap();
    let become_nobody = format!(
        "mount --bind {policy} /etc/sudoers; exec setpriv --reuid 65534 --regid 65534 --groups 4242,65534 \"$@\""
    );
    let caller = cmd!("unshare --mount").wrapping(&Cmd::shell(&become_nobody)).arg("bash");
    let tracer = t.run(&Cmd::shell("command -v rdmatrace")).success().stdout;
    // sudo closes the descriptors above the standard ones, which whoever runs the tests may have left open.
    let setup = "for fd in $(ls /proc/$$/fd); do ((fd < 3)) || exec {fd}>&-; done
        ulimit -Sn 777; ulimit -Hn 800; ulimit -c 0; umask 002; export PYTHONPATH=/own TMPDIR=/tmp LD_PRELOAD=libm.so.6;";
    let bare = portrait(t, &caller, setup, "");
    assert!(bare.contains("LD_PRELOAD=libm.so.6") && bare.contains("Uid:\t65534"));
    assert_eq!(
        portrait(t, &caller, setup, &format!("sudo {} stat --engine passive --", tracer.trim())),
        bare
    );
}

fn signals(t: &Test) {
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT, Signal::SIGUSR2] {
        for whom in ["", "-"] {
            let script = format!(
                "trap 'echo caught' {signal}; echo begun; until [ $go ]; do read -t 0.02 go; done; exit 42"
            );
            let tracer = cmd!("setsid env --default-signal rdmatrace stat --engine passive");
            let mut tracer = t.launch(tracer, &Cmd::shell(&script));
            tracer.process.wait_for_output("begun");
            t.run(&Cmd::shell(&format!("kill -{signal} -- {whom}{}", tracer.process.pid()))).success();
            tracer.process.wait_for_output("caught");
            // Time for a second one to come, if the tracer were to pass on what the command has had.
            std::thread::sleep(std::time::Duration::from_millis(100));
            tracer.process.tell("go");
            let (ended, _) = tracer.wait();
            assert_eq!((ended.status, ended.stdout.matches("caught").count()), (42, 1), "after {signal}");
        }
    }
}

/// Like `less`, the command handles Ctrl-Z and then stops itself.
fn job_control(t: &Test) {
    let script = t.path("pager");
    let lines = "trap 'trap - TSTP; kill -TSTP $$' TSTP; echo begun; until [ $word ]; do read -t 0.02 word; done; echo got $word";
    fs::write(&script, lines).unwrap();
    let terminal = t.terminal(160, 200);
    let _shell = terminal.spawn(&cmd!("bash --norc -i"));
    terminal.press(&format!("rdmatrace stat --format dapl -- bash {script}\n"));
    terminal.wait_to_show("begun");
    terminal.press("\x1a");
    terminal.wait_to_show("Stopped");
    terminal.press("fg; echo status $?\nplum\n");
    terminal.wait_to_show("got plum");
    terminal.wait_to_show("status 0");
}

/// A launcher that saw the tracer end would take the rank for dead.
fn failed_output(t: &Test) {
    for output in ["stat -i 10ms", "record -i 10ms -o -", "record -q -o /dev/null --json /dev/stdout"] {
        let command = "sh -c 'sleep 0.3; touch done; exit 42'";
        let script =
            format!("rdmatrace {output} -- {command} | true; echo ${{PIPESTATUS[0]}} $(ls done); rm done");
        assert_eq!(t.run(&Cmd::shell(&script)).stdout, "42 done\n", "of {output}");
    }
}

/// bash makes `cat` a child of the tracer, and `cat` ends only after that.
fn stranger(t: &Test) {
    assert_eq!(t.run(&Cmd::shell("exec > >(cat); exec rdmatrace stat -- sh -c 'exit 42'")).status, 42);
}

/// The signal is pending from the tracer's start.
fn early_signal(t: &Test) {
    let script = Cmd::shell("kill -TERM $$; exec rdmatrace stat -- touch launched");
    assert_eq!(t.run(&cmd!("env --block-signal=TERM").wrapping(&script)).status, 128 + 15);
    assert!(!fs::exists(t.path("launched")).unwrap());
}
