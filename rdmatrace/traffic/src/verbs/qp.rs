//! Queue pairs: making, connecting and destroying them.

use std::ptr::{self, NonNull};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use rdma_sys::{self as sys, ibv_qp_attr_mask as mask, ibv_qp_init_attr_mask as given, ibv_qp_state::*};

use super::post::Staging;
use super::{Address, Blank, CmId, Cq, Device, Rights, Srq, created, status};
use crate::ledger::{Line, QpEntry, Role};
use crate::workload::{Api, Op, Transport};

/// The Q_Key of every datagram QP.
pub(super) const QKEY: u32 = 0x7264_6d61;
/// Reads and atomics that may be in flight on a QP, if the device allows as many.
const MAX_READS: i32 = 16;

/// What to create.
pub struct QpShape<'a> {
    pub role: Role,
    pub transport: Transport,
    /// What will be posted, which the extended API must know.
    pub ops: &'a [Op],
    pub send_depth: u32,
    pub recv_depth: u32,
    pub sges: u32,
    pub inline_bytes: u32,
    pub srq: Option<Rc<Srq>>,
}

/// How hard a reliable QP tries, in the encodings of `ibv_modify_qp`.
#[derive(Clone, Copy)]
pub struct Retries {
    /// The wait for an acknowledgement is 4.096 µs times two to this power; 0 is for ever.
    pub timeout: u8,
    pub retry_cnt: u8,
    /// 7 is for ever.
    pub rnr_retry: u8,
    /// How long a peer is told to wait for a receive: 1 is 10 µs, 0 is 655 ms.
    pub min_rnr_timer: u8,
}

impl Retries {
    /// Gives up on a silent peer after 7.5 s. Soft-RoCE would take a `retry_cnt` of 7 as for ever.
    pub const HEALTHY: Self = Self { timeout: 18, retry_cnt: 6, rnr_retry: 7, min_rnr_timer: 1 };
}

/// A queue pair, which sends and receives on one CQ.
pub struct Qp {
    pub(super) raw: NonNull<sys::ibv_qp>,
    /// Null under the classic API.
    pub(super) extended: *mut sys::ibv_qp_ex,
    /// Where datagrams go.
    pub(super) destination: Option<(NonNull<sys::ibv_ah>, u32)>,
    pub(super) staging: Staging,
    /// What the provider granted, which may be more than was asked.
    pub granted: sys::ibv_qp_cap,
    /// Its part of the ledger. Whoever polls its completions adds them.
    pub entry: QpEntry,
    line: Line,
    is_connected: bool,
    cm: Option<CmId>,
    cq: Rc<Cq>,
    _srq: Option<Rc<Srq>>,
}

impl Qp {
    /// Creates a QP with the API of `cq`; on `cm`, if given, which then drives its state.
    pub fn new(cq: &Rc<Cq>, shape: QpShape, cm: Option<CmId>) -> Result<Self> {
        let device = &cq.device;
        let mut wanted = shape.attributes(cq);
        let raw = match (&cm, cq.api) {
            (Some(cm), _) => cm.create_qp(device, &mut wanted),
            // SAFETY: the extended attributes begin with the classic ones, and name only live objects.
            (None, Api::Classic) => created("ibv_create_qp", unsafe {
                sys::ibv_create_qp(device.pd.as_ptr(), (&raw mut wanted).cast())
            }),
            (None, Api::Extended) => {
                // SAFETY: every context since rdma-core 17 is the tail of a `verbs_context`.
                let create = unsafe { (*device.extended()).create_qp_ex }.context("no ibv_create_qp_ex")?;
                // SAFETY: the attributes name only live objects.
                created("ibv_create_qp_ex", unsafe { create(device.context(), &mut wanted) })
            }
        };
        let raw = raw.with_context(|| {
            let QpShape { transport, send_depth, sges, inline_bytes, .. } = &shape;
            let settings =
                format!("--depth {send_depth} --sges {sges} --inline {inline_bytes} --api {}", cq.api);
            format!("{} refuses a QP with --transport {transport} {settings}", device.name)
        })?;
        // SAFETY: it was just created.
        let (qp_num, extended) = unsafe {
            let extended =
                if cq.api == Api::Extended { sys::ibv_qp_to_qp_ex(raw.as_ptr()) } else { ptr::null_mut() };
            (raw.as_ref().qp_num, extended)
        };
        let entry = QpEntry::new(qp_num, shape.transport, shape.role);
        let qp = Self {
            raw,
            extended,
            destination: None,
            staging: Staging::default(),
            granted: wanted.cap,
            line: device.account.qp_created(&entry),
            entry,
            is_connected: false,
            cm,
            cq: cq.clone(),
            _srq: shape.srq,
        };
        ensure!(
            cq.api == Api::Classic || !extended.is_null(),
            "{} has no ibv_wr_*; use --api classic",
            device.name
        );
        Ok(qp)
    }

    /// Its number.
    pub fn num(&self) -> u32 {
        self.entry.qp_num
    }

    /// Moves it to INIT, where it takes receives. Under rdma_cm it is there already.
    pub fn init(&mut self, rights: Rights) -> Result<()> {
        if self.cm.is_some() {
            return Ok(());
        }
        let device = &self.cq.device;
        let (port_num, qp_access_flags) = (device.port.number, rights.flags(device));
        let attr = sys::ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num,
            qp_access_flags,
            qkey: QKEY,
            ..Blank::blank()
        };
        let guard =
            if self.entry.transport == Transport::Ud { mask::IBV_QP_QKEY } else { mask::IBV_QP_ACCESS_FLAGS };
        self.modify(
            "ibv_modify_qp to INIT",
            attr,
            mask::IBV_QP_STATE | mask::IBV_QP_PKEY_INDEX | mask::IBV_QP_PORT | guard,
        )
    }

    /// Moves it from INIT to RTS, facing QP `peer_qp` at `peer`.
    pub fn connect(&mut self, peer: &Address, peer_qp: u32, retries: Retries) -> Result<()> {
        self.connect_from(self.cq.device.port.gid_index, peer, peer_qp, retries)
    }

    /// As `connect`, from a GID other than the port's chosen one.
    pub fn connect_from(
        &mut self,
        gid_index: u8,
        peer: &Address,
        peer_qp: u32,
        retries: Retries,
    ) -> Result<()> {
        let device = self.cq.device.clone();
        let mtu_bytes = peer.mtu_bytes.clamp(256, device.port.address.mtu_bytes);
        let mut ah_attr = device.port.path_to(peer, gid_index);
        let Retries { timeout, retry_cnt, rnr_retry, min_rnr_timer } = retries;
        let attr = |qp_state| sys::ibv_qp_attr {
            qp_state,
            ah_attr,
            path_mtu: mtu_bytes.ilog2() - 7,
            dest_qp_num: peer_qp,
            max_rd_atomic: max_reads(&device),
            max_dest_rd_atomic: max_reads(&device),
            timeout,
            retry_cnt,
            rnr_retry,
            min_rnr_timer,
            ..Blank::blank()
        };
        let (mut receive, mut send) = (mask::IBV_QP_STATE, mask::IBV_QP_STATE | mask::IBV_QP_SQ_PSN);
        let transport = self.entry.transport;
        if transport != Transport::Ud {
            receive |= mask::IBV_QP_AV | mask::IBV_QP_PATH_MTU | mask::IBV_QP_DEST_QPN | mask::IBV_QP_RQ_PSN;
        }
        if transport == Transport::Rc {
            receive |= mask::IBV_QP_MAX_DEST_RD_ATOMIC | mask::IBV_QP_MIN_RNR_TIMER;
            send |= mask::IBV_QP_TIMEOUT
                | mask::IBV_QP_RETRY_CNT
                | mask::IBV_QP_RNR_RETRY
                | mask::IBV_QP_MAX_QP_RD_ATOMIC;
        }
        let no_path = || format!("no path from GID index {gid_index} to {}", peer.gid.to_canonical());
        self.modify("ibv_modify_qp to RTR", attr(IBV_QPS_RTR), receive).with_context(no_path)?;
        self.is_connected = transport != Transport::Ud;
        self.entry.counters.connect += u64::from(self.is_connected);
        self.modify("ibv_modify_qp to RTS", attr(IBV_QPS_RTS), send)?;
        if transport == Transport::Ud && self.entry.role == Role::Requester {
            // SAFETY: the domain lives as long as the device.
            let handle = unsafe { sys::ibv_create_ah(device.pd.as_ptr(), &mut ah_attr) };
            self.destination = Some((created("ibv_create_ah", handle).with_context(no_path)?, peer_qp));
        }
        Ok(())
    }

    /// Asks rdma_cm for a connection. The answer comes as an event.
    pub fn cm_connect(&mut self) -> Result<()> {
        self.cm_id()?.connect(&mut self.cm_parameters())?;
        self.entry.counters.connect += 1;
        self.is_connected = true;
        Ok(())
    }

    /// Accepts the rdma_cm request that this QP was made for.
    pub fn cm_accept(&mut self) -> Result<()> {
        self.cm_id()?.accept(&mut self.cm_parameters())?;
        self.cq.device.account.count(|ia| ia.conn_accepted += 1);
        self.is_connected = true;
        // rdma_cm leaves the timer at 0, which makes a sender wait 655 ms for a receive that is a moment late.
        let attr = sys::ibv_qp_attr { min_rnr_timer: Retries::HEALTHY.min_rnr_timer, ..Blank::blank() };
        self.modify("ibv_modify_qp of min_rnr_timer", attr, mask::IBV_QP_MIN_RNR_TIMER)
    }

    /// Ends the connection and moves to the error state, which flushes what is still posted.
    pub fn disconnect(&mut self) -> Result<()> {
        self.entry.counters.disconnect += u64::from(std::mem::take(&mut self.is_connected));
        match &self.cm {
            Some(cm) => cm.disconnect(),
            None => {
                let attr = sys::ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Blank::blank() };
                self.modify("ibv_modify_qp to ERR", attr, mask::IBV_QP_STATE)
            }
        }
    }

    fn cm_id(&self) -> Result<&CmId> {
        self.cm.as_ref().context("this QP does not use rdma_cm")
    }

    fn cm_parameters(&self) -> sys::rdma_conn_param {
        sys::rdma_conn_param {
            responder_resources: max_reads(&self.cq.device),
            initiator_depth: max_reads(&self.cq.device),
            retry_count: Retries::HEALTHY.retry_cnt,
            rnr_retry_count: Retries::HEALTHY.rnr_retry,
            ..Blank::blank()
        }
    }

    fn modify(&self, call: &'static str, mut attr: sys::ibv_qp_attr, which: mask) -> Result<()> {
        // SAFETY: the QP lives as long as we do.
        status(call, unsafe { sys::ibv_modify_qp(self.raw.as_ptr(), &mut attr, which.0 as i32) })
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        // SAFETY: we own both. `rdma_destroy_id`, which follows, does not look at the QP.
        let destroyed = unsafe {
            let destroyed = sys::ibv_destroy_qp(self.raw.as_ptr()) == 0;
            self.destination.map(|(handle, _)| sys::ibv_destroy_ah(handle.as_ptr()));
            destroyed
        };
        self.entry.counters.disconnect += u64::from(self.is_connected && self.cm.is_none());
        self.cq.device.account.qp_closed(self.line, &self.entry, destroyed);
    }
}

fn max_reads(device: &Device) -> u8 {
    MAX_READS.min(device.limits.max_qp_rd_atom).min(device.limits.max_qp_init_rd_atom) as u8
}

impl QpShape<'_> {
    /// The smallest QP.
    pub fn least(role: Role, transport: Transport) -> Self {
        Self {
            role,
            transport,
            ops: &[Op::Send],
            send_depth: 1,
            recv_depth: 0,
            sges: 1,
            inline_bytes: 0,
            srq: None,
        }
    }

    fn attributes(&self, cq: &Cq) -> sys::ibv_qp_init_attr_ex {
        let mut wanted = sys::ibv_qp_init_attr_ex {
            send_cq: cq.raw.as_ptr(),
            recv_cq: cq.raw.as_ptr(),
            srq: self.srq.as_ref().map_or(ptr::null_mut(), |srq| srq.raw.as_ptr()),
            cap: sys::ibv_qp_cap {
                max_send_wr: self.send_depth,
                max_recv_wr: self.recv_depth,
                max_send_sge: self.sges,
                max_recv_sge: 1,
                max_inline_data: self.inline_bytes,
            },
            qp_type: match self.transport {
                Transport::Rc => sys::ibv_qp_type::IBV_QPT_RC,
                Transport::Uc => sys::ibv_qp_type::IBV_QPT_UC,
                Transport::Ud => sys::ibv_qp_type::IBV_QPT_UD,
            },
            comp_mask: given::IBV_QP_INIT_ATTR_PD.0,
            pd: cq.device.pd.as_ptr(),
            ..Blank::blank()
        };
        if cq.api == Api::Extended {
            wanted.comp_mask |= given::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS.0;
            // Each IBV_QP_EX_WITH_* flag is the bit whose position is the opcode.
            wanted.send_ops_flags =
                self.ops.iter().fold(0, |flags, &op| flags | 1 << super::post::opcode(op));
        }
        wanted
    }
}
