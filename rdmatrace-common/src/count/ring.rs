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

/// One QP's ring, with what is read of it only once in a call.
#[derive(Clone, Copy)]
pub(super) struct Ring<'a, E> {
    engine: E,
    qp: &'a Qp,
    /// Zero if requests are no longer kept.
    len: u64,
    tail: u64,
    /// A request that has any of these bits gets a completion when it succeeds.
    signaled: u64,
}

/// The request that a completion belongs to.
pub(super) struct Retired {
    /// Of that request, whose place may be filled again at once.
    pub stamp_ns: u64,
    pub shape: Shape,
    /// The stamp of the first of the unsignaled requests just before it; zero if there is none.
    pub run_ns: u64,
}

impl<'a, E: Engine> Ring<'a, E> {
    /// The ring of `qp`.
    #[inline(always)]
    pub fn of(engine: E, qp: &'a Qp) -> Self {
        let len = if qp.matching.get() == matching::LOST { 0 } else { qp.ring_len.get() };
        let signaled = if qp.signaling.get() == signaling::ALL { Shape::PRESENT } else { Shape::SIGNALED };
        Self { engine, qp, len, tail: qp.tail.get(), signaled }
    }

    /// The same, which gets its size now if it has none.
    #[inline(always)]
    pub fn to_fill(engine: E, qp: &'a Qp) -> Self {
        if !qp.ring_len.is_set() {
            // A provider may take twice what it reports, and the list that it refuses passes through the ring too.
            let wanted = match qp.max_send_wr.get() {
                0 => DEFAULT_RING,
                limit => (limit.min(MAX_RING) * 4).next_power_of_two(),
            };
            let promised = &engine.shared().ring_requests;
            let len = if promised.get() < RING_BUDGET {
                wanted.clamp(CHUNK_REQUESTS, MAX_RING)
            } else {
                CHUNK_REQUESTS
            };
            if engine.replace(&qp.ring_len, 0, len) {
                engine.add_shared(promised, len);
            }
        }
        // An empty ring starts over, so that a shallow queue stays in a few cache lines.
        let head = qp.head.get();
        if E::ALONE && head == qp.tail.get() {
            let start = head.wrapping_sub(1) | qp.ring_len.get().wrapping_sub(1);
            qp.tail.set(start.wrapping_add(1));
            qp.head.set(start.wrapping_add(1));
        }
        Self::of(engine, qp)
    }

    /// Whether a request of `shape` gets a completion when it succeeds.
    #[inline(always)]
    pub fn expects_completion(self, shape: Shape) -> bool {
        shape.has(self.signaled)
    }

    /// The request `seq`, unless the thread that took that number has not written it yet.
    #[inline(always)]
    pub fn written(self, seq: u64) -> Option<(&'a Kept, Shape)> {
        let (lap, index) = place_of(seq, self.len);
        let kept = self.engine.place(self.qp, index, false)?;
        let shape = kept.shape.get();
        (shape & (Shape::LAP | Shape::PRESENT) == lap | Shape::PRESENT).then_some((kept, Shape(shape)))
    }

    /// Appends `request`, and returns its sequence number.
    #[inline(always)]
    pub fn push(self, request: &Request) -> u64 {
        let seq = self.engine.add(&self.qp.head, 1);
        let (lap, index) = place_of(seq, self.len);
        // The tail may have moved on since it was read.
        let has_room =
            seq.wrapping_sub(self.tail) < self.len || seq.wrapping_sub(self.qp.tail.get()) < self.len;
        match if has_room { self.engine.place(self.qp, index, true) } else { None } {
            Some(kept) => kept.set(&Request { shape: Shape(request.shape.0 | lap), ..*request }),
            None => self.qp.matching.set(matching::LOST),
        }
        seq
    }

    /// The requests from `first` on, stamped `stamp_ns`, have been appended.
    #[inline(always)]
    pub fn pushed(self, first: u64, stamp_ns: u64) {
        if first == self.qp.tail.get() {
            self.qp.oldest_ns.set(stamp_ns);
        }
    }

    /// Takes back the `len` requests from `first` on, which must be the newest.
    #[inline(always)]
    pub fn withdraw(self, first: u64, len: u64) {
        if len > 0 && !self.engine.replace(&self.qp.head, first.wrapping_add(len), first) {
            self.qp.matching.set(matching::LOST);
        }
    }

    /// The number of requests in it.
    #[inline(always)]
    fn outstanding(self) -> u64 {
        self.qp.head.get().saturating_sub(self.tail).min(self.len).min(MAX_RING)
    }

    /// Marks the oldest request that `wr_id` can be the completion of as done, and retires what that allows.
    ///
    /// If the completion `failed`, an unsignaled request can be the one. If it fits no signaled request and we
    /// `may_learn` whether the QP signals them all, the oldest can too. `inspect` gets the request and its number
    /// before it is retired.
    #[inline(always)]
    pub fn retire(
        self,
        wr_id: u64,
        failed: bool,
        may_learn: bool,
        inspect: impl FnOnce(&Kept, u64),
    ) -> Option<Retired> {
        let Self { engine, qp, tail, .. } = self;
        let candidate = if failed { Shape::PRESENT } else { self.signaled };
        // `run` is the first of the unsignaled requests since the last signaled one.
        let [mut found, mut run] =
            engine.repeat(self.outstanding(), [NONE, tail], move |step, [found, run]| {
                let seq = tail + step;
                let Some((kept, shape)) = self.written(seq) else {
                    *run = seq + 1;
                    return true;
                };
                if !shape.has(candidate) {
                    return true;
                }
                if !shape.has(Shape::DONE)
                    && kept.wr_id.get() == wr_id
                    && engine.replace(&kept.shape, shape.0, shape.0 | Shape::DONE)
                {
                    *found = seq;
                    return false;
                }
                if self.expects_completion(shape) {
                    *run = seq + 1;
                }
                true
            });
        if found == NONE {
            if !may_learn || self.outstanding() == 0 || self.written(tail)?.0.wr_id.get() != wr_id {
                return None;
            }
            qp.signaling.set(signaling::ALL);
            (found, run) = (tail, tail);
        } else if may_learn && run != found {
            qp.signaling.set(signaling::FLAGGED);
        }
        let (request, shape) = self.written(found)?;
        let stamp_ns = request.stamp_ns.get();
        inspect(request, found);
        let run_ns =
            if run == found { 0 } else { self.written(run).map_or(0, |(first, _)| first.stamp_ns.get()) };
        if run != tail {
            qp.disordered.set(1);
        }
        let tail = if qp.disordered.is_set() {
            Self::of(engine, qp).end_of_done().max(if run == tail { found + 1 } else { 0 })
        } else {
            found + 1
        };
        engine.raise(&qp.tail, tail);
        if tail != qp.head.get()
            && let Some((oldest, _)) = self.written(tail)
        {
            qp.oldest_ns.set(oldest.stamp_ns.get());
        }
        Some(Retired { stamp_ns, shape, run_ns })
    }

    /// Whether a request with `wr_id` is outstanding.
    #[inline(always)]
    pub fn holds(self, wr_id: u64) -> bool {
        let [found] = self.engine.repeat(self.outstanding(), [0], move |step, [found]| {
            let fits = |(kept, shape): (&Kept, Shape)| !shape.has(Shape::DONE) && kept.wr_id.get() == wr_id;
            *found = self.written(self.tail + step).is_some_and(fits).into();
            *found == 0
        });
        found != 0
    }

    /// Where the tail can go when completions come out of order: past the last one before the first that is still due.
    #[inline(always)]
    fn end_of_done(self) -> u64 {
        let [end] = self.engine.repeat(self.outstanding(), [self.tail], move |step, [end]| {
            let Some((_, shape)) = self.written(self.tail + step) else { return false };
            if shape.has(Shape::DONE) {
                *end = self.tail + step + 1;
            }
            shape.has(Shape::DONE) || !self.expects_completion(shape)
        });
        end
    }
}
