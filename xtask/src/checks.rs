//! `cargo xtask test`: lints, unit tests and end-to-end tests.

use std::io::{BufRead, BufReader};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::e2e::Selection;
use crate::embedded::{self, OBJECTS};
use crate::setup::{conda, debian};
use crate::tally::Tally;

const DENY_WARNINGS: [&str; 3] = ["--", "-D", "warnings"];
/// The long fuzz run, and the time and the memory that it may take.
const FUZZ_ROUNDS: &str = "100000";
const FUZZ_SECONDS: &str = "1800";
const FUZZ_BYTES: &str = "4000000000";

/// Runs every check, or with `long` the long tests alone. A failure stops only what depends on it.
pub fn run(sh: &Shell, long: bool) -> Result<ExitCode> {
    debian::install(sh, &[debian::BUILD, debian::PROVIDERS, debian::VM, debian::TESTS])?;
    let mut tally = Tally::default();
    for object in OBJECTS {
        let name = format!("{} is up to date (`cargo xtask ebpf` rebuilds it)", object.file);
        tally.record(&name, object.is_fresh(sh)?);
    }
    // What is tested is then what the sources say, whatever the committed bytes are.
    tally.record("the embedded objects build", embedded::rebuild_all(sh).is_ok());
    if !long {
        lint(sh, &mut tally)?;
    }
    let is_built = workspace(sh, "build").arg("--all-targets").run().is_ok();
    tally.record("cargo build", is_built);
    if is_built {
        if !long {
            unit_tests(sh, &mut tally)?;
            let headers = workspace(sh, "test").args(["--test", "headers"]);
            let headers = headers.env("RDMATRACE_INCLUDE", conda::rdma_core_65(sh)?.join("include"));
            tally.record("the headers of rdma-core 65", headers.run().is_ok());
        } else {
            let fuzz = cmd!(
                sh,
                "timeout {FUZZ_SECONDS} prlimit --data={FUZZ_BYTES} cargo test --release --locked -p rdmatrace"
            );
            let fuzz = fuzz.arg("garbage_never_panics").env("FUZZ_ROUNDS", FUZZ_ROUNDS);
            tally.record("fuzzing the recording reader and the netlink parser", fuzz.run().is_ok());
        }
        Selection { long, ..Selection::default() }.run(sh, &mut tally)?;
    }
    Ok(tally.close())
}

/// `cargo SUBCOMMAND` on every crate that is for the host. One profile and one set of crates give one set
/// of features, so each dependency is compiled once and checked once.
fn workspace<'a>(sh: &'a Shell, subcommand: &str) -> Cmd<'a> {
    let excluded = OBJECTS.iter().flat_map(|object| ["--exclude", object.package]);
    cmd!(sh, "cargo {subcommand} --release --locked --workspace {excluded...}")
}

fn lint(sh: &Shell, tally: &mut Tally) -> Result<()> {
    let mut lints = vec![
        ("rustfmt".to_owned(), cmd!(sh, "cargo fmt --all --check")),
        ("cargo check".to_owned(), workspace(sh, "check").arg("--all-targets")),
        ("clippy".to_owned(), workspace(sh, "clippy").arg("--all-targets").args(DENY_WARNINGS)),
    ];
    for object in OBJECTS.chunk_by(|a, b| a.package == b.package).map(|of_one_crate| &of_one_crate[0]) {
        lints.push((format!("cargo check of {}", object.package), object.cargo(sh, "check")?));
        lints
            .push((format!("clippy of {}", object.package), object.cargo(sh, "clippy")?.args(DENY_WARNINGS)));
    }
    lints.into_iter().for_each(|(name, lint)| tally.record(&name, lint.run().is_ok()));
    Ok(())
}

/// Passes cargo's output on, and counts the tests in it.
fn unit_tests(sh: &Shell, tally: &mut Tally) -> Result<()> {
    let mut cargo =
        Command::from(workspace(sh, "test").arg("--no-fail-fast")).stdout(Stdio::piped()).spawn()?;
    let mut has_failure = false;
    for line in BufReader::new(cargo.stdout.take().context("cargo has no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        println!("{line}");
        if let Some((name, verdict)) = line.strip_prefix("test ").and_then(|rest| rest.rsplit_once(" ... ")) {
            tally.record(name, verdict == "ok");
            has_failure |= verdict != "ok";
        }
    }
    if !cargo.wait()?.success() && !has_failure {
        tally.record("cargo test", false);
    }
    Ok(())
}
