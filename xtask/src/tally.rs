//! The count of checks that passed and failed.

use std::process::ExitCode;

/// Results so far.
#[derive(Default)]
pub struct Tally {
    passed: usize,
    failed: Vec<String>,
}

impl Tally {
    /// Adds one result.
    pub fn record(&mut self, name: &str, passed: bool) {
        if passed {
            self.passed += 1;
        } else {
            self.failed.push(name.to_owned());
        }
    }

    /// Prints the failures and the closing line. To have run nothing is a failure too.
    pub fn close(self) -> ExitCode {
        println!();
        self.failed.iter().for_each(|name| println!("FAILED: {name}"));
        println!("{} passed, {} failed", self.passed, self.failed.len());
        if self.failed.is_empty() && self.passed > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}
