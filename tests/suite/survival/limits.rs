//! Beyond the limits, garbage, and what is left when the tracer is killed.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use nix::libc;
use nix::unistd::{Whence, lseek};
use rdmatrace_tests::{Engine, Place, Report, Signal, Suite, Test, cmd, counter, on};

use super::{
    INLINE, PROBE, assert_owns_up, assert_writes, descriptors, numbers_after, parked, regions, status_kb,
    trace_to_end, writes_in,
};

pub fn register(suite: &mut Suite) {
    let long = Duration::from_secs(900);
    suite.test("more_qps_than_the_inline_table_holds", on::CARD, |t| too_many_qps(t, INLINE, 16_384));
    suite.test("more_qps_than_the_maps_hold", on::CARD, |t| too_many_qps(t, PROBE, 65_536)).long(long);
    suite.test("a_list_that_is_too_long", on::NEW_KERNEL, long_list);
    suite.each_engine("control_calls_faster_than_they_are_read", on::CARD, flood);
    suite.each_engine("garbage_in_the_heap", on::CARD, |t, engine| decoys(t, engine, 3));
    suite.each_engine("garbage_in_the_heap", on::CARD, |t, engine| decoys(t, engine, 50)).long(long);
    suite.test("garbage_in_the_inline_table", on::CARD, |t| scribbles(t, 3));
    suite.test("garbage_in_the_inline_table", on::CARD, |t| scribbles(t, 50)).long(long);
    suite.each_engine("a_payload_is_not_read", on::CARD, |t, engine| {
        assert_writes(trace_to_end(t, engine, parked(t, &cmd!("verbs-odd untouched"))).1.only_ia(), 200);
    });
    suite.test("nothing_stays_in_the_kernel", &[Place::Card, Place::Linux6_1], leftovers);
}

fn too_many_qps(t: &Test, engine: Engine, limit: u64) {
    let qps = limit + 100;
    let report = t.launch(engine.stat().arg("--interval=1h"), &cmd!("verbs-loop post {qps} {qps}")).finish();
    assert_owns_up(&report, "tables-full");
    let writes = counter(&report.only_ia()["totals"], "post_write");
    assert!(writes.is_none_or(|writes| (limit..=qps).contains(&writes)), "{writes:?}");
    assert_eq!(counter(&report.only_ia()["counters"], "qp_create"), Some(qps));
}

fn long_list(t: &Test) {
    let target = parked(t, &cmd!("verbs-odd list 65537"));
    let tracers = [PROBE, INLINE].map(|engine| t.attach(engine.stat(), &[target.pid()]));
    target.wait().success();
    tracers.into_iter().for_each(|tracer| assert_owns_up(&tracer.finish(), "unread"));
}

/// The tracer stands still while the target makes 30,000 control calls.
fn flood(t: &Test, engine: Engine) {
    let target = parked(t, &cmd!("verbs-odd flood 15000"));
    let mut tracer = t.attach(engine.stat(), &[target.pid()]);
    tracer.process.signal(Signal::SIGSTOP);
    target.wait().success();
    tracer.process.signal(Signal::SIGCONT);
    assert_owns_up(&tracer.finish(), "calls-lost");
}

/// A decoy can pass for the real thing. Then the tracer refuses, or says that its counts may be wrong.
fn decoys(t: &Test, engine: Engine, seeds: u64) {
    for seed in 0..seeds {
        let target = parked(t, &cmd!("verbs-odd decoys {seed}"));
        let ready = t.fresh_path("ready");
        let mut tracer =
            t.spawn(&cmd!("{} --format json --ready-file {ready} --pid {}", engine.stat(), target.pid()));
        t.wait_for("the attach to end", || fs::exists(&ready).unwrap() || !tracer.is_running());
        target.wait().success();
        let ended = tracer.wait();
        if ended.status == 1 && engine == INLINE {
            assert!(ended.stderr.contains("the inline engine cannot trace"), "{}", ended.stderr);
            continue;
        }
        let report = Report::parse(&ended.success().stdout);
        assert!(writes_in(&report) == Some(100) || report["health"]["complete"] == false, "with seed {seed}");
    }
}

/// The offsets of the words of `table` that are in use, and of their neighbours.
fn words_in_use(table: &File, mut from: i64) -> Vec<u64> {
    let mut offsets = Vec::new();
    while let Ok(start) = lseek(table, from, Whence::SeekData) {
        from = lseek(table, start, Whence::SeekHole).unwrap();
        let mut bytes = vec![0; (from - start) as usize];
        table.read_exact_at(&mut bytes, start as u64).unwrap();
        let lines = bytes.chunks(256).zip((start as u64..).step_by(256));
        let used = lines.filter(|(line, _)| line.iter().any(|byte| *byte != 0));
        offsets.extend(used.flat_map(|(_, offset)| (offset..offset + 256).step_by(8)));
    }
    offsets
}

/// The target is stopped after some traffic, and the test writes to its table as a wild pointer would.
fn scribbles(t: &Test, seeds: u64) {
    const MOST_KB: u64 = 500_000;
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut target = parked(t, &cmd!("verbs-busy churn"));
        let mut tracer = t.attach(INLINE.stat().arg("--interval=10ms"), &[target.pid()]);
        let mut another_line = || {
            let seen = tracer.process.output.stdout().len();
            tracer.process.wait_until("another line", |output| output.stdout().len() > seen);
            let peak_kb = status_kb(tracer.process.pid(), "VmHWM:");
            assert!(peak_kb < MOST_KB, "with seed {seed} the tracer took {peak_kb} kB");
        };
        target.tell("go");
        target.wait_for_output("busy");
        (0..3).for_each(|_| another_line());
        target.signal(Signal::SIGSTOP);

        let writable = regions(target.pid()).into_iter().find(|line| line.contains(" rw-s ")).unwrap();
        let fields: Vec<&str> = writable.split(' ').collect();
        let path = format!("/proc/{}/map_files/{}", target.pid(), fields[0]);
        let table = File::options().read(true).write(true).open(path).unwrap();
        let offsets = words_in_use(&table, i64::from_str_radix(fields[2], 16).unwrap());
        for round in 0..12 {
            for _ in 0..1 << round {
                let values = [0, u64::MAX, 1 << random.u32(..64), random.u64(..8), random.u64(..)];
                let value = values[random.usize(..values.len())];
                table.write_all_at(&value.to_ne_bytes(), offsets[random.usize(..offsets.len())]).unwrap();
            }
            another_line();
        }
        target.signal(Signal::SIGKILL);
        tracer.finish();
    }
}

/// Whether the BPF object `id` exists, by the `command` that gives the id after another.
fn exists(command: u32, id: u64) -> bool {
    let mut ids = [id as u32 - 1, 0, 0];
    // SAFETY: the attributes of those commands are three integers.
    let failed = unsafe { libc::syscall(libc::SYS_bpf, command, ids.as_mut_ptr(), size_of_val(&ids)) };
    failed == 0 && u64::from(ids[1]) == id
}

fn leftovers(t: &Test) {
    const NEXT_ID: [(&str, u32); 3] = [("prog_id:", 11), ("map_id:", 12), ("link_id:", 31)];
    let target = parked(t, &cmd!("verbs-edge wr unsignaled 100 10"));
    let mut tracer = t.attach(PROBE.stat(), &[target.pid()]);
    let open = descriptors(tracer.process.pid()).concat();
    let of_kind = |(name, command)| numbers_after(&open, name).map(move |id| (command, id));
    let objects: Vec<(u32, u64)> = NEXT_ID.into_iter().flat_map(of_kind).collect();
    assert!(objects.len() > 5 && objects.iter().all(|(command, id)| exists(*command, *id)));
    // Each takes the kernel tens of milliseconds to close, however many of the 150 probes it holds.
    let links = t.run(&cmd!("ls -l /proc/{}/fd", tracer.process.pid())).success().stdout;
    assert!(t.place != Place::Linux6_1 || (1..=12).contains(&links.matches("perf_event").count()), "{links}");
    tracer.process.signal(Signal::SIGKILL);
    tracer.process.wait();
    t.wait_for("its programs, maps and links to go", || {
        !objects.iter().any(|(command, id)| exists(*command, *id))
    });

    let events = || {
        let read = |kind| fs::read_to_string(format!("/sys/kernel/tracing/{kind}_events")).unwrap();
        read("uprobe") + &read("kprobe")
    };
    assert!(t.place != Place::Linux6_1 || events().contains("rdmatrace"));
    assert_writes(trace_to_end(t, PROBE, target).1.only_ia(), 100);
    assert!(t.place != Place::Linux6_1 || events().is_empty(), "{}", events());
}
