//! What the verbs probes and the tracer say to each other.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::count::tally::Batch;
use crate::functions::CONTEXT;
use crate::tables::Shared;
use crate::verbs::SEND_WR_BYTES;
use crate::word::Word;

/// The size of the ring buffer of calls.
pub const CALL_RING_BYTES: u32 = 2 << 20;

/// How long a thread that is about to unwind waits for a return address. The tracer has half of that to write it.
pub const UNWIND_PATIENCE_NS: u64 = 2_000_000_000;

/// Where the kernel keeps the return addresses that its return probes have replaced.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Returns {
    /// The offset of `utask` in `task_struct`; zero if any of these is unknown.
    pub task: u64,
    /// That of `return_instances` in `uprobe_task`.
    pub first: u64,
    /// Those of `next`, `stack` and `orig_ret_vaddr` in `return_instance`.
    pub next: u64,
    pub place: u64,
    pub address: u64,
}

/// What is fixed when the programs are loaded.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Settings {
    /// The device of the tracer's PID namespace; zero if that is the host's.
    pub pid_ns_device: u64,
    /// Its inode.
    pub pid_ns_inode: u64,
    /// The offset of `thread.fsbase` in `task_struct`; zero if unknown.
    pub fs_base_offset: u64,
    /// The offset of `nvcsw` in it, likewise.
    pub switches_offset: u64,
    pub returns: Returns,
    /// Whether a probe's cookie names its function. If not, its address does, through the map of points.
    pub cookies: u64,
    /// Whether the probes count the data path too, rather than the inline wrappers.
    pub data_path: u64,
}

impl Settings {
    /// What the compiled programs hold until then.
    pub const NONE: Self = zerocopy::transmute!([0_u64; 11]);
}

/// The programs' one mutable global, which the tracer maps.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct Globals {
    pub shared: Shared,
    pub last_id: Word,
    /// Calls that did not fit in the ring buffer.
    pub lost_calls: Word,
}

/// What the probes know of one process.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Target {
    /// From a thread's FS base to its errno; zero if unknown.
    pub errno_offset: i64,
    /// Whether the tracer holds a thread that is sent SIGURG.
    pub hold: u64,
    /// A QP that is first seen after this moment was idle at the attach.
    pub quiet_ns: u64,
}

/// An address in a process, or the fingerprint of a set of function pointers there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Point {
    pub pid: u64,
    pub value: u64,
}

/// What a probe knows of the instruction that it is on. It travels as one word.
#[derive(Clone, Copy)]
pub struct Cookie {
    /// Of the [`crate::functions::Function`].
    pub code: u16,
    /// Whether the kernel must single-step the instruction.
    pub stepped: u16,
    /// Unless zero: the call counts only if its first argument has a pointer to the function at this offset.
    pub slot: u16,
    /// Of the instruction, from the start of the function.
    pub offset: u16,
}

impl From<u64> for Cookie {
    #[inline(always)]
    fn from(word: u64) -> Self {
        Self {
            code: word as u16,
            stepped: (word >> 16) as u16,
            slot: (word >> 32) as u16,
            offset: (word >> 48) as u16,
        }
    }
}

impl From<Cookie> for u64 {
    fn from(Cookie { code, stepped, slot, offset }: Cookie) -> Self {
        [offset, slot, stepped, code].into_iter().fold(0, |word, part| word << 16 | Self::from(part))
    }
}

/// How every thunk of the inline engine starts: `endbr64`, and a `lea r9` without its distance.
pub const THUNK_START: [u8; 7] = [0xf3, 0x0f, 0x1e, 0xfa, 0x4c, 0x8d, 0x0d];

/// A control call that has returned, or a queue that was first seen in use.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Call {
    /// The code of its [`crate::functions::Function`].
    pub code: u16,
    /// Whether the thread was sent SIGURG, and waits for the tracer.
    pub held: u16,
    /// Why it failed: zero if it did not, and -1 if the cause is unknown.
    pub errno: i32,
    pub pid: u32,
    pub tid: u32,
    pub entered_ns: u64,
    pub returned_ns: u64,
    pub arguments: [u64; 6],
    /// The address of the object that it made or worked on; for the loader's probe, the address that was hit; for the
    /// unwinder's, the place of a return address, which the first argument gives and the second has replaced.
    pub address: u64,
    pub context: u64,
    /// The start of that object; for a context, its device's name.
    pub object: [u64; 8],
    /// The attributes that the second argument points to.
    pub attributes: [u64; 19],
    /// The fingerprint of `pointers`; zero where the tracer knows them already, and then they are not sent.
    pub fingerprint: u64,
    /// The words of the object that may hold function pointers.
    pub pointers: [u64; CONTEXT.words],
}

/// A queue's address and the id of its slot, which hold until another slot is taken.
#[derive(Clone, Copy, FromBytes, KnownLayout)]
#[repr(C)]
pub struct Recent {
    pub address: u64,
    pub slot: u32,
    /// What [`Globals::last_id`] was.
    pub last_id: u32,
}

/// The list that a thread last gave to ibv_post_send, as far as it was an array.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct List {
    pub address: Word,
    /// The requests from there on that were in it.
    pub len: Word,
    /// How many of `requests` were copied as the present call began.
    pub copied: Word,
    pub requests: [[Word; SEND_WR_BYTES as usize / 8]; 16],
}

/// The state of one thread of a target.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct Thread {
    /// Its traps: on emulated instructions, on stepped ones, and on return.
    pub traps: [u64; 3],
    /// The stack pointer at the entry of the watched call that it is in; zero if none.
    pub stack: u64,
    /// The id of the slot that this call works on.
    pub slot: u64,
    /// Where ibv_get_cq_event is to put the CQ; zero outside that call.
    pub wait_result: u64,
    /// Its voluntary context switches when that call began.
    pub wait_switches: u64,
    /// The last QP or SRQ that it used, and the last CQ.
    pub recent: [Recent; 2],
    pub batch: Batch,
    pub list: List,
    /// The watched call that it is in.
    pub call: Call,
    /// Room for something else to tell the tracer meanwhile.
    pub aside: Call,
}
