//! `rdmatrace gen`: hands over to the generator, a program of its own so that the tracer links no RDMA library.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Result, bail};

const GENERATOR: &str = "rdmatrace-gen";

/// The generator's own arguments.
#[derive(Debug, clap::Args)]
pub struct GenArgs {
    /// See `rdmatrace gen --help`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

/// Becomes the generator that lies beside this program, or else the one on PATH.
pub fn run(args: &GenArgs) -> Result<ExitCode> {
    let beside = env::current_exe()?.with_file_name(GENERATOR);
    let program = if beside.exists() { beside } else { GENERATOR.into() };
    let error = Command::new(program).args(&args.arguments).exec();
    bail!(
        "cannot run {GENERATOR} ({error}); install it beside rdmatrace or on PATH, as the README's install command does"
    )
}
