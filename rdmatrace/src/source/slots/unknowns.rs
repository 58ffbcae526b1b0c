//! Makes a counter null where its slot holds a number that may be wrong, as after a CQE whose QP is unknown.

use std::collections::HashSet;
use std::sync::Arc;

use super::{CALL_COUNTERS, POLL_COUNTERS, activity};
use crate::model::*;
use crate::source::control::objects::Objects;
use crate::source::draft::{Draft, edit};

/// What the reading of all CQs tells the reading of the QPs.
#[derive(Default)]
pub struct Unknowns {
    /// The EVDs that had a completion whose QP is unknown.
    pub strays: HashSet<Id>,
    /// The slots of the QPs whose latest receive was not read.
    pub unread: HashSet<u64>,
    /// Whether a program may just be reading the fields of a completion.
    pub is_unsettled: bool,
}

impl Unknowns {
    /// Makes null what stray completions leave unknown.
    pub fn apply(&self, draft: &mut Draft) {
        let world = &mut draft.world;
        if !self.strays.is_empty() {
            world.health.note(
                GapKind::CompletionsUnattributed,
                "some completions could not be told apart by QP, as after ibv_start_poll, so the completion \
             counters, latency and windows of that CQ's QPs are unknown; the CQ's own are exact",
            );
        }
        let is_stray = |cq: Option<Id>| cq.is_some_and(|cq| self.strays.contains(&cq));
        for ep in world.eps.values().filter(|ep| is_stray(ep.send_cq) || is_stray(ep.recv_cq)) {
            let Some(known) = edit(&mut world.activity, ep.id) else { continue };
            // A queue to which nothing was ever posted has had no completion.
            let is_used = |posts: Option<u64>| posts != Some(0) || ep.life.created_ns.is_none();
            if is_stray(ep.send_cq) && is_used(known.counters.posts().exact()) {
                activity::forget_sends(known);
            }
            if is_stray(ep.recv_cq) && (ep.srq.is_some() || is_used(known.counters.get(EpCounter::PostRecv)))
            {
                activity::forget_receives(known);
            }
        }
    }
}

/// Makes null what the data path of `objects` would have told.
pub fn blind(objects: &Objects, draft: &mut Draft) {
    for (_, queue) in objects.all() {
        draft.unsee(queue.id);
        let world = &mut draft.world;
        edit(&mut world.eps, queue.id).into_iter().for_each(|ep| ep.visible = false);
        edit(&mut world.srqs, queue.id).into_iter().for_each(|srq| srq.counters = SrqValues::UNKNOWN);
        edit(&mut world.evds, queue.id)
            .into_iter()
            .for_each(|evd| POLL_COUNTERS.iter().for_each(|counter| evd.counters.set(*counter, None)));
    }
}

/// Makes lower bounds of what was counted on the data path of `objects`, whose calls are no longer seen.
pub fn cut_short(objects: &Objects, draft: &mut Draft) {
    let World { eps, activity, evds, srqs, .. } = &mut draft.world;
    for id in objects.all().map(|(_, queue)| queue.id) {
        if let Some(ep) = eps.get_mut(&id).filter(|ep| ep.visible)
            && let Some(activity) = edit(activity, id)
        {
            Arc::make_mut(ep).visible = false;
            let is_of_data =
                |counter: &&EpCounter| !matches!(counter, EpCounter::Connect | EpCounter::Disconnect);
            activity.counters.doubt(&Vec::from_iter(EpCounter::ALL.iter().filter(is_of_data).copied()));
            (activity.latency, activity.oldest_ns, activity.waiting) = (None, None, None);
        }
        if let Some(evd) = evds.get_mut(&id).filter(|evd| evd.counters.get(EvdCounter::Polls).is_some()) {
            Arc::make_mut(evd).counters.doubt(CALL_COUNTERS);
        }
        if let Some(srq) = srqs.get_mut(&id).filter(|srq| srq.counters.get(SrqCounter::PostSrqRecv).is_some())
        {
            Arc::make_mut(srq).counters.doubt(&SrqCounter::ALL[..SrqCounter::SrqDepth.index()]);
        }
    }
}
