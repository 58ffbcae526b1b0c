//! The wrappers of the data path.

use core::mem::MaybeUninit;

use rdmatrace_common::catalogue::EvdCounter;
use rdmatrace_common::count::align::{self, QueueLayout};
use rdmatrace_common::count::batch::Batch;
use rdmatrace_common::count::post;
use rdmatrace_common::count::{Engine, extended, poll};
use rdmatrace_common::functions::{Field, Role};
use rdmatrace_common::inline::{Entry, QpSlot, Site};
use rdmatrace_common::tables::Cq;
use rdmatrace_common::verbs;

use crate::engine::counting;
use crate::{is_active, leave, original, read, slots, table};

/// The slot that `$find` gives; but if there is nothing to count, returns what the original function does.
macro_rules! slot_or_return {
    ($find:expr, $entry:ident($($argument:ident),*)) => {
        if !is_active() {
            return leave($($argument,)* $entry);
        } else if let Some(slot) = $find {
            slot
        } else {
            return original($entry)($($argument),*);
        }
    };
}

/// The role and the detail of the function that `entry` stands for.
#[inline(always)]
fn code(entry: &Entry) -> (u8, u8) {
    let site = Site(entry.site.get());
    (site.0 as u8, (site.0 >> 8) as u8)
}

/// The request that a failed call to post names at `place`.
#[inline(always)]
fn bad_request(place: u64, result: u64) -> u64 {
    if result as i32 == 0 || place == 0 { 0 } else { read(place) }
}

pub extern "C" fn poll_cq(cq: u64, b: u64, array: u64, d: u64, e: u64, entry: &Entry) -> u64 {
    if !is_active() {
        return leave(cq, b, array, d, e, entry);
    }
    let result = original(entry)(cq, b, array, d, e);
    if let Some(slot) = slots::cq_at(cq) {
        if result as i32 == 0 {
            counting!(&slot.poller, |engine| poll::count(engine, &slot.cq, EvdCounter::PollsEmpty, 1));
        } else {
            crate::engine::apart(move || {
                counting!(&slot.poller, |engine| poll::polled(engine, &slot.cq, array, result as i32))
            });
        }
    }
    result
}

/// Asks the provider for a field of the present completion, if the CQ was created to have it.
#[inline(always)]
fn ask(address: u64, cq: &Cq, field: Field) -> u32 {
    let function = read::<u64>(address + field.offset());
    if function == 0 {
        return 0;
    }
    // SAFETY: it is the pointer that the program would call for that field, in the same state.
    let value = unsafe { core::mem::transmute::<u64, extern "C" fn(u64) -> u32>(function) }(address);
    extended::learn(cq, field as usize, value);
    value
}

/// ibv_start_poll if `FIRST`, or else ibv_next_poll.
pub extern "C" fn poll_one<const FIRST: bool>(
    address: u64,
    b: u64,
    c: u64,
    d: u64,
    e: u64,
    entry: &Entry,
) -> u64 {
    let slot = slot_or_return!(slots::cq_at(address), entry(address, b, c, d, e));
    let (result, cq) = (original(entry)(address, b, c, d, e), &slot.cq);
    counting!(&slot.poller, |engine| if extended::polled(engine, cq, address, FIRST, result as i32) {
        ask(address, cq, Field::QpNum);
        if cq.current_cqe.status.is_set() {
            ask(address, cq, Field::VendorError);
        } else if !table().lasting.garbled_opcodes.is_set()
            && verbs::is_receive(ask(address, cq, Field::Opcode))
        {
            ask(address, cq, Field::ByteLen);
            ask(address, cq, Field::Flags);
        }
        extended::count_cqe(engine, cq);
    });
    result
}

pub extern "C" fn arm(cq: u64, b: u64, c: u64, d: u64, e: u64, entry: &Entry) -> u64 {
    let slot = slot_or_return!(slots::cq_at(cq), entry(cq, b, c, d, e));
    slot.cq.cells[EvdCounter::Arms as usize].fetch_add(1);
    original(entry)(cq, b, c, d, e)
}

/// A post begins on the QP at `address`, which may have requests open that we did not see.
#[cold]
#[inline(never)]
fn align_ring(slot: &'static QpSlot, address: u64) {
    let [provider, counters, send_ring, cq_ring] = table().layout.each_ref().map(|word| word.get());
    let layout = QueueLayout { provider, counters, send_ring, cq_ring };
    counting!(&slot.sender, |engine| align::align(
        engine,
        &slot.qp,
        align::open_requests(engine, &layout, address)
    ));
}

pub extern "C" fn post_send(address: u64, list: u64, bad: u64, d: u64, e: u64, entry: &Entry) -> u64 {
    let slot = slot_or_return!(slots::qp_at(address), entry(address, list, bad, d, e));
    if align::is_due(&slot.qp) {
        align_ring(slot, address);
    }
    let mut room = MaybeUninit::uninit();
    let (qp, batch) = (&slot.qp, Batch::empty_in(&mut room));
    counting!(&slot.sender, |engine| post::offer_list(engine, qp, batch, list, |_, at| engine.read(at)));
    let result = original(entry)(address, list, bad, d, e);
    if result as i32 == 0 {
        counting!(&slot.sender, |engine| post::accept(engine, qp, batch));
    } else {
        let bad = bad_request(bad, result);
        crate::engine::apart(move || {
            counting!(&slot.sender, |engine| post::refuse_list(engine, qp, batch, list, bad, result as i32))
        });
    }
    result
}

/// ibv_wr_complete, ibv_wr_abort and ibv_bind_mw.
pub extern "C" fn post_batch(address: u64, b: u64, bind: u64, d: u64, e: u64, entry: &Entry) -> u64 {
    let slot = slot_or_return!(slots::qp_at(address), entry(address, b, bind, d, e));
    let mut room = MaybeUninit::uninit();
    let (qp, batch, (role, _)) = (&slot.qp, Batch::empty_in(&mut room), code(entry));
    counting!(&slot.sender, |engine| if role == Role::BindMw as u8 {
        post::offer_bind(engine, qp, batch, bind);
    } else {
        post::seal(engine, qp, batch);
        if role == Role::WrAbort as u8 {
            post::abort(engine, qp, batch);
        }
    });
    let result = original(entry)(address, b, bind, d, e);
    if role != Role::WrAbort as u8 {
        counting!(&slot.sender, |engine| match result as i32 {
            0 => post::accept(engine, qp, batch),
            errno => post::refuse_batch(engine, qp, batch, errno),
        });
    }
    result
}

pub extern "C" fn build(address: u64, rkey: u64, remote_address: u64, d: u64, e: u64, entry: &Entry) -> u64 {
    let slot = slot_or_return!(slots::qp_at(address), entry(address, rkey, remote_address, d, e));
    if align::is_due(&slot.qp) {
        align_ring(slot, address);
    }
    counting!(&slot.sender, |engine| post::build(
        engine,
        &slot.qp,
        address,
        code(entry).1,
        rkey as u32,
        remote_address
    ));
    original(entry)(address, rkey, remote_address, d, e)
}

pub extern "C" fn set_data(address: u64, b: u64, c: u64, d: u64, e: u64, entry: &Entry) -> u64 {
    let slot = slot_or_return!(slots::qp_at(address), entry(address, b, c, d, e));
    // It changes only the open request, which the provider's own lock guards.
    post::set_data(crate::engine::Inside::<true>, &slot.qp, code(entry), [b, c, d]);
    original(entry)(address, b, c, d, e)
}

/// ibv_post_srq_recv if `SRQ`, or else ibv_post_recv.
pub extern "C" fn post_recv<const SRQ: bool>(
    address: u64,
    list: u64,
    bad: u64,
    d: u64,
    e: u64,
    entry: &Entry,
) -> u64 {
    let slot = slot_or_return!(
        if SRQ { slots::srq_at(address) } else { slots::qp_at(address) },
        entry(address, list, bad, d, e)
    );
    let result = original(entry)(address, list, bad, d, e);
    counting!(&slot.receiver, |engine| post::receives(
        engine,
        &slot.qp,
        list,
        bad_request(bad, result),
        result as i32
    ));
    result
}
