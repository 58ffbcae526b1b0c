//! The end-to-end tests: one file per area, each with a `register` function and a line in the list below.

use std::process::ExitCode;

use rdmatrace_tests::Suite;

mod fixtures;
mod generator;

fn main() -> ExitCode {
    let mut suite = Suite::default();
    suite.area("fixtures", fixtures::register);
    suite.area("generator", generator::register);
    suite.main()
}
