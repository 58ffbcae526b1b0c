//! Joins the guest command's input and output to ours, through two virtio ports.
//!
//! On a terminal, port 1 carries keys and screen, and port 2 the window's size. Otherwise they carry
//! standard output and standard error.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::{self, JoinHandle};

/// The host's end of the ports.
pub enum Streams {
    Terminal { socket: PathBuf, connection: Option<UnixStream>, size_sent: Option<String> },
    Pipes { copiers: Vec<JoinHandle<()>> },
}

impl Streams {
    /// `scratch` is a folder that lasts as long as the machine.
    pub fn new(on_terminal: bool, scratch: &Path) -> Self {
        if on_terminal {
            Self::Terminal { socket: scratch.join("size"), connection: None, size_sent: None }
        } else {
            Self::Pipes { copiers: Vec::new() }
        }
    }

    /// Starts `qemu` with the ports added.
    pub fn spawn(&mut self, mut qemu: Command) -> io::Result<Child> {
        let backends = match self {
            Self::Terminal { socket, .. } => {
                ["stdio,signal=off".into(), format!("socket,server=on,wait=off,path={}", socket.display())]
            }
            Self::Pipes { .. } => {
                qemu.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
                ["stdout", "stderr"].map(|stream| format!("file,path=/dev/{stream}"))
            }
        };
        qemu.args(["-device", "virtio-serial-pci,max_ports=3"]);
        for (number, backend) in (1..).zip(backends) {
            qemu.arg("-chardev").arg(format!("{backend},id=port{number}"));
            qemu.arg("-device").arg(format!("virtserialport,nr={number},chardev=port{number}"));
        }
        let mut child = qemu.spawn()?;
        if let (Self::Pipes { copiers }, Some(out), Some(err)) =
            (self, child.stdout.take(), child.stderr.take())
        {
            *copiers = vec![copy(out, io::stdout().as_fd())?, copy(err, io::stderr().as_fd())?];
        }
        Ok(child)
    }

    /// The window's size as arguments of stty, on a terminal.
    pub fn size(&self) -> Option<String> {
        let (columns, rows) = terminal_size::terminal_size().map_or((80, 24), |(w, h)| (w.0, h.0));
        matches!(self, Self::Terminal { .. }).then(|| format!("rows {rows} cols {columns}"))
    }

    /// Tells the guest if the window has changed. Until QEMU listens, that is left for the next call.
    pub fn pass_on_size(&mut self) {
        let size = self.size();
        if let Self::Terminal { socket, connection, size_sent } = self
            && *size_sent != size
        {
            *connection = connection.take().or_else(|| UnixStream::connect(socket).ok());
            if let (Some(guest), Some(line)) = (connection, &size)
                && writeln!(guest, "{line}").is_ok()
            {
                *size_sent = size;
            }
        }
    }

    /// Waits for the last output of a machine that has stopped.
    pub fn drain(self) {
        if let Self::Pipes { copiers } = self {
            copiers.into_iter().for_each(|copier| copier.join().expect("copying does not panic"));
        }
    }
}

/// Copies without a buffer. Once our reader has gone the rest is dropped, or the guest would block on it.
fn copy(mut from: impl Read + Send + 'static, to: BorrowedFd<'_>) -> io::Result<JoinHandle<()>> {
    let mut to = File::from(to.try_clone_to_owned()?);
    Ok(thread::spawn(move || {
        // Behind `dyn`, the copy does not splice. A splice that waits writes at a stale offset, over what else has
        // been written to that file meanwhile.
        let _ = io::copy(&mut from as &mut dyn Read, &mut to);
        let _ = io::copy(&mut from, &mut io::sink());
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_that_waits_overwrites_nothing() {
        let folder = xshell::Shell::new().unwrap().create_temp_dir().unwrap();
        let path = folder.path().join("log");
        let (mut log, (from, mut guest)) = (File::create(&path).unwrap(), io::pipe().unwrap());
        let copier = copy(from, log.as_fd()).unwrap();
        // Time to start waiting. With too little, the test only proves less.
        thread::sleep(std::time::Duration::from_millis(50));
        write!(log, "first ").unwrap();
        write!(guest, "second").unwrap();
        drop(guest);
        copier.join().unwrap();
        assert_eq!(std::fs::read_to_string(path).unwrap(), "first second");
    }
}
