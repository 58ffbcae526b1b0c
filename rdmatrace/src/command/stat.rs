//! `rdmatrace stat`: a line per interval, then the final report.

use std::io::{self, LineWriter, Write};
use std::process::ExitCode;

use anyhow::Result;

use super::cli::LiveArgs;
use super::live::{Run, Step};
use crate::os::stream::{stderr, stdout};
use crate::output::lines::Lines;
use crate::output::{self, Format, Pattern};
use crate::source::launch::Output;

/// What `stat` takes.
#[derive(Debug, clap::Args)]
pub struct StatArgs {
    /// Count each line from the one before, not from the start
    #[arg(long)]
    relative: bool,
    /// How to write the report; only text has interval lines
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    pattern: Pattern,
    #[command(flatten)]
    live: LiveArgs,
}

impl From<LiveArgs> for StatArgs {
    fn from(live: LiveArgs) -> Self {
        Self { relative: false, format: Format::Text, pattern: Pattern::default(), live }
    }
}

/// Prints until the run ends.
pub async fn run(args: StatArgs) -> Result<ExitCode> {
    let mut run = Run::start(&args.live, Output::Shared).await?;
    let mut lines = Lines::new(args.relative);
    // Whatever becomes of the output, the run ends in order: it detaches, and writes the --json report.
    let followed = follow(&args, &mut run, &mut lines).await;
    let ending = if followed.is_ok() { run.finish().await } else { run.abandon().await }?;
    let printed = followed.and_then(|()| {
        if args.format == Format::Text {
            let mut out = LineWriter::new(stdout());
            lines.write_final(&mut out, &ending.report)?;
            writeln!(out)?;
        } else if args.format.is_bare() {
            lines.write_news(&mut LineWriter::new(stderr()), &ending.report)?;
        }
        output::write(stdout(), &ending.report, args.format, &args.pattern)
    });
    ending.mention_running_command();
    super::after_output(printed, ending.status)
}

async fn follow(args: &StatArgs, run: &mut Run, lines: &mut Lines) -> io::Result<()> {
    let mut begun = false;
    while let Some(step) = run.next().await {
        // One write per step keeps our lines whole among those of a launched command.
        let mut text = Vec::new();
        match step {
            Step::Frame(frame) if args.format == Format::Text && !frame.last => {
                let summary = run.state.summary();
                // The first frame comes at once, and covers no interval.
                if std::mem::replace(&mut begun, true) {
                    lines.write_interval(&mut text, &summary)?;
                }
                lines.write_news(&mut text, &summary)?;
            }
            Step::Frame(_) => {}
            Step::WindowAsked => {
                output::write(&mut text, &run.state.report(), args.format, &args.pattern)?;
                run.state.reset();
                lines.start_window();
            }
        }
        stdout().write_all(&text)?;
    }
    Ok(())
}
