//! What the kernel knows of connections and asynchronous errors, under every engine.

mod connections;
mod kprobe;
mod ledger;
mod owners;
mod probes;
mod ringbuf;

use std::collections::HashSet;

use anyhow::Result;
use rdmatrace_common::kernel::{Record, What};

use self::connections::{Connections, Owner};
use self::ledger::Ledger;
use self::owners::QpRef;
use self::probes::{Loadings, Probes};
use self::ringbuf::RecordRing;
use super::Source;
use super::draft::{Draft, edit};
use super::targets::Targets;
use crate::model::{AsyncEvent, Counter, Engine, EvdCounter, EventKind, Ia, IaCounter, Id};

/// The modules that use ib_cm directly. The probes follow only the connections that are made through rdma_cm.
const BELOW_RDMA_CM: [&str; 3] = ["ib_ipoib", "ib_srp", "ib_srpt"];
/// How many failed QPs and queues are remembered, so that each has its event once.
const FAILURES_KEPT: usize = 10_000;

/// The source of connection counters, connection events and asynchronous errors.
pub struct Kernel {
    engine: Engine,
    launches: bool,
    /// The modules for which the probes were placed.
    loadings: Loadings,
    probes: Option<(Probes, RecordRing)>,
    connections: Connections,
    ledger: Ledger,
    /// The asynchronous errors that have had their event: the IA, the object's address and the error.
    failures: HashSet<(Id, u64, u32)>,
}

impl Kernel {
    /// Places the probes that this kernel can take, and says in health what cannot be seen.
    /// `launches` if the tracer is to launch a command, whose descendants are watched.
    pub fn open(engine: Engine, launches: bool, draft: &mut Draft) -> Self {
        let loadings = probes::loadings();
        probes::all_counters().for_each(|counter| draft.blank_ia.set(counter, None));
        draft.world.health.withdraw("kernel-probes");
        let probes = attach(engine, launches, draft).inspect_err(|error| {
            let detail =
                format!("connections and asynchronous errors are not counted: {}", error.root_cause());
            draft.world.health.note("kernel-probes", detail);
        });
        let ledger = Ledger::new(probes.as_ref().is_ok_and(|(probes, _)| probes.see_eps()));
        let (connections, failures) = Default::default();
        Self { engine, launches, loadings, probes: probes.ok(), connections, ledger, failures }
    }

    /// A kprobe goes with its module, so all are placed again once a module has come.
    fn follow_modules(&mut self, draft: &mut Draft) {
        let has_come = |(now, then): (Option<u64>, Option<u64>)| now.is_some() && now != then;
        if probes::loadings().into_iter().zip(self.loadings).any(has_come) {
            self.probes = None;
            *self = Self::open(self.engine, self.launches, draft);
            let detail =
                "an RDMA module was loaded, and its connections and errors are counted from the sample after";
            draft.world.health.note("kernel-events-lost", detail);
        }
    }

    fn take_records(&mut self, draft: &mut Draft, targets: &mut Targets) {
        let Some((_, ringbuf)) = &self.probes else { return };
        let (records, lost) = (ringbuf.take(), ringbuf.lost());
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
            draft.world.health.note("kernel-events-lost", detail);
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

/// Places the probes, and tells `draft` which counters they make known.
fn attach(engine: Engine, launches: bool, draft: &mut Draft) -> Result<(Probes, RecordRing)> {
    let mut probes = Probes::attach(launches)?;
    let logger = probes.logger();
    let ringbuf = RecordRing::open(&mut probes.object, logger)?;
    // A connection that was made while the probes went in is only half seen.
    ringbuf.take();
    probes.counters().for_each(|counter| draft.blank_ia.set(counter, Some(0)));
    // Netlink does not tell which CQs a QP uses.
    if probes.see_eps() && engine.sees_calls() {
        draft.blank_evd.set(EvdCounter::CmEvents, Some(0));
    }
    if let reasons @ [_, ..] = &probes.shortfalls()[..] {
        let detail =
            format!("some connection or asynchronous error counters are unknown: {}", reasons.join("; "));
        draft.world.health.note("kernel-probes", detail);
    }
    Ok((probes, ringbuf))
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

impl Source for Kernel {
    fn sample(&mut self, draft: &mut Draft, targets: &mut Targets, last: bool) {
        self.take_records(draft, targets);
        if !last {
            self.follow_modules(draft);
        }
    }
}
