//! `rdmatrace counters`: the catalogue.

use std::io;
use std::process::ExitCode;

use anyhow::Result;

use crate::output::catalogue;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

/// What `counters` takes.
#[derive(Debug, clap::Args)]
pub struct CountersArgs {
    /// How to write the list
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
}

/// Prints every counter.
pub fn run(args: &CountersArgs) -> Result<ExitCode> {
    let out = &mut io::stdout().lock();
    match args.format {
        Format::Text => catalogue::write_text(out)?,
        Format::Json => catalogue::write_json(out)?,
    }
    Ok(ExitCode::SUCCESS)
}
