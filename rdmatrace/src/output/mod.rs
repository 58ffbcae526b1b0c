//! Writes reports as text and as data.

pub mod catalogue;
pub mod checkup;
pub mod columns;
mod csv;
mod dapl;
mod fleet;
pub mod json;
pub mod lines;
pub mod perfetto;
pub mod prometheus;
mod readings;
pub mod table;
#[cfg(test)]
mod tests;
pub mod text;

use std::io::{self, BufWriter, Write};

use crate::model::Report;

/// The forms in which a report is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// For people: findings first, then tables
    #[default]
    Text,
    /// The whole report, as one document
    Json,
    /// The non-zero counters under their uDAPL names, as uDAPL prints them
    Dapl,
    /// A row per object and counter
    Csv,
}

impl Format {
    /// Whether it has no place for findings and gaps, which must then be told beside it.
    pub fn is_bare(self) -> bool {
        matches!(self, Self::Dapl | Self::Csv)
    }
}

/// What `--match` selects: the counters whose name, ours or uDAPL's, contains a text in any case.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Pattern {
    /// Report only the counters whose name or uDAPL name contains this, in any case
    #[arg(long = "match", value_name = "TEXT")]
    pub text: Option<String>,
}

impl Pattern {
    /// Whether the counter with this name and these uDAPL names is selected.
    fn selects(&self, name: &str, dapl: &[&str]) -> bool {
        self.text
            .as_ref()
            .map(|text| text.to_lowercase())
            .is_none_or(|text| dapl.iter().chain([&name]).any(|name| name.to_lowercase().contains(&text)))
    }
}

/// Writes `report` in `format`, with the counters that `pattern` selects.
pub fn write(out: impl Write, report: &Report, format: Format, pattern: &Pattern) -> io::Result<()> {
    let out = &mut BufWriter::new(out);
    match (format, &pattern.text) {
        (Format::Text, None) => match &report.fleet {
            Some(fleet) => fleet::write(out, report, fleet),
            None => text::write(out, report),
        },
        (Format::Text, Some(_)) => text::write_matching(out, report, pattern),
        (Format::Json, None) => json::write(out, report),
        (Format::Json, Some(_)) => json::write_matching(out, report, pattern),
        (Format::Dapl, _) => dapl::write(out, report, pattern),
        (Format::Csv, _) => csv::write(out, report, pattern),
    }?;
    out.flush()
}
