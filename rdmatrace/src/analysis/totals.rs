//! Sums the objects of each IA.

use std::collections::BTreeMap;

use crate::model::*;

/// An IA's objects summed, the folded ones too.
#[derive(Clone, Copy)]
pub struct Totals {
    pub eps: EpValues,
    pub evds: EvdValues,
    pub srqs: SrqValues,
    pub packets: Packets,
    pub send_windows: Option<(u64, u64)>,
    pub recv_depths: Option<(u64, u64)>,
}

impl Totals {
    /// The totals of an IA that does not exist yet.
    pub const NONE: Self = Self {
        eps: EpValues::ZERO,
        evds: EvdValues::ZERO,
        srqs: SrqValues::ZERO,
        packets: Packets::NONE,
        send_windows: None,
        recv_depths: None,
    };

    /// The totals of each IA in `world`.
    pub fn by_ia(world: &World) -> BTreeMap<Id, Self> {
        let folded = |ia: &Ia| Self {
            eps: ia.folded,
            evds: ia.folded_evds,
            srqs: ia.folded_srqs,
            packets: ia.folded_packets.unwrap_or_default(),
            ..Self::NONE
        };
        let mut totals: BTreeMap<Id, Self> = world.ias.iter().map(|(id, ia)| (*id, folded(ia))).collect();
        let unknown = EpActivity::default();
        let mut activities = world.activity.iter().peekable();
        for (id, ep) in &world.eps {
            // Both tables are in the order of their ids, so one pass pairs them.
            while activities.next_if(|(other, _)| *other < id).is_some() {}
            let activity = activities.next_if(|(other, _)| *other == id).map_or(&unknown, |(_, it)| it);
            totals.entry(ep.ia).and_modify(|total| total.absorb(ep, activity));
        }
        for evd in world.evds.values() {
            totals.entry(evd.ia).and_modify(|total| total.evds.absorb(&evd.counters));
        }
        for srq in world.srqs.values() {
            totals.entry(srq.ia).and_modify(|total| total.srqs.absorb(&srq.counters));
        }
        totals
    }

    fn absorb(&mut self, ep: &Ep, activity: &EpActivity) {
        self.eps.absorb(&activity.counters);
        self.packets.absorb(activity.packets.unwrap_or_default());
        if ep.life.destroyed_ns.is_none() {
            widen(&mut self.send_windows, activity.counters.get(EpCounter::SendWindow));
            widen(
                &mut self.recv_depths,
                activity.counters.get(EpCounter::RecvDepth).filter(|_| ep.srq.is_none()),
            );
        }
    }

    /// Whether these totals of `ia` agree with each other.
    pub fn checks(&self, world: &World, ia: &Ia) -> Checks {
        use EpCounter::*;
        // A running program may be between two increments, once on each CQ.
        let running = world.processes.get(&ia.process).is_some_and(|process| process.exited_ns.is_none());
        let slack = if running { ia.counters.get(IaCounter::CqLive).unwrap_or(0).max(1) } else { 0 };
        let completed = self.eps.get(RecvCompletions);
        let posted = self.eps.get(PostRecv).zip(self.srqs.get(SrqCounter::PostSrqRecv));
        let saw_every_post = !ia.late && world.health.complete;
        let receives = completed
            .zip(posted)
            .map(|(completed, (own, shared))| completed <= own.saturating_add(shared).saturating_add(slack));
        let kinds = self.eps.sum(&[Recv, RecvImm, RecvRdmaImm, RecvUd]);
        Checks {
            receives: receives.filter(|good| *good || saw_every_post),
            kinds: completed.zip(kinds).map(|(completed, kinds)| completed.abs_diff(kinds) <= slack),
        }
    }
}

fn widen(range: &mut Option<(u64, u64)>, value: Option<u64>) {
    if let Some(value) = value {
        *range =
            Some(range.map_or((value, value), |(least, greatest)| (least.min(value), greatest.max(value))));
    }
}
