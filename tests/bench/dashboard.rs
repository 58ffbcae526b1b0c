//! How soon the dashboard appears and answers a key, with 10,000 busy QPs.

use std::thread;
use std::time::{Duration, Instant};

use rdmatrace_tests::{Terminal, Test, cmd};

const CONNECTIONS: u32 = 5000;
const STARTS: usize = 5;
const PRESSES: usize = 100;
/// No divisor of the interval, so that keys meet every phase of a frame.
const PAUSE: Duration = Duration::from_millis(37);

/// What is timed, the keys that lead there, and two keys that undo each other.
const CASES: [(&str, &str, [&str; 2]); 5] = [
    ("move", "3", ["j", "k"]),
    ("change view", "", ["1", "3"]),
    ("reverse a sort", "s", ["S", "S"]),
    ("type in the filter", "/", ["1", "\x7f"]),
    ("open and close the help", "\r", ["?", "?"]),
];

/// The parts of the screen that these keys change and a new frame does not.
fn answer(terminal: &Terminal) -> (Option<usize>, bool, String) {
    let screen = terminal.screen();
    let tabs_and_footer = screen.lines().nth(1).into_iter().chain(screen.lines().last()).collect();
    (screen.lines().position(|line| line.starts_with('›')), screen.contains('▲'), tabs_and_footer)
}

fn until(began: Instant, mut condition: impl FnMut() -> bool) -> Duration {
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(60), "the dashboard does not answer");
        thread::sleep(Duration::from_micros(250));
    }
    began.elapsed()
}

fn print(what: &str, mut times: Vec<Duration>) {
    times.sort_unstable();
    let [median, worst] = [times.len() / 2, times.len() - 1].map(|at| times[at].as_secs_f64() * 1e3);
    println!("{what:26}{median:8.1}{worst:8.1}");
}

pub fn run(t: &Test) {
    let ready = t.path("ready");
    let target = t.spawn(&cmd!(
        "rdmatrace-gen --qps {CONNECTIONS} --ops send --size 64 --depth 2 --rate 20000 --ready-file {ready}"
    ));
    t.wait_for("the generator", || std::fs::exists(&ready).unwrap());
    let dashboard = cmd!("rdmatrace --engine probe --pid {}", target.pid());
    println!(
        "{} QPs at 160x50; ms from the start or the key to the screen\n{:26}{:>8}{:>8}",
        2 * CONNECTIONS,
        "",
        "median",
        "worst"
    );

    let first_frame = |_| {
        let (terminal, began) = (t.terminal(160, 50), Instant::now());
        let tracer = terminal.spawn(&dashboard);
        let time = until(began, || terminal.screen().contains("q quit"));
        terminal.press("q");
        tracer.wait().success();
        time
    };
    print("first frame", (0..STARTS).map(first_frame).collect());

    let terminal = t.terminal(160, 50);
    let tracer = terminal.spawn(&dashboard);
    terminal.wait_to_show(&format!("Queue pairs ({})", 2 * CONNECTIONS));
    for (what, approach, keys) in CASES {
        terminal.press(approach);
        thread::sleep(10 * PAUSE);
        let press = |key: &&str| {
            thread::sleep(PAUSE);
            let (before, began) = (answer(&terminal), Instant::now());
            terminal.press(key);
            until(began, || answer(&terminal) != before)
        };
        print(what, keys.iter().cycle().take(PRESSES).map(press).collect());
    }
    terminal.press("q");
    tracer.wait().success();
}
