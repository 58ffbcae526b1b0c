//! Seccomp filters such as container runtimes install.

use clap::ValueEnum;
use libc::*;

/// What a filter forbids.
#[derive(Clone, Copy, ValueEnum)]
pub enum Filter {
    /// As Docker's default: the calls of an administrator fail, and those newer than the filter do not exist
    Docker,
    /// memfd_create kills the process
    KillOnMemfd,
}

impl Filter {
    /// Puts this thread, and those that it starts, under the filter.
    pub fn install(self) {
        let statement = |code: u32, k: u32| sock_filter { code: code as u16, jt: 0, jf: 0, k };
        let rule = |test: u32, number: i64, action: u32| {
            [sock_filter { jf: 1, ..statement(BPF_JMP | test, number as u32) }, statement(BPF_RET, action)]
        };
        let fail = |errno: i32| SECCOMP_RET_ERRNO | errno as u32;
        let mut program = vec![statement(BPF_LD | BPF_W | BPF_ABS, 0)];
        match self {
            Self::Docker => {
                let denied = [SYS_bpf, SYS_ptrace, SYS_mount, SYS_unshare, SYS_setns, SYS_perf_event_open];
                program.extend(denied.into_iter().flat_map(|number| rule(BPF_JEQ, number, fail(EPERM))));
                program.extend(rule(BPF_JGT, SYS_rseq, fail(ENOSYS)));
            }
            Self::KillOnMemfd => program.extend(rule(BPF_JEQ, SYS_memfd_create, SECCOMP_RET_KILL_PROCESS)),
        }
        program.push(statement(BPF_RET, SECCOMP_RET_ALLOW));
        let program = sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
        // SAFETY: the program outlives the call, which copies it.
        let failed = unsafe { prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER as c_ulong, &raw const program) };
        assert_eq!(failed, 0, "cannot install the filter");
    }
}
