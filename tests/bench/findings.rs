//! What the rules cost a frame.

use rdmatrace_tests::{Test, cmd};

pub fn run(t: &Test) {
    println!("    QPs  ms a frame                median   worst  findings");
    let timer = t.repository_path("target/release/examples/findings_cost");
    for qps in [100, 10_000] {
        print!("{}", t.run(&cmd!("{} {qps}", timer.display())).success().stdout);
    }
}
