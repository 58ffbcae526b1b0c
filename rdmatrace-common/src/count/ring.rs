//! The ring of a QP's outstanding requests, which timing, windows and findings all rest on.
//!
//! A request goes in before the provider sees it, because another thread may poll its completion at once.

use super::Engine;
use crate::request::{Kept, Request, Shape};
use crate::tables::{CHUNK_REQUESTS, MAX_RING, Qp, RING_BUDGET, matching, signaling};

/// The ring of a QP whose limit is unknown.
const DEFAULT_RING: u64 = 1024;
const NONE: u64 = u64::MAX;

/// The lap bits of a request that has sequence number `seq`, and its index in a ring of `ring_len`.
#[inline(always)]
pub fn place_of(seq: u64, ring_len: u64) -> (u64, u64) {
    ((seq / CHUNK_REQUESTS) << 52, seq & ring_len.wrapping_sub(1))
}

/// The request `seq`, unless the thread that took that number has not written it yet.
#[inline(always)]
pub(super) fn written<'a, E: Engine>(engine: E, qp: &Qp, seq: u64) -> Option<(&'a Kept, Shape)> {
    let (lap, index) = place_of(seq, qp.ring_len.get());
    let kept = engine.place(qp, index, false)?;
    let shape = kept.shape.get();
    (shape & (Shape::LAP | Shape::PRESENT) == lap | Shape::PRESENT).then_some((kept, Shape(shape)))
}

#[inline(always)]
fn choose_len<E: Engine>(engine: E, qp: &Qp) {
    // A provider may take up to twice what it reports, and the list that it refuses passes through the ring too.
    let wanted = match qp.max_send_wr.get() {
        0 => DEFAULT_RING,
        limit => (limit.min(MAX_RING) * 4).next_power_of_two(),
    };
    let promised = &engine.shared().ring_requests;
    let len =
        if promised.get() < RING_BUDGET { wanted.clamp(CHUNK_REQUESTS, MAX_RING) } else { CHUNK_REQUESTS };
    if engine.replace(&qp.ring_len, 0, len) {
        engine.add_shared(promised, len);
    }
}

/// Appends `request`, and returns its sequence number.
#[inline(always)]
pub(super) fn push<E: Engine>(engine: E, qp: &Qp, request: &Request) -> u64 {
    if qp.matching.get() == matching::LOST {
        return 0;
    }
    if !qp.ring_len.is_set() {
        choose_len(engine, qp);
    }
    let (tail, len) = (qp.tail.get(), qp.ring_len.get());
    let seq = engine.add(&qp.head, 1);
    let (lap, index) = place_of(seq, len);
    match engine.place(qp, index, true) {
        Some(kept) if seq.wrapping_sub(tail) < len => {
            kept.set(&Request { shape: Shape(request.shape.0 | lap), ..*request })
        }
        _ => qp.matching.set(matching::LOST),
    }
    if seq == qp.tail.get() {
        qp.oldest_ns.set(request.stamp_ns);
    }
    seq
}

/// Takes back the `len` requests from `first` on, which must be the newest.
#[inline(always)]
pub(super) fn withdraw<E: Engine>(engine: E, qp: &Qp, first: u64, len: u64) {
    if len > 0 && !engine.replace(&qp.head, first.wrapping_add(len), first) {
        qp.matching.set(matching::LOST);
    }
}

/// The request that a completion belongs to.
pub(super) struct Retired<'a> {
    pub request: &'a Kept,
    pub seq: u64,
    /// The stamp of the first of the unsignaled requests just before it; zero if there is none.
    pub run_ns: u64,
}

/// Marks the oldest request that `wr_id` can be the completion of as done, and retires what that allows.
///
/// If the completion `failed`, an unsignaled request can be the one. If it fits no signaled request and we `may_learn`
/// whether the QP signals them all, that can too.
#[inline(always)]
pub(super) fn retire<'a, E: Engine>(
    engine: E,
    qp: &Qp,
    wr_id: u64,
    failed: bool,
    may_learn: bool,
) -> Option<Retired<'a>> {
    let tail = qp.tail.get();
    let [found, run_ns, overtaken, unflagged] = engine.repeat(
        outstanding(qp, tail),
        [NONE, 0, 0, NONE],
        |step, [found, run_ns, overtaken, unflagged]| {
            let Some((kept, shape)) = written(engine, qp, tail + step) else {
                *overtaken = 1;
                return true;
            };
            let (fits, expected) = (kept.wr_id.get() == wr_id, expects_completion(qp, shape));
            if shape.has(Shape::DONE) {
                *run_ns = 0;
            } else if fits
                && (expected || failed)
                && engine.replace(&kept.shape, shape.0, shape.0 | Shape::DONE)
            {
                *found = tail + step;
                return false;
            } else if expected {
                (*run_ns, *overtaken) = (0, 1);
            } else if *run_ns == 0 {
                *run_ns = kept.stamp_ns.get();
                *unflagged = if fits && step == 0 { tail } else { NONE };
            }
            true
        },
    );
    let (found, run_ns) = match found {
        NONE if may_learn && unflagged != NONE => {
            qp.signaling.set(signaling::ALL);
            (unflagged, 0)
        }
        NONE => return None,
        _ => (found, run_ns),
    };
    if may_learn && run_ns != 0 {
        qp.signaling.set(signaling::FLAGGED);
    }
    let request = written(engine, qp, found)?.0;
    if overtaken != 0 {
        qp.disordered.set(1);
    }
    let tail = if qp.disordered.is_set() { end_of_done(engine, qp) } else { found + 1 };
    engine.raise(&qp.tail, tail);
    if tail != qp.head.get()
        && let Some((oldest, _)) = written(engine, qp, tail)
    {
        qp.oldest_ns.set(oldest.stamp_ns.get());
    }
    Some(Retired { request, seq: found, run_ns })
}

/// Whether a request with `wr_id` is outstanding.
#[inline(always)]
pub(super) fn holds<E: Engine>(engine: E, qp: &Qp, wr_id: u64) -> bool {
    let tail = qp.tail.get();
    let [found] = engine.repeat(outstanding(qp, tail), [0], |step, [found]| {
        let fits = |(kept, shape): (&Kept, Shape)| !shape.has(Shape::DONE) && kept.wr_id.get() == wr_id;
        *found = written(engine, qp, tail + step).is_some_and(fits).into();
        *found == 0
    });
    found != 0
}

#[inline(always)]
fn outstanding(qp: &Qp, tail: u64) -> u64 {
    qp.head.get().saturating_sub(tail).min(MAX_RING)
}

/// Where the tail can go when completions come out of order: past the last one before the first that is still due.
#[inline(always)]
fn end_of_done<E: Engine>(engine: E, qp: &Qp) -> u64 {
    let tail = qp.tail.get();
    let [end] = engine.repeat(outstanding(qp, tail), [tail], |step, [end]| {
        let Some((_, shape)) = written(engine, qp, tail + step) else { return false };
        if shape.has(Shape::DONE) {
            *end = tail + step + 1;
        }
        shape.has(Shape::DONE) || !expects_completion(qp, shape)
    });
    end
}

/// Whether a request of `shape` gets a completion when it succeeds.
#[inline(always)]
pub(super) fn expects_completion(qp: &Qp, shape: Shape) -> bool {
    shape.has(Shape::SIGNALED) || qp.signaling.get() == signaling::ALL
}
