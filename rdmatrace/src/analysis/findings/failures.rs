//! Gives each failed QP one finding, and none to a QP that only went down with its peer or its CQ.

use std::collections::{BTreeMap, BTreeSet};

use super::completions::{Case, is_refusal, ran_out_of_retries};
use super::context::{Qp, RuleContext};
use super::describe::{self, hex};
use super::store::{FindingBuilder, FindingStore, Key, Kind};
use super::{STALLED_NS, memory};
use crate::model::*;

/// A flush is judged after this long, when the call or the disconnect that caused it must have been seen.
pub const SETTLE_NS: u64 = 200_000_000;

/// The QPs that have failed, or may have.
#[derive(Clone, Debug, Default)]
pub struct Failures {
    /// Those to judge, and from when.
    due: BTreeMap<Id, u64>,
    /// The kernel's first asynchronous error on each.
    alarms: BTreeMap<Id, (u64, AsyncEvent)>,
    verdicts: BTreeMap<Id, Key>,
}

/// What is known against a QP.
enum Verdict<'a> {
    Innocent,
    /// Not before this moment.
    Later(u64),
    Failed(Case<'a>),
    /// It is in the error state, and no completion says why.
    Down {
        time_ns: u64,
        alarm: Option<AsyncEvent>,
    },
}

impl Failures {
    pub fn step(&mut self, context: &RuleContext, store: &mut FindingStore) {
        for id in &context.changed.forgotten {
            self.due.remove(id);
            self.alarms.remove(id);
            self.verdicts.remove(id);
        }
        let mut news = BTreeSet::new();
        for Event { time_ns, subject, what } in context.events {
            let (EventKind::AsyncError { event }, Some(id)) = (what, subject.object) else { continue };
            if *event != AsyncEvent::PathMigErr && context.world.eps.contains_key(&id) {
                self.alarms.entry(id).or_insert((*time_ns, *event));
                news.insert(id);
            } else if let Some((kind, note)) = of_queue_or_device(*event) {
                let note = || note(context, id).with("event", event).of(subject.clone());
                store.write(context.world, kind.on(id), *time_ns, note);
            }
        }
        let firsts =
            |activity: &EpActivity| activity.trouble.as_ref().map(|it| (it.first_error, it.first_flush));
        for activity in context.changed.activity.iter().filter(|activity| activity.trouble.is_some()) {
            if firsts(activity) != context.previous.activity.get(&activity.id).and_then(|it| firsts(it)) {
                news.insert(activity.id);
            }
        }
        let is_open = |ep: &Ep| ep.state == QpState::Err && ep.closed_ns.is_none();
        news.extend(context.changed.eps.iter().filter(|ep| is_open(ep)).map(|ep| ep.id));
        news.extend(
            self.due.extract_if(.., |_, at| *at <= context.now_ns() || context.is_last).map(|(id, _)| id),
        );

        for qp in news.iter().filter_map(|id| context.qp(*id)) {
            let peer = self.judge(context, store, qp);
            // What was said of the other end was said without this evidence.
            if let Some(peer) =
                peer.filter(|it| self.verdicts.contains_key(&it.ep.id) && !news.contains(&it.ep.id))
            {
                self.judge(context, store, peer);
            }
        }
    }

    /// Writes or withdraws the finding of `qp`, and returns its peer.
    fn judge<'a>(
        &mut self,
        context: &'a RuleContext,
        store: &mut FindingStore,
        qp: Qp<'a>,
    ) -> Option<Qp<'a>> {
        let id = qp.ep.id;
        let find_peer =
            || context.peer(qp.ep, qp.first_error().map_or(context.now_ns(), |error| error.time_ns));
        // Retries run out on thousands of QPs at once, and the peer then matters only to the few that are listed.
        let peer =
            qp.first_error().is_none_or(|error| !ran_out_of_retries(error.status)).then(find_peer).flatten();
        let key = match self.verdict(context, store, qp, peer) {
            Verdict::Innocent => None,
            Verdict::Later(time_ns) => {
                self.due.insert(id, time_ns);
                None
            }
            Verdict::Failed(case) => {
                let key = case.kind().on(id);
                store.write(context.world, key, case.error.time_ns, || {
                    Case { peer: find_peer(), ..case }.note()
                });
                Some(key)
            }
            Verdict::Down { time_ns, alarm } => {
                let is_access = alarm == Some(AsyncEvent::QpAccessErr);
                let key = if is_access { Kind::RemoteAccess } else { Kind::QpFailed }.on(id);
                store.write(context.world, key, time_ns, || down(context, qp, alarm));
                Some(key)
            }
        };
        let old = match key {
            Some(key) => self.verdicts.insert(id, key),
            // The program may have reset the QP since. That does not undo the failure.
            None if qp.ep.reset_ns.is_some() => None,
            None => self.verdicts.remove(&id),
        };
        old.filter(|old| Some(*old) != key).into_iter().for_each(|old| store.withdraw(old));
        peer
    }

    fn verdict<'a>(
        &self,
        context: &'a RuleContext,
        store: &FindingStore,
        qp: Qp<'a>,
        peer: Option<Qp<'a>>,
    ) -> Verdict<'a> {
        let ep = qp.ep;
        // A sender whose request is refused learns more of it than the responder does.
        let is_refused = |peer: Qp| {
            peer.ep.id != ep.id && peer.first_error().is_some_and(|error| is_refusal(error.status))
        };
        if let Some(error) = qp.first_error() {
            let is_echo =
                error.request.is_none() && !is_refusal(error.status) && peer.is_some_and(is_refused);
            return if is_echo {
                Verdict::Innocent
            } else {
                Verdict::Failed(Case { context, qp, peer, error })
            };
        }
        let is_overrun = |cq: Option<Id>| cq.is_some_and(|cq| store.has(Kind::CqOverrun.on(cq)));
        if peer.is_some_and(is_refused) || is_overrun(ep.send_cq) || is_overrun(ep.recv_cq) {
            return Verdict::Innocent;
        }
        let alarm = self.alarms.get(&ep.id);
        let flushed_ns = qp.trouble().and_then(|trouble| trouble.first_flush).map(|flush| flush.time_ns);
        let Some(time_ns) = alarm.map(|(time_ns, _)| *time_ns).or(flushed_ns).or(ep.state_ns) else {
            return Verdict::Innocent;
        };
        // Going back to INIT forgets the moment of the close.
        let was_asked = ep.closed_ns.map_or(ep.reset_ns >= Some(time_ns), |closed_ns| closed_ns <= time_ns);
        let is_state_only = alarm.is_none() && flushed_ns.is_none();
        let due_ns = time_ns.saturating_add(if is_state_only {
            context.next_listing_ns(STALLED_NS)
        } else {
            SETTLE_NS
        });
        if is_state_only {
            // Where we may have missed the call, only a QP that stays in the error state is worth a word.
            let is_left =
                ep.state == QpState::Err && context.ended_ns(ep).is_none_or(|ended_ns| ended_ns > due_ns);
            let may_be_disconnected = !qp.is_whole() && ep.settings.address.is_some();
            let is_users = context.world.process_of(ep.id).is_some_and(|process| process.pid.is_some());
            if !is_left || may_be_disconnected || !is_users || ep.unconfirmed {
                return Verdict::Innocent;
            }
        }
        match was_asked {
            true => Verdict::Innocent,
            false if context.now_ns() < due_ns && (is_state_only || !context.is_last) => {
                Verdict::Later(due_ns)
            }
            false => Verdict::Down { time_ns, alarm: alarm.map(|(_, event)| *event) },
        }
    }
}

fn down(context: &RuleContext, qp: Qp, alarm: Option<AsyncEvent>) -> FindingBuilder {
    let (peer, flush) = (describe::peer(qp.ep), qp.trouble().and_then(|trouble| trouble.first_flush));
    let at_peer = "Trace the peer: its first error names the request.";
    let note = match (alarm, flush) {
        (Some(AsyncEvent::QpAccessErr), _) => FindingBuilder::new(
            format!("This QP refused a request of {peer} for its rkey, range or access right, and has stopped."),
            format!("{at_peer} {}", memory::STALE_KEY_ADVICE),
        ),
        (Some(AsyncEvent::QpReqErr), _) => FindingBuilder::new(
            format!("This QP refused a request of {peer} as invalid, and has stopped."),
            format!("{at_peer} Check this QP's qp_access_flags and max_dest_rd_atomic, and that the path MTUs agree."),
        ),
        (Some(event), _) => FindingBuilder::new(
            format!("The device stopped this QP with {event}, and no completion says why."),
            "Read the kernel's log (dmesg) for the driver's report.",
        )
        .proven(false),
        (None, Some(flush)) => FindingBuilder::new(
            format!(
                "Requests were flushed with {}, although we saw neither an error nor a close: likely this QP \
                 refused a request of {peer}, or failed before we attached.",
                flush.status
            ),
            format!("A flush is never the cause. {at_peer} If it has none, check the lkey of the first request flushed here."),
        )
        .proven(false)
        .with("wr_id", flush.wr_id.map(hex))
        .with_request(flush.request),
        (None, None) => FindingBuilder::new(
            "This QP stays in the error state, and we saw no call that put it there. We cannot tell why.",
            format!("Launch the program under rdmatrace, with `--`, to catch the first error. If it is the target of {peer}, trace that end."),
        )
        .proven(false)
        .severity(if qp.is_whole() && context.engine.sees_calls() { Severity::Error } else { Severity::Warning }),
    };
    note.with("event", alarm).with("flushes", qp.counter(EpCounter::Flushes)).with_peer(qp.ep)
}

type Describe = fn(&RuleContext, Id) -> FindingBuilder;

/// The finding for an asynchronous error that is not a listed QP's.
fn of_queue_or_device(event: AsyncEvent) -> Option<(Kind, Describe)> {
    const READ_THE_LOG: &str =
        "Read the kernel's log (dmesg) for the driver's report, then restart the program.";
    Some(match event {
        AsyncEvent::CqErr => (Kind::CqOverrun, overrun),
        AsyncEvent::DeviceFatal => (Kind::LinkDown, |_, _| {
            FindingBuilder::new(
                "The device had a fatal error or was reset, which ends every QP on it.",
                READ_THE_LOG,
            )
        }),
        AsyncEvent::SrqErr => (Kind::QpFailed, |_, _| {
            FindingBuilder::new(
                "A shared receive queue failed, which stops every QP that uses it.",
                READ_THE_LOG,
            )
        }),
        AsyncEvent::QpFatal | AsyncEvent::QpReqErr | AsyncEvent::QpAccessErr => (Kind::QpFailed, |_, _| {
            FindingBuilder::new(
                "The device stopped a QP that we had not listed yet.",
                "Trace the peer: its first error names the request.",
            )
            .proven(false)
        }),
        _ => return None,
    })
}

fn overrun(context: &RuleContext, cq: Id) -> FindingBuilder {
    let evd = context.world.evds.get(&cq);
    let (mut qps, mut depths) = (0, Some(0_u64));
    for ep in context.world.eps.values().filter(|ep| ep.send_cq == Some(cq) || ep.recv_cq == Some(cq)) {
        if ep.life.destroyed_ns.is_none_or(|destroyed_ns| destroyed_ns >= context.previous.time_ns) {
            let fed = |its: Option<Id>, depth: u32| u64::from(if its == Some(cq) { depth } else { 0 });
            let depth = ep.limits.map(|it| fed(ep.send_cq, it.max_send_wr) + fed(ep.recv_cq, it.max_recv_wr));
            (qps, depths) = (qps + 1, depths.zip(depth).map(|(sum, depth)| sum + depth));
        }
    }
    let (size, depths) = (evd.and_then(|evd| evd.size), depths.filter(|_| qps > 0));
    let summary = match (size, depths) {
        (Some(size), Some(depths)) => {
            format!(
                "A CQ of {size} entries overflowed and lost completions: the queues that feed it hold {depths} requests."
            )
        }
        _ => "A CQ overflowed and lost completions. We did not see its size, or those of its QPs.".to_owned(),
    };
    let advice = "Give the CQ as many entries as all the send and receive queues that complete on it, or signal \
                  fewer requests. The CQ and its QPs must be created anew.";
    FindingBuilder::new(summary, advice)
        .with("cq", evd.map(|evd| evd.number))
        .with("cq_size", size)
        .with("qps", (qps > 0).then_some(qps))
        .with("queue_depths", depths)
}
