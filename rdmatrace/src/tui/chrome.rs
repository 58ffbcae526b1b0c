//! The lines that every view has: the header, the tabs, the verdict, what is unseen, and the footer.

use std::collections::BTreeSet;

use super::app::App;
use super::keys::{self, Binding};
use super::layout::{Block, Line, fit, line, span, spread};
use super::view_model::ViewModel;
use super::{page, theme};
use crate::human::{self, plain};
use crate::output::lines::HIGH_COST;
use crate::output::table;

/// Who is traced, on which devices, and the time.
pub fn header(app: &App, width: usize) -> Line {
    let report = &app.model.report;
    let mut left = line("rdmatrace", theme::KEY);
    let mut right = Line::default();
    if app.begun {
        let mut devices: BTreeSet<&str> = report.ias().map(|(_, ia)| ia.device.as_str()).collect();
        let users = report.processes.iter().filter(|process| !process.ias.is_empty());
        match users
            .clone()
            .find(|process| process.named)
            .or(users.clone().next())
            .or(report.processes.first())
        {
            Some(process) if !report.is_of_host() => {
                let pid = human::or_dash(process.pid, |pid| pid.to_string());
                left.extend([
                    span(format!("  {}", plain(&process.comm)), theme::STRONG),
                    format!(" pid {pid}").into(),
                ]);
                left.extend(process.exited.then(|| span(" (exited)", theme::PLAIN)));
                if let others @ 1.. = users.count().saturating_sub(1) {
                    left.push_span(format!(" +{others} more"));
                }
            }
            _ => {
                left.extend([span("  host ", theme::PLAIN), span(plain(&report.host), theme::STRONG)]);
                devices.extend(report.ports.iter().map(|port| port.port.device.as_str()));
            }
        }
        left.push_span(format!("  {}", plain(&devices.into_iter().collect::<Vec<_>>().join(" "))));
        let since = if report.from_s > 0.0 {
            format!("reset at {} · ", human::clock(report.from_s))
        } else {
            String::new()
        };
        right.push_span(span(format!("{} · {since}", report.engine.name()), theme::FAINT));
        right.push_span(app.position.as_deref().map_or_else(|| human::clock(report.until_s()), plain));
    }
    if app.paused {
        right.extend([" ".into(), span(" PAUSED ", theme::WARNING.reversed().bold())]);
    }
    spread(left, right, width)
}

/// Every view with its digit. Where they do not all fit, the others keep only their digits.
pub fn tabs(app: &App, width: usize) -> Line {
    let draw = |pad: usize, named: bool| {
        // The brackets take the place of spaces, so that no tab moves when another is chosen.
        let mut tabs = Line::default();
        let mut gap = 1;
        for (index, (view, name)) in app.views().iter().enumerate() {
            if *view == app.view {
                tabs.extend([
                    " ".repeat(gap.max(1) - 1).into(),
                    span(format!("[{} {name}]", index + 1), theme::SELECTED),
                ]);
                gap = pad - 1;
            } else {
                tabs.extend([" ".repeat(gap).into(), span((index + 1).to_string(), theme::ACCENT)]);
                tabs.extend(named.then(|| span(format!(" {name}"), theme::PLAIN)));
                gap = pad;
            }
        }
        tabs
    };
    let fitting = [draw(2, true), draw(1, true)].into_iter().find(|line| line.width() < width);
    fitting.unwrap_or_else(|| draw(1, false))
}

/// The worst finding in at most `height` lines, or that there is none.
pub fn verdict(app: &App, width: usize, height: usize) -> Block {
    let report = &app.model.report;
    let Some(finding) = report.findings.first() else {
        return vec![match app.begun {
            false => line(format!("{} ...", plain(&app.options.waiting)), theme::PLAIN),
            true => vec![span(" ✓ OK ", theme::GOOD.reversed().bold()), " No finding so far".into()].into(),
        }];
    };
    let (sign, tone) = theme::severity(finding.severity);
    let badge = span(format!(" {sign} {} ", finding.severity.name().to_uppercase()), tone.reversed().bold());
    let mut first = Line::from(vec![badge, span(format!(" {}", plain(&finding.id)), tone.bold())]);
    first.push_span(span(format!("  {}", page::brief(report, &finding.subject)), theme::STRONG));
    let more = match report.findings.len() - 1 {
        0 => line("press 7", theme::FAINT),
        more => line(format!("+{more} more: press 7"), theme::FAINT),
    };
    let summary = plain(&finding.summary);
    if height == 1 || first.width() + human::width(&summary) + more.width() + 3 <= width {
        first.push_span(format!("  {summary}"));
        return vec![spread(first, more, width)];
    }
    let mut cause = human::wrap(&finding.summary, width.saturating_sub(1));
    let rest = cause.split_off(cause.len().min(height - 2)).join(" ");
    let cause = cause.into_iter().chain((!rest.is_empty()).then_some(rest));
    [spread(first, more, width)]
        .into_iter()
        .chain(cause.map(|text| fit(format!(" {text}").into(), width)))
        .collect()
}

/// What cannot be seen, in a few words each.
fn blind_spots(ViewModel { report, hidden_eps, .. }: &ViewModel) -> Vec<String> {
    let mut spots = Vec::new();
    if !report.engine.sees_calls() {
        spots.push("verbs calls".to_owned());
    } else {
        spots.extend((!report.health.complete).then(|| "some calls".to_owned()));
        match hidden_eps {
            0 => {}
            1 => spots.push("1 QP".to_owned()),
            hidden => spots.push(format!("{hidden} QPs")),
        }
    }
    spots.extend(report.health.gaps.iter().map(|gap| plain(&gap.id)));
    spots
}

/// What cannot be seen, and what seeing costs the target.
pub fn sight(model: &ViewModel, width: usize) -> Line {
    let report = &model.report;
    let label = |text| span(text, theme::FAINT);
    let late = || table::rows(report, |ia| &ia.eps).any(|row| row.it.ep.life.created_ns.is_none());
    let unseen = match blind_spots(model).join(", ") {
        spots if spots.is_empty() => {
            vec![label("Unseen: "), if late() { "the set-up before tracing" } else { "nothing" }.into()]
        }
        spots => vec![label("Unseen: "), span(spots, theme::WARNING), label(" (press 8)")],
    };
    let cost = match (report.engine.sees_calls(), report.cost()) {
        (false, _) => "none".into(),
        (_, None) => human::UNKNOWN.into(),
        (_, Some(cost)) if cost > HIGH_COST => {
            span(format!("high, {} of a core", human::percent(cost)), theme::WARNING)
        }
        (_, Some(cost)) => format!("{} of a core", human::percent(cost)).into(),
    };
    spread(unseen.into(), vec![label("Cost: "), cost].into(), width)
}

/// The filter being typed, a remark, or the keys that apply.
pub fn footer(app: &mut App, width: usize) -> Block {
    if app.typing {
        let prompt =
            vec![span("Filter: ", theme::KEY), plain(app.filter()).into(), span(" ", theme::SELECTED)];
        return vec![spread(prompt.into(), line("Enter keeps, Esc clears", theme::FAINT), width)];
    }
    if let Some(remark) = &app.remark {
        return human::wrap(remark, width)
            .into_iter()
            .take(3)
            .map(|text| line(text, theme::STRONG))
            .collect();
    }
    let situation = app.situation();
    let hint = |binding: &Binding| {
        let key = binding.label.split(' ').next().unwrap_or_default();
        Line::from(vec![span(key, theme::KEY), format!(" {}  ", binding.footer).into()])
    };
    let applies = |binding: &&Binding| !binding.footer.is_empty() && (binding.applies)(&situation);
    let mut hints: Vec<Line> = keys::bindings(app.options.keys).filter(applies).map(hint).collect();
    while hints.len() > 2 && hints.iter().map(Line::width).sum::<usize>() > width + 2 {
        hints.remove(hints.len() - 3);
    }
    vec![hints.into_iter().flat_map(|hint| hint.spans).collect()]
}
