//! The wrappers that run inside a target, in place of its provider's function pointers.
//!
//! They have no imports, relocations or data of their own, and cannot panic. The tracer copies
//! this code to the start of the region, so the table is at a fixed distance from it.

#![no_std]

mod control;
mod data;
mod engine;
mod slots;

use core::sync::atomic::{AtomicU64, Ordering};

use rdmatrace_common::functions::{Function, Role};
use rdmatrace_common::inline::{Entry, LOCK_OWNER, MARK, Site, TABLE, Table, syscall};
use rdmatrace_common::verbs;

/// Every wrapper, and every function that one wraps: on x86-64 it does no harm to pass more arguments than are taken.
type Wrapper = extern "C" fn(u64, u64, u64, u64, u64, &Entry) -> u64;

#[unsafe(no_mangle)]
static FINGERPRINT: [u8; 16] = rdmatrace_common::FINGERPRINT;

/// The address of the region.
#[inline(always)]
fn base() -> u64 {
    let address;
    // SAFETY: it only takes the address of a symbol that the linker defines.
    unsafe {
        core::arch::asm!("lea {}, [rip + __ehdr_start]", out(reg) address, options(pure, nomem, nostack))
    };
    address
}

#[inline(always)]
fn table() -> &'static Table {
    // SAFETY: the region is never unmapped, and a table takes any bytes.
    unsafe { &*((base() + TABLE) as *const Table) }
}

/// The value at `address`, which is in an object that the program has just passed, or that its provider returned.
#[inline(always)]
fn read<T: zerocopy::FromBytes>(address: u64) -> T {
    // SAFETY: see above; the provider reads the same.
    unsafe { (address as *const T).read_unaligned() }
}

/// Replaces the function pointer at `address`, in such an object, if it is still `old`.
#[inline(always)]
fn repoint(address: u64, old: u64, new: u64) -> bool {
    // SAFETY: as above, and the one function does what the other does.
    unsafe { AtomicU64::from_ptr(address as *mut u64) }
        .compare_exchange(old, new, Ordering::SeqCst, Ordering::SeqCst)
        .is_ok()
}

#[inline(always)]
fn has_tracer() -> bool {
    table().lasting.lock.get() & LOCK_OWNER != 0
}

/// Whether this process was hooked itself, rather than forked from one that was.
#[inline(always)]
fn is_marked() -> bool {
    // SAFETY: the page is a part of the region.
    unsafe { ((base() + MARK) as *const u64).read_volatile() != 0 }
}

/// Whether to count.
#[inline(always)]
fn is_active() -> bool {
    has_tracer() && is_marked()
}

/// Calls the function that `entry` stands for. A tripwire on it knows by the sixth argument that a wrapper calls.
#[inline(always)]
fn original(entry: &Entry) -> impl Fn(u64, u64, u64, u64, u64) -> u64 {
    // SAFETY: it was the pointer that the thunk has replaced, and is never zero in an entry that is in use.
    let function: Wrapper = unsafe { core::mem::transmute(entry.original.get()) };
    move |a, b, c, d, e| function(a, b, c, d, e, entry)
}

/// Puts the original pointer back where this call came through, and makes the call.
#[cold]
#[inline(never)]
extern "C" fn leave(first: u64, b: u64, c: u64, d: u64, e: u64, entry: &Entry) -> u64 {
    let (site, lasting) = (Site(entry.site.get()), &table().lasting);
    if let (Some(function), Some(thunk)) = (site.function(), lasting.thunk_of(entry)) {
        let place = holder(first, function, site.offset()).wrapping_add_signed(site.offset());
        // A new tracer may have come meanwhile, and have found the thunk in place.
        if repoint(place, thunk, entry.original.get()) && is_active() {
            repoint(place, entry.original.get(), thunk);
        }
        if has_tracer() && !is_marked() && function.role < Role::Open {
            table().forked_calls.fetch_add(1);
        }
    }
    original(entry)(first, b, c, d, e)
}

/// The object or table whose pointer at `offset` is to `function`, given that function's `first` argument.
fn holder(first: u64, function: Function, offset: i64) -> u64 {
    let context = || if function.takes_context() { first } else { read(first) };
    match function.role {
        Role::PollCq | Role::PostSend | Role::BindMw | Role::PostRecv | Role::PostSrqRecv | Role::Arm => {
            context()
        }
        role if role < Role::Open => first,
        _ if offset < 0 => context(),
        _ => read(context().wrapping_add_signed(verbs::CONTEXT_PRIVATE)),
    }
}

/// Where the tracer sends a thread that has hit a tripwire, with its signals blocked. The thread replaces the listed
/// pointers, which only one of the process's own can do atomically, and then makes its call through the wrapper.
#[unsafe(no_mangle)]
pub extern "C" fn install(a: u64, b: u64, c: u64, d: u64, e: u64, entry: &Entry) -> u64 {
    let swaps = &table().swaps;
    // If an object has just been unmapped, the tracer catches the fault and starts this function again.
    while swaps.next.get() < swaps.len.get()
        && let Some([address, old, new]) = swaps.list.get(swaps.next.fetch_add(1) as usize)
    {
        repoint(address.get(), old.get(), new.get());
    }
    syscall::set_signal_mask(&table().lasting.signal_mask);
    first_call(a, b, c, d, e, entry)
}

/// What a thunk jumps to the first time.
#[unsafe(no_mangle)]
pub extern "C" fn resolve(a: u64, b: u64, c: u64, d: u64, e: u64, entry: &Entry) -> u64 {
    first_call(a, b, c, d, e, entry)
}

/// Finds the entry's own wrapper, and calls that. It is private, because a call to an export would need a relocation.
#[inline(always)]
fn first_call(a: u64, b: u64, c: u64, d: u64, e: u64, entry: &Entry) -> u64 {
    // A table of these would need relocations, so each is made opaque and stays a computed address.
    let pick = |wrapper: Wrapper| core::hint::black_box(wrapper);
    let wrapper = match Site(entry.site.get()).function().map(|function| function.role) {
        Some(Role::PollCq) => pick(data::poll_cq),
        Some(Role::StartPoll) => pick(data::poll_one::<true>),
        Some(Role::NextPoll) => pick(data::poll_one::<false>),
        Some(Role::PostSend) => pick(data::post_send),
        Some(Role::PostRecv) => pick(data::post_recv::<false>),
        Some(Role::PostSrqRecv) => pick(data::post_recv::<true>),
        Some(Role::BindMw | Role::WrComplete | Role::WrAbort) => pick(data::post_batch),
        Some(Role::WrBuild) => pick(data::build),
        Some(Role::WrSetSge | Role::WrSetInline | Role::WrSetList) => pick(data::set_data),
        Some(Role::Arm) => pick(data::arm),
        _ => pick(control::call),
    };
    entry.wrapper.set(wrapper as usize as u64);
    wrapper(a, b, c, d, e, entry)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        /// Defined nowhere, so that code which can panic does not link.
        safe fn the_wrappers_must_not_panic() -> !;
    }
    the_wrappers_must_not_panic()
}
