//! The driver: answers the uverbs commands that a program needs to get RC traffic going.

use nix::errno::Errno;

use crate::abi::*;
use crate::rings::{Card, Cq, Doorbell, MAX_OBJECTS, Qp};

/// A command as libibverbs writes it: a header, the generic part, then mlx5's part. The generic part
/// begins with the address for the response, which is likewise in two parts.
pub struct Command {
    header: ib_uverbs_cmd_hdr,
    body: *const u8,
}

/// Two structures back to back.
#[repr(C, packed)]
struct Parts<Generic, Mlx5>(Generic, Mlx5);

impl Command {
    /// # Safety
    /// `start` is a command of libibverbs, which outlives the result.
    pub unsafe fn at(start: *const ib_uverbs_cmd_hdr) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self { header: start.read_unaligned(), body: start.add(1).cast() } }
    }

    fn body<T>(&self) -> T {
        assert!(size_of::<ib_uverbs_cmd_hdr>() + size_of::<T>() <= usize::from(self.header.in_words) * 4);
        // SAFETY: the command is that long, and every `T` in this file is plain integers.
        unsafe { self.body.cast::<T>().read_unaligned() }
    }

    /// Fills the response with `value`, then with zeroes.
    fn respond<T>(&self, value: T) {
        let room = usize::from(self.header.out_words) * 4;
        if room > 0 {
            let response = self.body::<u64>() as *mut u8;
            // SAFETY: the header gives the room that libibverbs has at that address.
            unsafe {
                response.write_bytes(0, room);
                response.copy_from_nonoverlapping((&raw const value).cast(), room.min(size_of::<T>()));
            }
        }
    }
}

/// Carries out one command. libibverbs falls back on these when the extended ones are refused.
pub fn answer(card: &mut Card, command: &Command) -> Result<(), Errno> {
    match command.header.command {
        IB_USER_VERBS_CMD_GET_CONTEXT => command.respond(open(card)?),
        IB_USER_VERBS_CMD_QUERY_DEVICE => command.respond(device()),
        IB_USER_VERBS_CMD_QUERY_PORT => command.respond(port()),
        IB_USER_VERBS_CMD_CREATE_CQ => command.respond(create_cq(card, command.body())?),
        IB_USER_VERBS_CMD_CREATE_QP => command.respond(create_qp(card, command.body())?),
        IB_USER_VERBS_CMD_MODIFY_QP => modify_qp(card, command.body())?,
        IB_USER_VERBS_CMD_QUERY_QP => {
            let qp = card.qps.get(command.body::<ib_uverbs_query_qp>().qp_handle).ok_or(Errno::EINVAL)?;
            command.respond(ib_uverbs_query_qp_resp { qp_state: qp.state as u8, ..Default::default() });
        }
        IB_USER_VERBS_CMD_REG_MR => {
            card.last_key += 1;
            let key = card.last_key;
            command.respond(ib_uverbs_reg_mr_resp {
                mr_handle: key,
                lkey: key,
                rkey: key,
                ..Default::default()
            });
        }
        IB_USER_VERBS_CMD_DESTROY_QP => {
            card.qps.remove(command.body::<ib_uverbs_destroy_qp>().qp_handle).ok_or(Errno::EINVAL)?;
            command.respond(());
        }
        IB_USER_VERBS_CMD_DESTROY_CQ => {
            card.cqs.remove(command.body::<ib_uverbs_destroy_cq>().cq_handle).ok_or(Errno::EINVAL)?;
            command.respond(());
        }
        IB_USER_VERBS_CMD_ALLOC_PD | IB_USER_VERBS_CMD_DEALLOC_PD | IB_USER_VERBS_CMD_DEREG_MR => {
            command.respond(());
        }
        _ => return Err(Errno::EOPNOTSUPP),
    }
    Ok(())
}

fn open(card: &mut Card) -> Result<Parts<ib_uverbs_get_context_resp, mlx5_ib_alloc_ucontext_resp>, Errno> {
    if card.first_qp_num == 0 {
        // Each process numbers its QPs in a range of its own, which tells a remote peer from a local one.
        card.first_qp_num = (std::process::id() % 127 + 1) * MAX_OBJECTS;
    }
    // SAFETY: the call takes no pointer.
    let async_fd = Errno::result(unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) })? as u32;
    Ok(Parts(
        ib_uverbs_get_context_resp { async_fd, num_comp_vectors: 1, ..Default::default() },
        mlx5_ib_alloc_ucontext_resp {
            qp_tab_size: MAX_OBJECTS,
            bf_reg_size: 512,
            tot_bfregs: 16,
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
        },
    ))
}

/// A ConnectX-6.
fn device() -> ib_uverbs_query_device_resp {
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
        max_pkeys: 1,
        phys_port_cnt: 1,
        ..Default::default()
    }
}

/// An active 4X HDR link.
fn port() -> ib_uverbs_query_port_resp {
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

fn create_cq(
    card: &mut Card,
    Parts(wanted, rings): Parts<ib_uverbs_create_cq, mlx5_ib_create_cq>,
) -> Result<ib_uverbs_create_cq_resp, Errno> {
    let doorbell = Doorbell(rings.db_addr as _);
    let cq = Cq { ring: rings.buf_addr as _, entries: wanted.cqe + 1, doorbell, produced: 0 };
    let cq_handle = card.cqs.insert(cq).ok_or(Errno::ENOMEM)?;
    Ok(ib_uverbs_create_cq_resp { cq_handle, cqe: wanted.cqe, ..Default::default() })
}

fn create_qp(
    card: &mut Card,
    Parts(wanted, rings): Parts<ib_uverbs_create_qp, mlx5_ib_create_qp>,
) -> Result<ib_uverbs_create_qp_resp, Errno> {
    if u32::from(wanted.qp_type) != IBV_QPT_RC || wanted.is_srq != 0 {
        return Err(Errno::EOPNOTSUPP);
    }
    let qp = Qp {
        send_ring: (rings.buf_addr + u64::from(rings.rq_wqe_count << rings.rq_wqe_shift)) as _,
        send_blocks: rings.sq_wqe_count,
        doorbell: Doorbell(rings.db_addr as _),
        send_cq: wanted.send_cq_handle,
        recv_cq: wanted.recv_cq_handle,
        user_index: rings.uidx,
        peer_qp_num: 0,
        state: IBV_QPS_RESET,
        blocks_consumed: 0,
        receives_consumed: 0,
    };
    let qp_handle = card.qps.insert(qp).ok_or(Errno::ENOMEM)?;
    Ok(ib_uverbs_create_qp_resp {
        qp_handle,
        qpn: card.first_qp_num + qp_handle,
        max_send_wr: wanted.max_send_wr,
        max_recv_wr: wanted.max_recv_wr,
        max_send_sge: wanted.max_send_sge,
        max_recv_sge: wanted.max_recv_sge,
        max_inline_data: wanted.max_inline_data,
        ..Default::default()
    })
}

fn modify_qp(card: &mut Card, change: ib_uverbs_modify_qp) -> Result<(), Errno> {
    let qp = card.qps.get(change.qp_handle).ok_or(Errno::EINVAL)?;
    if change.attr_mask & IBV_QP_STATE != 0 {
        qp.state = change.qp_state.into();
    }
    if change.attr_mask & IBV_QP_DEST_QPN != 0 {
        qp.peer_qp_num = change.dest_qp_num;
    }
    if qp.state == IBV_QPS_RESET {
        (qp.blocks_consumed, qp.receives_consumed) = (0, 0);
    }
    Ok(())
}
