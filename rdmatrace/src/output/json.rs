//! The report as JSON.

use std::io::{self, Write};

use serde::Serialize;

/// Writes a report as one document, indented for people to read too.
pub fn write(out: &mut impl Write, report: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, report)?;
    writeln!(out)
}
