//! `rdmatrace replay`: feeds the dashboard from a recording.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};

use super::cli::{Moment, usage};
use super::dashboard::{export, has_terminal};
use super::report::own_up;
use crate::human;
use crate::model::{Report, SECOND_NS};
use crate::output::text;
use crate::recording::{self, Player};
use crate::tui::keys::Action::Feed;
use crate::tui::keys::Binding;
use crate::tui::keys::KeyCode::Char;
use crate::tui::{Dashboard, Options, Request};

/// The longest that frames are taken in without a look at the keys, and the least time between two reports.
const SLICE: Duration = Duration::from_millis(50);
const SPEEDS: std::ops::RangeInclusive<f64> = 1.0 / 64.0..=4096.0;

/// The keys of a replay.
#[rustfmt::skip]
pub const KEYS: &[Binding] = &[
    Binding::new(&[Char(' ')], "Space", Feed("pause"), "pause", "Pause or play"),
    Binding::new(&[Char('.')], ".", Feed("step"), "step", "Pause, one frame on"),
    Binding::new(&[Char(',')], ",", Feed("step back"), "", "Pause, one frame back"),
    Binding::new(&[Char(']')], "]", Feed("skip"), "seek", "10 seconds on"),
    Binding::new(&[Char('[')], "[", Feed("skip back"), "", "10 seconds back"),
    Binding::new(&[Char('}')], "}", Feed("leap"), "", "5 minutes on"),
    Binding::new(&[Char('{')], "{", Feed("leap back"), "", "5 minutes back"),
    Binding::new(&[Char('>')], ">", Feed("end"), "", "To the last frame"),
    Binding::new(&[Char('<')], "<", Feed("start"), "", "To the first frame"),
    Binding::new(&[Char('n')], "n", Feed("finding"), "", "Pause at the next new finding"),
    Binding::new(&[Char('+'), Char('=')], "+", Feed("faster"), "speed", "Twice as fast"),
    Binding::new(&[Char('-')], "-", Feed("slower"), "", "Half as fast"),
];

/// What `replay` takes.
#[derive(Debug, clap::Args)]
pub struct ReplayArgs {
    /// A recording, or the files of one rotated run
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Begin here: a time since counting began (90s, 5m), or UTC (2027-01-02T03:04:05Z)
    #[arg(long, value_name = "TIME", value_parser = Moment::parse)]
    from: Option<Moment>,
    /// How many times faster than life to play
    #[arg(long, value_name = "FACTOR", default_value = "1", value_parser = parse_speed)]
    speed: f64,
    /// Begin paused
    #[arg(long)]
    paused: bool,
}

fn parse_speed(text: &str) -> Result<f64, &'static str> {
    let speed = text.trim_end_matches('x').parse().ok();
    speed
        .filter(|speed| SPEEDS.contains(speed))
        .ok_or("expected a factor from 0.02 to 4096, such as 0.5 or 10")
}

/// Where a seek is going.
#[derive(Clone, Copy)]
enum Goal {
    /// The last frame at or before this time.
    Time(u64),
    /// The first frame with more findings than this.
    Findings(usize),
}

struct Replay {
    player: Player,
    speed: f64,
    paused: bool,
    goal: Option<Goal>,
    /// The moment of the run that playing has reached, and when it did.
    clock: (u64, Instant),
    /// The state at which the user began a window.
    window: Option<crate::analysis::State>,
}

impl Replay {
    fn time_ns(&self) -> u64 {
        self.player.state.world.time_ns
    }

    fn due_ns(&self) -> u64 {
        self.clock.0.saturating_add((self.clock.1.elapsed().as_nanos() as f64 * self.speed) as u64)
    }

    /// When there is next something to do.
    fn wake(&self) -> Option<Instant> {
        if self.goal.is_some() {
            return Some(Instant::now());
        }
        let ahead_ns = self.player.next_ns().filter(|_| !self.paused)?.saturating_sub(self.due_ns());
        Some(Instant::now() + Duration::from_nanos((ahead_ns as f64 / self.speed) as u64).max(SLICE))
    }

    /// Takes in the frames that are due, for a slice of time at most.
    fn advance(&mut self) -> Result<()> {
        let (began, goal) = (Instant::now(), self.goal.unwrap_or(Goal::Time(self.due_ns())));
        let is_short = |player: &Player| match goal {
            Goal::Time(time_ns) => player.next_ns().is_some_and(|next_ns| next_ns <= time_ns),
            Goal::Findings(known) => player.next_ns().is_some() && player.state.findings().len() <= known,
        };
        while is_short(&self.player) && began.elapsed() < SLICE {
            self.player.step()?;
        }
        // Neither a seek nor a speed that we cannot keep up leaves a debt of frames.
        if is_short(&self.player) || self.goal.take().is_some() {
            self.clock = (self.time_ns(), Instant::now());
        }
        Ok(())
    }

    fn seek(&mut self, time_ns: u64) -> Result<()> {
        self.goal = Some(Goal::Time(time_ns));
        self.player.approach(time_ns)
    }

    fn act(&mut self, action: &str) -> Result<()> {
        // Keys that come faster than a seek add up.
        let now_ns = if let Some(Goal::Time(time_ns)) = self.goal { time_ns } else { self.time_ns() };
        self.clock = (self.time_ns(), Instant::now());
        match action {
            "pause" => (self.paused, self.goal) = (!self.paused || self.goal.is_some(), None),
            "step" => {
                (self.paused, self.goal) = (true, None);
                self.player.step()?;
            }
            "step back" => {
                self.paused = true;
                self.seek(now_ns.min(self.time_ns()).saturating_sub(1))?;
            }
            "skip" => {
                self.seek(now_ns.saturating_add(10 * SECOND_NS).max(self.player.next_ns().unwrap_or(0)))?
            }
            "skip back" => self.seek(now_ns.saturating_sub(10 * SECOND_NS))?,
            "leap" => self.seek(now_ns.saturating_add(300 * SECOND_NS))?,
            "leap back" => self.seek(now_ns.saturating_sub(300 * SECOND_NS))?,
            "end" => self.seek(u64::MAX)?,
            "start" => self.seek(0)?,
            "finding" => {
                (self.paused, self.goal) = (true, Some(Goal::Findings(self.player.state.findings().len())))
            }
            "faster" => self.speed = (self.speed * 2.0).min(*SPEEDS.end()),
            "slower" => self.speed = (self.speed / 2.0).max(*SPEEDS.start()),
            _ => {}
        }
        // Most seeks are short, and end before the next key is looked at.
        if self.goal.is_some() { self.advance() } else { Ok(()) }
    }

    fn report(&mut self) -> Report {
        let state = &self.player.state;
        self.window.take_if(|start| start.world.time_ns > state.world.time_ns);
        self.window.as_ref().map_or_else(|| state.report(), |start| state.since(start).report())
    }

    fn show(&mut self, dashboard: &Dashboard) {
        let doing = match self.goal {
            Some(_) => "seeking".to_owned(),
            None if self.player.next_ns().is_none() => "end".to_owned(),
            None if self.paused => "paused".to_owned(),
            None => format!("{}x", (self.speed * 100.0).round() / 100.0),
        };
        let Player { reader, frames, .. } = &self.player;
        let percent =
            (reader.bytes_read() * 100).checked_div(reader.bytes().unwrap_or(0)).unwrap_or(0).min(100);
        let time = human::clock(self.time_ns() as f64 / 1e9);
        dashboard.set_position(format!("{time} frame {frames} {percent}% {doing}"));
        if self.goal.is_none() {
            let mut report = self.report();
            self.player.reader.own_up(&mut report.health);
            dashboard.show(report);
        }
    }

    async fn follow(&mut self, dashboard: &mut Dashboard) -> Result<()> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        loop {
            self.show(dashboard);
            let wake = self.wake();
            tokio::select! {
                biased;
                _ = interrupt.recv() => return Ok(()),
                _ = terminate.recv() => return Ok(()),
                request = dashboard.request() => match request {
                    Request::Quit => return Ok(()),
                    Request::Reset => self.window = Some(self.player.state.clone()),
                    Request::Export(report) => export(dashboard, &report),
                    Request::Feed { action, .. } => self.act(action)?,
                },
                () = sleep_until(wake.unwrap_or_else(Instant::now)), if wake.is_some() => self.advance()?,
            }
        }
    }
}

/// Shows the dashboard until the user quits, and then leaves the findings so far in the terminal.
pub async fn run(args: ReplayArgs) -> Result<ExitCode> {
    let mut readers = recording::open(&args.files)?;
    ensure!(
        readers.len() == 1,
        "these files are of {} runs; replay one, or `rdmatrace report` all",
        readers.len()
    );
    let reader = readers.remove(0);
    ensure!(reader.bytes().is_some(), "cannot seek in {:?}; save it as a file first", reader.path());
    if !has_terminal() {
        return Err(usage("replay needs a terminal; without one, use `rdmatrace report`"));
    }
    let goal = args.from.and_then(|from| from.in_run(&reader.origin)).map(Goal::Time);
    let player = Player::new(reader)?;
    let clock = (player.state.world.time_ns, Instant::now());
    let mut replay = Replay { player, speed: args.speed, paused: args.paused, goal, clock, window: None };
    let waiting = "Reading the recording".to_owned();
    let mut dashboard = Dashboard::open(Options { waiting, keys: KEYS, has_output: false })?;
    let followed = replay.follow(&mut dashboard).await;
    dashboard.close().and(followed)?;
    let (mut report, out) = (replay.report(), &mut io::stdout().lock());
    own_up(&replay.player.reader, &mut report);
    text::write_findings(out, &report)?;
    text::write_health(out, &report)?;
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_the_keys() {
        crate::fixtures::assert_page_is_current("recording.md", &crate::tui::keys::markdown(super::KEYS));
    }
}
