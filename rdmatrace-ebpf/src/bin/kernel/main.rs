//! The probes on the kernel's connection manager and on its asynchronous events.
//!
//! They keep no state: each describes its object and that object's owner, whichever task happens to run it.
//! A program bears the name of its tracepoint or function.

#![no_std]
#![no_main]

mod describe;

use aya_ebpf::macros::{kprobe, raw_tracepoint};
use aya_ebpf::programs::{ProbeContext, RawTracePointContext};
use describe::{Pointer, report, report_async_error, report_id, report_message};
use rdmatrace_common::kernel::{Member, What, attribute, event, state};

const ENOMEM: i32 = 12;
/// Where a management datagram has its attribute id.
const MAD_ATTRIBUTE: u64 = 16;
/// Where every answer of the connection manager has the receiver's communication id.
const MAD_RECEIVER: u64 = 28;

/// Declares the tracepoints whose first argument is an ib_cm id, and that report nothing more.
macro_rules! messages {
    ($($name:ident: $what:ident,)*) => {$(
        #[raw_tracepoint]
        fn $name(context: RawTracePointContext) -> u32 {
            report_message(What::$what, Pointer(context.arg(0)), 0)
        }
    )*};
}

messages! {
    icm_send_req: SendReq,
    icm_send_rep: SendRep,
    icm_send_rtu: SendRtu,
    icm_send_dreq: SendDreq,
    icm_send_drep: SendDrep,
    icm_send_sidr_req: SendSidrReq,
    icm_send_sidr_rep: SendSidrRep,
    icm_send_dup_req: AnswerDuplicate,
    icm_rej_unknown_err: Unexpected,
}

#[raw_tracepoint]
fn icm_send_rej(context: RawTracePointContext) -> u32 {
    report_message(What::SendRej, Pointer(context.arg(0)), context.arg(1))
}

#[raw_tracepoint]
fn icm_issue_drep(context: RawTracePointContext) -> u32 {
    report(What::LateDrep, |record| record.local_id = context.arg(1))
}

#[raw_tracepoint]
fn cm_event_handler(context: RawTracePointContext) -> u32 {
    let (id, event) = (Pointer(context.arg(0)), Pointer(context.arg(1)));
    let kind = event.get(Member::CmEventKind);
    // A wildcard listener reports each request a second time, under its own id.
    if !(event::ADDR_ERROR..=event::DISCONNECTED).contains(&kind)
        || id.get::<u8>(Member::IdState) == state::LISTEN
    {
        return 0;
    }
    report_id(What::Event, id, kind, event.get(Member::CmEventStatus))
}

#[raw_tracepoint]
fn cm_event_done(context: RawTracePointContext) -> u32 {
    let is_request = || Pointer(context.arg(1)).get::<u32>(Member::CmEventKind) == event::CONNECT_REQUEST;
    if context.arg::<i32>(2) != -ENOMEM || !is_request() {
        return 0;
    }
    report_id(What::BacklogFull, Pointer(context.arg(0)), 0, 0)
}

#[raw_tracepoint]
fn cm_disconnect(context: RawTracePointContext) -> u32 {
    report_id(What::Disconnect, Pointer(context.arg(0)), 0, 0)
}

#[raw_tracepoint]
fn cm_id_destroy(context: RawTracePointContext) -> u32 {
    report_id(What::Destroy, Pointer(context.arg(0)), 0, 0)
}

fn argument(context: &ProbeContext, index: usize) -> Pointer {
    Pointer(context.arg(index).unwrap_or(0))
}

#[kprobe]
fn cm_recv_handler(context: ProbeContext) -> u32 {
    let mad = argument(&context, 2).follow(Member::ReceivedMad);
    let kind = u16::from_be(mad.at(MAD_ATTRIBUTE)).into();
    if kind != attribute::MRA && !(attribute::REP..=attribute::DREP).contains(&kind) {
        return 0;
    }
    report(What::Received, |record| {
        (record.code, record.local_id) = (kind, u32::from_be(mad.at(MAD_RECEIVER)))
    })
}

#[kprobe]
fn rdma_bind_addr(context: ProbeContext) -> u32 {
    const AF_IB: u16 = 27;
    let address = argument(&context, 1);
    // The port of an InfiniBand address is the end of its service id.
    let port: u16 = address.at(if address.at::<u16>(0) == AF_IB { 30 } else { 2 });
    if port != 0 {
        return 0;
    }
    report(What::BindAny, |record| record.object = argument(&context, 0).0)
}

#[kprobe]
fn rdma_listen(context: ProbeContext) -> u32 {
    report_id(What::Listen, argument(&context, 0), 0, 0)
}

#[kprobe]
fn ib_uverbs_qp_event_handler(context: ProbeContext) -> u32 {
    let event = argument(&context, 0);
    let qp = event.follow(Member::EventElement);
    report_async_error(event, qp.follow(Member::QpObject), qp.get(Member::QpNum))
}

#[kprobe]
fn ib_uverbs_cq_event_handler(context: ProbeContext) -> u32 {
    let event = argument(&context, 0);
    report_async_error(event, event.follow(Member::EventElement).follow(Member::CqObject), 0)
}

#[kprobe]
fn ib_uverbs_srq_event_handler(context: ProbeContext) -> u32 {
    let event = argument(&context, 0);
    report_async_error(event, event.follow(Member::EventElement).follow(Member::SrqObject), 0)
}

/// An event of a port or the device, once for each context that is open.
#[kprobe]
fn ib_uverbs_event_handler(context: ProbeContext) -> u32 {
    report_async_error(argument(&context, 1), argument(&context, 0).container(Member::FileHandler), 0)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
