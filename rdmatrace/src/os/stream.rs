//! Output whose reader may stop reading. It waits for that reader, but not once we have been told to stop.

use std::io::{self, Stderr, Stdout, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};

/// How long a reader may take nothing, once we have been told to stop.
const PATIENCE: Duration = Duration::from_secs(2);
const POLL_MS: u8 = 100;
/// The log lines that may wait for their reader. More are dropped.
const LOG_LINES_QUEUED: usize = 10_000;

static TOLD_TO_STOP: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// From now on, `signal` makes every stream give up on a reader that has stopped.
pub fn give_up_after(signal: i32) -> io::Result<()> {
    signal_hook::flag::register(signal, Arc::clone(&TOLD_TO_STOP)).map(drop)
}

/// An unbuffered writer to a pipe, a terminal, a socket or a file.
pub struct Stream<F>(pub F);

/// Standard output.
pub fn stdout() -> Stream<Stdout> {
    Stream(io::stdout())
}

/// Standard error.
pub fn stderr() -> Stream<Stderr> {
    Stream(io::stderr())
}

impl<F: AsFd> Write for Stream<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let began = Instant::now();
        while matches!(
            poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLOUT)], POLL_MS),
            Ok(0) | Err(Errno::EINTR)
        ) {
            if TOLD_TO_STOP.load(Ordering::Relaxed) && began.elapsed() > PATIENCE {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "its reader has stopped reading"));
            }
        }
        // A pipe that is ready has room for this much.
        Ok(nix::unistd::write(&self.0, &bytes[..bytes.len().min(libc::PIPE_BUF)])?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Standard error for log lines, which never makes their writer wait.
#[derive(Clone)]
pub struct Log(mpsc::SyncSender<LogMessage>);

enum LogMessage {
    Line(Vec<u8>),
    /// It is closed once all before it is written.
    Mark(#[expect(dead_code, reason = "only its closing matters")] mpsc::Sender<()>),
}

impl Log {
    /// Starts the thread that writes the lines.
    pub fn start() -> Self {
        let (sender, messages) = mpsc::sync_channel(LOG_LINES_QUEUED);
        thread::spawn(move || {
            for message in messages {
                if let LogMessage::Line(line) = message {
                    let _ = stderr().write_all(&line);
                }
            }
        });
        Self(sender)
    }

    /// Waits, for a limited time, until the lines so far are written.
    pub fn finish(&self) {
        let (mark, written) = mpsc::channel();
        let _ = self.0.try_send(LogMessage::Mark(mark));
        let _ = written.recv_timeout(PATIENCE);
    }
}

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = self.0.try_send(LogMessage::Line(line.to_vec()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
