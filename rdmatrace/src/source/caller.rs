//! The user who ran sudo: a launched command runs as them, and the files that we create are theirs.

use std::fs::{File, OpenOptions};
use std::path::Path;
use std::{env, io};

use nix::unistd::{Gid, Uid};

/// The identity behind sudo.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub uid: Uid,
    pub gid: Gid,
}

impl Caller {
    /// Who ran sudo, if we run as root under it.
    pub fn behind_sudo() -> Option<Self> {
        let number = |name| env::var(name).ok()?.parse().ok();
        let caller =
            Self { uid: Uid::from_raw(number("SUDO_UID")?), gid: Gid::from_raw(number("SUDO_GID")?) };
        (Uid::effective().is_root() && !caller.uid.is_root()).then_some(caller)
    }
}

/// Creates `path` for writing, owned by the caller. It fails if the file exists.
pub fn create_new(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let file = options.write(true).create_new(true).open(path)?;
    if let Some(Caller { uid, gid }) = Caller::behind_sudo() {
        std::os::unix::fs::fchown(&file, Some(uid.as_raw()), Some(gid.as_raw()))?;
    }
    Ok(file)
}

/// Opens `path` for writing and leaves its content alone, or else creates it for the caller.
pub fn open_or_create(path: &Path) -> io::Result<File> {
    match create_new(path, &mut File::options()) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => File::options().write(true).open(path),
        created => created,
    }
}
