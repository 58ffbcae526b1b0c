//! Shows that a thread's seccomp filters allow every system call that the inline engine has it make.

use anyhow::{Context, Result, ensure};
use libc::sock_filter;
use nix::errno::Errno;

use super::borrow::Borrowed;
use crate::source::arch::stub::{Argument, CALLS};
use crate::source::process::memory::{proc_text, threads};
use crate::source::uprobes::status_field;

const PTRACE_SECCOMP_GET_FILTER: libc::c_uint = 0x420c;
const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
const MAX_INSTRUCTIONS: usize = 4096;

/// Besides the stub's: the vDSO makes the first if the clock cannot be read directly, and a wrapper the second.
const OTHER_CALLS: [(i64, &[Argument]); 2] = [
    (libc::SYS_clock_gettime, &[Argument::Constant(libc::CLOCK_MONOTONIC as u64)]),
    (libc::SYS_nanosleep, &[]),
];

/// How many filters each thread of process `pid` is under, for those that are under any.
pub fn filter_counts(pid: u32) -> Result<Vec<(u32, usize)>> {
    let count = |tid: u32| {
        let status = proc_text(pid, &format!("task/{tid}/status")).ok()?;
        Some((tid, status_field(&status, "Seccomp_filters:").parse().ok().filter(|count| *count > 0)?))
    };
    Ok(threads(pid)?.into_iter().filter_map(count).collect())
}

/// Fails unless each filter of process `pid` allows each call. The error goes after "process N".
///
/// Only the filters of the borrowed `thread` can be read. Other threads have them too, unless they have more.
pub fn check(pid: u32, thread: &Borrowed) -> Result<()> {
    let (tid, counts) = (thread.seized.tid.as_raw() as u32, filter_counts(pid)?);
    let own = counts.iter().find(|(filtered, _)| *filtered == tid).map_or(0, |(_, count)| *count);
    ensure!(counts.iter().all(|(_, count)| *count <= own), "has threads with seccomp filters of their own");
    for index in 0..own {
        let filter = thread.seized.ask(move |tid| {
            let mut filter = vec![sock_filter { code: 0, jt: 0, jf: 0, k: 0 }; MAX_INSTRUCTIONS];
            // SAFETY: there is room for the longest filter that the kernel takes.
            let len = unsafe { libc::ptrace(PTRACE_SECCOMP_GET_FILTER, tid, index, filter.as_mut_ptr()) };
            Errno::result(len).map(|len| filter[..len as usize].to_vec())
        });
        let filter = filter.context("has a seccomp filter that cannot be read")?;
        for (number, arguments) in CALLS.into_iter().chain(OTHER_CALLS) {
            let is_allowed = matches!(
                verdict(&filter, number, arguments),
                Some(libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG)
            );
            ensure!(
                is_allowed,
                "has a seccomp filter that may forbid system call {number}, which the inline engine needs"
            );
        }
    }
    Ok(())
}

/// The action that `filter` returns for a call. None if that depends on something unknown, such as an address.
fn verdict(filter: &[sock_filter], number: i64, arguments: &[Argument]) -> Option<u32> {
    let load = |offset: u32| match offset {
        0 => Some(number as u32),
        4 => Some(AUDIT_ARCH_X86_64),
        _ => match arguments.get(offset.checked_sub(16)? as usize / 8)? {
            Argument::Constant(value) => Some((value >> (offset % 8 * 8)) as u32),
            _ => None,
        },
    };
    const LOAD: u32 = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;
    const AND: u32 = libc::BPF_ALU | libc::BPF_AND | libc::BPF_K;
    let (mut accumulator, mut next) = (0, 0);
    loop {
        let &sock_filter { code, jt, jf, k } = filter.get(next)?;
        let branch = |is_true: bool| usize::from(if is_true { jt } else { jf });
        next += 1 + match (u32::from(code), u32::from(code) ^ libc::BPF_JMP) {
            (libc::BPF_RET, _) => return Some(k & libc::SECCOMP_RET_ACTION_FULL),
            (LOAD, _) => load(k).map(|value| accumulator = value).map(|()| 0)?,
            (AND, _) => {
                accumulator &= k;
                0
            }
            (_, libc::BPF_JA) => k as usize,
            (_, libc::BPF_JEQ) => branch(accumulator == k),
            (_, libc::BPF_JGT) => branch(accumulator > k),
            (_, libc::BPF_JGE) => branch(accumulator >= k),
            (_, libc::BPF_JSET) => branch(accumulator & k != 0),
            _ => return None,
        };
    }
}

#[cfg(test)]
mod tests {
    use libc::{SECCOMP_RET_ALLOW as ALLOW, SECCOMP_RET_KILL_PROCESS as KILL};

    use super::*;

    /// Kills a call whose 32 bits at `offset` have one of `bits`.
    fn kill_if(offset: u32, bits: u32) -> Vec<sock_filter> {
        [(0x20, 0, offset), (0x45, 1, bits), (0x06, 0, KILL), (0x06, 0, ALLOW)]
            .map(|(code, jf, k)| sock_filter { code, jt: 0, jf, k })
            .into()
    }

    #[test]
    fn a_filter_is_judged_by_the_arguments_that_are_known() {
        let no_new_code = kill_if(16 + 2 * 8, libc::PROT_EXEC as u32);
        let judge = |filter: &[sock_filter], index: usize| verdict(filter, CALLS[index].0, CALLS[index].1);
        assert_eq!((CALLS[1].0, judge(&no_new_code, 1)), (libc::SYS_mmap, Some(ALLOW)));
        assert_eq!((CALLS[9].0, judge(&no_new_code, 9)), (libc::SYS_mprotect, Some(KILL)));
        assert_eq!(judge(&kill_if(16, 1), 9), None, "the address is unknown");
        assert_eq!(judge(&kill_if(8, 1), 9), None, "so is the instruction pointer");
    }
}
