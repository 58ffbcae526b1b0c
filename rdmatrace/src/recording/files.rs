//! Where a recording goes: its files, their names, and who may read them.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tempfile::NamedTempFile;

use crate::os::private_file;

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
    /// The first file, open and empty, until the run begins.
    first: Option<First>,
}

#[derive(Debug)]
enum First {
    Stream(File),
    Unnamed(NamedTempFile),
}

impl Destination {
    /// Makes sure that `path` can be written, or takes standard output for `-`. With `force`, files are replaced.
    pub fn claim(path: &Path, rotation: Option<Rotation>, force: bool) -> Result<Self> {
        let mut destination = Self { path: path.to_owned(), rotation, force, first: None };
        let stream = match destination.is_stdout() {
            true => Some(io::stdout().as_fd().try_clone_to_owned()?.into()),
            false => private_file::open_stream(path).map_err(|error| unwritable(path, &error))?,
        };
        destination.first = Some(match stream {
            Some(_) if rotation.is_some() => {
                bail!("{path:?} is not a file, so it cannot be rotated; drop --rotate")
            }
            Some(stream) => First::Stream(stream),
            None if !force && let Some(taken) = destination.existing_file() => return Err(exists(&taken)),
            None => {
                First::Unnamed(private_file::create_beside(path).map_err(|error| unwritable(path, &error))?)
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

    /// Whether `path` is one of the files of this run, now or after a rotation.
    pub fn includes(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let numbers =
            name.split('.').filter_map(|word| word.parse().ok()).filter(|_| self.rotation.is_some());
        let identity = private_file::identity(path);
        let is_same = |part: u64| identity.is_some() && private_file::identity(&self.name(part)) == identity;
        numbers.chain([0]).any(is_same) || (self.is_stdout() && path == Path::new("/dev/stdout"))
    }

    /// A file that the run would replace, even if only hours from now.
    fn existing_file(&self) -> Option<PathBuf> {
        if self.rotation.is_none() || self.path.exists() {
            return Some(self.path.clone()).filter(|path| path.exists());
        }
        let names = fs::read_dir(private_file::folder_of(&self.path)).ok()?.flatten();
        names.map(|entry| self.path.with_file_name(entry.file_name())).find(|path| self.includes(path))
    }

    /// The file `part`, empty and under its name.
    pub(super) fn begin(&mut self, part: u64) -> Result<File> {
        let path = self.name(part);
        let file = match self.first.take() {
            Some(First::Stream(stream)) => return Ok(stream),
            Some(First::Unnamed(file)) => file,
            None => private_file::create_beside(&path).map_err(|error| unwritable(&path, &error))?,
        };
        match if self.force { file.persist(&path) } else { file.persist_noclobber(&path) } {
            Err(failure) if failure.error.kind() == io::ErrorKind::AlreadyExists => Err(exists(&path)),
            named => {
                named.map_err(|failure| failure.error).with_context(|| format!("cannot replace {path:?}"))
            }
        }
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

fn unwritable(path: &Path, error: &io::Error) -> anyhow::Error {
    anyhow::anyhow!(
        "cannot create {path:?}: {error}; give -o a file that you may write, or - for standard output"
    )
}
