//! The functions that we watch: what each does, and where a process keeps the pointer to it.

use zerocopy::TryFromBytes;

use crate::verbs::{CONTEXT_CREATE_QP_EX, opcode};

/// What a watched function does. From `Open` on, it is a control call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, TryFromBytes)]
#[repr(u8)]
pub enum Role {
    /// No function: a probe was hit at an address that the tracer has not listed. It is what a cookie of zero means.
    Unlisted,
    // Probes go in in this order: what retires requests comes before what posts them.
    PollCq,
    StartPoll,
    NextPoll,
    /// An `ibv_wc_read_*`; the detail is the [`Field`].
    ReadField,
    WrComplete,
    WrAbort,
    WrSetSge,
    /// `ibv_wr_set_sge_list` or, if the detail is 1, `ibv_wr_set_inline_data_list`.
    WrSetList,
    WrSetInline,
    /// An `ibv_wr_*` builder; the detail is its opcode.
    WrBuild,
    PostSend,
    BindMw,
    PostRecv,
    PostSrqRecv,
    Arm,
    /// `ibv_get_cq_event`.
    Wait,
    Open,
    Close,
    QueryDevice,
    AllocPd,
    FreePd,
    /// The detail is the [`Registration`].
    RegMr,
    ReregMr,
    DeregMr,
    AllocMw,
    FreeMw,
    CreateAh,
    DestroyAh,
    /// The detail is 1 for the extended forms.
    CreateCq,
    ResizeCq,
    DestroyCq,
    /// The detail is 1 for the forms that take a context rather than a PD.
    CreateQp,
    /// The detail is 1 for mlx5's own form, whose attributes are a firmware command.
    ModifyQp,
    DestroyQp,
    /// The detail is 1 for the form that takes a context rather than a PD.
    CreateSrq,
    DestroySrq,
    /// The creation of a DEVX object.
    Devx,
    /// No function: a QP was first seen in use.
    FirstUseQp,
    /// No function: a CQ was first seen in use.
    FirstUseCq,
    /// No function: an SRQ was first seen in use.
    FirstUseSrq,
    /// The process opens a file of libibverbs or, if the detail is 1, a verbs device. As a function it is `asprintf`.
    Gate,
    /// No function: the process has executed a program; from a thread other than its main one if the detail is 1.
    Exec,
    /// `fork`, of which only the return in the child is reported.
    Fork,
    /// No function: a call has come through a pointer that the inline engine has yet to wrap.
    Tripwire,
    /// No function: a control call was entered and never returned.
    Abandoned,
}

/// A field of the present completion that the program can ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Opcode,
    VendorError,
    ByteLen,
    QpNum,
    Flags,
}

impl Field {
    /// The offset in an `ibv_cq_ex` of the pointer to the function that reads it.
    pub const fn offset(self) -> u64 {
        [168, 176, 184, 200, 216][self as usize]
    }

    /// That offset, and that function.
    pub const fn slot(self) -> (i64, Function) {
        (self.offset() as i64, Role::ReadField.with(self as u8))
    }
}

/// The ways to register memory, which differ in their arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Registration {
    Plain,
    Iova,
    Dmabuf,
    Attributes,
}

/// A role, with the variant of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Function {
    pub role: Role,
    pub detail: u8,
}

impl Role {
    /// The function with this role and `detail`.
    pub const fn with(self, detail: u8) -> Function {
        Function { role: self, detail }
    }

    /// Whether its result is needed, and so its exits are probed.
    #[inline(always)]
    pub fn needs_exit(self) -> bool {
        use Role::*;
        !matches!(self, WrAbort | WrSetSge | WrSetList | WrSetInline | WrBuild | Arm | Devx | Gate)
    }

    /// How many of its arguments are read.
    pub fn arguments(self) -> usize {
        use Role::*;
        match self {
            StartPoll | NextPoll | ReadField | WrComplete | WrAbort | Arm => 1,
            PollCq | PostSend | PostRecv | PostSrqRecv | BindMw | WrSetList | WrSetInline | WrBuild => 3,
            WrSetSge => 4,
            _ => 6,
        }
    }

    /// Whether it returns a new object, or null with the cause in errno.
    #[inline(always)]
    pub fn creates(self) -> bool {
        use Role::*;
        matches!(self, Open | AllocPd | RegMr | AllocMw | CreateAh | CreateCq | CreateQp | CreateSrq)
    }
}

impl Function {
    /// The number by which a probe knows it.
    #[inline(always)]
    pub fn code(self) -> u16 {
        u16::from_le_bytes([self.role as u8, self.detail])
    }

    /// The function with that number.
    #[inline(always)]
    pub fn from_code(code: u16) -> Option<Self> {
        let [role, detail] = code.to_le_bytes();
        Some(Role::try_read_from_bytes(&[role]).ok()?.with(detail))
    }

    /// The function pointers that its object may have once it has returned.
    #[inline(always)]
    pub fn pointers(self) -> Option<Pointers> {
        match self.role {
            Role::Open => Some(CONTEXT),
            Role::CreateQp | Role::ModifyQp | Role::FirstUseQp => Some(QP_EX),
            Role::CreateCq if self.detail == 1 => Some(CQ_EX),
            Role::FirstUseCq => Some(CQ_EX),
            _ => None,
        }
    }

    /// Whether its first argument is a context, rather than an object that starts with a pointer to one.
    #[inline(always)]
    pub fn takes_context(self) -> bool {
        match self.role {
            Role::Close | Role::QueryDevice | Role::AllocPd | Role::CreateCq | Role::Devx => true,
            Role::CreateQp | Role::CreateSrq => self.detail == 1,
            _ => false,
        }
    }
}

/// The function pointers in one kind of object.
#[derive(Clone, Copy)]
pub struct Pointers {
    /// The offset of the first word that holds one.
    pub start: i64,
    /// The words from there to the last one.
    pub words: usize,
    /// Each pointer's offset and function. The first three are set in every object that has any.
    pub slots: &'static [(i64, Function)],
}

impl Pointers {
    /// The one at `offset`, of the `words` that were read from an object.
    pub fn at(self, words: &[u64], offset: i64) -> u64 {
        words[(offset - self.start) as usize / 8]
    }

    /// Whether `is_set` holds for the offset of each pointer that every such object has.
    #[inline(always)]
    pub fn has_required(self, is_set: impl Fn(i64) -> bool) -> bool {
        self.slots.iter().take(3).all(|(offset, _)| is_set(*offset))
    }
}

/// In an `ibv_context`, and in the `verbs_context` before it.
pub const CONTEXT: Pointers = Pointers {
    start: -120,
    words: 43,
    slots: &[
        (96, Role::PollCq.with(0)),
        (208, Role::PostSend.with(0)),
        (216, Role::PostRecv.with(0)),
        (168, Role::PostSrqRecv.with(0)),
        (104, Role::Arm.with(0)),
        (72, Role::BindMw.with(0)),
        (64, Role::AllocMw.with(0)),
        (80, Role::FreeMw.with(0)),
        (-40, Role::CreateSrq.with(1)),
        (CONTEXT_CREATE_QP_EX, Role::CreateQp.with(1)),
        (-120, Role::CreateCq.with(1)),
    ],
};

/// In an `ibv_qp_ex`. A plain QP has the provider's private data there, and an old one ends before the last two.
pub const QP_EX: Pointers = Pointers {
    start: 184,
    words: 22,
    slots: &[
        (328, Role::WrComplete.with(0)),
        (336, Role::WrAbort.with(0)),
        (304, Role::WrSetSge.with(0)),
        (312, Role::WrSetList.with(0)),
        (296, Role::WrSetList.with(1)),
        (288, Role::WrSetInline.with(0)),
        (184, Role::WrBuild.with(opcode::CMP_SWAP)),
        (192, Role::WrBuild.with(opcode::FETCH_ADD)),
        (200, Role::WrBuild.with(opcode::BIND_MW)),
        (208, Role::WrBuild.with(opcode::LOCAL_INV)),
        (216, Role::WrBuild.with(opcode::READ)),
        (224, Role::WrBuild.with(opcode::WRITE)),
        (232, Role::WrBuild.with(opcode::WRITE_IMM)),
        (240, Role::WrBuild.with(opcode::SEND)),
        (248, Role::WrBuild.with(opcode::SEND_IMM)),
        (256, Role::WrBuild.with(opcode::SEND_INV)),
        (264, Role::WrBuild.with(opcode::TSO)),
        (344, Role::WrBuild.with(opcode::ATOMIC_WRITE)),
        (352, Role::WrBuild.with(opcode::FLUSH)),
    ],
};

/// In an `ibv_cq_ex`. A plain CQ has the provider's private data there.
pub const CQ_EX: Pointers = Pointers {
    start: 144,
    words: 10,
    slots: &[
        (144, Role::StartPoll.with(0)),
        (152, Role::NextPoll.with(0)),
        Field::Opcode.slot(),
        Field::VendorError.slot(),
        Field::ByteLen.slot(),
        Field::QpNum.slot(),
        Field::Flags.slot(),
    ],
};

/// The exported symbols that get uprobes. A provider's direct verbs that create a QP, CQ or MR need a row.
pub const EXPORTS: &[(&str, Function)] = &[
    ("ibv_open_device", Role::Open.with(0)),
    ("verbs_open_device", Role::Open.with(0)),
    ("ibv_import_device", Role::Open.with(0)),
    ("ibv_close_device", Role::Close.with(0)),
    ("ibv_query_device", Role::QueryDevice.with(0)),
    ("ibv_alloc_pd", Role::AllocPd.with(0)),
    ("ibv_dealloc_pd", Role::FreePd.with(0)),
    ("ibv_reg_mr", Role::RegMr.with(Registration::Plain as u8)),
    ("ibv_reg_mr_iova", Role::RegMr.with(Registration::Iova as u8)),
    ("ibv_reg_mr_iova2", Role::RegMr.with(Registration::Iova as u8)),
    ("ibv_reg_dmabuf_mr", Role::RegMr.with(Registration::Dmabuf as u8)),
    ("mlx5dv_reg_dmabuf_mr", Role::RegMr.with(Registration::Dmabuf as u8)),
    ("ibv_reg_mr_ex", Role::RegMr.with(Registration::Attributes as u8)),
    ("ibv_rereg_mr", Role::ReregMr.with(0)),
    ("ibv_dereg_mr", Role::DeregMr.with(0)),
    ("ibv_create_ah", Role::CreateAh.with(0)),
    ("ibv_destroy_ah", Role::DestroyAh.with(0)),
    ("ibv_create_cq", Role::CreateCq.with(0)),
    ("mlx5dv_create_cq", Role::CreateCq.with(1)),
    ("efadv_create_cq", Role::CreateCq.with(1)),
    ("ibv_resize_cq", Role::ResizeCq.with(0)),
    ("ibv_destroy_cq", Role::DestroyCq.with(0)),
    ("ibv_create_qp", Role::CreateQp.with(0)),
    ("efadv_create_driver_qp", Role::CreateQp.with(0)),
    ("efadv_create_qp_ex", Role::CreateQp.with(1)),
    ("hnsdv_create_qp", Role::CreateQp.with(1)),
    ("mlx4dv_create_qp", Role::CreateQp.with(1)),
    ("mlx5dv_create_qp", Role::CreateQp.with(1)),
    ("ibv_modify_qp", Role::ModifyQp.with(0)),
    ("mlx5dv_devx_qp_modify", Role::ModifyQp.with(1)),
    ("ibv_destroy_qp", Role::DestroyQp.with(0)),
    ("ibv_create_srq", Role::CreateSrq.with(0)),
    ("ibv_destroy_srq", Role::DestroySrq.with(0)),
    ("ibv_get_cq_event", Role::Wait.with(0)),
    ("mlx5dv_devx_obj_create", Role::Devx.with(0)),
];
