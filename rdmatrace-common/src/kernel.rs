//! What the probes on the kernel's RDMA modules are given, and what they report.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

/// The size of the ring that carries [`Record`]s.
pub const RING_BYTES: u32 = 1 << 20;

/// Declares each member that the probes read: the modules whose types are asked, its struct, and its path there.
macro_rules! members {
    ($($name:ident, [$($module:ident),*], $struct:literal, $path:literal;)*) => {
        /// A member of a struct of the kernel. Its offset differs between kernels, and comes from BTF.
        #[derive(Clone, Copy, Debug)]
        pub enum Member {
            $(#[doc = concat!("`", $struct, ".", $path, "`")] $name,)*
        }

        /// For each [`Member`] in order: the modules whose probes read it, its struct, and its dotted path.
        pub const MEMBERS: &[(&[Module], &str, &str)] = &[$((&[$(Module::$module),*], $struct, $path)),*];
    };
}

/// A module of the kernel that is probed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Module {
    IbCore,
    RdmaCm,
    IbCm,
    IbUverbs,
    /// ib_core again, for a probe without which the others still work.
    IbCoreQuery,
}

members! {
    TaskComm, [RdmaCm, IbUverbs], "task_struct", "comm";
    TaskLeader, [RdmaCm, IbUverbs], "task_struct", "group_leader";
    TaskParent, [RdmaCm, IbUverbs], "task_struct", "real_parent";
    TaskSignal, [RdmaCm, IbUverbs], "task_struct", "signal";
    SignalPids, [RdmaCm, IbUverbs], "signal_struct", "pids";
    PidLevel, [RdmaCm, IbUverbs], "pid", "level";
    PidNumbers, [RdmaCm, IbUverbs], "pid", "numbers";
    NamespaceInode, [RdmaCm, IbUverbs], "pid_namespace", "ns.inum";
    DeviceName, [RdmaCm, IbUverbs, IbCoreQuery], "ib_device", "name";
    IdDevice, [RdmaCm], "rdma_id_private", "id.device";
    IdContext, [RdmaCm], "rdma_id_private", "id.context";
    IdAddress, [RdmaCm], "rdma_id_private", "id.route.addr.src_addr";
    IdPeerAddress, [RdmaCm], "rdma_id_private", "id.route.addr.dst_addr";
    IdTransport, [RdmaCm], "rdma_id_private", "id.route.addr.dev_addr.transport";
    IdQpType, [RdmaCm], "rdma_id_private", "id.qp_type";
    IdIsInternal, [RdmaCm], "rdma_id_private", "internal_id";
    IdState, [RdmaCm], "rdma_id_private", "state";
    IdCm, [RdmaCm], "rdma_id_private", "cm_id";
    IdQpNum, [RdmaCm], "rdma_id_private", "qp_num";
    IdTask, [RdmaCm], "rdma_id_private", "res.task";
    IdKernelUser, [RdmaCm], "rdma_id_private", "res.kern_name";
    CmEventKind, [RdmaCm], "rdma_cm_event", "event";
    CmEventStatus, [RdmaCm], "rdma_cm_event", "status";
    CmContext, [RdmaCm], "ib_cm_id", "context";
    CmState, [RdmaCm], "ib_cm_id", "state";
    CmLocalId, [RdmaCm], "ib_cm_id", "local_id";
    ReceivedMad, [IbCm], "ib_mad_recv_wc", "recv_buf.mad";
    SentMad, [IbCore], "ib_mad_send_buf", "mad";
    SentContext, [IbCore], "ib_mad_send_buf", "context";
    EventDevice, [IbUverbs], "ib_event", "device";
    EventElement, [IbUverbs], "ib_event", "element";
    EventKind, [IbUverbs], "ib_event", "event";
    QpNum, [IbUverbs, IbCoreQuery], "ib_qp", "qp_num";
    QpObject, [IbUverbs], "ib_qp", "uobject";
    CqObject, [IbUverbs], "ib_cq", "uobject";
    SrqObject, [IbUverbs], "ib_srq", "uobject";
    ObjectHandle, [IbUverbs], "ib_uobject", "user_handle";
    ObjectContext, [IbUverbs], "ib_uobject", "context";
    ContextTask, [IbUverbs], "ib_ucontext", "res.task";
    FileHandler, [IbUverbs], "ib_uverbs_async_event_file", "event_handler";
    QpDevice, [IbCoreQuery], "ib_qp", "device";
    AttrPeerQpNum, [IbCoreQuery], "ib_qp_attr", "dest_qp_num";
    AttrPathMtu, [IbCoreQuery], "ib_qp_attr", "path_mtu";
    AttrAccess, [IbCoreQuery], "ib_qp_attr", "qp_access_flags";
    AttrMaxRdAtomic, [IbCoreQuery], "ib_qp_attr", "max_rd_atomic";
    AttrMaxDestRdAtomic, [IbCoreQuery], "ib_qp_attr", "max_dest_rd_atomic";
    AttrMinRnrTimer, [IbCoreQuery], "ib_qp_attr", "min_rnr_timer";
    AttrTimeout, [IbCoreQuery], "ib_qp_attr", "timeout";
    AttrRetryCnt, [IbCoreQuery], "ib_qp_attr", "retry_cnt";
    AttrRnrRetry, [IbCoreQuery], "ib_qp_attr", "rnr_retry";
    AttrPeerGid, [IbCoreQuery], "ib_qp_attr", "ah_attr.grh.dgid";
    AttrGidIndex, [IbCoreQuery], "ib_qp_attr", "ah_attr.grh.sgid_index";
    AttrTrafficClass, [IbCoreQuery], "ib_qp_attr", "ah_attr.grh.traffic_class";
    AttrServiceLevel, [IbCoreQuery], "ib_qp_attr", "ah_attr.sl";
    AttrPathFlags, [IbCoreQuery], "ib_qp_attr", "ah_attr.ah_flags";
    AttrPathType, [IbCoreQuery], "ib_qp_attr", "ah_attr.type";
    AttrPeerLid, [IbCoreQuery], "ib_qp_attr", "ah_attr.ib.dlid";
}

/// The offset of each [`Member`].
pub type Offsets = [u32; MEMBERS.len()];

/// What a record reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub enum What {
    /// An id is being bound to port 0.
    BindAny,
    Listen,
    /// An event is being delivered: `code` is its `rdma_cm_event_type`, with its `status`.
    Event,
    /// The owner called rdma_disconnect.
    Disconnect,
    /// `state` is the one that the id had until then.
    Destroy,
    /// A message is being sent: `code` is its attribute id. Unless it awaits an answer, only `local_id` tells whose it is.
    Sent,
    /// `code` is the reason. The kernel has yet to check that `cm_state` allows one.
    SendRej,
    /// Likewise.
    SendSidrRep,
    /// A message arrived: `code` is its attribute id. Only `local_id` tells whose it is, and `cm_state` is
    /// [`cm_state::ESTABLISHED`] for a connection of which nothing was reported before.
    Received,
    /// An asynchronous error: `code` is its `ib_event_type`.
    AsyncError,
}

/// The start of a socket address of the kernel, long enough for IPv4, IPv6 and a GID.
#[derive(Clone, Copy, Debug, FromBytes, Immutable)]
#[repr(C)]
pub struct Address {
    pub family: u16,
    /// In network order. With AF_IB it is the partition key.
    pub port: [u8; 2],
    pub v4: [u8; 4],
    pub v6: [u8; 16],
}

/// One thing that the kernel did. Whatever does not apply, or could not be read, is zero.
#[derive(Clone, Copy, Debug, TryFromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Record {
    /// On the monotonic clock.
    pub time_ns: u64,
    /// The address of the rdma_cm id; for the device's part of a wildcard listener, that of the whole.
    /// For an asynchronous error, the address of the object in its process.
    pub object: u64,
    pub code: u32,
    pub status: i32,
    /// The communication id by which the peer's messages name this side. iWARP has none.
    pub local_id: u32,
    pub qp_num: u32,
    /// The owner, in the tracer's pid namespace.
    pub pid: u32,
    pub what: What,
    /// Whether the owner descends from the tracer.
    pub is_descendant: bool,
    /// Whether the owner is a module of the kernel, which `comm` names.
    pub is_kernel: bool,
    pub is_iwarp: bool,
    /// Whether this is the device's part of a wildcard listener.
    pub is_part: bool,
    /// Whether the id has its part in the InfiniBand or iWARP connection manager.
    pub has_cm_id: bool,
    /// An `ib_qp_type`.
    pub qp_type: u8,
    /// An `rdma_cm_state`.
    pub state: u8,
    /// An `ib_cm_state`.
    pub cm_state: u8,
    pub address: Address,
    pub peer_address: Address,
    pub comm: [u8; 19],
    pub device: [u8; 64],
}

/// Names a QP in the map of [`Queried`] ones.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct QpKey {
    /// The start of its device's name, and at least one zero.
    pub device: [u8; 28],
    pub qp_num: u32,
}

/// What a driver has told the kernel of a QP, for a netlink dump that passes on little of it.
#[derive(Clone, Copy, Debug, FromBytes, Immutable)]
#[repr(C)]
pub struct Queried {
    pub peer_gid: [u8; 16],
    pub peer_qp_num: u32,
    pub access: u32,
    /// Zero unless the path is InfiniBand's.
    pub peer_lid: u16,
    /// An `ib_mtu`.
    pub path_mtu: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub gid_index: u8,
    pub traffic_class: u8,
    pub service_level: u8,
    /// Whether the path has a global route, which is its GIDs and its traffic class.
    pub is_global: u32,
}

/// The `ib_event_type`s that are errors, a bit for each.
pub const ASYNC_ERRORS: u32 = 0b1111 | 1 << 7 | 1 << 8 | 1 << 10 | 1 << 14;

/// The attribute ids of the connection manager's messages.
pub mod attribute {
    pub const REQ: u32 = 0x10;
    pub const MRA: u32 = 0x11;
    pub const REJ: u32 = 0x12;
    pub const REP: u32 = 0x13;
    pub const RTU: u32 = 0x14;
    pub const DREQ: u32 = 0x15;
    pub const DREP: u32 = 0x16;
    pub const SIDR_REQ: u32 = 0x17;
}

/// The kernel's `rdma_cm_event_type`.
pub mod event {
    pub const ADDR_ERROR: u32 = 1;
    pub const ROUTE_ERROR: u32 = 3;
    pub const CONNECT_REQUEST: u32 = 4;
    pub const CONNECT_RESPONSE: u32 = 5;
    pub const CONNECT_ERROR: u32 = 6;
    pub const UNREACHABLE: u32 = 7;
    pub const REJECTED: u32 = 8;
    pub const ESTABLISHED: u32 = 9;
    pub const DISCONNECTED: u32 = 10;
}

/// The kernel's `rdma_cm_state`.
pub mod state {
    pub const IDLE: u8 = 0;
    pub const CONNECT: u8 = 5;
    pub const ADDR_BOUND: u8 = 7;
    pub const LISTEN: u8 = 8;
}

/// The kernel's `ib_cm_state`.
pub mod cm_state {
    pub const IDLE: u8 = 0;
    pub const REQ_SENT: u8 = 2;
    pub const REQ_RCVD: u8 = 3;
    pub const MRA_REQ_SENT: u8 = 4;
    pub const MRA_REQ_RCVD: u8 = 5;
    pub const REP_SENT: u8 = 6;
    pub const REP_RCVD: u8 = 7;
    pub const MRA_REP_SENT: u8 = 8;
    pub const MRA_REP_RCVD: u8 = 9;
    pub const ESTABLISHED: u8 = 10;
    pub const DREQ_RCVD: u8 = 12;
    pub const TIMEWAIT: u8 = 13;
    pub const SIDR_REQ_RCVD: u8 = 15;
}
