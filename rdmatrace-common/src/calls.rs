//! What the verbs probes and the tracer say to each other.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::count::align::QueueLayout;
use crate::count::batch::Batch;
use crate::functions::CONTEXT;
use crate::hold::Holds;
use crate::tables::Shared;
use crate::verbs::SEND_WR_BYTES;
use crate::word::Word;

/// The size of the ring buffer of calls.
///
/// A busy process reports each of its QPs within milliseconds of an attach, and this holds 10,000 such records.
pub const CALL_RING_BYTES: u32 = 8 << 20;

/// Where the kernel keeps what the probes read, as byte offsets from its BTF. Zero is unknown.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct KernelOffsets {
    /// `task_struct.thread.fsbase`, from which errno is found.
    pub fs_base: u64,
    /// `task_struct.nvcsw`.
    pub voluntary_switches: u64,
    /// `task_struct.real_parent`.
    pub parent: u64,
    /// `task_struct.tgid`.
    pub tgid: u64,
    /// `file.f_path.dentry`.
    pub dentry: u64,
    /// `dentry.d_name.name`.
    pub file_name: u64,
    /// `task_struct.utask`; zero where a thread in a uprobe cannot block an attach.
    pub utask: u64,
    /// `uprobe_task.auprobe`, which points into the uprobe that the thread has hit.
    pub auprobe: u64,
    /// How far before that place the uprobe has its `register_rwsem`.
    pub uprobe_lock: u64,
}

/// What is fixed when the programs are loaded.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Settings {
    /// The device of the tracer's PID namespace; zero if that is the host's.
    pub pid_ns_device: u64,
    /// Its inode.
    pub pid_ns_inode: u64,
    /// The tracer's pid there.
    pub tracer_pid: u64,
    /// Whether the tracer launches a command, whose descendants it watches.
    pub launches: u64,
    pub offsets: KernelOffsets,
    /// Whether a probe's cookie names its function. If not, its address does, through the map of points.
    pub cookies: u64,
    /// Whether the probes count the data path too, rather than the inline wrappers.
    pub data_path: u64,
}

impl Settings {
    /// What the compiled programs hold until then.
    pub const NONE: Self = zerocopy::transmute!([0_u64; size_of::<Settings>() / 8]);
}

/// The programs' one mutable global, which the tracer maps.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct Globals {
    pub shared: Shared,
    pub last_id: Word,
    /// Calls that did not fit in the ring buffer.
    pub lost_calls: Word,
    /// Calls of the data path that were entered and never returned.
    pub abandoned_calls: Word,
    /// The tracer's pid in the host's namespace. The gate sets it when it first sees the tracer open a file.
    pub tracer_tgid: Word,
    pub holds: Holds,
}

/// What the probes know of one process.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Target {
    /// Whether its libibverbs is probed, so that the gate need only tell of devices.
    pub has_libibverbs: u64,
    /// From a thread's FS base to its errno; zero if unknown.
    pub errno_offset: i64,
    /// Whether a thread waits whenever it needs the tracer. Else it does only for the inline engine.
    pub is_launched: u64,
    /// The address and the size of the inline engine's region; zero if it has none.
    pub region: u64,
    pub region_bytes: u64,
    /// When the queues of the process were all proven idle, so that a QP which is first seen later has nothing in flight.
    pub idle_ns: u64,
    pub layout: QueueLayout,
}

/// An address or a stack pointer in a process, or the fingerprint of a set of function pointers there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Point {
    pub pid: u64,
    pub value: u64,
}

/// How every thunk of the inline engine starts: `endbr64`, and a `lea r9` without its distance.
pub const THUNK_START: [u8; 7] = [0xf3, 0x0f, 0x1e, 0xfa, 0x4c, 0x8d, 0x0d];
/// The instruction that follows a wrapper's call to a control function: a `nop` with an operand of our own.
pub const AFTER_WRAPPED_CALL: u64 = u64::from_le_bytes(*b"\x0f\x1f\x84\x00rdma");

/// The start of every record in the ring buffer, and all of a notice such as an exec.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    /// The code of its [`crate::functions::Function`].
    pub code: u64,
    pub pid: u32,
    pub tid: u32,
    /// The [`Holds`] ticket with which the thread waits for the tracer; zero if it runs on.
    pub ticket: u64,
    /// When it was sent, which for a call is as it returned.
    pub time_ns: u64,
}

/// A control call that has returned, a queue that was first seen in use, or a call that has hit a tripwire.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Call {
    pub header: Header,
    /// Why it failed: zero if it did not, and -1 if the cause is unknown.
    pub errno: i32,
    pub padding: u32,
    pub entered_ns: u64,
    /// The stack pointer at its entry, by which its exit is known.
    pub stack: u64,
    pub arguments: [u64; 6],
    /// The address of the object that it made or worked on; for a tripwire or an unlisted probe, the address hit.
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

/// A watched call that has been entered.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct Frame {
    /// The address of the probe at its entry; zero once it has returned.
    pub probe: u64,
    /// The id of the slot that it works on; for ibv_get_cq_event, the thread's voluntary switches at the entry.
    pub slot: u64,
    pub batch: Batch,
    pub call: Call,
}

/// The state of one thread of a target.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct Thread {
    /// Its traps on instructions that the kernel emulates.
    pub emulated_traps: u64,
    /// Its traps on those that the kernel single-steps.
    pub stepped_traps: u64,
    /// The ticket with which it has yet to wait for the tracer; zero if none.
    pub ticket: u64,
    /// The last QP or SRQ that it used, and the last CQ.
    pub recent: [Recent; 2],
    pub list: List,
    /// The latest watched call that it entered.
    pub frame: Frame,
    /// Room for something else to tell the tracer meanwhile.
    pub notice: Call,
}
