//! Where a recording goes: its files, their names, and who may read them.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::source::caller;

/// Recordings hold addresses and memory keys.
const PRIVATE: u32 = 0o600;

/// When to begin another file, and how many to keep.
#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    pub bytes: u64,
    pub keep: Option<u64>,
}

/// The files of one run. Nothing that exists is touched before the run has begun.
#[derive(Debug)]
pub struct Destination {
    path: PathBuf,
    pub(super) rotation: Option<Rotation>,
    force: bool,
    /// The first file, open and empty, and its name until the run begins, if we made it.
    first: Option<(File, Option<PathBuf>)>,
}

impl Destination {
    /// Makes sure that `path` can be written, or takes standard output for `-`. With `force`, files are replaced.
    pub fn claim(path: &Path, rotation: Option<Rotation>, force: bool) -> Result<Self> {
        let mut destination = Self { path: path.to_owned(), rotation, force, first: None };
        let kind = fs::metadata(path).map(|file| file.file_type()).ok();
        let stream = if destination.is_stdout() {
            Some(io::stdout().as_fd().try_clone_to_owned().map(File::from))
        } else {
            kind.filter(|kind| kind.is_fifo() || kind.is_char_device())
                .map(|_| File::options().write(true).open(path))
        };
        destination.first = Some(match stream {
            Some(_) if rotation.is_some() => {
                bail!("{path:?} is not a file, so it cannot be rotated; drop --rotate")
            }
            Some(stream) => (stream.with_context(|| format!("cannot write to {path:?}"))?, None),
            // Replacing it would remove the link, and that may be /dev/stdout.
            None if path.is_symlink() => {
                bail!("{path:?} is a link; give -o a file's own name, or - for standard output")
            }
            None if kind.is_some_and(|kind| !kind.is_file()) => {
                bail!("{path:?} is not a file; give -o a file's name")
            }
            None => {
                if let Some(later) = destination.later_part().filter(|_| rotation.is_some() && !force) {
                    return Err(exists(&later));
                }
                let (file, name) = destination.create(path)?;
                (file, Some(name))
            }
        });
        Ok(destination)
    }

    /// Whether the recording goes to standard output.
    pub fn is_stdout(&self) -> bool {
        self.path == Path::new("-")
    }

    pub(super) fn is_compressed(&self) -> bool {
        self.path.extension().is_some_and(|extension| extension == "zst")
    }

    /// The name of file `part`: after run.jsonl.zst comes run.0001.jsonl.zst.
    pub(super) fn name(&self, part: u64) -> PathBuf {
        if part == 0 {
            return self.path.clone();
        }
        let (mut stem, mut ending) = (self.path.clone(), OsString::new());
        for _ in 0..=u8::from(
            self.is_compressed() && self.path.with_extension("").extension() == Some("jsonl".as_ref()),
        ) {
            if let Some(extension) = stem.extension() {
                ending = [".".as_ref(), extension, &ending].into_iter().collect();
                stem.set_extension("");
            }
        }
        [stem.as_os_str(), format!(".{part:04}").as_ref(), &ending].into_iter().collect::<OsString>().into()
    }

    /// A file that rotation would run into, hours from now.
    fn later_part(&self) -> Option<PathBuf> {
        let folder = Path::new(".").join(&self.path).parent()?.to_owned();
        fs::read_dir(folder).ok()?.flatten().find_map(|entry| {
            let name = entry.file_name();
            let text = name.to_string_lossy();
            let mut parts = text.split('.').filter_map(|word| word.parse().ok()).map(|part| self.name(part));
            parts.find(|part| part.file_name() == Some(&name))
        })
    }

    /// Creates `path` or, if we may replace that, a file beside it. A new file has our mode and follows no link.
    fn create(&self, path: &Path) -> Result<(File, PathBuf)> {
        let name = match self.force {
            true => path.with_added_extension(format!("{}.new", std::process::id())),
            false => path.to_owned(),
        };
        match caller::create_new(&name, File::options().mode(PRIVATE)) {
            Ok(file) => Ok((file, name)),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(exists(&name)),
            Err(error) => bail!("cannot create {path:?}: {error}; give -o a path that you may write"),
        }
    }

    /// The file `part`, empty and under its name.
    pub(super) fn begin(&mut self, part: u64) -> Result<File> {
        let path = self.name(part);
        let (file, name) = match self.first.take() {
            Some(first) => first,
            None => self.create(&path).map(|(file, name)| (file, Some(name)))?,
        };
        if let Some(name) = name.filter(|name| *name != path) {
            fs::rename(name, &path).with_context(|| format!("cannot replace {path:?}"))?;
        }
        Ok(file)
    }

    /// Removes the file that is one too many, now that `part` holds a keyframe.
    pub(super) fn prune(&self, part: u64) -> Result<()> {
        let Some(path) =
            self.rotation.and_then(|rotation| Some(self.name(part.checked_sub(rotation.keep?)?)))
        else {
            return Ok(());
        };
        match fs::remove_file(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => bail!("cannot remove {path:?}: {error}"),
            _ => Ok(()),
        }
    }
}

fn exists(path: &Path) -> anyhow::Error {
    anyhow::anyhow!("{path:?} exists; give -o another name, or add --force to replace it")
}

impl Drop for Destination {
    /// A run that did not begin leaves no file.
    fn drop(&mut self) {
        if let Some((_, Some(name))) = &self.first {
            let _ = fs::remove_file(name);
        }
    }
}
