//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::command;
use crate::human::parse_time;
use crate::model::{Engine, Origin, Severity};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

/// Shows what a running RDMA verbs program is doing, and names the cause when it fails.
///
/// With no subcommand it shows the dashboard, or `stat` lines when the output is not a terminal.
#[derive(Debug, Parser)]
#[command(name = "rdmatrace", version, max_term_width = 100)]
#[command(override_usage = "rdmatrace [OPTIONS] [-- <COMMAND>...]\n       rdmatrace <SUBCOMMAND>")]
#[command(subcommand_value_name = "SUBCOMMAND", subcommand_help_heading = "Subcommands")]
pub struct Cli {
    #[command(subcommand)]
    pub subcommand: Option<Command>,
    #[command(flatten)]
    pub live: LiveArgs,
    /// Log what the tracer and its eBPF programs do, on standard error
    #[arg(short, long, global = true)]
    pub verbose: bool,
}

impl Cli {
    /// Parses `words`. Only a global option may stand before a subcommand, which would ignore any other.
    pub fn from_words(words: impl IntoIterator<Item = OsString>) -> Result<Self, clap::Error> {
        let mut command = Self::command();
        let matches = command.try_get_matches_from_mut(words)?;
        let misplaced = command.get_arguments().find(|option| {
            !option.is_global_set()
                && matches.ids().any(|id| id == option.get_id())
                && matches.value_source(option.get_id().as_str()) == Some(ValueSource::CommandLine)
        });
        if let (Some(option), Some(subcommand)) = (misplaced, matches.subcommand_name()) {
            let message =
                format!("'{option}' cannot come before the subcommand: put it after '{subcommand}'");
            return Err(command.error(ErrorKind::ArgumentConflict, message));
        }
        Self::from_arg_matches(&matches)
    }
}

/// The subcommands.
#[derive(Debug, Subcommand)]
pub enum Command {
    /// Print a line per interval, then the final report
    Stat(command::stat::StatArgs),
    /// Look once at the queues, without touching the target, and say what it waits for
    Dump(command::dump::DumpArgs),
    /// Write every frame to a file, to look at later
    Record(command::record::RecordArgs),
    /// Show the dashboard over a recording
    Replay(command::replay::ReplayArgs),
    /// Print the report of one or more recordings
    Report(command::report::ReportArgs),
    /// Serve metrics for Prometheus, and the JSON report
    Serve(command::serve::ServeArgs),
    /// List every counter, with its meaning and its uDAPL name
    Counters(command::counters::CountersArgs),
    /// Check what works on this host or for one process, and how to mend the rest
    Doctor(command::doctor::DoctorArgs),
    /// Make RDMA traffic and faults on demand
    #[command(disable_help_flag = true)]
    Gen(command::generate::GenArgs),
    /// Keep simulated ports in a folder, set by commands on standard input
    Sim(command::sim::SimArgs),
}

/// Whom a live command watches, and where its verdict goes.
#[derive(Clone, Debug, Args)]
pub struct TargetArgs {
    /// Trace this running process; may be repeated [default: every RDMA user on the host]
    #[arg(short, long = "pid", value_name = "N", value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pub pids: Vec<u32>,
    /// Write the final report to this file, as JSON
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Create this file once counting has begun
    #[arg(long, value_name = "FILE")]
    pub ready_file: Option<PathBuf>,
    /// Read ports from this folder in place of /sys
    #[arg(long, value_name = "DIR", default_value = "/sys")]
    pub sysfs_root: PathBuf,
    /// Exit with status 3 if a finding this grave arose
    #[arg(long, value_name = "SEVERITY")]
    pub fail_on: Option<Severity>,
}

/// What every live command but `dump` takes.
#[derive(Clone, Debug, Args)]
pub struct LiveArgs {
    #[command(flatten)]
    pub target: TargetArgs,
    /// How to watch the data path [default: auto with a target, else passive]
    #[arg(long)]
    pub engine: Option<Engine>,
    /// The share of a core that `auto` may take from each process, such as 0.5% [default: 2%]
    #[arg(long, value_name = "PERCENT", value_parser = parse_share)]
    pub budget: Option<f64>,
    /// The time between samples, such as 500ms, 2m or bare seconds
    #[arg(short, long, value_name = "TIME", default_value = "1s", value_parser = parse_interval)]
    pub interval: Duration,
    /// Stop after this long; the targets run on
    #[arg(short, long, value_name = "TIME", value_parser = parse_time)]
    pub duration: Option<Duration>,
    /// Launch this command and trace it, with its children, from its first request
    #[arg(last = true, value_name = "COMMAND", conflicts_with = "pids")]
    pub command: Vec<OsString>,
}

fn parse_share(text: &str) -> Result<f64, String> {
    let percent =
        text.trim().trim_end_matches('%').trim_end().parse().ok().filter(|it| (0.0..=100.0).contains(it));
    percent
        .map(|percent: f64| percent / 100.0)
        .ok_or_else(|| "give a percentage from 0 to 100, such as 2%".to_owned())
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    Some(parse_time(text)?)
        .filter(|interval| *interval >= SHORTEST_INTERVAL)
        .ok_or_else(|| format!("the shortest interval is {SHORTEST_INTERVAL:?}"))
}

/// A moment of a run, as the user gave it, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub enum Moment {
    SinceStart(u64),
    Unix(u64),
}

impl Moment {
    /// Reads a length of time, or a date and time in UTC.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let unix = || humantime::parse_rfc3339_weak(text).ok()?.duration_since(UNIX_EPOCH).ok();
        match parse_time(text) {
            Ok(time) => Some(Self::SinceStart(time.as_nanos() as u64)),
            Err(_) => unix().and_then(|time| time.as_nanos().try_into().ok()).map(Self::Unix),
        }
        .ok_or("expected a time since counting began, such as 90s or 5m, or one in UTC, such as 2027-01-02T03:04:05Z")
    }

    /// The time since `origin` began counting; none if that was later.
    pub fn in_run(self, origin: &Origin) -> Option<u64> {
        match self {
            Self::SinceStart(time_ns) => Some(time_ns),
            Self::Unix(time_ns) => time_ns.checked_sub(origin.started_unix_ns),
        }
    }
}

/// The error for a command line that clap's own rules cannot refuse. It exits with status 2.
pub fn usage(message: &str) -> anyhow::Error {
    Cli::command().error(ErrorKind::ArgumentConflict, message).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Cli, clap::Error> {
        Cli::from_words(line.split(' ').map(OsString::from))
    }

    #[test]
    fn only_a_global_option_may_come_before_a_subcommand() {
        for line in ["rdmatrace -v stat -p 1", "rdmatrace stat -v -p 1"] {
            let cli = parse(line).unwrap();
            assert!(cli.verbose && matches!(cli.subcommand, Some(Command::Stat(_))), "{line}");
        }
        assert!(parse("rdmatrace -p 1 stat").unwrap_err().to_string().contains("put it after 'stat'"));
        assert_eq!(parse("rdmatrace -v -- stat /").unwrap().live.command, ["stat", "/"]);
    }
}
