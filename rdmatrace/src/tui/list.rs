//! A table that can be sorted, filtered and folded, with a selection that stays on its object.

use std::cmp::Reverse;
use std::fmt::Write;

use ratatui::style::Style;

use super::kinds::{Kind, Need, Slot};
use super::layout::{Block, Line, clip, fit, heading, line, span};
use super::theme;
use super::view_model::ViewModel;
use crate::human;
use crate::model::ProcessReport;
use crate::output::table::{Cell, Row};

/// How many idle rows stay when the others fold.
const IDLE_SHOWN: usize = 3;
/// How many rows from the top decide which columns say something.
const ROWS_JUDGED: usize = 100;
/// Columns up to this rank are fitted before any gap widens or any text is shown in full.
const MAIN_RANK: u8 = 6;
/// Room for the names of a usual row.
const NAMES_BYTES: usize = 96;
/// The columns before the first cell: the cursor and the sign of a finding.
const MARGIN: usize = 2;

/// What the user has chosen in one table, and the order that results.
#[derive(Debug, Default)]
pub struct Cursor {
    /// The column to sort by; none for the worst and busiest first.
    sort: Option<usize>,
    pub reversed: bool,
    pub filter: String,
    pub unfolded: bool,
    /// The key of the selected row. Until the user moves, the selection is whichever row is first.
    selected: Option<u64>,
    position: usize,
    /// The first row on the screen.
    offset: usize,
    /// Each row shown, as its place among the kind's rows and its key.
    order: Vec<(usize, u64)>,
    /// The rows that fold, whether or not they are folded now.
    pub foldable: usize,
    /// Whether `order` is that of the present report and choices.
    pub fresh: bool,
    /// Every row in the chosen order, with its key and whether it is idle. It outlasts a change of the filter.
    sorted: Vec<(usize, u64, bool)>,
    /// The choices that `sorted` is for.
    sorted_by: Option<(Option<usize>, bool)>,
    /// What a filter searches in each row. It is made once per report, not once per key.
    names: Vec<String>,
    /// The widest that each column has been, so that columns do not shift to and fro.
    widths: Vec<usize>,
    /// The columns last drawn.
    shown: Vec<usize>,
}

impl Cursor {
    /// Drops what was derived from the report before.
    pub fn forget_report(&mut self) {
        (self.fresh, self.sorted_by) = (false, None);
        self.names.clear();
    }

    /// Moves the selection by `rows`, and fixes it on the object there.
    pub fn step(&mut self, rows: isize) {
        self.position = self.position.saturating_add_signed(rows).min(self.order.len().saturating_sub(1));
        self.selected = self.order.get(self.position).map(|(_, key)| *key);
    }

    /// Sorts by the next column on the screen, and after the last by the default again.
    pub fn sort_by_next(&mut self) {
        self.sort = self.shown.iter().copied().find(|column| Some(*column) > self.sort);
        (self.reversed, self.fresh) = (false, false);
    }

    /// Whether the selection is fixed on an object that is still listed.
    pub fn is_fixed(&self) -> bool {
        self.selected.is_some()
    }

    /// The number of rows shown.
    pub fn rows(&self) -> usize {
        self.order.len()
    }
}

/// A table of any kind of object.
pub trait List: Sync {
    /// Brings the cursor's order up to date.
    fn arrange(&self, cursor: &mut Cursor, model: &ViewModel);
    /// A heading, the titles and the rows, in at most `height` lines.
    fn draw(
        &self,
        cursor: &mut Cursor,
        model: &ViewModel,
        focused: bool,
        width: usize,
        height: usize,
    ) -> Block;
    /// All about the selected row.
    fn page(&self, cursor: &Cursor, model: &ViewModel, width: usize) -> Block;
    /// The process of the selected row.
    fn process<'a>(&self, cursor: &Cursor, model: &'a ViewModel) -> Option<&'a ProcessReport>;
}

impl<T> Kind<T> {
    fn selected<'a>(&self, cursor: &Cursor, model: &'a ViewModel) -> Option<Row<'a, T>> {
        (self.rows)(&model.report).into_iter().nth(cursor.order.get(cursor.position)?.0)
    }

    /// What a filter searches: the row's names and the id of its finding, in lower case.
    fn names(&self, row: &Row<T>, model: &ViewModel) -> String {
        let mut text = String::with_capacity(NAMES_BYTES);
        for slot in self.slots.iter().filter(|slot| !slot.column.amounts) {
            let _ = match (slot.column.cell)(row) {
                Cell::Text(name) => write!(text, "{name} "),
                Cell::Number(number) => write!(text, "{number} "),
                _ => Ok(()),
            };
        }
        text.extend((self.finding)(row, model).map(|finding| finding.id.as_str()));
        text.make_ascii_lowercase();
        text
    }

    /// The places of `rows`, in the chosen order.
    fn sort(&self, rows: &[Row<T>], cursor: &Cursor, model: &ViewModel) -> Vec<usize> {
        let Some(column) = cursor.sort.map(|column| &self.slots[column].column) else {
            let mut order: Vec<usize> = (0..rows.len()).collect();
            order.sort_by_cached_key(|at| Reverse((self.rank)(&rows[*at], model)));
            cursor.reversed.then(|| order.reverse());
            return order;
        };
        let mut cells: Vec<(Cell, usize)> = rows.iter().map(column.cell).zip(0..).collect();
        cells.sort_by(|(ours, _), (theirs, _)| {
            let known =
                if column.amounts == cursor.reversed { ours.compare(theirs) } else { theirs.compare(ours) };
            (*ours == Cell::Unknown).cmp(&(*theirs == Cell::Unknown)).then(known)
        });
        cells.into_iter().map(|(_, at)| at).collect()
    }

    /// The columns that fit, most needed first, each with its width; and the gap between them.
    fn choose_columns(
        &self,
        cursor: &mut Cursor,
        rows: &[Row<T>],
        visible: &[Vec<Cell>],
        width: usize,
    ) -> (Vec<(usize, usize)>, usize) {
        cursor.widths.resize(self.slots.len(), 0);
        for (index, slot) in self.slots.iter().enumerate() {
            let widest =
                visible.iter().map(|cells| human::width(&cells[index].to_string())).max().unwrap_or(0);
            let title = slot.column.title.len() + usize::from(cursor.sort == Some(index));
            cursor.widths[index] = cursor.widths[index].max(widest).max(title);
        }
        let urgency = |index: &usize| {
            let Slot { column, need, .. } = &self.slots[*index];
            let mut cells = cursor.order.iter().take(ROWS_JUDGED).map(|(at, _)| (column.cell)(&rows[*at]));
            match *need {
                _ if cursor.sort == Some(*index) => 0,
                Need::Always => 0,
                Need::Rank(rank) if cells.any(|cell| cell != Cell::Unknown) => rank,
                Need::Rank(_) => u8::MAX,
                Need::IfVaried(rank) => {
                    let mut all = rows
                        .iter()
                        .step_by(rows.len().div_ceil(ROWS_JUDGED).max(1))
                        .map(column.cell)
                        .chain(cells);
                    let first = all.next();
                    if all.any(|cell| Some(cell) != first) { rank } else { 100 + rank }
                }
            }
        };
        let mut wanted: Vec<(u8, usize)> =
            (0..self.slots.len()).map(|index| (urgency(&index), index)).collect();
        wanted.sort_unstable();
        let least =
            |index: usize| cursor.widths[index].min(self.slots[index].shrinks_to.unwrap_or(usize::MAX));
        let main = wanted.iter().filter(|(urgency, _)| *urgency <= MAIN_RANK);
        let roomy = MARGIN + main.map(|(_, index)| cursor.widths[*index] + 2).sum::<usize>() <= width + 1;
        let gap = 1 + usize::from(roomy);
        let mut room = (width + gap).saturating_sub(MARGIN + 1);
        let mut chosen = Vec::new();
        for (urgency, index) in wanted {
            if urgency > MAIN_RANK {
                widen(&mut chosen, &cursor.widths, &mut room);
            }
            match room.checked_sub(least(index) + gap) {
                Some(rest) => room = rest,
                None if urgency <= MAIN_RANK => continue,
                None => break,
            }
            chosen.push((index, least(index)));
        }
        widen(&mut chosen, &cursor.widths, &mut room);
        chosen.sort_unstable();
        cursor.shown = chosen.iter().map(|(index, _)| *index).collect();
        (chosen, gap)
    }

    fn cells(&self, columns: &[(usize, usize)], gap: usize, cell: impl Fn(usize) -> (String, Style)) -> Line {
        let mut line = Line::default();
        for (at, &(index, column_width)) in columns.iter().enumerate() {
            let (text, style) = cell(index);
            let text = clip(&text, column_width);
            let gap = " ".repeat(if at == 0 { 1 } else { gap });
            let padding = " ".repeat(column_width.saturating_sub(human::width(&text)));
            let parts =
                if self.slots[index].column.amounts { [gap, padding, text] } else { [gap, text, padding] };
            line.push_span(span(parts.concat(), style));
        }
        line
    }

    fn note(&self, cursor: &Cursor, all: usize, on_screen: usize) -> String {
        let mut parts = Vec::new();
        if !cursor.filter.is_empty() {
            parts.push(format!("{} match \"{}\"", cursor.rows(), human::plain(&cursor.filter)));
        } else if cursor.rows() < all {
            parts.push(format!("{} idle folded", all - cursor.rows()));
        }
        if on_screen < cursor.rows() {
            parts.push(format!("rows {}-{}", cursor.offset + 1, cursor.offset + on_screen));
        }
        if cursor.sort.is_none() && all > 1 {
            parts.push(if cursor.reversed { "reversed" } else { self.order }.to_owned());
        }
        parts.join(" · ")
    }
}

/// Gives the room that is left to the columns whose text is cut.
fn widen(chosen: &mut [(usize, usize)], full_widths: &[usize], room: &mut usize) {
    for (index, width) in chosen {
        let more = (full_widths[*index] - *width).min(*room);
        (*width, *room) = (*width + more, *room - more);
    }
}

impl<T> List for Kind<T> {
    fn arrange(&self, cursor: &mut Cursor, model: &ViewModel) {
        if std::mem::replace(&mut cursor.fresh, true) {
            return;
        }
        let rows = (self.rows)(&model.report);
        let filter = cursor.filter.to_ascii_lowercase();
        let words: Vec<&str> = filter.split_whitespace().collect();
        if !words.is_empty() && cursor.names.is_empty() {
            cursor.names = rows.iter().map(|row| self.names(row, model)).collect();
        }
        if cursor.sorted_by.replace((cursor.sort, cursor.reversed)) != cursor.sorted_by {
            let facts: Vec<_> =
                rows.iter().map(|row| ((self.key)(row), (self.is_idle)(row, model))).collect();
            let sorted = self.sort(&rows, cursor, model).into_iter();
            cursor.sorted = sorted.map(|at| (at, facts[at].0, facts[at].1)).collect();
        }
        let mut idle = 0;
        let matching =
            cursor.sorted.iter().filter(|(at, ..)| words.iter().all(|word| cursor.names[*at].contains(word)));
        let shown = matching.filter(|(_, key, is_idle)| {
            let is_idle = words.is_empty() && *is_idle;
            idle += usize::from(is_idle);
            !is_idle || idle <= IDLE_SHOWN || cursor.unfolded || cursor.selected == Some(*key)
        });
        cursor.order = shown.map(|(at, key, _)| (*at, *key)).collect();
        cursor.foldable = idle.saturating_sub(IDLE_SHOWN);
        let found = cursor.order.iter().position(|(_, key)| Some(*key) == cursor.selected);
        let screen_line = cursor.position.saturating_sub(cursor.offset);
        cursor.selected = cursor.selected.filter(|_| found.is_some());
        cursor.position = found.unwrap_or(0);
        cursor.offset = cursor.position.saturating_sub(screen_line);
    }

    fn draw(
        &self,
        cursor: &mut Cursor,
        model: &ViewModel,
        focused: bool,
        width: usize,
        height: usize,
    ) -> Block {
        let rows = (self.rows)(&model.report);
        let room = height.saturating_sub(2).max(1).min(cursor.rows());
        let lowest = (cursor.position + 1).saturating_sub(room);
        cursor.offset = cursor.offset.min(cursor.position).max(lowest).min(cursor.rows() - room);
        let title = format!("{} ({})", self.title, rows.len());
        let mut block = vec![heading(title, &self.note(cursor, rows.len(), room), width)];
        if room == 0 {
            let why = if rows.is_empty() { self.if_none } else { "Nothing matches. Esc clears the filter." };
            block.push(line(format!("   {why}"), theme::FAINT));
            return block;
        }
        let visible: Vec<&Row<T>> =
            cursor.order[cursor.offset..][..room].iter().map(|(at, _)| &rows[*at]).collect();
        let cells: Vec<Vec<Cell>> = visible
            .iter()
            .map(|row| self.slots.iter().map(|slot| (slot.column.cell)(row)).collect())
            .collect();
        let (columns, gap) = self.choose_columns(cursor, &rows, &cells, width);
        let mut titles = self.cells(&columns, gap, |index| {
            let column = &self.slots[index].column;
            match (cursor.sort == Some(index), column.amounts == cursor.reversed) {
                (false, _) => (column.title.to_owned(), theme::FAINT.bold()),
                (true, rising) => (format!("{}{}", column.title, if rising { '▲' } else { '▼' }), theme::KEY),
            }
        });
        titles.spans.insert(0, " ".repeat(MARGIN).into());
        block.push(titles);
        for (at, (row, cells)) in visible.into_iter().zip(&cells).enumerate() {
            let severity = (self.finding)(row, model).map(|finding| theme::severity(finding.severity));
            let (sign, tone) =
                severity.unwrap_or((" ", if (self.is_gone)(row) { theme::FAINT } else { theme::PLAIN }));
            let selected = focused && cursor.offset + at == cursor.position;
            let mut line = self.cells(&columns, gap, |index| {
                let nothing = cells[index] == Cell::Unknown || cells[index].magnitude() == Some(0.0);
                (
                    cells[index].to_string(),
                    if nothing && self.slots[index].column.amounts { theme::FAINT } else { tone },
                )
            });
            line.spans.insert(0, span(format!("{}{sign}", if selected { '›' } else { ' ' }), tone.bold()));
            if selected {
                line = fit(line, width);
                let style = severity.map_or(theme::SELECTED, |(_, tone)| tone.reversed().bold());
                line.spans.iter_mut().for_each(|piece| piece.style = style);
            }
            block.push(line);
        }
        block
    }

    fn page(&self, cursor: &Cursor, model: &ViewModel, width: usize) -> Block {
        self.selected(cursor, model).map(|row| (self.page)(&row, model, width)).unwrap_or_default()
    }

    fn process<'a>(&self, cursor: &Cursor, model: &'a ViewModel) -> Option<&'a ProcessReport> {
        Some(self.selected(cursor, model)?.owner?.0)
    }
}
