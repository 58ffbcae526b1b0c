//! The cell that all shared tables are made of.

use core::cell::UnsafeCell;
#[cfg(not(target_arch = "bpf"))]
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use zerocopy::{FromBytes, IntoBytes, KnownLayout};

/// 64 bits that other threads, the kernel and other processes may read and write meanwhile.
///
/// BPF has no atomic types, so loads and stores are volatile. On x86-64 they are then whole and stay in order.
/// Whatever must read and write in one step goes through [`crate::count::Engine`].
#[derive(FromBytes, IntoBytes, KnownLayout)]
#[repr(transparent)]
pub struct Word(UnsafeCell<u64>);

// SAFETY: every access is one aligned load or store, and any bits are a valid value.
unsafe impl Sync for Word {}

impl Word {
    /// A word that holds `value`.
    #[inline(always)]
    pub const fn new(value: u64) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// Its value.
    #[inline(always)]
    pub fn get(&self) -> u64 {
        // SAFETY: the pointer comes from a reference.
        unsafe { self.0.get().read_volatile() }
    }

    /// Whether it is other than zero.
    #[inline(always)]
    pub fn is_set(&self) -> bool {
        self.get() != 0
    }

    /// Replaces its value.
    #[inline(always)]
    pub fn set(&self, value: u64) {
        // SAFETY: the pointer comes from a reference to an `UnsafeCell`.
        unsafe { self.0.get().write_volatile(value) }
    }

    /// Makes it zero, without taking its cache line from other cores if it is so already.
    #[inline(always)]
    pub fn clear(&self) {
        if self.is_set() {
            self.set(0);
        }
    }

    /// Its address, for an atomic instruction.
    #[inline(always)]
    pub fn as_ptr(&self) -> *mut u64 {
        self.0.get()
    }
}

/// In BPF, these are intrinsics that only an unstable compiler has.
#[cfg(not(target_arch = "bpf"))]
impl Word {
    #[inline(always)]
    fn atomic(&self) -> &AtomicU64 {
        // SAFETY: a word is aligned, and whoever changes it meanwhile does so with one instruction.
        unsafe { AtomicU64::from_ptr(self.as_ptr()) }
    }

    /// Adds to it in one step, and returns what it held.
    #[inline(always)]
    pub fn fetch_add(&self, amount: u64) -> u64 {
        self.atomic().fetch_add(amount, SeqCst)
    }

    /// Sets it to `new` if it holds `old`, in one step, and tells whether it did.
    #[inline(always)]
    pub fn compare_and_set(&self, old: u64, new: u64) -> bool {
        self.atomic().compare_exchange(old, new, SeqCst, SeqCst).is_ok()
    }
}
