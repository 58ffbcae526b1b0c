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
    pub send_windows: Spread,
    pub recv_depths: Spread,
}

impl Totals {
    /// The totals of an IA that does not exist yet.
    pub const NONE: Self = Self {
        eps: EpValues::ZERO,
        evds: EvdValues::ZERO,
        srqs: SrqValues::ZERO,
        packets: Packets::NONE,
        send_windows: Spread::Empty,
        recv_depths: Spread::Empty,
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

    /// Takes in the counts of another IA.
    pub fn add(&mut self, other: &Self) {
        self.eps.absorb(&other.eps);
        self.evds.absorb(&other.evds);
        self.srqs.absorb(&other.srqs);
        self.packets.absorb(other.packets);
    }

    fn absorb(&mut self, ep: &Ep, activity: &EpActivity) {
        self.eps.absorb(&activity.counters);
        self.packets.absorb(activity.packets.unwrap_or_default());
        if ep.life.destroyed_ns.is_none() {
            self.send_windows.widen(activity.counters.get(EpCounter::SendWindow));
            if ep.srq.is_none() {
                self.recv_depths.widen(activity.counters.get(EpCounter::RecvDepth));
            }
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
        let kinds = self.eps.sum(&[Recv, RecvImm, RecvRdmaImm, RecvUd]).exact();
        Checks {
            receives: receives.filter(|good| *good || saw_every_post),
            kinds: completed.zip(kinds).map(|(completed, kinds)| completed.abs_diff(kinds) <= slack),
        }
    }
}

/// The least and the greatest of a level, among some QPs. Like a sum, it is unknown if any part is.
#[derive(Clone, Copy)]
pub enum Spread {
    Empty,
    Known(u64, u64),
    Unknown,
}

impl Spread {
    fn widen(&mut self, level: Option<u64>) {
        *self = match (*self, level) {
            (Self::Empty, Some(level)) => Self::Known(level, level),
            (Self::Known(least, greatest), Some(level)) => Self::Known(least.min(level), greatest.max(level)),
            _ => Self::Unknown,
        };
    }

    /// Its ends, if it has any.
    pub fn ends(self) -> Option<(u64, u64)> {
        if let Self::Known(least, greatest) = self { Some((least, greatest)) } else { None }
    }
}
