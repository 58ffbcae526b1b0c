//! The one table of keys. The dispatch, the footer, the help and the manual all come from it.

use KeyCode::*;
pub use ratatui::crossterm::event::KeyCode;

/// What a key does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Up,
    Down,
    PageUp,
    PageDown,
    First,
    Last,
    NextView,
    PreviousView,
    /// Go to the view whose digit was pressed.
    View,
    Open,
    Back,
    Sort,
    Reverse,
    Filter,
    Idle,
    Pause,
    Reset,
    Export,
    Help,
    Quit,
    /// A feed's own, which reaches it under this name.
    Feed(&'static str),
}

/// What is on the screen, as far as it decides which keys apply.
#[derive(Clone, Copy, Debug, Default)]
pub struct Situation {
    /// A table has the focus.
    pub table: bool,
    /// A row is selected in it.
    pub row: bool,
    /// It has idle rows to fold or to show.
    pub idle: bool,
    /// The selection belongs to a running process.
    pub process: bool,
    /// There is a page, a filter or the help to leave.
    pub nested: bool,
}

/// One row of the table.
#[derive(Clone, Copy, Debug)]
pub struct Binding {
    pub codes: &'static [KeyCode],
    /// The keys, as the help names them. The footer shows the first word.
    pub label: &'static str,
    pub action: Action,
    /// Its word in the footer; empty to leave it out.
    pub footer: &'static str,
    pub help: &'static str,
    pub applies: fn(&Situation) -> bool,
}

impl Binding {
    /// A binding that always applies.
    pub const fn new(
        codes: &'static [KeyCode],
        label: &'static str,
        action: Action,
        footer: &'static str,
        help: &'static str,
    ) -> Self {
        Self { codes, label, action, footer, help, applies: |_| true }
    }

    /// This binding, only where `applies` says so.
    pub const fn when(self, applies: fn(&Situation) -> bool) -> Self {
        Self { applies, ..self }
    }
}

const DIGITS: &[KeyCode] =
    &[Char('1'), Char('2'), Char('3'), Char('4'), Char('5'), Char('6'), Char('7'), Char('8'), Char('9')];

/// The keys that every feed has. A narrow footer drops the later ones first, but for the last two.
#[rustfmt::skip]
pub const COMMON: &[Binding] = &[
    Binding::new(&[Up, Char('k')], "↑ k", Action::Up, "", "Move or scroll up"),
    Binding::new(&[Down, Char('j')], "↓ j", Action::Down, "", "Move or scroll down"),
    Binding::new(&[PageUp], "PgUp", Action::PageUp, "", "A page up"),
    Binding::new(&[PageDown], "PgDn", Action::PageDown, "", "A page down"),
    Binding::new(&[Home, Char('g')], "Home g", Action::First, "", "To the top"),
    Binding::new(&[End, Char('G')], "End G", Action::Last, "", "To the bottom"),
    Binding::new(&[Enter], "Enter", Action::Open, "open", "Open the selected object").when(|now| now.row),
    Binding::new(&[Esc], "Esc", Action::Back, "back", "Close the page, or clear the filter").when(|now| now.nested),
    Binding::new(&[Char('s')], "s", Action::Sort, "sort", "Sort by the next column").when(|now| now.table),
    Binding::new(&[Char('S')], "S", Action::Reverse, "", "Reverse the order").when(|now| now.table),
    Binding::new(&[Char('/')], "/", Action::Filter, "filter", "Keep the rows with these words").when(|now| now.table),
    Binding::new(&[Char(' ')], "Space", Action::Pause, "pause", "Hold the screen; counting goes on"),
    Binding::new(&[Char('r')], "r", Action::Reset, "reset", "Start a new window from zero"),
    Binding::new(&[Char('e')], "e", Action::Export, "export", "Save this window as a JSON file"),
    Binding::new(&[Char('i')], "i", Action::Idle, "idle", "Show or fold the idle rows").when(|now| now.idle),
    Binding::new(&[Tab, Right], "Tab →", Action::NextView, "view", "The next view"),
    Binding::new(&[BackTab, Left], "Shift-Tab ←", Action::PreviousView, "", "The previous view"),
    Binding::new(DIGITS, "1-9", Action::View, "", "The view with that number"),
    Binding::new(&[Char('?'), F(1)], "? F1", Action::Help, "help", "Show or close the help"),
    Binding::new(&[Char('q')], "q Ctrl-C", Action::Quit, "quit", "Quit; the targets run on"),
];

/// The action that starts tracing the selected process.
pub const TRACE: &str = "trace";

/// The key of the host's overview.
pub const HOST: &[Binding] =
    &[Binding::new(&[Char('t')], "t", Action::Feed(TRACE), "trace", "Trace the selected process")
        .when(|now| now.process)];

/// The key of a trace that was started from there.
pub const PICKED: &[Binding] =
    &[Binding::new(&[Char('h')], "h", Action::Feed("host"), "host", "Stop tracing; back to the host")];

/// A feed's bindings, then the common ones that they leave a key to.
pub fn bindings(feed: &'static [Binding]) -> impl Iterator<Item = &'static Binding> {
    let is_free = move |code: &KeyCode| feed.iter().all(|own| !own.codes.contains(code));
    feed.iter().chain(COMMON.iter().filter(move |common| common.codes.iter().any(is_free)))
}

/// `bindings` as a table of the manual.
pub fn markdown<'a>(bindings: impl IntoIterator<Item = &'a Binding>) -> String {
    let row = |binding: &Binding| format!("| `{}` | {} |\n", binding.label.replace(' ', "` `"), binding.help);
    ["| Keys | What they do |\n|---|---|\n".to_owned()]
        .into_iter()
        .chain(bindings.into_iter().map(row))
        .collect()
}
