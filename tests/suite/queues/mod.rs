//! What the reading of a program's queues shows: under `dump`, under `--engine queues`, and beside the other engines.

mod afterwards;
mod counts;
mod jobs;

use std::fs;

use rdmatrace_tests::{Cmd, Process, Report, Suite, Test, best, cmd, counter};
use serde_json::Value;

pub fn register(suite: &mut Suite) {
    afterwards::register(suite);
    counts::register(suite);
    jobs::register(suite);
}

fn dump_command(pids: &[u32]) -> Cmd {
    pids.iter().fold(cmd!("rdmatrace dump --format json"), |dump, pid| dump.arg("--pid").arg(pid))
}

fn dump(t: &Test, pids: &[u32]) -> Report {
    Report::parse(&t.run(&dump_command(pids)).success().stdout)
}

/// The files for which a workload waits before its traffic and before its teardown.
struct Gates {
    traffic: String,
    teardown: String,
}

impl Gates {
    fn new(t: &Test) -> Self {
        Self { traffic: t.fresh_path("go"), teardown: t.fresh_path("end") }
    }

    fn options(&self) -> String {
        format!("--wait-before-traffic {} --wait-before-teardown {}", self.traffic, self.teardown)
    }

    fn open_traffic(&self) {
        fs::write(&self.traffic, "").unwrap();
    }

    fn open_teardown(&self) {
        fs::write(&self.teardown, "").unwrap();
    }
}

/// Starts the generator, and waits until it has its QPs.
fn set_up<'t>(t: &'t Test, generator: Cmd) -> Process<'t> {
    let ready = t.fresh_path("set-up");
    let mut process = t.spawn(&generator.arg("--ready-file").arg(&ready));
    process.wait_until("the ready file", |_| fs::exists(&ready).unwrap());
    process
}

/// The sum of those totals of `ia`, be they exact or not. An unknown one adds nothing.
fn total(ia: &Value, names: &str) -> u64 {
    let totals = best(ia, "totals");
    names.split(' ').map(|name| counter(&totals, name).unwrap_or(0)).sum()
}

/// Fails the test unless the total `name` of `ia` is `truth`, or is marked as a bound or an estimate and is one.
#[track_caller]
fn assert_honest(ia: &Value, name: &str, truth: u64, tolerance: f64) {
    let [exact, bound, estimate] = ["totals", "at_least", "estimates"].map(|key| ia[key][name].as_u64());
    let is_near = |value: u64| value.abs_diff(truth) as f64 <= truth as f64 * tolerance;
    assert!(
        exact.is_none_or(|it| it == truth)
            && bound.is_none_or(|it| it <= truth)
            && estimate.is_none_or(is_near),
        "{name} is {truth}, not exactly {exact:?}, at least {bound:?} or about {estimate:?}"
    );
}
