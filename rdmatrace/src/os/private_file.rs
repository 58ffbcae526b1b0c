//! Files that hold addresses and memory keys. Only the caller may read one, it never takes the place of an older one
//! before it is ready to, and it is never written through a link.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::sudo_user;

/// The folder that `path` is in.
pub fn folder_of(path: &Path) -> PathBuf {
    Path::new(".").join(path).with_file_name("")
}

/// What tells the name `path` from every other, however its folder is spelled: that folder's inode, and its last part.
pub fn identity(path: &Path) -> Option<(u64, u64, OsString)> {
    let folder = fs::metadata(folder_of(path)).ok()?;
    Some((folder.dev(), folder.ino(), path.file_name()?.to_owned()))
}

/// Opens `path` if it is a pipe, a device, or one of our own descriptors. Fails if it is neither that nor a plain file.
pub fn open_stream(path: &Path) -> io::Result<Option<File>> {
    let Ok(kind) = fs::symlink_metadata(path).map(|file| file.file_type()) else { return Ok(None) };
    let is_descriptor =
        ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"].iter().any(|own| path.starts_with(own));
    if is_descriptor || kind.is_fifo() || kind.is_char_device() {
        File::options().append(true).open(path).map(Some)
    } else if kind.is_symlink() {
        Err(io::Error::other("it is a link, and must be the file's own name"))
    } else if kind.is_file() {
        Ok(None)
    } else {
        Err(io::Error::other("it is not a file"))
    }
}

/// A new, empty file beside `path`, which can take its place. It is removed if it is dropped first.
pub fn create_beside(path: &Path) -> io::Result<NamedTempFile> {
    let file = tempfile::Builder::new().prefix(".rdmatrace-").tempfile_in(folder_of(path));
    // Its error names the temporary file, which means nothing to the user.
    let file = file.map_err(|error| io::Error::from(error.kind()))?;
    sudo_user::hand_over(file.as_file()).map(|()| file)
}

/// Puts a file at `path` once `write` has filled it.
pub fn replace(path: &Path, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let file = create_beside(path)?;
    write(file.as_file())?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}
