//! An ELF file that a target has mapped. Every place in it is a file offset, which is what a uprobe takes.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result};
use gimli::{BaseAddresses, CieOrFde, EhFrame, LittleEndian, UnwindSection};
use object::read::elf::{ElfFile64, ElfSymbol64};
use object::{
    Endianness, Object, ObjectSection, ObjectSegment, ObjectSymbol, ObjectSymbolTable, RelocationTarget,
};
use procfs::process::MemoryMap;
use rdmatrace_common::functions::{EXPORTS, Function, Role};

use super::memory::{Memory, file_name};

/// The longest function that is decoded.
const MAX_FUNCTION_BYTES: u64 = 1 << 20;

const HOST_LIBC: [&str; 3] = ["/lib/x86_64-linux-gnu/libc.so.6", "/lib64/libc.so.6", "/usr/lib/libc.so.6"];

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
    /// `fork`, likewise.
    pub fork: Option<Range<u64>>,
    /// `asprintf` and its fortified form, likewise.
    pub asprintf: Vec<Range<u64>>,
    /// Where its last segment of code ends.
    pub code_end: u64,
    /// Every function that has unwind information, which stripping leaves; by rising offset.
    functions: OnceCell<Vec<Range<u64>>>,
}

/// The images that were opened, shared between the processes that map them.
#[derive(Default)]
pub struct Images(RefCell<HashMap<ImageId, Rc<Image>>>);

impl Images {
    /// The image that `map` is a part of.
    pub fn of(&self, memory: &Memory, map: &MemoryMap) -> Result<Rc<Image>> {
        let known = memory.files.borrow().get(&map.address.0).and_then(|id| self.0.borrow().get(id).cloned());
        let open = || self.open(&memory.path_of(map), file_name(map).unwrap_or_default(), map.inode);
        let image = known.map_or_else(open, Ok)?;
        memory.files.borrow_mut().insert(map.address.0, image.id);
        Ok(image)
    }

    /// The host's own C library.
    pub fn host_libc(&self) -> Result<Rc<Image>> {
        let mut paths = HOST_LIBC.iter().map(Path::new);
        let (path, inode) = (paths.find_map(|path| Some((path, fs::metadata(path).ok()?.ino()))))
            .context("the C library is in none of its usual places")?;
        self.open(path, "libc.so.6", inode)
    }

    fn open(&self, path: &Path, name: &str, inode: u64) -> Result<Rc<Image>> {
        let id = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        if let Some(image) = self.0.borrow().get(&id(fs::metadata(path)?)) {
            return Ok(Rc::clone(image));
        }
        let file = File::open(path)?;
        let image = Rc::new(
            Image::read(id(file.metadata()?), name, inode, file)
                .with_context(|| format!("cannot read {name}"))?,
        );
        self.0.borrow_mut().insert(image.id, Rc::clone(&image));
        Ok(image)
    }

    /// Closes the images that nothing is probed in.
    pub fn trim(&mut self) {
        self.0.get_mut().retain(|_, image| Rc::strong_count(image) > 1);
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

/// The symbols that `elf` defines. libibverbs also has each name at an old version, for other layouts: those are left out.
fn definitions<'a>(elf: &'a ElfFile64<Endianness>) -> Result<impl Iterator<Item = ElfSymbol64<'a, 'a>>> {
    let versions = elf.elf_section_table().versions(elf.endian(), elf.data())?.unwrap_or_default();
    let is_default =
        move |symbol: &ElfSymbol64<_>| !versions.version_index(elf.endian(), symbol.index()).is_hidden();
    Ok(elf.dynamic_symbols().filter(is_default).chain(elf.symbols()).filter(ObjectSymbol::is_definition))
}

impl Image {
    fn read(id: ImageId, name: &str, inode: u64, file: File) -> Result<Self> {
        let (mut exports, mut errno_location, mut fork, mut asprintf) = (Vec::new(), None, None, Vec::new());
        let code_end = parse(&file, |elf| {
            let wanted: HashMap<&str, Function> = EXPORTS.iter().copied().collect();
            for symbol in definitions(elf)? {
                let place = || offsets(elf, symbol.address(), symbol.size());
                match symbol.name().unwrap_or_default() {
                    "__errno_location" => errno_location = place(),
                    "fork" => fork = place(),
                    "asprintf" | "__asprintf_chk" => {
                        asprintf.extend(place().filter(|it| !asprintf.contains(it)))
                    }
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
            fork,
            asprintf,
            code_end,
            functions: OnceCell::new(),
        })
    }

    /// A path by which the kernel finds this very file.
    pub fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.file.as_raw_fd())
    }

    /// The function that `offset` is in.
    pub fn function_around(&self, offset: u64) -> Option<Range<u64>> {
        let functions = self.functions();
        let function = functions.get(functions.partition_point(|function| function.end <= offset))?;
        function.contains(&offset).then(|| function.clone())
    }

    /// The function that starts at `offset`, if one does. A probe within an instruction would corrupt it.
    pub fn function_at(&self, offset: u64) -> Option<Range<u64>> {
        self.function_around(offset).filter(|function| function.start == offset)
    }

    /// The name of the function whose address the loader puts in the word at `slot`.
    pub fn import_name(&self, slot: u64) -> Option<String> {
        let find = |elf: &ElfFile64<Endianness>| {
            let is_slot = |address: u64| offsets(elf, address, 0).is_some_and(|place| place.start == slot);
            let (_, relocation) = elf.dynamic_relocations()?.find(|(address, _)| is_slot(*address))?;
            let RelocationTarget::Symbol(index) = relocation.target() else { return None };
            Some(elf.dynamic_symbol_table()?.symbol_by_index(index).ok()?.name().ok()?.to_owned())
        };
        parse(&self.file, |elf| Ok(find(elf))).ok()?
    }

    /// The offset of the function `name`, if it exports that.
    pub fn symbol(&self, name: &str) -> Option<u64> {
        let find = |elf: &ElfFile64<Endianness>| {
            let symbol = definitions(elf).ok()?.find(|symbol| symbol.name() == Ok(name))?;
            Some(offsets(elf, symbol.address(), 0)?.start)
        };
        parse(&self.file, |elf| Ok(find(elf))).ok()?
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
    Ok(memchr::memmem::find(text, message.as_bytes()).is_some())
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
