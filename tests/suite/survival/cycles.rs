//! Tracers come, go and are killed while a threaded program does all that it can to get in their way.

use std::thread;
use std::time::{Duration, Instant};

use rdmatrace_tests::{Engine, Place, Process, Signal, Suite, Test, cmd, counter, on};

use super::{
    INLINE, PROBE, assert_writes, busy, descriptors, least_writes_in, parked, proc_text, regions, status_kb,
    tally, unharmed, writes_in,
};

const RESTLESS: &str = "churn reopen fork spawn --pause 2000";
const LONG: Duration = Duration::from_secs(1800);

type Repeated = fn(&Test, Engine, u32);

pub fn register(suite: &mut Suite) {
    let repeated: [(&str, Repeated, u32); 3] = [
        ("attaching_again_and_again", attaches, 12),
        ("a_tracer_killed_at_any_moment", kills, 12),
        ("a_target_that_executes_or_exits_during_the_attach", executes, 6),
    ];
    for (name, body, times) in repeated {
        suite.each_engine(name, on::CARD, move |t, engine| body(t, engine, times));
        suite.each_engine(name, on::CARD, move |t, engine| body(t, engine, 200)).long(LONG);
    }
    suite.test("sleeping_threads_are_not_disturbed_by_the_wrapping", on::CARD, borrowed);
    suite.test("a_second_inline_tracer_is_refused_and_a_probe_counts_beside_it", on::CARD, second_tracer);
    suite.each_engine("a_filter_like_dockers", &[Place::Card, Place::Linux6_12], docker);
    suite.each_engine("a_launched_program_that_forks_and_churns", on::CARD, |t, engine| {
        launched(t, engine, "")
    });
    suite.each_engine("a_launched_program_that_blocks_all_signals", on::CARD, |t, engine| {
        launched(t, engine, "--block-signals")
    });
    suite.test("a_filter_that_would_kill_is_refused", on::CARD, deadly_filter);
}

/// Attaches, sees the target write, and leaves.
fn visit(t: &Test, engine: Engine, pid: u32) {
    t.wait_for("a write to be counted", || {
        let report = t.attach(engine.stat().arg("--duration=30ms"), &[pid]).finish();
        writes_in(&report) > Some(0)
    });
}

fn attaches(t: &Test, engine: Engine, times: u32) {
    let target = busy(t, RESTLESS);
    let pid = target.pid();
    visit(t, engine, pid);
    // The writable parts of a region grow with the slots that are used.
    let codes = || regions(pid).into_iter().filter(|line| line.contains(" r-xs ")).collect::<Vec<_>>();
    let (first_regions, first_kb, first_open) = (codes(), status_kb(pid, "VmRSS:"), descriptors(pid).len());
    assert_eq!(first_regions.is_empty(), engine != INLINE);
    (1..times).for_each(|_| visit(t, engine, pid));
    assert_eq!(codes(), first_regions);
    let last_kb = status_kb(pid, "VmRSS:");
    assert!(last_kb < first_kb + 2048, "the target grew from {first_kb} kB to {last_kb} kB");
    assert!(descriptors(pid).len() <= first_open + 4);
    unharmed(target);
}

/// A third are killed at any time up to the attach's end, and the rest just after they have seized a thread.
fn kills(t: &Test, engine: Engine, times: u32) {
    let mut random = fastrand::Rng::with_seed(1);
    let mut target = busy(t, RESTLESS);
    let began = Instant::now();
    visit(t, engine, target.pid());
    let (whole_us, ready) = (began.elapsed().as_micros() as u64, t.path("ready"));
    for time in 1..=times {
        let mut tracer =
            t.spawn(&cmd!("{} --pid {} --ready-file {ready}{time}", engine.stat(), target.pid()));
        let has_begun = || std::fs::exists(format!("{ready}{time}")).unwrap();
        let is_seized = |pid| !proc_text(pid, "status").contains("TracerPid:\t0\n");
        let is_aimed = engine == INLINE && time % 3 != 0;
        while is_aimed && !is_seized(target.pid()) && !has_begun() && tracer.is_running() {
            thread::sleep(Duration::from_micros(50));
        }
        thread::sleep(Duration::from_micros(random.u64(..if is_aimed { 2000 } else { whole_us })));
        tracer.signal(Signal::SIGKILL);
        assert_eq!(tracer.wait().status, 128 + 9);
        // Only the first attach to a process borrows a thread.
        if time % 4 == 0 || time == times {
            visit(t, engine, target.pid());
            assert!(unharmed(std::mem::replace(&mut target, busy(t, RESTLESS))) > 0);
        }
    }
}

fn executes(t: &Test, engine: Engine, times: u32) {
    let mut random = fastrand::Rng::with_seed(2);
    let mut target = busy(t, "exec spawn --pause 500");
    for _ in 0..times {
        let brief = busy(t, "spawn");
        let pids = format!("--pid {} --pid {}", target.pid(), brief.pid());
        let tracer = t.spawn(&cmd!("{} {pids} --interval 20ms --duration 150ms", engine.stat()));
        thread::sleep(Duration::from_millis(random.u64(..200)));
        unharmed(brief);
        let ended = tracer.wait();
        let came_too_late = ended.status == 1 && ended.stderr.contains("give the pid of a running")
            || ended.stderr.contains("there is no process");
        assert!(ended.status == 0 || came_too_late, "{}", ended.stderr);
        let starts = target.output.stdout().len();
        target.wait_until("another exec", |output| output.stdout().len() > starts);
    }
    unharmed(target);
}

/// With pauses this long every thread is asleep at the attach.
fn borrowed(t: &Test) {
    let targets =
        ["epoll", "nanosleep", "futex"].map(|way| busy(t, &format!("--pause 200000 --sleep {way}")));
    let pids = targets.each_ref().map(Process::pid);
    let tracer = t.attach(INLINE.stat(), &pids);
    t.wait_for("the wrappers", || pids.iter().all(|pid| !regions(*pid).is_empty()));
    tracer.interrupt().assert_complete();
    targets.into_iter().for_each(|target| _ = unharmed(target));
}

/// Lets a parked target work for a moment, and gives its count of its writes.
fn work(mut target: Process<'_>) -> u64 {
    target.tell("go");
    target.wait_for_output("busy");
    thread::sleep(Duration::from_millis(200));
    unharmed(target)
}

#[track_caller]
fn assert_inline_is_refused(t: &Test, pid: u32, reason: &str) {
    let ended = t.run(&cmd!("{} --pid {pid}", INLINE.stat()));
    assert_eq!((ended.status, ended.stderr.lines().count()), (1, 1));
    assert!(ended.stderr.contains(reason) && ended.stderr.contains("--engine probe"), "{}", ended.stderr);
}

fn second_tracer(t: &Test) {
    let target = parked(t, &cmd!("verbs-busy churn"));
    let pid = target.pid();
    let tracers = [PROBE, INLINE, PROBE].map(|engine| t.attach(engine.stat(), &[pid]));
    assert_inline_is_refused(t, pid, "another rdmatrace");
    let writes = work(target);
    for report in tracers.map(|tracer| tracer.finish()) {
        assert_writes(report.ia(pid), writes);
        report.assert_complete();
    }
}

fn docker(t: &Test, engine: Engine) {
    let target = parked(t, &cmd!("verbs-busy churn --seccomp docker"));
    let tracer = t.attach(engine.stat(), &[target.pid()]);
    let writes = work(target);
    assert_writes(tracer.finish().only_ia(), writes);
}

fn deadly_filter(t: &Test) {
    let target = busy(t, "--seccomp kill-on-memfd");
    assert_inline_is_refused(t, target.pid(), "seccomp");
    assert!(regions(target.pid()).is_empty());
    visit(t, PROBE, target.pid());
    unharmed(target);

    let launched = cmd!("verbs-busy --seccomp kill-on-memfd");
    let report = t.launch(INLINE.stat(), &launched).finish();
    assert!(report["health"]["complete"] == false && report["health"].to_string().contains("seccomp"));
    assert_eq!(counter(&report.only_ia()["totals"], "post_write"), None);
}

fn launched(t: &Test, engine: Engine, option: &str) {
    let mut tracer = t.launch(engine.stat(), &cmd!("verbs-busy --now {RESTLESS} {option}"));
    tracer.process.wait_for_output("busy");
    thread::sleep(Duration::from_millis(300));
    let (ended, report) = tracer.wait();
    let output = ended.success().stdout;
    assert!(!output.contains("EINTR"), "a sleep was interrupted");
    // Under `inline`, the child that uses its queues makes the count a lower bound.
    assert_eq!(least_writes_in(&report), Some(tally(&output)), "{}", report["health"]);
}
