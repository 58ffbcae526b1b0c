//! Writes what the kernel told of QPs into their EPs, which another source may list only some frames later.

use rdmatrace_common::kernel::Record;

use super::owners::{Eps, QpRef};
use crate::model::{EpCounter, EvdCounter, EventKind, Id, Subject};
use crate::source::draft::{Draft, edit};

/// How long a change waits for its EP. A QP that came and went between two netlink dumps never gets one.
const PATIENCE_NS: u64 = 30_000_000_000;
/// The most changes that wait.
const CHANGES_HELD: usize = 50_000;

/// Something that the connection manager did to a QP.
#[derive(Clone, Debug)]
pub enum Change {
    /// It has the QP in its charge. A datagram QP has no one peer.
    Claimed {
        address: Option<String>,
        peer_address: Option<String>,
    },
    Count(EpCounter),
    /// Whether this side asked for the disconnect cannot be told.
    DisconnectUnknown,
    /// It delivered an event.
    Event,
    Closed {
        time_ns: u64,
    },
}

/// The changes whose EP is not listed yet.
#[derive(Default)]
pub struct Ledger {
    /// Whether the probes see every change. If not, EPs are left to the rule for QPs without the CM.
    is_whole: bool,
    waiting: Vec<(QpRef, Change, Option<u64>)>,
    eps: Eps,
}

impl Ledger {
    /// An empty one. Unless `is_whole`, it takes no changes.
    pub fn new(is_whole: bool) -> Self {
        Self { is_whole, ..Self::default() }
    }

    /// Notes a change, for [`Self::apply_pending`].
    pub fn note(&mut self, qp: Option<QpRef>, change: Change) {
        self.waiting.extend(qp.filter(|_| self.is_whole).map(|qp| (qp, change, None)));
    }

    /// Records an event about `qp` or, if there is none, about `otherwise`.
    pub fn event(
        &mut self,
        draft: &mut Draft,
        record: &Record,
        qp: Option<QpRef>,
        otherwise: Id,
        what: EventKind,
    ) {
        let ep = qp.and_then(|qp| self.eps.find(&draft.world, qp));
        let subject =
            Subject { qp_num: qp.map(|qp| qp.qp_num), ..draft.world.subject(ep.unwrap_or(otherwise)) };
        draft.event_of(draft.moment(record.time_ns), subject, what);
    }

    /// Makes every change whose EP is listed. It ends a frame.
    pub fn apply_pending(&mut self, draft: &mut Draft) {
        let (mut eps, now_ns) = (std::mem::take(&mut self.eps), draft.now());
        self.waiting.retain_mut(|(qp, change, since_ns)| match eps.find(&draft.world, *qp) {
            Some(id) => {
                apply(draft, id, change);
                false
            }
            // Whatever the interval, it is tried in one more frame than this.
            None => now_ns < *since_ns.get_or_insert(now_ns) + PATIENCE_NS,
        });
        self.waiting.drain(..self.waiting.len().saturating_sub(CHANGES_HELD));
        self.waiting.shrink_to_fit();
    }
}

fn apply(draft: &mut Draft, id: Id, change: &Change) -> Option<()> {
    let world = &mut draft.world;
    match change {
        Change::Claimed { address, peer_address } => {
            let settings = &mut edit(&mut world.eps, id)?.settings;
            (settings.address, settings.peer_address) = (address.clone(), peer_address.clone());
            let counters = &mut edit(&mut world.activity, id)?.counters;
            for counter in [EpCounter::Connect, EpCounter::Disconnect] {
                counters.set(counter, counters.get(counter).or(Some(0)));
            }
        }
        Change::Count(counter) => edit(&mut world.activity, id)?.counters.add(*counter, 1),
        Change::DisconnectUnknown => edit(&mut world.activity, id)?.counters.set(EpCounter::Disconnect, None),
        Change::Event => {
            let ep = world.eps.get(&id)?;
            for cq in [ep.send_cq, ep.recv_cq.filter(|_| ep.recv_cq != ep.send_cq)].into_iter().flatten() {
                edit(&mut world.evds, cq)
                    .into_iter()
                    .for_each(|evd| evd.counters.add(EvdCounter::CmEvents, 1));
            }
        }
        Change::Closed { time_ns } => _ = edit(&mut world.eps, id)?.closed_ns.get_or_insert(*time_ns),
    }
    Some(())
}
