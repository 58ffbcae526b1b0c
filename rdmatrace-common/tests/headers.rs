//! Our layouts, offsets and constants against <infiniband/verbs.h>, as judged by the C compiler.
//!
//! `cargo xtask test` runs this twice: on the system's header, and on that of rdma-core 65, in RDMATRACE_INCLUDE.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use rdmatrace_common::functions::{CONTEXT, CQ_EX, Field, Function, QP_EX, Role};
use rdmatrace_common::inline::PRIVATE;
use rdmatrace_common::verbs::*;

/// What the header of an older rdma-core may lack.
const RECENT: [&str; 5] =
    ["wr_flush", "IBV_WR_FLUSH", "wr_atomic_write", "IBV_WR_ATOMIC_WRITE", "ibv_mr_init_attr"];

const PRELUDE: &str = "#include <infiniband/verbs.h>
#define AT(type, field) ((long)offsetof(struct type, field))
#define SIZE(type, field) sizeof(((struct type *)0)->field)
#define BEFORE_CONTEXT(field) (AT(verbs_context, field) - AT(verbs_context, context))
";

fn field_bytes<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

/// That each field of a struct of ours, which starts at `$base` in the C struct, has its place and size there.
macro_rules! fields {
    ($($ours:ident = $theirs:ident + $base:tt { $($field:ident $(= $path:literal)?)* })*) => {
        vec![$($({
            let (theirs, path) = (stringify!($theirs), *[stringify!($field) $(, $path)?].last().unwrap());
            let (at, bytes) = ($base as usize + offset_of!($ours, $field), field_bytes(|of: &$ours| &of.$field));
            format!("AT({theirs}, {path}) == {at} && SIZE({theirs}, {path}) == {bytes}")
        },)*)*]
    };
}

/// That each C expression has our value.
macro_rules! values {
    ($($theirs:literal = $ours:expr,)*) => { vec![$(format!("{} == {}", $theirs, $ours),)*] };
}

fn layouts() -> Vec<String> {
    fields! {
        Qp = ibv_qp + 0 { context qp_context pd send_cq recv_cq srq handle qp_num state qp_type }
        QpExRequest = ibv_qp_ex + QP_EX_REQUEST { wr_id wr_flags }
        Cq = ibv_cq + 0 { context channel cq_context handle cqe }
        CqExCompletion = ibv_cq_ex + CQ_EX_COMPLETION { comp_mask status wr_id }
        Mr = ibv_mr + 0 { context pd addr length handle lkey rkey }
        MrInitAttr = ibv_mr_init_attr + 0 { length access comp_mask iova addr }
        MwBind = ibv_mw_bind + 0 { wr_id send_flags }
        SendWr = ibv_send_wr + 0 {
            wr_id next sg_list num_sge opcode send_flags imm_data remote_addr = "wr.rdma.remote_addr"
            remote_addr = "wr.atomic.remote_addr" rkey = "wr.rdma.rkey"
        }
        RecvWr = ibv_recv_wr + 0 { wr_id next sg_list num_sge }
        Sge = ibv_sge + 0 { addr length lkey }
        Wc = ibv_wc + 0 { wr_id status opcode vendor_err byte_len imm_data qp_num src_qp wc_flags }
        QpCap = ibv_qp_cap + 0 { max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data }
        QpInitAttr = ibv_qp_init_attr + 0 { qp_context send_cq recv_cq srq cap qp_type sq_sig_all }
        QpInitAttr = ibv_qp_init_attr_ex + 0 { qp_context send_cq recv_cq srq cap qp_type sq_sig_all }
        AhAttr = ibv_ah_attr + 0 {
            dgid = "grh.dgid" flow_label = "grh.flow_label" sgid_index = "grh.sgid_index"
            hop_limit = "grh.hop_limit" traffic_class = "grh.traffic_class"
            dlid sl src_path_bits static_rate is_global port_num
        }
        QpAttr = ibv_qp_attr + 0 {
            qp_state cur_qp_state path_mtu path_mig_state qkey rq_psn sq_psn dest_qp_num qp_access_flags cap
            ah_attr alt_ah_attr pkey_index alt_pkey_index en_sqd_async_notify sq_draining max_rd_atomic
            max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt rnr_retry alt_port_num alt_timeout
        }
        DeviceAttr = ibv_device_attr + 0 {
            max_qp max_qp_wr device_cap_flags max_sge max_sge_rd max_cq max_cqe max_mr max_pd
        }
    }
}

fn constants() -> Vec<String> {
    let mut facts = values! {
        "sizeof(struct ibv_wc)" = WC_BYTES,
        "sizeof(struct ibv_send_wr)" = SEND_WR_BYTES,
        "sizeof(struct ibv_sge)" = size_of::<Sge>(),
        "sizeof(struct ibv_data_buf)" = size_of::<Sge>(),
        "AT(ibv_data_buf, length)" = offset_of!(Sge, length),
        "sizeof(struct ibv_grh)" = GRH_BYTES,
        "AT(ibv_send_wr, wr.atomic.rkey)" = ATOMIC_RKEY,
        "AT(ibv_device, name)" = DEVICE_NAME,
        "sizeof(struct ibv_device)" = DEVICE_OPS,
        "BEFORE_CONTEXT(priv)" = CONTEXT_PRIVATE,
        "AT(ibv_context, cmd_fd)" = CONTEXT_CMD_FD,
        "AT(ibv_context, abi_compat)" = CONTEXT_ABI_COMPAT,
        "IBV_WR_DRIVER1" = opcode::DRIVER,
        "IBV_SEND_SIGNALED" = SEND_SIGNALED,
        "IBV_SEND_INLINE" = SEND_INLINE,
        "IBV_WC_RECV" = WC_RECV,
        "IBV_WC_RECV_RDMA_WITH_IMM" = WC_RECV_RDMA_WITH_IMM,
        "IBV_WC_WITH_IMM" = WC_WITH_IMM,
        "IBV_WC_WR_FLUSH_ERR" = WC_FLUSH,
        "IBV_QPS_RESET" = QPS_RESET,
        "IBV_QP_STATE" = attr::STATE,
        "IBV_QP_ACCESS_FLAGS" = attr::ACCESS_FLAGS,
        "IBV_QP_PORT" = attr::PORT,
        "IBV_QP_AV" = attr::AV,
        "IBV_QP_PATH_MTU" = attr::PATH_MTU,
        "IBV_QP_TIMEOUT" = attr::TIMEOUT,
        "IBV_QP_RETRY_CNT" = attr::RETRY_CNT,
        "IBV_QP_RNR_RETRY" = attr::RNR_RETRY,
        "IBV_QP_MAX_QP_RD_ATOMIC" = attr::MAX_QP_RD_ATOMIC,
        "IBV_QP_MIN_RNR_TIMER" = attr::MIN_RNR_TIMER,
        "IBV_QP_MAX_DEST_RD_ATOMIC" = attr::MAX_DEST_RD_ATOMIC,
        "IBV_QP_DEST_QPN" = attr::DEST_QPN,
    };
    let receives: u128 = (0..128).filter(|bit| is_receive(WC_RECV + bit)).map(|bit| 1 << bit).sum();
    let theirs = ["RECV", "RECV_RDMA_WITH_IMM", "TM_RECV", "TM_NO_TAG"];
    let theirs = theirs.map(|name| format!("(1 << (IBV_WC_{name} - IBV_WC_RECV))")).join(" + ");
    facts.push(format!("{theirs} == {receives}"));
    facts
}

/// Each builder's opcode, the end of its name in `ibv_wr_opcode`, and the end of its pointer's name.
const BUILDERS: [(u8, &str, &str); 13] = [
    (opcode::WRITE, "RDMA_WRITE", "rdma_write"),
    (opcode::WRITE_IMM, "RDMA_WRITE_WITH_IMM", "rdma_write_imm"),
    (opcode::SEND, "SEND", "send"),
    (opcode::SEND_IMM, "SEND_WITH_IMM", "send_imm"),
    (opcode::READ, "RDMA_READ", "rdma_read"),
    (opcode::CMP_SWAP, "ATOMIC_CMP_AND_SWP", "atomic_cmp_swp"),
    (opcode::FETCH_ADD, "ATOMIC_FETCH_AND_ADD", "atomic_fetch_add"),
    (opcode::LOCAL_INV, "LOCAL_INV", "local_inv"),
    (opcode::BIND_MW, "BIND_MW", "bind_mw"),
    (opcode::SEND_INV, "SEND_WITH_INV", "send_inv"),
    (opcode::TSO, "TSO", "send_tso"),
    (opcode::FLUSH, "FLUSH", "flush"),
    (opcode::ATOMIC_WRITE, "ATOMIC_WRITE", "atomic_write"),
];

/// The offset of the pointer to `function`, in C.
fn pointer(Function { role, detail }: Function) -> String {
    let ops = |name: &str| format!("AT(ibv_context, ops.{name})");
    let qp = |name: &str| format!("AT(ibv_qp_ex, wr_{name})");
    let cq = |name: &str| format!("AT(ibv_cq_ex, {name})");
    match (role, detail) {
        (Role::PollCq, _) => ops("poll_cq"),
        (Role::PostSend, _) => ops("post_send"),
        (Role::PostRecv, _) => ops("post_recv"),
        (Role::PostSrqRecv, _) => ops("post_srq_recv"),
        (Role::Arm, _) => ops("req_notify_cq"),
        (Role::BindMw, _) => ops("bind_mw"),
        (Role::AllocMw, _) => ops("alloc_mw"),
        (Role::FreeMw, _) => ops("dealloc_mw"),
        (Role::CreateCq, 0) => ops("_compat_create_cq"),
        (Role::DestroyCq, _) => ops("_compat_destroy_cq"),
        (Role::CreateSrq, 0) => ops("_compat_create_srq"),
        (Role::DestroySrq, _) => ops("_compat_destroy_srq"),
        (Role::CreateQp, 0) => ops("_compat_create_qp"),
        (Role::ModifyQp, _) => ops("_compat_modify_qp"),
        (Role::DestroyQp, _) => ops("_compat_destroy_qp"),
        (Role::CreateCq, _) => "BEFORE_CONTEXT(create_cq_ex)".into(),
        (Role::CreateSrq, _) => "BEFORE_CONTEXT(create_srq_ex)".into(),
        (Role::CreateQp, _) => "BEFORE_CONTEXT(create_qp_ex)".into(),
        (Role::WrComplete, _) => qp("complete"),
        (Role::WrAbort, _) => qp("abort"),
        (Role::WrSetSge, _) => qp("set_sge"),
        (Role::WrSetList, 0) => qp("set_sge_list"),
        (Role::WrSetList, _) => qp("set_inline_data_list"),
        (Role::WrSetInline, _) => qp("set_inline_data"),
        (Role::WrBuild, _) => qp(BUILDERS.iter().find(|(opcode, ..)| *opcode == detail).unwrap().2),
        (Role::StartPoll, _) => cq("start_poll"),
        (Role::NextPoll, _) => cq("next_poll"),
        (Role::ReadField, _) if detail == Field::Opcode as u8 => cq("read_opcode"),
        (Role::ReadField, _) if detail == Field::VendorError as u8 => cq("read_vendor_err"),
        (Role::ReadField, _) if detail == Field::ByteLen as u8 => cq("read_byte_len"),
        (Role::ReadField, _) if detail == Field::QpNum as u8 => cq("read_qp_num"),
        (Role::ReadField, _) if detail == Field::Flags as u8 => cq("read_wc_flags"),
        _ => panic!("{role:?} has no name in C here"),
    }
}

fn pointers() -> Vec<String> {
    let slots = [CONTEXT.slots, QP_EX.slots, CQ_EX.slots, &PRIVATE].concat();
    let opcodes = BUILDERS.map(|(opcode, name, _)| format!("IBV_WR_{name} == {opcode}"));
    slots
        .iter()
        .map(|(offset, function)| format!("{} == {offset}", pointer(*function)))
        .chain(opcodes)
        .collect()
}

/// What the compiler prints for `source`, which it must accept.
fn cc(mode: &str, source: &str) -> String {
    let mut command = Command::new("cc");
    command.args([mode, "-x", "c", "-"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.envs(std::env::var_os("RDMATRACE_INCLUDE").map(|folder| ("CPATH", folder)));
    let mut compiler = command.spawn().expect("cc is installed");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

#[test]
fn the_c_compiler_agrees_with_every_offset_and_constant() {
    let header = cc("-E", PRELUDE);
    let absent: Vec<&str> = RECENT.into_iter().filter(|name| !header.contains(name)).collect();
    let mut facts = [layouts(), constants(), pointers()].concat();
    facts.retain(|fact| !absent.iter().any(|name| fact.contains(name)));
    println!("{} facts; this header lacks {absent:?}", facts.len());
    let assertions: String =
        facts.iter().map(|fact| format!("_Static_assert({fact}, {fact:?});\n")).collect();
    cc("-fsyntax-only", &format!("{PRELUDE}{assertions}"));
}
