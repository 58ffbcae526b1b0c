//! System calls that sleep, made so that an interruption or a changed register cannot go unnoticed.

use std::arch::asm;
use std::time::{Duration, Instant};

use clap::ValueEnum;

/// The three ways in which the kernel goes on with an interrupted call.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Sleep {
    /// epoll_wait, which it does not restart
    Epoll,
    /// nanosleep, which it restarts with the time that is left
    Nanosleep,
    /// A wait for a futex, likewise
    Futex,
}

const NAP: Duration = Duration::from_millis(50);

/// The call's result. It panics if any register has changed that the kernel keeps.
fn checked_call(number: i64, arguments: [u64; 4]) -> i64 {
    let [a, b, c, d] = arguments;
    let before = [a, b, c, d, 0x0808, 0x0909, 0x1212, 0x1313, 0x1414, 0x1515];
    let (mut r, mut result) = (before, number);
    // SAFETY: the callers' arguments are valid, and rbx, which cannot be named, is put back.
    unsafe {
        asm!(
            "xchg rbx, r12", "syscall", "xchg rbx, r12",
            inout("rax") result, out("rcx") _, out("r11") _,
            inout("rdi") r[0], inout("rsi") r[1], inout("rdx") r[2], inout("r10") r[3], inout("r8") r[4],
            inout("r9") r[5], inout("r12") r[6], inout("r13") r[7], inout("r14") r[8], inout("r15") r[9],
        );
    }
    assert_eq!(r, before, "system call {number} changed a register");
    result
}

impl Sleep {
    /// Sleeps until `is_over`, and prints `EINTR in N` whenever system call N is interrupted.
    pub fn until(self, is_over: impl Fn() -> bool) {
        let (nap, mut scratch) = ([0, NAP.as_nanos() as u64], [0_u64; 2]);
        let (nap, scratch) = (nap.as_ptr() as u64, scratch.as_mut_ptr() as u64);
        let (number, arguments, expected) = match self {
            Self::Epoll => {
                let epoll = checked_call(libc::SYS_epoll_create1, [libc::EPOLL_CLOEXEC as u64, 0, 0, 0]);
                (libc::SYS_epoll_wait, [epoll as u64, scratch, 1, NAP.as_millis() as u64], 0)
            }
            Self::Nanosleep => (libc::SYS_nanosleep, [nap, 0, 0, 0], 0),
            Self::Futex => (libc::SYS_futex, [scratch, libc::FUTEX_WAIT as u64, 0, nap], libc::ETIMEDOUT),
        };
        while !is_over() {
            let began = Instant::now();
            match -checked_call(number, arguments) as i32 {
                libc::EINTR => println!("EINTR in {number}"),
                errno => assert!(errno == expected && began.elapsed() >= NAP, "call {number} gave {errno}"),
            }
        }
    }
}
