//! `rdmatrace record`: every frame into a file, then the final report.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use bytesize::ByteSize;

use super::cli::{LiveArgs, usage};
use super::live::{Run, Step};
use crate::human::plain;
use crate::os::stream::{stderr, stdout};
use crate::output::{self, Format, Pattern};
use crate::recording::{Destination, Rotation, Writer};
use crate::source::launch::Output;

/// What `record` takes.
#[derive(Debug, clap::Args)]
pub struct RecordArgs {
    /// The file to write, as JSON Lines: zstd if its name ends in .zst, and standard output for -
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Replace files that exist
    #[arg(short, long)]
    force: bool,
    /// Begin another file, which stands alone, whenever one has reached this size, such as 100MB
    #[arg(long, value_name = "SIZE")]
    rotate: Option<ByteSize>,
    /// Keep only this many of those files, the latest
    #[arg(long, value_name = "N", requires = "rotate", value_parser = clap::value_parser!(u64).range(1..))]
    keep: Option<u64>,
    /// Print no report at the end
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    live: LiveArgs,
}

/// Makes sure that a recording can be written at `path`, and that the report of `live` will not take its place.
pub fn claim(path: &Path, rotation: Option<Rotation>, force: bool, live: &LiveArgs) -> Result<Destination> {
    let destination = Destination::claim(path, rotation, force)?;
    if live.target.json.as_deref().is_some_and(|json| destination.includes(json)) {
        return Err(usage("-o and --json name the same file; give each its own"));
    }
    Ok(destination)
}

/// Records until the run ends.
pub async fn run(args: RecordArgs) -> Result<ExitCode> {
    let rotation = args.rotate.map(|size| Rotation { bytes: size.as_u64(), keep: args.keep });
    let destination = claim(&args.output, rotation, args.force, &args.live)?;
    let takes_stdout = destination.is_stdout();
    let mut run =
        Run::start(&args.live, if takes_stdout { Output::ToStandardError } else { Output::Shared }).await?;
    if !takes_stdout && !args.quiet && io::stderr().is_terminal() {
        let _ = writeln!(stderr(), "rdmatrace: recording to {:?}; Ctrl-C ends it", args.output);
    }
    // Whatever becomes of the file, the run ends in order: it detaches, and writes the --json report.
    let recorded = follow(destination, &mut run).await;
    if let Err(error) = &recorded
        && !args.live.command.is_empty()
    {
        let _ =
            writeln!(stderr(), "rdmatrace: the command runs on untraced: {}", plain(&format!("{error:#}")));
    }
    let ending = if recorded.is_ok() { run.finish().await } else { run.abandon().await }?;
    if !args.quiet {
        let out: Box<dyn Write> = if takes_stdout { Box::new(stderr()) } else { Box::new(stdout()) };
        // The recording is the result, so a report that nobody reads is no failure.
        let _ = output::write(out, &ending.report, Format::Text, &Pattern::default());
    }
    ending.mention_running_command();
    match recorded {
        Err(error) if !super::has_lost_its_reader(&error) => Err(error),
        _ => Ok(ending.status),
    }
}

/// Writes each frame of `run`.
pub async fn follow(destination: Destination, run: &mut Run) -> Result<()> {
    let mut writer = Writer::begin(destination, run.state.origin.clone())?;
    while let Some(step) = run.next().await {
        // A recording has no windows: `report --from` chooses one afterwards.
        if let Step::Frame(frame) = step {
            writer.write(&frame)?;
        }
    }
    Ok(())
}
