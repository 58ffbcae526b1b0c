//! `cargo xtask`: everything that building, testing and measuring rdmatrace takes.

mod compile;
mod embedded;
mod paths;
mod setup;
mod vm;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

/// Builds, tests and measures rdmatrace. Each command first installs what it needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build target/release/rdmatrace and rdmatrace-gen
    Build,
    /// Rebuild the committed objects that the tracer embeds
    Ebpf,
    /// Run a command as root in an emulated machine that has Soft-RoCE and sees this one's files
    Vm(vm::Job),
}

fn run(task: Task) -> Result<ExitCode> {
    let sh = &Shell::new()?;
    sh.change_dir(paths::workspace());
    // Debian keeps modprobe and depmod off an ordinary user's PATH.
    sh.set_var("PATH", format!("{}:/usr/sbin:/sbin", sh.var("PATH")?));
    match task {
        Task::Build => compile::packages(sh, compile::PRODUCT)?,
        Task::Ebpf => embedded::rebuild_all(sh)?,
        Task::Vm(job) => return job.run(sh),
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        ExitCode::FAILURE
    })
}
