//! Makes a counter null where its slot holds a number that may be wrong, as after a CQE whose QP is unknown.

use std::collections::HashSet;

use super::POLL_COUNTERS;
use super::activity;
use crate::model::GapKind;
use crate::model::{EpCounter, Id, SrqValues};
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
