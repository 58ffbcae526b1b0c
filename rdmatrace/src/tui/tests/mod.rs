//! The dashboard without a terminal: keys and reports go in, and text comes out.

mod behaviour;
mod terminal;
mod views;

use std::sync::Arc;

use ratatui::buffer::Buffer;
use ratatui::crossterm::event::{Event as Input, KeyCode};
use ratatui::layout::Rect;

use super::app::{App, Message};
use super::{Options, Request, keys, screen};
use crate::model::Report;

struct Bench {
    app: App,
    size: (u16, u16),
}

impl Bench {
    fn new(size: (u16, u16)) -> Self {
        let options = Options { waiting: "Attaching to pid 7994".to_owned(), keys: &[], has_output: true };
        Self { app: App::new(options), size }
    }

    fn show(&mut self, report: Report) {
        self.app.handle(Message::Report(super::view_model::Digest::of(Arc::new(report))));
    }

    /// Types `keys`, with a frame after each, and gives the last request.
    fn press(&mut self, keys: &str) -> Option<Request> {
        let mut request = None;
        for key in keys.chars() {
            let code = match key {
                '\n' => KeyCode::Enter,
                '\t' => KeyCode::Tab,
                '\x1b' => KeyCode::Esc,
                other => KeyCode::Char(other),
            };
            request = self.app.handle(Message::Input(Input::Key(code.into()))).or(request);
            self.screen();
        }
        request
    }

    fn screen(&mut self) -> String {
        let mut buffer = Buffer::empty(Rect::new(0, 0, self.size.0, self.size.1));
        screen::draw(&mut self.app, &mut buffer);
        let lines = buffer.content.chunks(self.size.0.max(1).into());
        lines
            .map(|cells| {
                cells.iter().map(|cell| cell.symbol()).collect::<String>().trim_end().to_owned() + "\n"
            })
            .collect()
    }

    /// The number and the text of the line that holds the selection.
    fn selection(&mut self) -> (usize, String) {
        self.screen().lines().map(str::to_owned).enumerate().find(|(_, line)| line.starts_with('›')).unwrap()
    }
}

#[test]
fn the_manual_has_every_key() {
    let table = keys::markdown(keys::COMMON.iter().chain(keys::HOST).chain(keys::PICKED));
    crate::fixtures::assert_page_is_current("dashboard.md", &format!("\n{table}"));
}
