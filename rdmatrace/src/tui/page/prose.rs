//! The pages that are mostly words: findings, events, health, help and a command's output.

use std::sync::Arc;

use super::objects;
use crate::human::{self, plain};
use crate::model::*;
use crate::output::lines::HIGH_COST;
use crate::output::table::Row;
use crate::output::text;
use crate::tui::keys::{self, Binding};
use crate::tui::layout::{Block, Columns, Line, fit, heading, line, paragraph, span};
use crate::tui::theme;
use crate::tui::view_model::ViewModel;

/// The widest that prose runs.
const PROSE_WIDTH: usize = 120;

/// The words that the dashboard uses.
const LEGEND: [(&str, &str); 9] = [
    ("IA", "One process's use of one device"),
    ("EP", "A queue pair; its peer is an address and a #QP"),
    ("EVD", "A completion queue"),
    ("TX RX", "Payload: sends and writes out, receives and reads in"),
    ("pkt/s", "Packets a second, where no visible call explains the traffic"),
    ("WINDOW", "Requests not yet retired, against the queue's size"),
    ("P99", "From post to polled completion, of the QP's commonest operation"),
    ("✗ ! i", "An error, a warning or a note among the findings"),
    ("-", "Unknown, which is not zero"),
];

fn labelled(label: &str, text: &str, width: usize) -> Block {
    paragraph(span(format!("{label:10}"), theme::FAINT), text, width.min(PROSE_WIDTH))
}

/// A finding in full.
pub fn explain(finding: &Finding, width: usize) -> Block {
    let tone = theme::severity(finding.severity).1;
    let mut lines: Block = human::wrap(&text::finding_title(finding), width)
        .into_iter()
        .map(|text| line(text, tone.bold()))
        .collect();
    lines.extend(labelled("Cause", &finding.summary, width));
    lines.extend(labelled("Next", &finding.advice, width));
    let evidence = text::evidence(finding).map(|(name, value)| format!("{name}={value}"));
    for (index, text) in
        human::fill(evidence, "  ", width.min(PROSE_WIDTH).saturating_sub(10)).iter().enumerate()
    {
        lines.extend(labelled(if index == 0 { "Evidence" } else { "" }, text, width));
    }
    lines
}

/// The page of a finding.
pub fn finding(row: &Row<Finding>, _: &ViewModel, width: usize) -> Block {
    explain(row.it, width)
}

/// The page of an event: itself in full, then its object.
pub fn event(row: &Row<Arc<Event>>, model: &ViewModel, width: usize) -> Block {
    let Event { time_ns, subject, what } = &**row.it;
    let mut lines = labelled(&human::moment(*time_ns), &format!("{subject}: {what}"), width);
    if let EventKind::CallFailed { arguments, .. } = what {
        let arguments: Vec<String> =
            arguments.iter().map(|(name, value)| format!("{name}={value}")).collect();
        lines.extend(labelled("Given", &arguments.join(" "), width));
    }
    lines.push(Line::default());
    lines.extend(subject.object.map(|id| objects::of(id, model, width)).unwrap_or_default());
    lines
}

/// Whom an event or a finding is about. With one IA, the header has the pid and the device of a QP.
pub fn brief(report: &Report, subject: &Subject) -> String {
    match subject.qp_num {
        Some(qp_num) if report.ias().nth(1).is_none() => format!("QP {qp_num}"),
        _ => plain(&subject.to_string()),
    }
}

/// A heading and the latest `count` events, of one object or of all.
pub fn latest_events(report: &Report, object: Option<Id>, width: usize, count: usize) -> Block {
    let describe = |event: &Arc<Event>| {
        let subject = if object.is_some() { String::new() } else { brief(report, &event.subject) + "  " };
        let bad = matches!(
            event.what,
            EventKind::CompletionError { .. } | EventKind::AsyncError { .. } | EventKind::CallFailed { .. }
        );
        let time = span(format!("{:>11}  ", human::moment(event.time_ns)), theme::FAINT);
        let what = span(plain(&event.what.to_string()), if bad { theme::ERROR } else { theme::PLAIN });
        fit(vec![time, subject.into(), what].into(), width)
    };
    let events =
        report.events.iter().rev().filter(|event| object.is_none() || event.subject.object == object);
    let mut lines = vec![heading("Latest events", "", width)];
    lines.extend(events.take(count).map(describe));
    lines.extend((lines.len() == 1).then(|| line("   None so far.", theme::FAINT)));
    lines
}

/// What was not seen, and what seeing costs.
pub fn health(report: &Report, width: usize) -> Block {
    let mut lines = vec![heading("What is seen", "", width)];
    lines.extend(labelled("Calls", text::completeness(report), width));
    for gap in &report.health.gaps {
        lines.push(Line::default());
        lines.push(line(plain(&gap.id), theme::WARNING.bold()));
        lines.extend(labelled("", &gap.detail, width));
    }
    lines.extend([Line::default(), heading("What it costs the target", "", width)]);
    lines.extend(labelled("Engine", report.engine.name(), width));
    if !report.engine.sees_calls() {
        lines.extend(labelled("Cost", "none: the target is untouched", width));
    } else {
        let now = human::or_dash(report.cost(), |cost| format!("about {} of a core", human::percent(cost)));
        lines.extend(labelled("Now", &now, width));
        lines.extend(labelled("In all", &human::or_dash(report.health.cost_ns, human::duration), width));
    }
    if report.engine.traps_each_call() && report.cost() > Some(HIGH_COST) {
        lines.extend(labelled("Cheaper", text::CHEAPER_ENGINES, width));
    }
    lines.extend([Line::default(), heading("Versions", "", width)]);
    lines.extend(labelled("Tracer", &report.tracer, width));
    lines.extend(labelled("Host", &text::versions(report).join(", "), width));
    lines
}

/// Every key, and the words of the dashboard.
pub fn help(feed: &'static [Binding], width: usize) -> Block {
    let entry =
        |name: &str, text: &str, width| paragraph(span(format!("{name:12}"), theme::KEY), text, width);
    let columns = Columns::new(width, 76, 2);
    let keys = keys::bindings(feed).flat_map(|binding| entry(binding.label, binding.help, columns.width));
    let words = LEGEND.iter().flat_map(|(word, meaning)| entry(word, meaning, columns.width));
    columns.flow([
        [heading("Keys", "", columns.width)].into_iter().chain(keys).collect(),
        [heading("Words", "", columns.width)].into_iter().chain(words).collect(),
    ])
}

/// A command's output as harmless lines. Of a line that was overwritten, as progress bars are, the last form stays.
pub fn output(text: &str, width: usize) -> Block {
    if text.is_empty() {
        return vec![line(
            "   Nothing so far. Many programs hold their output back until they exit.",
            theme::FAINT,
        )];
    }
    let lines = text
        .lines()
        .map(|line| line.rsplit('\r').find(|form| !form.is_empty()).unwrap_or("").replace('\t', "    "));
    let lines = lines.map(|line| anstream::adapter::strip_str(&line).to_string());
    lines.flat_map(|line| human::wrap(&line, width)).map(Line::from).collect()
}
