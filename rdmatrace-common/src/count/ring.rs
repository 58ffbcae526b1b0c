//! The ring of a QP's outstanding requests, which timing, windows and findings all rest on.
//!
//! A request goes in before the provider sees it, because another thread may poll its completion at once.

use core::hint::cold_path;

use super::{Engine, obscured};
use crate::request::{Request, WrBits, WrSlot};
use crate::tables::{CHUNK_REQUESTS, Chunk, MAX_RING, Qp, RING_BUDGET, matching, signaling};

const NONE: u64 = u64::MAX;
const MARK: u64 = WrBits::LAP | WrBits::PRESENT;

/// The bits of a request's shape which say that it is there, and has the sequence number `seq`.
#[inline(always)]
fn mark(seq: u64) -> u64 {
    (seq / CHUNK_REQUESTS) << 52 | WrBits::PRESENT
}

/// Whether a place that holds `shape` has the request `seq`, rather than one of an earlier lap.
#[inline(always)]
pub fn is_written(shape: WrBits, seq: u64) -> bool {
    shape.0 & MARK == mark(seq)
}

/// The number of the piece that has request `seq`, in a ring of `ring_len`.
#[inline(always)]
pub fn piece_of(seq: u64, ring_len: u64) -> u64 {
    (seq & ring_len.wrapping_sub(1)) / CHUNK_REQUESTS
}

/// Calls `release` with the number of each piece that the tail of `qp` leaves as it goes `from` one request `to` another.
#[inline(always)]
pub fn each_piece_left<E: Engine>(engine: E, qp: &Qp, from: u64, to: u64, release: impl Fn(u64)) {
    let (first, len) = (from / CHUNK_REQUESTS, qp.ring_len.get());
    // In a ring that is nearly full, the head is about to come round to those pieces.
    if qp.head.get().wrapping_sub(from) <= len / 2 && len > 2 * CHUNK_REQUESTS {
        engine.repeat(
            (to / CHUNK_REQUESTS).saturating_sub(first).min(MAX_RING / CHUNK_REQUESTS),
            [],
            move |step, []| {
                release(piece_of((first + step) * CHUNK_REQUESTS, len));
                true
            },
        );
    }
}

/// The capacity of the ring of `qp`; zero if requests are no longer kept.
#[inline(always)]
fn capacity(qp: &Qp) -> u64 {
    if qp.matching.get() == matching::LOST { 0 } else { qp.ring_len.get() }
}

/// The bits of which a request to `qp` has one if it gets a completion when it succeeds.
#[inline(always)]
pub(super) fn signaled(qp: &Qp) -> u64 {
    if qp.signaling.get() == signaling::ALL { WrBits::PRESENT } else { WrBits::SIGNALED }
}

/// One QP's ring, with a stretch of it at hand. Finding the rest takes a look-up for each request.
#[derive(Clone, Copy)]
pub(super) struct Ring<'a, E> {
    engine: E,
    qp: &'a Qp,
    /// The piece that has the `near_len` requests from `start` on.
    near: Option<&'a Chunk>,
    start: u64,
    near_len: u64,
}

/// The request that a completion belongs to.
pub(super) struct Retired {
    /// Of that request, whose place may be filled again at once.
    pub stamp_ns: u64,
    pub shape: WrBits,
    /// If it is timed, the stamp of the first of the unsignaled requests just before it; else zero.
    pub run_ns: u64,
}

impl<'a, E: Engine> Ring<'a, E> {
    /// The ring of `qp`, with up to `most` requests from `start` on at hand.
    #[inline(always)]
    fn at(engine: E, qp: &'a Qp, start: u64, most: u64, make: bool) -> Self {
        let near = engine.chunk(qp, piece_of(start, qp.ring_len.get()), make && most != 0);
        Self { engine, qp, near, start, near_len: most.min(CHUNK_REQUESTS - start % CHUNK_REQUESTS) }
    }

    /// The ring of `qp`, from its oldest request on.
    #[inline(always)]
    pub fn of(engine: E, qp: &'a Qp) -> Self {
        Self::at(engine, qp, qp.tail.get(), CHUNK_REQUESTS, false)
    }

    /// The ring of `qp`, from its next request on. It gets its size now if it has none.
    #[inline(always)]
    pub fn to_fill(engine: E, qp: &'a Qp) -> Self {
        if !qp.ring_len.is_set() {
            cold_path();
            // A provider may take twice what it reports, and the list that it refuses passes through the ring too.
            let len = match qp.max_send_wr.get() {
                0 => MAX_RING,
                limit => (limit.min(MAX_RING) * 4).next_power_of_two().clamp(CHUNK_REQUESTS, MAX_RING),
            };
            if engine.replace(&qp.ring_len, 0, len) {
                engine.add_shared(&engine.shared().ring_requests, len);
            }
        }
        let (tail, head, len) = (qp.tail.get(), qp.head.get(), capacity(qp));
        // An empty ring starts over, so that a shallow queue stays in a few cache lines.
        if E::ALONE && head == tail && len != 0 {
            let start = (head.wrapping_sub(1) | (len - 1) | (CHUNK_REQUESTS - 1)).wrapping_add(1);
            qp.tail.set(start);
            qp.head.set(start);
            return Self { engine, qp, near: engine.chunk(qp, 0, true), start, near_len: CHUNK_REQUESTS };
        }
        Self::at(engine, qp, head, len.saturating_sub(head.wrapping_sub(tail)), true)
    }

    /// The place of request `seq`, and its [`mark`]. If it is to be filled, it must be free, and gets memory.
    #[inline(always)]
    fn place(self, seq: u64, to_fill: bool) -> Option<(&'a WrSlot, u64)> {
        if seq.wrapping_sub(self.start) < self.near_len {
            return Some((self.near?.place(obscured(seq)), mark(self.start)));
        }
        cold_path();
        let len = capacity(self.qp);
        if to_fill && seq.wrapping_sub(self.qp.tail.get()) >= len {
            return None;
        }
        Some((self.engine.chunk(self.qp, piece_of(seq, len), to_fill)?.place(obscured(seq)), mark(seq)))
    }

    /// The request `seq`, unless the thread that took that number has not written it yet.
    #[inline(always)]
    pub fn written(self, seq: u64) -> Option<(&'a WrSlot, WrBits)> {
        let (kept, mark) = self.place(seq, false)?;
        let shape = kept.shape.get();
        (shape & MARK == mark).then_some((kept, WrBits(shape)))
    }

    /// Appends `request`, and returns its sequence number.
    #[inline(always)]
    pub fn push(self, request: &Request) -> u64 {
        let seq = self.engine.add(&self.qp.head, 1);
        match self.place(seq, true) {
            Some((kept, mark)) => kept.set(&Request { shape: WrBits(request.shape.0 | mark), ..*request }),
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
        self.qp.head.get().saturating_sub(self.start).min(capacity(self.qp)).min(MAX_RING)
    }

    /// Does what [`Self::retire`] does, where that is simple: `wr_id` is that of the oldest signaled request, which
    /// is at hand. Otherwise it changes nothing.
    #[inline(always)]
    pub fn retire_next(self, wr_id: u64) -> Option<Retired> {
        let (Self { engine, qp, start, .. }, near) = (self, self.near?);
        let (len, signaled) = (qp.head.get().saturating_sub(start).min(self.near_len), signaled(qp));
        let is_silent = move |seq: u64| {
            near.place(obscured(seq)).shape.get() & (MARK | signaled) == mark(start) & !signaled
        };
        let mut found = start;
        if is_silent(start) {
            [found] = engine.repeat(len, [start], move |_, [seq]| {
                *seq += 1;
                is_silent(*seq)
            });
            if qp.signaling.get() != signaling::FLAGGED {
                return None;
            }
        }
        let kept = near.place(obscured(found));
        let (shape, stamp_ns) = (kept.shape.get(), kept.stamp_ns.get());
        let fits =
            found - start < len && shape & (MARK | WrBits::DONE) == mark(start) && kept.wr_id.get() == wr_id;
        (fits && engine.replace(&kept.shape, shape, shape | WrBits::DONE))
            .then(|| self.advance(found, start, WrBits(shape), stamp_ns))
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
        inspect: impl FnOnce(&WrSlot, u64),
    ) -> Option<Retired> {
        let (Self { engine, qp, start: tail, .. }, signaled) = (self, signaled(self.qp));
        let candidate = if failed { WrBits::PRESENT } else { signaled };
        // `run` is the first of the unsignaled requests since the last signaled one.
        let [mut found, mut run] =
            engine.repeat(self.outstanding(), [NONE, tail], move |step, [found, run]| {
                let seq = self.start + step;
                let Some((kept, shape)) = self.written(seq) else {
                    *run = seq + 1;
                    return true;
                };
                if !shape.has(candidate) {
                    return true;
                }
                if !shape.has(WrBits::DONE)
                    && kept.wr_id.get() == wr_id
                    && engine.replace(&kept.shape, shape.0, shape.0 | WrBits::DONE)
                {
                    *found = seq;
                    return false;
                }
                if shape.has(signaled) {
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
        } else if may_learn && found != tail {
            if self.written(tail).is_none_or(|(oldest, _)| oldest.wr_id.get() == wr_id) {
                qp.signaling.set(signaling::GUESSED);
            } else if run != found {
                qp.signaling.set(signaling::FLAGGED);
            }
        }
        let (request, shape) = self.written(found)?;
        inspect(request, found);
        Some(self.advance(found, run, shape, request.stamp_ns.get()))
    }

    /// Moves the tail as far as it can go, now that the request `found` and the unsignaled ones from `run` on are done.
    #[inline(always)]
    fn advance(self, found: u64, run: u64, shape: WrBits, stamp_ns: u64) -> Retired {
        let Self { engine, qp, start: tail, .. } = self;
        let run_ns = match run != found && stamp_ns & 1 == 0 {
            true => self.written(run).map_or(0, |(first, _)| first.stamp_ns.get()),
            false => 0,
        };
        if run != tail {
            qp.disordered.set(1);
        }
        let tail = if qp.disordered.is_set() {
            engine.cold(move || Self::of(engine, qp).end_of_done()).max(if run == tail {
                found + 1
            } else {
                0
            })
        } else {
            found + 1
        };
        self.drop_before(tail);
        Retired { stamp_ns, shape, run_ns }
    }

    /// Makes request `tail` the oldest.
    #[inline(always)]
    pub fn drop_before(self, tail: u64) {
        let Self { engine, qp, start, .. } = self;
        if (tail ^ start) >= CHUNK_REQUESTS && engine.shared().ring_requests.get() > RING_BUDGET {
            engine.cold(move || engine.release_chunks(qp, start, tail));
        }
        engine.raise(&qp.tail, tail);
        if tail != qp.head.get()
            && let Some((oldest, _)) = self.written(tail)
        {
            qp.oldest_ns.set(oldest.stamp_ns.get());
        }
    }

    /// Whether a request with `wr_id` is outstanding.
    #[inline(always)]
    pub fn holds(self, wr_id: u64) -> bool {
        let [found] = self.engine.repeat(self.outstanding(), [0], move |step, [found]| {
            let fits =
                |(kept, shape): (&WrSlot, WrBits)| !shape.has(WrBits::DONE) && kept.wr_id.get() == wr_id;
            *found = self.written(self.start + step).is_some_and(fits).into();
            *found == 0
        });
        found != 0
    }

    /// Where the tail can go when completions come out of order: past the last one before the first that is still due.
    #[inline(always)]
    fn end_of_done(self) -> u64 {
        let [end] = self.engine.repeat(self.outstanding(), [self.start], move |step, [end]| {
            let Some((_, shape)) = self.written(self.start + step) else { return false };
            if shape.has(WrBits::DONE) {
                *end = self.start + step + 1;
            }
            shape.has(WrBits::DONE) || !shape.has(signaled(self.qp))
        });
        end
    }
}
