//! The report as JSON.

use std::io::{self, Write};

use rdmatrace_common::catalogue;
use serde::Serialize;
use serde_json::Value;

use super::{Pattern, readings};
use crate::model::Report;

/// Writes a report as one document, indented for people to read too.
pub fn write(out: &mut impl Write, report: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, report)?;
    writeln!(out)
}

/// Writes `report` with only the selected entries in its maps of counters.
pub(super) fn write_matching(out: &mut impl Write, report: &Report, pattern: &Pattern) -> io::Result<()> {
    let ours = catalogue::definitions().map(|row| (row.name, row.dapl));
    let ports = report.ports.iter().flat_map(|port| port.port.counters.keys());
    let all = ours.chain(ports.map(|file| (file.as_str(), readings::port_dapl(file))));
    let selected: Vec<&str> =
        all.filter(|(name, dapl)| pattern.selects(name, dapl)).map(|(name, _)| name).collect();
    let mut document = serde_json::to_value(report)?;
    prune(&mut document["processes"], &selected);
    prune(&mut document["ports"], &selected);
    write(out, &document)
}

fn prune(value: &mut Value, selected: &[&str]) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| prune(item, selected)),
        Value::Object(fields) => {
            for (key, field) in fields {
                match field {
                    Value::Object(counters)
                        if matches!(key.as_str(), "counters" | "estimates" | "at_least")
                            || key.ends_with("totals") =>
                    {
                        counters.retain(|name, _| selected.contains(&name.as_str()));
                    }
                    _ => prune(field, selected),
                }
            }
        }
        _ => {}
    }
}
