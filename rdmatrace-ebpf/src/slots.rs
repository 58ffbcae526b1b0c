//! Finds the slot of a queue, and gives one to a queue that is new or first seen in use.

use aya_ebpf::bindings::{BPF_ANY, BPF_NOEXIST};
use aya_ebpf::maps::HashMap;
use rdmatrace_common::calls::{Recent, Thread};
use rdmatrace_common::count::{Engine, lifecycle};
use rdmatrace_common::functions::Role;
use rdmatrace_common::tables::{Cq, Identified, Key, Qp};
use rdmatrace_common::verbs;
use zerocopy::FromZeros;

use crate::control;
use crate::engine::Probe;
use crate::maps::{self, CQS, GLOBALS, INDEX, QPS, TARGETS};

/// The slot of the queue `key`.
#[inline(always)]
pub fn find<'a, T>(map: &HashMap<u32, T>, key: &Key) -> Option<&'a T> {
    maps::get(map, maps::get(&INDEX, key)?)
}

/// Gives the queue `key` a slot, which `fill` completes. A `late` queue keeps one that another thread just gave it.
#[inline(always)]
pub fn take<'a, T: Identified>(
    map: &HashMap<u32, T>,
    key: &Key,
    late: bool,
    fill: impl FnOnce(&T),
) -> Option<&'a T> {
    let id = Probe::UNTIMED.add(&GLOBALS.last_id, 1) as u32 + 1;
    if let Some(slot) = maps::get_or_make(map, &id) {
        // SAFETY: it is a value of the map.
        let slot = unsafe { &*slot };
        let identity = slot.identity();
        identity.begin(id.into(), *key, late);
        fill(slot);
        if INDEX.insert(key, id, if late { BPF_NOEXIST } else { BPF_ANY }.into()).is_ok() {
            identity.born_ns.set(Probe::now().now_ns());
            return Some(slot);
        }
        let _ = map.remove(id);
    }
    let slot = find(map, key).filter(|_| late);
    Probe::UNTIMED.add(&GLOBALS.shared.unlisted_calls, slot.is_none().into());
    slot
}

/// The queue `key`, whose slot was `id` when its destruction began, is gone.
#[inline(always)]
pub fn release(key: &Key, id: u32) {
    // Another thread may already have made a new queue with the same key.
    if maps::get(&INDEX, key) == Some(&id) {
        let _ = INDEX.remove(key);
    }
}

/// Gives a slot to a QP or SRQ that existed before we watched, and returns its id. Its CQs are zero if unknown.
///
/// It is exported so that the verifier goes through it only once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn adopt(address: u64, number: u32, pid: u32, send_cq: u64, recv_cq: u64) -> u32 {
    let busy = maps::get(&TARGETS, &pid).is_none_or(|target| Probe::now().now_ns() < target.idle_ns);
    let slot = take(&QPS, &Key { address, number, pid }, true, |qp| {
        lifecycle::qp_began(qp, [send_cq, recv_cq], true, busy)
    });
    slot.map_or(0, |qp| qp.identity.id.get() as u32)
}

#[inline(always)]
fn adopt_qp<'a>(key: &Key, send_cq: u64, recv_cq: u64) -> Option<&'a Qp> {
    maps::get(&QPS, &adopt(key.address, key.number, key.pid, send_cq, recv_cq))
}

/// The slot in `map` of the queue at `address`, from the thread's memory `which` if that still holds, or else by `look_up`.
#[inline(always)]
fn recall<'a, T: Identified>(
    map: &HashMap<u32, T>,
    thread: &mut Thread,
    which: usize,
    address: u64,
    look_up: impl FnOnce(&mut Thread) -> Option<&'a T>,
) -> Option<&'a T> {
    let (recent, last_id) = (thread.recent[which], GLOBALS.last_id.get() as u32);
    if (recent.address, recent.last_id) == (address, last_id)
        && let Some(slot) = maps::get(map, &recent.slot)
    {
        return Some(slot);
    }
    let slot = look_up(thread)?;
    thread.recent[which] = Recent { address, slot: slot.identity().id.get() as u32, last_id };
    Some(slot)
}

/// The slot of the `ibv_qp`, or else the `ibv_srq`, that is the first argument of the thread's call.
#[inline(never)]
pub fn qp_at<'a>(thread: &mut Thread, srq: bool) -> Option<&'a Qp> {
    let address = thread.frame.call.arguments[0];
    recall(&QPS, thread, 0, address, |thread| look_up_qp(thread, address, srq))
}

#[inline(always)]
fn look_up_qp<'a>(thread: &mut Thread, address: u64, srq: bool) -> Option<&'a Qp> {
    let pid = thread.frame.call.header.pid;
    let object = if srq { Some(verbs::Qp::new_zeroed()) } else { Probe::UNTIMED.read::<verbs::Qp>(address) };
    let Some(object) = object else {
        Probe::UNTIMED.add(&GLOBALS.shared.unread_calls, 1);
        return None;
    };
    let key = if srq { Key { address, number: Key::SRQ, pid } } else { Key::of_qp(pid, &object) };
    find(&QPS, &key).or_else(|| {
        control::first_use(thread, if srq { Role::FirstUseSrq } else { Role::FirstUseQp } as u8, address);
        adopt_qp(&key, object.send_cq, object.recv_cq)
    })
}

/// The slot of the QP that a completion on `cq` names.
#[inline(always)]
pub fn qp_numbered<'a>(cq: &Cq, qp_num: u32) -> Option<&'a Qp> {
    let key = Key { address: cq.context.get(), number: qp_num, pid: cq.identity.key().pid };
    find(&QPS, &key).or_else(|| lifecycle::may_adopt(cq, qp_num).then(|| adopt_qp(&key, 0, 0))?)
}

/// The slot of the `ibv_cq` at `address`.
#[inline(never)]
pub fn cq_at<'a>(thread: &mut Thread, address: u64) -> Option<&'a Cq> {
    recall(&CQS, thread, 1, address, |thread| {
        let key = Key { address, number: Key::CQ, pid: thread.frame.call.header.pid };
        find(&CQS, &key).or_else(|| {
            control::first_use(thread, Role::FirstUseCq as u8, address);
            take(&CQS, &key, true, |cq| lifecycle::cq_began(cq, thread.notice.context, false))
        })
    })
}
