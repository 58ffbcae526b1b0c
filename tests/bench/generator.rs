//! The generator's message rate beside ib_write_bw's, for small writes on one QP.

use rdmatrace_tests::{Cmd, Test, cmd};

use crate::perftest;

/// The generator's name for an API, and the option that makes perftest post through it.
type Api = (&'static str, &'static str);

const APIS: [Api; 2] = [("classic", "--use_old_post_send"), ("extended", "")];
/// The signaling interval, the list length, and the messages that take about a quarter of a second.
const SETTINGS: [(u32, u32, u32); 3] = [(100, 1, 6_000_000), (1, 1, 5_000_000), (16, 16, 20_000_000)];
/// The programs take turns, so that a slow spell of the machine hits them alike.
const TURNS: usize = 7;

pub fn run(t: &Test) {
    println!(
        "Millions of 64-byte writes a second, 128 deep, in {TURNS} turns: the best of each program, and"
    );
    println!(
        "the median of the turns' ratios. Then the same ratio when the generator keeps mlx5's locks, as perftest does.\n"
    );
    println!(
        "{:9}{:>7}{:>6}{:>13}{:>11}{:>7}{:>8}",
        "API", "signal", "list", "ib_write_bw", "generator", "ratio", "locked"
    );
    for (api, option) in APIS {
        for (signal, list, messages) in SETTINGS {
            let theirs = format!("{option} -t 128 -Q {signal} -l {list} -n {messages}");
            let ours = cmd!(
                "rdmatrace-gen --ops write -s 64 -q 1 --depth 128 --api {api} --signal-every {signal} --list {list} -n {messages}"
            );
            let turn = |_| {
                let unlocked = generator(t, &ours);
                let theirs = perftest::rate(t, &theirs, |client| t.run(&client).success().stdout);
                [theirs, unlocked, generator(t, &ours.clone().env("MLX5_SINGLE_THREADED", 0))]
            };
            let turns: Vec<[f64; 3]> = (0..TURNS).map(turn).collect();
            let [theirs, ours] = [0, 1].map(|which| turns.iter().map(|turn| turn[which]).fold(0.0, f64::max));
            let [ratio, locked] = [1, 2].map(|which| {
                let mut ratios: Vec<f64> = turns.iter().map(|turn| turn[which] / turn[0]).collect();
                ratios.sort_by(f64::total_cmp);
                ratios[TURNS / 2]
            });
            println!("{api:9}{signal:>7}{list:>6}{theirs:>13.1}{ours:>11.1}{ratio:>7.2}{locked:>8.2}");
        }
    }
}

/// Its millions of messages a second, towards a second process, as perftest has it.
fn generator(t: &Test, command: &Cmd) -> f64 {
    let port = t.port();
    let listener = t.serve(&cmd!("rdmatrace-gen --listen 127.0.0.1:{port}"), port);
    let output = t.run(&command.clone().arg(format!("--connect=127.0.0.1:{port}"))).success().stdout;
    listener.wait().success();
    let (before_unit, _) = output.rsplit_once(" msg/s").expect("a total");
    before_unit.split_whitespace().last().unwrap().parse::<f64>().expect("a rate") / 1e6
}
