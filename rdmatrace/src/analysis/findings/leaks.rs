//! QPs and regions that keep piling up.

use std::collections::BTreeMap;

use super::STEP_NS;
use super::context::RuleContext;
use super::describe::duration;
use super::store::{FindingBuilder, FindingStore, Kind};
use crate::model::IaCounter::*;
use crate::model::*;

/// A leak rises in this many seconds running, or in this many frames where those are longer.
pub const LEAK_STEPS: u32 = 3;
/// And by this many objects in all.
pub const LEAK_OBJECTS: i128 = 200;
/// It is withdrawn when it has not risen for this long.
pub const LEVEL_NS: u64 = 2 * SECOND_NS;

struct Resource {
    name: &'static str,
    live: IaCounter,
    created: IaCounter,
    destroyed: IaCounter,
    limit: fn(&Ia) -> Option<u64>,
    advice: &'static str,
}

const RESOURCES: [Resource; 2] = [
    Resource {
        name: "QPs",
        live: QpLive,
        created: QpCreate,
        destroyed: QpDestroy,
        limit: |ia| ia.max_qps,
        advice: "Look for a path that reconnects or fails without ibv_destroy_qp. If the program is still starting, this goes away.",
    },
    Resource {
        name: "memory regions",
        live: MrLive,
        created: MrReg,
        destroyed: MrDereg,
        limit: |ia| ia.max_mrs,
        advice: "Look for a path that registers without ibv_dereg_mr, or a registration cache with no bound. If the program is still starting, this goes away.",
    },
];

impl Resource {
    /// How many `ia` has, from any fixed origin. Closing the device destroys the rest, but does not excuse them.
    fn level(&self, ia: &Ia) -> Option<i128> {
        let by_calls = ia.counters.get(self.created).zip(ia.counters.get(self.destroyed));
        by_calls
            .map(|(up, down)| i128::from(up) - i128::from(down))
            .or(ia.counters.get(self.live).map(i128::from))
    }
}

/// A run of steps that each rose: the time and level at its start, and after its latest step.
#[derive(Clone, Copy, Debug)]
struct Rise {
    from: (u64, i128),
    to: (u64, i128),
    steps: u32,
    /// The calls that had failed by its start.
    failed: Option<u64>,
}

/// The rises under way, by IA and place in [`RESOURCES`].
#[derive(Clone, Debug, Default)]
pub struct Leaks(BTreeMap<(Id, usize), Rise>);

impl Leaks {
    pub fn step(&mut self, context: &RuleContext, store: &mut FindingStore) {
        for ia in &context.changed.ias {
            for (place, resource) in RESOURCES.iter().enumerate() {
                let before =
                    context.previous.ias.get(&ia.id).map_or((!ia.late).then_some(0), |it| resource.level(it));
                if let Some(before) = before.filter(|before| resource.level(ia) > Some(*before)) {
                    let from = (context.previous.time_ns, before);
                    let rise = Rise { from, to: from, steps: 0, failed: ia.counters.get(CallsFailed) };
                    self.0.entry((ia.id, place)).or_insert(rise);
                }
            }
        }
        self.0.retain(|(id, place), rise| rise.follow(context, store, *id, &RESOURCES[*place]).is_some());
    }
}

impl Rise {
    /// None once the rise is over.
    fn follow(
        &mut self,
        context: &RuleContext,
        store: &mut FindingStore,
        id: Id,
        resource: &Resource,
    ) -> Option<()> {
        let (ia, exited_ns) = (context.world.ias.get(&id)?, context.world.process_of(id)?.exited_ns);
        let (level, now_ns) = (resource.level(ia)?, exited_ns.unwrap_or(context.now_ns()));
        let (key, waited_ns) =
            (Kind::ResourceLeak.on(id).about(resource.name), now_ns.saturating_sub(self.to.0));
        let sees_calls = ia.counters.get(resource.created).is_some();
        let is_freed = level < (self.from.1 + self.to.1) / 2 && (sees_calls || exited_ns.is_none());
        let level_ns = if store.has(key) { LEVEL_NS } else { STEP_NS };
        // Without the calls, the level is only as fresh as the kernel's latest listing.
        let level_ns = if sees_calls { level_ns } else { context.next_listing_ns(level_ns) };
        if level > self.to.1 && waited_ns >= STEP_NS {
            (self.to, self.steps) = ((now_ns, level), self.steps.saturating_add(1));
            if self.steps >= LEAK_STEPS && level - self.from.1 >= LEAK_OBJECTS {
                store.write(context.world, key, now_ns, || self.note(ia, resource));
            }
        } else if is_freed || (level <= self.to.1 && waited_ns >= level_ns) {
            // A leak that has used up the device levels off too.
            if is_freed || ia.counters.get(CallsFailed) == self.failed {
                store.withdraw(key);
            }
            return None;
        }
        exited_ns.is_none().then_some(())
    }

    fn note(&self, ia: &Ia, resource: &Resource) -> FindingBuilder {
        let (rise, span_ns) = (self.to.1 - self.from.1, self.to.0.saturating_sub(self.from.0));
        let per_s = (rise as f64 * 1e9 / span_ns as f64).round();
        let (live, limit) = (ia.counters.get(resource.live).filter(|live| *live > 0), (resource.limit)(ia));
        let left = live
            .zip(limit)
            .filter(|_| per_s >= 1.0)
            .map(|(live, limit)| limit.saturating_sub(live) as f64 / per_s);
        let outlook =
            left.map(|s| format!(", which would reach the device's limit in {}", duration((s * 1e9) as u64)));
        let summary = format!(
            "Likely a leak: live {} rose by {rise} in {}, or {per_s} a second{}.",
            resource.name,
            duration(span_ns),
            outlook.unwrap_or_default()
        );
        FindingBuilder::new(summary, resource.advice)
            .severity(Severity::Warning)
            .proven(false)
            .with("resource", resource.name)
            .with("created", ia.counters.get(resource.created))
            .with("destroyed", ia.counters.get(resource.destroyed))
            .with("live", live)
            .with("per_s", per_s as u64)
            .with("device_limit", limit)
    }
}
