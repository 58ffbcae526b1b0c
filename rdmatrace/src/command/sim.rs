//! `rdmatrace sim`: simulated ports, set by commands.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{iter, thread};

use anyhow::{Context, Result, anyhow, ensure};

use crate::human::plain;
use crate::sim::Simulator;
use crate::sim::script::{self, Command, HELP};

/// How often a counter with a rate is written.
const TICK: Duration = Duration::from_millis(10);
const LONGEST_LINE_BYTES: u64 = 65_536;

/// What `sim` takes.
#[derive(Debug, clap::Args)]
#[command(after_help = HELP)]
pub struct SimArgs {
    /// The folder to keep the ports in, which other commands read with --sysfs-root
    dir: PathBuf,
    /// Take the commands from this file [default: standard input]
    file: Option<PathBuf>,
    /// How many nodes there are: sim0, sim1 and so on
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=128))]
    nodes: u8,
    /// How many ports each has
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=64))]
    ports: u8,
}

/// The lines of `input`, read on a thread so that rates go on while nothing is typed.
fn lines(input: impl Read + Send + 'static) -> Receiver<Result<String>> {
    let (sender, lines) = mpsc::sync_channel(0);
    let mut input = BufReader::new(input);
    let mut next = move || {
        let mut line = Vec::new();
        let length = input.by_ref().take(LONGEST_LINE_BYTES).read_until(b'\n', &mut line)? as u64;
        ensure!(
            length < LONGEST_LINE_BYTES,
            "it is longer than {LONGEST_LINE_BYTES} bytes; give a text file of commands"
        );
        Ok((length > 0).then(|| String::from_utf8_lossy(&line).into_owned()))
    };
    let send = move |text: Result<String>| match text {
        Ok(text) => text.trim_end().split('\r').try_for_each(|line| sender.send(Ok(line.to_owned()))),
        failure => sender.send(failure),
    };
    thread::spawn(move || iter::from_fn(|| next().transpose()).try_for_each(send));
    lines
}

fn tick(simulator: &Simulator) -> Duration {
    if simulator.has_rates() { TICK } else { Duration::from_secs(3600) }
}

fn pause(simulator: &mut Simulator, time: Duration) -> Result<()> {
    let begun = Instant::now();
    while let Some(left) = time.checked_sub(begun.elapsed()) {
        thread::sleep(left.min(tick(simulator)));
        simulator.advance()?;
    }
    Ok(())
}

/// Obeys commands until they end. The folder stays.
pub fn run(args: &SimArgs) -> Result<ExitCode> {
    let lines = match args.file.as_ref().filter(|path| path.as_os_str() != "-") {
        Some(path) => {
            lines(File::open(path).with_context(|| format!("cannot read the commands in {path:?}"))?)
        }
        None => lines(io::stdin()),
    };
    let mut simulator = Simulator::open(&args.dir, args.nodes, args.ports)?;
    writeln!(
        io::stderr(),
        "rdmatrace: ready; watch with `rdmatrace --sysfs-root {}`. `Help` lists the commands.",
        plain(&args.dir.to_string_lossy())
    )?;
    let mut number = 0;
    loop {
        let received = lines.recv_timeout(tick(&simulator));
        simulator.advance()?;
        let line = match received {
            Ok(line) => line.with_context(|| format!("cannot read line {} of the commands", number + 1))?,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => return Ok(ExitCode::SUCCESS),
        };
        number += 1;
        let answer = match script::parse(&line) {
            Ok(Command::Set(assignment)) => simulator.set(assignment),
            Ok(Command::Rate(assignment)) => simulator.rate(assignment),
            Ok(Command::Link { place, up }) => simulator.link(&place, up),
            Ok(Command::Help) => Ok(HELP.to_owned()),
            Ok(Command::Pause(time)) => {
                pause(&mut simulator, time.unwrap_or(Duration::MAX))?;
                continue;
            }
            Ok(Command::Nothing) => continue,
            Ok(Command::Quit) => return Ok(ExitCode::SUCCESS),
            Err(complaint) => Err(anyhow!(complaint)),
        };
        match answer {
            Ok(answer) => writeln!(io::stdout(), "{answer}")?,
            Err(error) if error.is::<io::Error>() => return Err(error),
            Err(complaint) => writeln!(io::stdout(), "# line {number}: {}", plain(&complaint.to_string()))?,
        }
    }
}
