//! An unmodified ib_write_bw, alone and under each engine.

use rdmatrace_tests::{Cmd, ENGINES, Engine, Test, cmd};

const SIZE: u32 = 64;
const MESSAGES: u32 = 500_000;
/// The watchers take turns, so that a slow spell of the machine hits them alike.
const TURNS: usize = 5;

pub fn run(t: &Test) {
    println!(
        "Millions of {SIZE}-byte writes a second, with perftest's defaults. The best of {TURNS} runs of {MESSAGES}.\n"
    );
    let watchers: Vec<Option<Engine>> =
        [None, Some(Engine("passive"))].into_iter().chain(ENGINES.iter().copied().map(Some)).collect();
    let mut best = vec![0.0_f64; watchers.len()];
    for _ in 0..TURNS {
        for (watcher, best) in watchers.iter().zip(&mut best) {
            let launch = |client: Cmd| {
                watcher.map_or(client.clone(), |engine| engine.stat().arg("--").wrapping(&client))
            };
            *best = best
                .max(rate(t, &format!("-n {MESSAGES}"), |client| t.run(&launch(client)).success().stdout));
        }
    }
    println!("{:10}{:>8}{:>8}", "engine", "rate", "ratio");
    for (watcher, rate) in watchers.iter().zip(&best) {
        println!("{:10}{rate:>8.2}{:>8.3}", watcher.map_or("none", |engine| engine.0), rate / best[0]);
    }
}

/// The millions of messages a second of ib_write_bw with `options`, whose client `run` runs for its output.
///
/// It does not search for the peak, so that it reads no clock as it posts.
pub fn rate(t: &Test, options: &str, run: impl FnOnce(Cmd) -> String) -> f64 {
    let port = t.port();
    let program = cmd!("ib_write_bw -s {SIZE} {options} --noPeak -F -p {port}");
    let server = t.serve(&program, port);
    let output = run(program.arg("127.0.0.1"));
    server.wait().success();
    let row = output
        .lines()
        .find(|line| line.trim_start().starts_with(&format!("{SIZE} ")))
        .expect("a row of results");
    row.split_whitespace().last().unwrap().parse().expect("a rate")
}
