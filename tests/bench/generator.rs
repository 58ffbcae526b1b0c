//! The generator's message rate beside ib_write_bw's, for small writes on one QP.

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use rdmatrace_tests::{Cmd, Test, cmd};

/// The signaling interval and the list length.
const SETTINGS: [(u32, u32); 3] = [(100, 1), (1, 1), (16, 16)];
const MESSAGES: u32 = 2_000_000;
/// A run that is all start-up, whose processor time is taken off.
const FEW_MESSAGES: u32 = 1600;
/// The programs take turns, so that a slow spell of the machine hits them alike.
const TURNS: usize = 5;

#[derive(Clone, Copy)]
struct Run {
    messages_per_us: f64,
    user_ns: f64,
}

pub fn run(t: &Test) {
    println!(
        "64-byte writes through ibv_wr_*, 128 deep: millions a second, and user time for each in ns, with"
    );
    println!("the card's thread. Each is the best of {TURNS} runs of {MESSAGES}.\n");
    println!(
        "{:>7}{:>6}{:>13}{:>11}{:>7}{:>13}{:>11}",
        "signal", "list", "ib_write_bw", "generator", "ratio", "ib_write_bw", "generator"
    );
    for (signal, list) in SETTINGS {
        let programs = [perftest, generator];
        let start_up = programs.map(|program| program(t, signal, list, FEW_MESSAGES).user_ns);
        let mut best = [Run { messages_per_us: 0.0, user_ns: f64::INFINITY }; 2];
        for _ in 0..TURNS {
            for ((program, start_up_ns), best) in programs.iter().zip(start_up).zip(&mut best) {
                let run = program(t, signal, list, MESSAGES);
                best.messages_per_us = best.messages_per_us.max(run.messages_per_us);
                best.user_ns = best.user_ns.min((run.user_ns - start_up_ns) / f64::from(MESSAGES));
            }
        }
        let ([theirs, ours], [their_ns, our_ns]) =
            (best.map(|run| run.messages_per_us), best.map(|run| run.user_ns));
        println!(
            "{signal:>7}{list:>6}{theirs:>13.1}{ours:>11.1}{:>7.2}{their_ns:>13.0}{our_ns:>11.0}",
            ours / theirs
        );
    }
}

fn perftest(t: &Test, signal: u32, list: u32, messages: u32) -> Run {
    let mut user_ns = 0.0;
    let messages_per_us =
        crate::perftest::rate(t, &format!("-t 128 -Q {signal} -l {list} -n {messages}"), |client| {
            let output;
            (output, user_ns) = timed(t, &client);
            output
        });
    Run { messages_per_us, user_ns }
}

fn generator(t: &Test, signal: u32, list: u32, messages: u32) -> Run {
    let options = format!("--signal-every {signal} --list {list} -n {messages}");
    let (output, user_ns) =
        timed(t, &cmd!("rdmatrace-gen --ops write -s 64 -q 1 --depth 128 --api extended {options}"));
    let (before_unit, _) = output.rsplit_once(" msg/s").expect("a total");
    let per_second: f64 = before_unit.split_whitespace().last().unwrap().parse().expect("a rate");
    Run { messages_per_us: per_second / 1e6, user_ns }
}

/// A program's output and user time.
fn timed(t: &Test, command: &Cmd) -> (String, f64) {
    let user_ns =
        || getrusage(UsageWho::RUSAGE_CHILDREN).expect("it cannot fail").user_time().num_nanoseconds();
    let before_ns = user_ns();
    let output = t.run(command).success().stdout;
    (output, (user_ns() - before_ns) as f64)
}
