//! The driver: answers the uverbs commands that a program needs to get traffic going.

use std::os::fd::RawFd;

use nix::errno::Errno;

use crate::abi::*;
use crate::card::Card;
use crate::command::Command;
use crate::events::Subscription;
use crate::identity;
use crate::queues::{Cq, Kind, Qp, Region, Rq};
use crate::request::SEGMENT_BYTES;

const EXTENDED_CREATE_CQ: u32 = IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_CQ;
const EXTENDED_CREATE_QP: u32 = IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_QP;
const EXTENDED_MODIFY_QP: u32 = IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_MODIFY_QP;

/// `ib_uverbs_create_qp`, as the part that it has in common with the extended command.
#[repr(C)]
struct PlainCreateQp {
    response: u64,
    wanted: WantedQp,
}

/// How `ib_uverbs_ex_create_qp` begins.
#[repr(C)]
struct WantedQp {
    user_handle: u64,
    pd: u32,
    send_cq: u32,
    recv_cq: u32,
    srq: u32,
    /// The QP's capacities, in the order that the response repeats them.
    capacities: [u32; 5],
    signals_all: u8,
    qp_type: u8,
    is_srq: u8,
}

const _: () = assert!(size_of::<PlainCreateQp>() == size_of::<ib_uverbs_create_qp>());

/// Carries out one command. libibverbs falls back on the plain ones when an extended one is refused.
pub fn answer(card: &mut Card, command: &mut Command) -> Result<(), Errno> {
    match command.number {
        IB_USER_VERBS_CMD_GET_CONTEXT => {
            let (_, library): (ib_uverbs_get_context, _) = command.parts();
            // Off a fabric nothing fails, so there are no events.
            let events =
                if card.fabric.is_some() { card.channels.open(Some(command.device))? } else { silence()? };
            let generic = ib_uverbs_get_context_resp {
                async_fd: events as u32,
                num_comp_vectors: 1,
                ..Default::default()
            };
            command.respond_in_parts((generic, identity::context(&library)));
        }
        IB_USER_VERBS_CMD_QUERY_DEVICE => command.respond(identity::device()),
        IB_USER_VERBS_CMD_QUERY_PORT => command.respond(identity::port()),
        IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL => command.respond(silence()?),
        IB_USER_VERBS_CMD_CREATE_CQ => {
            let (wanted, rings): (ib_uverbs_create_cq, _) = command.parts();
            command.respond_in_parts(create_cq(card, wanted.cqe, 0, &rings)?);
        }
        EXTENDED_CREATE_CQ => {
            let (wanted, rings): (ib_uverbs_ex_create_cq, _) = command.parts();
            command.respond_in_parts(create_cq(card, wanted.cqe, wanted.flags, &rings)?);
        }
        IB_USER_VERBS_CMD_CREATE_SRQ => command.respond_in_parts(create_srq(card, command.parts())?),
        IB_USER_VERBS_CMD_CREATE_QP => {
            let (PlainCreateQp { wanted, .. }, rings) = command.parts();
            command.respond(create_qp(card, command.device, (wanted, rings))?);
        }
        EXTENDED_CREATE_QP => command.respond(create_qp(card, command.device, command.parts())?),
        IB_USER_VERBS_CMD_MODIFY_QP => _ = modify_qp(card, &command.body())?,
        EXTENDED_MODIFY_QP => {
            // This is how a DC target learns its number.
            let dctn = modify_qp(card, &command.body())?;
            command.respond_in_parts((
                (),
                mlx5_ib_modify_qp_resp { response_length: 8, dctn, ..Default::default() },
            ));
        }
        IB_USER_VERBS_CMD_QUERY_QP => {
            let qp = card.qp(command.body::<ib_uverbs_query_qp>().qp_handle)?;
            command.respond(ib_uverbs_query_qp_resp { qp_state: qp.state as u8, ..Default::default() });
        }
        IB_USER_VERBS_CMD_REG_MR => {
            let ib_uverbs_reg_mr { start, length, hca_va, access_flags, .. } = command.body();
            let key = card.register(Region {
                owner: card.us,
                start,
                io_address: hca_va,
                bytes: length,
                access: access_flags,
            })?;
            command.respond(ib_uverbs_reg_mr_resp {
                mr_handle: key,
                lkey: key,
                rkey: key,
                ..Default::default()
            });
        }
        IB_USER_VERBS_CMD_DEREG_MR => card.deregister(command.body::<ib_uverbs_dereg_mr>().mr_handle),
        IB_USER_VERBS_CMD_DESTROY_QP => {
            let qp = card.remove_qp(command.body::<ib_uverbs_destroy_qp>().qp_handle)?;
            let events_reported = qp.events.map_or(0, |events| events.acknowledged());
            command.respond(ib_uverbs_destroy_qp_resp { events_reported });
        }
        IB_USER_VERBS_CMD_DESTROY_SRQ => {
            card.rqs.remove(command.body::<ib_uverbs_destroy_srq>().srq_handle).ok_or(Errno::EINVAL)?;
        }
        IB_USER_VERBS_CMD_DESTROY_CQ => {
            card.cqs.remove(command.body::<ib_uverbs_destroy_cq>().cq_handle).ok_or(Errno::EINVAL)?;
        }
        IB_USER_VERBS_CMD_ALLOC_PD | IB_USER_VERBS_CMD_DEALLOC_PD => (),
        _ => return Err(Errno::EOPNOTSUPP),
    }
    Ok(())
}

/// A descriptor that never becomes readable.
fn silence() -> Result<RawFd, Errno> {
    // SAFETY: the call takes no pointer.
    Errno::result(unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) })
}

fn create_cq(
    card: &mut Card,
    cqe: u32,
    flags: u32,
    rings: &mlx5_ib_create_cq,
) -> Result<(ib_uverbs_create_cq_resp, mlx5_ib_create_cq_resp), Errno> {
    let cq = Cq {
        ring: rings.buf_addr,
        entries: cqe + 1,
        entry_bytes: rings.cqe_size,
        doorbell: rings.db_addr,
        may_overrun: flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN != 0,
        produced: 0,
    };
    let cq_handle = card.cqs.insert(cq).ok_or(Errno::ENOMEM)?;
    Ok((
        ib_uverbs_create_cq_resp { cq_handle, cqe, ..Default::default() },
        mlx5_ib_create_cq_resp { cqn: cq_handle, ..Default::default() },
    ))
}

fn create_srq(
    card: &mut Card,
    (wanted, rings): (ib_uverbs_create_srq, mlx5_ib_create_srq),
) -> Result<(ib_uverbs_create_srq_resp, mlx5_ib_create_srq_resp), Errno> {
    let entries = (wanted.max_wr + 1).next_power_of_two();
    let rq = Rq {
        ring: rings.buf_addr,
        entries,
        entry_bytes: ((wanted.max_sge.max(1) + 1) * SEGMENT_BYTES).next_power_of_two(),
        doorbell: rings.db_addr,
        is_shared: true,
        is_linked: true,
        ..Default::default()
    };
    let srq_handle = card.rqs.insert(rq).ok_or(Errno::ENOMEM)?;
    Ok((
        ib_uverbs_create_srq_resp {
            srq_handle,
            max_wr: entries - 1,
            max_sge: wanted.max_sge,
            ..Default::default()
        },
        mlx5_ib_create_srq_resp { srqn: srq_handle, ..Default::default() },
    ))
}

fn create_qp(
    card: &mut Card,
    device: RawFd,
    (wanted, rings): (WantedQp, mlx5_ib_create_qp),
) -> Result<ib_uverbs_create_qp_resp, Errno> {
    let kind = match wanted.qp_type.into() {
        _ if rings.flags & MLX5_QP_FLAG_TYPE_DCT != 0 => Kind::DcTarget,
        _ if rings.flags & MLX5_QP_FLAG_TYPE_DCI != 0 => Kind::DcInitiator,
        IBV_QPT_RC => Kind::Rc,
        IBV_QPT_UD => Kind::Ud,
        _ => return Err(Errno::EOPNOTSUPP),
    };
    let rq = if wanted.is_srq != 0 {
        Some(wanted.srq)
    } else if rings.rq_wqe_count != 0 {
        let (entries, entry_bytes) = (rings.rq_wqe_count, 1 << rings.rq_wqe_shift);
        let rq =
            Rq { ring: rings.buf_addr, entries, entry_bytes, doorbell: rings.db_addr, ..Default::default() };
        Some(card.rqs.insert(rq).ok_or(Errno::ENOMEM)?)
    } else {
        None
    };
    let events =
        Subscription { channel: device, cookie: wanted.user_handle, is_devx: false, was_sent: false };
    let (qp_handle, qpn) = card.add_qp(Qp {
        kind,
        send_ring: rings.buf_addr + u64::from(rings.rq_wqe_count << rings.rq_wqe_shift),
        send_blocks: rings.sq_wqe_count,
        doorbell: rings.db_addr,
        send_cq: wanted.send_cq,
        recv_cq: wanted.recv_cq,
        rq,
        user_index: rings.uidx,
        events: (wanted.is_srq != 0).then_some(events),
        ..Default::default()
    })?;
    let [max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data] = wanted.capacities;
    Ok(ib_uverbs_create_qp_resp {
        qp_handle,
        qpn,
        max_send_wr,
        max_recv_wr,
        max_send_sge,
        max_recv_sge,
        max_inline_data,
        ..Default::default()
    })
}

/// Gives the QP's number.
fn modify_qp(card: &mut Card, change: &ib_uverbs_modify_qp) -> Result<u32, Errno> {
    if change.attr_mask & IBV_QP_STATE != 0 {
        card.set_state(change.qp_handle, change.qp_state.into())?;
    }
    let qp = card.qp(change.qp_handle)?;
    if change.attr_mask & IBV_QP_DEST_QPN != 0 {
        qp.peer_qp_num = change.dest_qp_num;
    }
    Ok(qp.number)
}
