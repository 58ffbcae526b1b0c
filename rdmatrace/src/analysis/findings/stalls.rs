//! Requests that do not complete.

use std::collections::BTreeMap;

use super::context::{Qp, RuleContext, needs_receive};
use super::describe::{self, duration};
use super::rnr_delay::RnrDelays;
use super::store::{FindingBuilder, FindingStore, Key, Kind};
use crate::model::*;

/// A QP is stalled when a signaled request has waited this long, and nothing has completed meanwhile.
pub const STALLED_NS: u64 = 2 * SECOND_NS;
/// The same for a request that was found in its queue, and so is older than we know.
pub const FOUND_STALLED_NS: u64 = SECOND_NS * 12 / 10;
/// A completion that has waited this long to be polled is worth a warning. Until then the program may be computing.
pub const UNPOLLED_NS: u64 = 10 * SECOND_NS;
/// A QP that sends this many packets a second is busy with a long message, and not stalled.
pub const MOVING_PACKETS_PER_S: u64 = 100;
/// A count of polls tells of the present only if it spans this long.
const POLL_SPAN_NS: u64 = SECOND_NS / 2;

/// One waiting request.
#[derive(Clone, Copy, Debug)]
struct Watch {
    /// When it was posted or, if that is later, when the request before it completed.
    since_ns: u64,
    /// How long it may wait.
    patience_ns: u64,
    /// Whether it was last said to wait only for the program.
    is_unpolled: bool,
    /// When a frame first showed it, and the polls of its CQ by then.
    seen_ns: u64,
    polls: Option<u64>,
    verdict: Option<Key>,
}

/// The QPs that wait.
#[derive(Clone, Debug, Default)]
pub struct Stalls {
    watches: BTreeMap<Id, Watch>,
}

fn send_cq<'a>(world: &'a World, ep: &Ep) -> Option<&'a EvdValues> {
    Some(&world.evds.get(&ep.send_cq?)?.counters)
}

fn polls(world: &World, ep: &Ep) -> Option<u64> {
    send_cq(world, ep)?.get(EvdCounter::Polls)
}

impl Stalls {
    pub fn step(&mut self, context: &RuleContext, store: &mut FindingStore, rnr_delay: &RnrDelays) {
        let now_ns = context.now_ns();
        for activity in &context.changed.activity {
            if activity.waiting.is_some() || !self.watches.is_empty() {
                self.follow(context, store, activity);
            }
        }
        self.watches.retain(|id, watch| {
            now_ns.saturating_sub(watch.since_ns) <= watch.patience_ns
                || watch.verdict.is_some_and(|key| store.is_folded(key))
                || context.qp(*id).is_some_and(|qp| watch.judge(context, store, qp, rnr_delay))
        });
    }

    /// Starts or ends the watch on a QP whose activity has changed.
    fn follow(&mut self, context: &RuleContext, store: &mut FindingStore, activity: &EpActivity) {
        let (completed, has_failed) = (activity.last_success_ns(), activity.first_error().is_some());
        let waiting = activity.waiting.filter(|_| !has_failed);
        let since_ns = waiting.map(|request| request.posted_ns.max(completed.unwrap_or(0)));
        let old = self.watches.get(&activity.id).copied();
        // A request that was waiting already, and is not watched, has had its last word.
        let is_settled =
            || context.previous.activity.get(&activity.id).is_some_and(|it| it.waiting == waiting);
        if old.map(|old| old.since_ns) == since_ns || (old.is_none() && is_settled()) {
            return;
        }
        let has_ended = context.world.eps.get(&activity.id).is_none_or(|ep| context.ended_ns(ep).is_some());
        match old.and_then(|old| Some((old.verdict?, old))) {
            // The error says more, and a program may reap its completions as late as it likes.
            Some((key, old)) if has_failed || (old.is_unpolled && !has_ended) => store.withdraw(key),
            Some((key, old))
                if completed > Some(old.since_ns) || (activity.latency.is_none() && !has_ended) =>
            {
                store.downgrade(key, Severity::Warning, "It has completed since.")
            }
            _ => {}
        }
        match since_ns.zip(context.world.eps.get(&activity.id)) {
            Some((since_ns, ep)) => {
                let watch = Watch {
                    since_ns,
                    patience_ns: if waiting.is_some_and(|request| request.found) {
                        FOUND_STALLED_NS
                    } else {
                        STALLED_NS
                    },
                    is_unpolled: false,
                    seen_ns: context.now_ns(),
                    polls: polls(context.world, ep),
                    verdict: None,
                };
                self.watches.insert(activity.id, watch);
            }
            None => _ = self.watches.remove(&activity.id),
        }
    }
}

impl Watch {
    /// Writes the finding of a QP whose request is old, and tells whether to go on watching it.
    fn judge(
        &mut self,
        context: &RuleContext,
        store: &mut FindingStore,
        qp: Qp,
        rnr_delay: &RnrDelays,
    ) -> bool {
        let (ep, ended_ns) = (qp.ep, context.ended_ns(qp.ep));
        let until_ns = ended_ns.unwrap_or(context.now_ns());
        let age_ns = until_ns.saturating_sub(self.since_ns);
        let is_explained = ep.send_cq.is_some_and(|cq| store.has(Kind::CqOverrun.on(cq)));
        let Some(request) = qp.activity.waiting.filter(|_| age_ns > self.patience_ns && !is_explained) else {
            return false;
        };
        // Teardown disturbs the evidence, so what was said before it stands.
        if ended_ns.is_some() && self.verdict.is_some() {
            return false;
        }
        let is_timely = until_ns.saturating_sub(self.seen_ns) >= POLL_SPAN_NS;
        let before = if is_timely { self.polls } else { polls(context.previous, ep) };
        let polls = gained(polls(context.world, ep), before);
        let is_armed = send_cq(context.world, ep)
            .is_some_and(|cq| cq.get(EvdCounter::Arms) > cq.get(EvdCounter::Events));
        let is_unpolled = qp.activity.waiting_is_done.unwrap_or(polls == Some(0) && !is_armed);
        self.is_unpolled = is_unpolled;
        let packets_per_s = qp.activity.packets.and_then(|packets| packets.tx_per_s);
        if packets_per_s >= Some(MOVING_PACKETS_PER_S) && !is_unpolled && self.verdict.is_none() {
            return ended_ns.is_none();
        }
        let stall = Stall {
            context,
            qp,
            peer: (!is_unpolled).then(|| context.peer(ep, until_ns)).flatten(),
            request,
            age_ns,
            is_unpolled,
        };
        let deaf = stall.peer.filter(|_| ep.kind != QpType::Uc).and_then(|peer| {
            describe::why_deaf(context, ep, peer, self.since_ns.saturating_add(self.patience_ns))
        });
        let is_rnr =
            !is_unpolled && deaf.is_none() && stall.may_be_rnr(rnr_delay.is_told_to_wait(context, ep));
        let key = if is_rnr { Kind::ReceiverNotReady } else { Kind::Stalled }.on(ep.id).about("stall");
        self.verdict.replace(key).filter(|old| *old != key).into_iter().for_each(|old| store.withdraw(old));
        store.write(context.world, key, self.since_ns.saturating_add(self.patience_ns), || {
            (if is_rnr { stall.not_ready() } else { stall.other(deaf) })
                .with("age", duration(until_ns.saturating_sub(request.posted_ns)))
                .with("cq_polled", polls.map(|polls| polls > 0))
                .with(
                    "unpolled",
                    send_cq(context.world, ep).and_then(|cq| cq.known(EvdCounter::Unpolled).best()),
                )
                .with("cq_armed", is_armed.then_some(true))
                .with("psns_move", packets_per_s.map(|rate| rate > 0))
                .with("send_window", qp.counter(EpCounter::SendWindow))
                .with_request(Some(request))
                .with_peer(ep)
        });
        ended_ns.is_none()
    }
}

/// A stalled request, with all that bears on it.
struct Stall<'a> {
    context: &'a RuleContext<'a>,
    qp: Qp<'a>,
    peer: Option<Qp<'a>>,
    request: Request,
    age_ns: u64,
    is_unpolled: bool,
}

impl Stall<'_> {
    fn peer_is_empty(&self) -> bool {
        self.peer.and_then(|peer| self.context.free_receives(peer)) == Some(0)
    }

    fn may_be_rnr(&self, is_told_to_wait: bool) -> bool {
        let settings = &self.qp.ep.settings;
        // A card may take four times the timeout, and Soft-RoCE takes a retry_cnt of 7 as endless.
        let patience = settings.ack_timeout_ns().zip(settings.retry_cnt.filter(|count| *count < 7));
        let is_answered =
            patience.is_some_and(|(timeout_ns, count)| self.age_ns > 4 * timeout_ns * u64::from(count + 1));
        needs_receive(self.request.opcode)
            && self.qp.ep.kind == QpType::Rc
            && (self.peer_is_empty() || is_told_to_wait || is_answered)
    }

    fn opening(&self) -> String {
        let (request, peer) = (describe::request(Some(self.request)), describe::peer(self.qp.ep));
        format!("A {request} for {peer} has had no completion for {}", self.age())
    }

    fn age(&self) -> String {
        format!("{}{}", if self.request.found { "at least " } else { "" }, duration(self.age_ns))
    }

    fn unpolled(&self) -> FindingBuilder {
        let is_stopped = self.context.world.process_of(self.qp.ep.id).is_some_and(|process| process.stopped);
        let why = if is_stopped { "the process is stopped" } else { "the program does not poll its CQ" };
        let summary = match self.qp.activity.waiting_is_done {
            Some(_) => format!(
                "A {} has completed, and has waited for {} to be polled: {why}.",
                describe::request(Some(self.request)),
                self.age()
            ),
            None => format!("{}, because {why}.", self.opening()),
        };
        let advice = "If the job is stuck, find what the polling thread is doing (gdb, py-spy): a lock, a GPU call or a \
                      blocked read. A program that computes between a post and its poll can ignore this.";
        let is_grave = is_stopped || self.age_ns > UNPOLLED_NS;
        FindingBuilder::new(summary, advice).severity(if is_grave {
            Severity::Warning
        } else {
            Severity::Info
        })
    }

    fn not_ready(&self) -> FindingBuilder {
        let likely = if self.peer_is_empty() { "" } else { "likely " };
        let process = self.peer.and_then(|peer| self.context.world.process_of(peer.ep.id));
        let stopped = if process.is_some_and(|process| process.stopped) { "is stopped, and so " } else { "" };
        FindingBuilder::new(
            format!("{}: {likely}the peer {stopped}has no receive posted, and this QP keeps retrying.", self.opening()),
            "Find why the peer does not post receives: it may be stuck, or repost only after it has sent. With rnr_retry 7 \
             the wait never ends in an error.",
        )
        .proven(self.peer_is_empty())
        .with_rnr(self.qp, self.peer)
    }

    fn other(&self, deaf: Option<String>) -> FindingBuilder {
        let (opening, settings) = (self.opening(), &self.qp.ep.settings);
        if self.is_unpolled {
            return self.unpolled();
        }
        let down = self.context.port_of(self.qp.ep).filter(|port| port.state.is_some() && !port.is_active());
        let seen = deaf.or(down.map(|_| "the local port is down".to_owned()));
        // Only a reliable request waits for its peer.
        if matches!(self.qp.ep.kind, QpType::Ud | QpType::Uc) {
            let cause = seen
                .as_deref()
                .unwrap_or("it needs no answer, so likely the local card or its link is held up");
            return FindingBuilder::new(
                format!("{opening}: {cause}."),
                "Look for pauses and errors in the port's counters, and read dmesg.",
            )
            .proven(seen.is_some());
        }
        let cause = seen.as_deref().unwrap_or(match needs_receive(self.request.opcode) {
            true => "likely the peer does not answer, or has no receive posted",
            false => "likely the peer does not answer",
        });
        let patience = match (settings.timeout, settings.ack_timeout_ns().zip(settings.retry_cnt)) {
            (Some(0), _) => {
                " With timeout 0 this QP waits for ever: 14 to 20 would give an error.".to_owned()
            }
            (_, Some((timeout_ns, count))) => {
                format!(
                    " This QP tries for {} or more before it gives an error.",
                    duration(timeout_ns * (u64::from(count) + 1))
                )
            }
            _ => String::new(),
        };
        let advice =
            format!("Check that the peer is alive and its QP in RTR or RTS, then the path to it.{patience}");
        FindingBuilder::new(format!("{opening}: {cause}."), advice)
            .proven(seen.is_some())
            .with("timeout", settings.timeout)
            .with("retry_cnt", settings.retry_cnt)
    }
}
