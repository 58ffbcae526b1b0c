//! The counters as CSV: a row per object and counter, where a value that is not exact has a column of its own.

use std::io::{self, Write};

use super::{Pattern, readings};
use crate::human::plain;
use crate::model::{Certainty, Report};

const HEADER: [&str; 13] = [
    "from_s",
    "elapsed_s",
    "host",
    "pid",
    "comm",
    "device",
    "scope",
    "number",
    "id",
    "counter",
    "value",
    "at_least",
    "estimate",
];

/// Outside text, marked so that a spreadsheet does not take it for a formula.
fn text(outside: &str) -> String {
    let mark = if outside.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    mark.to_owned() + &plain(outside)
}

fn number(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// Writes the header and the rows.
pub fn write(out: &mut impl Write, report: &Report, pattern: &Pattern) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(HEADER).map_err(io_error)?;
    for object in readings::objects(report, pattern) {
        let start = [
            format!("{:.3}", report.from_s),
            format!("{:.3}", report.elapsed_s),
            text(object.host),
            number(object.process.and_then(|process| process.pid)),
            text(object.process.map_or("", |process| &process.comm)),
            text(object.device),
            object.scope.to_owned(),
            number(object.number),
            object.id.0.to_string(),
        ];
        for reading in &object.readings {
            let known = reading.value;
            let [exact, at_least, estimate] = [Certainty::Exact, Certainty::AtLeast, Certainty::Estimated]
                .map(|certainty| number(known.best().filter(|_| known.certainty == certainty)));
            let end = [text(&reading.name), exact, at_least, estimate];
            writer.write_record(start.iter().chain(&end)).map_err(io_error)?;
        }
    }
    writer.flush()
}

/// Keeps the kind of an I/O error, by which a closed pipe is known.
fn io_error(error: csv::Error) -> io::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        other => io::Error::other(format!("{other:?}")),
    }
}
