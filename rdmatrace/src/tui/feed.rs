//! The interface between a feed of reports and the dashboard.

use std::cell::RefCell;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use ratatui::crossterm::event;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::app::{App, Message};
use super::keys::Binding;
use super::terminal::Screen;
use super::view_model::Digest;
use crate::model::Report;

/// How long after closing a key may still be taken from the terminal.
const INPUT_PATIENCE: Duration = Duration::from_millis(100);
/// Messages that may wait for a slow terminal. Beyond that the feed waits, so reports cannot pile up.
const MESSAGES_QUEUED: usize = 8;

/// What a feed says of itself.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// What the dashboard says until the first report, such as "Attaching to pid 4242".
    pub waiting: String,
    /// The feed's own keys, with [`Action::Feed`](super::keys::Action::Feed). They override common keys.
    pub keys: &'static [Binding],
    /// Whether there is a launched command, whose output has a view.
    pub has_output: bool,
}

/// What the user asks of the feed.
#[derive(Debug)]
pub enum Request {
    /// The dashboard has closed.
    Quit,
    /// Start a new window.
    Reset,
    /// Save this report, which is the one on the screen.
    Export(Arc<Report>),
    /// One of the feed's own keys, with the process of the selected row.
    Feed { action: &'static str, pid: Option<u32> },
}

/// An open dashboard. Dropping it gives the terminal back.
pub struct Dashboard {
    messages: mpsc::SyncSender<Message>,
    requests: UnboundedReceiver<Request>,
    thread: Option<JoinHandle<io::Result<()>>>,
    /// The reports that the dashboard may still have. Freeing a large one takes milliseconds, so that is done here.
    shown: RefCell<Vec<Arc<Report>>>,
}

impl Dashboard {
    /// Takes over the terminal and draws the first frame. Call it before launching a command.
    pub fn open(options: Options) -> Result<Self> {
        let mut screen = Screen::take().context("cannot take over the terminal; use `rdmatrace stat`")?;
        let mut app = App::new(options);
        screen.draw(&mut app)?;
        let (messages, inbox) = mpsc::sync_channel(MESSAGES_QUEUED);
        let (asker, requests) = unbounded_channel();
        let closed = Arc::new(AtomicBool::new(false));
        let (inputs, is_closed) = (messages.clone(), Arc::clone(&closed));
        thread::Builder::new().name("keys".to_owned()).spawn(move || read_input(&inputs, &is_closed))?;
        let thread = thread::Builder::new().name("dashboard".to_owned()).spawn(move || {
            let result = serve(app, screen, &inbox, &asker);
            closed.store(true, Ordering::Relaxed);
            result
        })?;
        Ok(Self { messages, requests, thread: Some(thread), shown: RefCell::default() })
    }

    /// Shows a report. Charts gain a point if it is later than the last one, and are cut back if it is earlier.
    pub fn show(&self, report: Report) {
        let (report, mut shown) = (Arc::new(report), self.shown.borrow_mut());
        shown.retain(|report| Arc::strong_count(report) > 1);
        self.send(Message::Report(Digest::of(Arc::clone(&report))));
        shown.push(report);
    }

    /// Shows the feed's position in the header, in place of the clock.
    pub fn set_position(&self, position: impl Into<String>) {
        self.send(Message::Position(position.into()));
    }

    /// Shows a remark in the footer until the next key.
    pub fn remark(&self, text: impl Into<String>) {
        self.send(Message::Remark(text.into()));
    }

    /// Shows the latest output of the launched command.
    pub fn set_output(&self, text: String) {
        self.send(Message::Output(text));
    }

    /// Forgets the charts and the selection, because the next report is of another run.
    pub fn start_over(&self, options: Options) {
        self.send(Message::StartOver(options));
    }

    /// Waits for the user's next request. It is safe to cancel.
    pub async fn request(&mut self) -> Request {
        self.requests.recv().await.unwrap_or(Request::Quit)
    }

    /// Gives the terminal back, and tells whether drawing had failed.
    pub fn close(mut self) -> Result<()> {
        let drawn = self.stop().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        drawn.context("cannot draw on the terminal")
    }

    fn send(&self, message: Message) {
        // A dashboard that has closed says so through `request`.
        let _ = self.messages.send(message);
    }

    fn stop(&mut self) -> thread::Result<io::Result<()>> {
        self.send(Message::Close);
        self.thread.take().map_or(Ok(Ok(())), JoinHandle::join)
    }
}

impl Drop for Dashboard {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

fn read_input(messages: &mpsc::SyncSender<Message>, closed: &AtomicBool) {
    while !closed.load(Ordering::Relaxed) {
        let message = match event::poll(INPUT_PATIENCE) {
            Ok(false) => continue,
            Ok(true) => event::read().map_or(Message::Close, Message::Input),
            Err(_) => Message::Close,
        };
        if messages.send(message).is_err() {
            break;
        }
    }
}

fn serve(
    mut app: App,
    mut screen: Screen,
    inbox: &mpsc::Receiver<Message>,
    requests: &UnboundedSender<Request>,
) -> io::Result<()> {
    while let Ok(first) = inbox.recv() {
        for message in [first].into_iter().chain(inbox.try_iter().take(MESSAGES_QUEUED)) {
            match app.handle(message) {
                Some(Request::Quit) => return Ok(()),
                Some(request) => drop(requests.send(request)),
                None => {}
            }
        }
        screen.draw(&mut app)?;
    }
    Ok(())
}
