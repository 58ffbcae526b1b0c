//! Control calls and connections that failed, unless a like attempt succeeded later.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::context::RuleContext;
use super::crossings::{self, Crossings};
use super::store::{FindingBuilder, FindingStore, Key, Kind};
use super::{calls, describe};
use crate::model::*;

/// A failure that is made good within this long was a way of finding a limit, or of waiting for a server.
pub const RETRY_NS: u64 = 2 * SECOND_NS;
/// The most failures that await a success.
const ATTEMPTS_KEPT: usize = 20_000;

/// A run of like failures.
#[derive(Clone, Debug)]
struct Attempt {
    first: Arc<Event>,
    key: Key,
    count: u64,
    latest_ns: u64,
}

/// The failures that have not been made good, by their object and what was tried.
#[derive(Clone, Debug, Default)]
pub struct Attempts {
    failed: BTreeMap<Key, Attempt>,
    crossings: Crossings,
}

/// Whether `event` is a failure or a success, and of what.
fn attempt(context: &RuleContext, event: &Event) -> Option<(bool, Key)> {
    use ConnectionStep::*;
    let id = event.subject.object?;
    let call =
        |name: &str, state: Option<QpState>| Kind::CallFailed.on(id).about((name, state.map(|it| it as u8)));
    Some(match &event.what {
        EventKind::CallFailed { call: name, errno, arguments } if !calls::only_asks(*errno, arguments) => {
            (true, call(name, calls::state(arguments, "to_state")))
        }
        EventKind::CallRecovered { call: name } => (false, call(name, None)),
        EventKind::QpState { to, asked: true, .. } => (false, call(calls::MODIFY_QP, Some(*to))),
        EventKind::Connection(connection) => {
            let has_failed =
                matches!(connection.step, Rejected | TimedOut | AddressFailed | RouteFailed | Failed);
            (has_failed || connection.step == Established).then_some(())?;
            (has_failed, crossings::key(context.world.process_of(id)?.id, connection))
        }
        _ => return None,
    })
}

impl Attempts {
    pub fn step(&mut self, context: &RuleContext, store: &mut FindingStore) {
        let mut touched = BTreeSet::new();
        for event in context.events {
            if self.failed.is_empty() && matches!(event.what, EventKind::QpState { .. }) {
                continue;
            }
            match attempt(context, event) {
                Some((true, tried)) => {
                    let kind =
                        if calls::is_memlock(context, event) { Kind::MemlockLimit } else { tried.kind };
                    let fresh =
                        || Attempt { first: Arc::new(event.clone()), key: tried, count: 0, latest_ns: 0 };
                    let attempt = self.failed.entry(tried).or_insert_with(fresh);
                    if kind == Kind::MemlockLimit && attempt.key.kind != kind {
                        store.withdraw(attempt.key);
                        *attempt = Attempt { key: kind.on(tried.object), ..fresh() };
                    }
                    (attempt.count, attempt.latest_ns) = (attempt.count + 1, event.time_ns);
                    touched.insert(tried);
                }
                Some((false, tried)) => {
                    self.failed.remove(&tried).into_iter().for_each(|it| it.made_good(context, store, event))
                }
                None => {}
            }
            let excused = self.crossings.follow(context, event).unwrap_or_default();
            excused
                .iter()
                .filter_map(|tried| self.failed.remove(tried))
                .for_each(|it| store.withdraw(it.key));
        }
        let mut touched: Vec<&Attempt> = touched.iter().filter_map(|tried| self.failed.get(tried)).collect();
        touched.sort_by_key(|attempt| attempt.first.time_ns);
        touched.into_iter().for_each(|attempt| attempt.write(context, store));
        while self.failed.len() > ATTEMPTS_KEPT {
            self.failed.pop_first();
        }
    }
}

impl Attempt {
    fn write(&self, context: &RuleContext, store: &mut FindingStore) {
        store.write(context.world, self.key, self.first.time_ns, || {
            let note = match &self.first.what {
                EventKind::Connection(connection) => not_connected(connection),
                _ => calls::note(context, &self.first),
            };
            note.with("times", (self.count > 1).then_some(self.count)).of(self.first.subject.clone())
        });
    }

    fn made_good(&self, context: &RuleContext, store: &mut FindingStore, success: &Event) {
        // A smaller registration that succeeds does not lift the limit.
        let is_memlock = self.key.kind == Kind::MemlockLimit;
        if !is_memlock && success.time_ns.saturating_sub(self.latest_ns) <= RETRY_NS {
            return store.withdraw(self.key);
        }
        if !is_memlock || !store.has(self.key) {
            self.write(context, store);
        }
        let why = format!("A later attempt succeeded, at {}.", describe::moment(success.time_ns));
        store.downgrade(self.key, if is_memlock { Severity::Warning } else { Severity::Info }, &why);
    }
}

fn not_connected(connection: &Connection) -> FindingBuilder {
    let peer = connection.peer_address.as_deref().unwrap_or("the peer");
    let reason = connection.reason.as_ref();
    let (cause, advice) = match (connection.step, reason.map(|reason| reason.code)) {
        (ConnectionStep::Rejected, Some(RejectReason::INVALID_SERVICE_ID)) => (
            "was rejected",
            "Start the server first, and check its port: `rdma resource show cm_id` there lists the listeners.",
        ),
        (ConnectionStep::Rejected, Some(RejectReason::CONSUMER_DEFINED)) => (
            "was rejected",
            "Read the server's log for why it refused, often over a version or queue size in the private data, and check the address that it is bound to.",
        ),
        (ConnectionStep::Rejected, Some(RejectReason::STALE_CONN)) => {
            ("was rejected", "Connect again, with a new QP.")
        }
        (ConnectionStep::Rejected, _) => {
            ("was rejected", "Trace the other end, and compare the two ends' connection parameters.")
        }
        (ConnectionStep::TimedOut, _) => (
            "timed out, with no answer from its connection manager",
            "Check that the peer has an active RDMA port on that address and answers requests promptly, and that nothing drops UDP port 4791.",
        ),
        (ConnectionStep::AddressFailed, _) => (
            "failed, because that address could not be resolved",
            "Check with `ip route get` that it is reached through an RDMA interface, and ping it.",
        ),
        (ConnectionStep::RouteFailed, _) => (
            "failed, because no path to it was found",
            "Check that the subnet manager runs, and that both ports share a partition.",
        ),
        _ => ("failed during set-up", "Look for a failed call before this, here or at the peer."),
    };
    let why = reason.map(ToString::to_string).or(connection.errno.map(|errno| errno.to_string()));
    FindingBuilder::new(
        format!("A connection with {peer} {cause}{}.", why.map(|why| format!(": {why}")).unwrap_or_default()),
        advice,
    )
    .with("address", &connection.address)
    .with("peer", &connection.peer_address)
    .with("step", connection.step)
    .with("reason", reason.map(|reason| format!("{} ({})", reason.name, reason.code)))
    .with("after", connection.elapsed_ns.map(describe::duration))
}
