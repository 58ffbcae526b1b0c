//! The user who ran sudo: a launched command runs as them, and the files that we create are theirs.

use std::fs::{File, OpenOptions};
use std::path::Path;
use std::process::Command;
use std::{env, io};

use anyhow::{Context, Result};
use nix::unistd::{Gid, Uid};

/// The identity behind sudo.
#[derive(Clone, Copy, Debug)]
pub struct SudoUser {
    pub uid: Uid,
    pub gid: Gid,
}

/// What the host's user database says of a caller.
pub struct Account {
    pub name: String,
    pub home: String,
    pub groups: Vec<Gid>,
}

/// The output of one of the host's own programs, which is empty if it finds nothing.
fn look_up(program: &str, arguments: [&str; 3]) -> Result<String> {
    // It runs as root, so the caller's PATH must not choose it.
    let output = Command::new(program)
        .args(arguments)
        .env("PATH", "/usr/bin:/bin:/run/current-system/sw/bin")
        .output()
        .with_context(|| format!("cannot run {program} to look up sudo's caller: install it"))?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

impl SudoUser {
    /// Their account, if they have one. Other programs look it up: a static glibc cannot ask LDAP or SSSD.
    pub fn account(self) -> Result<Option<Account>> {
        let entry = look_up("getent", ["passwd", "--", &self.uid.to_string()])?;
        let [name, _, _, _, _, home, ..] = entry.split(':').collect::<Vec<_>>()[..] else { return Ok(None) };
        let groups = look_up("id", ["-G", "--", name])?;
        let groups = groups.split_whitespace().map(|group| group.parse().map(Gid::from_raw));
        Ok(Some(Account {
            name: name.to_owned(),
            home: home.to_owned(),
            groups: groups.collect::<Result<_, _>>()?,
        }))
    }

    /// Who ran sudo, if we run as root under it.
    pub fn behind_sudo() -> Option<Self> {
        let number = |name| env::var(name).ok()?.parse().ok();
        let caller =
            Self { uid: Uid::from_raw(number("SUDO_UID")?), gid: Gid::from_raw(number("SUDO_GID")?) };
        (Uid::effective().is_root() && !caller.uid.is_root()).then_some(caller)
    }
}

/// Makes `file` the caller's, if we run under sudo.
pub fn hand_over(file: &File) -> io::Result<()> {
    let Some(SudoUser { uid, gid }) = SudoUser::behind_sudo() else { return Ok(()) };
    std::os::unix::fs::fchown(file, Some(uid.as_raw()), Some(gid.as_raw()))
}

/// Creates `path` for writing, owned by the caller. It fails if the file exists, and so follows no link.
pub fn create_new(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let file = options.write(true).create_new(true).open(path)?;
    hand_over(&file).map(|()| file)
}
