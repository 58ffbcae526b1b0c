//! The maps and globals of the verbs probes. Hash maps take memory only for what they hold.

use aya_ebpf::bindings::{BPF_F_NO_PREALLOC as ON_DEMAND, BPF_NOEXIST};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, RingBuf};
use rdmatrace_common::calls::{CALL_RING_BYTES, Frame, Globals, Point, Settings, Target, Thread};
use rdmatrace_common::count::Engine;
use rdmatrace_common::tables::{CLAIM_BUCKETS, Chunk, Claims, Cq, Key, MAX_QUEUES, Qp};

use crate::engine::Probe;

const ENOMEM: i32 = 12;
const ALLOCATION_TRIES: u64 = 1000;

/// The slot of each queue that exists.
#[map]
pub static INDEX: HashMap<Key, u32> = HashMap::with_max_entries(2 * MAX_QUEUES, ON_DEMAND);
/// The slots of QPs and SRQs. The tracer removes a dead one once it has read it.
#[map]
pub static QPS: HashMap<u32, Qp> = HashMap::with_max_entries(MAX_QUEUES, ON_DEMAND);
/// The slots of CQs, likewise.
#[map]
pub static CQS: HashMap<u32, Cq> = HashMap::with_max_entries(MAX_QUEUES, ON_DEMAND);
/// The pieces of the rings, by the slot's id in the high half and the piece's number in the low one.
#[map]
pub static CHUNKS: HashMap<u64, Chunk> = HashMap::with_max_entries(2 * MAX_QUEUES, ON_DEMAND);
#[map]
pub static CLAIMS: Array<Claims> = Array::with_max_entries(CLAIM_BUCKETS, 0);
/// By the pid in the high half and the thread's id in the low one.
#[map]
pub static THREADS: HashMap<u64, Thread> = HashMap::with_max_entries(16_384, ON_DEMAND);
/// The calls that a thread left open when it entered another, by their stack pointer.
#[map]
pub static PARKED: HashMap<Point, Frame> = HashMap::with_max_entries(16_384, ON_DEMAND);
#[map]
pub static TARGETS: HashMap<u32, Target> = HashMap::with_max_entries(16_384, ON_DEMAND);
/// The cookie of each probed address, on kernels whose probes carry none.
#[map]
pub static POINTS: HashMap<Point, u64> = HashMap::with_max_entries(32_768, ON_DEMAND);
/// The sets of function pointers that are all probed.
#[map]
pub static KNOWN: HashMap<Point, u64> = HashMap::with_max_entries(16_384, ON_DEMAND);
#[map]
pub static CALLS: RingBuf = RingBuf::with_byte_size(CALL_RING_BYTES, 0);

#[unsafe(no_mangle)]
#[unsafe(link_section = ".data")]
// SAFETY: they are words, which take any bytes.
pub static GLOBALS: Globals = unsafe { core::mem::zeroed() };

#[unsafe(no_mangle)]
static SETTINGS: aya_ebpf::Global<Settings> = aya_ebpf::Global::new(Settings::NONE);

/// What every new value starts as.
static ZEROS: [u64; 512] = [0; 512];

/// What the tracer fixed when it loaded the programs.
#[inline(always)]
pub fn settings() -> Settings {
    SETTINGS.load()
}

/// The value at `key`.
#[inline(always)]
pub fn get<'a, K, V>(map: &HashMap<K, V>, key: &K) -> Option<&'a V> {
    // SAFETY: the kernel keeps a value's memory, as a value of this map, for as long as a program runs.
    map.get_ptr(key).map(|value| unsafe { &*value })
}

/// The value at `key`, which starts as zeros if there was none.
#[inline(always)]
pub fn get_or_make<K, V>(map: &HashMap<K, V>, key: &K) -> Option<*mut V> {
    const { assert!(size_of::<V>() <= size_of_val(&ZEROS)) };
    // SAFETY: there are enough zeros, every value type takes any bytes, and the kernel only reads them.
    let zeros = unsafe { &*ZEROS.as_ptr().cast::<V>() };
    // The kernel keeps few spare values per CPU and makes more by an interrupt, so a later try can succeed.
    Probe::UNTIMED
        .repeat(ALLOCATION_TRIES, [], |_, []| map.insert(key, zeros, BPF_NOEXIST.into()) == Err(-ENOMEM));
    map.get_ptr_mut(key)
}
