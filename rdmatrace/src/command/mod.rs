//! One module per subcommand: the only code that wires the layers together.

pub mod cli;
pub mod counters;
pub mod dashboard;
pub mod doctor;
pub mod dump;
pub mod generate;
pub mod live;
pub mod record;
pub mod replay;
pub mod report;
pub mod serve;
pub mod sim;
pub mod stat;
mod transcript;

use std::io;
use std::process::ExitCode;

use anyhow::{Context, Result};

use self::cli::{Cli, Command};

/// Whether `error` only says that the reader of an output has gone. That is no failure, and changes no verdict.
pub fn has_lost_its_reader(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// `status`, unless writing the output failed.
fn after_output(printed: io::Result<()>, status: ExitCode) -> Result<ExitCode> {
    match printed.context("cannot write to standard output") {
        Err(error) if !has_lost_its_reader(&error) => Err(error),
        _ => Ok(status),
    }
}

/// Does what the command line asks.
pub async fn run(cli: Cli) -> Result<ExitCode> {
    match cli.subcommand {
        None if dashboard::has_terminal() => dashboard::run(cli.live).await,
        None => stat::run(cli.live.into()).await,
        Some(Command::Stat(args)) => stat::run(args).await,
        Some(Command::Dump(args)) => dump::run(args).await,
        Some(Command::Record(args)) => record::run(args).await,
        Some(Command::Replay(args)) => replay::run(args).await,
        Some(Command::Report(args)) => report::run(&args),
        Some(Command::Serve(args)) => serve::run(args).await,
        Some(Command::Counters(args)) => counters::run(&args),
        Some(Command::Doctor(args)) => doctor::run(&args),
        Some(Command::Gen(args)) => generate::run(&args),
        Some(Command::Sim(args)) => sim::run(&args),
    }
}
