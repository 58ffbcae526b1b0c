//! The address space of a target, whose content is untrusted.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, IoSliceMut};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use procfs::process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps, Stat};
use procfs::{FromRead, ProcError};
use zerocopy::{FromBytes, IntoBytes};

/// Memory that may change, or go, between any two reads.
pub trait Peek {
    /// Fills `bytes` from `address`.
    fn peek(&self, address: u64, bytes: &mut [u8]) -> Option<()>;

    /// The `len` bytes at `address`.
    fn bytes(&self, address: u64, len: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len as usize];
        self.peek(address, &mut bytes).map(|()| bytes)
    }
}

impl dyn Peek + '_ {
    /// The value at `address`.
    pub fn get<T: FromBytes + IntoBytes>(&self, address: u64) -> Option<T> {
        let mut value = T::new_zeroed();
        self.peek(address, value.as_mut_bytes()).map(|()| value)
    }
}

impl<F: Fn(u64, &mut [u8]) -> Option<()>> Peek for F {
    fn peek(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        self(address, bytes)
    }
}

/// This way reads shared rings too, and can never reach a device's registers. It goes by the pid: see [`Memory::is_gone`].
impl Peek for Memory {
    fn peek(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        let (len, pid) = (bytes.len(), Pid::from_raw(self.pid as i32));
        let read = process_vm_readv(
            pid,
            &mut [IoSliceMut::new(bytes)],
            &[RemoteIoVec { base: address as usize, len }],
        );
        (read == Ok(len)).then_some(())
    }
}

/// A device's name, from the bytes of `ibv_device.name`.
pub fn device_name(words: &[u64; 8]) -> String {
    CStr::from_bytes_until_nul(words.as_bytes()).map_or("unknown".into(), CStr::to_string_lossy).into_owned()
}

/// One address space. After an exec it is gone, and every read fails.
pub struct Memory {
    pub pid: u32,
    /// Unlike process_vm_readv, this cannot reach a later process with the same pid, and unshares no page.
    file: File,
    /// As of the last [`Self::refresh`], by rising address.
    pub maps: Vec<MemoryMap>,
    /// The device and inode of the file at each of those that was looked up since, by its address.
    pub files: RefCell<HashMap<u64, (u64, u64)>>,
    /// Whether a mapped file may be opened by its name, where we lack the right to follow its mapping.
    pub opens_by_name: bool,
}

/// The name of the file that `map` is of, without its folder.
pub fn file_name(map: &MemoryMap) -> Option<&str> {
    match &map.pathname {
        MMapPath::Path(path) => Some(path.file_name()?.to_str()?.trim_end_matches(" (deleted)")),
        _ => None,
    }
}

/// Whether `map` is of a provider whose ibv_wc_read_opcode gives a receive the opcode that the peer posted.
pub fn garbles_opcodes(map: &MemoryMap) -> bool {
    file_name(map).is_some_and(|name| name.starts_with("libirdma"))
}

/// The text of `file` in the /proc folder of process `pid`.
pub fn proc_text(pid: u32, file: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}"))?).into_owned())
}

/// What `file` in the /proc folder of process `pid` says. A name in it may be any bytes.
pub fn proc_file<T: FromRead>(pid: u32, file: &str) -> Option<T> {
    T::from_read(proc_text(pid, file).ok()?.as_bytes()).ok()
}

/// The ids of the threads of process `pid`.
pub fn threads(pid: u32) -> io::Result<Vec<u32>> {
    let entries = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

impl Memory {
    /// The present address space of `pid`.
    pub fn open(pid: u32) -> io::Result<Self> {
        Ok(Self {
            pid,
            file: File::open(format!("/proc/{pid}/mem"))?,
            maps: Vec::new(),
            files: RefCell::default(),
            opens_by_name: false,
        })
    }

    /// Whether its parent has the very same open file at `fd`, as after a fork.
    pub fn has_inherited(&self, fd: u32) -> bool {
        const KCMP_FILE: libc::c_long = 0;
        let Some(parent) = proc_file::<Stat>(self.pid, "stat").map(|stat| stat.ppid) else { return false };
        let [pid, parent, fd] = [self.pid.into(), parent.into(), libc::c_long::from(fd)];
        // SAFETY: with this type it takes only numbers.
        unsafe { libc::syscall(libc::SYS_kcmp, pid, parent, KCMP_FILE, fd, fd) == 0 }
    }

    /// The path of an entry in the process's /proc folder.
    pub fn proc(&self, entry: &str) -> PathBuf {
        format!("/proc/{}/{entry}", self.pid).into()
    }

    /// Reads the list of mappings anew. Once they are gone the old list stays, for the calls still to be answered.
    pub fn refresh(&mut self) -> Result<(), ProcError> {
        let maps = MemoryMaps::from_read(proc_text(self.pid, "maps")?.as_bytes())?.0;
        if !maps.is_empty() && !self.is_gone() {
            self.maps = maps;
            self.files.get_mut().clear();
        }
        Ok(())
    }

    /// Whether the process has left this address space, by exec or by exit.
    pub fn is_gone(&self) -> bool {
        // Any other read gives a byte or an error. That of an unmapped address takes the target's lock for writing.
        matches!(self.file.read_at(&mut [0], self.code().next().map_or(0, |map| map.address.0)), Ok(0))
    }

    /// Whether it is gone, or has lost its main thread, as it does on the way there.
    pub fn is_going(&self) -> bool {
        fs::read_link(self.proc("exe")).is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
            || self.is_gone()
    }

    /// Fills `buffer` from `address`.
    pub fn read_into<T: FromBytes + IntoBytes + ?Sized>(&self, address: u64, buffer: &mut T) -> Option<()> {
        self.file.read_exact_at(buffer.as_mut_bytes(), address).ok()
    }

    /// The value at `address`, if that is in ordinary private memory. A device's registers must not be read.
    pub fn read<T: FromBytes + IntoBytes>(&self, address: u64) -> Option<T> {
        let mut value = T::new_zeroed();
        self.is_private(address).then(|| self.read_into(address, &mut value))??;
        Some(value)
    }

    /// Likewise, `len` words.
    pub fn read_words(&self, address: u64, len: usize) -> Option<Vec<u64>> {
        let mut words = vec![0; len];
        self.is_private(address).then(|| self.read_into(address, &mut words[..]))??;
        Some(words)
    }

    /// The means to change this address space, which only the inline engine uses.
    pub fn writer(&self) -> io::Result<Writer> {
        let file = File::options().write(true).open(self.proc("mem"))?;
        // The pid may be another program's by now. If ours is still there, it is what was opened.
        if self.is_gone() { Err(io::ErrorKind::NotFound.into()) } else { Ok(Writer(file)) }
    }

    /// Whether `address` is in memory that belongs to the process alone.
    pub fn is_private(&self, address: u64) -> bool {
        self.mapping(address)
            .is_some_and(|map| map.perms.contains(MMPermissions::READ | MMPermissions::PRIVATE))
    }

    /// Whether there is code at `address`.
    pub fn is_executable(&self, address: u64) -> bool {
        self.mapping(address).is_some_and(|map| map.perms.contains(MMPermissions::EXECUTE))
    }

    /// The mapping that holds `address`.
    pub fn mapping(&self, address: u64) -> Option<&MemoryMap> {
        self.maps
            .get(self.maps.partition_point(|map| map.address.1 <= address))
            .filter(|map| map.address.0 <= address)
    }

    /// The mappings of files that hold code.
    pub fn code(&self) -> impl Iterator<Item = &MemoryMap> {
        self.maps.iter().filter(|map| is_code(map))
    }

    /// The mapping of a file's code that holds `address`.
    pub fn code_at(&self, address: u64) -> Option<&MemoryMap> {
        self.mapping(address).filter(|map| is_code(map))
    }

    /// A path to the file of `map` that works across namespaces, and after the file is deleted or replaced.
    pub fn path_of(&self, map: &MemoryMap) -> PathBuf {
        let mapped = self.proc(&format!("map_files/{:x}-{:x}", map.address.0, map.address.1));
        // Only root may follow that. Others can have the file by its name, while that is still the same file.
        if self.opens_by_name
            && let (Err(_), MMapPath::Path(path)) = (fs::metadata(&mapped), &map.pathname)
            && let Ok(path) = path.strip_prefix("/").map(|path| self.proc("root").join(path))
            && fs::metadata(&path).is_ok_and(|file| file.ino() == map.inode)
        {
            return path;
        }
        mapped
    }

    /// The bytes of the name of the device that the context at `address` has open.
    pub fn device_name(&self, address: u64) -> Option<[u64; 8]> {
        self.read(self.read::<u64>(address)?.wrapping_add(rdmatrace_common::verbs::DEVICE_NAME))
    }

    /// The descriptors by which the process has verbs devices open.
    pub fn device_fds(&self) -> BTreeSet<u32> {
        Self::device_fds_of(self.pid)
    }

    /// The same for process `pid`.
    pub fn device_fds_of(pid: u32) -> BTreeSet<u32> {
        let entries = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        let is_device = |entry: &fs::DirEntry| {
            fs::read_link(entry.path()).is_ok_and(|to| to.to_string_lossy().contains("/infiniband/uverbs"))
        };
        entries.filter(is_device).filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }
}

fn is_code(map: &MemoryMap) -> bool {
    map.perms.contains(MMPermissions::EXECUTE | MMPermissions::PRIVATE)
        && matches!(map.pathname, MMapPath::Path(_))
}

/// Writes to one address space, also where that is read-only.
pub struct Writer(File);

impl Writer {
    /// Writes `bytes` at `address`.
    pub fn write_bytes(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, address)
    }

    /// Writes one word.
    pub fn write(&self, address: u64, word: u64) -> io::Result<()> {
        self.write_bytes(address, word.as_bytes())
    }
}
