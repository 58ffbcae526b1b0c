//! Checks our own totals against each other.

use super::context::RuleContext;
use super::store::{FindingBuilder, FindingStore, Kind};
use crate::analysis::Totals;
use crate::model::*;

/// The time between two checks. The last frame has one too.
pub const AUDIT_NS: u64 = 10 * SECOND_NS;

/// When the totals were last checked.
#[derive(Clone, Debug, Default)]
pub struct Audit(u64);

impl Audit {
    pub fn step(&mut self, context: &RuleContext, store: &mut FindingStore) {
        if !context.is_last && context.now_ns().saturating_sub(self.0) < AUDIT_NS {
            return;
        }
        self.0 = context.now_ns();
        let mut earlier = None;
        for (id, totals) in Totals::by_ia(context.world) {
            let Some(ia) = context.world.ias.get(&id) else { continue };
            let Checks { receives, kinds } = totals.checks(context.world, ia);
            let (check, failure) = match (receives, kinds) {
                (Some(false), _) => ("receives", "more receives completed than were posted"),
                (_, Some(false)) => ("kinds", "the receives completed are not the sum of their kinds"),
                _ => continue,
            };
            // Counters are copied while the target changes them, so only those that stand still are sure to agree.
            let before = earlier.get_or_insert_with(|| Totals::by_ia(context.previous)).get(&id);
            let is_still =
                before.is_some_and(|before| before.eps == totals.eps && before.srqs == totals.srqs);
            if is_still || context.world.process_of(id).is_some_and(|process| process.exited_ns.is_some()) {
                store.write(context.world, Kind::Accounting.on(id), context.now_ns(), || {
                    let advice = "The fault is likely rdmatrace's, and not the program's. Distrust this IA's receive counts, \
                                  and report it with a recording.";
                    FindingBuilder::new(format!("Our own totals do not add up: {failure}."), advice)
                        .severity(Severity::Warning)
                        .with("check", check)
                        .with("post_recv", totals.eps.get(EpCounter::PostRecv))
                        .with("post_srq_recv", totals.srqs.get(SrqCounter::PostSrqRecv))
                        .with("recv_completions", totals.eps.get(EpCounter::RecvCompletions))
                });
            }
        }
    }
}
