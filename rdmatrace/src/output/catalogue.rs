//! The catalogue of counters, for people, for programs and for the manual.

use std::io::{self, Write};

use rdmatrace_common::catalogue::{Class, Counter, Definition, PortMetric, Scope, Unit, definitions};
use serde_json::json;

use crate::human::wrap;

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

/// What a counter counts, with the files that hold it and why it may stay unknown.
fn meaning(row: &Definition) -> String {
    let metric = PortMetric::named(row.name).filter(|_| row.scope == Scope::Port);
    let files = metric.map(PortMetric::files).filter(|files| *files != [row.name]);
    let files = files.map(|files| format!(" Read from {}.", files.join(" or ").replace('+', " + ")));
    let limit = row.limit.map(|limit| format!(" {limit}"));
    [row.help.to_owned()].into_iter().chain(files).chain(limit).collect()
}

/// The tables of the manual's reference page.
#[cfg(test)]
pub fn markdown() -> String {
    let mut text = String::new();
    for (scope, _, title) in SCOPES {
        text += &format!("\n## {title}\n\n| Name | Class | uDAPL | Meaning |\n|---|---|---|---|\n");
        for row in of(scope) {
            text +=
                &format!("| `{}` | {} | {} | {} |\n", row.name, class(row), row.dapl.join(" "), meaning(row));
        }
    }
    text
}

/// Writes every counter with its meaning.
pub fn write_text(out: &mut impl Write) -> io::Result<()> {
    for (scope, _, title) in SCOPES {
        writeln!(out, "{title}")?;
        for row in of(scope) {
            let line = format!("  {:32} {:10} {:5}  {}", row.name, class(row), unit(row), row.dapl.join(" "));
            writeln!(out, "{}", line.trim_end())?;
            wrap(&meaning(row), 94).iter().try_for_each(|line| writeln!(out, "      {line}"))?;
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
