//! Tables, as the text report and the dashboard share them: typed cells, and columns that make them.

use std::cmp::Ordering;
use std::fmt;
use std::io::{self, Write};

use crate::human::{self, UNKNOWN};
use crate::model::{Certainty, IaReport, Known, ProcessReport, Report};

/// One value of a table. It knows how it is written and how it sorts.
#[derive(Clone, Debug, PartialEq)]
pub enum Cell {
    Unknown,
    /// Text, which may come from outside.
    Text(String),
    /// A number that is written in full.
    Number(u64),
    /// A number that is written in three digits.
    Amount(f64),
    Bytes(u64),
    /// Bytes per second.
    Bandwidth(f64),
    /// Packets per second.
    PacketRate(f64),
    /// Nanoseconds since counting began.
    Moment(u64),
    /// Nanoseconds.
    Duration(u64),
    /// A share of a whole.
    Share(f64),
    /// A level and its limit.
    Level(u64, Option<u64>),
    /// A number that is not exact.
    Inexact(Certainty, Box<Self>),
}

impl Cell {
    /// The cell that `make` gives for `value`, if that is known.
    pub fn of<T>(value: Option<T>, make: impl FnOnce(T) -> Self) -> Self {
        value.map_or(Self::Unknown, make)
    }

    /// The cell that `make` gives for the number of `known`, with how well that is known.
    pub fn known(known: impl Into<Known>, make: impl FnOnce(u64) -> Self) -> Self {
        let known = known.into();
        match Self::of(known.best(), make) {
            cell if cell == Self::Unknown || known.certainty == Certainty::Exact => cell,
            cell => Self::Inexact(known.certainty, Box::new(cell)),
        }
    }

    /// A cell of text.
    pub fn text(text: impl ToString) -> Self {
        Self::Text(text.to_string())
    }

    /// Its size, unless it is text or unknown.
    pub fn magnitude(&self) -> Option<f64> {
        match *self {
            Self::Unknown | Self::Text(_) => None,
            Self::Inexact(_, ref cell) => cell.magnitude(),
            Self::Number(value)
            | Self::Bytes(value)
            | Self::Moment(value)
            | Self::Duration(value)
            | Self::Level(value, _) => Some(value as f64),
            Self::Amount(value) | Self::PacketRate(value) | Self::Bandwidth(value) | Self::Share(value) => {
                Some(value)
            }
        }
    }

    /// Orders two known cells of one column from least to greatest.
    pub fn compare(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Text(ours), Self::Text(theirs)) => ours.cmp(theirs),
            _ => self.magnitude().unwrap_or(-1.0).total_cmp(&other.magnitude().unwrap_or(-1.0)),
        }
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&match *self {
            Self::Unknown => UNKNOWN.to_owned(),
            Self::Inexact(certainty, ref cell) => format!("{}{cell}", human::mark(certainty)),
            Self::Text(ref text) => human::plain(text),
            Self::Number(value) | Self::Level(value, None) => value.to_string(),
            Self::Amount(value) => human::count(value),
            Self::Bytes(value) => human::bytes(value),
            Self::Bandwidth(bytes_per_s) => human::bandwidth(bytes_per_s),
            Self::PacketRate(rate) => format!("{} pkt/s", human::count(rate)),
            Self::Moment(ns) => human::moment(ns),
            Self::Duration(ns) => human::duration(ns),
            Self::Share(share) => human::percent(share),
            Self::Level(level, Some(limit)) => format!("{level}/{limit}"),
        })
    }
}

/// One object with its surroundings.
pub struct Row<'a, T> {
    pub report: &'a Report,
    /// The process and IA that it belongs to, if any.
    pub owner: Option<(&'a ProcessReport, &'a IaReport)>,
    pub it: &'a T,
}

impl<T> Row<'_, T> {
    /// A gain over the last interval, as a number per second.
    pub fn rate(&self, recent: impl Into<Known>) -> Cell {
        self.per_second(recent, Cell::Amount)
    }

    /// The bytes of the last interval, as a bandwidth.
    pub fn bandwidth(&self, recent_bytes: impl Into<Known>) -> Cell {
        self.per_second(recent_bytes, Cell::Bandwidth)
    }

    /// The cell that `make` gives for the rate of a gain over the last interval.
    pub fn per_second(&self, recent: impl Into<Known>, make: fn(f64) -> Cell) -> Cell {
        Cell::known(recent, |gain| Cell::of(self.report.rate(Some(gain)), make))
    }
}

/// The objects that `list` picks from each IA of `report`.
pub fn rows<'a, T: 'a>(report: &'a Report, list: fn(&IaReport) -> &[T]) -> impl Iterator<Item = Row<'a, T>> {
    report
        .ias()
        .flat_map(move |owner| list(owner.1).iter().map(move |it| Row { report, owner: Some(owner), it }))
}

/// Objects that belong to no IA.
pub fn ownerless<'a, T>(report: &'a Report, objects: &'a [T]) -> impl DoubleEndedIterator<Item = Row<'a, T>> {
    objects.iter().map(move |it| Row { report, owner: None, it })
}

/// One column of a table of `T`.
pub struct Column<T> {
    pub title: &'static str,
    /// Whether it holds amounts, which stand to the right, rather than names.
    pub amounts: bool,
    pub cell: fn(&Row<T>) -> Cell,
}

impl<T> Column<T> {
    /// A column of names.
    pub const fn names(title: &'static str, cell: fn(&Row<T>) -> Cell) -> Self {
        Self { title, amounts: false, cell }
    }

    /// A column of amounts.
    pub const fn amounts(title: &'static str, cell: fn(&Row<T>) -> Cell) -> Self {
        Self { title, amounts: true, cell }
    }
}

/// Writes an indented table as plain text, without the columns in which nothing is known.
pub fn write<T>(out: &mut impl Write, columns: &[Column<T>], rows: &[Row<T>]) -> io::Result<()> {
    let mut lines = vec![String::new(); rows.len() + 1];
    for column in columns {
        let cells: Vec<Cell> = rows.iter().map(column.cell).collect();
        if cells.iter().all(|cell| *cell == Cell::Unknown) {
            continue;
        }
        let texts: Vec<String> =
            [column.title.to_owned()].into_iter().chain(cells.iter().map(Cell::to_string)).collect();
        let width = texts.iter().map(|text| human::width(text)).max().unwrap_or(0);
        for (line, text) in lines.iter_mut().zip(&texts) {
            let padding = " ".repeat(width - human::width(text));
            line.extend(if column.amounts { ["  ", &padding, text] } else { ["  ", text, &padding] });
        }
    }
    lines.iter().try_for_each(|line| writeln!(out, "{}", line.trim_end()))
}
