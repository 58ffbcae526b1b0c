//! `rdmatrace gen`: RDMA traffic and faults on demand.
//!
//! Each thread is a `requester` with a `peer`: a `responder` that the same thread drives, or that `listen` drives at
//! the far end of a `wire`.

mod barrier;
mod cli;
mod clock;
mod fault;
mod host;
mod idle;
mod ledger;
mod listen;
mod meter;
mod payload;
mod peer;
mod protocol;
mod queue;
mod requester;
mod responder;
mod run;
mod stream;
mod verbs;
mod wire;
mod workload;

use std::fs::File;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, error::ErrorKind};

use crate::barrier::Barrier;
use crate::cli::Cli;
use crate::fault::Choice;
use crate::ledger::Ledger;

fn main() -> ExitCode {
    let cli = Cli::parse();
    if let Err(error) = cli.validate() {
        Cli::command().error(ErrorKind::ValueValidation, error).exit();
    }
    if let Some(Choice::List) = cli.fault {
        fault::list();
        return ExitCode::SUCCESS;
    }
    match generate(&cli) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rdmatrace gen: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn generate(cli: &Cli) -> Result<()> {
    barrier::catch_signals()?;
    // Opened first, so that a bad path costs no run. An earlier ledger is kept until there is a new one.
    let cannot_write =
        || format!("cannot write the ledger {:?}", cli.ledger.as_deref().unwrap_or("".as_ref()));
    let file = cli.ledger.as_ref().map(|path| File::options().create(true).append(true).open(path));
    let file = file.transpose().with_context(cannot_write)?;

    let fault = cli.trigger().map(|trigger| trigger.fault);
    if fault.is_some_and(|fault| fault.needs_memlock_limit()) {
        fault::limit_locked_memory()?;
    }

    let (barrier, ledger) = (Barrier::default(), Ledger::new(file.is_some()));
    barrier.hold(cli.wait_before_setup.as_deref());
    let outcome = match (cli.listen, fault) {
        _ if barrier.is_aborted() => Ok(()),
        (Some(address), _) => listen::listen(cli, address, &barrier, &ledger),
        (None, Some(fault)) if !fault.uses_device() => run::announce(cli.ready_file.as_deref(), "")
            .map(|()| fault::run_without_device(fault, cli.duration, &ledger)),
        (None, _) => run::run(cli, &barrier, &ledger),
    };
    let written = cli.ledger.as_ref().map_or(Ok(()), |path| ledger.write(File::create(path)?));
    outcome.and(written.with_context(cannot_write))
}
