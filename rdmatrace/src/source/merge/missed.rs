//! Makes a count a lower bound where calls that move it may have been missed.

use std::sync::Arc;

use crate::model::*;
use crate::source::draft::Draft;

/// Doubts, in `world`, each object that existed when `draft` last learnt of a miss in its process.
pub fn doubt(draft: &Draft, world: &mut World) {
    if draft.missed_ns.is_empty() {
        return;
    }
    let World { ias, eps, activity, evds, srqs, .. } = world;
    let missed_ns = |ia: &Ia| {
        [None, Some(ia.process)].iter().filter_map(|whose| draft.missed_ns.get(whose)).max().copied()
    };
    let is_doubted = |ia: Id, life: Life| {
        ias.get(&ia).and_then(|ia| missed_ns(ia)).is_some_and(|missed_ns| life.created_ns <= Some(missed_ns))
    };
    for ep in eps.values().filter(|ep| ep.visible && is_doubted(ep.ia, ep.life)) {
        if let Some(activity) = activity.get_mut(&ep.id).map(Arc::make_mut) {
            activity.counters.doubt(EpCounter::ALL);
            (activity.latency, activity.oldest_ns, activity.waiting) = (None, None, None);
        }
    }
    for evd in evds.values_mut().filter(|evd| is_doubted(evd.ia, evd.life)) {
        Arc::make_mut(evd).counters.doubt(EvdCounter::ALL);
    }
    for srq in srqs.values_mut().filter(|srq| is_doubted(srq.ia, srq.life)) {
        Arc::make_mut(srq).counters.doubt(&SrqCounter::ALL[..SrqCounter::SrqDepth.index()]);
    }
    // A whole queue may have come and gone unseen.
    for ia in ias.values_mut().filter(|ia| missed_ns(ia).is_some()).map(Arc::make_mut) {
        ia.doubt_totals();
        if world.health.has(GapKind::CallsLost, None) {
            ia.counters.doubt(&IaCounter::ALL[..=IaCounter::MrLiveBytes.index()]);
        }
    }
}
