//! Lists of counters, each with its total and its rate.

use rdmatrace_common::catalogue::{Class, Unit};

use crate::human::{self, or_dash, plain};
use crate::model::*;
use crate::tui::layout::{Block, Line, heading, line, spread};
use crate::tui::theme;

/// The greatest total that is written in full.
const EXACT_UP_TO: u64 = 99_999_999;

/// The titles for an object that has one list of counters.
pub const TITLES: [&str; 2] = ["Counters", "More counters"];

fn count(value: u64) -> String {
    if value <= EXACT_UP_TO { value.to_string() } else { human::count(value as f64) }
}

/// A heading over rows of a name, a total and a rate. Those that have moved come first.
fn list(title: &str, mut rows: Vec<(bool, &str, String, String)>, width: usize) -> Block {
    rows.sort_by_key(|(moved, ..)| !moved);
    let row = |(moved, name, total, rate): (bool, &str, String, String)| {
        let style = if moved { theme::PLAIN } else { theme::FAINT };
        spread(line(plain(name), style), line(format!("{total} {rate:>8}"), style), width)
    };
    let title: Option<Line> = (!rows.is_empty()).then(|| heading(title.to_owned(), "total    per s", width));
    title.into_iter().chain(rows.into_iter().map(row)).collect()
}

/// Every counter of one object: under one title those that have moved, and under the other the rest.
pub fn of<C: Counter, const N: usize>(
    titles: [&str; 2],
    report: &Report,
    totals: &Values<C, N>,
    recent: &Values<C, N>,
    width: usize,
) -> [Block; 2] {
    let row = |(counter, total): (C, Known)| {
        let definition = counter.definition();
        let rate = |show: fn(f64) -> String| {
            human::marked(recent.known(counter), |gain| or_dash(report.rate(Some(gain)), show))
        };
        let (total_text, rate) = match definition.unit {
            Unit::Bytes => (human::marked(total, human::bytes), rate(|rate| human::bytes(rate as u64))),
            Unit::Count => (human::marked(total, count), rate(human::count)),
        };
        (
            total.value > 0,
            definition.name,
            total_text,
            if definition.class == Class::Counter { rate } else { String::new() },
        )
    };
    let (moved, rest): (Vec<_>, Vec<_>) = totals.iter().map(row).partition(|(moved, ..)| *moved);
    let rest_title = titles[usize::from(!moved.is_empty())];
    [list(titles[0], moved, width), list(rest_title, rest, width)]
}

/// A port's link, diagnostic and CM counters, as their gains over the window.
pub fn of_port(report: &Report, it: &PortReport, width: usize) -> [Block; 3] {
    [
        (PortGroup::Link, "Link counters"),
        (PortGroup::Diag, "Diagnostic counters"),
        (PortGroup::Cm, "CM counters"),
    ]
    .map(|(group, title)| {
        let rows =
            it.port.counters.iter().filter(|(_, counter)| counter.group == group).map(|(name, counter)| {
                let rate = or_dash(
                    report.rate(it.recent.counters.get(name).and_then(|recent| recent.delta)),
                    human::count,
                );
                match counter.state {
                    Reading::Saturated => {
                        (true, name.as_str(), "saturated".to_owned(), human::UNKNOWN.to_owned())
                    }
                    _ => (counter.delta > Some(0), name.as_str(), or_dash(counter.delta, count), rate),
                }
            });
        list(title, rows.collect(), width)
    })
}
