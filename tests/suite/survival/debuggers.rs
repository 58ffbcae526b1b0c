//! Debuggers, sanitizers and locked memory beside the tracer.

use rdmatrace_tests::{Cmd, Engine, Process, Signal, Suite, Test, cmd, on};

use super::{INLINE, PROBE, assert_exact_or_marked, build, parked, proc_text, status_kb, writes_in};

pub fn register(suite: &mut Suite) {
    suite.each_engine("gdb_and_strace_come_and_go_in_any_order", on::CARD, any_order);
    suite.each_engine("a_command_under_gdb_strace_or_a_sanitizer", on::CARD, launched);
    suite.each_engine("locking_memory_pins_little_of_ours", on::CARD, locked);
}

/// Has each stepper make ten more writes.
fn step(steppers: &mut [Process<'_>], line: &str) {
    for stepper in steppers {
        let done = format!("step {} is done", stepper.output.stdout().lines().count());
        stepper.tell(line);
        stepper.wait_for_output(&done);
    }
}

/// In an order, a capital letter is the coming of the tracer or of the debuggers, and a small one their going.
fn any_order(t: &Test, engine: Engine) {
    let stepper = build(t, "cc", "stepper.c", "-libverbs");
    for order in ["TDtd", "TDdt", "DTtd", "DTdt"] {
        let mut targets = [(); 2].map(|()| parked(t, &stepper));
        let pids = targets.each_ref().map(Process::pid);
        let (mut tracer, mut debuggers) = (None, Vec::new());
        for (index, event) in order.char_indices() {
            match event {
                'T' if engine == INLINE && !debuggers.is_empty() => {
                    let refused = t.run(&cmd!("{} --pid {}", engine.stat(), pids[0]));
                    assert!(refused.status == 1 && refused.stderr.contains("under a debugger"));
                }
                'T' => tracer = Some((t.attach(engine.stat(), &pids), index)),
                'D' => {
                    let gdb = cmd!("gdb -nx -batch -p {} -ex continue -ex detach", pids[0]);
                    debuggers =
                        [gdb, cmd!("strace -f -p {}", pids[1])].iter().map(|it| t.spawn(it)).collect();
                    let is_traced = |pid: &u32| !proc_text(*pid, "status").contains("TracerPid:\t0\n");
                    t.wait_for("the debuggers to attach", || pids.iter().all(is_traced));
                }
                't' => {
                    if let Some((tracer, since)) = tracer.take() {
                        let report = tracer.interrupt();
                        assert_eq!(writes_in(&report), Some(2 * 10 * (index - since) as u64), "in {order}");
                        report.assert_complete();
                    }
                }
                _ => {
                    debuggers.iter_mut().for_each(|debugger| debugger.signal(Signal::SIGINT));
                    let [gdb, strace] = [(); 2].map(|()| debuggers.remove(0).wait());
                    assert!(gdb.stdout.contains("detached") && !gdb.stdout.contains("SIGTRAP"));
                    assert!(strace.stderr.contains("libresolv") && !strace.stderr.contains("SIGTRAP"));
                }
            }
            step(&mut targets, "");
        }
        targets.into_iter().for_each(|target| _ = target.wait().success());
    }
}

fn launched(t: &Test, engine: Engine) {
    let writer = build(t, "cc -g", "writer.c", "-libverbs");
    let sanitized = build(t, "cc -fsanitize=address", "writer.c", "-libverbs");
    // The stand-in card is preloaded before the sanitizer's library. The program frees nothing, so it has leaks.
    let cases: [(Cmd, &str); 3] = [
        (cmd!("gdb -nx -batch -ex run --args {writer}"), "exited normally"),
        (cmd!("strace -f {writer}"), "+++ exited with 0 +++"),
        (sanitized.env("ASAN_OPTIONS", "verify_asan_link_order=0"), "detected memory leaks"),
    ];
    for (index, (command, sign)) in cases.into_iter().enumerate() {
        let (ended, report) = t.launch(engine.stat(), &command).wait();
        assert!(ended.stdout.contains(sign) || ended.stderr.contains(sign), "no {sign:?} from {command}");
        assert_exact_or_marked(&report, 100);
        // The inline engine has to borrow a thread, which a debugger does not share.
        if engine == PROBE || index == 2 {
            report.assert_complete();
        }
    }
}

fn locked(t: &Test, engine: Engine) {
    let stepper = build(t, "cc", "stepper.c", "-libverbs");
    let mut targets = [(); 2].map(|()| parked(t, &stepper));
    let tracer = t.attach(engine.stat(), &[targets[1].pid()]);
    step(&mut targets, "");
    step(&mut targets, "lock");
    let [bare_kb, traced_kb] = targets.each_ref().map(|target| status_kb(target.pid(), "VmRSS:"));
    assert!(traced_kb < bare_kb + 6000, "it has {traced_kb} kB, and {bare_kb} kB without a tracer");
    assert_eq!(writes_in(&tracer.interrupt()), Some(20));
}
