//! The requests of one connection: what each is, and what its completion means.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use crate::clock::{Pace, Stamper};
use crate::meter::Tally;
use crate::payload::{Layout, Pattern, WINDOWS};
use crate::peer::Connection;
use crate::queue::{Pending, Queue};
use crate::verbs::{Device, Region, Remote, Request, Rights};
use crate::workload::{ATOMIC_BYTES, Dice, Draw, Op, Workload};

/// What all of a thread's streams have in common.
pub struct Script {
    pub workload: Workload,
    dice: Dice,
    /// What all requests are, if they differ in nothing but their number.
    constant: Option<Draw>,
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
        let dice = Dice::new(workload);
        let constant = dice.constant().filter(|draw| !workload.check && !draw.op.is_atomic());
        Ok(Self { workload: workload.clone(), dice, constant, layout, source, pattern })
    }

    /// The request for `draw`, unsignaled and without an id, which uses `slot` and `window`.
    #[inline(always)]
    fn request<'a>(
        &'a self,
        Draw { op, bytes, pieces }: Draw,
        (slot, window): (usize, usize),
        sink: &'a Region,
        far: Remote,
    ) -> Request<'a> {
        let (local, remote_at) = match op {
            Op::Send | Op::SendImm => (self.source.span(window, bytes), 0),
            Op::Write | Op::WriteImm => (self.source.span(window, bytes), self.layout.writes_at + slot),
            Op::Read => (sink.span(slot, bytes), Layout::READS_AT + window),
            Op::CmpSwap | Op::FetchAdd => (sink.span(slot, bytes), Layout::ATOMIC_AT),
        };
        let inline = bytes <= self.workload.inline && !op.fetches();
        Request {
            id: 0,
            op,
            local,
            pieces,
            remote: far.offset(remote_at),
            operand: 0,
            signaled: false,
            inline,
        }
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

/// One connection's traffic. Requests are numbered from 0.
pub struct Stream {
    pub connection: Connection,
    /// Where reads and atomics land.
    sink: Option<Region>,
    pub rng: Rng,
    /// The high half of each `wr_id`. The low half is the request's number.
    tag: u64,
    pub queue: Queue,
    /// How many requests have used up a receive.
    pub arrivals: u64,
    /// Under `--check`, what was written since somebody last took it.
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
        Ok(Self {
            connection,
            sink: sink.transpose()?,
            rng,
            tag: (index as u64) << 32,
            queue: Queue::new(workload),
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

    /// Posts up to `most` lists, while there is room and `pace` admits them. Returns how many, and how many of their
    /// requests are signaled.
    #[inline]
    pub fn post(
        &mut self,
        script: &Script,
        most: u32,
        stamper: &mut Stamper,
        pace: &mut Option<Pace>,
    ) -> Result<(u32, u64)> {
        let (far, sink) = (self.connection.far.region, self.sink.as_ref().unwrap_or(&script.source));
        let (qp, queue, tag) = (&mut self.connection.qp, &mut self.queue, self.tag);
        let (id, signals) = (|number| tag | u64::from(number as u32), qp.entry.counters.post_signaled);
        let model = script.constant.map(|draw| (draw, script.request(draw, (0, 0), sink, far)));
        let mut lists = 0;
        while lists < most
            && let Some((numbers, posted_ns)) = queue.admit(&script.workload, stamper, pace)
        {
            let end = numbers.end;
            let posted = if let Some((Draw { op, bytes, .. }, model)) = &model {
                let (op, bytes) = (*op, *bytes);
                self.arrivals += u64::from(op.arrives()) * (end - numbers.start);
                qp.post_alike(numbers, model, id, || {
                    let number = queue.signal_before(end)?;
                    let running_bytes = (number + 1) * u64::from(bytes);
                    *queue.pending(number) = Pending { op, bytes, running_bytes, posted_ns };
                    Some(number)
                })
            } else {
                qp.post(
                    numbers,
                    #[inline(always)]
                    |number| {
                        let draw @ Draw { op, bytes, .. } = script.dice.roll(&mut self.rng);
                        let place = script.place(number, if op.arrives() { self.arrivals } else { number });
                        let operand = if op.is_atomic() { self.atomics_posted } else { number };
                        self.atomics_posted += u64::from(op.is_atomic());
                        self.written_bytes +=
                            u64::from(bytes) * u64::from(matches!(op, Op::Write | Op::WriteImm));
                        self.arrivals += u64::from(op.arrives());
                        self.posted_bytes += u64::from(bytes);
                        *queue.pending(number) =
                            Pending { op, bytes, running_bytes: self.posted_bytes, posted_ns };
                        let signaled = queue.signal_before(number + 1).is_some();
                        Request {
                            id: id(number),
                            operand,
                            signaled,
                            ..script.request(draw, place, sink, far)
                        }
                    },
                )
            };
            posted.with_context(|| format!("QP {} refuses a request", qp.num()))?;
            lists += 1;
        }
        Ok((lists, qp.entry.counters.post_signaled - signals))
    }

    /// Retires the requests up to the one with this `wr_id`, whose completion was polled at `now_ns`.
    #[inline]
    pub fn retire(
        &mut self,
        script: &Script,
        id: u64,
        now_ns: impl Fn() -> u64,
        tally: &mut Tally,
    ) -> Result<()> {
        let (number, last) = self.queue.find(id)?;
        if last.posted_ns != 0 {
            let elapsed_ns = now_ns() - last.posted_ns;
            self.connection.qp.entry.latency.record(last.op, elapsed_ns);
            tally.time(elapsed_ns);
        }
        if let Some(pattern) = &script.pattern {
            for number in self.queue.retired..=number {
                let qp = self.connection.qp.num();
                self.check(script, pattern, number)
                    .with_context(|| format!("request {number} of QP {qp}"))?;
            }
        }
        tally.add(number + 1 - self.queue.retired, last.running_bytes - self.retired_bytes);
        (self.queue.retired, self.retired_bytes) = (number + 1, last.running_bytes);
        Ok(())
    }

    /// Names the outstanding request with this `wr_id`.
    pub fn describe(&mut self, script: &Script, id: u64) -> Result<String> {
        let (op, bytes) = match script.constant {
            Some(draw) => (draw.op, draw.bytes),
            None => self.queue.find(id).map(|(_, pending)| (pending.op, pending.bytes))?,
        };
        Ok(format!("a {op} of {bytes} bytes on QP {}", self.connection.qp.num()))
    }

    /// Checks what a request fetched, if anything.
    fn check(&mut self, script: &Script, pattern: &Pattern, number: u64) -> Result<()> {
        let Pending { op, bytes, .. } = *self.queue.pending(number);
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
