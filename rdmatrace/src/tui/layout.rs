//! Fits lines of text to a width, and blocks of lines beside each other.

use ratatui::style::Style;
use ratatui::text::{self, Span};

use super::theme;
use crate::human;

/// One line of the screen.
pub type Line = text::Line<'static>;
/// Lines that stay together.
pub type Block = Vec<Line>;

/// The columns between blocks.
const GUTTER: usize = 2;

/// A piece of text in one style.
pub fn span(text: impl Into<String>, style: Style) -> Span<'static> {
    Span::styled(text.into(), style)
}

/// A line in one style.
pub fn line(text: impl Into<String>, style: Style) -> Line {
    span(text, style).into()
}

/// `text`, cut with an ellipsis if it is wider than `width`.
pub fn clip(text: &str, width: usize) -> String {
    if human::width(text) <= width {
        return text.to_owned();
    }
    let mut room = width.saturating_sub(1);
    let fits = |character: &char| {
        let rest = room.checked_sub(human::width(character.encode_utf8(&mut [0; 4])));
        rest.inspect(|rest| room = *rest).is_some()
    };
    text.chars().take_while(fits).chain((width > 0).then_some('…')).collect()
}

/// `line`, cut or padded to exactly `width`.
pub fn fit(line: Line, width: usize) -> Line {
    let mut room = width;
    let mut fitted = Line::default();
    for piece in line.spans {
        let text = clip(&piece.content, room);
        room = room.saturating_sub(human::width(&text));
        fitted.push_span(span(text, piece.style));
    }
    fitted.push_span(" ".repeat(room));
    fitted
}

/// `left` and `right` at the two ends of a line. The left gives way.
pub fn spread(left: Line, right: Line, width: usize) -> Line {
    let mut line = fit(left, width.saturating_sub(right.width() + 1));
    line.push_span(" ");
    line.extend(right.spans);
    line
}

/// A rule with a title at its left and, if there is room, a note at its right.
pub fn heading(title: impl Into<Line>, note: &str, width: usize) -> Line {
    let mut line: Line = title.into();
    line.spans.iter_mut().for_each(|piece| piece.style = piece.style.bold());
    let fits = !note.is_empty() && line.width() + human::width(note) + 3 <= width;
    let note = if fits { format!(" {note}") } else { String::new() };
    let rule = "─".repeat(width.saturating_sub(line.width() + 1 + human::width(&note)));
    line.push_span(span(format!(" {rule}{note}"), theme::FAINT));
    line
}

/// Prose wrapped to `width`, hanging from `label`.
pub fn paragraph(label: Span<'static>, text: &str, width: usize) -> Block {
    let indent = label.width();
    let mut label = Some(label);
    let hang =
        |text| Line::from(vec![label.take().unwrap_or_else(|| " ".repeat(indent).into()), Span::from(text)]);
    human::wrap(text, width.saturating_sub(indent)).into_iter().map(hang).collect()
}

/// Equal columns across a width.
#[derive(Clone, Copy)]
pub struct Columns {
    count: usize,
    /// The width of each.
    pub width: usize,
}

impl Columns {
    /// As many columns as fit in `width`, up to `most`, if each is at least `least` wide.
    pub fn new(width: usize, least: usize, most: usize) -> Self {
        let count = ((width + GUTTER) / (least + GUTTER)).clamp(1, most);
        Self { count, width: (width + GUTTER) / count - GUTTER }
    }

    /// Puts each block under the shortest column so far.
    pub fn flow(self, blocks: impl IntoIterator<Item = Block>) -> Block {
        let mut columns = vec![Block::new(); self.count];
        for block in blocks.into_iter().filter(|block| !block.is_empty()) {
            if let Some(column) = columns.iter_mut().min_by_key(|column| column.len()) {
                column.extend((!column.is_empty()).then(Line::default));
                column.extend(block);
            }
        }
        let mut lines = vec![Line::default(); columns.iter().map(Vec::len).max().unwrap_or(0)];
        for column in columns {
            let mut pieces = column.into_iter();
            for line in &mut lines {
                line.extend(fit(pieces.next().unwrap_or_default(), self.width).spans);
                line.push_span(" ".repeat(GUTTER));
            }
        }
        lines
    }
}
