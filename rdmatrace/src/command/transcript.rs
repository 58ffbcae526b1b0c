//! Keeps a launched command's output while the dashboard has the terminal.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::SystemTime;
use std::{env, process};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::wait::{self, Id, WaitPidFlag};

use crate::os::stream::{stderr, stdout};
use crate::os::sudo_user;

/// How much of the end the dashboard shows.
const SHOWN_BYTES: u64 = 32 << 10;
/// How much of the end is printed on leaving. A longer file is kept.
const PRINTED_BYTES: u64 = 256 << 10;

/// A file, rather than a pipe, so that the command never waits for us and can outlive us.
pub struct Transcript {
    path: PathBuf,
    file: File,
}

impl Transcript {
    /// Creates the file, which only the caller may read.
    pub fn create() -> Result<Self> {
        let stamp = SystemTime::UNIX_EPOCH.elapsed()?.subsec_nanos();
        let path = env::temp_dir().join(format!("rdmatrace-{}-{stamp:x}.out", process::id()));
        let file = sudo_user::create_new(&path, File::options().read(true).append(true).mode(0o600))
            .with_context(|| format!("cannot create {path:?} for the command's output; set TMPDIR to a folder that you may write"))?;
        Ok(Self { path, file })
    }

    /// A handle for the command to write to.
    pub fn writer(&self) -> io::Result<File> {
        self.file.try_clone()
    }

    /// The last `most` bytes, and whether that is all.
    fn end(&self, most: u64) -> io::Result<(Vec<u8>, bool)> {
        let length = self.file.metadata()?.len();
        let mut bytes = vec![0; length.min(most) as usize];
        self.file.read_exact_at(&mut bytes, length.saturating_sub(most))?;
        Ok((bytes, length <= most))
    }

    /// The latest output.
    pub fn tail(&self) -> String {
        match self.end(SHOWN_BYTES) {
            Ok((bytes, _)) => String::from_utf8_lossy(&bytes).into_owned(),
            Err(error) => format!("cannot read {:?}: {error}", self.path),
        }
    }

    /// Prints the output. The file is removed if that was all of it and nobody can add to it; else it is named.
    pub fn hand_over(self) -> Result<()> {
        // The command's orphans are our children too, so without children there is no writer.
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        let finished = wait::waitid(Id::All, flags) == Err(Errno::ECHILD);
        let kept = || format!("the command's output is in {}", self.path.display());
        let (bytes, whole) = self.end(PRINTED_BYTES).with_context(kept)?;
        let line_end = if bytes.last().is_some_and(|last| *last != b'\n') { &b"\n"[..] } else { &[] };
        stdout().write_all(&[&bytes, line_end].concat()).with_context(kept)?;
        if finished && whole {
            return fs::remove_file(&self.path).with_context(kept);
        }
        Ok(writeln!(stderr(), "rdmatrace: {}", kept())?)
    }
}
