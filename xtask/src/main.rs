//! `cargo xtask`: everything that building, testing and measuring rdmatrace takes.

mod checks;
mod compile;
mod demo;
mod dist;
mod e2e;
mod embedded;
mod paths;
mod picture;
mod setup;
mod tally;
mod vm;

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

use crate::compile::{GENERATOR, TEST_BED, TRACER};
use crate::setup::debian;
use crate::tally::Tally;

/// Builds, tests and measures rdmatrace. Each command first installs what it needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show the dashboard on generated traffic, in a virtual machine: no RDMA card is needed
    Demo(demo::Demo),
    /// Run the lints, the unit tests and the end-to-end tests
    Test {
        /// Run the long end-to-end tests and the fuzzing, which CI leaves out, in place of all that
        #[arg(long)]
        long: bool,
    },
    /// Measure what tracing costs, on the stand-in card
    Bench {
        /// Only these sections [default: all]
        sections: Vec<String>,
    },
    /// Build target/release/rdmatrace and rdmatrace-gen
    Build,
    /// Make a .deb, an .rpm and a tarball in target/dist
    Dist,
    /// Remake docs/dashboard.svg from a run in the virtual machine
    Picture,
    /// Rebuild the committed objects that the tracer embeds
    Ebpf,
    /// Run a command as root in an emulated machine that has Soft-RoCE and sees this one's files
    Vm(vm::Job),
    /// Run a command as root where libmlx5 finds a device: the stand-in card
    Card {
        /// The program and its arguments; target/release is on PATH
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
    /// Run end-to-end tests alone
    E2e {
        #[command(flatten)]
        selection: e2e::Selection,
        /// Use the tracer that is in target/release as it is
        #[arg(long)]
        keep_tracer: bool,
    },
}

fn run(task: Task) -> Result<ExitCode> {
    let sh = &Shell::new()?;
    sh.change_dir(paths::workspace());
    // Debian keeps modprobe and depmod off an ordinary user's PATH.
    sh.set_var("PATH", format!("{}:/usr/sbin:/sbin", sh.var("PATH")?));
    match task {
        Task::Demo(demo) => return demo.run(sh),
        Task::Test { long } => return checks::run(sh, long),
        Task::Bench { sections } => {
            compile::groups(sh, &[TRACER, TEST_BED])?;
            xshell::cmd!(sh, "cargo build --release -p rdmatrace --examples").run()?;
            debian::install(sh, &[debian::BENCH])?;
            let bench = e2e::on_card(sh)?.args(e2e::harness_environment(sh)?).arg("bench").args(sections);
            return Err(Command::from(bench).exec().into());
        }
        Task::Build => compile::groups(sh, &[TRACER, GENERATOR])?,
        Task::Dist => dist::make(sh)?,
        Task::Picture => picture::make(sh)?,
        Task::Ebpf => embedded::rebuild_all(sh)?,
        Task::Vm(job) => return job.run(sh),
        Task::Card { command } => {
            compile::groups(sh, &[TEST_BED])?;
            let mut command = Command::from(e2e::on_card(sh)?.args(command));
            return Err(command.current_dir(std::env::current_dir()?).exec().into());
        }
        Task::E2e { selection, keep_tracer } => {
            compile::groups(sh, if keep_tracer { &[TEST_BED] } else { &[TRACER, TEST_BED] })?;
            let mut tally = Tally::default();
            selection.run(sh, &mut tally)?;
            if !selection.list {
                return Ok(tally.close());
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        ExitCode::FAILURE
    })
}
