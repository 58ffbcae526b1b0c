//! What the card says of itself.

use crate::abi::*;
use crate::table::MAX_OBJECTS;

/// The limits that libmlx5 is told when it opens the device.
pub fn context(library: &mlx5_ib_alloc_ucontext_req_v2) -> mlx5_ib_alloc_ucontext_resp {
    mlx5_ib_alloc_ucontext_resp {
        qp_tab_size: MAX_OBJECTS,
        bf_reg_size: 512,
        // With none, libmlx5 asks for doorbell pages by ioctl, as it does of a recent kernel and as UCX needs.
        tot_bfregs: if library.lib_caps & u64::from(MLX5_LIB_CAP_DYN_UAR) == 0 { 16 } else { 0 },
        cache_line_size: 64,
        max_sq_desc_sz: 1024,
        max_rq_desc_sz: 512,
        max_send_wqebb: 1 << 15,
        max_recv_wr: 1 << 15,
        max_srq_recv_wr: (1 << 15) - 1,
        num_ports: 1,
        cqe_version: 1,
        log_uar_size: 12,
        num_uars_per_page: 1,
        ..Default::default()
    }
}

/// A ConnectX-6.
pub fn device() -> ib_uverbs_query_device_resp {
    ib_uverbs_query_device_resp {
        vendor_id: 0x2c9,
        vendor_part_id: 4123,
        max_mr_size: u64::MAX,
        max_qp: MAX_OBJECTS,
        max_qp_wr: 1 << 15,
        max_sge: 30,
        max_sge_rd: 30,
        max_cq: MAX_OBJECTS,
        max_cqe: (1 << 22) - 1,
        max_mr: 1 << 24,
        max_pd: 1 << 24,
        max_qp_rd_atom: 16,
        max_qp_init_rd_atom: 16,
        atomic_cap: IBV_ATOMIC_HCA,
        max_srq: MAX_OBJECTS,
        max_srq_wr: (1 << 15) - 1,
        max_srq_sge: 31,
        max_ah: 1 << 24,
        max_pkeys: 1,
        phys_port_cnt: 1,
        ..Default::default()
    }
}

/// An active 4X HDR link.
pub fn port() -> ib_uverbs_query_port_resp {
    ib_uverbs_query_port_resp {
        state: IBV_PORT_ACTIVE as u8,
        phys_state: 5,
        max_mtu: IBV_MTU_4096 as u8,
        active_mtu: IBV_MTU_4096 as u8,
        max_msg_sz: 1 << 30,
        gid_tbl_len: 1,
        pkey_tbl_len: 1,
        lid: 1,
        sm_lid: 1,
        active_width: 2,
        active_speed: 64,
        link_layer: IBV_LINK_LAYER_INFINIBAND as u8,
        ..Default::default()
    }
}
