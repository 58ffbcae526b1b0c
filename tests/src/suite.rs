//! The list of tests, and the program that runs those of one place.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{fs, panic};

use clap::{Parser, ValueEnum};

use crate::{ENGINES, Engine, Test};

/// Where a test runs. It is root in all of them.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Place {
    /// This machine as it is, where no RDMA device can be counted on
    Host,
    /// This machine, with the real libmlx5 over the stand-in card
    Card,
    /// The virtual machine, with Soft-RoCE on Linux 6.1
    #[value(name = "6.1")]
    Linux6_1,
    /// The same on Linux 6.12
    #[value(name = "6.12")]
    Linux6_12,
}

/// The usual sets of places.
pub mod on {
    use super::Place;

    /// The plain host.
    pub const HOST: &[Place] = &[Place::Host];
    /// The stand-in card: fast, but with no netlink and no CM.
    pub const CARD: &[Place] = &[Place::Card];
    /// Soft-RoCE on Linux 6.12 only.
    pub const NEW_KERNEL: &[Place] = &[Place::Linux6_12];
    /// Soft-RoCE on both kernels.
    pub const BOTH_KERNELS: &[Place] = &[Place::Linux6_1, Place::Linux6_12];
    /// The stand-in card and both kernels.
    pub const EVERY_DEVICE: &[Place] = &[Place::Card, Place::Linux6_1, Place::Linux6_12];
}

/// One registered test.
struct Entry {
    name: String,
    places: &'static [Place],
    /// The places in which only the long suite runs it.
    long_in: &'static [Place],
    limit: Duration,
    body: Box<dyn Fn(&Test)>,
}

/// Every test.
#[derive(Default)]
pub struct Suite {
    area: &'static str,
    entries: Vec<Entry>,
    /// Where the tests of the latest call begin.
    latest: usize,
}

/// Runs the end-to-end tests of one place. `cargo xtask e2e` sets the place up, and calls this in it.
#[derive(Parser)]
struct Arguments {
    #[arg(long)]
    on: Place,
    /// The long tests, in place of the usual ones
    #[arg(long)]
    long: bool,
    /// Only print the names
    #[arg(long)]
    list: bool,
    /// Write `ok NAME` or `FAILED NAME` here as each test ends
    #[arg(long)]
    results: Option<String>,
    /// Only the tests whose names contain one of these
    filters: Vec<String>,
}

impl Suite {
    /// Lets `register` add its tests, whose names begin with `name::`.
    pub fn area(&mut self, name: &'static str, register: fn(&mut Self)) {
        self.area = name;
        register(self);
    }

    /// Adds a test.
    pub fn test(
        &mut self,
        name: &str,
        places: &'static [Place],
        body: impl Fn(&Test) + 'static,
    ) -> &mut Self {
        let (name, limit) = (format!("{}::{name}", self.area), Duration::from_secs(300));
        self.latest = self.entries.len();
        self.entries.push(Entry { name, places, long_in: &[], limit, body: Box::new(body) });
        self
    }

    /// Adds a test for each engine that counts, named `name::ENGINE`.
    pub fn each_engine(
        &mut self,
        name: &str,
        places: &'static [Place],
        body: impl Fn(&Test, Engine) + Clone + 'static,
    ) -> &mut Self {
        let first = self.entries.len();
        for &engine in ENGINES {
            let body = body.clone();
            self.test(&format!("{name}::{engine}"), places, move |t| body(t, engine));
        }
        self.latest = first;
        self
    }

    /// Moves what was just added to the long suite, which CI does not run, and gives it this time limit.
    pub fn long(&mut self, limit: Duration) {
        for entry in &mut self.entries[self.latest..] {
            (entry.long_in, entry.limit) = (entry.places, limit);
        }
    }

    /// Spares CI half of what `each_engine` just added: the engines take turns at the two kernels, from `turn` on.
    /// The long suite has the other pairings.
    pub fn in_turns(&mut self, turn: usize) {
        for (index, entry) in self.entries[self.latest..].iter_mut().enumerate() {
            entry.long_in = std::slice::from_ref(&on::BOTH_KERNELS[(turn + index) % 2]);
        }
    }

    /// Does what the command line asks. Tests run one at a time: their programs poll busily, and some
    /// look at the whole host.
    pub fn main(mut self) -> ExitCode {
        let Arguments { on: place, long, list, results, filters } = Arguments::parse();
        self.entries.retain(|entry| {
            let is_named = filters.is_empty() || filters.iter().any(|filter| entry.name.contains(filter));
            is_named && entry.long_in.contains(&place) == long && entry.places.contains(&place)
        });
        if list {
            self.entries.iter().for_each(|entry| println!("{}", entry.name));
            return ExitCode::SUCCESS;
        }

        panic::set_hook(Box::new(|failure| println!("\n  {failure}")));
        let mut log = String::new();
        let mut all_passed = true;
        for Entry { name, limit, body, .. } in &self.entries {
            print!("test {name} ... ");
            io::stdout().flush().expect("the output is open");
            let start = Instant::now();
            let passed = Test::conduct(place, *limit, body).is_some();
            let verdict = if passed { "ok" } else { "FAILED" };
            println!("{verdict} ({:.1} s)", start.elapsed().as_secs_f64());
            all_passed &= passed;
            log += &format!("{verdict} {name}\n");
            results.iter().for_each(|path| fs::write(path, &log).expect("the results file is writable"));
        }
        if all_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}
