//! The processor time of a launched script that makes no verbs call, beside its time alone.

use rdmatrace_tests::{Cmd, ENGINES, Test, cmd};

const RUNS: usize = 7;
/// What each script starts or sends, how many of those, and the script.
const SCRIPTS: [(&str, u32, &str); 3] = [
    ("process", 1000, "for ((n = 0; n < COUNT; n++)); do /bin/true; done"),
    (
        "thread",
        10_000,
        "python3 -c 'from threading import *\nfor _ in range(COUNT): t = Thread(); t.start(); t.join()'",
    ),
    ("signal", 100_000, "trap : USR2; for ((n = 0; n < COUNT; n++)); do kill -USR2 $$; done"),
];

pub fn run(t: &Test) {
    println!(
        "Microseconds of the script's own processor time for each, as medians of {RUNS} runs, and the ratio.\n"
    );
    let heads: String = ENGINES.iter().map(|engine| format!("{engine:>10}{:>8}", "ratio")).collect();
    println!("{:8}{:>10}{heads}", "", "alone");
    for (name, count, script) in SCRIPTS {
        let script =
            format!("TIMEFORMAT='took %3U %3S'; time {{ {}; }}", script.replace("COUNT", &count.to_string()));
        let tracers = ENGINES.iter().map(|engine| engine.stat().arg("--"));
        let commands: Vec<Cmd> =
            [cmd!("env")].into_iter().chain(tracers).map(|it| it.wrapping(&Cmd::shell(&script))).collect();
        // They take turns, so that a slow spell of the machine hits them alike.
        let runs: Vec<Vec<f64>> =
            (0..RUNS).map(|_| commands.iter().map(|command| seconds(t, command)).collect()).collect();
        let median_us = |column: usize| {
            let mut times: Vec<f64> = runs.iter().map(|run| run[column] * 1e6 / f64::from(count)).collect();
            times.sort_by(f64::total_cmp);
            times[RUNS / 2]
        };
        let cell = |column| format!("{:>10.1}{:>8.2}", median_us(column), median_us(column) / median_us(0));
        println!("{name:8}{:>10.1}{}", median_us(0), (1..commands.len()).map(cell).collect::<String>());
    }
}

fn seconds(t: &Test, command: &Cmd) -> f64 {
    let errors = t.run(command).success().stderr;
    let line = errors.lines().find_map(|line| line.strip_prefix("took ")).expect("bash has timed it");
    line.split(' ').map(|seconds| seconds.parse::<f64>().expect("it is a number")).sum()
}
