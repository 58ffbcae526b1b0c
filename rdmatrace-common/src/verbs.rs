//! The public layouts of libibverbs on x86-64, unchanged since rdma-core 24.
//!
//! A struct here is the start of the C struct of the like name, up to the last field that we read.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Declares a struct with C's layout that any bytes are a value of.
macro_rules! layout {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $kind:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $kind,)* }
    )*};
}

layout! {
    /// `ibv_qp`.
    Qp {
        context: u64, qp_context: u64, pd: u64, send_cq: u64, recv_cq: u64, srq: u64,
        handle: u32, qp_num: u32, state: u32, qp_type: u32,
    }
    /// The two fields of `ibv_qp_ex` that the program sets before a builder, at [`QP_EX_REQUEST`].
    QpExRequest { wr_id: u64, wr_flags: u32, padding: u32, }
    /// `ibv_cq`.
    Cq { context: u64, channel: u64, cq_context: u64, handle: u32, cqe: u32, }
    /// The fields of `ibv_cq_ex` that describe the present completion, at [`CQ_EX_COMPLETION`].
    CqExCompletion { comp_mask: u32, status: u32, wr_id: u64, }
    /// `ibv_mr`.
    Mr { context: u64, pd: u64, addr: u64, length: u64, handle: u32, lkey: u32, rkey: u32, padding: u32, }
    /// `ibv_mr_init_attr`.
    MrInitAttr { length: u64, access: u32, padding: u32, comp_mask: u64, iova: u64, addr: u64, }
    /// `ibv_mw_bind`.
    MwBind { wr_id: u64, send_flags: u32, padding: u32, }
    /// `ibv_send_wr`. An atomic has its rkey at [`ATOMIC_RKEY`].
    SendWr {
        wr_id: u64, next: u64, sg_list: u64, num_sge: u32, opcode: u32, send_flags: u32, imm_data: u32,
        remote_addr: u64, rkey: u32, padding: u32,
    }
    /// `ibv_recv_wr`.
    RecvWr { wr_id: u64, next: u64, sg_list: u64, num_sge: u32, padding: u32, }
    /// `ibv_sge`. It serves for an `ibv_data_buf` too, whose length has zeros where the key is.
    Sge { addr: u64, length: u32, lkey: u32, }
    /// `ibv_wc`, which is [`WC_BYTES`] long.
    Wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32, qp_num: u32,
        src_qp: u32, wc_flags: u32,
    }
    /// `ibv_qp_cap`.
    QpCap { max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32, }
    /// `ibv_qp_init_attr`, and the start of its extended form.
    QpInitAttr {
        qp_context: u64, send_cq: u64, recv_cq: u64, srq: u64, cap: QpCap, qp_type: u32, sq_sig_all: u32,
        padding: u32,
    }
    /// `ibv_ah_attr`.
    AhAttr {
        dgid: [u8; 16], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8, grh_padding: u8,
        dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8, padding: u8,
    }
    /// `ibv_qp_attr`.
    QpAttr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, cap: QpCap, ah_attr: AhAttr, alt_ah_attr: AhAttr,
        pkey_index: u16, alt_pkey_index: u16, en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, padding: u8,
    }
    /// `ibv_device_attr`.
    DeviceAttr {
        identity: [u32; 27], max_qp: u32, max_qp_wr: u32, device_cap_flags: u32, max_sge: u32, max_sge_rd: u32,
        max_cq: u32, max_cqe: u32, max_mr: u32, max_pd: u32,
    }
}

impl Qp {
    /// Hands `visit` the address of each of its CQs, once.
    #[inline(always)]
    pub fn each_cq(&self, mut visit: impl FnMut(u64)) {
        (self.send_cq != 0).then(|| visit(self.send_cq));
        (self.recv_cq != 0 && self.recv_cq != self.send_cq).then(|| visit(self.recv_cq));
    }
}

/// The size of an `ibv_wc`.
pub const WC_BYTES: u64 = 48;
/// The size of an `ibv_send_wr`.
pub const SEND_WR_BYTES: u64 = 128;
/// `ibv_send_wr.wr.atomic.rkey`.
pub const ATOMIC_RKEY: u64 = 64;
/// `ibv_qp_ex.wr_id`.
pub const QP_EX_REQUEST: u64 = 168;
/// `ibv_cq_ex.comp_mask`.
pub const CQ_EX_COMPLETION: u64 = 128;
/// `ibv_device.name`, of 64 bytes.
pub const DEVICE_NAME: u64 = 24;
/// The offset of the pointer to its provider's functions, which follows every `ibv_device`.
pub const DEVICE_OPS: u64 = 664;

/// The offsets in a ring that Soft-RoCE shares with a process: the kernel's `rxe_queue_buf`.
pub mod rxe {
    pub const INDEX_MASK: u64 = 4;
    pub const PRODUCER: u64 = 128;
    pub const CONSUMER: u64 = 256;
    pub const ENTRIES: u64 = 384;
}

/// `verbs_context.priv`, from the `ibv_context` that ends that struct.
pub const CONTEXT_PRIVATE: i64 = -112;
/// `verbs_context.create_qp_ex`, likewise.
pub const CONTEXT_CREATE_QP_EX: i64 = -56;
/// `ibv_context.cmd_fd`.
pub const CONTEXT_CMD_FD: u64 = 264;
/// `ibv_context.abi_compat`, which is all ones in a context with extended verbs.
pub const CONTEXT_ABI_COMPAT: u64 = 320;
/// The header area at the start of every buffer that receives a datagram.
pub const GRH_BYTES: u64 = 40;

/// `ibv_wr_opcode`.
pub mod opcode {
    pub const WRITE: u8 = 0;
    pub const WRITE_IMM: u8 = 1;
    pub const SEND: u8 = 2;
    pub const SEND_IMM: u8 = 3;
    pub const READ: u8 = 4;
    pub const CMP_SWAP: u8 = 5;
    pub const FETCH_ADD: u8 = 6;
    pub const LOCAL_INV: u8 = 7;
    pub const BIND_MW: u8 = 8;
    pub const SEND_INV: u8 = 9;
    pub const TSO: u8 = 10;
    pub const DRIVER: u8 = 11;
    pub const FLUSH: u8 = 14;
    pub const ATOMIC_WRITE: u8 = 15;
    /// Ours: the API has no opcode for a posted receive.
    pub const RECV: u8 = 128;
}

/// `IBV_SEND_SIGNALED`.
pub const SEND_SIGNALED: u32 = 2;
/// `IBV_SEND_INLINE`.
pub const SEND_INLINE: u32 = 8;
/// `IBV_WC_RECV`.
pub const WC_RECV: u32 = 128;
/// `IBV_WC_RECV_RDMA_WITH_IMM`.
pub const WC_RECV_RDMA_WITH_IMM: u32 = 129;
/// `IBV_WC_WITH_IMM`.
pub const WC_WITH_IMM: u32 = 2;
/// `IBV_WC_WR_FLUSH_ERR`.
pub const WC_FLUSH: u32 = 5;
/// `IBV_QPS_RESET`.
pub const QPS_RESET: u32 = 0;

/// Whether a successful completion with `opcode` is a receive: a plain one, or one of tag matching.
///
/// The bit [`WC_RECV`] does not tell: mlx5 completes its own send-queue requests with `IBV_WC_DRIVER*`, which have it.
#[inline(always)]
pub fn is_receive(opcode: u32) -> bool {
    matches!(opcode, WC_RECV | WC_RECV_RDMA_WITH_IMM | 133 | 134)
}

/// `ibv_qp_attr_mask`.
pub mod attr {
    pub const STATE: u64 = 1 << 0;
    pub const ACCESS_FLAGS: u64 = 1 << 3;
    pub const PORT: u64 = 1 << 5;
    pub const AV: u64 = 1 << 7;
    pub const PATH_MTU: u64 = 1 << 8;
    pub const TIMEOUT: u64 = 1 << 9;
    pub const RETRY_CNT: u64 = 1 << 10;
    pub const RNR_RETRY: u64 = 1 << 11;
    pub const MAX_QP_RD_ATOMIC: u64 = 1 << 13;
    pub const MIN_RNR_TIMER: u64 = 1 << 15;
    pub const MAX_DEST_RD_ATOMIC: u64 = 1 << 17;
    pub const DEST_QPN: u64 = 1 << 20;
}
