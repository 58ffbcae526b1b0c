//! The least that uprobes can cost: empty programs, on the instructions that the probe engine chooses.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::libc;
use rdmatrace_tests::{Test, cmd};

const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
const KPROBE: u64 = 2;
const UPROBE_MULTI: u64 = 48;

/// The bpf system call, with a `bpf_attr` given as words, for a command that returns a descriptor.
fn bpf(command: u32, attr: &[u64]) -> Option<OwnedFd> {
    // SAFETY: the callers' addresses are of values that outlive the call, and the descriptor is new.
    unsafe {
        let fd = libc::syscall(libc::SYS_bpf, command, attr.as_ptr(), size_of_val(attr));
        (fd >= 0).then(|| OwnedFd::from_raw_fd(fd as i32))
    }
}

/// Probes process `pid` for as long as the links are open. None if the kernel lacks uprobe_multi.
pub fn attach(t: &Test, pid: u32) -> Option<Vec<OwnedFd>> {
    let log = t.run(&cmd!("rdmatrace stat -v --duration 0 --pid {pid}")).success().stderr;
    let mut sites: BTreeMap<&str, Vec<u64>> = BTreeMap::new();
    for (_, line) in log.lines().filter_map(|line| line.split_once("probe at 0x")) {
        let [offset, _, file, ..] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        sites.entry(file.trim_end_matches(':')).or_default().push(u64::from_str_radix(offset, 16).unwrap());
    }
    // r0 = 0, and exit.
    let (code, licence): ([u64; 2], _) = ([0xb7, 0x95], c"MIT");
    let program = bpf(
        PROG_LOAD,
        &[KPROBE | 2 << 32, code.as_ptr() as u64, licence.as_ptr() as u64, 0, 0, 0, 0, 0, UPROBE_MULTI << 32],
    )?;
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let link = |(file, offsets): (&&str, &Vec<u64>)| {
        let path =
            CString::new(maps.split_whitespace().find(|word| word.ends_with(file)).expect("it is mapped"))
                .unwrap();
        let (count, fd) = (offsets.len() as u64, program.as_raw_fd() as u64);
        bpf(
            LINK_CREATE,
            &[fd, UPROBE_MULTI, path.as_ptr() as u64, offsets.as_ptr() as u64, 0, 0, count, pid.into()],
        )
    };
    sites.iter().map(link).collect()
}
