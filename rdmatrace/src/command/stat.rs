//! `rdmatrace stat`: a line per interval, then the final report.

use std::io;
use std::process::ExitCode;

use anyhow::Result;

use super::live::Run;
use crate::cli::LiveArgs;
use crate::output;

/// What `stat` takes.
#[derive(Debug, clap::Args)]
pub struct StatArgs {
    #[command(flatten)]
    live: LiveArgs,
}

impl From<LiveArgs> for StatArgs {
    fn from(live: LiveArgs) -> Self {
        Self { live }
    }
}

/// Prints until the run ends.
pub async fn run(args: StatArgs) -> Result<ExitCode> {
    let mut run = Run::start(&args.live, None).await?;
    while run.next().await.is_some() {}
    let ending = run.finish().await?;
    output::json::write(&mut io::stdout(), &ending.report)?;
    Ok(ending.status)
}
