//! Keeps the attributes of each QP that the kernel asks its driver for during a netlink dump.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::{kprobe, kretprobe, map};
use aya_ebpf::maps::{HashMap, LruHashMap};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use rdmatrace_common::kernel::Member::*;
use rdmatrace_common::kernel::{QpKey, Queried};

use crate::argument;
use crate::describe::Pointer;

const IB_AH_GRH: u8 = 1;
const RDMA_AH_ATTR_TYPE_IB: u32 = 1;

/// The QP and the attributes of the query that each thread is in.
#[map]
static QUERIES: HashMap<u64, [u64; 2]> = HashMap::with_max_entries(256, 0);
#[map]
static QUERIED: LruHashMap<QpKey, Queried> = LruHashMap::with_max_entries(16_384, 0);

#[kprobe]
fn ib_query_qp(context: ProbeContext) -> u32 {
    let (thread, mask) = (bpf_get_current_pid_tgid(), argument(&context, 2).0 as u32);
    // Only a dump asks with no mask. Any other query may fill just a few attributes.
    let _ = match mask {
        0 => QUERIES.insert(thread, [argument(&context, 0).0, argument(&context, 1).0], 0),
        _ => QUERIES.remove(thread),
    };
    0
}

#[kretprobe]
fn ib_query_qp_return(context: RetProbeContext) -> u32 {
    let thread = bpf_get_current_pid_tgid();
    // SAFETY: only this thread writes or removes its entry.
    let Some(&[qp, attributes]) = (unsafe { QUERIES.get(thread) }) else { return 0 };
    let _ = QUERIES.remove(thread);
    if context.ret::<u64>() as u32 != 0 {
        return 0;
    }
    let (qp, attributes) = (Pointer(qp), Pointer(attributes));
    let mut key = QpKey { device: [0; 28], qp_num: qp.get(QpNum) };
    qp.follow(QpDevice).member(DeviceName).copy_text_to(&mut key.device);
    let is_infiniband = attributes.get::<u32>(AttrPathType) == RDMA_AH_ATTR_TYPE_IB;
    let queried = Queried {
        peer_gid: attributes.get(AttrPeerGid),
        peer_qp_num: attributes.get(AttrPeerQpNum),
        access: attributes.get(AttrAccess),
        peer_lid: if is_infiniband { attributes.get(AttrPeerLid) } else { 0 },
        path_mtu: attributes.get(AttrPathMtu),
        max_rd_atomic: attributes.get(AttrMaxRdAtomic),
        max_dest_rd_atomic: attributes.get(AttrMaxDestRdAtomic),
        min_rnr_timer: attributes.get(AttrMinRnrTimer),
        timeout: attributes.get(AttrTimeout),
        retry_cnt: attributes.get(AttrRetryCnt),
        rnr_retry: attributes.get(AttrRnrRetry),
        gid_index: attributes.get(AttrGidIndex),
        traffic_class: attributes.get(AttrTrafficClass),
        service_level: attributes.get(AttrServiceLevel),
        is_global: (attributes.get::<u8>(AttrPathFlags) & IB_AH_GRH).into(),
    };
    let _ = QUERIED.insert(key, queried, 0);
    0
}
