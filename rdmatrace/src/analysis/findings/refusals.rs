//! Posts that the provider refused. mlx5 gives one errno for three causes, so the request and the limits decide.

use std::collections::BTreeMap;

use super::STALLED_NS;
use super::context::{Qp, RuleContext};
use super::describe;
use super::failures::SETTLE_NS;
use super::store::{FindingBuilder, FindingStore, Kind};
use crate::model::*;

/// A send queue that has taken nothing since it refused a post.
#[derive(Clone, Copy, Debug)]
struct Blocked {
    posts: Option<u64>,
    since_ns: u64,
    /// Whether it has taken posts after an earlier refusal.
    has_retried: bool,
}

/// The QPs that are blocked.
#[derive(Clone, Debug, Default)]
pub struct Refusals(BTreeMap<Id, Blocked>);

fn kind(ep: &Ep, refusal: &Refusal) -> Kind {
    let Refusal { errno, request, depth, batch, .. } = *refusal;
    let (is_recv, is_no_room) =
        (request.opcode == Opcode::Recv, matches!(errno.0, libc::ENOMEM | libc::ENOSPC));
    match ep.limits {
        Some(limits) if request.inline && request.length > limits.max_inline_bytes => Kind::InlineTooLong,
        Some(limits) if request.sges > max_sges(limits, request) => Kind::TooManySges,
        // A queue that holds nothing is not full.
        None if depth == Some(0) && batch <= 1 && request.inline => Kind::InlineTooLong,
        None if depth == Some(0) && batch <= 1 && request.sges > 1 => Kind::TooManySges,
        _ if is_no_room && !is_recv => Kind::SendQueueFull,
        _ => Kind::CallFailed,
    }
}

fn max_sges(limits: QpLimits, request: Request) -> u32 {
    if request.opcode == Opcode::Recv { limits.max_recv_sge } else { limits.max_send_sge }
}

impl Refusals {
    pub fn step(&mut self, context: &RuleContext, store: &mut FindingStore) {
        for activity in &context.changed.activity {
            let Some(trouble) = activity.trouble.as_deref().filter(|it| it.last_refusal.is_some()) else {
                continue;
            };
            let Some(qp) = context.world.eps.get(&activity.id).map(|ep| Qp { ep, activity }) else {
                continue;
            };
            // A QP that has failed or was closed refuses everything.
            let stopped_ns =
                qp.first_error().or(trouble.first_flush).map(|it| it.time_ns).or(qp.ep.closed_ns);
            let refusals = [trouble.first_refusal, trouble.last_refusal].into_iter().flatten();
            let (posts, mut blocked_ns) = (activity.counters.posts().exact(), None);
            let has_moved = || {
                context
                    .previous
                    .activity
                    .get(&activity.id)
                    .is_none_or(|it| it.counters.posts().exact() != posts)
            };
            for refusal in refusals.filter(|it| stopped_ns.is_none_or(|ns| it.request.posted_ns < ns)) {
                let (kind, time_ns) = (kind(qp.ep, &refusal), refusal.request.posted_ns);
                let is_full = matches!(kind, Kind::SendQueueFull | Kind::CallFailed)
                    && matches!(refusal.errno.0, libc::ENOMEM | libc::ENOSPC);
                let key = kind.on(activity.id).about("post");
                match (is_full, refusal.accepted_since > 0) {
                    (true, true) if store.has(key) && (kind == Kind::CallFailed || has_moved()) => {
                        store.withdraw(key)
                    }
                    (true, true) => {}
                    (true, false) if kind == Kind::SendQueueFull => blocked_ns = blocked_ns.or(Some(time_ns)),
                    (_, has_gone_on) => store.write(context.world, key, time_ns, || {
                        let severity =
                            if has_gone_on || is_full { Severity::Warning } else { Severity::Error };
                        note(qp, kind, &refusal).severity(severity)
                    }),
                }
            }
            let Some(since_ns) = blocked_ns else {
                self.0.remove(&activity.id);
                continue;
            };
            let has_retried = trouble.first_refusal.is_some_and(|first| first.accepted_since > 0);
            let now = Blocked { posts, since_ns, has_retried };
            let blocked = self.0.entry(activity.id).or_insert(now);
            if blocked.posts != posts {
                *blocked = now;
            }
        }
        self.0.retain(|id, blocked| {
            (blocked.has_retried && context.now_ns().saturating_sub(blocked.since_ns) <= STALLED_NS)
                || context.qp(*id).and_then(|qp| full(context, store, qp, blocked.since_ns)).is_some()
        });
    }
}

/// Writes the finding of a queue that has been full since `since_ns`, once that is more than flow control.
/// None when there is nothing more to await.
fn full(context: &RuleContext, store: &mut FindingStore, qp: Qp, since_ns: u64) -> Option<()> {
    let (id, trouble, ended_ns) = (qp.ep.id, qp.trouble()?, context.ended_ns(qp.ep));
    let (first, last) = (trouble.first_refusal?, trouble.last_refusal?);
    let age_ns = ended_ns.unwrap_or(context.now_ns()).saturating_sub(since_ns);
    let is_due = match first.accepted_since {
        0 => ended_ns.is_some() || age_ns > if context.is_last { SETTLE_NS } else { STALLED_NS },
        _ => {
            age_ns > STALLED_NS
                && qp.counter(EpCounter::SendWindow).is_some_and(|it| Some(it) >= last.depth.map(u64::from))
        }
    };
    let has_stalled =
        [Kind::Stalled, Kind::ReceiverNotReady].iter().any(|kind| store.has(kind.on(id).about("stall")));
    if is_due && !has_stalled && trouble.first_error.is_none() {
        let key = Kind::SendQueueFull.on(id).about("post");
        store.write(context.world, key, since_ns, || note(qp, Kind::SendQueueFull, &last));
    }
    (!is_due && ended_ns.is_none()).then_some(())
}

fn note(qp: Qp, kind: Kind, refusal: &Refusal) -> FindingBuilder {
    let (Refusal { errno, request, depth, signaled, batch, .. }, limits) = (*refusal, qp.ep.limits);
    let what =
        if request.opcode == Opcode::Recv { "receive".to_owned() } else { describe::request(Some(request)) };
    let opening = format!("A {what} was refused with {errno}");
    let takes = |limit: Option<u32>| {
        limit.map_or("likely more than the QP takes".to_owned(), |it| format!("and the QP takes {it}"))
    };
    let note = match kind {
        Kind::InlineTooLong => {
            let limit = limits.map(|limits| limits.max_inline_bytes);
            FindingBuilder::new(
                format!("{opening}: it has {} bytes inline, {}.", request.length, takes(limit)),
                "Set IBV_SEND_INLINE only up to the max_inline_data that ibv_create_qp returned, or ask for more there.",
            )
            .with("max_inline_data", limit)
        }
        Kind::TooManySges => {
            let limit = limits.map(|limits| max_sges(limits, request));
            FindingBuilder::new(
                format!("{opening}: it has {} SGEs, {}.", request.sges, takes(limit)),
                "Ask for more in max_send_sge or max_recv_sge at ibv_create_qp, up to the device's max_sge, or split the request.",
            )
            .with("sges", request.sges)
            .with("max_sge", limit)
        }
        Kind::SendQueueFull => {
            let limit = limits.map(|limits| limits.max_send_wr);
            let cause = match (depth.zip(signaled), limit) {
                (Some((depth, signaled)), Some(limit)) => {
                    format!("the send queue of {limit} is full, with {depth} requests of which {signaled} are signaled")
                }
                _ => "likely the send queue is full, but we cannot tell that from too many SGEs or too much inline data".to_owned(),
            };
            let advice = match signaled {
                Some(0) if depth > Some(0) => {
                    "Only a polled completion frees slots, and no request here will give one. Signal at least one in \
                     every half of the queue, and poll it."
                }
                _ => {
                    "Poll the CQ and post again, or keep no more than max_send_wr requests outstanding; ask for more at ibv_create_qp."
                }
            };
            FindingBuilder::new(format!("{opening}: {cause}."), advice)
                .with("depth", depth)
                .with("signaled", signaled)
                .with("batch", (batch > 1).then_some(batch))
                .with("max_send_wr", limit)
        }
        _ if matches!(errno.0, libc::ENOMEM | libc::ENOSPC) => FindingBuilder::new(
            format!("{opening}: likely the receive queue is full."),
            "Keep no more than max_recv_wr receives posted, or ask for more at ibv_create_qp.",
        )
        .with("depth", depth)
        .with("max_recv_wr", limits.map(|limits| limits.max_recv_wr)),
        _ => FindingBuilder::new(
            format!("{opening}, on a QP of type {} that is now in {}.", qp.ep.kind, qp.ep.state),
            "Post sends only from RTS on, receives from INIT on and never to a QP with an SRQ, and only opcodes that the QP's type has.",
        ),
    };
    let is_proven =
        limits.is_some() && kind != Kind::CallFailed && (kind != Kind::SendQueueFull || depth.is_some());
    note.proven(is_proven)
        .with("errno", errno.0)
        .with("refused", qp.counter(EpCounter::PostRefused))
        .with_request(Some(request))
}
