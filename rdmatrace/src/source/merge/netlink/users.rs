//! Which of the kernel's RDMA users are ours, and their counts of live objects.

use std::collections::{HashMap, HashSet};

use super::track::Span;
use crate::model::{EventKind, IaCounter, IaValues, Id, Process};
use crate::source::draft::{Draft, edit};
use crate::source::netlink::{Device, Owner};
use crate::source::targets::{Scope, Targets};

/// The users of one device in one dump, as far as they are listed.
#[derive(Debug, Default)]
pub struct Listed {
    pub processes: HashMap<Owner, Id>,
    /// By process.
    pub ias: HashMap<Id, Id>,
}

/// What is remembered of users from dump to dump.
#[derive(Debug, Default)]
pub struct Users {
    modules: HashMap<String, Id>,
    /// By device, the processes that the scope does not take in, which spares asking again.
    strangers: HashMap<String, HashSet<u32>>,
    /// By IA, the latest counts, and those of them that no other source knows.
    live: HashMap<Id, (IaValues, Vec<IaCounter>)>,
}

impl Users {
    /// Lists the users of `device` that the scope takes in. Unless `lists_ias`, their IAs are left to the verbs source.
    pub fn meet(
        &mut self,
        draft: &mut Draft,
        targets: &mut Targets,
        device: &Device,
        span: &Span,
        lists_ias: Option<Arrival>,
    ) -> Listed {
        // A dump may be older than a process's exit.
        let was_alive = |process: &Process| process.exited_ns.is_none_or(|exited_ns| exited_ns >= span.start);
        let pids: HashMap<u32, Id> = draft
            .world
            .processes
            .values()
            .filter(|it| was_alive(it))
            .filter_map(|it| Some((it.pid?, it.id)))
            .collect();
        let on_device = draft.world.ias.values().filter(|ia| ia.device == device.name);
        let mut listed =
            Listed { ias: on_device.map(|ia| (ia.process, ia.id)).collect(), ..Listed::default() };
        let known_strangers = self.strangers.remove(&device.name).unwrap_or_default();
        let strangers = self.strangers.entry(device.name.clone()).or_default();
        for owner in device.users.keys() {
            let process = match owner {
                Owner::Process(pid) => {
                    let admit = || (!known_strangers.contains(pid)).then(|| targets.admit(draft, *pid))?;
                    let process = pids.get(pid).copied().or_else(admit);
                    strangers.extend(process.is_none().then_some(*pid));
                    process
                }
                Owner::Kernel(name) => (targets.scope == Scope::Host).then(|| {
                    let list = || draft.add_process(Process { comm: name.clone(), ..Process::default() });
                    *self.modules.entry(name.clone()).or_insert_with(list)
                }),
            };
            let Some(process) = process else { continue };
            listed.processes.insert(owner.clone(), process);
            if let Some(arrival) = lists_ias.filter(|_| !listed.ias.contains_key(&process)) {
                let ia = draft.ia(process, &device.name);
                listed.ias.insert(process, ia);
                targets.survey(draft, process);
                match arrival {
                    Arrival::Before => {
                        edit(&mut draft.world.ias, ia).into_iter().for_each(|ia| ia.late = true)
                    }
                    Arrival::Since => draft.event(span.end, ia, EventKind::DeviceOpened),
                }
            }
        }
        listed
    }

    /// Remembers each listed IA's live objects.
    pub fn count(&mut self, device: &Device, listed: &Listed) {
        // An object without a known owner may be anybody's, so a user who seems to have nothing may have it.
        let has_orphans = device.qps.iter().any(|qp| qp.owner.is_none());
        for ia in listed.ias.values() {
            self.live.entry(*ia).or_default().0 =
                if has_orphans { IaValues::UNKNOWN } else { device.nothing };
        }
        for (owner, process) in &listed.processes {
            if let Some(ia) = listed.ias.get(process) {
                self.live.entry(*ia).or_default().0 = device.users[owner];
            }
        }
    }

    /// Sets the live counts that no other source knows.
    pub fn publish(&mut self, draft: &mut Draft) {
        self.live.retain(|id, (live, ours)| {
            let Some(ia) = draft.world.ias.get(id) else { return false };
            let mut counters = ia.counters;
            for counter in IaCounter::LIVE {
                if counters.get(counter).is_none() && !ours.contains(&counter) {
                    ours.push(counter);
                }
            }
            ours.iter().for_each(|counter| counters.set(*counter, live.get(*counter)));
            if counters != ia.counters {
                edit(&mut draft.world.ias, *id).into_iter().for_each(|ia| ia.counters = counters);
            }
            true
        });
    }
}

/// When a user opened its device.
#[derive(Clone, Copy, Debug)]
pub enum Arrival {
    /// Before counting began.
    Before,
    Since,
}

/// Whether `process` is listed and has not exited.
pub fn is_alive(draft: &Draft, process: Id) -> bool {
    draft.world.processes.get(&process).is_some_and(|process| process.exited_ns.is_none())
}
