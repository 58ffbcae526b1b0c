//! However the tracer ends, the target runs on and the terminal is as it was.

use rdmatrace_tests::{Cmd, Crowd, Engine, Signal, Start, Suite, Test, cmd, counter, on};

pub fn register(suite: &mut Suite) {
    for start in Start::BOTH {
        for (name, signal, places) in [
            ("duration", None, on::CARD),
            ("sigint", Some(Signal::SIGINT), on::CARD),
            ("sigterm", Some(Signal::SIGTERM), on::CARD),
            ("sigkill", Some(Signal::SIGKILL), on::EVERY_DEVICE),
        ] {
            // A launched command is passed these two.
            if start == Start::Launched && matches!(signal, Some(Signal::SIGINT | Signal::SIGTERM)) {
                continue;
            }
            suite.each_engine(&format!("the_target_runs_on::{name}::{start}"), places, move |t, engine| {
                target_runs_on(t, engine, start, signal);
            });
        }
    }
    for (name, ending) in [
        ("q", Ending::Keys("q")),
        ("ctrl_c", Ending::Keys("\x03")),
        ("sigterm", Ending::Signal(Signal::SIGTERM)),
        ("sigkill", Ending::Signal(Signal::SIGKILL)),
    ] {
        suite.test(&format!("the_terminal_is_restored::{name}"), on::CARD, move |t| {
            terminal_is_restored(t, ending)
        });
    }
}

/// The tracer ends, at its `--duration` or by `signal`, while the target is in and out of probed calls.
fn target_runs_on(t: &Test, engine: Engine, start: Start, signal: Option<Signal>) {
    let duration = if signal.is_some() { "1h" } else { "1s" };
    let stat = cmd!("{} --interval 100ms --duration {duration}", engine.stat());
    let commands = ["classic", "wr"].map(|api| cmd!("verbs-edge {api} steady"));
    let Crowd { members, mut tracer } = Crowd::start(t, stat, start, &commands, |members| {
        members.iter().for_each(|member| member.wait_for_output("ready"));
    });
    members.iter().for_each(|member| member.tell("go"));
    members.iter().for_each(|member| member.wait_for_output("busy"));

    signal.into_iter().for_each(|signal| tracer.process.signal(signal));
    if signal == Some(Signal::SIGKILL) {
        assert_eq!(tracer.process.wait().status, 128 + 9);
    } else {
        let report = tracer.finish();
        // On a slow machine the duration may be over before the traffic has begun.
        for member in members.iter().filter(|_| signal.is_some()) {
            assert!(counter(&report.ia(member.pid)["totals"], "post_write").unwrap() > 0);
        }
    }
    members.iter().for_each(|member| member.tell("stop"));
    members.iter().for_each(|member| member.wait_for_success());
}

#[derive(Clone, Copy)]
enum Ending {
    Keys(&'static str),
    Signal(Signal),
}

fn terminal_is_restored(t: &Test, ending: Ending) {
    const ALTERNATE_SCREEN: [&str; 2] = ["\x1b[?1049h", "\x1b[?1049l"];
    const HIDDEN_CURSOR: [&str; 2] = ["\x1b[?25l", "\x1b[?25h"];
    let mut target = t.spawn(&cmd!("verbs-edge classic opcodes"));
    target.wait_for_output("ready");
    let terminal = t.terminal(160, 50);
    let settings = terminal.settings();
    // As for a user, a shell owns the terminal and outlives the tracer. This one mends nothing.
    let script =
        format!("(echo $BASHPID >pid; exec rdmatrace --pid {}); echo the shell is back; read", target.pid());
    let mut shell = terminal.spawn(&Cmd::shell(&script));
    for text in [ALTERNATE_SCREEN[0], t.device(), "EP", "EVD"] {
        shell.wait_for_output(text);
    }
    assert!(terminal.settings() != settings, "the dashboard reads single keys");

    match ending {
        Ending::Keys(keys) => terminal.press(keys),
        Ending::Signal(signal) => _ = t.run(&Cmd::shell(&format!("kill -{signal} $(<pid)"))).success(),
    }
    shell.wait_for_output("the shell is back");
    t.wait_for("the line settings to be restored", || terminal.settings() == settings);
    for [set, reset] in [ALTERNATE_SCREEN, HIDDEN_CURSOR] {
        t.wait_for(format_args!("{reset:?}"), || {
            let transcript = terminal.transcript();
            transcript.rfind(set) <= transcript.rfind(reset)
        });
    }
    target.wait().success();
}
