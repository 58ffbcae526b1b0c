//! Finds the contexts and QPs of a running process by their signatures in its memory.
//!
//! Allocators put small objects near the ends of their mappings, so every mapping is read from both ends inwards.
//! Absent pages are skipped, because reading them would grow the target's page tables, and so are large buffers.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use procfs::process::{MMPermissions, MMapPath};
use rdmatrace_common::functions::CONTEXT;
use rdmatrace_common::verbs::{self, CONTEXT_ABI_COMPAT, CONTEXT_CMD_FD};
use zerocopy::{FromBytes, IntoBytes};

use super::memory::Memory;
use crate::model::{QpState, QpType};
use crate::source::arch::PAGE_BYTES;

const PIECE_BYTES: u64 = 256 * PAGE_BYTES;
/// The word of an `ibv_qp` that holds its state and type.
const STATE_WORD: u64 = 7;
const PAGE_PRESENT: u64 = 1 << 63;
/// Several times the largest verbs object, which is mlx5's context.
const BUFFER_BYTES: u64 = 4 << 20;
/// In the size of a block that glibc's malloc has mapped for itself.
const MALLOC_MAPPED: u64 = 2;

/// What one step of a scan found.
#[derive(Default)]
pub struct Found {
    pub contexts: BTreeSet<u64>,
    /// With their addresses. A destroyed QP can still match.
    pub qps: Vec<(u64, verbs::Qp)>,
}

/// A scan in progress.
pub struct Scan {
    /// What is left of each mapping, and whether its front is next.
    rest: VecDeque<(Range<u64>, bool)>,
    pagemap: Option<File>,
    device_fds: BTreeSet<u32>,
    /// The descriptors whose context was not found yet.
    missing: BTreeSet<u32>,
    contexts: BTreeSet<u64>,
}

impl Scan {
    /// A scan of `memory`, unless it has no device open.
    pub fn begin(memory: &Memory) -> Option<Self> {
        let device_fds = Some(memory.device_fds()).filter(|fds| !fds.is_empty())?;
        let heaps = memory.maps.iter().filter(|map| {
            map.perms.contains(MMPermissions::WRITE | MMPermissions::PRIVATE)
                && matches!(map.pathname, MMapPath::Heap | MMapPath::Anonymous | MMapPath::Other(_))
        });
        let pagemap = File::open(memory.proc("pagemap")).ok();
        Some(Self {
            rest: heaps
                .flat_map(|map| beside_buffers(memory, pagemap.as_ref(), map.address.0..map.address.1))
                .map(|range| (range, true))
                .collect(),
            pagemap,
            missing: device_fds.clone(),
            device_fds,
            contexts: BTreeSet::new(),
        })
    }

    /// Whether all of the memory was read.
    pub fn is_finished(&self) -> bool {
        self.rest.is_empty()
    }

    /// Whether some open device's context was not found yet.
    pub fn lacks_a_context(&self) -> bool {
        !self.missing.is_empty()
    }

    /// Reads on until `deadline`. `also` gets each run of words that is read, with its address.
    pub fn advance(
        &mut self,
        memory: &Memory,
        deadline: Instant,
        mut also: impl FnMut(u64, &[u64]),
    ) -> Found {
        let mut found = Found::default();
        let mut words = vec![0_u64; PIECE_BYTES as usize / 8];
        while let Some((range, front)) = self.rest.pop_front() {
            let len = (range.end - range.start).min(PIECE_BYTES);
            let (piece, rest) = match front {
                true => (range.start..range.start + len, range.start + len..range.end),
                false => (range.end - len..range.end, range.start..range.end - len),
            };
            self.rest.extend((!rest.is_empty()).then_some((rest, !front)));
            for run in present(self.pagemap.as_ref(), piece) {
                let words = &mut words[..(run.end - run.start) as usize / 8];
                if memory.read_into(run.start, words).is_some() {
                    self.search(memory, run.start, words, &mut found);
                    also(run.start, words);
                }
            }
            if Instant::now() >= deadline {
                break;
            }
        }
        found
    }

    fn search(&mut self, memory: &Memory, start: u64, words: &[u64], found: &mut Found) {
        // Each object is recognised by one word. What comes before that word is at hand unless the run starts there.
        let before = |index: usize, bytes: u64| words.get(index.wrapping_sub(bytes as usize / 8)..);
        for (index, &word) in words.iter().enumerate() {
            let address = start + 8 * index as u64;
            if word == u64::MAX {
                let fd = before(index, CONTEXT_ABI_COMPAT - CONTEXT_CMD_FD).map(|from| from[0] as u32);
                if fd.is_none_or(|fd| self.device_fds.contains(&fd)) {
                    self.confirm(memory, address.wrapping_sub(CONTEXT_ABI_COMPAT), found);
                }
            } else if word >> 40 == 0 && word >> 32 >= 2 && is_state_and_type(word) {
                let address = address.wrapping_sub(8 * STATE_WORD);
                let at_hand = before(index, 8 * STATE_WORD)
                    .and_then(|from| verbs::Qp::read_from_prefix(from.as_bytes()).ok());
                if let Some(qp) = at_hand.map(|(qp, _)| qp).or_else(|| memory.read(address))
                    && is_qp(memory, &qp)
                    && self.confirm(memory, qp.context, found)
                {
                    found.qps.push((address, qp));
                }
            }
        }
    }

    /// Whether there is a context at `address`.
    fn confirm(&mut self, memory: &Memory, address: u64, found: &mut Found) -> bool {
        if !self.contexts.contains(&address)
            && let Some(fd) = context_fd(memory, address).filter(|fd| self.device_fds.contains(fd))
        {
            self.missing.remove(&fd);
            self.contexts.insert(address);
            found.contexts.insert(address);
        }
        self.contexts.contains(&address)
    }
}

/// The parts of the mapping `rest` that are not large blocks from malloc, which are the program's own data.
fn beside_buffers(memory: &Memory, pagemap: Option<&File>, mut rest: Range<u64>) -> Vec<Range<u64>> {
    let mut parts = Vec::new();
    // The kernel joins neighbouring blocks into one mapping.
    while !present(pagemap, rest.start..rest.end.min(rest.start + PAGE_BYTES)).is_empty()
        && let Some([0, size]) = memory.read::<[u64; 2]>(rest.start)
        && size % PAGE_BYTES == MALLOC_MAPPED
        && (PAGE_BYTES..=rest.end - rest.start).contains(&(size - MALLOC_MAPPED))
    {
        let end = rest.start + size - MALLOC_MAPPED;
        parts.extend((size < BUFFER_BYTES).then_some(rest.start..end));
        rest.start = end;
    }
    parts.extend(Some(rest).filter(|rest| !rest.is_empty()));
    parts
}

/// The runs of pages in `piece` that are in memory.
fn present(pagemap: Option<&File>, piece: Range<u64>) -> Vec<Range<u64>> {
    let mut entries = vec![0_u64; ((piece.end - piece.start) / PAGE_BYTES) as usize];
    let _ = pagemap.map(|file| file.read_exact_at(entries.as_mut_bytes(), piece.start / PAGE_BYTES * 8));
    let mut end = piece.start;
    let runs = entries.chunk_by(|one, other| (one ^ other) & PAGE_PRESENT == 0).filter_map(|run| {
        let start = end;
        end += run.len() as u64 * PAGE_BYTES;
        (run[0] & PAGE_PRESENT != 0).then_some(start..end)
    });
    runs.collect()
}

fn is_state_and_type(word: u64) -> bool {
    QpState::from(word as u32) != QpState::Unknown && QpType::from((word >> 32) as u32) != QpType::Unknown
}

/// Whether `qp` has a plausible number, and its PD and CQs name its context.
pub fn is_qp(memory: &Memory, qp: &verbs::Qp) -> bool {
    let names_context = |address| memory.read(address) == Some(qp.context);
    // Only InfiniBand and RoCE reserve number 0, and not EFA, whose QPs are of these types.
    let may_be_zero = matches!(QpType::from(qp.qp_type), QpType::Ud | QpType::Driver);
    (u32::from(!may_be_zero)..1 << 24).contains(&qp.qp_num)
        && qp.context.is_multiple_of(8)
        && memory.is_private(qp.context)
        && names_context(qp.pd)
        && [qp.send_cq, qp.recv_cq].into_iter().all(|cq| cq == 0 || names_context(cq))
}

/// The descriptor of the context at `address`, if that looks like one.
pub fn context_fd(memory: &Memory, address: u64) -> Option<u32> {
    let field = |offset: i64| memory.read::<u64>(address.wrapping_add_signed(offset));
    // The size of the `verbs_context` around it comes just before it, and grows with the library's version.
    let plausible = field(CONTEXT_ABI_COMPAT as i64)? == u64::MAX
        && (448..4096).contains(&field(-8)?)
        && CONTEXT.has_required(|offset| field(offset).is_some_and(|to| memory.is_executable(to)));
    plausible.then(|| field(CONTEXT_CMD_FD as i64).map(|fds| fds as u32))?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_buffer_is_left_unread_and_a_small_block_beside_it_is_not() {
        let (buffer, small) = (vec![1_u8; 40 << 20], Box::new(1_u8));
        let mut memory = Memory::open(std::process::id()).unwrap();
        memory.refresh().unwrap();
        let pagemap = File::open(memory.proc("pagemap")).unwrap();
        let is_read = |byte: &u8| {
            let address = std::ptr::from_ref(byte) as u64;
            let (start, end) = memory.mapping(address).unwrap().address;
            beside_buffers(&memory, Some(&pagemap), start..end).iter().any(|part| part.contains(&address))
        };
        assert_eq!([&buffer[0], &buffer[buffer.len() - 1], &small].map(is_read), [false, false, true]);
    }
}
