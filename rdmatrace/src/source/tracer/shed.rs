//! Takes the probes off the data path of a process that they slow too much. Its queues are read instead.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rdmatrace_common::functions::Role;

use super::{Tracer, collect};
use crate::source::draft::Draft;

/// The calls that seem never to have returned, only because the probe on their exit was shed before that on their entry.
#[derive(Default)]
pub struct CutCalls {
    seen: u64,
    /// The threads that were shed. Each may yet show one more.
    threads: u64,
    is_rising: bool,
}

impl CutCalls {
    /// Whether some of the `abandoned` calls so far are not of this kind. `is_closing` tells if probes are still going.
    pub fn leaves_some(&mut self, abandoned: u64, is_closing: bool) -> bool {
        if self.is_rising {
            (self.seen, self.is_rising) = (abandoned, is_closing);
        }
        abandoned > self.seen + self.threads
    }
}

impl Tracer {
    /// Tells the budget of a control call of process `pid`.
    pub(super) fn charge(&mut self, pid: u32, role: Role) {
        let Some(budget) = &mut self.kit.budget else { return };
        budget.excuse(pid, self.kit.cost.of_control_call());
        if matches!(role, Role::ModifyQp | Role::FirstUseQp | Role::FirstUseCq) {
            budget.alert(Instant::now());
        }
    }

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
            if self.tracees.get(&pid).is_some_and(|tracee| !tracee.is_shed()) {
                spent.entry(pid).or_default().insert(tid, time);
            }
        });
        let threads: HashMap<u32, usize> = spent.iter().map(|(pid, threads)| (*pid, threads.len())).collect();
        let overdrawn = self.kit.budget.as_mut().map_or_else(Vec::new, |budget| budget.look(now, spent));
        let overdrawn: Vec<u32> = overdrawn.into_iter().filter(|pid| self.tracees[pid].may_shed()).collect();
        for pid in &overdrawn {
            log::debug!("process {pid} is over its budget");
            self.kit.cut_calls.threads += threads[pid] as u64;
            self.kit.cut_calls.is_rising = true;
            self.tracees.get_mut(pid).into_iter().for_each(|tracee| tracee.shed(&mut self.kit));
        }
        if !overdrawn.is_empty() {
            // What was counted so far stays, as a lower bound.
            collect::all(&self.kit, &mut self.tracees, draft, None);
        }
    }
}
