//! An ELF file that a target has mapped. Every place in it is a file offset, which is what a uprobe takes.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::rc::Rc;

use anyhow::{Context, Result};
use gimli::{BaseAddresses, CieOrFde, EhFrame, LittleEndian, UnwindSection};
use object::read::elf::{ElfFile64, ElfSymbol64};
use object::{Endianness, Object, ObjectSection, ObjectSegment, ObjectSymbol};
use procfs::process::MemoryMap;
use rdmatrace_common::functions::{EXPORTS, Function, Role};

use super::memory::{Memory, file_name};

/// The longest function that is decoded.
const MAX_FUNCTION_BYTES: u64 = 1 << 20;

/// A file's device and inode. It names the file for as long as we hold that open.
pub type ImageId = (u64, u64);

/// What we need of one library or executable.
pub struct Image {
    pub id: ImageId,
    pub name: String,
    /// Its inode as the list of mappings shows it, which on an overlay is not the one in `id`.
    pub inode: u64,
    file: File,
    /// The watched functions that it defines, by their names.
    pub exports: Vec<(Range<u64>, Function)>,
    /// Whether libibverbs is a part of it, with no symbol to find its functions by.
    pub hides_libibverbs: bool,
    /// `__errno_location`, if it defines that.
    pub errno_location: Option<Range<u64>>,
    /// Where its last segment of code ends.
    pub code_end: u64,
    /// Every function that has unwind information, which stripping leaves; by rising offset.
    functions: OnceCell<Vec<Range<u64>>>,
}

/// The images that were opened, shared between the processes that map them.
#[derive(Default)]
pub struct Images(HashMap<ImageId, Rc<Image>>);

impl Images {
    /// The image that `map` is a part of.
    pub fn of(&mut self, memory: &Memory, map: &MemoryMap) -> Result<Rc<Image>> {
        let (path, name) = (memory.path_of(map), file_name(map).unwrap_or_default());
        let id = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        if let Some(image) = self.0.get(&id(fs::metadata(&path)?)) {
            return Ok(Rc::clone(image));
        }
        let file = File::open(&path)?;
        let image = Rc::new(
            Image::read(id(file.metadata()?), name, map.inode, file)
                .with_context(|| format!("cannot read {name}"))?,
        );
        self.0.insert(image.id, Rc::clone(&image));
        Ok(image)
    }

    /// Closes the images that nothing is probed in.
    pub fn trim(&mut self) {
        self.0.retain(|_, image| Rc::strong_count(image) > 1);
    }
}

fn parse<T>(file: &File, read: impl FnOnce(&ElfFile64<Endianness>) -> Result<T>) -> Result<T> {
    // SAFETY: a process is running this file, so it is not being rewritten, and the mapping lasts only for this call.
    let bytes = unsafe { memmap2::Mmap::map(file) }?;
    read(&ElfFile64::parse(&*bytes)?)
}

fn offsets(elf: &ElfFile64<Endianness>, address: u64, len: u64) -> Option<Range<u64>> {
    elf.segments().find_map(|segment| {
        let (start, bytes) = segment.file_range();
        let start =
            start.checked_add(address.checked_sub(segment.address()).filter(|within| *within < bytes)?)?;
        Some(start..start.checked_add(len)?)
    })
}

impl Image {
    fn read(id: ImageId, name: &str, inode: u64, file: File) -> Result<Self> {
        let (mut exports, mut errno_location) = (Vec::new(), None);
        let code_end = parse(&file, |elf| {
            let wanted: HashMap<&str, Function> = EXPORTS.iter().copied().collect();
            // libibverbs also has each name at an old version, for other layouts. That one is hidden.
            let versions = elf.elf_section_table().versions(elf.endian(), elf.data())?.unwrap_or_default();
            let is_default =
                |symbol: &ElfSymbol64<_>| !versions.version_index(elf.endian(), symbol.index()).is_hidden();
            for symbol in elf
                .dynamic_symbols()
                .filter(is_default)
                .chain(elf.symbols())
                .filter(ObjectSymbol::is_definition)
            {
                let place = || offsets(elf, symbol.address(), symbol.size());
                match symbol.name().unwrap_or_default() {
                    "__errno_location" => errno_location = place(),
                    name => exports.extend(wanted.get(name).and_then(|function| Some((place()?, *function)))),
                }
            }
            let code = elf.segments().filter(|segment| segment.permissions().executable());
            Ok(code
                .map(|segment| segment.file_range())
                .map(|(start, len)| start.saturating_add(len))
                .max()
                .unwrap_or(u64::MAX))
        })?;
        let hides_libibverbs =
            exports.iter().all(|(_, function)| function.role != Role::Open) && parse(&file, has_libibverbs)?;
        Ok(Self {
            hides_libibverbs,
            id,
            name: name.to_owned(),
            inode,
            file,
            exports,
            errno_location,
            code_end,
            functions: OnceCell::new(),
        })
    }

    /// A path by which the kernel finds this very file.
    pub fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.file.as_raw_fd())
    }

    /// The function that starts at `offset`, if one does. A return probe anywhere else would corrupt the stack.
    pub fn function_at(&self, offset: u64) -> Option<Range<u64>> {
        let functions = self.functions();
        functions
            .binary_search_by_key(&offset, |function| function.start)
            .ok()
            .map(|at| functions[at].clone())
    }

    /// Every function, by rising offset.
    pub fn functions(&self) -> &[Range<u64>] {
        self.functions.get_or_init(|| parse(&self.file, unwound_functions).unwrap_or_default())
    }

    /// The bytes of `function`, as they are in the file and so without anyone's breakpoints.
    pub fn code(&self, function: &Range<u64>) -> Result<Vec<u8>> {
        let mut code = vec![0; (function.end - function.start).min(MAX_FUNCTION_BYTES) as usize];
        self.file.read_exact_at(&mut code, function.start)?;
        Ok(code)
    }
}

/// Whether `elf` has one of libibverbs' messages. That is put together here, or rdmatrace itself would have it.
fn has_libibverbs(elf: &ElfFile64<Endianness>) -> Result<bool> {
    let message = ["libibverbs", "Warning", "RLIMIT_MEMLOCK"].join(": ");
    let text = elf.section_by_name(".rodata").map(|section| section.data()).transpose()?.unwrap_or_default();
    // SAFETY: both are slices, with their lengths.
    Ok(!unsafe { libc::memmem(text.as_ptr().cast(), text.len(), message.as_ptr().cast(), message.len()) }
        .is_null())
}

fn unwound_functions(elf: &ElfFile64<Endianness>) -> Result<Vec<Range<u64>>> {
    let section = elf.section_by_name(".eh_frame").context("no unwind information")?;
    let (frames, bases) = (
        EhFrame::new(section.data()?, LittleEndian),
        BaseAddresses::default().set_eh_frame(section.address()),
    );
    let (mut entries, mut functions) = (frames.entries(&bases), Vec::new());
    while let Some(entry) = entries.next()? {
        if let CieOrFde::Fde(partial) = entry {
            let entry = partial.parse(EhFrame::cie_from_offset)?;
            functions.extend(offsets(elf, entry.initial_address(), entry.len()));
        }
    }
    functions.sort_unstable_by_key(|function| function.start);
    Ok(functions)
}
