//! The counters as uDAPL prints them.

use std::io::{self, Write};

use super::human::plain;
use super::{Pattern, readings};
use crate::model::Report;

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
        for reading in &object.readings {
            let Some(value @ 1..) = reading.value else { continue };
            // A counter with two uDAPL names is printed under the one that was asked for, if either was.
            let narrow = pattern.selects("", reading.dapl);
            for name in reading.dapl.iter().filter(|name| !narrow || pattern.selects(name, &[])) {
                writeln!(out, " {host}:{pid:#x}: {name} = {value} ")?;
            }
        }
    }
    Ok(())
}
