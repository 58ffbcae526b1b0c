//! The catalogue of counters, for people, for programs and for the manual.

use std::io::{self, Write};

use rdmatrace_common::catalogue::{Class, Definition, Scope, Unit, definitions};
use serde_json::json;

use super::human::wrap;

/// Each scope with its name and what it is.
const SCOPES: [(Scope, &str, &str); 5] = [
    (Scope::Ia, "ia", "IA: one process's use of one device"),
    (Scope::Ep, "ep", "EP: a queue pair"),
    (Scope::Srq, "srq", "SRQ: a shared receive queue"),
    (Scope::Evd, "evd", "EVD: a completion queue"),
    (Scope::Port, "port", "Port: shared by all users of a device"),
];

fn of(scope: Scope) -> impl Iterator<Item = &'static Definition> {
    definitions().filter(move |row| row.scope == scope)
}

fn class(row: &Definition) -> &'static str {
    match row.class {
        Class::Counter => "counter",
        Class::Level => "level",
        Class::HighWater => "high-water",
    }
}

fn unit(row: &Definition) -> &'static str {
    match row.unit {
        Unit::Count => "count",
        Unit::Bytes => "bytes",
    }
}

/// Writes every counter with its meaning.
pub fn write_text(out: &mut impl Write) -> io::Result<()> {
    for (scope, _, title) in SCOPES {
        writeln!(out, "{title}")?;
        for row in of(scope) {
            let line = format!("  {:32} {:10} {:5}  {}", row.name, class(row), unit(row), row.dapl.join(" "));
            writeln!(out, "{}", line.trim_end())?;
            let help = row.limit.map_or(row.help.to_owned(), |limit| format!("{} {limit}", row.help));
            wrap(&help, 94).iter().try_for_each(|line| writeln!(out, "      {line}"))?;
        }
        writeln!(out)?;
    }
    Ok(())
}

/// Writes an array with an object per counter.
pub fn write_json(out: &mut impl Write) -> io::Result<()> {
    let rows = SCOPES.into_iter().flat_map(|(scope, name, _)| {
        of(scope).map(move |row| {
            json!({ "name": row.name, "scope": name, "class": class(row), "unit": unit(row), "dapl": row.dapl, "help": row.help, "limit": row.limit.map(|limit| limit.to_string()) })
        })
    });
    super::json::write(out, &rows.collect::<Vec<_>>())
}
