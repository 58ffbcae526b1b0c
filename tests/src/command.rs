//! Command lines as values.

use std::fmt::{self, Display};
use std::path::Path;

/// A [`Cmd`] from a format string, split at white space: `cmd!("ib_write_bw -p {port}")`.
#[macro_export]
macro_rules! cmd {
    ($($format:tt)*) => { $crate::Cmd::from_line(&format!($($format)*)) };
}

/// A program and its arguments. No shell reads them.
#[derive(Clone)]
pub struct Cmd {
    pub(crate) words: Vec<String>,
    /// The program that matters, behind any `env`.
    pub(crate) name: String,
}

impl Cmd {
    /// Splits `line` at white space.
    pub fn from_line(line: &str) -> Self {
        let words: Vec<String> = line.split_whitespace().map(str::to_owned).collect();
        let name = Path::new(&words[0]).file_name().expect("a program has a name").to_string_lossy().into();
        Self { words, name }
    }

    /// A script for bash.
    pub fn shell(script: &str) -> Self {
        Self::from_line("bash -c").arg(script)
    }

    /// Adds one argument, which may hold spaces.
    pub fn arg(mut self, word: impl Display) -> Self {
        self.words.push(word.to_string());
        self
    }

    /// Adds the words of another command, for this one to run.
    pub fn wrapping(mut self, inner: &Self) -> Self {
        self.words.extend_from_slice(&inner.words);
        self
    }

    /// Sets a variable for this program alone, even when the tracer launches it. Its pid stays the same.
    pub fn env(mut self, name: &str, value: impl Display) -> Self {
        self.words.splice(0..0, ["env".to_owned(), format!("{name}={value}")]);
        self
    }
}

/// As a shell would need it written.
impl Display for Cmd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_=./:,".contains(c);
        let quote = |word: &String| match !word.is_empty() && word.chars().all(is_plain) {
            true => word.clone(),
            false => format!("'{}'", word.replace('\'', r"'\''")),
        };
        f.write_str(&self.words.iter().map(quote).collect::<Vec<_>>().join(" "))
    }
}
