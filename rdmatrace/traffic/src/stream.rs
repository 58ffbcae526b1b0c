//! The requests of one connection: which comes next, and which are still outstanding.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use crate::meter::Tally;
use crate::payload::{Layout, Pattern, WINDOWS};
use crate::peer::Connection;
use crate::verbs::{Device, Region, Request, Rights};
use crate::workload::{ATOMIC_BYTES, Dice, Draw, Op, Workload};

/// What all of a thread's streams have in common.
pub struct Script {
    pub workload: Workload,
    dice: Dice,
    layout: Layout,
    source: Region,
    /// Present under `--check`.
    pattern: Option<Pattern>,
}

impl Script {
    /// Registers the memory that payloads are sent from.
    pub fn new(device: &Arc<Device>, workload: &Workload) -> Result<Self> {
        let layout = Layout::new(workload);
        let mut source = Region::new(device, layout.pattern_bytes, Rights::None)?;
        let pattern = Pattern::new(workload);
        source.bytes(0..layout.pattern_bytes).copy_from_slice(pattern.bytes());
        let pattern = workload.check.then_some(pattern);
        Ok(Self { workload: workload.clone(), dice: Dice::new(workload), layout, source, pattern })
    }

    /// The slot of the request with this number, and the window that it sends or reads.
    #[inline]
    fn place(&self, number: u64, window_number: u64) -> (usize, usize) {
        if self.pattern.is_none() {
            return (0, 0);
        }
        (number as usize % self.layout.slots * self.layout.slot_bytes, (window_number % WINDOWS) as usize)
    }
}

/// A request that has not been retired.
#[derive(Clone, Copy)]
struct Pending {
    op: Op,
    bytes: u32,
    /// The bytes of all requests up to and including this one.
    running_bytes: u64,
    posted_ns: u64,
}

/// One connection's traffic. Requests are numbered from 0.
pub struct Stream {
    pub connection: Connection,
    /// Where reads and atomics land.
    sink: Option<Region>,
    pub rng: Rng,
    /// The high half of each `wr_id`. The low half is the request's number.
    tag: u64,
    /// Indexed by request number, modulo a power of two.
    pending: Box<[Pending]>,
    pub posted: u64,
    pub retired: u64,
    /// `posted`, as it was after the last signaled request.
    pub signaled: u64,
    /// Nothing is posted beyond this many, and the last of them is signaled.
    pub pause_at: u64,
    /// How many requests have used up a receive.
    pub arrivals: u64,
    /// What was written since somebody last took it.
    pub written_bytes: u64,
    posted_bytes: u64,
    retired_bytes: u64,
    atomics_posted: u64,
    atomics_retired: u64,
}

impl Stream {
    /// A stream that is paused at its start. `index` comes back from [`Stream::index_of`].
    pub fn new(
        device: &Arc<Device>,
        script: &Script,
        connection: Connection,
        index: usize,
        rng: Rng,
    ) -> Result<Self> {
        let Script { workload, layout, .. } = script;
        let sink = workload
            .uses(Op::fetches)
            .then(|| Region::new(device, layout.slots * layout.slot_bytes, Rights::None));
        let vacant = Pending { op: Op::Send, bytes: 0, running_bytes: 0, posted_ns: 0 };
        Ok(Self {
            connection,
            sink: sink.transpose()?,
            rng,
            tag: (index as u64) << 32,
            pending: vec![vacant; workload.depth.next_power_of_two() as usize].into(),
            posted: 0,
            retired: 0,
            signaled: 0,
            pause_at: 0,
            arrivals: 0,
            written_bytes: 0,
            posted_bytes: 0,
            retired_bytes: 0,
            atomics_posted: 0,
            atomics_retired: 0,
        })
    }

    /// Which stream a `wr_id` belongs to.
    #[inline]
    pub fn index_of(id: u64) -> usize {
        (id >> 32) as usize
    }

    /// How many requests the next list would have; 0 if the stream must wait.
    #[inline]
    pub fn next_list(&self, workload: &Workload) -> u64 {
        let wanted = u64::from(workload.list).min(self.pause_at - self.posted);
        let room = u64::from(workload.depth) - (self.posted - self.retired);
        if wanted <= room {
            wanted
        } else if self.signaled > self.retired {
            0
        } else {
            // No completion is coming to make room. A shorter list reaches the next signaled request.
            room
        }
    }

    /// Posts a list of `length`, and returns how many of them are signaled. Reads `clock_ns` only if any is.
    #[inline]
    pub fn post(&mut self, script: &Script, length: u64, clock_ns: impl FnOnce() -> u64) -> Result<u64> {
        let (workload, end) = (&script.workload, self.posted + length);
        let signal_every = u64::from(workload.signal_every);
        let posted_ns =
            if end - self.signaled >= signal_every || end == self.pause_at { clock_ns() } else { 0 };
        let (far, sink) = (self.connection.far.region, self.sink.as_ref().unwrap_or(&script.source));
        let mut signals = 0;
        let posted = self.connection.qp.post(
            self.posted..end,
            #[inline(always)]
            |number| {
                let Draw { op, bytes, pieces } = script.dice.roll(&mut self.rng);
                let (slot, window) = script.place(number, if op.arrives() { self.arrivals } else { number });
                let mut operand = number;
                let (local, remote_at) = match op {
                    Op::Send | Op::SendImm => (script.source.span(window, bytes), 0),
                    Op::Write | Op::WriteImm => {
                        self.written_bytes += u64::from(bytes);
                        (script.source.span(window, bytes), script.layout.writes_at + slot)
                    }
                    Op::Read => (sink.span(slot, bytes), Layout::READS_AT + window),
                    Op::CmpSwap | Op::FetchAdd => {
                        operand = self.atomics_posted;
                        self.atomics_posted += 1;
                        (sink.span(slot, bytes), Layout::ATOMIC_AT)
                    }
                };
                self.arrivals += u64::from(op.arrives());
                self.posted_bytes += u64::from(bytes);
                let mask = self.pending.len() - 1;
                self.pending[number as usize & mask] =
                    Pending { op, bytes, running_bytes: self.posted_bytes, posted_ns };
                let signaled = number + 1 - self.signaled == signal_every || number + 1 == self.pause_at;
                if signaled {
                    self.signaled = number + 1;
                    signals += 1;
                }
                let (id, inline) =
                    (self.tag | u64::from(number as u32), bytes <= workload.inline && !op.fetches());
                Request { id, op, local, pieces, remote: far.offset(remote_at), operand, signaled, inline }
            },
        );

        self.posted = end;
        posted.map(|()| signals).with_context(|| format!("QP {} refuses a request", self.connection.qp.num()))
    }

    /// Retires the requests up to the one with this `wr_id`, whose completion was polled at `now_ns`.
    #[inline]
    pub fn retire(&mut self, script: &Script, id: u64, now_ns: u64, tally: &mut Tally) -> Result<()> {
        let (number, last) = self.find(id)?;
        if let Some(pattern) = &script.pattern {
            for number in self.retired..=number {
                let qp = self.connection.qp.num();
                self.check(script, pattern, number)
                    .with_context(|| format!("request {number} of QP {qp}"))?;
            }
        }
        let elapsed_ns = now_ns - last.posted_ns;
        self.connection.qp.entry.latency.record(last.op, elapsed_ns);
        tally.add(number + 1 - self.retired, last.running_bytes - self.retired_bytes);
        tally.time(elapsed_ns);
        (self.retired, self.retired_bytes) = (number + 1, last.running_bytes);
        Ok(())
    }

    /// Names the outstanding request with this `wr_id`.
    pub fn describe(&self, id: u64) -> Result<String> {
        let (_, Pending { op, bytes, .. }) = self.find(id)?;
        Ok(format!("a {op} of {bytes} bytes on QP {}", self.connection.qp.num()))
    }

    #[inline]
    fn find(&self, id: u64) -> Result<(u64, Pending)> {
        let number = self.retired + u64::from((id as u32).wrapping_sub(self.retired as u32));
        ensure!(number < self.posted, "a completion names wr_id {id:#x}, which is not outstanding");
        Ok((number, self.pending(number)))
    }

    #[inline]
    fn pending(&self, number: u64) -> Pending {
        self.pending[number as usize & (self.pending.len() - 1)]
    }

    /// Checks what a request fetched, if anything.
    fn check(&mut self, script: &Script, pattern: &Pattern, number: u64) -> Result<()> {
        let Pending { op, bytes, .. } = self.pending(number);
        let Some(sink) = self.sink.as_mut().filter(|_| op.fetches()) else { return Ok(()) };
        let (slot, window) = script.place(number, number);
        let fetched = sink.bytes(slot..slot + bytes as usize);
        if op == Op::Read {
            return pattern.check(fetched, Some(window));
        }
        let (found, expected) = (<[u8; ATOMIC_BYTES as usize]>::try_from(&*fetched)?, self.atomics_retired);
        self.atomics_retired += 1;
        // Devices differ in the byte order of what an atomic returns.
        let is_right = found == expected.to_le_bytes() || found == expected.to_be_bytes();
        ensure!(is_right, "corrupt payload: a {op} found {}, not {expected}", u64::from_ne_bytes(found));
        fetched.fill(u8::MAX);
        Ok(())
    }
}
