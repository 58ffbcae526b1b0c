//! The firmware: answers the commands that UCX sends through DEVX.
//!
//! A field is named by its offset and width in bits, most significant bit first, as in Linux's `mlx5_ifc.h`.

use nix::errno::Errno;

use crate::abi::*;
use crate::card::Card;
use crate::queues::{Cq, Kind, Qp, Rq};

const QUERY_HCA_CAP: u32 = 0x100;
const CREATE_CQ: u32 = 0x400;
const CREATE_QP: u32 = 0x500;
const RESET_TO_INIT: u32 = 0x502;
const INIT_TO_RTR: u32 = 0x503;
const RTR_TO_RTS: u32 = 0x504;
const TO_ERROR: u32 = 0x507;
const TO_RESET: u32 = 0x50a;
const QUERY_QP: u32 = 0x50b;
const CREATE_DCT: u32 = 0x710;
const DRAIN_DCT: u32 = 0x712;
const QUERY_LAG: u32 = 0x842;
const CREATE_RMP: u32 = 0x90c;

/// Where the number of the object is, in a command and in a response.
const NUMBER: usize = 0x48;
/// Where the context of a QP begins, in a command and in a response.
const QP: usize = 0xc0;

/// The general capabilities that are not zero: offset, width and value.
const CAPABILITIES: &[(usize, usize, u32)] = &[
    (0x09b, 5, 17), // log_max_qp
    (0x12a, 6, 4),  // log_max_ra_req_dc
    (0x1c3, 5, 30), // log_max_msg
    (0x1fc, 4, 1),  // cqe_version
    (0x200, 1, 1),  // compact_address_vector
    (0x21a, 1, 1),  // dct
    (0x383, 5, 17), // log_max_rmp
];

/// Something that a command has made, by its handle.
#[derive(Clone, Copy)]
pub enum Object {
    Cq(u32),
    Rq(u32),
    Qp(u32),
}

struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn long(&self, offset: usize, width: usize) -> u64 {
        let bit = |at: usize| self.0.get(at / 8).map_or(0, |byte| byte >> (7 - at % 8) & 1);
        (offset..offset + width).fold(0, |value, at| value << 1 | u64::from(bit(at)))
    }

    fn get(&self, offset: usize, width: usize) -> u32 {
        self.long(offset, width) as u32
    }

    /// An address, from the fields that hold the id of some registered memory and an offset within it.
    fn address(&self, card: &mut Card, id: usize, offset: Option<usize>) -> Result<u64, Errno> {
        let start = card.devx_memory.get(self.get(id, 32)).ok_or(Errno::EINVAL)?;
        Ok(*start + offset.map_or(0, |offset| self.long(offset, 64)))
    }
}

fn set(output: &mut [u8], offset: usize, width: usize, value: u32) {
    for (shift, at) in (offset..offset + width).rev().enumerate() {
        output[at / 8] |= ((value >> shift & 1) as u8) << (7 - at % 8);
    }
}

/// Carries out a command that makes an object. `output` holds zeroes.
pub fn create(card: &mut Card, input: &[u8], output: &mut [u8]) -> Result<Object, Errno> {
    let input = Fields(input);
    let (object, number) = match input.get(0, 16) {
        CREATE_CQ => {
            cq(card, &input).map(|cq| card.cqs.insert(cq).map(|handle| (Object::Cq(handle), handle)))
        }
        CREATE_RMP => {
            rq(card, &input).map(|rq| card.rqs.insert(rq).map(|handle| (Object::Rq(handle), handle)))
        }
        opcode @ (CREATE_QP | CREATE_DCT) => {
            let qp = if opcode == CREATE_QP { qp(card, &input)? } else { dc_target(&input) };
            card.add_qp(qp).map(|(handle, number)| Some((Object::Qp(handle), number)))
        }
        _ => Err(Errno::EOPNOTSUPP),
    }?
    .ok_or(Errno::ENOMEM)?;
    set(output, NUMBER, 24, number);
    Ok(object)
}

/// Undoes `create`.
pub fn destroy(card: &mut Card, object: Object) -> Result<(), Errno> {
    match object {
        Object::Cq(handle) => card.cqs.remove(handle).map(drop).ok_or(Errno::EINVAL),
        Object::Rq(handle) => card.rqs.remove(handle).map(drop).ok_or(Errno::EINVAL),
        Object::Qp(handle) => card.remove_qp(handle).map(drop),
    }
}

/// Carries out any other command. `output` holds zeroes.
pub fn answer(card: &mut Card, input: &[u8], output: &mut [u8]) -> Result<(), Errno> {
    const PEER: usize = QP + 0xa8;
    const PEER_LID: usize = QP + 0xf0;
    let input = Fields(input);
    let handle = card.handle_of(input.get(NUMBER, 24));
    match input.get(0, 16) {
        // The modifier names a page of capabilities, and only the general one is known.
        QUERY_HCA_CAP if input.get(0x30, 15) == 0 => {
            CAPABILITIES.iter().for_each(|&(offset, width, value)| set(output, 0x80 + offset, width, value));
        }
        RESET_TO_INIT => card.set_state(handle, IBV_QPS_INIT)?,
        INIT_TO_RTR => {
            card.qp(handle)?.peer_qp_num = input.get(PEER, 24);
            card.set_state(handle, IBV_QPS_RTR)?;
        }
        RTR_TO_RTS => card.set_state(handle, IBV_QPS_RTS)?,
        TO_ERROR => card.set_state(handle, IBV_QPS_ERR)?,
        TO_RESET => card.set_state(handle, IBV_QPS_RESET)?,
        QUERY_QP => {
            let qp = card.qp(handle)?;
            set(output, QP, 4, qp.state);
            set(output, PEER, 24, qp.peer_qp_num);
            set(output, PEER_LID, 16, 1);
        }
        DRAIN_DCT | QUERY_LAG => (),
        _ => return Err(Errno::EOPNOTSUPP),
    }
    Ok(())
}

fn cq(card: &mut Card, input: &Fields) -> Result<Cq, Errno> {
    const CQ: usize = 0x80;
    Ok(Cq {
        ring: input.address(card, 0x2c0, Some(0x280))?,
        entries: 1 << input.get(CQ + 0x63, 5),
        entry_bytes: 64 << input.get(CQ + 0x8, 3),
        doorbell: input.address(card, CQ + 0x20, Some(CQ + 0x1c0))?,
        may_overrun: input.get(CQ + 0xe, 1) != 0,
        produced: 0,
    })
}

fn rq(card: &mut Card, input: &Fields) -> Result<Rq, Errno> {
    const QUEUE: usize = 0x280;
    Ok(Rq {
        ring: input.address(card, QUEUE + 0x160, None)?,
        entries: 1 << input.get(QUEUE + 0x11b, 5),
        entry_bytes: 1 << input.get(QUEUE + 0x10c, 4),
        doorbell: input.address(card, QUEUE + 0x140, Some(QUEUE + 0x80))?,
        is_shared: true,
        is_linked: input.get(QUEUE, 4) == 0,
        ..Default::default()
    })
}

fn qp(card: &mut Card, input: &Fields) -> Result<Qp, Errno> {
    const SHARED_RQ: u32 = 1;
    const NO_RQ: u32 = 3;
    let kind = match input.get(QP + 0x8, 8) {
        0 => Kind::Rc,
        5 => Kind::DcInitiator,
        _ => return Err(Errno::EOPNOTSUPP),
    };
    // UCX gives no such QP a receive queue of its own.
    let rq = match input.get(QP + 0x565, 3) {
        SHARED_RQ => Some(input.get(QP + 0x568, 24)),
        NO_RQ => None,
        _ => return Err(Errno::EOPNOTSUPP),
    };
    let can_send = input.get(QP + 0x50, 1) == 0;
    Ok(Qp {
        kind,
        send_ring: if can_send { input.address(card, 0x840, Some(0x800))? } else { 0 },
        send_blocks: u32::from(can_send) << input.get(QP + 0x51, 4),
        doorbell: input.address(card, QP + 0x720, Some(QP + 0x500))?,
        send_cq: input.get(QP + 0x3e8, 24),
        recv_cq: input.get(QP + 0x4e8, 24),
        rq,
        user_index: input.get(QP + 0x88, 24),
        ..Default::default()
    })
}

fn dc_target(input: &Fields) -> Qp {
    const TARGET: usize = 0x80;
    Qp {
        kind: Kind::DcTarget,
        state: IBV_QPS_RTR,
        user_index: input.get(TARGET + 0x28, 24),
        recv_cq: input.get(TARGET + 0x48, 24),
        rq: Some(input.get(TARGET + 0xa8, 24)),
        ..Default::default()
    }
}
