//! Puts one frame together.

use ratatui::buffer::Buffer;

use super::app::{App, View};
use super::history::TOTAL;
use super::layout::{Block, Line, heading, line, spread};
use super::{chart, chrome, page, theme};

/// The lines that a table needs to be worth showing: its heading, its titles and some rows.
const TABLE_LINES: usize = 6;

/// Draws the whole dashboard, at any size.
pub fn draw(app: &mut App, buffer: &mut Buffer) {
    let area = buffer.area;
    let (width, height) = (usize::from(area.width), usize::from(area.height));
    let first_screen = app.view == View::Overview && !app.opened && !app.help;
    let mut lines = vec![chrome::header(app, width), chrome::tabs(app, width)];
    lines.extend(chrome::verdict(app, width, if first_screen && height >= 20 { 4 } else { 1 }));
    if app.begun && height >= 12 {
        lines.push(chrome::sight(&app.model, width));
    }
    let footer = chrome::footer(app, width);
    let room = height.saturating_sub(lines.len() + footer.len());
    app.page_lines = room.saturating_sub(2);
    lines.extend(body(app, width, room));
    lines.resize(height.saturating_sub(footer.len()), Line::default());
    lines.extend(footer);
    for (y, line) in (area.top()..area.bottom()).zip(&lines) {
        buffer.set_line(area.left(), y, line, area.width);
    }
}

fn body(app: &mut App, width: usize, height: usize) -> Block {
    let text = match app.view {
        _ if app.help => page::help(app.options.keys, width),
        _ if !app.begun => Block::new(),
        _ if app.opened => selected_page(app, width),
        View::Overview => return overview(app, width, height),
        View::Health => page::health(&app.model.report, width),
        View::Output => return output(app, width, height),
        view => return table_and_preview(app, view, width, height),
    };
    if text.len() <= height {
        return text;
    }
    let (room, all) = (height.saturating_sub(1), text.len());
    app.scroll = app.scroll.min(all - room);
    let place = format!("lines {}-{} of {all} · ↑↓ scroll", app.scroll + 1, app.scroll + room);
    let place = spread(Line::default(), line(place, theme::FAINT), width);
    text.into_iter().skip(app.scroll).take(room).chain([place]).collect()
}

fn selected_page(app: &mut App, width: usize) -> Block {
    app.table(app.focus()).map(|(list, cursor, model)| list.page(cursor, model, width)).unwrap_or_default()
}

fn table(app: &mut App, view: View, width: usize, height: usize) -> Block {
    let focused = app.focus() == view;
    app.table(view)
        .map(|(list, cursor, model)| list.draw(cursor, model, focused, width, height))
        .unwrap_or_default()
}

/// A table and, in the room that it leaves, the top of the selected row's page.
fn table_and_preview(app: &mut App, view: View, width: usize, height: usize) -> Block {
    let page_matters = matches!(view, View::Findings | View::Ports);
    let mut lines = table(
        app,
        view,
        width,
        if page_matters { (height * 2 / 5).max(TABLE_LINES).min(height) } else { height },
    );
    if view != View::Events && lines.len() + TABLE_LINES <= height {
        lines.push(Line::default());
        lines.extend(selected_page(app, width));
    }
    lines
}

fn overview(app: &mut App, width: usize, height: usize) -> Block {
    let roomy = height >= 30;
    let chart_lines =
        if roomy { height / 5 } else { (height / 5).min(height.saturating_sub(TABLE_LINES + 1)) };
    let mut lines = chart::pair(&app.model.history, TOTAL, chart::TRAFFIC, width, chart_lines);
    lines.extend(roomy.then(Line::default));
    let mut below = Block::new();
    if app.model.report.is_of_host() && height >= lines.len() + 2 * TABLE_LINES - 2 {
        below = table(app, View::Ports, width, (height - lines.len()) / 2);
        below.extend(roomy.then(Line::default));
    }
    let room = height.saturating_sub(lines.len() + below.len());
    let event_lines = room.saturating_sub(TABLE_LINES).min((height / 5).max(4));
    lines.extend(table(app, app.focus(), width, room - if event_lines > 1 { event_lines } else { 0 }));
    lines.extend(roomy.then(Line::default));
    lines.extend(below);
    if let room @ 2.. = height.saturating_sub(lines.len()) {
        lines.extend(page::latest_events(&app.model.report, None, width, room - 1));
    }
    lines
}

fn output(app: &mut App, width: usize, height: usize) -> Block {
    let text = page::output(&app.output, width);
    let room = height.saturating_sub(1).min(text.len());
    app.scroll = app.scroll.min(text.len() - room);
    let first = text.len() - room - app.scroll;
    let title = heading("Output of the command", "printed again when you leave", width);
    [title].into_iter().chain(text.into_iter().skip(first).take(room)).collect()
}
