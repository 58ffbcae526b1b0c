//! Reads the kernel's objects into records.

use aya_ebpf::Global;
use aya_ebpf::helpers::generated::{bpf_ktime_get_ns, bpf_probe_read_kernel, bpf_probe_read_kernel_str};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{LruHashMap, PerCpuArray, RingBuf};
use aya_log_ebpf::debug;
use rdmatrace_common::kernel::{ASYNC_ERRORS, MEMBERS, Member, Offsets, RING_BYTES, Record, What, cm_state};
use zerocopy::{FromBytes, FromZeros};

/// How deep the tracer's pid namespace may lie.
const NAMESPACE_LEVELS: u32 = 8;
/// How many generations may lie between the tracer and a process that has gone before it can be looked up.
const GENERATIONS: u32 = 16;
const RDMA_TRANSPORT_IWARP: u32 = 1;
/// Where `signal_struct.pids` has the pid of the thread group.
const PIDS_TGID: u64 = 8;
/// The size of a `struct upid`, which holds a number and then its namespace.
const UPID_BYTES: u64 = 16;
const UPID_NAMESPACE: u64 = 8;

#[unsafe(no_mangle)]
static OFFSETS: Global<Offsets> = Global::new([0; MEMBERS.len()]);
/// The pid of the tracer if it has launched a command, and else zero.
#[unsafe(no_mangle)]
static ANCESTOR: Global<u32> = Global::new(0);
/// The inode of the tracer's pid namespace.
#[unsafe(no_mangle)]
static TRACER_NAMESPACE: Global<u32> = Global::new(0);

#[map]
static RECORDS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);
/// The records that found the ring full.
#[map]
static LOST: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

/// The address of each ib_cm id that was reported and is not destroyed, by its communication id.
#[map]
static CM_IDS: LruHashMap<u32, u64> = LruHashMap::with_max_entries(16_384, 0);

/// An address in the kernel. Whatever is read through a bad one is zero.
#[derive(Clone, Copy, PartialEq)]
pub struct Pointer(pub u64);

fn offset(member: Member) -> u64 {
    // SAFETY: the global is an array with an entry for each member, which the loader has set.
    unsafe { (&raw const OFFSETS).cast::<u32>().add(member as usize).read_volatile() }.into()
}

impl Pointer {
    fn copy_to<T: FromBytes>(self, value: &mut T) {
        // SAFETY: the helper checks the source, and writes the size of `value`, for which any bytes are valid.
        unsafe { bpf_probe_read_kernel((&raw mut *value).cast(), size_of::<T>() as u32, self.0 as _) };
    }

    /// Copies the string that is here.
    pub fn copy_text_to<const N: usize>(self, text: &mut [u8; N]) {
        // SAFETY: the helper checks the source, and writes at most N bytes.
        unsafe { bpf_probe_read_kernel_str(text.as_mut_ptr().cast(), N as u32, self.0 as _) };
    }

    /// The address of a member.
    pub fn member(self, member: Member) -> Self {
        Self(self.0 + offset(member))
    }

    /// The struct in which this is `member`.
    pub fn container(self, member: Member) -> Self {
        Self(self.0 - offset(member))
    }

    /// The value `bytes` further on.
    pub fn at<T: FromBytes>(self, bytes: u64) -> T {
        let mut value = FromZeros::new_zeroed();
        Self(self.0 + bytes).copy_to(&mut value);
        value
    }

    /// The value of a member; with a narrower type, its low bytes.
    pub fn get<T: FromBytes>(self, member: Member) -> T {
        self.at(offset(member))
    }

    /// What a member points at.
    pub fn follow(self, member: Member) -> Self {
        Self(self.get(member))
    }
}

/// Sends a record that `fill` completes. Like the other reports, it returns what a program does.
#[inline(always)]
pub fn report(what: What, fill: impl FnOnce(&mut Record)) -> u32 {
    let Some(mut entry) = RECORDS.reserve::<Record>(0) else {
        if let Some(lost) = LOST.get_ptr_mut(0) {
            // SAFETY: it points at this CPU's value.
            unsafe { *lost += 1 };
        }
        return 0;
    };
    let words = entry.as_mut_ptr().cast::<u64>();
    // SAFETY: a record is a whole number of aligned words, and is valid when all are zero. The writes are
    // volatile lest they become a memset, which goes byte by byte.
    let record = unsafe {
        (0..size_of::<Record>() / 8).for_each(|word| words.add(word).write_volatile(0));
        entry.assume_init_mut()
    };
    // SAFETY: the helper takes nothing.
    (record.what, record.time_ns) = (what, unsafe { bpf_ktime_get_ns() });
    fill(record);
    let (pid, local_id, code) = (record.pid, record.local_id, record.code);
    entry.submit(0);
    debug!(&(), target: "rdmatrace::kernel", "record {}: pid {}, connection {:x}, code {}", what as u8, pid, local_id, code);
    0
}

/// Reports on an rdma_cm id. For [`What::Destroy`], `code` is the state that it had.
#[inline(never)]
pub fn report_id(what: What, id: Pointer, code: u32, status: i32) -> u32 {
    report(what, |record| {
        (record.code, record.status) = (code, status);
        record.is_part = id.get::<u32>(Member::IdIsInternal) != 0;
        record.object = if record.is_part { id.get(Member::IdContext) } else { id.0 };
        record.qp_num = id.get(Member::IdQpNum);
        record.qp_type = id.get(Member::IdQpType);
        record.state = if what == What::Destroy { code as u8 } else { id.get(Member::IdState) };
        record.is_iwarp = id.get::<u32>(Member::IdTransport) == RDMA_TRANSPORT_IWARP;
        let cm_id = id.follow(Member::IdCm);
        record.has_cm_id = cm_id.0 != 0;
        if !record.is_iwarp {
            record.local_id = u32::from_be(cm_id.get(Member::CmLocalId));
            record.cm_state = cm_id.get(Member::CmState);
            let local_id = record.local_id;
            let _ = if what == What::Destroy {
                CM_IDS.remove(local_id)
            } else {
                CM_IDS.insert(local_id, cm_id.0, 0)
            };
        }
        id.member(Member::IdAddress).copy_to(&mut record.address);
        id.member(Member::IdPeerAddress).copy_to(&mut record.peer_address);
        id.follow(Member::IdDevice).member(Member::DeviceName).copy_text_to(&mut record.device);
        let module = id.follow(Member::IdKernelUser);
        record.is_kernel = module.0 != 0;
        if record.is_kernel {
            module.copy_text_to(&mut record.comm);
        } else {
            describe_owner(record, id.follow(Member::IdTask));
        }
    })
}

/// Reports on an ib_cm id, if it belongs to an rdma_cm id. A request that no listener has taken does not.
pub fn report_message(what: What, cm_id: Pointer, code: u32) -> u32 {
    let id = cm_id.follow(Member::CmContext);
    if id.follow(Member::IdCm) != cm_id {
        return 0;
    }
    report_id(what, id, code, 0)
}

/// The state of the connection with `local_id`. One that was never reported was made before the probes came.
pub fn state_of(local_id: u32) -> u8 {
    // SAFETY: it is a value of the map.
    let cm_id = Pointer(CM_IDS.get_ptr(local_id).map_or(0, |address| unsafe { *address }));
    let is_known = local_id != 0 && u32::from_be(cm_id.get(Member::CmLocalId)) == local_id;
    if is_known { cm_id.get(Member::CmState) } else { cm_state::ESTABLISHED }
}

/// Reports an `ib_event` on a program's `ib_uobject`, if it is an error.
#[inline(never)]
pub fn report_async_error(event: Pointer, object: Pointer, qp_num: u32) -> u32 {
    let kind: u32 = event.get(Member::EventKind);
    if kind >= u32::BITS || ASYNC_ERRORS >> kind & 1 == 0 {
        return 0;
    }
    report(What::AsyncError, |record| {
        (record.code, record.qp_num, record.object) = (kind, qp_num, object.get(Member::ObjectHandle));
        event.follow(Member::EventDevice).member(Member::DeviceName).copy_text_to(&mut record.device);
        describe_owner(record, object.follow(Member::ObjectContext).follow(Member::ContextTask));
    })
}

/// The `struct pid` of a task's process. It can be reached from a thread that has exited.
fn process_of(task: Pointer) -> Pointer {
    Pointer(task.follow(Member::TaskSignal).member(Member::SignalPids).at(PIDS_TGID))
}

/// The number that a `struct pid` has at `level`, if that is the tracer's namespace.
fn number(pid: Pointer, level: u32) -> Option<u32> {
    let upid = Pointer(pid.member(Member::PidNumbers).0 + u64::from(level) * UPID_BYTES);
    let inode: u32 = Pointer(upid.at(UPID_NAMESPACE)).get(Member::NamespaceInode);
    (level <= pid.get(Member::PidLevel) && inode == TRACER_NAMESPACE.load()).then(|| upid.at(0))
}

#[inline(always)]
fn describe_owner(record: &mut Record, mut task: Pointer) {
    let process = process_of(task);
    let (mut level, mut pid) = (0, None);
    // The level goes through the record, so that the verifier need not follow the rest once for each.
    while pid.is_none() && level < NAMESPACE_LEVELS {
        (pid, record.pid) = (number(process, level), level);
        level += 1;
    }
    // SAFETY: it is a reference.
    let level = unsafe { (&raw const record.pid).read_volatile() };
    record.pid = pid.unwrap_or(0);
    task = task.follow(Member::TaskLeader);
    task.member(Member::TaskComm).copy_text_to(&mut record.comm);
    if ANCESTOR.load() == 0 {
        return;
    }
    for _ in 0..GENERATIONS {
        task = task.follow(Member::TaskParent);
        let ancestor = number(process_of(task), level).unwrap_or(0);
        if ancestor == ANCESTOR.load() || ancestor == 0 {
            record.is_descendant = ancestor != 0;
            return;
        }
    }
}
