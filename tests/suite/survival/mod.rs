//! The target comes to no harm, and neither does the tracer, whatever either does. docs/safety.md has the promises.

mod crowds;
mod cycles;
mod debuggers;
mod differential;
mod endurance;
mod limits;
mod linking;
mod outputs;
mod transparency;

use std::fs;

use rdmatrace_tests::{Cmd, Engine, Process, Report, Suite, Test, assert_traffic, best, cmd, counter, list};
use serde_json::Value;

pub fn register(suite: &mut Suite) {
    cycles::register(suite);
    differential::register(suite);
    debuggers::register(suite);
    transparency::register(suite);
    outputs::register(suite);
    linking::register(suite);
    crowds::register(suite);
    limits::register(suite);
    endurance::register(suite);
}

const PROBE: Engine = Engine("probe");
const INLINE: Engine = Engine("inline");

/// Compiles a file of tests/workloads/foreign.
fn build(t: &Test, compiler: &str, source: &str, libraries: &str) -> Cmd {
    let (output, source) = (t.fresh_path("built"), t.repository_path("tests/workloads/foreign").join(source));
    let mut command = cmd!("{compiler} -o {output}").arg(source.display());
    command = libraries.split_whitespace().fold(command, Cmd::arg);
    t.run(&command).success();
    cmd!("{output}")
}

/// A program that has set up, and waits for a line of input.
fn parked<'t>(t: &'t Test, command: &Cmd) -> Process<'t> {
    let mut target = t.spawn(command);
    target.wait_for_output("ready");
    target
}

/// Attaches to a parked program, and lets it run to its end. Gives its output too.
#[track_caller]
fn trace_to_end(t: &Test, engine: Engine, target: Process<'_>) -> (String, Report) {
    let tracer = t.attach(engine.stat(), &[target.pid()]);
    (target.wait().success().stdout, tracer.finish())
}

/// `verbs-busy`, at work.
fn busy<'t>(t: &'t Test, arguments: &str) -> Process<'t> {
    let mut target = t.spawn(&cmd!("verbs-busy --now {arguments}"));
    target.wait_for_output("busy");
    target
}

/// Ends `verbs-busy`, which must have noticed nothing, and gives its own count of its writes.
#[track_caller]
fn unharmed(target: Process<'_>) -> u64 {
    let output = target.wait().success().stdout;
    assert!(!output.contains("EINTR"), "a sleep was interrupted");
    tally(&output)
}

fn tally(output: &str) -> u64 {
    let last = output.lines().rfind(|line| line.starts_with("{\"writes\"")).expect("it printed its tally");
    serde_json::from_str::<Value>(last).unwrap()["writes"].as_u64().unwrap()
}

/// The writes of all processes and IAs, if those are known.
fn writes_in(report: &Report) -> Option<u64> {
    let ias = list(&report["processes"]).iter().flat_map(|process| list(&process["ias"]));
    ias.map(|ia| counter(&ia["totals"], "post_write")).sum()
}

/// The same, where those may be only a lower bound.
fn least_writes_in(report: &Report) -> Option<u64> {
    let ias = list(&report["processes"]).iter().flat_map(|process| list(&process["ias"]));
    ias.map(|ia| counter(&best(ia, "totals"), "post_write")).sum()
}

/// `ia` has this many writes of 64 bytes, and nothing else.
#[track_caller]
fn assert_writes(ia: &Value, writes: u64) {
    assert_traffic("the IA", &ia["totals"], &[("post_write", writes), ("post_write_bytes", 64 * writes)]);
}

/// The report has exactly `writes`, or no more than that and says that it may have missed some.
#[track_caller]
fn assert_exact_or_marked(report: &Report, writes: u64) {
    let (counted, health) = (writes_in(report), &report["health"]);
    let is_marked = health["complete"] == false && least_writes_in(report) <= Some(writes);
    assert!(counted == Some(writes) || is_marked, "{counted:?} of {writes} writes: {health}");
}

/// The report is incomplete, and says that this is why.
#[track_caller]
fn assert_owns_up(report: &Report, gap: &str) {
    report.assert_gap(gap);
    assert_eq!(report["health"]["complete"], false, "in spite of {gap}");
}

fn proc_text(pid: u32, entry: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{entry}")).expect("the process is alive")
}

/// The numbers that follow `name` at the start of a line.
fn numbers_after<'a>(text: &'a str, name: &'a str) -> impl Iterator<Item = u64> + 'a {
    text.lines().filter_map(move |line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

fn status_kb(pid: u32, name: &str) -> u64 {
    numbers_after(&proc_text(pid, "status"), name).next().expect("the field exists")
}

/// What the kernel says of each descriptor of process `pid`.
fn descriptors(pid: u32) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{pid}/fdinfo")).expect("the process is alive").flatten();
    entries.filter_map(|entry| fs::read_to_string(entry.path()).ok()).collect()
}

/// The lines of `pid`'s list of mappings that are the inline engine's.
fn regions(pid: u32) -> Vec<String> {
    proc_text(pid, "maps")
        .lines()
        .filter(|line| line.contains("memfd:rdmatrace"))
        .map(str::to_owned)
        .collect()
}
