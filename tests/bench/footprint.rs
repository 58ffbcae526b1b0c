//! What the tracer itself takes: the time to attach and to detach, processor time and memory.

use std::time::{Duration, Instant};
use std::{fs, thread};

use rdmatrace_tests::{ENGINES, Engine, QUEUES, Test, cmd};

/// The QPs, all busy, and the GiB of other memory in use beside them.
const TARGETS: [(u32, u32); 4] = [(10, 0), (1000, 0), (10_000, 0), (10_000, 8)];
/// Long enough for every QP to have its ring, and for the first frames to have passed.
const WARM_UP: Duration = Duration::from_secs(3);
const WATCH: Duration = Duration::from_secs(10);

pub fn run(t: &Test) {
    println!(
        "`rdmatrace stat --pid` on a busy verbs-loop. Memory is its peak resident size and its kernel maps.\n"
    );
    println!(
        "{:8}{:>7}{:>10}{:>11}{:>11}{:>11}{:>8}",
        "engine", "QPs", "heap GiB", "attach ms", "detach ms", "% of core", "MB"
    );
    for engine in [ENGINES, &[QUEUES]].concat() {
        TARGETS.into_iter().for_each(|(qps, heap_gib)| measure(t, engine, qps, heap_gib));
    }
}

fn measure(t: &Test, engine: Engine, qps: u32, heap_gib: u32) {
    let mut target = t.spawn(&cmd!("verbs-loop post 1000000000000 {qps} --heap-gib {heap_gib}"));
    target.wait_for_output("ready");
    target.tell("go");
    let ready = t.fresh_path("ready");
    let began = Instant::now();
    let mut tracer = t.spawn(&engine.stat().arg("--ready-file").arg(&ready).arg("--pid").arg(target.pid()));
    tracer.wait_until("the ready file", |_| fs::exists(&ready).unwrap());
    let (attach, pid) = (began.elapsed(), tracer.pid());

    thread::sleep(WARM_UP);
    let before_ns = sum(pid, "task", "/schedstat", "");
    thread::sleep(WATCH);
    let share = (sum(pid, "task", "/schedstat", "") - before_ns) as f64 / WATCH.as_nanos() as f64;
    let bytes =
        1024 * (number(&format!("/proc/{pid}/status"), "VmHWM:") - mapped_maps_kb(pid)) + kernel_bytes(pid);

    let began = Instant::now();
    tracer.signal(rdmatrace_tests::Signal::SIGINT);
    let output = tracer.wait().success().stdout;
    let (attach_ms, detach_ms) = (attach.as_millis(), began.elapsed().as_millis());
    target.signal(rdmatrace_tests::Signal::SIGKILL);
    target.wait();
    assert!(output.contains(if engine == QUEUES {
        "the queues were read"
    } else {
        "no verbs call was missed"
    }));
    println!(
        "{engine:8}{qps:>7}{heap_gib:>10}{attach_ms:>11}{detach_ms:>11}{:>11.2}{:>8}",
        100.0 * share,
        bytes / 1_000_000
    );
}

/// The first number after `label` in the file `path`, or zero.
fn number(path: &str, label: &str) -> u64 {
    number_in(&fs::read_to_string(path).unwrap_or_default(), label)
}

fn number_in(text: &str, label: &str) -> u64 {
    text.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok()).unwrap_or(0)
}

fn entries(pid: u32, folder: &str) -> impl Iterator<Item = String> {
    fs::read_dir(format!("/proc/{pid}/{folder}"))
        .unwrap()
        .flatten()
        .map(|entry| entry.path().display().to_string())
}

fn sum(pid: u32, folder: &str, file: &str, label: &str) -> u64 {
    entries(pid, folder).map(|entry| number(&format!("{entry}{file}"), label)).sum()
}

/// The part of its resident size that is kernel maps. The ring of calls is even mapped twice.
fn mapped_maps_kb(pid: u32) -> u64 {
    let mappings = fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap();
    mappings.split("anon_inode:bpf-map").skip(1).map(|rest| number_in(rest, "Rss:")).sum()
}

/// What its programs and maps hold, each map once however many descriptors it has.
fn kernel_bytes(pid: u32) -> u64 {
    let objects = entries(pid, "fdinfo")
        .map(|info| ([number(&info, "map_id:"), number(&info, "prog_id:")], number(&info, "memlock:")));
    objects.collect::<std::collections::BTreeSet<_>>().into_iter().map(|(_, bytes)| bytes).sum()
}
