//! The counters as uDAPL prints them.

use std::io::{self, Write};

use rdmatrace_common::catalogue::Definition;

use super::{Pattern, readings};
use crate::human::plain;
use crate::model::{Counter, PortMetric, Report};

/// Writes each non-zero counter that has a uDAPL name, once per object.
///
/// A port belongs to no process: its lines bear the pid of the first that uses its device, or 0.
pub fn write(out: &mut impl Write, report: &Report, pattern: &Pattern) -> io::Result<()> {
    for object in readings::objects(report, pattern) {
        let user = || {
            let mut users =
                report.ias().filter(|(user, ia)| user.host == object.host && ia.device == object.device);
            users.find_map(|(process, _)| process.pid)
        };
        let pid = object.process.map_or_else(user, |process| process.pid).unwrap_or(0);
        let host = plain(object.host);
        let counters: Vec<(&[&str], Option<u64>)> = match object.port {
            // One uDAPL name may be the sum of several files.
            Some(port) => {
                let selected = |row: &Definition| object.readings.iter().any(|file| file.dapl == row.dapl);
                let metrics = PortMetric::ALL.iter().filter(|metric| selected(metric.definition()));
                metrics.map(|metric| (metric.definition().dapl, port.gain(*metric))).collect()
            }
            None => object.readings.iter().map(|reading| (reading.dapl, reading.value.exact())).collect(),
        };
        for (names, value) in counters {
            let Some(value @ 1..) = value else { continue };
            // A counter with two uDAPL names is printed under the one that was asked for, if either was.
            let narrow = pattern.selects("", names);
            for name in names.iter().filter(|name| !narrow || pattern.selects(name, &[])) {
                writeln!(out, " {host}:{pid:#x}: {name} = {value} ")?;
            }
        }
    }
    Ok(())
}
