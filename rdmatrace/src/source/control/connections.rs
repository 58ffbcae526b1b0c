//! `connect` and `disconnect` for QPs that the program connects by hand.
//!
//! The connection manager moves its QPs through the same states, and has another rule. So a transition is counted
//! only after a pause, in which the kernel's source can claim the QP by giving it an address.

use std::collections::VecDeque;

use crate::model::{EpCounter, Id};
use crate::source::draft::{Draft, edit};

const PAUSE_NS: u64 = 200_000_000;

/// The transitions that are not counted yet, oldest first.
#[derive(Default)]
pub struct Connections(VecDeque<(u64, Id, EpCounter)>);

impl Connections {
    /// The EP `id` connected or disconnected at `time_ns`.
    pub fn note(&mut self, time_ns: u64, id: Id, counter: EpCounter) {
        self.0.push_back((time_ns, id, counter));
    }

    /// Counts those whose pause is over, or all on the `last` frame.
    pub fn count(&mut self, draft: &mut Draft, last: bool) {
        let now_ns = draft.now();
        self.0.retain(|&(time_ns, id, counter)| {
            let Some(ep) = draft.world.eps.get(&id).filter(|ep| ep.settings.address.is_none()) else {
                return false;
            };
            // A destroyed EP may be folded into its IA with this frame.
            let due = last || ep.life.destroyed_ns.is_some() || time_ns + PAUSE_NS <= now_ns;
            if let Some(activity) = edit(&mut draft.world.activity, id).filter(|_| due) {
                activity.counters.add(counter, 1);
            }
            !due
        });
    }
}
