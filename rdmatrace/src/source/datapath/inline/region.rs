//! Our side of the region that a target has mapped: its code, its thunks, and the lock that keeps them counting.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use memmap2::MmapRaw;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use object::{Object, ObjectSegment, ObjectSymbol};
use procfs::process::MMapPath;
use rdmatrace_common::calls::THUNK_START;
use rdmatrace_common::inline::*;

use crate::source::clock::monotonic_ns;
use crate::source::embedded;
use crate::source::process::memory::Memory;
use crate::source::process::thunks::{AFTER_DISTANCE, is_region};

/// How often the wrappers are told the time, for the requests that they do not time.
const TICK: Duration = Duration::from_millis(100);
/// A thunk is `endbr64; lea r9, [rip + DISTANCE]; jmp [r9 + 8]; int3`. This is what comes after the distance.
const THUNK_END: [u8; 5] = [0x41, 0xff, 0x61, 0x08, 0xcc];

/// The first [`MARK`] bytes of every region, and the offsets of the wrappers' two exports in them.
struct WrapperCode {
    bytes: Vec<u8>,
    resolve: u64,
    install: u64,
}

static CODE: LazyLock<WrapperCode> = LazyLock::new(|| {
    let elf = object::File::parse(embedded::WRAPPERS).expect("the embedded wrappers are an ELF file");
    assert_eq!(elf.dynamic_relocations().into_iter().flatten().count(), 0, "nothing relocates the wrappers");
    let mut code = vec![0; THUNKS as usize];
    for segment in elf.segments() {
        let data = segment.data().expect("a segment lies in its file");
        code[segment.address() as usize..][..data.len()].copy_from_slice(data);
    }
    for index in 0..THUNKS_MAX {
        let entry =
            TABLE as usize + std::mem::offset_of!(Table, lasting.entries) + index * size_of::<Entry>();
        let distance = (entry - code.len()) as u32 - AFTER_DISTANCE as u32;
        code.extend(THUNK_START.into_iter().chain(distance.to_le_bytes()).chain(THUNK_END));
    }
    let install = elf.dynamic_symbols().find(|symbol| symbol.name() == Ok("install"));
    WrapperCode { bytes: code, resolve: elf.entry(), install: install.expect("they export it").address() }
});

/// The addresses of the regions in `memory`, whoever put them there.
pub fn bases(memory: &Memory) -> Vec<u64> {
    memory.maps.iter().filter(|map| is_region(map)).map(|map| map.address.0).collect()
}

fn word(memory: &Memory, address: u64) -> Option<u64> {
    let mut word = 0;
    memory.read_into(address, &mut word).map(|()| word)
}

/// The regions that are the process's own. Those that it inherited by a fork are still its parent's.
fn own_bases(memory: &Memory) -> impl Iterator<Item = u64> {
    bases(memory).into_iter().filter(|base| word(memory, base + MARK).is_some_and(|mark| mark != 0))
}

/// Whether a live tracer has wrappers in `memory`.
pub fn is_held(memory: &Memory) -> bool {
    own_bases(memory).any(|base| word(memory, base + TABLE).is_some_and(|lock| lock & LOCK_OWNER != 0))
}

/// A region that an earlier tracer of this very version left, so that attaching again takes no more memory.
pub fn reusable(memory: &Memory) -> Option<u64> {
    let mut code = vec![0; CODE.bytes.len()];
    own_bases(memory).find(|base| memory.read_into(*base, &mut code[..]).is_some() && code == CODE.bytes)
}

/// Tells the wrappers that the code from `start` to `end` is a provider's.
pub fn add_provider(lasting: &Lasting, (start, end): (u64, u64)) -> Result<()> {
    let place = lasting.providers.iter().find(|[known, _]| !known.is_set() || known.get() == start);
    let [known_start, known_end] = place.context("has too many providers")?;
    known_start.set(start);
    known_end.set(end);
    Ok(())
}

/// The address of clock_gettime in the vDSO of `memory`.
fn clock(memory: &Memory) -> Option<u64> {
    let (start, end) = memory.maps.iter().find(|map| map.pathname == MMapPath::Vdso)?.address;
    let mut image = vec![0_u64; (end - start) as usize / 8];
    memory.read_into(start, &mut image[..])?;
    let elf = object::File::parse(zerocopy::IntoBytes::as_bytes(&image[..])).ok()?;
    let symbol = elf.dynamic_symbols().find(|symbol| symbol.name() == Ok("__vdso_clock_gettime"))?;
    Some(start.wrapping_add(symbol.address()))
}

/// A region whose wrappers count for as long as this lives.
pub struct Region {
    /// Its address in the target.
    pub base: u64,
    file: File,
    mapping: Arc<Mapping>,
    /// The thread that holds the lock, and what ends it by being dropped.
    keeper: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

struct Mapping(MmapRaw);

impl Mapping {
    fn table(&self) -> &Table {
        // SAFETY: the mapping is as long as the region and cannot shrink, and a table is cells that take any bytes.
        unsafe { &*self.0.as_ptr().add(TABLE as usize).cast() }
    }

    /// Holds the lock until `stop` is closed, and tells through `held` whether it got it.
    ///
    /// The kernel releases a robust futex when its thread ends. The list is our own rather than glibc's, which would
    /// keep pointers in the mutex, where the target could change them.
    fn keep(&self, held: &mpsc::Sender<bool>, stop: &mpsc::Receiver<()>) {
        // SAFETY: the low half of a word is an aligned 32-bit integer, which everyone changes atomically.
        let lock = unsafe { AtomicU32::from_ptr(self.table().lasting.lock.as_ptr().cast()) };
        // The head (its first entry, the distance from an entry to its futex, nothing pending), then that one entry.
        let list = Box::leak(Box::new([0_u64; 4]));
        let (head, entry) = (list.as_ptr() as u64, (&raw const list[3]) as u64);
        *list = [entry, (lock.as_ptr() as u64).wrapping_sub(entry), 0, head];
        // SAFETY: the list is never freed, and the mapping outlives this thread.
        let is_robust = unsafe { libc::syscall(libc::SYS_set_robust_list, head, 3 * size_of::<u64>()) } == 0;
        let take =
            |old: u32| (u64::from(old) & LOCK_OWNER == 0).then(|| nix::unistd::gettid().as_raw() as u32);
        let _ = held.send(is_robust && lock.fetch_update(Ordering::SeqCst, Ordering::SeqCst, take).is_ok());
        while stop.recv_timeout(TICK) == Err(mpsc::RecvTimeoutError::Timeout) {
            self.table().pace.recent_ns.set(monotonic_ns());
        }
    }
}

impl Region {
    /// Readies the region at `base` in `memory`, new or left by an earlier tracer, and takes its lock.
    pub fn open(memory: &Memory, base: u64) -> Result<Self> {
        let path = memory.path_of(memory.mapping(base).context("has unmapped the wrappers")?);
        let file = File::options().read(true).write(true).open(path)?;
        let is_new = file.metadata()?.len() == 0;
        // Unless it is sealed, the target could shrink the file and so crash us. Only a memfd can be.
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
        file.set_len(BYTES)?;
        let mut region =
            Self { base, mapping: Arc::new(Mapping(MmapRaw::map_raw(&file)?)), file, keeper: None };
        if is_new {
            region.file.write_all_at(&CODE.bytes, 0)?;
            let lasting = &region.table().lasting;
            lasting.base.set(base);
            lasting.resolver.set(base + CODE.resolve);
            lasting.clock.set(clock(memory).context("has no vDSO, which the wrappers read the clock from")?);
        }
        region.clear()?;
        region.table().idle_ns.set(u64::MAX);
        memory.writer()?.write(base + MARK, 1)?;
        let ((stop, stopped), (held, is_held), mapping) =
            (mpsc::channel(), mpsc::channel(), Arc::clone(&region.mapping));
        let keeper =
            thread::Builder::new().name("keeper".to_owned()).spawn(move || mapping.keep(&held, &stopped))?;
        region.keeper = Some((stop, keeper));
        ensure!(is_held.recv()?, "has just been attached to by another tracer");
        Ok(region)
    }

    /// The table that the wrappers count in.
    pub fn table(&self) -> &Table {
        self.mapping.table()
    }

    /// The address in the target of the wrappers' `install`.
    pub fn installer(&self) -> u64 {
        self.base + CODE.install
    }

    /// Gives the memory of the counts back, which leaves zeros, unless another tracer is counting there.
    fn clear(&self) -> nix::Result<()> {
        let start = TABLE + size_of::<Lasting>() as u64;
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        match self.table().lasting.lock.get() & LOCK_OWNER {
            0 => fallocate(&self.file, punch, start as i64, (BYTES - start) as i64),
            _ => Ok(()),
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Some((stop, keeper)) = self.keeper.take() {
            drop(stop);
            let _ = keeper.join();
        }
        let _ = self.clear();
    }
}

#[cfg(test)]
mod tests {
    use iced_x86::{Code, Decoder, Register};

    use super::*;

    #[test]
    fn each_thunk_jumps_through_its_own_entry() {
        let WrapperCode { bytes: code, resolve: entry_point, .. } = &*CODE;
        assert!(code.len() as u64 <= MARK && (1..THUNKS).contains(entry_point));
        let decoded: Vec<_> = Decoder::with_ip(64, &code[THUNKS as usize..], THUNKS, 0).into_iter().collect();
        let entries: Vec<u64> = decoded.chunks(4).map(|thunk| thunk[1].ip_rel_memory_address()).collect();
        assert_eq!(entries.len(), THUNKS_MAX);
        assert!(entries.windows(2).all(|pair| pair[1] - pair[0] == size_of::<Entry>() as u64));
        assert_eq!(
            (decoded[1].op0_register(), decoded[2].code(), decoded[2].memory_base()),
            (Register::R9, Code::Jmp_rm64, Register::R9)
        );
        assert_eq!(decoded[2].memory_displacement64() as usize, std::mem::offset_of!(Entry, wrapper));
    }
}
