//! Counts what is posted, through either API.
//!
//! Send-queue requests are offered when the call begins, and counted when it ends, as far as it accepted them.

use core::hint::cold_path;

use super::Engine;
use super::batch::Batch;
use super::ring::{Ring, signaled};
use super::wr_id_index::{self, Owner};
use crate::catalogue::EpCounter::*;
use crate::functions::Role;
use crate::request::{Request, WrBits};
use crate::tables::{Qp, Refusal, cell, matching, signaling};
use crate::verbs::{self, RecvWr, SendWr, Sge, opcode};

/// The longest list of requests that is counted whole.
pub const MAX_LIST: u64 = 65_536;
/// The most SGEs of one request that are read.
const MAX_SGES: u64 = 255;

const ENOMEM: u32 = 12;
const EINVAL: u32 = 22;
const ENOSPC: u32 = 28;

/// Fills in the data of `request` from its SGEs, of which `limit` may be read, and tells whether all could be.
#[inline(always)]
fn gather<E: Engine>(
    engine: E,
    request: &mut Request,
    list: u64,
    count: u64,
    limit: impl Fn() -> u64,
) -> bool {
    let mut begin = || {
        let first = engine.read::<Sge>(list)?;
        (request.address, request.keys) = (first.addr, request.keys | u64::from(first.lkey));
        Some(first)
    };
    if count == 1
        && let Some(only) = begin()
    {
        request.shape = request.shape.with_data(only.length.into(), 1);
        return true;
    }
    cold_path();
    let Some(first) = (count > 1).then(begin).flatten() else {
        request.shape = request.shape.with_data(0, count);
        return count == 0;
    };
    let limit = Some(limit()).filter(|limit| *limit != 0).unwrap_or(MAX_SGES);
    let [bytes, read] =
        engine.repeat(count.min(limit) - 1, [first.length.into(), 1], move |_, [bytes, read]| {
            let Some(sge) = engine.read::<Sge>(list.wrapping_add(*read * size_of::<Sge>() as u64)) else {
                return false;
            };
            *bytes += u64::from(sge.length);
            *read += 1;
            true
        });
    request.shape = request.shape.with_data(bytes, count);
    read == count
}

/// The request `wr`, which is at `address`, and whether its data could be read.
#[inline(always)]
fn read_send<E: Engine>(engine: E, qp: &Qp, wr: &SendWr, address: u64, stamp_ns: u64) -> (Request, bool) {
    let mut request = Request {
        wr_id: wr.wr_id,
        stamp_ns,
        address: 0,
        remote_address: wr.remote_addr,
        keys: u64::from(wr.rkey) << 32,
        shape: WrBits::new(wr.opcode as u8, wr.send_flags),
    };
    if wr.opcode > opcode::READ.into() {
        cold_path();
        let code = wr.opcode.min(opcode::ATOMIC_WRITE as u32 + 1) as u8;
        request.shape = WrBits::new(code, wr.send_flags);
        if matches!(code, opcode::CMP_SWAP | opcode::FETCH_ADD) {
            request.keys = u64::from(engine.read::<u32>(address + verbs::ATOMIC_RKEY).unwrap_or(0)) << 32;
        } else if !matches!(code, opcode::SEND_INV | opcode::TSO) {
            // It has no data, so the program need not have set its SGE fields.
            return (request, true);
        }
    }
    let whole = gather(engine, &mut request, wr.sg_list, wr.num_sge.into(), || qp.max_sges.get());
    (request, whole)
}

/// Pushes `request` on the ring and returns its sequence number.
///
/// If it is signaled and `claims`, the send CQ's id, is not zero, its wr_id is indexed to this QP.
#[inline(always)]
fn push_wr<E: Engine>(engine: E, qp: &Qp, ring: Ring<E>, claims: u64, request: &Request) -> u64 {
    if claims != 0 && request.shape.has(signaled(qp)) {
        cold_path();
        wr_id_index::stake(engine, claims, request.wr_id, Owner { qp: qp.identity.id.get(), receive: false });
    }
    ring.push(request)
}

#[inline(always)]
fn offer<E: Engine>(engine: E, qp: &Qp, batch: &Batch, request: &Request) {
    let (ring, len) = (Ring::to_fill(engine, qp), batch.len.get());
    let seq = push_wr(engine, qp, ring, qp.send_claims.get(), request);
    if len == 0 {
        batch.first.set(seq);
        ring.pushed(seq, request.stamp_ns);
    }
    batch.len.set(len + 1);
    batch.count(request.shape);
}

/// ibv_post_send begins, with the list at `list`. `read` gives a request from its position and its address.
#[inline(always)]
pub fn offer_list<E: Engine>(
    engine: E,
    qp: &Qp,
    batch: &Batch,
    list: u64,
    read: impl Fn(u64, u64) -> Option<SendWr>,
) {
    batch.clear();
    let (stamp_ns, ring) = (engine.stamp_ns(qp), Ring::to_fill(engine, qp));
    let claims = qp.send_claims.get();
    let [rest, len, first] =
        engine.repeat(MAX_LIST, [list, 0, u64::MAX], move |step, [address, len, first]| {
            let Some(wr) = read(step, *address) else { return false };
            let ((request, whole), next) = (read_send(engine, qp, &wr, *address, stamp_ns), wr.next);
            if !whole {
                cold_path();
                batch.add(cell::UNREAD, 1);
            }
            *first = push_wr(engine, qp, ring, claims, &request).min(*first);
            batch.count(request.shape);
            (*address, *len) = (next, step + 1);
            next != 0
        });
    batch.len.set(len);
    batch.first.set(first);
    ring.pushed(first, stamp_ns);
    if rest != 0 {
        cold_path();
        batch.add(cell::UNREAD, 1);
    }
    batch.prefetch(engine, qp);
}

/// ibv_bind_mw begins, with the `ibv_mw_bind` at `bind`. It ends as ibv_wr_complete does.
#[inline(always)]
pub fn offer_bind<E: Engine>(engine: E, qp: &Qp, batch: &Batch, bind: u64) {
    batch.clear();
    batch.suspect.set(&Request::default());
    let Some(bind) = engine.read::<verbs::MwBind>(bind) else { return batch.add(cell::UNREAD, 1) };
    let shape = WrBits::new(opcode::BIND_MW, bind.send_flags);
    let request = Request { wr_id: bind.wr_id, stamp_ns: engine.stamp_ns(qp), shape, ..Request::default() };
    batch.suspect(&request);
    offer(engine, qp, batch, &request);
}

/// The provider has accepted all that `batch` counts.
#[inline(always)]
pub fn accept<E: Engine>(engine: E, qp: &Qp, batch: &Batch) {
    batch.commit(engine, qp);
    // Another thread's requests after ours may yet be refused.
    let end = qp.head.get().min(batch.first.get().wrapping_add(batch.len.get()));
    engine.raise(&qp.window_max, end.saturating_sub(qp.tail.get()));
}

/// Takes back the requests of `batch` after the first `accepted`.
#[inline(always)]
fn withdraw<E: Engine>(engine: E, qp: &Qp, batch: &Batch, accepted: u64) {
    let (first, len) = (batch.first.get().wrapping_add(accepted), batch.len.get().saturating_sub(accepted));
    let (cq, ring) = (qp.send_claims.get(), Ring::of(engine, qp));
    if cq != 0 && qp.matching.get() != matching::LOST {
        engine.repeat(len.min(MAX_LIST), [], move |step, []| {
            if let Some((kept, shape)) = ring.written(first.wrapping_add(step))
                && shape.has(signaled(qp))
            {
                wr_id_index::take(engine, cq, kept.wr_id.get());
            }
            true
        });
    }
    ring.withdraw(first, len);
    batch.len.set(accepted);
}

/// ibv_post_send has failed with `errno`, and names the request at `bad`.
#[inline(always)]
pub fn refuse_list<E: Engine>(engine: E, qp: &Qp, batch: &Batch, list: u64, bad: u64, errno: i32) {
    batch.clear_counts();
    batch.suspect.set(&Request::default());
    let now_ns = engine.now_ns();
    let [address, mut accepted] =
        engine.repeat(batch.len.get().min(MAX_LIST), [list, 0], move |step, [address, accepted]| {
            let Some(wr) = engine.read::<SendWr>(*address) else { return false };
            let ((request, whole), next) = (read_send(engine, qp, &wr, *address, now_ns), wr.next);
            if step == 0 || *address == bad {
                batch.suspect.set(&request);
            }
            if *address == bad {
                return false;
            }
            batch.count(request.shape);
            if !whole {
                batch.add(cell::UNREAD, 1);
            }
            (*address, *accepted) = (next, *accepted + 1);
            next != 0
        });
    // A provider that names no request of the list has refused the call as a whole.
    if address != bad || bad == 0 {
        batch.clear_counts();
        accepted = 0;
    }
    withdraw(engine, qp, batch, accepted);
    accept(engine, qp, batch);
    refuse_send(engine, qp, batch, 1, errno);
}

/// ibv_wr_complete or ibv_bind_mw has failed with `errno`.
#[inline(always)]
pub fn refuse_batch<E: Engine>(engine: E, qp: &Qp, batch: &Batch, errno: i32) {
    let len = batch.len.get();
    withdraw(engine, qp, batch, 0);
    refuse_send(engine, qp, batch, len, errno);
}

#[inline(always)]
fn refuse_send<E: Engine>(engine: E, qp: &Qp, batch: &Batch, len: u64, errno: i32) {
    let depth = qp.head.get().saturating_sub(qp.tail.get());
    let signaled = match qp.signaling.get() {
        signaling::ALL => depth,
        _ => qp.cell(PostSignaled).get().saturating_sub(qp.cell(SendCompletions).get()).min(depth),
    };
    let request = Request { stamp_ns: engine.now_ns(), ..batch.suspect.get() };
    refuse(engine, qp, &request, errno, [signaled << 32 | depth, len, qp.posts()]);
}

#[inline(always)]
fn refuse<E: Engine>(engine: E, qp: &Qp, request: &Request, errno: i32, [depth, batch, accepted]: [u64; 3]) {
    let errno = errno.unsigned_abs();
    let keep = |refusal: &Refusal| {
        refusal.depth.set(depth);
        refusal.batch.set(batch);
        refusal.accepted.set(accepted);
        refusal.request.set(request);
        refusal.errno.set(errno.into());
    };
    if engine.add_shared(qp.cell(PostRefused), 1) == 0 {
        keep(&qp.refusals[0]);
    }
    keep(&qp.refusals[1]);
    engine.add_shared(qp.cell(PostRefusedEnomem), (errno == ENOMEM || errno == ENOSPC).into());
    engine.add_shared(qp.cell(PostRefusedEinval), (errno == EINVAL).into());
}

#[inline(always)]
fn close_open<E: Engine>(engine: E, qp: &Qp) {
    if qp.open.shape.is_set() {
        let request = Request { stamp_ns: engine.stamp_ns(qp), ..qp.open.get() };
        qp.open.shape.set(0);
        qp.staged.suspect(&request);
        offer(engine, qp, &qp.staged, &request);
    }
}

/// An ibv_wr_* builder is called on the `ibv_qp_ex` at `address`.
///
/// Of `wr_flags` only SIGNALED is kept: in this API it is the setter that makes a WR inline.
#[inline(always)]
pub fn build<E: Engine>(engine: E, qp: &Qp, address: u64, code: u8, rkey: u32, remote_address: u64) {
    close_open(engine, qp);
    let Some(set) = engine.read::<verbs::QpExRequest>(address + verbs::QP_EX_REQUEST) else {
        return qp.staged.add(cell::UNREAD, 1);
    };
    let shape = WrBits::new(code, set.wr_flags & verbs::SEND_SIGNALED);
    qp.open.set(&Request {
        wr_id: set.wr_id,
        remote_address,
        keys: u64::from(rkey) << 32,
        shape,
        ..Request::default()
    });
}

/// An ibv_wr_set_* call, with that role and detail and these arguments after the QP, gives the open request its data.
#[inline(always)]
pub fn set_data<E: Engine>(engine: E, qp: &Qp, (role, detail): (u8, u8), [second, third, fourth]: [u64; 3]) {
    // Its builder was called before we watched.
    if !qp.open.shape.is_set() {
        return;
    }
    let inline = role == Role::WrSetInline as u8 || detail == 1;
    let mut request = Request {
        shape: WrBits(qp.open.shape.get() | if inline { WrBits::INLINE } else { 0 }),
        ..Request::default()
    };
    if role == Role::WrSetSge as u8 {
        (request.address, request.keys) = (third, second & 0xffff_ffff);
        request.shape = request.shape.with_data(fourth & 0xffff_ffff, 1);
    } else if role == Role::WrSetInline as u8 {
        (request.address, request.shape) = (second, request.shape.with_data(third, 1));
    } else if !gather(engine, &mut request, third, second, || if inline { 0 } else { qp.max_sges.get() }) {
        // Inline data is copied, so it may come in more pieces than the QP has SGEs.
        qp.staged.add(cell::UNREAD, 1);
    }
    qp.open.address.set(request.address);
    qp.open.keys.set(qp.open.keys.get() | request.keys);
    qp.open.shape.set(request.shape.0);
}

/// ibv_wr_complete or ibv_wr_abort begins. The batch leaves the QP, where another thread may soon build the next.
#[inline(always)]
pub fn seal<E: Engine>(engine: E, qp: &Qp, batch: &Batch) {
    close_open(engine, qp);
    qp.staged.move_to(engine, batch);
}

/// The sealed `batch` is aborted.
#[inline(always)]
pub fn abort<E: Engine>(engine: E, qp: &Qp, batch: &Batch) {
    withdraw(engine, qp, batch, 0);
}

/// ibv_post_recv or ibv_post_srq_recv has returned `errno` for the list at `list`, and names `bad` if it failed.
#[inline(always)]
pub fn receives<E: Engine>(engine: E, qp: &Qp, list: u64, bad: u64, errno: i32) {
    let mut stop = 0;
    if errno != 0 {
        let [found] = engine.repeat(MAX_LIST, [list], move |_, [address]| {
            *address != bad && engine.read::<RecvWr>(*address).map(|wr| *address = wr.next).is_some()
        });
        stop = if found == bad && bad != 0 { bad } else { list };
    }
    let [rest, count, bytes] = engine.repeat(MAX_LIST, [list, 0, 0], move |_, [address, count, bytes]| {
        let Some(wr) = (*address != stop).then(|| engine.read::<RecvWr>(*address)).flatten() else {
            return false;
        };
        let mut request = Request::default();
        if !gather(engine, &mut request, wr.sg_list, wr.num_sge.into(), || 0) {
            engine.add_shared(&qp.cells[cell::UNREAD], 1);
        }
        engine.raise(&qp.recv_least, !request.shape.bytes());
        engine.raise(&qp.recv_greatest, request.shape.bytes());
        let cq = qp.recv_claims.get();
        if cq != 0 {
            wr_id_index::stake(engine, cq, wr.wr_id, Owner { qp: qp.identity.id.get(), receive: true });
        }
        (*address, *count, *bytes) = (wr.next, *count + 1, *bytes + request.shape.bytes());
        *address != stop
    });
    engine.add(qp.cell(PostRecv), count);
    engine.add(qp.cell(PostRecvBytes), bytes);
    engine.raise(&qp.recv_depth_max, qp.recv_depth());
    if rest != stop {
        engine.add_shared(&qp.cells[cell::UNREAD], 1);
    }
    if errno != 0 {
        // Its SGEs stay unread: the provider has not vouched for them.
        let (wr_id, sges) = engine.read::<RecvWr>(stop).map_or((0, 0), |wr| (wr.wr_id, wr.num_sge));
        let shape = WrBits::new(opcode::RECV, 0).with_data(0, sges.into());
        let request = Request { wr_id, stamp_ns: engine.now_ns(), shape, ..Request::default() };
        refuse(engine, qp, &request, errno, [qp.recv_depth(), 1, qp.cell(PostRecv).get()]);
    }
}
