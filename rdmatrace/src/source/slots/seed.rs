//! Tells the counting which QPs each CQ had before we watched, so that a CQ's only QP gets its completions.

use std::collections::BTreeMap;

use rdmatrace_common::count::lifecycle;
use rdmatrace_common::tables::{Cq, Key};
use rdmatrace_common::verbs;
use zerocopy::FromZeros;

use crate::source::clock::monotonic_ns;
use crate::source::uprobes::programs::Programs;

/// The address, the context and the members of each CQ, from all the `qps` of a process.
pub fn cq_members(qps: &[(u64, verbs::Qp)]) -> impl Iterator<Item = (u64, u64, u64)> {
    let mut cqs: BTreeMap<u64, (u64, u64)> = BTreeMap::new();
    for (_, qp) in qps {
        qp.each_cq(|address| cqs.entry(address).or_insert((qp.context, 0)).1 += lifecycle::membership(qp));
    }
    cqs.into_iter().map(|(address, (context, members))| (address, context, members))
}

/// Fills in the slot of a CQ whose `members` a scan has found.
pub fn seed(slot: &Cq, context: u64, members: u64) {
    lifecycle::cq_began(slot, context, false);
    slot.qps.set(members);
    slot.counted.set(1);
}

/// Tells the probes which QPs each CQ has, from a scan of all of a process's memory.
pub fn seed_cqs(programs: &Programs, pid: u32, qps: &[(u64, verbs::Qp)]) {
    for (address, context, members) in cq_members(qps) {
        let (id, key, slot) = (
            programs.globals.last_id.fetch_add(1) + 1,
            Key { address, number: Key::CQ, pid },
            Cq::new_zeroed(),
        );
        slot.identity.begin(id, key, true);
        slot.identity.born_ns.set(monotonic_ns());
        seed(&slot, context, members);
        if programs.cqs.insert(id as u32, slot, false).is_ok()
            && programs.index.insert(key, id as u32, false).is_err()
        {
            programs.cqs.remove(id as u32);
        }
    }
}
