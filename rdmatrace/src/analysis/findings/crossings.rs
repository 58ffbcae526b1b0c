//! Two peers that ask each other for a connection at once, as libfabric's do. One request is then rejected, and rightly.

use std::collections::{BTreeMap, BTreeSet};

use super::context::RuleContext;
use super::setup::RETRY_NS;
use super::store::{Key, Kind};
use crate::model::*;

/// Names the attempts of `process` to connect to the peer of `connection`.
pub fn key(process: Id, connection: &Connection) -> Key {
    Kind::ConnectFailed.on(process).about(&connection.peer_address)
}

/// What has just passed between one process and one host.
#[derive(Clone, Debug, Default)]
struct Exchange {
    latest_ns: u64,
    /// The requests that came from there.
    requests: BTreeSet<Key>,
    has_accepted: bool,
    /// The process's own requests that a program there has refused.
    refused: BTreeSet<Key>,
}

/// The latest exchanges, by process and the peer's address without its port.
#[derive(Clone, Debug, Default)]
pub struct Crossings {
    exchanges: BTreeMap<(Id, String), Exchange>,
    pruned_ns: u64,
}

impl Crossings {
    /// The refused attempts that are no failure, now that `event` has come, because the peer has connected to us instead.
    pub fn follow(&mut self, context: &RuleContext, event: &Event) -> Option<BTreeSet<Key>> {
        let EventKind::Connection(connection) = &event.what else { return None };
        let process = context.world.process_of(event.subject.object?)?.id;
        let (host, _) = connection.peer_address.as_ref()?.rsplit_once(':')?;
        let is_recent = |time_ns: u64| event.time_ns.saturating_sub(time_ns) <= RETRY_NS;
        if !is_recent(self.pruned_ns) {
            self.exchanges.retain(|_, exchange| is_recent(exchange.latest_ns));
            self.pruned_ns = event.time_ns;
        }
        let exchange = self.exchanges.entry((process, host.to_owned())).or_default();
        if !is_recent(exchange.latest_ns) {
            *exchange = Exchange::default();
        }
        let (tried, reason) =
            (key(process, connection), connection.reason.as_ref().map(|reason| reason.code));
        match (connection.step, reason) {
            (ConnectionStep::RequestReceived, _) => _ = exchange.requests.insert(tried),
            (ConnectionStep::Established, _) if exchange.requests.remove(&tried) => {
                exchange.has_accepted = true
            }
            (ConnectionStep::Rejected, Some(RejectReason::CONSUMER_DEFINED)) => {
                _ = exchange.refused.insert(tried)
            }
            (ConnectionStep::RejectSent, _) => _ = exchange.requests.remove(&tried),
            _ => return None,
        }
        exchange.latest_ns = event.time_ns;
        exchange.has_accepted.then(|| std::mem::take(&mut exchange.refused))
    }
}
