//! Joins what the queues hold with the listed objects.
//!
//! The calls that were counted have the first word, because they are exact. The queues speak for the rest: for QPs whose
//! calls nobody sees, and for what was in flight before the first call. Their word is kept apart and laid over the draft
//! at each frame, so that neither source reads back what the other wrote.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::model::EpCounter::{Posts, RecvDepth, SendWindow, SendWindowMax};
use crate::model::*;
use crate::source::draft::{Draft, edit};
use crate::source::queues::Reading;
use crate::source::queues::facts::{CqFacts, ProcessFacts, QpFacts};
use crate::source::targets::Targets;

/// The latest word of the queues.
pub struct Queues {
    /// Whether another source lists the objects of the verbs, a moment after they are made.
    are_calls_seen: bool,
    eps: BTreeMap<Id, QpFacts>,
    evds: BTreeMap<Id, CqFacts>,
    /// By process, the queues that wait one frame for that source to list them.
    unlisted: HashMap<Id, (Vec<QpFacts>, Vec<CqFacts>)>,
    /// The requests that each QP's queue had taken a frame ago, all of whose calls must have returned by now.
    audited: Vec<(Id, u64)>,
    /// Why the queues of each process cannot be read, and which processes are being searched.
    failures: BTreeMap<Id, (Option<String>, bool)>,
    has_baseline: bool,
}

/// `request`, with its time counted from the start.
fn dated(draft: &Draft, request: Request) -> Request {
    Request { posted_ns: draft.moment(request.posted_ns), ..request }
}

/// Whether what was `read` from a queue is to replace what was `counted` while its calls were seen. So no total falls.
fn tells_more(read: Known, counted: Known) -> bool {
    counted.exact().is_none() && read.value >= counted.value
}

/// What a QP did, by the `calls` that were counted and by the `facts` of its queues.
fn joined(ep: &Ep, calls: &EpActivity, facts: &QpFacts) -> EpActivity {
    let mut activity = calls.clone();
    let is_untold = |counter: EpCounter| calls.counters.known(counter) == Known::UNKNOWN;
    for (counter, known) in facts.counters.iter() {
        let is_level = matches!(counter, SendWindow | SendWindowMax | RecvDepth);
        if (is_level && is_untold(counter))
            || (!ep.visible && tells_more(known, calls.counters.known(counter)))
        {
            activity.counters.set(counter, known);
        }
    }
    if let (None, true, Some((request, _))) = (calls.waiting, is_untold(SendWindow), facts.waiting) {
        (activity.waiting, activity.oldest_ns) = (Some(request), Some(request.posted_ns));
    }
    activity.waiting_is_done = activity.waiting.and(facts.waiting).and_then(|(_, is_done)| is_done);
    activity.open_requests.clone_from(&facts.open_requests);
    activity.queued_ns = activity.latency.is_none().then_some(facts.queued_ns);
    // The queue knows which request failed, where the calls began too late to tell.
    let error = facts.error.filter(|_| !ep.visible || ep.life.created_ns.is_none());
    match (calls.first_error(), error) {
        (None, Some(_)) => activity.trouble.get_or_insert_default().first_error = error,
        (Some(polled), Some(found))
            if (polled.ambiguous || polled.request.is_none()) && polled.status == found.status =>
        {
            activity.trouble.get_or_insert_default().first_error =
                Some(Failure { time_ns: polled.time_ns.min(found.time_ns), ..found });
        }
        _ => {}
    }
    activity
}

/// Puts the last `facts` of the EP `id` into the draft, where they outlast its listing.
fn keep_last_word(draft: &mut Draft, id: Id, facts: &QpFacts) -> Option<()> {
    let (ep, activity) = (draft.world.eps.get(&id)?, draft.world.activity.get_mut(&id)?);
    if !ep.visible || ep.life.created_ns.is_none() {
        *activity = Arc::new(joined(ep, activity, facts));
    }
    Some(())
}

/// The counters of a CQ, by the `calls` that were counted and by the `facts` of its ring.
fn joined_cq(calls: &Evd, facts: &CqFacts) -> Evd {
    let mut counters = calls.counters;
    let is_better = |counter, known| facts.is_direct || tells_more(known, calls.counters.known(counter));
    for (counter, known) in facts.counters.iter().filter(|(counter, _)| *counter != EvdCounter::CmEvents) {
        if counter == EvdCounter::Unpolled
            || (is_better(counter, known) && counter.index() < EvdCounter::Arms.index())
        {
            counters.set(counter, known);
        }
    }
    Evd { counters, ..calls.clone() }
}

impl Queues {
    /// Before the first reading.
    pub fn new(are_calls_seen: bool) -> Self {
        let (eps, evds, unlisted, audited, failures) = Default::default();
        Self { are_calls_seen, eps, evds, unlisted, audited, failures, has_baseline: false }
    }

    /// Takes in `reading`, which was made before the calls were last counted.
    pub fn frame(&mut self, draft: &mut Draft, targets: &mut Targets, reading: Reading) {
        self.audit(draft);
        for (process, facts) in reading {
            if draft.world.processes.contains_key(&process) {
                self.take_in(draft, targets, process, facts);
            }
        }
        self.has_baseline = true;
        let is_latest = |id: &Id| {
            let ep = draft.world.eps.get(id);
            ep.and_then(|ep| draft.ep(ep.ia, ep.qp_num)).is_some_and(|latest| latest.id == *id)
        };
        let replaced: Vec<(Id, QpFacts)> = self.eps.extract_if(.., |id, _| !is_latest(id)).collect();
        for (id, mut facts) in replaced {
            facts.counters.doubt(EpCounter::ALL);
            keep_last_word(draft, id, &facts);
        }
        self.evds.retain(|id, _| draft.world.evds.contains_key(id));
        self.note_gaps(draft);
    }

    /// Where a queue has taken more requests than were counted, calls were missed.
    fn audit(&mut self, draft: &mut Draft) {
        for (id, posted) in std::mem::take(&mut self.audited) {
            let counted = draft.world.activity.get(&id).and_then(|activity| activity.counters.get(Posts));
            let (Some(ep), Some(pid)) =
                (draft.world.eps.get(&id), draft.world.process_of(id).and_then(|it| it.pid))
            else {
                continue;
            };
            // The queue of a destroyed QP may already have been its successor's.
            if ep.visible
                && ep.life.destroyed_ns.is_none()
                && counted.is_some_and(|counted| counted < posted)
                && !draft.world.health.has(GapKind::PostsUnseen, Some(pid))
            {
                let detail = format!(
                    "the queue of QP {} in process {pid} has taken more requests than we saw posted",
                    ep.qp_num
                );
                draft.miss(GapKind::PostsUnseen, Some(pid), detail);
            }
        }
    }

    fn take_in(&mut self, draft: &mut Draft, targets: &mut Targets, process: Id, facts: ProcessFacts) {
        let was_searching = self.failures.remove(&process).is_some_and(|(_, is_searching)| is_searching);
        if facts.failure.is_some() || facts.is_searching {
            self.failures.insert(process, (facts.failure, facts.is_searching));
        }
        for (device, provider) in facts.devices.into_iter().filter(|_| !self.are_calls_seen) {
            let is_new = draft.listed_ia(process, &device).is_none();
            let id = draft.ia(process, &device);
            if let Some(ia) =
                draft.world.ias.get_mut(&id).filter(|ia| ia.provider.is_none()).map(Arc::make_mut)
            {
                ia.provider = Some(provider);
                ia.late |= !self.has_baseline || was_searching;
            }
            if is_new {
                targets.survey(draft, process);
            }
        }
        // What is there at the first reading, or is found by the first search, has no call to wait for.
        let may_wait = self.are_calls_seen && self.has_baseline && !was_searching;
        let (mut qps, mut cqs) = self.unlisted.remove(&process).unwrap_or_default();
        let (waited_qps, waited_cqs) = (qps.len(), cqs.len());
        cqs.extend(facts.cqs);
        qps.extend(facts.qps);
        let mut unlisted = (Vec::new(), Vec::new());
        for (place, cq) in cqs.into_iter().enumerate() {
            unlisted.1.extend(self.take_cq(draft, process, cq, may_wait && place >= waited_cqs));
        }
        for srq in facts.srqs {
            let ia = draft.ia(process, &srq.device);
            let listed = draft.live_handle(process, srq.address);
            let id = listed
                .or_else(|| (srq.depth.is_some() && !may_wait).then(|| draft.add_srq(ia, srq.address, None)));
            if let Some(listed) = id.and_then(|id| edit(&mut draft.world.srqs, id)) {
                listed.counters.set(SrqCounter::SrqDepth, srq.depth.unwrap_or(Known::exactly(0)));
            }
        }
        for (place, qp) in qps.into_iter().enumerate() {
            unlisted.0.extend(self.take_qp(draft, process, qp, may_wait && place >= waited_qps));
        }
        if unlisted != Default::default() {
            self.unlisted.insert(process, unlisted);
        }
    }

    /// Gives `facts` back if its CQ `may_wait` to be listed by another source.
    fn take_cq(&mut self, draft: &mut Draft, process: Id, facts: CqFacts, may_wait: bool) -> Option<CqFacts> {
        let id = match draft.live_handle(process, facts.address) {
            Some(id) => id,
            None if facts.is_gone
                || (self.are_calls_seen
                    && !facts.is_direct
                    && !may_wait
                    && self.has_baseline
                    && draft.handle(process, facts.address).is_some()) =>
            {
                return None;
            }
            None if may_wait && !facts.is_direct => return Some(facts),
            None => {
                let ia = draft.ia(process, &facts.device);
                draft.add_evd(ia, facts.address, Some(facts.entries - 1), None)
            }
        };
        if !facts.is_gone {
            self.evds.insert(id, facts);
        } else if self.evds.remove(&id).is_some() {
            let evd = edit(&mut draft.world.evds, id)?;
            *evd = joined_cq(evd, &facts);
            self.end(draft, process, id, facts.is_direct);
        }
        None
    }

    /// Marks a queue that has gone as destroyed, unless its process took it along or the call that did it is seen.
    fn end(&self, draft: &mut Draft, process: Id, id: Id, is_direct: bool) {
        let is_alive = draft.world.processes.get(&process).is_some_and(|process| process.exited_ns.is_none());
        if is_alive && (is_direct || !self.are_calls_seen) {
            draft.end(draft.now(), id);
        }
    }

    /// Gives `facts` back if its QP `may_wait` to be listed by another source.
    fn take_qp(
        &mut self,
        draft: &mut Draft,
        process: Id,
        mut facts: QpFacts,
        may_wait: bool,
    ) -> Option<QpFacts> {
        let ia = draft.ia(process, &facts.device);
        let listed = draft.ep(ia, facts.qp_num).map(|ep| (ep.id, ep.life.destroyed_ns.is_some()));
        // UCX makes QPs as it needs them, and nothing leads to a new one until a search passes it.
        if facts.is_direct && listed.is_none_or(|(id, _)| !self.eps.contains_key(&id)) {
            edit(&mut draft.world.ias, ia)?.doubt_totals();
        }
        let id = match listed {
            Some((id, _)) if facts.is_gone && self.eps.contains_key(&id) => id,
            Some((id, false)) if !facts.is_gone => id,
            // The reading is older than the call that destroyed it.
            Some(_) if self.are_calls_seen && !facts.is_direct => return None,
            _ if facts.is_gone && self.are_calls_seen && !facts.is_direct => return None,
            _ if may_wait && !facts.is_direct => return Some(facts),
            _ => draft.add_unseen_ep(Ep { ia, qp_num: facts.qp_num, kind: facts.kind, ..Ep::default() }),
        };
        let created_ns =
            draft.world.eps.get(&id)?.life.created_ns.filter(|_| self.are_calls_seen && !facts.is_direct);
        match facts.read_ns.map(|read_ns| created_ns > Some(draft.moment(read_ns))) {
            [false, _] => {}
            _ if !draft
                .world
                .eps
                .values()
                .any(|ep| (ep.ia, ep.qp_num) == (ia, facts.qp_num) && ep.id != id) => {}
            [_, true] => return None,
            // Its counts and its error may be those of an earlier QP.
            [true, false] => {
                let is_level = |counter: &&EpCounter| matches!(counter, SendWindow | RecvDepth);
                let counts = EpCounter::ALL.iter().filter(|counter| !is_level(counter));
                counts.for_each(|counter| facts.counters.set(*counter, Known::UNKNOWN));
                facts.error = None;
            }
        }
        facts.waiting = facts.waiting.map(|(request, is_done)| (dated(draft, request), is_done));
        facts.open_requests.iter_mut().for_each(|request| *request = dated(draft, *request));
        facts.error = facts.error.map(|error| Failure {
            time_ns: draft.moment(error.time_ns),
            request: error.request.map(|it| dated(draft, it)),
            ..error
        });
        self.describe(draft, process, id, &facts);
        if !facts.is_gone {
            self.audited.extend(
                Some(facts.counters.known(Posts))
                    .filter(|posted| self.are_calls_seen && posted.certainty != Certainty::Estimated)
                    .map(|posted| (id, posted.value)),
            );
            self.eps.insert(id, facts);
            return None;
        }
        self.eps.remove(&id);
        keep_last_word(draft, id, &facts);
        self.end(draft, process, id, facts.is_direct);
        None
    }

    /// Tells the EP `id` what `facts` say that it is, and how it has fared.
    fn describe(&self, draft: &mut Draft, process: Id, id: Id, facts: &QpFacts) -> Option<()> {
        let (before, now_ns) = (self.eps.get(&id), draft.now());
        let [send_cq, recv_cq, srq] = facts.queues.map(|address| draft.handle(process, address?));
        let known = draft.world.eps.get(&id)?;
        let mut ep = Ep {
            queues_read: true,
            unconfirmed: false,
            visible: known.visible && !facts.is_direct,
            ..Ep::clone(known)
        };
        (ep.send_cq, ep.recv_cq, ep.srq) = (ep.send_cq.or(send_cq), ep.recv_cq.or(recv_cq), ep.srq.or(srq));
        if ep.kind == QpType::Unknown || facts.is_direct {
            ep.kind = facts.kind;
        }
        let is_asked = !ep.visible
            && facts.state != QpState::Unknown
            && before.is_none_or(|before| before.state != facts.state);
        if is_asked {
            ep.closed_ns =
                matches!(facts.state, QpState::Err | QpState::Reset).then(|| ep.closed_ns.unwrap_or(now_ns));
        }
        let is_state_news = is_asked && (before.is_some() || ep.state == QpState::Unknown);
        let error = facts.error.filter(|_| {
            before.is_none_or(|before| before.error.is_none())
                && (!ep.visible || ep.life.created_ns.is_none())
        });
        let is_reliable = ep.kind == QpType::Rc;
        if ep != **known {
            if !ep.visible && known.visible {
                draft.unsee(id);
            }
            draft.world.eps.insert(id, Arc::new(ep));
        }
        if is_state_news {
            draft.set_state(now_ns, id, facts.state, before.is_some());
        }
        if let Some(error) =
            error.filter(|_| draft.world.activity.get(&id).is_some_and(|it| it.first_error().is_none()))
        {
            draft.event(error.time_ns, id, EventKind::CompletionError { status: error.status });
            if is_reliable {
                draft.set_state(error.time_ns, id, QpState::Err, false);
            }
        }
        Some(())
    }

    fn note_gaps(&mut self, draft: &mut Draft) {
        let World { processes, health, .. } = &mut draft.world;
        health.withdraw(GapKind::Searching);
        self.failures.retain(|process, (failure, is_searching)| {
            let Some(pid) = processes.get(process).and_then(|process| process.pid) else { return false };
            if *is_searching {
                health.note_of(
                    GapKind::Searching,
                    Some(pid),
                    format!("the memory of process {pid} is still being searched for its queues"),
                );
            }
            if let Some(failure) = failure {
                health.note_of(GapKind::QueuesUnread, Some(pid), format!("process {pid} {failure}"));
            }
            *is_searching
        });
        health.complete &= self.are_calls_seen;
    }

    /// Lays the word of the queues over `world`.
    pub fn overlay(&self, world: &mut World) {
        for (id, facts) in &self.eps {
            if let (Some(ep), Some(activity)) = (world.eps.get(id), world.activity.get_mut(id)) {
                *activity = Arc::new(joined(ep, activity, facts));
            }
        }
        for (id, facts) in &self.evds {
            if let Some(evd) = world.evds.get_mut(id) {
                *evd = Arc::new(joined_cq(evd, facts));
            }
        }
    }
}
