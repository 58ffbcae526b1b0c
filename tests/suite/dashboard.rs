//! The real dashboard in a terminal. An emulator of another make says what is on the screen.

use std::fs;

use rdmatrace_tests::{Cmd, Report, Suite, Test, cmd, counter, on};

pub fn register(suite: &mut Suite) {
    suite.test("keys_a_resize_and_a_quit", on::CARD, keys_a_resize_and_a_quit);
    suite.test("from_the_host_to_a_fault", on::NEW_KERNEL, from_the_host_to_a_fault);
    suite.test("a_commands_output_is_shown_and_kept", on::HOST, a_commands_output_is_shown_and_kept);
    suite.test("a_failed_attach_restores_the_terminal", on::HOST, a_failed_attach_restores_the_terminal);
}

/// The files in the test's folder whose names end in `ending` and begin as the tracer's do.
fn files(t: &Test, ending: &str) -> Vec<String> {
    let names =
        fs::read_dir(t.path("")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names
        .filter(|name| name.starts_with("rdmatrace-") && name.ends_with(ending))
        .map(|name| t.path(&name))
        .collect()
}

fn keys_a_resize_and_a_quit(t: &Test) {
    let mut target = t.spawn(&cmd!(
        "rdmatrace-gen --ops write --size 4KiB --qps 1 --count 777 --ready-file ready --wait-before-traffic counting \
         --wait-before-teardown never"
    ));
    t.wait_for("the generator", || fs::exists(t.path("ready")).unwrap());
    let terminal = t.terminal(80, 24);
    let settings = terminal.settings();
    let tracer = terminal.spawn(&cmd!(
        "rdmatrace --engine probe --interval 100ms --ready-file counting --pid {}",
        target.pid()
    ));
    for text in [&format!("rdmatrace-gen pid {}  mlx5_0", target.pid()), "Queue pairs (", "No finding", "RTS"]
    {
        terminal.wait_to_show(text);
    }
    assert!(!terminal.screen().contains("PROCESS"), "80 columns have no room for what all rows share");

    terminal.resize(200, 50);
    terminal.press("3");
    // 777 times 4 KiB.
    for text in ["[3 EP]", "PROCESS", "3.04 MiB"] {
        terminal.wait_to_show(text);
    }
    for (keys, text) in [
        ("/nobody\r", "Nothing matches"),
        ("\x1b", "3.04 MiB"),
        ("\r", "Esc back"),
        ("\t", "[4 EVD]"),
        ("?", "Words"),
        (" ", "PAUSED"),
        ("e", "Saved"),
    ] {
        terminal.press(keys);
        terminal.wait_to_show(text);
    }
    assert_eq!(counter(&Report::read(&files(t, ".json")[0]).only_ia()["totals"], "post_write"), Some(777));
    terminal.press("3r");
    t.wait_for("the totals to start again", || {
        let screen = terminal.screen();
        screen.contains("reset at") && screen.contains("SENT") && !screen.contains("3.04 MiB")
    });

    terminal.press("q");
    tracer.wait().success();
    assert!(!terminal.wait_to_show("Findings: none").contains("[3 EP]"));
    assert!(terminal.settings() == settings && target.is_running());
}

fn from_the_host_to_a_fault(t: &Test) {
    let target = t.spawn(&cmd!(
        "rdmatrace-gen --rate 50 --events --fault remote-access-right --fault-after 1s --ready-file ready --wait-before-traffic go"
    ));
    t.wait_for("the generator", || fs::exists(t.path("ready")).unwrap());
    let terminal = t.terminal(80, 24);
    let tracer = terminal.spawn(&cmd!("rdmatrace --interval 500ms"));
    terminal.wait_to_show("rxe0/1");
    terminal.press(&format!("/{}\r", target.pid()));
    terminal.wait_to_show("1 match");
    terminal.press("t");
    terminal.wait_to_show(&format!("rdmatrace-gen pid {}  rxe0", target.pid()));
    fs::write(t.path("go"), "").unwrap();
    terminal.wait_to_show("ERROR  remote-access");
    terminal.press("h");
    terminal.wait_to_show("t trace");
    terminal.press("q");
    tracer.wait().success();
    t.wait_for("the finding to stay in the terminal", || {
        terminal.transcript().rsplit("\x1b[?1049l").next().unwrap().contains("ERROR remote-access")
    });
}

fn a_commands_output_is_shown_and_kept(t: &Test) {
    for quit in [false, true] {
        let terminal = t.terminal(200, 80);
        let end = t.fresh_path("end");
        let script = format!(
            "printf 'loss \\033[2J0.25\\n'; until [[ -e {end} ]]; do sleep 0.05; done; echo bye >&2; exit 7"
        );
        let dashboard = cmd!("rdmatrace --engine passive --interval 50ms --").wrapping(&Cmd::shell(&script));
        let tracer = terminal.spawn(&dashboard.env("TMPDIR", t.path("")));
        terminal.wait_to_show("9 Output");
        terminal.press("9");
        assert!(terminal.wait_to_show("loss 0.25").contains("[9 Output]"), "the command cleared the screen");
        if quit {
            terminal.press("q");
            tracer.wait().success();
            terminal.wait_to_show("still running");
            fs::write(&end, "").unwrap();
            t.wait_for("the rest of the output", || {
                fs::read_to_string(&files(t, ".out")[0]).unwrap().ends_with("bye\n")
            });
        } else {
            fs::write(&end, "").unwrap();
            assert_eq!(tracer.wait().status, 7);
            assert!(terminal.wait_to_show("Health: ").contains("0.25\nbye\n"));
            assert_eq!(files(t, ".out"), [""; 0]);
        }
    }
}

fn a_failed_attach_restores_the_terminal(t: &Test) {
    let terminal = t.terminal(100, 24);
    let settings = terminal.settings();
    assert_eq!(terminal.spawn(&cmd!("rdmatrace --engine passive --pid {}", i32::MAX)).wait().status, 1);
    assert!(!terminal.wait_to_show("there is no process").contains("Overview"));
    assert!(terminal.transcript().contains("Overview"), "the first frame comes before attaching");
    assert!(terminal.settings() == settings);
}
