//! The report for people: findings first, then the objects, then what was not seen.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::{self, Write};

use super::columns::{self, device, ep, evd, pid, port, process_name};
use super::table::{self, Column, Row};
use super::{Pattern, readings};
use crate::human::{self, fill, or_dash, plain, wrap};
use crate::model::*;

/// What to do when tracing costs much.
pub const CHEAPER_ENGINES: &str = "--engine queues and --engine inline cost far less";

const WIDTH: usize = 80;
/// The most rows in a table of EPs or EVDs.
const ROWS_SHOWN: usize = 32;
/// The most findings of one kind that are written out.
const ALIKE_SHOWN: usize = 5;
const EVENTS_SHOWN: usize = 12;

const EP_COLUMNS: &[Column<EpReport>] = &[
    pid(),
    device(),
    ep::QP,
    ep::TYPE,
    ep::STATE,
    ep::PEER,
    ep::POSTS,
    ep::SENT,
    ep::RECVS,
    ep::RECEIVED,
    ep::PACKETS_TX,
    ep::PACKETS_RX,
    ep::WINDOW_MAX,
    ep::P50,
    ep::P99,
    ep::MEAN,
    ep::ERRORS,
];
const EVD_COLUMNS: &[Column<EvdReport>] = &[
    pid(),
    device(),
    evd::CQ,
    evd::SIZE,
    evd::POLLS,
    evd::EMPTY,
    evd::COMPLETIONS,
    evd::UNPOLLED,
    evd::ARMS,
    evd::WAITS,
    evd::BLOCKED,
    evd::ERRORS,
    evd::FLUSHES,
];
const PORT_COLUMNS: &[Column<PortReport>] = &[
    port::PORT,
    port::STATE,
    port::LINK,
    port::RATE,
    port::MTU,
    port::SENT,
    port::RECEIVED,
    port::TX_USE,
    port::RX_USE,
];

/// Writes the whole report.
pub fn write(out: &mut impl Write, report: &Report) -> io::Result<()> {
    write_findings(out, report)?;
    for (process, ia) in report.ias() {
        write_ia(out, process, ia)?;
    }
    let severities = columns::severities(report);
    write_ranked(out, "EP (queue pairs)", EP_COLUMNS, table::rows(report, |ia| &ia.eps), |it| {
        let errors = it.counters.get(EpCounter::CompletionErrors);
        (severities.get(&it.ep.id), errors.unwrap_or(0), ep::load(&it.counters, &it.packets))
    })?;
    write_open_requests(out, report)?;
    write_ranked(out, "EVD (completion queues)", EVD_COLUMNS, table::rows(report, |ia| &ia.evds), |it| {
        (severities.get(&it.id), it.counters.get(EvdCounter::Completions))
    })?;
    write_ports(out, report)?;
    write_events(out, report)?;
    write_health(out, report)?;
    // On a terminal the top of the report has scrolled away by now.
    let worst = report.findings.first().filter(|finding| finding.severity > Severity::Info);
    worst.map_or(Ok(()), |finding| writeln!(out, "\nSee the findings at the top. {}", finding_title(finding)))
}

/// Writes the findings, the selected counters of each object that are not zero, and the health.
pub(super) fn write_matching(out: &mut impl Write, report: &Report, pattern: &Pattern) -> io::Result<()> {
    write_findings(out, report)?;
    writeln!(out, "\nCounters that match {:?} and are not zero", pattern.text.as_deref().unwrap_or(""))?;
    let mut none = true;
    for object in readings::objects(report, pattern) {
        let values = moved(object.readings.iter().map(|reading| (&*reading.name, reading.value)));
        if !values.is_empty() {
            let owner = object.process.map(|process| process_name(process) + " ").unwrap_or_default();
            let number = object.number.map(|number| format!(" {number}")).unwrap_or_default();
            writeln!(out, "  {owner}{} {}{number}", plain(object.device), object.scope)?;
            labelled(out, "  ", fill(values, "  ", WIDTH - 4))?;
            none = false;
        }
    }
    if none {
        writeln!(out, "  none; `rdmatrace counters` lists the names")?;
    }
    write_health(out, report)
}

/// Writes `lines` indented, the first after `label` and the others below it.
fn labelled(out: &mut impl Write, label: &str, lines: Vec<String>) -> io::Result<()> {
    let blank = " ".repeat(human::width(label));
    let mut labels = [label].into_iter();
    lines.iter().try_for_each(|line| writeln!(out, "  {}{line}", labels.next().unwrap_or(&blank)))
}

fn moved<'a>(values: impl Iterator<Item = (&'a str, Known)>) -> Vec<String> {
    let moved = values.filter(|(_, known)| known.value > 0);
    moved.map(|(name, known)| format!("{}={}", plain(name), human::whole(known))).collect()
}

/// The versions that whoever reads a ticket asks for first.
pub fn versions(report: &Report) -> Vec<String> {
    let libraries = report.processes.iter().filter_map(|process| process.verbs_library.as_deref());
    let providers = report.ias().filter_map(|(_, ia)| ia.provider.as_deref());
    let used = |port: &&PortReport| {
        report.ias().next().is_none() || report.ias().any(|(_, ia)| ia.device == port.port.device)
    };
    let firmware = report.ports.iter().filter(used).filter_map(|PortReport { port, .. }| {
        Some(format!("{} firmware {}", port.device, port.firmware.as_ref()?))
    });
    let parts: BTreeSet<String> = libraries.chain(providers).map(str::to_owned).chain(firmware).collect();
    [format!("Linux {}", report.kernel)].into_iter().chain(parts).map(|part| plain(&part)).collect()
}

/// The first line of a finding: its severity, kind, object, time and certainty.
pub fn finding_title(finding: &Finding) -> String {
    let Finding { id, severity, subject, time_ns, proven, .. } = finding;
    let subject =
        Some(subject.to_string()).filter(|subject| !subject.is_empty()).map(|subject| subject + ", ");
    let certainty = if *proven { "proven" } else { "likely" };
    let (severity, at_s) = (severity.name().to_uppercase(), *time_ns as f64 / 1e9);
    plain(&format!("{severity} {id}: {}at {at_s:.3} s ({certainty})", subject.unwrap_or_default()))
}

/// A finding's evidence, as names and values that are safe on a terminal.
pub fn evidence(finding: &Finding) -> impl Iterator<Item = (String, String)> {
    finding.evidence.iter().map(|(name, value)| {
        let value = match value {
            serde_json::Value::String(text) => plain(text),
            serde_json::Value::Null => human::UNKNOWN.to_owned(),
            other => plain(&other.to_string()),
        };
        (plain(name), value)
    })
}

/// Writes the heading of the report and its findings: all that a ticket needs.
pub fn write_findings(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let began = human::utc(report.started_unix_ns.saturating_add((report.from_s * 1e9) as u64));
    let runs = report.fleet.iter().flat_map(|fleet| &fleet.runs).map(|run| run.engine);
    let engines: BTreeSet<&str> = runs.chain([report.engine]).map(Engine::name).collect();
    let (tracer, host, engine) =
        (plain(&report.tracer), plain(&report.host), Vec::from_iter(engines).join(" and "));
    writeln!(out, "rdmatrace {tracer} on {host}: {:.1} s from {began}, {engine} engine", report.elapsed_s)?;
    fill(versions(report), ", ", WIDTH).iter().try_for_each(|line| writeln!(out, "{line}"))?;
    write_finding_list(out, report)
}

pub(super) fn write_finding_list(out: &mut impl Write, report: &Report) -> io::Result<()> {
    if report.findings.is_empty() {
        return writeln!(out, "\nFindings: none");
    }
    writeln!(out, "\nFindings: {}", report.findings.len())?;
    let mut kinds: Vec<(&str, Vec<&Finding>)> = Vec::new();
    for finding in &report.findings {
        match kinds.iter_mut().find(|(id, _)| *id == finding.id) {
            Some((_, alike)) => alike.push(finding),
            None => kinds.push((&finding.id, vec![finding])),
        }
    }
    for (id, alike) in kinds {
        for finding in alike.iter().take(ALIKE_SHOWN) {
            writeln!(out, "\n{}", finding_title(finding))?;
            labelled(out, "cause:    ", wrap(&finding.summary, WIDTH - 12))?;
            let evidence = evidence(finding).map(|(name, value)| format!("{name}={value}"));
            labelled(out, "evidence: ", fill(evidence, "  ", WIDTH - 12))?;
            labelled(out, "next:     ", wrap(&finding.advice, WIDTH - 12))?;
        }
        if let Some(more @ 1..) = alike.len().checked_sub(ALIKE_SHOWN) {
            writeln!(out, "\n... and {more} more of kind {}; --format json lists all", plain(id))?;
        }
    }
    Ok(())
}

fn write_ia(out: &mut impl Write, process: &ProcessReport, ia: &IaReport) -> io::Result<()> {
    fn list<C: Counter, const N: usize>(values: &Values<C, N>) -> Vec<String> {
        let mut moved = moved(values.iter().map(|(counter, value)| (counter.definition().name, value)));
        match values.iter().filter(|(_, known)| *known == Known::UNKNOWN).count() {
            0 => {}
            unknown if unknown == N => moved.push("not visible".to_owned()),
            unknown => moved.push(format!("({unknown} not visible)")),
        }
        fill(moved, "  ", WIDTH - 8)
    }
    let exited = if process.exited { ", exited" } else { "" };
    writeln!(out, "\nIA {} on {}{exited}", process_name(process), plain(&ia.device))?;
    labelled(out, "own:  ", list(&ia.counters))?;
    labelled(out, "EPs:  ", list(&ia.totals))?;
    if !ia.srqs.is_empty() {
        labelled(out, "SRQs: ", list(&ia.srq_totals))?;
    }
    labelled(out, "EVDs: ", list(&ia.evd_totals))
}

fn write_ranked<'a, T: 'a, K: Ord>(
    out: &mut impl Write,
    title: &str,
    columns: &[Column<T>],
    rows: impl Iterator<Item = Row<'a, T>>,
    rank: impl Fn(&T) -> K,
) -> io::Result<()> {
    let mut rows: Vec<Row<T>> = rows.collect();
    rows.sort_by_cached_key(|row| Reverse(rank(row.it)));
    match rows.len() {
        0 => return Ok(()),
        1..=ROWS_SHOWN => writeln!(out, "\n{title}")?,
        all => {
            writeln!(out, "\n{title}: the worst and busiest {ROWS_SHOWN} of {all}; --format csv lists all")?
        }
    }
    rows.truncate(ROWS_SHOWN);
    table::write(out, columns, &rows)
}

fn write_open_requests(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let waits = |row: &Row<EpReport>| {
        row.it.waiting.is_some() && !row.it.open_requests.is_empty() && !ep::is_gone(row)
    };
    let rows: Vec<Row<EpReport>> = table::rows(report, |ia| &ia.eps).filter(waits).collect();
    match rows.len() {
        0 => return Ok(()),
        1..=ROWS_SHOWN => writeln!(out, "\nOpen requests, oldest first")?,
        all => writeln!(
            out,
            "\nOpen requests of {ROWS_SHOWN} QPs of {all}, oldest first; --format json lists all"
        )?,
    }
    for Row { owner, it, .. } in rows.iter().take(ROWS_SHOWN) {
        let process = or_dash(*owner, |(process, _)| process_name(process));
        let window = human::whole(it.counters.known(EpCounter::SendWindow));
        writeln!(out, "  {process} QP {}, with {window} open", it.ep.qp_num)?;
        labelled(out, "  ", it.open_requests.iter().map(ep::request).collect())?;
    }
    Ok(())
}

fn write_ports(out: &mut impl Write, report: &Report) -> io::Result<()> {
    if report.ports.is_empty() {
        return Ok(());
    }
    writeln!(out, "\nPorts (all their users)")?;
    table::write(out, PORT_COLUMNS, &table::ownerless(report, &report.ports).collect::<Vec<_>>())?;
    for PortReport { port, .. } in &report.ports {
        let mut values =
            moved(port.counters.iter().map(|(name, counter)| (name.as_str(), counter.delta.into())));
        let saturated = port.counters.iter().filter(|(_, counter)| counter.state == Reading::Saturated);
        values.extend(saturated.map(|(name, _)| format!("{}=saturated", plain(name))));
        let label = format!("{} gained: ", port::name(port));
        labelled(out, &label, fill(values, "  ", WIDTH.saturating_sub(label.len() + 2)))?;
    }
    Ok(())
}

fn write_events(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let skipped = report.events.len().saturating_sub(EVENTS_SHOWN);
    match skipped as u64 + report.events_omitted {
        _ if report.events.is_empty() => {}
        0 => writeln!(out, "\nEvents")?,
        earlier => writeln!(out, "\nEvents: the latest {EVENTS_SHOWN}, after {earlier} others")?,
    }
    report.events[skipped..].iter().try_for_each(|event| {
        let text = plain(&format!("{}: {}", event.subject, event.what));
        writeln!(out, "  {:9.3} s  {text}", event.time_ns as f64 / 1e9)
    })
}

/// Whether every verbs call was seen, in words.
pub fn completeness(report: &Report) -> &'static str {
    match (report.engine.sees_calls(), report.health.complete) {
        (false, _) if report.engine.reads_queues() => "the queues were read, and no verbs call is seen",
        (false, _) => "the passive engine sees no verbs calls",
        (_, true) => "no verbs call was missed",
        _ if report.health.gaps.iter().any(|gap| gap.id == GapKind::OverBudget.id()) => {
            "the queues of busy processes were read, and not all of their calls seen"
        }
        (_, false) => "INCOMPLETE, verbs calls may have been missed",
    }
}

/// Writes what was not seen, and what seeing cost.
pub fn write_health(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let Health { gaps, cost_ns, .. } = &report.health;
    writeln!(out, "\nHealth: {}", completeness(report))?;
    for gap in gaps {
        labelled(out, "- ", wrap(&format!("{}: {}", gap.id, gap.detail), WIDTH - 4))?;
    }
    if report.engine.sees_calls() {
        writeln!(
            out,
            "  estimated time added to the target since counting began: {}",
            or_dash(*cost_ns, human::duration)
        )?;
    }
    Ok(())
}
