//! The benchmarks: one file per section, each with a `run` function and a line in the list below.
//!
//! They run on the stand-in card. Times differ between machines, so compare ratios within one run.

use std::process::ExitCode;
use std::time::Duration;

use rdmatrace_tests::{Place, Test};

mod bpftrace;
mod dashboard;
mod findings;
mod floor;
mod footprint;
mod generator;
mod launch;
mod loops;
mod perftest;
mod queues;
mod recording;

type Section = (&'static str, fn(&Test));

const SECTIONS: &[Section] = &[
    ("loops", loops::run),
    ("perftest", perftest::run),
    ("queues", queues::run),
    ("launch", launch::run),
    ("footprint", footprint::run),
    ("recording", recording::run),
    ("findings", findings::run),
    ("generator", generator::run),
    ("dashboard", dashboard::run),
];

fn main() -> ExitCode {
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    let names: Vec<&str> = SECTIONS.iter().map(|(name, _)| *name).collect();
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("there is no section {unknown:?}; choose from: {}", names.join(", "));
        return ExitCode::from(2);
    }
    for (name, run) in
        SECTIONS.iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|w| w == name))
    {
        println!("\n== {name}");
        if Test::conduct(Place::Card, Duration::from_secs(3600), run).is_none() {
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
