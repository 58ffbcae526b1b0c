//! The world that the sources write into between two frames.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::clock::monotonic_ns;
use crate::model::*;

/// How many destroyed EPs stay listed. The same number of EVDs and SRQs do.
const DESTROYED_KEPT: usize = 10_000;
/// How many deregistered regions stay known, to explain a request that still uses one.
const REGIONS_KEPT: usize = 1_000;
/// How many exited processes stay listed.
const EXITED_KEPT: usize = 1_000;
/// The most events in one frame.
const EVENTS_PER_FRAME: usize = 50_000;

/// The object `id` of `table`, to change.
pub fn edit<T: Clone>(table: &mut Table<T>, id: Id) -> Option<&mut T> {
    table.get_mut(&id).map(Arc::make_mut)
}

fn is_queue(world: &World, id: &Id) -> bool {
    world.evds.contains_key(id) || world.srqs.contains_key(id)
}

/// The present world, with the means to name, add and retire its objects.
#[derive(Debug, Default)]
pub struct Draft {
    pub world: World,
    /// What a new IA starts with: zero for each counter that some source counts, and unknown for the rest.
    pub blank_ia: IaValues,
    /// The same for a new EP.
    pub blank_ep: EpValues,
    /// The same for a new EVD.
    pub blank_evd: EvdValues,
    /// The same for a new SRQ.
    pub blank_srq: SrqValues,
    /// What a new IA has of the EPs, EVDs and SRQs that are not listed: zero where no queue can go unlisted.
    pub blank_folded: (EpValues, EvdValues, SrqValues),
    /// When counting began, on the monotonic clock.
    pub start_ns: u64,
    /// The latest EVD or SRQ at each address in each process. The kernel names them by that address.
    pub handles: HashMap<(Id, u64), Id>,
    /// When a call was last found to be missed in each process, or under no process if it may be in any.
    pub missed_ns: HashMap<Option<Id>, u64>,
    /// The process that stands for those which are no longer listed.
    earlier_processes: Option<Id>,
    /// How many EVDs and SRQs each IA has had.
    queue_counts: HashMap<Id, [u32; 2]>,
    published: World,
    events: Vec<Event>,
    events_dropped: u64,
    last_id: u64,
    live_processes: HashMap<u32, Id>,
    ias: HashMap<(Id, String), Id>,
    /// The latest EP to bear each number, destroyed or not.
    eps: HashMap<(Id, u32), Id>,
    /// What has ended, oldest first: EPs, EVDs, SRQs, regions and processes.
    ended: [VecDeque<Id>; 5],
}

impl Draft {
    /// An id that was never used.
    pub fn new_id(&mut self) -> Id {
        self.last_id += 1;
        Id(self.last_id)
    }

    /// A reading of the monotonic clock, as time since counting began.
    pub fn moment(&self, monotonic_ns: u64) -> u64 {
        monotonic_ns.saturating_sub(self.start_ns)
    }

    /// The time since counting began.
    pub fn now(&self) -> u64 {
        self.moment(monotonic_ns())
    }

    /// Records an event about the object `id`.
    pub fn event(&mut self, time_ns: u64, id: Id, what: EventKind) {
        self.event_of(time_ns, self.world.subject(id), what);
    }

    /// Records an event about something that may not be listed.
    pub fn event_of(&mut self, time_ns: u64, subject: Subject, what: EventKind) {
        if self.events.len() < EVENTS_PER_FRAME {
            self.events.push(Event { time_ns, subject, what });
        } else {
            self.events_dropped += 1;
            let detail =
                format!("{} events came too fast to list; the counters include them", self.events_dropped);
            self.world.health.note(GapKind::EventsDropped, detail);
        }
    }

    /// Says in health that verbs calls were or may have been missed: in process `pid`, or else in any.
    pub fn miss(&mut self, kind: GapKind, pid: Option<u32>, detail: impl Into<String>) {
        self.world.health.complete = false;
        let whose = pid.map(|pid| self.process(pid));
        let is_news = self.world.health.note_of(kind, pid, detail);
        // A loss that is told again with each frame is no new one; nor does one of control calls touch the data path.
        let is_of_data = !matches!(kind, GapKind::NoSymbols | GapKind::NoGate);
        if is_of_data && (is_news || kind == GapKind::HookedLate) && whose != Some(None) {
            self.missed_ns.insert(whose.flatten(), self.now());
        }
    }

    /// Lists a process, under a new id.
    pub fn add_process(&mut self, process: Process) -> Id {
        let id = self.new_id();
        self.live_processes.extend(process.pid.map(|pid| (pid, id)));
        self.world.processes.insert(id, Arc::new(Process { id, ..process }));
        id
    }

    /// The listed process that has `pid` now.
    pub fn process(&self, pid: u32) -> Option<Id> {
        self.live_processes.get(&pid).copied()
    }

    /// The IA of `process` on `device`, if it is listed.
    pub fn listed_ia(&self, process: Id, device: &str) -> Option<Id> {
        self.ias.get(&(process, device.to_owned())).copied()
    }

    /// The IA of `process` on `device`, which is listed if it is new.
    pub fn ia(&mut self, process: Id, device: &str) -> Id {
        if let Some(id) = self.listed_ia(process, device) {
            return id;
        }
        let (id, key) = (self.new_id(), (process, device.to_owned()));
        let ia = Ia {
            id,
            process,
            device: device.to_owned(),
            counters: self.blank_ia,
            folded: self.blank_folded.0,
            folded_evds: self.blank_folded.1,
            folded_srqs: self.blank_folded.2,
            ..Ia::default()
        };
        self.world.ias.insert(id, Arc::new(ia));
        self.ias.insert(key, id);
        id
    }

    /// Adds to a counter of an IA.
    pub fn count(&mut self, ia: Id, counter: IaCounter, amount: u64) {
        if let Some(ia) = edit(&mut self.world.ias, ia) {
            ia.counters.add(counter, amount);
        }
    }

    /// Lists an EP, under a new id and with blank activity.
    pub fn add_ep(&mut self, ep: Ep) -> Id {
        let id = self.new_id();
        self.eps.insert((ep.ia, ep.qp_num), id);
        let latency = ep.visible.then(Default::default);
        let activity = EpActivity { id, counters: self.blank_ep, latency, ..EpActivity::default() };
        self.world.activity.insert(id, Arc::new(activity));
        self.world.eps.insert(id, Arc::new(Ep { id, ..ep }));
        id
    }

    /// Lists an EP whose verbs calls nobody sees.
    pub fn add_unseen_ep(&mut self, ep: Ep) -> Id {
        let id = self.add_ep(ep);
        self.unsee(id);
        id
    }

    /// Forgets what verbs calls have told of the data path of the EP `id`.
    pub fn unsee(&mut self, id: Id) {
        if let Some(activity) = edit(&mut self.world.activity, id) {
            let counted = std::mem::replace(&mut activity.counters, EpValues::UNKNOWN);
            for counter in [EpCounter::Connect, EpCounter::Disconnect] {
                activity.counters.set(counter, counted.known(counter));
            }
            (activity.latency, activity.oldest_ns, activity.waiting) = (None, None, None);
        }
    }

    /// The id, the number and the life of a new EVD (`kind` 0) or SRQ (1), which its process has at `address`.
    fn name_queue(&mut self, ia: Id, kind: usize, address: u64, created_ns: Option<u64>) -> (Id, u32, Life) {
        let id = self.new_id();
        self.handles.extend(self.world.ias.get(&ia).map(|ia| ((ia.process, address), id)));
        let count = &mut self.queue_counts.entry(ia).or_default()[kind];
        *count += 1;
        (id, *count - 1, Life { created_ns, destroyed_ns: None })
    }

    /// Lists an EVD, under a new id and with blank counters.
    pub fn add_evd(&mut self, ia: Id, address: u64, size: Option<u32>, created_ns: Option<u64>) -> Id {
        let (id, number, life) = self.name_queue(ia, 0, address, created_ns);
        self.world.evds.insert(id, Arc::new(Evd { id, ia, number, size, life, counters: self.blank_evd }));
        id
    }

    /// Likewise an SRQ.
    pub fn add_srq(&mut self, ia: Id, address: u64, created_ns: Option<u64>) -> Id {
        let (id, number, life) = self.name_queue(ia, 1, address, created_ns);
        self.world.srqs.insert(
            id,
            Arc::new(Srq { id, ia, number, life, counters: self.blank_srq, capacity_bytes: None }),
        );
        id
    }

    /// The latest EP of `ia` to bear `qp_num`, which may have been destroyed.
    pub fn ep(&self, ia: Id, qp_num: u32) -> Option<&Ep> {
        self.world.eps.get(self.eps.get(&(ia, qp_num))?).map(Arc::as_ref)
    }

    /// The listed EVD or SRQ that `process` has at `address`.
    pub fn handle(&self, process: Id, address: u64) -> Option<Id> {
        self.handles.get(&(process, address)).copied().filter(|id| is_queue(&self.world, id))
    }

    /// The same, unless it is destroyed.
    pub fn live_handle(&self, process: Id, address: u64) -> Option<Id> {
        let World { evds, srqs, .. } = &self.world;
        let life = |id: &Id| evds.get(id).map(|evd| evd.life).or_else(|| srqs.get(id).map(|srq| srq.life));
        self.handle(process, address).filter(|id| life(id).is_some_and(|life| life.destroyed_ns.is_none()))
    }

    /// Moves an EP to `state`, with an event if that is a change.
    pub fn set_state(&mut self, time_ns: u64, id: Id, to: QpState, asked: bool) {
        let Some(from) = self.world.eps.get(&id).map(|ep| ep.state).filter(|from| *from != to) else {
            return;
        };
        if let Some(ep) = edit(&mut self.world.eps, id) {
            ep.state = to;
            ep.state_ns = Some(time_ns);
            ep.reset_ns = (to == QpState::Reset).then_some(time_ns).or(ep.reset_ns);
        }
        if from != QpState::Unknown || asked {
            self.event(time_ns, id, EventKind::QpState { from, to, asked });
        }
    }

    /// Marks an EP, EVD, SRQ or region as destroyed, or a process as exited. Only the first time counts.
    pub fn end(&mut self, time_ns: u64, id: Id) {
        let world = &mut self.world;
        let moments = [
            edit(&mut world.eps, id).map(|ep| &mut ep.life.destroyed_ns),
            edit(&mut world.evds, id).map(|evd| &mut evd.life.destroyed_ns),
            edit(&mut world.srqs, id).map(|srq| &mut srq.life.destroyed_ns),
            edit(&mut world.regions, id).map(|region| &mut region.life.destroyed_ns),
            edit(&mut world.processes, id).map(|process| &mut process.exited_ns),
        ];
        for (moment, ended) in moments.into_iter().zip(&mut self.ended) {
            if let Some(moment @ None) = moment {
                *moment = Some(time_ns);
                ended.push_back(id);
            }
        }
        if let Some(pid) = world.processes.get(&id).and_then(|process| process.pid)
            && self.live_processes.get(&pid) == Some(&id)
        {
            self.live_processes.remove(&pid);
            self.event(time_ns, id, EventKind::Exited);
        }
    }

    /// The frame of what changed since the last one. The sources must have read the final counts of whatever ended.
    ///
    /// `finish` has the last word on the world that is published. What it changes does not stay in the draft.
    pub fn publish(&mut self, finish: impl FnOnce(&Self, &mut World)) -> Frame {
        self.forget_the_oldest();
        self.world.time_ns = self.now();
        let (mut events, mut world) = (std::mem::take(&mut self.events), self.world.clone());
        events.sort_by_key(|event| event.time_ns);
        finish(self, &mut world);
        let frame = Frame { events, key: self.published.time_ns == 0, ..world.frame_since(&self.published) };
        self.published = world;
        frame
    }

    /// Stops listing what ended longest ago, beyond the limits. The sources must have read its final counts.
    pub fn forget_the_oldest(&mut self) {
        let kept = [DESTROYED_KEPT, DESTROYED_KEPT, DESTROYED_KEPT, REGIONS_KEPT, EXITED_KEPT];
        let oldest = |(ended, kept): (&mut VecDeque<Id>, usize)| {
            ended.drain(..ended.len().saturating_sub(kept)).collect::<Vec<_>>()
        };
        for id in self.ended.iter_mut().zip(kept).flat_map(oldest).collect::<Vec<_>>() {
            self.forget(id);
        }
        if self.handles.len() > 2 * (self.world.evds.len() + self.world.srqs.len()) {
            self.handles.retain(|_, id| is_queue(&self.world, id));
        }
    }

    /// Stops listing an object. Its counts go to its IA, and those of a process to the one that stands for such.
    pub fn forget(&mut self, id: Id) {
        let world = &mut self.world;
        if let Some(ep) = world.eps.remove(&id) {
            if self.eps.get(&(ep.ia, ep.qp_num)) == Some(&id) {
                self.eps.remove(&(ep.ia, ep.qp_num));
            }
            if let (Some(activity), Some(ia)) = (world.activity.remove(&id), edit(&mut world.ias, ep.ia)) {
                ia.fold(&activity);
            }
        } else if let Some(evd) = world.evds.remove(&id) {
            edit(&mut world.ias, evd.ia).into_iter().for_each(|ia| ia.folded_evds.absorb(&evd.counters));
        } else if let Some(srq) = world.srqs.remove(&id) {
            edit(&mut world.ias, srq.ia).into_iter().for_each(|ia| ia.folded_srqs.absorb(&srq.counters));
        } else if world.regions.remove(&id).is_none() && world.processes.contains_key(&id) {
            self.forget_process(id);
        }
    }

    fn forget_process(&mut self, process: Id) {
        let world = &self.world;
        let ias: Vec<Id> = world.ias.values().filter(|ia| ia.process == process).map(|ia| ia.id).collect();
        let owners = (world.eps.values().map(|ep| (ep.id, ep.ia)))
            .chain(world.evds.values().map(|evd| (evd.id, evd.ia)))
            .chain(world.srqs.values().map(|srq| (srq.id, srq.ia)))
            .chain(world.regions.values().map(|region| (region.id, region.ia)));
        let objects: Vec<Id> = if ias.is_empty() {
            Vec::new()
        } else {
            owners.filter(|(_, ia)| ias.contains(ia)).map(|(id, _)| id).collect()
        };
        for id in objects {
            self.forget(id);
        }
        let missed_ns = self.missed_ns.remove(&Some(process));
        if !ias.is_empty() {
            let earlier = self.count_earlier_process();
            self.missed_ns.extend(missed_ns.map(|missed_ns| (Some(earlier), missed_ns)));
            for gone in ias.iter().filter_map(|id| self.world.ias.remove(id)).collect::<Vec<_>>() {
                self.ias.remove(&(process, gone.device.clone()));
                self.queue_counts.remove(&gone.id);
                let id = self.ia(earlier, &gone.device);
                edit(&mut self.world.ias, id).into_iter().for_each(|ia| ia.fold_ia(&gone));
            }
        }
        if let Some(pid) = self.world.processes.remove(&process).and_then(|process| process.pid)
            && self.process(pid) == Some(process)
        {
            self.live_processes.remove(&pid);
        }
    }

    /// The process that stands for those which are no longer listed, which is now for one more.
    fn count_earlier_process(&mut self) -> Id {
        let first = Process {
            comm: "earlier processes".to_owned(),
            exited_ns: Some(self.now()),
            ..Process::default()
        };
        let id = self.earlier_processes.unwrap_or_else(|| self.add_process(first));
        self.earlier_processes = Some(id);
        if let Some(process) = edit(&mut self.world.processes, id) {
            *process.stands_for.get_or_insert(0) += 1;
        }
        id
    }
}
