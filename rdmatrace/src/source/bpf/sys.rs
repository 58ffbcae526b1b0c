//! The commands of the bpf system call that aya does not offer.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::{io, iter, mem};

use anyhow::Result;
use aya_obj::Function;
use aya_obj::generated::bpf_cmd::{self, *};
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_map_type, bpf_prog_type};
use nix::errno::Errno;
use zerocopy::FromBytes;

use crate::source::descriptor;

/// The entries that one call reads: enough to spread its cost, and few enough to stay in the cache.
const PAGE_ENTRIES: usize = 64;
const VERIFIER_LOG_BYTES: usize = 16 << 20;

/// Makes the call with the attributes that `fill` sets, and returns its result and what the kernel made of them.
///
/// # Safety
///
/// Each address that `fill` sets must be valid for what `command` does with it.
unsafe fn call(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> (libc::c_long, bpf_attr) {
    // SAFETY: the attributes are integers, for which zero means "not given".
    let mut attr: bpf_attr = unsafe { mem::zeroed() };
    fill(&mut attr);
    // SAFETY: the size is that of `attr`, and the caller vouches for the addresses in it.
    (unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut attr, size_of::<bpf_attr>()) }, attr)
}

fn address<T>(items: &[T]) -> u64 {
    items.as_ptr() as u64
}

/// The key and the value must be as long as the map's, which [`super::Hash`] and the loader see to.
fn element(command: bpf_cmd, map: BorrowedFd, key: u64, value: u64, flags: u64) -> io::Result<()> {
    // SAFETY: see above.
    let (result, _) = unsafe {
        call(command, |attr| {
            let attr = &mut attr.__bindgen_anon_2;
            (attr.map_fd, attr.key, attr.flags) = (map.as_raw_fd() as u32, key, flags);
            attr.__bindgen_anon_1.value = value;
        })
    };
    Ok(Errno::result(result).map(drop)?)
}

pub(in crate::source) fn update(map: BorrowedFd, key: &[u8], value: &[u8], replace: bool) -> io::Result<()> {
    element(BPF_MAP_UPDATE_ELEM, map, address(key), address(value), (!replace).into())
}

pub(super) fn lookup<V: FromBytes>(map: BorrowedFd, key: &[u8]) -> io::Result<V> {
    let mut value = V::new_zeroed();
    element(BPF_MAP_LOOKUP_ELEM, map, address(key), (&raw mut value) as u64, 0)?;
    Ok(value)
}

pub(super) fn delete(map: BorrowedFd, key: &[u8]) -> io::Result<()> {
    element(BPF_MAP_DELETE_ELEM, map, address(key), 0, 0)
}

pub(super) fn freeze(map: BorrowedFd) -> io::Result<()> {
    element(BPF_MAP_FREEZE, map, 0, 0, 0)
}

/// A part of a hash map's entries, and how far the reading has come.
pub struct Page<K, V> {
    keys: Vec<K>,
    values: Vec<V>,
    len: usize,
    /// The next bucket.
    position: u32,
    finished: bool,
}

impl<K: FromBytes, V: FromBytes> Default for Page<K, V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K: FromBytes, V: FromBytes> Page<K, V> {
    /// The start of a reading.
    pub fn new() -> Self {
        let keys = iter::repeat_with(K::new_zeroed).take(PAGE_ENTRIES).collect();
        let values = iter::repeat_with(V::new_zeroed).take(PAGE_ENTRIES).collect();
        Self { keys, values, len: 0, position: 0, finished: false }
    }

    /// The entries that were read last.
    pub fn entries(&self) -> impl Iterator<Item = (&K, &V)> {
        self.keys.iter().zip(&self.values).take(self.len)
    }

    pub(super) fn fill(&mut self, map: BorrowedFd) -> io::Result<bool> {
        if self.finished {
            return Ok(false);
        }
        // SAFETY: there is room for that many keys and values, and any bytes are one.
        let (result, attr) = unsafe {
            call(BPF_MAP_LOOKUP_BATCH, |attr| {
                let attr = &mut attr.batch;
                (attr.map_fd, attr.count) = (map.as_raw_fd() as u32, PAGE_ENTRIES as u32);
                (attr.keys, attr.values) = (self.keys.as_mut_ptr() as u64, self.values.as_mut_ptr() as u64);
                [attr.in_batch, attr.out_batch] = [(&raw mut self.position) as u64; 2];
            })
        };
        self.finished = match Errno::result(result) {
            Err(Errno::ENOENT) => true,
            other => other.map(|_| false)?,
        };
        // SAFETY: this is the member that was filled in.
        self.len = unsafe { attr.batch.count } as usize;
        Ok(true)
    }
}

pub(super) fn load_btf(btf: &[u8]) -> io::Result<OwnedFd> {
    let fill = |attr: &mut bpf_attr| {
        (attr.__bindgen_anon_7.btf, attr.__bindgen_anon_7.btf_size) = (address(btf), btf.len() as u32);
    };
    // SAFETY: the size is that of `btf`, and the command returns a new descriptor.
    unsafe { descriptor::returned(call(BPF_BTF_LOAD, fill).0) }
}

/// Under `-v`, a refusal is followed by the end of the verifier's log.
pub(super) fn load_program(
    function: &Function,
    (kind, flags): (bpf_prog_type, u32),
    license: &CStr,
    btf: BorrowedFd,
    (attach_type, attach_btf_id): (u32, u32),
) -> Result<OwnedFd> {
    let (functions, lines) = (function.func_info.func_info_bytes(), function.line_info.line_info_bytes());
    let load = |log: &mut [u8]| {
        let fill = |attr: &mut bpf_attr| {
            // SAFETY: the members of the union are integers.
            let attr = unsafe { &mut attr.__bindgen_anon_3 };
            attr.prog_type = kind as u32;
            (attr.prog_flags, attr.expected_attach_type) = (flags, attach_type);
            attr.attach_btf_id = attach_btf_id;
            (attr.insns, attr.insn_cnt) =
                (address(&function.instructions), function.instructions.len() as u32);
            (attr.license, attr.prog_btf_fd) = (license.as_ptr() as u64, btf.as_raw_fd() as u32);
            (attr.func_info, attr.func_info_cnt) = (address(&functions), function.func_info.len() as u32);
            (attr.line_info, attr.line_info_cnt) = (address(&lines), function.line_info.len() as u32);
            attr.func_info_rec_size = function.func_info_rec_size as u32;
            attr.line_info_rec_size = function.line_info_rec_size as u32;
            iter::zip(&mut attr.prog_name[..15], function.name.bytes())
                .for_each(|(to, from)| *to = from as _);
            if !log.is_empty() {
                (attr.log_buf, attr.log_size, attr.log_level) =
                    (log.as_mut_ptr() as u64, log.len() as u32, 1);
            }
        };
        // SAFETY: each address goes with its own length, and the command returns a new descriptor.
        unsafe { descriptor::returned(call(BPF_PROG_LOAD, fill).0) }
    };
    let explain = |_: &io::Error| {
        if log::log_enabled!(log::Level::Debug) {
            let mut log = vec![0; VERIFIER_LOG_BYTES];
            let _ = load(&mut log);
            log::debug!("{}", CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy());
        }
    };
    load(&mut []).inspect_err(explain).map_err(|error| match error.raw_os_error() {
        // This is the verifier's word for an unsafe program, and says nothing of our privileges.
        Some(libc::EACCES) => {
            anyhow::anyhow!("its verifier found fault with it; please report that, with the output of -v")
        }
        _ => error.into(),
    })
}

/// Attaches `program` at `offsets` in the file `path`, for the process `pid`, with one link.
pub fn link_uprobes(
    program: BorrowedFd,
    path: &CStr,
    pid: u32,
    points: &[(u64, u64)],
) -> io::Result<OwnedFd> {
    let (offsets, cookies): (Vec<u64>, Vec<u64>) = points.iter().copied().unzip();
    let fill = |attr: &mut bpf_attr| {
        // SAFETY: the members of the unions are integers.
        let link = unsafe { &mut attr.link_create };
        link.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
        link.attach_type = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;
        // SAFETY: as above.
        let multi = unsafe { &mut link.__bindgen_anon_3.uprobe_multi };
        (multi.path, multi.pid) = (path.as_ptr() as u64, pid);
        (multi.offsets, multi.cookies, multi.cnt) =
            (address(&offsets), address(&cookies), points.len() as u32);
    };
    // SAFETY: both arrays have that many entries, and the command returns a new descriptor.
    unsafe { descriptor::returned(call(BPF_LINK_CREATE, fill).0) }
}

/// Runs `program` at the tracepoint `name`, or else at the function that it was loaded for, while the result is open.
pub fn link_kernel_hook(program: BorrowedFd, name: Option<&CStr>) -> io::Result<OwnedFd> {
    let fill = |attr: &mut bpf_attr| {
        (attr.raw_tracepoint.name, attr.raw_tracepoint.prog_fd) =
            (name.map_or(0, |name| name.as_ptr() as u64), program.as_raw_fd() as u32);
    };
    // SAFETY: any name is a C string, and the command returns a new descriptor.
    unsafe { descriptor::returned(call(BPF_RAW_TRACEPOINT_OPEN, fill).0) }
}

/// A map with room for the descriptors of `entries` perf events. aya's has only one for each CPU.
pub fn create_perf_event_array(entries: u32) -> io::Result<OwnedFd> {
    let fill = |attr: &mut bpf_attr| {
        // SAFETY: the members of the union are integers.
        let map = unsafe { &mut attr.__bindgen_anon_1 };
        map.map_type = bpf_map_type::BPF_MAP_TYPE_PERF_EVENT_ARRAY as u32;
        (map.key_size, map.value_size, map.max_entries) = (4, 4, entries);
    };
    // SAFETY: there is no address, and the command returns a new descriptor.
    unsafe { descriptor::returned(call(BPF_MAP_CREATE, fill).0) }
}

/// The id by which the kernel lists `program`.
pub fn program_id(program: BorrowedFd) -> io::Result<u32> {
    // The start of a `bpf_prog_info`: its type and its id.
    let mut info = [0_u32; 2];
    let fill = |attr: &mut bpf_attr| {
        (attr.info.bpf_fd, attr.info.info_len) = (program.as_raw_fd() as u32, size_of_val(&info) as u32);
        attr.info.info = info.as_mut_ptr() as u64;
    };
    // SAFETY: the length is that of `info`.
    Errno::result(unsafe { call(BPF_OBJ_GET_INFO_BY_FD, fill).0 })?;
    Ok(info[1])
}
