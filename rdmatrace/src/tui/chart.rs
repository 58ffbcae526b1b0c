//! Charts of rates over time, and histograms.

use ratatui::style::Style;
use rdmatrace_common::buckets::Scale;

use super::history::{History, Measure};
use super::layout::{Block, Columns, Line, heading, span};
use super::theme;
use crate::human::{self, or_dash};
use crate::model::{Histogram, Id};

const RISING: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// The top of a chart, as a multiple of its peak.
const HEADROOM: f64 = 1.15;
/// The most bars in a histogram. Beyond that, neighbours merge.
const BARS: usize = 10;

/// The titles of the two charts of an object that sends and receives.
pub const TRAFFIC: [&str; 2] = ["TX", "RX"];

/// Two charts of the rates of `id`, side by side, each a heading and `height` lines.
pub fn pair(history: &History, id: Id, titles: [&str; 2], width: usize, height: usize) -> Block {
    let columns = Columns::new(width, 1, 2);
    columns.flow([0, 1].map(|direction| {
        let measure = history.best_measure(id, direction);
        let rates = history.rates(id, measure, direction, columns.width);
        let show = |rate: f64| match measure {
            Measure::Bytes => human::bandwidth(rate),
            Measure::Calls if titles == TRAFFIC => format!("{} msg/s", human::count(rate)),
            Measure::Calls => format!("{}/s", human::count(rate)),
            Measure::Packets => format!("{} pkt/s", human::count(rate)),
        };
        let style = theme::DIRECTIONS[direction];
        let now = or_dash(rates.first().copied().flatten(), show);
        let title = vec![span(titles[direction], style), format!(" {now}").into()];
        let peak = rates.iter().flatten().copied().reduce(f64::max).filter(|peak| *peak > 0.0);
        let note = peak.map(|peak| format!("{:.0} s peak {}", history.span_s(rates.len()), show(peak)));
        let mut block = vec![heading(title, &note.unwrap_or_default(), columns.width)];
        block.extend(bars(&rates, peak.unwrap_or(1.0) * HEADROOM, style, columns.width, height));
        block
    }))
}

/// A bar per rate, the latest at the right. On the bottom line zero is an underscore and unknown a dash.
fn bars(rates: &[Option<f64>], top: f64, style: Style, width: usize, height: usize) -> Block {
    let line = |level: usize| {
        let cell = |age: usize| match (rates.get(age), level) {
            (Some(&Some(rate)), _) if rate > 0.0 => {
                let eighths = ((rate / top * (height * 8) as f64).round() as usize).max(1);
                span(RISING[eighths.saturating_sub(level * 8).min(8)], style)
            }
            (Some(Some(_)), 0) => span("_", style),
            (Some(None), 0) => span(human::UNKNOWN, theme::FAINT),
            (None, 0) => span(".", theme::FAINT),
            _ => " ".into(),
        };
        (0..width).rev().map(cell).collect::<Line>()
    };
    (0..height).rev().map(line).collect()
}

/// A bar for each range of `histogram`, labelled with its lower end as `show` writes it.
pub fn histogram(histogram: &Histogram, scale: Scale, show: fn(u64) -> String, width: usize) -> Block {
    let (Some(&(first, _)), Some(&(last, _))) = (histogram.0.first(), histogram.0.last()) else {
        return Block::new();
    };
    let indices: Vec<u8> = (first..=last).collect();
    let merge =
        |indices: &[u8]| (indices[0], indices.iter().map(|index| histogram.count(*index) as f64).sum());
    let bars: Vec<(u8, f64)> = indices.chunks(indices.len().div_ceil(BARS).max(1)).map(merge).collect();
    let tallest = bars.iter().map(|(_, count)| *count).fold(1.0, f64::max);
    let room = width.saturating_sub(17);
    let bar = |(index, count): (u8, f64)| {
        let bar = "▆".repeat((count / tallest * room as f64).ceil() as usize);
        Line::from(vec![
            span(format!("≥{:>9} ", show(*scale.range(index.into()).start())), theme::FAINT),
            span(format!("{bar:room$}"), theme::ACCENT),
            format!(" {:>5}", human::count(count)).into(),
        ])
    };
    bars.into_iter().map(bar).collect()
}
