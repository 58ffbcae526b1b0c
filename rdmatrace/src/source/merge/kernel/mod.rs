//! Joins the kernel's records of connections and asynchronous errors with the listed objects.

mod connections;
mod ledger;
mod owners;

use std::collections::HashSet;

use rdmatrace_common::kernel::{Record, What};

use self::connections::{Connections, Owner};
use self::ledger::Ledger;
use self::owners::QpRef;
use crate::model::{AsyncEvent, Counter, EvdCounter, EventKind, GapKind, Ia, IaCounter, Id};
use crate::source::draft::{Draft, edit};
use crate::source::kernel::{Observed, Sight, all_counters};
use crate::source::targets::Targets;

/// The modules that use ib_cm directly. The probes follow only the connections that are made through rdma_cm.
const BELOW_RDMA_CM: [&str; 3] = ["ib_ipoib", "ib_srp", "ib_srpt"];
/// How many failed QPs and queues are remembered, so that each has its event once.
const FAILURES_KEPT: usize = 10_000;

/// What is remembered from record to record.
pub struct Records {
    connections: Connections,
    ledger: Ledger,
    /// The asynchronous errors that have had their event: the IA, the object's address and the error.
    failures: HashSet<(Id, u64, u32)>,
}

impl Records {
    /// Tells `draft` which counters `sight` makes known, and says in health what cannot be seen.
    pub fn new(draft: &mut Draft, sight: Sight) -> Self {
        for counter in all_counters() {
            draft.blank_ia.set(counter, sight.counters.contains(&counter).then_some(0));
        }
        // Only where its polls are counted is a CQ known from its creation.
        if sight.sees_eps && draft.blank_evd.get(EvdCounter::Polls).is_some() {
            draft.blank_evd.set(EvdCounter::CmEvents, Some(0));
        }
        match sight.shortfall {
            Some(detail) => draft.world.health.note(GapKind::KernelProbes, detail),
            None => draft.world.health.withdraw(GapKind::KernelProbes),
        }
        Self {
            connections: Connections::default(),
            ledger: Ledger::new(sight.sees_eps),
            failures: HashSet::new(),
        }
    }

    /// Takes in what happened since the frame before.
    pub fn frame(
        &mut self,
        draft: &mut Draft,
        targets: &mut Targets,
        Observed { records, lost, new_sight, .. }: Observed,
    ) {
        for record in &records {
            let owner = owners::process(draft, targets, record)
                .map(|process| Owner { process, ia: owners::ia(draft, process, record) });
            match (record.what, owner) {
                (What::AsyncError, Some(Owner { process, ia: Some(ia) })) => {
                    self.async_error(draft, record, process, ia);
                }
                (What::AsyncError, _) => {}
                _ => self.connections.follow(draft, &mut self.ledger, record, owner),
            }
        }
        self.ledger.apply_pending(draft);
        blind_to_kernel_users(draft);
        if lost > 0 {
            let detail = format!(
                "{lost} connection or asynchronous events came too fast, so their counters may be too low; \
                 a shorter --interval helps"
            );
            draft.world.health.note(GapKind::KernelEventsLost, detail);
        }
        if let Some(sight) = new_sight {
            *self = Self::new(draft, sight);
            let detail =
                "an RDMA module was loaded, and its connections and errors are counted from the sample after";
            draft.world.health.note(GapKind::KernelEventsLost, detail);
        }
    }

    fn async_error(&mut self, draft: &mut Draft, record: &Record, process: Id, ia: Id) {
        let event = AsyncEvent::from(record.code);
        let counter = match event {
            AsyncEvent::CqErr => IaCounter::AsyncCqErrors,
            _ if record.qp_num != 0 => IaCounter::AsyncQpErrors,
            _ => IaCounter::AsyncErrors,
        };
        draft.count(ia, counter, 1);
        if self.failures.len() == FAILURES_KEPT {
            self.failures.clear();
        }
        let queue = draft.handle(process, record.object);
        let key = queue.map_or(record.object ^ u64::from(record.qp_num) << 40, |Id(id)| id);
        if record.object == 0 || self.failures.insert((ia, key, record.code)) {
            let alive_ns = draft.moment(record.time_ns);
            let qp = (record.qp_num != 0).then_some(QpRef { ia, qp_num: record.qp_num, alive_ns });
            let otherwise = queue.filter(|_| qp.is_none()).unwrap_or(ia);
            self.ledger.event(draft, record, qp, otherwise, EventKind::AsyncError { event });
        }
    }
}

/// Makes unknown what the probes cannot see of the kernel's own users: their asynchronous events bypass uverbs.
fn blind_to_kernel_users(draft: &mut Draft) {
    let world = &mut draft.world;
    let first_unseen = |ia: &Ia| {
        let user = world.processes.get(&ia.process).filter(|user| user.pid.is_none())?;
        Some(if BELOW_RDMA_CM.contains(&user.comm.as_str()) {
            IaCounter::Listen
        } else {
            IaCounter::AsyncErrors
        })
    };
    let blind: Vec<_> = world.ias.values().filter_map(|ia| Some((ia.id, first_unseen(ia)?))).collect();
    for (id, first) in blind {
        let Some(ia) = edit(&mut world.ias, id) else { continue };
        let unseen = &IaCounter::ALL[first.index()..=IaCounter::AsyncCqErrors.index()];
        unseen.iter().for_each(|counter| ia.counters.set(*counter, None));
    }
}
