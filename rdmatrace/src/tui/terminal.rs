//! Takes the terminal, and gives it back however the program ends.

use std::io::{self, BufWriter, Stdout, Write};
use std::mem::ManuallyDrop;
use std::sync::{Mutex, PoisonError};
use std::{env, panic};

use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::terminal::{disable_raw_mode, enable_raw_mode};
use ratatui::style::Color;

use super::app::App;
use super::screen;
use super::watchdog::Watchdog;
use crate::os::stream::{Stream, stdout};

/// Switches to the alternate screen and clears it.
const ENTER: &[u8] = b"\x1b[?1049h\x1b[2J";
/// Resets the text's style, shows the cursor, and returns to the main screen.
pub const LEAVE: &[u8] = b"\x1b[0m\x1b[?25h\x1b[?1049l";
/// Room for a whole frame, which then reaches the terminal without a pause.
const FRAME_BYTES: usize = 1 << 17;

/// Present while the terminal is ours.
static TAKEN: Mutex<Option<Watchdog>> = Mutex::new(None);

/// The terminal, in raw mode and on its alternate screen until this is dropped.
pub struct Screen {
    /// Dropping it would print, and so panic, if the terminal has hung up.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<BufWriter<Stream<Stdout>>>>>,
    colour: bool,
}

fn give_back() {
    if let Some(watchdog) = TAKEN.lock().unwrap_or_else(PoisonError::into_inner).take() {
        // Nothing can be done for a terminal that has gone.
        let _ = stdout().write_all(LEAVE);
        let _ = disable_raw_mode();
        watchdog.dismiss();
    }
}

impl Screen {
    /// Takes the terminal.
    pub fn take() -> io::Result<Self> {
        let terminal = Terminal::new(CrosstermBackend::new(BufWriter::with_capacity(FRAME_BYTES, stdout())))?;
        *TAKEN.lock().unwrap_or_else(PoisonError::into_inner) = Some(Watchdog::start()?);
        let screen = Self {
            terminal: ManuallyDrop::new(terminal),
            colour: env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
        };
        let report_panic = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            give_back();
            report_panic(info);
        }));
        enable_raw_mode()?;
        stdout().write_all(ENTER)?;
        Ok(screen)
    }

    /// Draws `app`, unless a panic has given the terminal back.
    pub fn draw(&mut self, app: &mut App) -> io::Result<()> {
        if TAKEN.lock().unwrap_or_else(PoisonError::into_inner).is_none() {
            return Ok(());
        }
        let drawn = self.terminal.draw(|frame| {
            let buffer = frame.buffer_mut();
            screen::draw(app, buffer);
            if !self.colour {
                buffer.content.iter_mut().for_each(|cell| (cell.fg, cell.bg) = (Color::Reset, Color::Reset));
            }
        });
        drawn.map(drop)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        give_back();
    }
}
