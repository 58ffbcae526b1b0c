//! Takes the probes off the data path of a process that they slow too much. Its queues are read instead.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::{Tracer, collect};
use crate::source::draft::Draft;

impl Tracer {
    /// When [`Self::keep_to_budget`] is next due, if any process can overdraw.
    pub(super) fn budget_due(&self) -> Option<Instant> {
        let budget = self.kit.budget.as_ref()?;
        self.tracees.values().any(|tracee| tracee.may_shed()).then(|| budget.due())
    }

    /// Sheds the probes of each process that has overdrawn.
    pub(super) fn keep_to_budget(&mut self, draft: &mut Draft) {
        let now = Instant::now();
        if self.budget_due().is_none_or(|due| now < due) {
            return;
        }
        let mut spent: HashMap<u32, HashMap<u32, Duration>> = HashMap::new();
        self.kit.cost.for_each_thread(&self.kit.programs, |pid, tid, time| {
            if self.tracees.get(&pid).is_some_and(|tracee| tracee.may_shed()) {
                spent.entry(pid).or_default().insert(tid, time);
            }
        });
        let threads: HashMap<u32, usize> = spent.iter().map(|(pid, threads)| (*pid, threads.len())).collect();
        let overdrawn = self.kit.budget.as_mut().map_or_else(Vec::new, |budget| budget.look(now, spent));
        for pid in &overdrawn {
            log::debug!("process {pid} is over its budget");
            self.kit.cut_calls += threads[pid] as u64;
            self.tracees.get_mut(pid).into_iter().for_each(|tracee| tracee.shed(&mut self.kit));
        }
        if !overdrawn.is_empty() {
            // What was counted so far stays, as a lower bound.
            collect::all(&self.kit, &mut self.tracees, draft, None);
        }
    }
}
