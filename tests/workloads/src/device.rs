//! The control path.

use std::ffi::{CStr, c_void};
use std::{io, mem, ptr};

use rdma_sys::*;

use crate::queues::{Api, Cq, Qp};

/// The first half is local memory and the second remote, to every request.
const BUFFER_BYTES: usize = 1 << 17;

/// The first RDMA device, with a protection domain and one registered buffer.
#[derive(Clone, Copy)]
pub struct Device {
    pub(crate) context: *mut ibv_context,
    pub(crate) pd: *mut ibv_pd,
    mr: *mut ibv_mr,
    pub(crate) local_addr: u64,
    pub(crate) remote_addr: u64,
    pub(crate) lkey: u32,
    pub(crate) rkey: u32,
    pub(crate) is_soft_roce: bool,
    /// Stands in for the stand-in card's thread.
    pub(crate) drain_by_hand: Option<unsafe extern "C" fn(u32)>,
}

/// The capacity of a QP, alike in both directions.
#[derive(Clone, Copy)]
pub struct QpShape {
    pub depth: u32,
    pub sges: u32,
    pub inline_bytes: u32,
}

pub(crate) fn made<T>(object: *mut T, what: &str) -> *mut T {
    assert!(!object.is_null(), "cannot get {what}: {}", io::Error::last_os_error());
    object
}

impl Device {
    /// Opens the device.
    pub fn open() -> Self {
        Self::open_named("")
    }

    /// Opens the first device whose name starts with `name`.
    pub fn open_named(name: &str) -> Self {
        let buffer = vec![0_u64; BUFFER_BYTES / 8].leak().as_mut_ptr();
        // SAFETY: each result is checked before it is used, and the buffer lasts until `close`.
        unsafe {
            let list = made(ibv_get_device_list(ptr::null_mut()), "the list of RDMA devices");
            let is_named =
                |device| CStr::from_ptr(ibv_get_device_name(device)).to_bytes().starts_with(name.as_bytes());
            let mut devices = (0..).map(|index| *list.add(index));
            let first = devices.find(|device| device.is_null() || is_named(*device)).unwrap_or_default();
            let context = made(ibv_open_device(made(first, "an RDMA device")), "a context");
            let pd = made(ibv_alloc_pd(context), "a protection domain");
            let mr =
                made(ibv_reg_mr(pd, buffer.cast(), BUFFER_BYTES, full_access() as i32), "a memory region");
            let (local_addr, remote_addr) = (buffer as u64, (buffer as usize + BUFFER_BYTES / 2) as u64);
            let is_soft_roce = CStr::from_ptr(ibv_get_device_name(first)).to_bytes().starts_with(b"rxe");
            ibv_free_device_list(list);
            Self {
                context,
                pd,
                is_soft_roce,
                local_addr,
                remote_addr,
                mr,
                lkey: (*mr).lkey,
                rkey: (*mr).rkey,
                drain_by_hand: None,
            }
        }
    }

    /// Closes the device, whose queues must have been destroyed. No copy of it may be used again.
    pub fn close(self) {
        // SAFETY: the objects are alive, and the buffer is the one that `open_named` leaked.
        unsafe {
            let buffer = ptr::slice_from_raw_parts_mut((*self.mr).addr.cast::<u64>(), BUFFER_BYTES / 8);
            let failed = [ibv_dereg_mr(self.mr), ibv_dealloc_pd(self.pd), ibv_close_device(self.context)];
            assert_eq!(failed, [0; 3], "cannot close the device");
            drop(Box::from_raw(buffer));
        }
    }

    /// The device, with requests that name `address` as their local memory. Only the stand-in card takes those.
    pub fn with_payload_at(self, address: u64) -> Self {
        Self { local_addr: address, ..self }
    }

    /// Opens the device for a single thread. On the stand-in card, each post then does the card's work too.
    pub fn open_for_one_thread() -> Self {
        type ByHand = extern "C" fn() -> unsafe extern "C" fn(u32);
        // SAFETY: the stand-in card exports the symbol with this type; without it, it is null.
        let by_hand = unsafe {
            mem::transmute::<*mut c_void, Option<ByHand>>(libc::dlsym(
                libc::RTLD_DEFAULT,
                c"standin_card_by_hand".as_ptr(),
            ))
        };
        let drain_by_hand = by_hand.map(|take_over| take_over());
        Self { drain_by_hand, ..Self::open() }
    }

    /// rdma-sys takes every 64-bit context for one without extensions, so its wrappers of these are no use.
    fn extensions(&self) -> &verbs_context {
        // SAFETY: every provider embeds its context at the end of a verbs_context.
        unsafe { &*self.context.byte_sub(mem::offset_of!(verbs_context, context)).cast() }
    }

    /// A CQ that is polled through `api`.
    pub fn create_cq(&self, api: Api, entries: u32) -> Cq {
        // SAFETY: the context is open, and zeroes are valid attributes.
        let cq = unsafe {
            match api {
                Api::Classic => {
                    ibv_create_cq(self.context, entries as i32, ptr::null_mut(), ptr::null_mut(), 0)
                }
                Api::Wr => {
                    let mut attributes = ibv_cq_init_attr_ex { cqe: entries, ..mem::zeroed() };
                    let create = self.extensions().create_cq_ex.expect("the provider has extended CQs");
                    create(self.context, &mut attributes).cast()
                }
            }
        };
        Cq { raw: made(cq, "a CQ"), api }
    }

    /// A QP that is connected to itself, and posts through the API that `send_cq` is polled through.
    pub fn create_qp(&self, shape: QpShape, send_cq: Cq, recv_cq: Cq) -> Qp {
        use ibv_qp_create_send_ops_flags as ops;
        use ibv_qp_init_attr_mask as mask;
        let mut attributes = ibv_qp_init_attr_ex {
            send_cq: send_cq.raw,
            recv_cq: recv_cq.raw,
            qp_type: ibv_qp_type::IBV_QPT_RC,
            cap: ibv_qp_cap {
                max_send_wr: shape.depth,
                max_recv_wr: shape.depth,
                max_send_sge: shape.sges,
                max_recv_sge: shape.sges,
                max_inline_data: shape.inline_bytes,
            },
            pd: self.pd,
            comp_mask: (mask::IBV_QP_INIT_ATTR_PD | mask::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).0,
            send_ops_flags: u64::from(
                (ops::IBV_QP_EX_WITH_SEND
                    | ops::IBV_QP_EX_WITH_SEND_WITH_IMM
                    | ops::IBV_QP_EX_WITH_RDMA_WRITE
                    | ops::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
                    | ops::IBV_QP_EX_WITH_RDMA_READ
                    | ops::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
                    | ops::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD)
                    .0,
            ),
            // SAFETY: zeroes are valid attributes.
            ..unsafe { mem::zeroed() }
        };
        // SAFETY: the objects named are alive, and the extended attributes begin with the plain ones.
        let qp = unsafe {
            match send_cq.api {
                Api::Classic => ibv_create_qp(self.pd, (&raw mut attributes).cast()),
                Api::Wr => {
                    let create = self.extensions().create_qp_ex.expect("the provider has extended QPs");
                    create(self.context, &mut attributes)
                }
            }
        };
        let qp = Qp { raw: made(qp, "a QP"), device: *self, send_cq, recv_cq };
        self.connect_to_itself(&qp);
        qp
    }

    fn connect_to_itself(&self, qp: &Qp) {
        use ibv_qp_attr_mask as mask;
        let init = mask::IBV_QP_PKEY_INDEX | mask::IBV_QP_PORT | mask::IBV_QP_ACCESS_FLAGS;
        let path = mask::IBV_QP_AV | mask::IBV_QP_PATH_MTU | mask::IBV_QP_DEST_QPN;
        let responder = mask::IBV_QP_RQ_PSN | mask::IBV_QP_MAX_DEST_RD_ATOMIC | mask::IBV_QP_MIN_RNR_TIMER;
        let retries = mask::IBV_QP_TIMEOUT | mask::IBV_QP_RETRY_CNT | mask::IBV_QP_RNR_RETRY;
        let requester = mask::IBV_QP_SQ_PSN | mask::IBV_QP_MAX_QP_RD_ATOMIC;
        let mut attributes = ibv_qp_attr {
            port_num: 1,
            qp_access_flags: full_access(),
            path_mtu: ibv_mtu::IBV_MTU_1024,
            dest_qp_num: qp.number(),
            ah_attr: self.own_address(),
            min_rnr_timer: 12,
            timeout: 20,
            retry_cnt: 7,
            rnr_retry: 7,
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            // SAFETY: zeroes are valid attributes.
            ..unsafe { mem::zeroed() }
        };
        for (state, fields) in [
            (ibv_qp_state::IBV_QPS_INIT, init),
            (ibv_qp_state::IBV_QPS_RTR, path | responder),
            (ibv_qp_state::IBV_QPS_RTS, retries | requester),
        ] {
            attributes.qp_state = state;
            // SAFETY: the QP is alive.
            let errno =
                unsafe { ibv_modify_qp(qp.raw, &mut attributes, (fields | mask::IBV_QP_STATE).0 as i32) };
            assert_eq!(errno, 0, "cannot move the QP to state {state}");
        }
    }

    pub(crate) fn own_address(&self) -> ibv_ah_attr {
        const ETHERNET: u8 = 2;
        const IPV4_GID: u8 = 1;
        // SAFETY: the context is open, and zeroes are valid for both structures.
        unsafe {
            let (mut port, mut address): (ibv_port_attr, ibv_ah_attr) = mem::zeroed();
            assert_eq!(ibv_query_port(self.context, 1, (&raw mut port).cast()), 0, "cannot query port 1");
            (address.port_num, address.dlid) = (1, port.lid);
            if port.link_layer == ETHERNET {
                (address.is_global, address.grh.sgid_index, address.grh.hop_limit) = (1, IPV4_GID, 1);
                let failed = ibv_query_gid(self.context, 1, IPV4_GID.into(), &mut address.grh.dgid);
                assert_eq!(failed, 0, "the port has no IPv4 address");
            }
            address
        }
    }
}

fn full_access() -> u32 {
    use ibv_access_flags as access;
    let remote =
        access::IBV_ACCESS_REMOTE_WRITE | access::IBV_ACCESS_REMOTE_READ | access::IBV_ACCESS_REMOTE_ATOMIC;
    (access::IBV_ACCESS_LOCAL_WRITE | remote).0
}
