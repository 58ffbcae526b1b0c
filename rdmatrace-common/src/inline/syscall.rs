//! The few system calls that the wrappers make. They go straight to the kernel, so errno is left alone.

use crate::word::Word;

const PAGE_BYTES: u64 = 4096;
const MPROTECT: u64 = 10;
const RT_SIGPROCMASK: u64 = 14;
const NANOSLEEP: u64 = 35;
const PROT_READ_WRITE: u64 = 3;
const SIG_SETMASK: u64 = 2;

/// # Safety
///
/// The arguments must be valid for the call.
#[inline(always)]
unsafe fn call(number: u64, [first, second, third, fourth]: [u64; 4]) -> u64 {
    let result;
    // SAFETY: these are the registers of the kernel's calling convention.
    unsafe {
        core::arch::asm!(
            "syscall", inout("rax") number => result, in("rdi") first, in("rsi") second, in("rdx") third,
            in("r10") fourth, out("rcx") _, out("r11") _, options(nostack),
        );
    }
    result
}

/// Gives this process access to the pages of `part`, which is in the region. Tells whether it could.
#[inline(always)]
pub fn make_writable<T>(part: &T) -> bool {
    let address = core::ptr::from_ref(part) as u64;
    let (start, before) = (address - address % PAGE_BYTES, address % PAGE_BYTES);
    // SAFETY: it only adds access, to memory that is ours.
    unsafe { call(MPROTECT, [start, before + size_of::<T>() as u64, PROT_READ_WRITE, 0]) == 0 }
}

/// Sets the signal mask of this thread.
#[inline(always)]
pub fn set_signal_mask(mask: &Word) {
    // SAFETY: the kernel reads one word.
    unsafe { call(RT_SIGPROCMASK, [SIG_SETMASK, mask.as_ptr() as u64, 0, size_of::<Word>() as u64]) };
}

/// Sleeps for less than a second, or until a signal is handled.
#[inline(always)]
pub fn sleep(nanoseconds: u64) {
    let time = [0, nanoseconds];
    // SAFETY: the kernel reads a `timespec`.
    unsafe { call(NANOSLEEP, [time.as_ptr() as u64, 0, 0, 0]) };
}
