//! The rules that name causes. Each family looks at what a frame changed, and at the few objects that it awaits.

mod accounting;
mod calls;
mod completions;
mod context;
mod crossings;
mod describe;
mod failures;
mod leaks;
mod memory;
mod peers;
mod ports;
mod rails;
mod refusals;
mod rnr_delay;
mod setup;
mod stalls;
mod store;
#[cfg(test)]
mod tests;
mod visibility;

pub use describe::MEMLOCK_REMEDY;
pub use ports::RECUR_NS;
pub use stalls::{FOUND_STALLED_NS, STALLED_NS};
pub use visibility::{bypass_remedy, obstacle};

use self::context::RuleContext;
use self::peers::Peers;
use self::store::FindingStore;
use crate::model::{Engine, Finding, Frame, SECOND_NS, World};

/// The span over which rates are compared: a second, less the jitter of frames.
const STEP_NS: u64 = SECOND_NS * 9 / 10;

/// The findings so far, and what the rules remember.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    store: FindingStore,
    peers: Peers,
    ports: ports::Ports,
    setup: setup::Attempts,
    failures: failures::Failures,
    rnr_delay: rnr_delay::RnrDelays,
    stalls: stalls::Stalls,
    refusals: refusals::Refusals,
    leaks: leaks::Leaks,
    rails: rails::Rails,
    accounting: accounting::Audit,
}

impl Findings {
    /// Takes in `frame`, which has turned `previous` into `world`.
    pub fn step(&mut self, engine: Engine, previous: &World, world: &World, frame: &Frame) {
        // A keyframe repeats what has not changed, and does not say what has gone.
        let difference = frame.key.then(|| world.frame_since(previous));
        let changed = difference.as_ref().unwrap_or(frame);
        self.peers.step(previous, changed);
        let (events, is_last, peers, store) = (&frame.events[..], frame.last, &self.peers, &mut self.store);
        let context = &RuleContext { engine, previous, world, changed, events, is_last, peers };
        // Causes come before their symptoms, which look in the store for them.
        self.ports.step(context, store);
        self.setup.step(context, store);
        self.failures.step(context, store);
        self.rnr_delay.step(context, store);
        self.stalls.step(context, store, &self.rnr_delay);
        self.refusals.step(context, store);
        self.leaks.step(context, store);
        self.rails.step(context, store);
        visibility::step(context, store);
        self.accounting.step(context, store);
        changed.forgotten.iter().for_each(|id| store.forget(*id));
    }

    /// The gravest first, and among equals the earliest.
    pub fn list(&self) -> Vec<Finding> {
        self.store.list()
    }
}
