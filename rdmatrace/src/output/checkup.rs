//! What `doctor` prints: a line for each check, and below a problem its remedy.

use std::io::{self, Write};

use crate::human::{plain, wrap};

const TEXT_WIDTH: usize = 82;

/// How a check came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Good,
    /// Something works only in part, or may get in the way.
    Limited,
    Failed,
}

/// The lines so far.
#[derive(Debug, Default)]
pub struct Checkup {
    lines: Vec<String>,
    verdicts: Vec<Verdict>,
}

impl Checkup {
    /// Starts a group of checks.
    pub fn section(&mut self, title: String) {
        self.lines.extend((!self.lines.is_empty()).then(String::new).into_iter().chain([plain(&title)]));
    }

    /// Adds a check.
    pub fn add(&mut self, verdict: Verdict, topic: &str, text: impl AsRef<str>) -> &mut Self {
        let sign = match verdict {
            Verdict::Good => "ok",
            Verdict::Limited => "warn",
            Verdict::Failed => "FAIL",
        };
        self.verdicts.push(verdict);
        self.labelled(&format!("{sign:5} {topic}"), text.as_ref())
    }

    /// Adds the remedy for the latest check.
    pub fn mend(&mut self, remedy: &str) -> &mut Self {
        self.labelled("", &format!("-> {remedy}"))
    }

    fn labelled(&mut self, label: &str, text: &str) -> &mut Self {
        let labels = [label].into_iter().chain(std::iter::repeat(""));
        self.lines
            .extend(labels.zip(wrap(text, TEXT_WIDTH)).map(|(label, line)| format!("  {label:15} {line}")));
        self
    }

    /// Whether any check failed.
    pub fn has_failed(&self) -> bool {
        self.verdicts.contains(&Verdict::Failed)
    }

    /// Writes every line, and a tally.
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let [good, limited, failed] = [Verdict::Good, Verdict::Limited, Verdict::Failed]
            .map(|verdict| self.verdicts.iter().filter(|it| **it == verdict).count());
        writeln!(out, "{}\n\n{good} ok, {limited} to note, {failed} failed", self.lines.join("\n"))
    }
}
