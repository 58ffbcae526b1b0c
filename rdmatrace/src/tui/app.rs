//! What the dashboard remembers, and how keys and the feed change it. No I/O happens here.

use std::sync::Arc;

use foldhash::HashMap;
use ratatui::crossterm::event::{Event as Input, KeyCode, KeyEvent, KeyEventKind, KeyModifiers};

use super::feed::{Options, Request};
use super::keys::{self, Action, Situation};
use super::kinds;
use super::list::{Cursor, List};
use super::view_model::{Digest, ViewModel};

/// What reaches the dashboard.
pub enum Message {
    Input(Input),
    Report(Digest),
    Position(String),
    Remark(String),
    Output(String),
    StartOver(Options),
    Close,
}

/// The views, in the order of their digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum View {
    #[default]
    Overview,
    Ias,
    Eps,
    Evds,
    Ports,
    Events,
    Findings,
    Health,
    Output,
}

const VIEWS: [(View, &str); 9] = [
    (View::Overview, "Overview"),
    (View::Ias, "IA"),
    (View::Eps, "EP"),
    (View::Evds, "EVD"),
    (View::Ports, "Ports"),
    (View::Events, "Events"),
    (View::Findings, "Findings"),
    (View::Health, "Health"),
    (View::Output, "Output"),
];

impl View {
    /// The table that this view is.
    pub fn list(self) -> Option<&'static dyn List> {
        match self {
            Self::Ias => Some(&kinds::IAS),
            Self::Eps => Some(&kinds::EPS),
            Self::Evds => Some(&kinds::EVDS),
            Self::Ports => Some(&kinds::PORTS),
            Self::Events => Some(&kinds::EVENTS),
            Self::Findings => Some(&kinds::FINDINGS),
            Self::Overview | Self::Health | Self::Output => None,
        }
    }
}

/// The whole state of the dashboard.
#[derive(Default)]
pub struct App {
    pub options: Options,
    pub model: ViewModel,
    /// Whether a report has come.
    pub begun: bool,
    pub view: View,
    /// Whether the selected row's page covers the view.
    pub opened: bool,
    pub help: bool,
    /// Whether keys go to the filter.
    pub typing: bool,
    pub paused: bool,
    /// The latest report that came during the pause.
    held: Option<Digest>,
    /// How far a page is scrolled: from its top, or for the output from its end.
    pub scroll: usize,
    /// The lines that a page key moves by.
    pub page_lines: usize,
    pub position: Option<String>,
    pub remark: Option<String>,
    pub output: String,
    cursors: HashMap<View, Cursor>,
}

impl App {
    /// A dashboard that waits for its first report.
    pub fn new(options: Options) -> Self {
        Self { options, ..Self::default() }
    }

    /// The views that there are, with their names.
    pub fn views(&self) -> &'static [(View, &'static str)] {
        &VIEWS[..VIEWS.len() - usize::from(!self.options.has_output)]
    }

    /// The view whose table takes the keys. The overview lends them to its main table.
    pub fn focus(&self) -> View {
        match self.view {
            View::Overview if self.model.report.is_of_host() => View::Ias,
            View::Overview => View::Eps,
            view => view,
        }
    }

    /// The table of `view`, in its present order.
    pub fn table(&mut self, view: View) -> Option<(&'static dyn List, &mut Cursor, &ViewModel)> {
        let (list, cursor) = (view.list()?, self.cursors.entry(view).or_default());
        list.arrange(cursor, &self.model);
        Some((list, cursor, &self.model))
    }

    /// The filter of the table in focus.
    pub fn filter(&self) -> &str {
        self.cursors.get(&self.focus()).map_or("", |cursor| &cursor.filter)
    }

    fn selected_pid(&mut self) -> Option<u32> {
        let (list, cursor, model) = self.table(self.focus())?;
        list.process(cursor, model).filter(|process| !process.exited)?.pid
    }

    /// What decides which keys apply.
    pub fn situation(&mut self) -> Situation {
        let covered = self.opened || self.help;
        let table = self
            .table(self.focus())
            .filter(|_| !covered)
            .map(|(_, cursor, _)| (cursor.rows(), cursor.foldable));
        Situation {
            table: table.is_some(),
            row: table.is_some_and(|(rows, _)| rows > 0),
            idle: table.is_some_and(|(_, foldable)| foldable > 0),
            process: !self.help && self.selected_pid().is_some(),
            nested: covered || !self.filter().is_empty(),
        }
    }

    /// Takes in a message, and tells what the feed is to do about it.
    pub fn handle(&mut self, message: Message) -> Option<Request> {
        match message {
            Message::Input(Input::Key(key)) if key.kind != KeyEventKind::Release => return self.press(key),
            Message::Input(_) => {}
            Message::Report(report) if self.paused => self.held = Some(report),
            Message::Report(report) => self.show(report),
            Message::Position(position) => self.position = Some(position),
            Message::Remark(remark) => self.remark = Some(remark),
            Message::Output(_) if self.paused => {}
            Message::Output(output) => self.output = output,
            Message::StartOver(options) => *self = Self::new(options),
            Message::Close => return Some(Request::Quit),
        }
        None
    }

    fn show(&mut self, report: Digest) {
        self.model.set(report);
        self.begun = true;
        self.cursors.values_mut().for_each(Cursor::forget_report);
        // A page never turns into that of another object.
        self.opened = self.opened && self.table(self.focus()).is_some_and(|(_, cursor, _)| cursor.is_fixed());
    }

    fn press(&mut self, key: KeyEvent) -> Option<Request> {
        self.remark = None;
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return (key.code == KeyCode::Char('c')).then_some(Request::Quit);
        }
        if self.typing {
            self.type_filter(key.code);
            return None;
        }
        let binding = keys::bindings(self.options.keys).find(|binding| binding.codes.contains(&key.code))?;
        (binding.applies)(&self.situation()).then(|| self.act(binding.action, key.code))?
    }

    fn type_filter(&mut self, code: KeyCode) {
        self.typing = !matches!(code, KeyCode::Enter | KeyCode::Esc);
        self.rearrange(|cursor| match code {
            KeyCode::Char(character) => cursor.filter.push(character),
            KeyCode::Backspace => drop(cursor.filter.pop()),
            KeyCode::Esc => cursor.filter.clear(),
            _ => {}
        });
    }

    fn rearrange(&mut self, change: impl FnOnce(&mut Cursor)) {
        let cursor = self.cursors.entry(self.focus()).or_default();
        change(cursor);
        cursor.fresh = false;
    }

    fn act(&mut self, action: Action, code: KeyCode) -> Option<Request> {
        let (views, page) = (self.views().len(), self.page_lines.max(1) as isize);
        match action {
            Action::Up => self.step(-1),
            Action::Down => self.step(1),
            Action::PageUp => self.step(-page),
            Action::PageDown => self.step(page),
            Action::First => self.step(-isize::MAX),
            Action::Last => self.step(isize::MAX),
            Action::NextView => self.go((self.view as usize + 1) % views),
            Action::PreviousView => self.go((self.view as usize + views - 1) % views),
            Action::View => self.go(code.as_char()?.to_digit(10)? as usize - 1),
            Action::Open => {
                self.step(0);
                (self.opened, self.scroll) = (true, 0);
            }
            Action::Back if self.help => (self.help, self.scroll) = (false, 0),
            Action::Back if self.opened => self.opened = false,
            Action::Back => self.rearrange(|cursor| cursor.filter.clear()),
            Action::Sort => self.rearrange(Cursor::sort_by_next),
            Action::Reverse => self.rearrange(|cursor| cursor.reversed ^= true),
            Action::Idle => self.rearrange(|cursor| cursor.unfolded ^= true),
            Action::Filter => self.typing = true,
            Action::Help => (self.help, self.scroll) = (!self.help, 0),
            Action::Pause if self.paused => self.resume(),
            Action::Pause => self.paused = true,
            Action::Reset => {
                self.resume();
                return Some(Request::Reset);
            }
            Action::Export => return self.begun.then(|| Request::Export(Arc::clone(&self.model.report))),
            Action::Quit => return Some(Request::Quit),
            Action::Feed(action) => return Some(Request::Feed { action, pid: self.selected_pid() }),
        }
        None
    }

    fn resume(&mut self) {
        self.paused = false;
        if let Some(report) = self.held.take() {
            self.show(report);
        }
    }

    fn step(&mut self, lines: isize) {
        let covered = self.opened || self.help;
        let from_end = self.view == View::Output && !covered;
        match self.table(self.focus()).filter(|_| !covered) {
            Some((_, cursor, _)) => cursor.step(lines),
            None => self.scroll = self.scroll.saturating_add_signed(if from_end { -lines } else { lines }),
        }
    }

    fn go(&mut self, index: usize) {
        if let Some((view, _)) = self.views().get(index) {
            (self.view, self.opened, self.help, self.scroll) = (*view, false, false, 0);
        }
    }
}
