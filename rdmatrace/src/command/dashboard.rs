//! `rdmatrace` on a terminal: feeds the dashboard from a live run.

use std::io::{self, IsTerminal, LineWriter};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Instant, SystemTime};
use std::{env, mem};

use anyhow::Result;

use super::cli::{LiveArgs, TargetArgs};
use super::live::{Ending, Run, Step, failure_status, write_json};
use super::transcript::Transcript;
use crate::model::Report;
use crate::os::private_file;
use crate::os::stream::stdout;
use crate::output::text;
use crate::source::launch::Output;
use crate::tui::{Dashboard, Options, Request, keys};

/// Whether standard output is a terminal that a dashboard can be drawn on.
pub fn has_terminal() -> bool {
    io::stdout().is_terminal() && env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// Saves `report` under a new name in the working folder, and says on the dashboard how that went.
pub fn export(dashboard: &Dashboard, report: &Report) {
    let stamp = humantime::format_rfc3339_millis(SystemTime::now()).to_string().replace(['-', ':'], "");
    let path = PathBuf::from(format!("rdmatrace-{stamp}.json"));
    dashboard.remark(match private_file::replace(&path, |file| write_json(file, report)) {
        Ok(()) => format!("Saved {}", path.display()),
        Err(error) => {
            format!("Cannot save {}: {error}; start in a folder that you may write", path.display())
        }
    });
}

fn options(args: &LiveArgs) -> Options {
    let pids: Vec<String> = args.target.pids.iter().map(u32::to_string).collect();
    let (waiting, keys) = match args.command.first() {
        Some(program) => (format!("Starting {}", program.display()), &[][..]),
        None if pids.is_empty() => ("Reading the host's devices".to_owned(), keys::HOST),
        None => (format!("Attaching to pid {}", pids.join(", ")), &[][..]),
    };
    Options { waiting, keys, has_output: !args.command.is_empty() }
}

/// One sitting at the dashboard. From the host's overview it may go through several runs.
struct Sitting {
    args: LiveArgs,
    began: Instant,
    dashboard: Dashboard,
    /// The reports of the runs that were left and had findings.
    earlier: Vec<Report>,
    /// Whether the user ended it.
    quit: bool,
}

/// Shows the dashboard until the run ends or the user quits, and then leaves the findings in the terminal.
pub async fn run(args: LiveArgs) -> Result<ExitCode> {
    let dashboard = Dashboard::open(options(&args))?;
    let transcript = (!args.command.is_empty()).then(Transcript::create).transpose()?;
    let mut sitting = Sitting { args, began: Instant::now(), dashboard, earlier: Vec::new(), quit: false };
    let run = sitting.follow(transcript.as_ref()).await;
    // Whatever becomes of the terminal, the run ends in order: it detaches, and writes the --json report.
    let ending = async { run?.finish().await }.await;
    let closed = sitting.dashboard.close();
    transcript.map(Transcript::hand_over).transpose()?;
    let ending: Ending = ending?;
    ending.mention_running_command();
    closed?;
    let out = &mut LineWriter::new(stdout());
    // Whoever quits has seen the numbers. A run that ended by itself may have been too short to read.
    for report in sitting.earlier.iter().chain(sitting.quit.then_some(&ending.report)) {
        text::write_findings(out, report)?;
        text::write_health(out, report)?;
    }
    if !sitting.quit {
        text::write(out, &ending.report)?;
    }
    let found = sitting.earlier.iter().find_map(|report| failure_status(report, sitting.args.target.fail_on));
    Ok(found.map_or(ending.status, ExitCode::from))
}

impl Sitting {
    /// Feeds the dashboard, and returns the run that was shown last.
    async fn follow(&mut self, transcript: Option<&Transcript>) -> Result<Run> {
        let output = transcript.map(Transcript::writer).transpose()?.map_or(Output::Shared, Output::Detached);
        let mut run = Run::start(&self.args, output).await?;
        loop {
            let request = tokio::select! {
                step = run.next() => match step {
                    None => return Ok(run),
                    Some(Step::Frame(_)) => None,
                    Some(Step::WindowAsked) => {
                        export(&self.dashboard, &run.state.report());
                        Some(Request::Reset)
                    }
                },
                request = self.dashboard.request() => Some(request),
            };
            match request {
                None => {
                    self.dashboard.show(run.state.report());
                    if let Some(transcript) = transcript {
                        self.dashboard.set_output(transcript.tail());
                    }
                }
                Some(Request::Quit) => {
                    self.quit = true;
                    return Ok(run);
                }
                Some(Request::Reset) => {
                    run.state.reset();
                    self.dashboard.show(run.state.report());
                }
                Some(Request::Export(report)) => export(&self.dashboard, &report),
                Some(Request::Feed { action, pid }) => {
                    self.switch(&mut run, pid.filter(|_| action == keys::TRACE)).await?
                }
            }
        }
    }

    /// Replaces `run` with a trace of `pid`, or with the host's overview. If that cannot start, `run` goes on.
    async fn switch(&mut self, run: &mut Run, pid: Option<u32>) -> Result<()> {
        let duration = self.args.duration.map(|duration| duration.saturating_sub(self.began.elapsed()));
        let args = LiveArgs {
            target: TargetArgs { pids: pid.into_iter().collect(), ..self.args.target.clone() },
            engine: None,
            duration,
            ..self.args.clone()
        };
        let options =
            if pid.is_some() { Options { keys: keys::PICKED, ..options(&args) } } else { options(&args) };
        self.dashboard.remark(format!("{} ...", options.waiting));
        match Run::start(&args, Output::Shared).await {
            Ok(next) => {
                self.dashboard.start_over(options);
                let left = mem::replace(run, next).finish().await?.report;
                self.earlier
                    .extend(Some(left).filter(|report| !report.findings.is_empty() && !report.is_of_host()));
            }
            Err(error) => self.dashboard.remark(format!("{error:#}")),
        }
        Ok(())
    }
}
