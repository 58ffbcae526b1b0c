//! `rdmatrace report`: the report of a time range of one or more recordings.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};

use super::cli::{Moment, usage};
use super::live::failure_status;
use crate::analysis::{State, fleet};
use crate::human::{self, plain};
use crate::model::{Frame, Report, Severity};
use crate::output::lines::Lines;
use crate::output::perfetto::Trace;
use crate::output::{self, Format, Pattern};
use crate::recording::{self, Reader};

/// Recordings smaller than this are read too soon for a progress bar.
const LONG_BYTES: u64 = 8 << 20;

/// What `report` takes.
#[derive(Debug, clap::Args)]
pub struct ReportArgs {
    /// Recordings, or - for standard input. The files of one run are read as one; several runs are joined
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// How to write the report
    #[arg(long, value_enum, default_value_t)]
    format: Form,
    #[command(flatten)]
    pattern: Pattern,
    /// Begin at the frame nearest to this: a time since counting began (90s, 5m), or UTC (2027-01-02T03:04:05Z)
    #[arg(long, value_name = "TIME", value_parser = Moment::parse)]
    from: Option<Moment>,
    /// End at the frame nearest to this, given in the same way
    #[arg(long, value_name = "TIME", value_parser = Moment::parse)]
    to: Option<Moment>,
    /// Exit with status 3 if a finding this grave arose
    #[arg(long, value_name = "SEVERITY")]
    fail_on: Option<Severity>,
}

/// The formats of every report, and the one that needs all the frames.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Report(Format),
    Perfetto,
}

impl Default for Form {
    fn default() -> Self {
        Self::Report(Format::default())
    }
}

impl clap::ValueEnum for Form {
    fn value_variants<'a>() -> &'a [Self] {
        use Format::*;
        &[Self::Report(Text), Self::Report(Json), Self::Report(Dapl), Self::Report(Csv), Self::Perfetto]
    }

    fn to_possible_value(&self) -> Option<clap::builder::PossibleValue> {
        let help = "Counter tracks, events and findings, in Chrome's trace format";
        match self {
            Self::Report(format) => format.to_possible_value(),
            Self::Perfetto => Some(clap::builder::PossibleValue::new("perfetto").help(help)),
        }
    }
}

/// Steps through the range that `args` asks for, showing `visit` each frame in it. Gives none if no frame is.
fn read(
    reader: &mut Reader,
    args: &ReportArgs,
    bar: &ProgressBar,
    mut visit: impl FnMut(&State, &Frame) -> io::Result<()>,
) -> Result<Result<State, String>> {
    let [from_ns, to_ns] =
        [args.from, args.to].map(|end| end.map(|end| end.in_run(&reader.origin).unwrap_or(0)));
    let mut state = State::new(reader.origin.clone());
    let (mut from_ns, mut has_frames, mut is_first) = (from_ns.filter(|from_ns| *from_ns > 0), false, true);
    let start = bar.position();
    while let Some(frame) = reader.frame()? {
        // Whether the latest frame is nearer to a moment than this one. A later file has nothing before its first.
        let middle_ns = state.world.time_ns.midpoint(frame.time_ns);
        let has_passed = |moment_ns: u64| !is_first && middle_ns >= moment_ns;
        if to_ns.is_some_and(|to_ns| to_ns == 0 || has_passed(to_ns)) {
            break;
        }
        if from_ns.take_if(|from_ns| has_passed(*from_ns)).is_some() {
            state.reset();
        }
        state.step(&frame);
        if from_ns.is_none() && to_ns.is_none_or(|to_ns| !is_first || frame.time_ns <= to_ns) {
            has_frames = true;
            visit(&state, &frame)?;
        }
        is_first = false;
        bar.set_position(start + reader.bytes_read());
    }
    if has_frames {
        return Ok(Ok(state));
    }
    let began = human::utc(state.origin.started_unix_ns);
    Ok(Err(format!(
        "{:?} has no frame between --from and --to: counting began at {began}, and its frame nearest to them is at {}",
        reader.path(),
        human::moment(state.world.time_ns)
    )))
}

/// Says on standard error what the files of `reader` lack, and adds that to the health of `report`.
pub fn own_up(reader: &Reader, report: &mut Report) {
    for gap in reader.gaps() {
        let _ = writeln!(io::stderr(), "rdmatrace: {:?}: {}", reader.path(), plain(&gap.detail));
    }
    reader.own_up(&mut report.health);
}

/// Prints the report.
pub fn run(args: &ReportArgs) -> Result<ExitCode> {
    use Moment::*;
    if let (Some(SinceStart(from)), Some(SinceStart(to))) | (Some(Unix(from)), Some(Unix(to))) =
        (args.from, args.to)
        && from >= to
    {
        return Err(usage("--from must be earlier than --to"));
    }
    ensure!(args.files.iter().filter(|file| file.as_os_str() == "-").count() < 2, "give - only once");
    let readers = recording::open(&args.files)?;
    let bar = match readers.iter().map(Reader::bytes).sum() {
        Some(bytes @ LONG_BYTES..) => ProgressBar::new(bytes)
            .with_style(ProgressStyle::with_template("reading {wide_bar} {percent}%, {eta} left")?)
            .with_finish(indicatif::ProgressFinish::AndClear),
        _ => ProgressBar::hidden(),
    };
    let zero_unix_ns = readers.iter().map(|reader| reader.origin.started_unix_ns).min().unwrap_or(0);
    let begin = || Trace::begin(BufWriter::new(io::stdout()), &args.pattern, zero_unix_ns);
    let mut trace = (args.format == Form::Perfetto).then(begin).transpose()?;
    let (mut reports, is_alone) = (Vec::new(), readers.len() == 1);
    for mut reader in readers {
        let visit =
            |state: &State, frame: &Frame| trace.as_mut().map_or(Ok(()), |trace| trace.frame(state, frame));
        match read(&mut reader, args, &bar, visit)? {
            Ok(state) => {
                trace.as_mut().map(|trace| trace.end_run(&state)).transpose()?;
                let mut report = state.report();
                bar.suspend(|| {
                    if matches!(args.format, Form::Report(format) if format.is_bare()) {
                        let _ = Lines::default().write_news(&mut io::stderr(), &report);
                    }
                    own_up(&reader, &mut report);
                });
                reports.push(report);
            }
            Err(why) if is_alone => bail!(why),
            Err(why) => drop(bar.suspend(|| writeln!(io::stderr(), "rdmatrace: left out, as {why}"))),
        }
    }
    drop(bar);
    ensure!(!reports.is_empty(), "no recording has a frame between --from and --to");
    let status = reports.iter().find_map(|report| failure_status(report, args.fail_on));
    let printed = match (args.format, trace) {
        (Form::Report(format), _) => write(reports, is_alone, format, &args.pattern),
        (Form::Perfetto, trace) => trace.map_or(Ok(()), Trace::end),
    };
    super::after_output(printed, status.unwrap_or(0).into())
}

fn write(reports: Vec<Report>, is_alone: bool, format: Format, pattern: &Pattern) -> io::Result<()> {
    if !is_alone && matches!((format, &pattern.text), (Format::Json, _) | (Format::Text, None)) {
        return output::write(io::stdout(), &fleet::join(reports), format, pattern);
    }
    // Lists of counters follow one another, each with its own window, and a table keeps one header.
    reports.iter().enumerate().try_for_each(|(place, report)| {
        let mut text = Vec::new();
        output::write(&mut text, report, format, pattern)?;
        let skipped = usize::from(format == Format::Csv && place > 0);
        io::stdout().write_all(text.splitn(skipped + 1, |byte| *byte == b'\n').last().unwrap_or_default())
    })
}
