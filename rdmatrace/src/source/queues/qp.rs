//! Follows one QP from reading to reading: what it posted, what it waits for, and how it failed.

use super::facts::{Device, QpFacts};
use super::provider::FoundQp;
use super::ring::{Advance, Cqe, Hint, OPEN_SHOWN, QpRings, Receives};
use super::tally::{FLUSHED, Tally};
use crate::model::EpCounter::*;
use crate::model::{Certainty, Counter, EpCounter, Failure, Known, QpType, Request, Status};
use crate::source::process::memory::Peek;

/// How long a queue must stand still before its open requests are read.
pub const STILL_NS: u64 = 50_000_000;

/// What its send CQ holds for a QP, and that the program has not polled for a while.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Backlog {
    /// The oldest completion, and how many later ones have its wr_id.
    pub oldest: Option<(Cqe, usize)>,
}

/// See the module.
pub struct Qp {
    /// None for one that is known only from the completions of its receives, as a DC target is.
    rings: Option<Box<dyn QpRings>>,
    /// Whether its indexes are those of a library that drives the card itself.
    pub is_ucx: bool,
    /// The addresses of the rings of its send CQ and its receive CQ.
    pub cqs: [Option<u64>; 2],
    facts: QpFacts,
    pub tally: Tally,
    /// Whether its next reading is only the base from which to count.
    lacks_base: bool,
    /// Whether a reading has shown that anything was ever posted to it.
    is_used: bool,
    latest: Option<(Advance, u64)>,
    /// When it was last seen to post, and to retire, a request.
    pub posted_ns: u64,
    retired_ns: u64,
    /// The receives posted and polled.
    receives: (Known, Option<u64>),
    window_max: u64,
    /// What its open requests were last read for: the times above, and its backlog.
    examined: Option<(u64, u64, Option<Backlog>)>,
    /// The exact number of its open requests, and whether one of them will give a completion.
    open: Option<(u64, bool)>,
    /// Its successful completions that were seen.
    successes: u64,
    /// Whether it has changed since [`Self::facts`].
    pub has_news: bool,
}

impl Qp {
    /// If it `is_new`, it counts from its creation; else from its first reading. It was found after `sought_ns`.
    pub fn new(found: FoundQp, device: Device, is_new: bool, sought_ns: u64) -> Self {
        let mut qp = Self::of_receives(device, found.qp_num, found.kind, found.cqs);
        qp.facts.read_ns = [sought_ns; 2];
        qp.is_ucx = found.rings.is_direct();
        (qp.rings, qp.facts.queues[2], qp.lacks_base) = (Some(found.rings), found.srq, !is_new);
        qp
    }

    /// One whose send queue is not known.
    pub fn of_receives(device: Device, qp_num: u32, kind: QpType, cqs: [Option<u64>; 2]) -> Self {
        Self {
            rings: None,
            is_ucx: false,
            cqs,
            facts: QpFacts { device, qp_num, kind, is_direct: true, ..QpFacts::default() },
            tally: Tally::new(kind == QpType::Ud),
            lacks_base: false,
            is_used: false,
            latest: None,
            posted_ns: 0,
            retired_ns: 0,
            receives: (Known::exactly(0), Some(0)),
            window_max: 0,
            examined: None,
            open: None,
            successes: 0,
            has_news: true,
        }
    }

    /// Whether the program writes its ring itself, with no verbs call.
    pub fn is_direct(&self) -> bool {
        self.rings.as_ref().is_none_or(|rings| rings.is_direct())
    }

    /// Whether its send queue is known.
    pub fn has_rings(&self) -> bool {
        self.rings.is_some()
    }

    /// Counts from its latest reading on.
    pub fn start_counting(&mut self) {
        self.tally = Tally::new(self.facts.kind == QpType::Ud);
        (self.receives, self.facts.queued_ns, self.has_news) = ((Known::exactly(0), Some(0)), 0, true);
    }

    /// Reads its indexes, and up to `allowance` blocks of new requests. Tells how many blocks were new; none once it is gone.
    pub fn advance(
        &mut self,
        memory: &dyn Peek,
        now_ns: u64,
        hint: Option<Hint>,
        allowance: u64,
    ) -> Option<u64> {
        let Some(rings) = &mut self.rings else { return Some(0) };
        let advance = rings.advance(memory, hint)?;
        let before = self.latest.replace((advance, now_ns));
        self.facts.read_ns[1] = now_ns;
        let has_posted = advance.blocks != 0 || advance.requests > Some(0) || !advance.is_whole;
        let has_received = advance.receives.is_some_and(|it| it.posted.value != 0 || it.polled > Some(0));
        self.is_used |= has_posted || has_received;
        self.window_max = self.window_max.max(advance.window.exact().unwrap_or(0));
        if has_posted || before.is_none() {
            (self.posted_ns, self.open) = (now_ns, None);
        }
        if before.is_none_or(|(before, _)| before.retired_mark != advance.retired_mark) || !advance.is_whole {
            (self.retired_ns, self.open, self.examined) = (now_ns, None, None);
            (self.facts.waiting, self.facts.open_requests) = (None, Vec::new());
        }
        let levels = |it: &Advance| (it.state, it.receives.map(|receives| receives.depth));
        self.has_news |= self.posted_ns.max(self.retired_ns) == now_ns
            || has_received
            || before.is_some_and(|(before, _)| levels(&before) != levels(&advance));
        if std::mem::take(&mut self.lacks_base) {
            return Some(0);
        }
        let wanted = advance.blocks.min(allowance);
        self.tally.posted(&advance, &if wanted == 0 { Vec::new() } else { rings.latest(memory, wanted) });
        if let Some(Receives { posted, polled, .. }) = advance.receives {
            self.receives =
                (self.receives.0 + posted, self.receives.1.zip(polled).map(|(sum, more)| sum + more));
        }
        // Unsignaled requests at the end of a burst stay in the window for ever, and long after the card has done them.
        if let Some((_, before_ns)) = before.filter(|_| has_posted) {
            self.facts.queued_ns =
                self.facts.queued_ns.saturating_add(advance.window.value * (now_ns - before_ns));
        }
        Some(advance.blocks)
    }

    /// Whether it is proven that none of its requests will give a completion.
    pub fn is_idle(&self) -> bool {
        let window = self.latest.and_then(|(advance, _)| advance.window.exact());
        self.facts.waiting.is_none() && (window == Some(0) || self.open.is_some_and(|(_, awaits)| !awaits))
    }

    /// Reads its open requests if it stands still. `backlog` is none where its send CQ is not known or is being polled.
    pub fn examine(&mut self, memory: &dyn Peek, now_ns: u64, backlog: Option<Backlog>) {
        let (Some(rings), Some((advance, _))) = (&self.rings, self.latest) else { return };
        let finished = backlog.and_then(|backlog| backlog.oldest).filter(|(cqe, _)| cqe.status == Status(0));
        let is_still = now_ns >= self.retired_ns + STILL_NS && advance.window != Known::exactly(0);
        let state = (self.posted_ns, self.retired_ns, backlog);
        if self.examined == Some(state) || (!is_still && finished.is_none() && self.facts.waiting.is_none()) {
            return;
        }
        let Some(open) = rings.open(memory) else { return };
        // A card that retires requests itself finishes the unsignaled ones too, so any that is left is waited for.
        let mut awaited =
            open.iter().map(|wqe| wqe.request).filter(|it| it.signaled || rings.is_retired_by_card());
        let waiting = match finished.filter(|_| rings.is_retired_by_card()) {
            Some((cqe, later)) => rings.request_of(memory, &cqe, later),
            None => awaited.next(),
        };
        let seen_ns = |request: &Request| {
            let known = self.facts.waiting.map(|(known, _)| known);
            known
                .filter(|known| Request { posted_ns: 0, ..*known } == *request)
                .map_or(now_ns, |known| known.posted_ns)
        };
        let is_done = backlog.map(|_| finished.is_some());
        self.facts.waiting =
            waiting.map(|request| (Request { posted_ns: seen_ns(&request), ..request }, is_done));
        let posted_ns = self.facts.waiting.map_or(now_ns, |(request, _)| request.posted_ns);
        let unpolled = waiting.filter(|_| finished.is_some() && rings.is_retired_by_card());
        let requests = unpolled.into_iter().chain(open.iter().map(|wqe| wqe.request));
        self.facts.open_requests =
            requests.take(OPEN_SHOWN).map(|request| Request { posted_ns, ..request }).collect();
        self.open = Some((open.len() as u64, waiting.is_some()));
        (self.examined, self.has_news) = (Some(state), true);
    }

    /// Takes in one of its completions that was not looked at before, in their order.
    pub fn note(&mut self, memory: &dyn Peek, now_ns: u64, cqe: &Cqe) {
        if cqe.status == Status(0) {
            self.successes += 1;
            // An error that this same reading has found is of an earlier QP with its number, or from before a reset.
            self.facts.error.take_if(|error| error.time_ns == now_ns && cqe.is_receive == error.receive);
        } else if cqe.status != FLUSHED
            && self.facts.error.is_none()
            && (self.is_used || self.facts.queues[2].is_some())
        {
            let rings = self.rings.as_ref().filter(|_| cqe.is_receive != Some(true));
            let request = rings.and_then(|rings| rings.request_of(memory, cqe, 0));
            self.facts.error = Some(Failure {
                time_ns: now_ns,
                found: true,
                status: cqe.status,
                vendor_error: cqe.vendor_error,
                wr_id: cqe.wr_id.or(request.and_then(|request| request.wr_id)),
                receive: cqe.is_receive.or(request.map(|_| false)),
                request: request.map(|request| Request { posted_ns: now_ns, ..request }),
                ambiguous: false,
                successes: self.successes,
            });
            self.has_news = true;
        }
    }

    /// What is known of it now. `cqs` has the address of each of its CQs that is read, with how well.
    ///
    /// One that `is_gone` may have done more since its latest reading.
    pub fn facts(&mut self, cqs: [Option<(u64, Certainty)>; 2], is_gone: bool) -> QpFacts {
        let mut counters = self.tally.counters(cqs.map(|cq| Some(cq?.1)));
        if let Some((advance, _)) = self.latest {
            let is_retired_early = self.rings.as_ref().is_some_and(|rings| rings.is_retired_by_card());
            let window = self.open.map_or(advance.window, |(open, _)| Known::exactly(open));
            let has_unpolled =
                is_retired_early && self.facts.waiting.is_some_and(|(_, is_done)| is_done == Some(true));
            counters.set(SendWindow, if has_unpolled { window + Known::at_least(1) } else { window });
            counters.set(SendWindowMax, Known::at_least(self.window_max.max(window.exact().unwrap_or(0))));
            if let Some(Receives { depth, .. }) = advance.receives {
                counters.set(PostRecv, self.receives.0);
                counters.set(RecvDepth, depth);
                // The provider's count takes in the receives that failed.
                let has_failed = self.facts.error.is_some() || counters.known(Flushes).value > 0;
                if let Some(polled) = self.receives.1.filter(|_| !has_failed) {
                    counters.set(RecvCompletions, Known { value: polled, ..self.receives.0 });
                }
            }
            self.facts.state = advance.state;
        }
        if is_gone {
            counters.doubt(&EpCounter::ALL[..=Posts.index()]);
        }
        self.has_news = false;
        let queues = [cqs[0].map(|cq| cq.0), cqs[1].map(|cq| cq.0), self.facts.queues[2]];
        QpFacts { counters, queues, is_gone, is_direct: self.is_direct(), ..self.facts.clone() }
    }
}
