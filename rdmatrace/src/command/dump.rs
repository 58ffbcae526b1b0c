//! `rdmatrace dump`: one read-only look at the queues, and the verdict.

use std::io::{self, LineWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use super::cli::{LiveArgs, TargetArgs};
use super::live::Run;
use super::record;
use crate::analysis::findings::FOUND_STALLED_NS;
use crate::human::parse_time;
use crate::model::Engine;
use crate::os::stream::{stderr, stdout};
use crate::output::lines::Lines;
use crate::output::{self, Format, Pattern};
use crate::source::launch::Output;
use crate::source::sampler::Search;

const INTERVAL: Duration = Duration::from_millis(250);
/// Long enough to read the open requests of a queue that stands still, and to call it stalled.
const LOOK: Duration = Duration::from_nanos(FOUND_STALLED_NS + 300_000_000);

/// What `dump` takes.
#[derive(Debug, clap::Args)]
pub struct DumpArgs {
    #[command(flatten)]
    target: TargetArgs,
    /// Also write the look to this file, as a recording
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(short, long, requires = "output")]
    force: bool,
    /// Look for this long [default: 1.5s]
    #[arg(short, long, value_name = "TIME", value_parser = parse_time)]
    duration: Option<Duration>,
    /// How to write the report
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

/// Looks, and prints the report.
pub async fn run(args: DumpArgs) -> Result<ExitCode> {
    let (engine, duration) = (Some(Engine::Queues), args.duration.or(Some(LOOK)));
    let live = LiveArgs {
        target: args.target,
        engine,
        budget: None,
        interval: INTERVAL,
        duration,
        command: Vec::new(),
    };
    let destination = args.output.map(|path| record::claim(&path, None, args.force, &live)).transpose()?;
    let out: Box<dyn Write> = if destination.as_ref().is_some_and(|it| it.is_stdout()) {
        Box::new(stderr())
    } else {
        Box::new(stdout())
    };
    let tell = || _ = writeln!(stderr(), "rdmatrace: searching the memory of the processes for their queues");
    let mut run = Run::start_with(&live, Output::Shared, Search::Awaited(tell)).await?;
    let mut recorded = Ok(());
    match destination {
        Some(destination) => recorded = record::follow(destination, &mut run).await,
        None => while run.next().await.is_some() {},
    }
    let ending = run.finish().await?;
    let print = || -> io::Result<()> {
        if args.format.is_bare() {
            Lines::default().write_news(&mut LineWriter::new(stderr()), &ending.report)?;
        }
        output::write(out, &ending.report, args.format, &Pattern::default())
    };
    let status = super::after_output(print(), ending.status);
    recorded.and(status)
}
