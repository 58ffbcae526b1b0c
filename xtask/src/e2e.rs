//! Runs the end-to-end suite in each of its places.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use clap::{Args, ValueEnum};
use xshell::{Shell, cmd};

use crate::setup::{as_root, conda, debian, pypi};
use crate::tally::Tally;
use crate::vm::{Job, Kernel};
use crate::{dist, paths};

/// The suite's names for its places. The last two are those of the kernels that the virtual machine boots.
const PLACES: [&str; 4] = ["host", "card", "6.1", "6.12"];

/// Which tests to run.
#[derive(Args, Default)]
pub struct Selection {
    /// Only in these places [default: all]
    #[arg(long, value_name = "PLACE", value_delimiter = ',', value_parser = PLACES)]
    pub on: Vec<String>,
    /// The long tests, in place of the usual ones
    #[arg(long)]
    pub long: bool,
    /// Only print the names
    #[arg(long)]
    pub list: bool,
    /// Only the tests whose names contain one of these
    pub filters: Vec<String>,
}

/// A last resort against a guest that hangs; each test has a limit of its own, which must come first.
const VM_SECONDS_PER_TEST: u64 = 400;

impl Selection {
    /// Runs them with the binaries that are in target/release. A place with no such test is not set up.
    pub fn run(&self, sh: &Shell, tally: &mut Tally) -> Result<()> {
        for place in
            PLACES.into_iter().filter(|place| self.on.is_empty() || self.on.iter().any(|on| on == place))
        {
            let (suite, listing) = (paths::release().join("e2e"), self.arguments(place));
            let names = cmd!(sh, "{suite} --list {listing...}").read()?;
            if self.list {
                names.lines().for_each(|name| println!("{place:5} {name}"));
            } else if !names.is_empty() {
                // Built here, because the tests run as root.
                if names.lines().any(|name| name.starts_with("install::from_the_")) {
                    dist::make(sh)?;
                }
                if names.lines().any(|name| name == "install::from_git") {
                    dist::install_from_git(sh)?;
                }
                let count = names.lines().count();
                println!("\n{count} end-to-end tests on {place}");
                let results = self.run_in(sh, place, count)?;
                for name in names.lines() {
                    let passed = results.lines().any(|line| line.strip_prefix("ok ") == Some(name));
                    tally.record(&format!("{name} on {place}"), passed);
                }
            }
        }
        Ok(())
    }

    fn arguments(&self, place: &str) -> Vec<String> {
        let options = ["--on", place].into_iter().chain(self.long.then_some("--long"));
        options.map(str::to_owned).chain(self.filters.iter().cloned()).collect()
    }

    /// The suite's results file. A test that did not get to its end is absent from it.
    fn run_in(&self, sh: &Shell, place: &str, count: usize) -> Result<String> {
        debian::install(sh, &[debian::PROVIDERS, debian::TESTS])?;
        let out = sh.create_temp_dir()?;
        let results = out.path().join("results");
        let mut command = harness_environment(sh)?;
        command.extend(
            ["e2e".to_owned()].into_iter().chain(self.arguments(place)).chain(["--results".to_owned()]),
        );
        if let Ok(kernel) = Kernel::from_str(place, false) {
            command.push("/run/out/results".into());
            let timeout = (!self.long).then_some(VM_SECONDS_PER_TEST * count as u64);
            let job = Job { kernel, out: Some(out.path().into()), timeout, no_terminal: true, command };
            if let Err(error) = job.run(sh) {
                eprintln!("\nxtask: {error:#}");
            }
        } else {
            let launcher = if place == "card" { on_card(sh)? } else { natively(sh)? };
            Command::from(launcher.args(command).arg(&results)).status()?;
        }
        Ok(sh.read_file(results).unwrap_or_default())
    }
}

/// The words that, put before a program, give it what the harness reads from the environment.
pub fn harness_environment(sh: &Shell) -> Result<Vec<String>> {
    let settings: [(&str, PathBuf); _] = [
        ("RDMATRACE_WORKSPACE", paths::workspace()),
        ("RDMATRACE_RDMA_CORE_65", conda::rdma_core_65(sh)?),
        ("RDMATRACE_OPEN_MPI", conda::open_mpi(sh)?),
        ("RDMATRACE_NCCL_OLD", pypi::nccl(sh, "2.27.7")?),
        ("RDMATRACE_NCCL_NEW", pypi::nccl(sh, "2.32.7")?),
    ];
    let settings = settings.map(|(name, path)| format!("{name}={}", path.display()));
    Ok(["env".to_owned()].into_iter().chain(settings).collect())
}

/// Runs its arguments as root, with target/release on PATH.
fn natively(sh: &Shell) -> Result<xshell::Cmd<'_>> {
    Ok(as_root(sh, "env")?.arg(format!("PATH={}:{}", paths::release().display(), sh.var("PATH")?)))
}

/// Likewise, where the stand-in card is the RDMA device.
pub fn on_card(sh: &Shell) -> Result<xshell::Cmd<'_>> {
    debian::install(sh, &[debian::PROVIDERS])?;
    Ok(natively(sh)?.arg("with-card"))
}
