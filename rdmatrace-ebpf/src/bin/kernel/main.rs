//! The probes on the kernel's connection manager, on its asynchronous events, and on its queries of QPs.
//!
//! Each describes its object and that object's owner, whichever task happens to run it, and bears the name of its
//! function. All are kprobes, because a program on a module's tracepoint keeps that module from being unloaded.

#![no_std]
#![no_main]

mod describe;
mod query;

use aya_ebpf::macros::kprobe;
use aya_ebpf::programs::ProbeContext;
use describe::{Pointer, report, report_async_error, report_id, report_message, state_of};
use rdmatrace_common::kernel::{Member, What, attribute, event};

/// Where a management datagram has its class, and the connection manager's class.
const MAD_CLASS: u64 = 1;
const CLASS_CM: u8 = 7;
/// Where it has its attribute id.
const MAD_ATTRIBUTE: u64 = 16;
/// Where the connection manager's messages have the communication ids of their sender and their receiver.
const MAD_SENDER: u64 = 24;
const MAD_RECEIVER: u64 = 28;
/// Where a REJ has its reason, and the reason with which a repeated request for a closed connection is answered.
const REJ_REASON: u64 = 34;
const STALE_CONN: u16 = 10;

fn argument(context: &ProbeContext, index: usize) -> Pointer {
    Pointer(context.arg(index).unwrap_or(0))
}

#[kprobe]
fn cma_cm_event_handler(context: ProbeContext) -> u32 {
    let event = argument(&context, 1);
    let kind = event.get(Member::CmEventKind);
    if !(event::ADDR_ERROR..=event::DISCONNECTED).contains(&kind) {
        return 0;
    }
    report_id(What::Event, argument(&context, 0), kind, event.get(Member::CmEventStatus))
}

#[kprobe]
fn rdma_disconnect(context: ProbeContext) -> u32 {
    report_id(What::Disconnect, argument(&context, 0), 0, 0)
}

#[kprobe]
fn _destroy_id(context: ProbeContext) -> u32 {
    report_id(What::Destroy, argument(&context, 0), argument(&context, 1).0 as u32, 0)
}

#[kprobe]
fn cm_send_rej_locked(context: ProbeContext) -> u32 {
    report_message(What::SendRej, argument(&context, 0), argument(&context, 1).0 as u32)
}

#[kprobe]
fn cm_send_sidr_rep_locked(context: ProbeContext) -> u32 {
    report_message(What::SendSidrRep, argument(&context, 0), 0)
}

#[kprobe]
fn ib_post_send_mad(context: ProbeContext) -> u32 {
    let buffer = argument(&context, 0);
    let mad = buffer.follow(Member::SentMad);
    let kind = u16::from_be(mad.at(MAD_ATTRIBUTE)).into();
    if mad.at::<u8>(MAD_CLASS) != CLASS_CM {
        return 0;
    }
    match kind {
        attribute::REQ | attribute::REP | attribute::SIDR_REQ => {
            report_message(What::Sent, buffer.follow(Member::SentContext), kind)
        }
        attribute::REJ if u16::from_be(mad.at(REJ_REASON)) != STALE_CONN => 0,
        attribute::MRA..=attribute::DREP => report(What::Sent, |record| {
            (record.code, record.local_id) = (kind, u32::from_be(mad.at(MAD_SENDER)))
        }),
        _ => 0,
    }
}

#[kprobe]
fn cm_recv_handler(context: ProbeContext) -> u32 {
    let mad = argument(&context, 2).follow(Member::ReceivedMad);
    let kind = u16::from_be(mad.at(MAD_ATTRIBUTE)).into();
    if !(attribute::MRA..=attribute::DREP).contains(&kind) {
        return 0;
    }
    let local_id = u32::from_be(mad.at(MAD_RECEIVER));
    let cm_state = state_of(local_id);
    report(What::Received, |record| {
        (record.code, record.local_id, record.cm_state) = (kind, local_id, cm_state)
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

#[unsafe(link_section = "fingerprint")]
#[unsafe(no_mangle)]
static FINGERPRINT: [u8; 16] = rdmatrace_common::FINGERPRINT;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
