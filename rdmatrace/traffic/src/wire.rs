//! The TCP connection between two generators: bounded lines of JSON, and blank lines as a heartbeat.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::verbs;

/// The longest line. The longest that we send is a third of it.
const MAX_LINE_BYTES: usize = 16 << 10;
const HEARTBEAT: Duration = Duration::from_millis(250);
const MAX_QUOTED_CHARS: usize = 300;

/// A peer's words, made safe for a terminal.
pub fn quote(text: &str) -> String {
    text.chars()
        .take(MAX_QUOTED_CHARS)
        .map(|c| if c.is_ascii_graphic() || c == ' ' { c } else { '?' })
        .collect()
}

/// One connection. No call on it waits for longer than its timeout.
pub struct Wire {
    stream: TcpStream,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    timeout: Duration,
    inbox: Box<[u8]>,
    filled: usize,
    outbox: Vec<u8>,
    heard: Instant,
    spoke: Instant,
}

impl Wire {
    /// Takes over a connected stream.
    pub fn new(stream: TcpStream, timeout: Duration) -> Result<Self> {
        stream.set_nodelay(true)?;
        // Lines are short and answered one by one, so the send buffer fills only if the peer has stopped reading.
        stream.set_nonblocking(true)?;
        let (local, peer, now) = (stream.local_addr()?, stream.peer_addr()?, Instant::now());
        let inbox = vec![0; MAX_LINE_BYTES].into();
        Ok(Self {
            stream,
            local,
            peer,
            timeout,
            inbox,
            filled: 0,
            outbox: Vec::new(),
            heard: now,
            spoke: now,
        })
    }

    /// For waiting until there is something to read.
    pub fn socket(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }

    /// Sends one message.
    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.outbox.clear();
        serde_json::to_writer(&mut self.outbox, message)?;
        self.outbox.push(b'\n');
        self.spoke = Instant::now();
        self.stream.write_all(&self.outbox).with_context(|| format!("the peer at {} has gone", self.peer))
    }

    /// The next message, if one has come. Call it often: it keeps the heartbeat, and fails once the peer's has stopped.
    pub fn try_receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        if let Some(message) = self.take_line()? {
            return Ok(Some(message));
        }
        let (peer, now) = (self.peer, Instant::now());
        ensure!(
            self.filled < MAX_LINE_BYTES,
            "the peer at {peer} sent a line of over {MAX_LINE_BYTES} bytes"
        );
        match self.stream.read(&mut self.inbox[self.filled..]) {
            Ok(0) => bail!("the peer at {peer} has gone: it closed the connection before the run was over"),
            Ok(bytes) => (self.filled, self.heard) = (self.filled + bytes, now),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                ensure!(
                    now - self.heard < self.timeout,
                    "the peer at {peer} has gone: silent for {:?}",
                    self.timeout
                );
            }
            Err(error) => return Err(error).context(format!("the peer at {peer} has gone")),
        }
        if now - self.spoke >= HEARTBEAT {
            self.spoke = now;
            // If this fails, so will the next read, after whatever the peer said last.
            let _ = self.stream.write(b"\n");
        }
        self.take_line()
    }

    /// Waits for the next message.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let start = Instant::now();
        loop {
            if let Some(message) = self.try_receive()? {
                return Ok(message);
            }
            ensure!(
                start.elapsed() < self.timeout,
                "the peer at {} did not answer within {:?}",
                self.peer,
                self.timeout
            );
            verbs::wait([None, None], Some(self.socket()), HEARTBEAT)?;
        }
    }

    fn take_line<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let text = self.inbox[..self.filled].trim_ascii_start();
        let end = text.iter().position(|&byte| byte == b'\n');
        let message = end.map(|end| serde_json::from_slice(&text[..end])).transpose().map_err(|error| {
            anyhow!(
                "the peer at {} is not an rdmatrace gen of this version: {}",
                self.peer,
                quote(&error.to_string())
            )
        });
        let used = self.filled - text.len() + end.map_or(0, |end| end + 1);
        self.inbox.copy_within(used..self.filled, 0);
        self.filled -= used;
        message
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    fn hearing(bytes: &[u8]) -> (Wire, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        peer.write_all(bytes).unwrap();
        (Wire::new(listener.accept().unwrap().0, Duration::from_millis(300)).unwrap(), peer)
    }

    #[test]
    fn messages_are_found_between_heartbeats_and_the_last_survives_a_close() {
        let (mut wire, peer) = hearing(b"\n\n1\r\n\n22\n");
        drop(peer);
        assert_eq!([wire.receive::<u32>().unwrap(), wire.receive().unwrap()], [1, 22]);
        assert!(wire.receive::<u32>().unwrap_err().to_string().contains("has gone"));
    }

    #[test]
    fn bad_peers_are_named_and_cannot_write_to_the_terminal() {
        let cases: [(&[u8], &str); 3] = [
            (b"\"\\u001b[2J\"\n", "is not an rdmatrace gen"),
            (&[b'1'; MAX_LINE_BYTES], "a line of over"),
            (b"", "300ms"),
        ];
        for (bytes, expected) in cases {
            let (mut wire, _peer) = hearing(bytes);
            let error = wire.receive::<crate::protocol::Order>().unwrap_err().to_string();
            assert!(error.contains(expected) && !error.contains('\u{1b}'), "{error}");
        }
    }
}
