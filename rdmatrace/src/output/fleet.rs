//! The report of several runs, for people.

use std::io::{self, Write};

use super::table::{self, Cell, Column};
use super::text;
use crate::human::{self, plain};
use crate::model::*;

/// The most rows in a table.
const ROWS_SHOWN: usize = 32;
/// The most incidents of one kind that are written out.
const INCIDENTS_SHOWN: usize = 10;

const RUN_COLUMNS: &[Column<FleetRun>] = &[
    Column::names("HOST", |row| Cell::text(&row.it.host)),
    Column::names("BEGAN, BY ITS CLOCK", |row| Cell::Text(human::utc(row.it.started_unix_ns))),
    Column::amounts("WINDOW", |row| Cell::Duration((row.it.elapsed_s * 1e9) as u64)),
    Column::names("ENGINE", |row| Cell::text(row.it.engine.name())),
    Column::names("KERNEL", |row| Cell::text(&row.it.kernel)),
    Column::amounts("QPS", |row| Cell::Number(row.it.qps)),
    Column::amounts("FINDINGS", |row| Cell::Number(row.it.findings)),
];
const FLOW_COLUMNS: &[Column<Flow>] = &[
    Column::names("FROM", |row| Cell::Text(party(&row.it.from))),
    Column::names("TO", |row| {
        Cell::of(row.it.to.as_ref().map(party).or(row.it.to_address.clone()), Cell::Text)
    }),
    Column::amounts("QPS", |row| Cell::Number(row.it.qps)),
    Column::amounts("REQUESTS", |row| amount(row.it.requests)),
    Column::amounts("SENT", |row| Cell::of(row.it.sent_bytes, Cell::Bytes)),
    Column::amounts("READ", |row| Cell::of(row.it.read_bytes, Cell::Bytes)),
    Column::amounts("PACKETS", |row| amount(row.it.packets)),
];
const SLOW_COLUMNS: &[Column<Slow>] = &[
    Column::names("QP", |row| Cell::Text(end(&row.it.end))),
    Column::names("PEER", |row| Cell::of(row.it.peer.as_ref().map(end), Cell::Text)),
    Column::names("OP", |row| Cell::text(Timed::ALL[row.it.operation as usize].1)),
    Column::amounts("TIMED", |row| amount(Some(row.it.count))),
    Column::amounts("P99", |row| Cell::Duration(row.it.p99_ns)),
    Column::amounts("TYPICAL", |row| Cell::Duration(row.it.typical_p99_ns)),
];

fn amount(value: Option<u64>) -> Cell {
    Cell::of(value, |value| Cell::Amount(value as f64))
}

fn party(Party { host, pid, comm, device, .. }: &Party) -> String {
    format!("{host}:{} {device}", pid.map_or_else(|| comm.clone(), |pid| pid.to_string()))
}

fn end(end: &End) -> String {
    format!("{} QP {}", party(&end.party), end.qp_num)
}

fn witness(it: &Witness) -> String {
    let facts = [
        Some(it.state.to_string()),
        it.first_error.map(|error| format!("{} at {}", error.status, human::moment(error.time_ns))),
        it.waiting_ns.map(|age_ns| format!("a request waiting for {}", human::duration(age_ns))),
        it.recv_depth.map(|depth| format!("{depth} receives posted")),
        it.destroyed_ns.map(|time_ns| format!("destroyed at {}", human::moment(time_ns))),
        it.exited.then(|| "its process exited".to_owned()),
        (!it.findings.is_empty()).then(|| format!("found: {}", it.findings.join(", "))),
    ];
    plain(&format!("{}: {}", end(&it.end), facts.into_iter().flatten().collect::<Vec<_>>().join("; ")))
}

fn heading(out: &mut impl Write, title: &str, count: usize, shown: usize) -> io::Result<()> {
    match count {
        0 => writeln!(out, "\n{title}: none"),
        _ if count > shown => writeln!(out, "\n{title}: {shown} of {count}; --format json lists all"),
        _ => writeln!(out, "\n{title}"),
    }
}

fn write_incidents(out: &mut impl Write, title: &str, incidents: &[Incident]) -> io::Result<()> {
    heading(out, title, incidents.len(), INCIDENTS_SHOWN)?;
    for incident in incidents.iter().take(INCIDENTS_SHOWN) {
        writeln!(out, "  {}", witness(&incident.end))?;
        match (&incident.other_end, &incident.peer_address) {
            (Some(other), _) if incident.mutual => writeln!(out, "    other end: {}", witness(other)),
            (Some(other), _) => writeln!(out, "    other end, not connected back: {}", witness(other)),
            (None, Some(address)) => {
                writeln!(out, "    other end: {}, not identified in these runs", plain(address))
            }
            (None, None) => Ok(()),
        }?;
    }
    Ok(())
}

fn write_table<T>(
    out: &mut impl Write,
    report: &Report,
    title: &str,
    columns: &[Column<T>],
    all: &[T],
) -> io::Result<()> {
    heading(out, title, all.len(), ROWS_SHOWN)?;
    match table::ownerless(report, all).take(ROWS_SHOWN).collect::<Vec<_>>() {
        rows if rows.is_empty() => Ok(()),
        rows => table::write(out, columns, &rows),
    }
}

/// Writes the findings of all runs, and then what they show together.
pub(super) fn write(out: &mut impl Write, report: &Report, fleet: &Fleet) -> io::Result<()> {
    let (runs, paired, unpaired) = (fleet.runs.len(), fleet.connections.len(), fleet.unpaired);
    writeln!(
        out,
        "rdmatrace over {runs} runs. Connections paired: {paired}. QPs whose peer was not: {unpaired}."
    )?;
    writeln!(out, "Each time counts from the start of its own run. For a run's details, report it alone.")?;
    text::write_finding_list(out, report)?;
    write_incidents(out, "Failures", &fleet.failures)?;
    write_incidents(out, "Stalled", &fleet.stalled)?;
    write_table(out, report, "Who talks to whom", FLOW_COLUMNS, &fleet.flows)?;
    write_table(out, report, "Slowest", SLOW_COLUMNS, &fleet.slowest)?;
    write_table(out, report, "Runs", RUN_COLUMNS, &fleet.runs)?;
    let incomplete = fleet.runs.iter().filter(|run| !run.complete).count();
    writeln!(out, "\nHealth: verbs calls may have been missed in {incomplete} of {runs} runs")?;
    let gaps = &report.health.gaps;
    for Gap { id, detail, .. } in gaps.iter().take(ROWS_SHOWN) {
        writeln!(out, "  - {}", plain(&format!("{id}: {detail}")))?;
    }
    match gaps.len().saturating_sub(ROWS_SHOWN) {
        0 => Ok(()),
        more => writeln!(out, "  ... and {more} more; --format json lists all"),
    }
}
