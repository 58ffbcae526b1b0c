//! Which listed object each address and QP number in one process stands for, although both are reused.

use foldhash::{HashMap, HashSet};
use rdmatrace_common::calls::Call;
use rdmatrace_common::functions::Role;
use rdmatrace_common::tables::Key;
use rdmatrace_common::verbs;

use super::coverage::Coverage;
use crate::model::{Ep, EpCounter, IaCounter, Id, Known, Life};
use crate::source::clock::monotonic_ns;
use crate::source::draft::{Draft, edit};

/// An open device.
pub struct Context {
    pub ia: Id,
    /// Whether we did not see it opened.
    pub late: bool,
}

/// A QP, CQ or SRQ. Its times are on the monotonic clock.
#[derive(Clone, Copy)]
pub struct Queue {
    pub id: Id,
    pub context: u64,
    /// Its own address; zero for a QP that is known only by its number.
    pub address: u64,
    /// When its creation began; zero if we did not see that.
    pub created_ns: u64,
    pub destroyed_ns: Option<u64>,
    /// Whether it has reached RTR since it was last closed.
    pub connected: bool,
}

/// What is remembered of a slot between two readings.
#[derive(Clone, Copy, Default)]
pub struct Reading {
    /// The listed object; none if the slot is of one that is not listed.
    pub id: Option<Id>,
    /// Changes whenever the slot does.
    pub signature: u64,
    /// Whether the ring was looked at since then.
    pub looked: bool,
}

/// The objects of one address space.
pub struct Objects {
    pub process: Id,
    pub pid: u32,
    pub contexts: HashMap<u64, Context>,
    /// The queues that have borne each key, oldest first. A destroyed one stays until its slot must have been read.
    queues: HashMap<Key, Vec<Queue>>,
    pub regions: HashMap<u64, Id>,
    /// How many objects at each address of each context are counted in a level: two when a creation overtakes a destruction.
    counted: HashMap<(u64, u64), u32>,
    /// The calls whose latest attempt on an IA failed.
    pub failing: HashSet<(Id, Role)>,
    pub coverage: Coverage,
    /// What was last read from each slot, by its id and its birth.
    pub readings: HashMap<(u64, u64), Reading>,
    /// Every call that returned before this moment has been taken in.
    pub answered_ns: u64,
    /// Whether the address space is gone, so that the next reading of the slots is the last.
    pub is_gone: bool,
    /// Whether its slots have been read for the last time, because nothing counts in them any more.
    pub is_frozen: bool,
    /// Whether some queue here is destroyed.
    pub has_destroyed: bool,
    destroyed: usize,
}

impl Objects {
    /// None so far.
    pub fn new(process: Id, pid: u32) -> Self {
        let (contexts, queues, regions, failing, coverage, readings) = Default::default();
        Self {
            process,
            pid,
            contexts,
            queues,
            regions,
            counted: HashMap::default(),
            failing,
            coverage,
            readings,
            answered_ns: 0,
            is_gone: false,
            is_frozen: false,
            has_destroyed: false,
            destroyed: 0,
        }
    }

    /// Lists the context at `address`, and returns its IA.
    pub fn open(
        &mut self,
        draft: &mut Draft,
        address: u64,
        device: &str,
        provider: Option<String>,
        late: bool,
    ) -> Id {
        let id = draft.ia(self.process, device);
        if let Some(ia) = edit(&mut draft.world.ias, id) {
            ia.provider = provider.or(ia.provider.take());
            if late && !std::mem::replace(&mut ia.late, true) {
                IaCounter::LIVE.into_iter().for_each(|level| ia.counters.set(level, None));
            }
        }
        self.contexts.insert(address, Context { ia: id, late });
        self.coverage.forget_context(address);
        id
    }

    /// Notes that the object of `call` is made or, if `amount` is negative, gone. Tells whether its level moves.
    ///
    /// It does not for one that was made in a way that we do not watch, as a parent domain is.
    pub fn moves_level(&mut self, call: &Call, amount: i64) -> bool {
        let key = (call.context, call.address);
        let count = self.counted.remove(&key).unwrap_or(0).checked_add_signed(amount as i32);
        self.counted.extend(count.filter(|count| *count > 0).map(|count| (key, count)));
        count.is_some()
    }

    /// The key of a CQ or SRQ, by `kind`.
    pub fn key(&self, kind: u32, address: u64) -> Key {
        Key { address, number: kind, pid: self.pid }
    }

    /// The oldest queue with `key` that is not destroyed. There are two when a creation overtakes a destruction.
    pub fn live(&mut self, key: Key) -> Option<&mut Queue> {
        self.queues.get_mut(&key)?.iter_mut().find(|queue| queue.destroyed_ns.is_none())
    }

    /// The queue that bore `key` at `time_ns`, or else the last before then.
    pub fn at(&self, key: Key, time_ns: u64) -> Option<Queue> {
        self.queues.get(&key)?.iter().rfind(|queue| queue.created_ns <= time_ns).copied()
    }

    /// The queues that exist, and the destroyed ones whose slots are still to be read.
    pub fn all(&self) -> impl Iterator<Item = (Key, &Queue)> {
        self.queues.iter().flat_map(|(key, queues)| queues.iter().map(move |queue| (*key, queue)))
    }

    /// Whether the CQ at `address` is listed.
    pub fn has_cq(&mut self, address: u64) -> bool {
        self.live(self.key(Key::CQ, address)).is_some()
    }

    /// Remembers that `id` bears `key`. A queue that we did not see created and that had the key is gone, then.
    fn bind(&mut self, draft: &mut Draft, key: Key, queue: Queue) {
        if let Some(stale) = self.live(key).filter(|stale| stale.created_ns == 0).map(|stale| stale.id) {
            self.destroy(draft, key, queue.created_ns);
            if draft.world.eps.get(&stale).is_some_and(|ep| ep.unconfirmed) {
                draft.forget(stale);
            }
        }
        self.queues.entry(key).or_default().push(queue);
    }

    /// Lists a CQ or an SRQ, by the `number` of its `key`.
    pub fn add_queue(
        &mut self,
        draft: &mut Draft,
        key: Key,
        context: u64,
        created_ns: Option<u64>,
        size: Option<u32>,
    ) -> Option<Id> {
        let (ia, created_at) = (self.contexts.get(&context)?.ia, created_ns.map(|ns| draft.moment(ns)));
        // The reading of the queues may have listed one that we did not see created.
        let id = match draft.live_handle(self.process, key.address).filter(|_| created_ns.is_none()) {
            Some(id) => id,
            None if key.number == Key::CQ => draft.add_evd(ia, key.address, size, created_at),
            None => draft.add_srq(ia, key.address, created_at),
        };
        let queue = Queue {
            id,
            context,
            address: key.address,
            created_ns: created_ns.unwrap_or(0),
            destroyed_ns: None,
            connected: false,
        };
        self.bind(draft, key, queue);
        Some(id)
    }

    /// The CQ or SRQ at `address`, which is listed if we did not see it created.
    pub fn adopt_queue(
        &mut self,
        draft: &mut Draft,
        kind: u32,
        context: u64,
        address: u64,
        size: Option<u32>,
    ) -> Option<Id> {
        let key = Some(self.key(kind, address)).filter(|_| address != 0)?;
        self.live(key).map(|queue| queue.id).or_else(|| self.add_queue(draft, key, context, None, size))
    }

    /// What `qp` says of itself.
    fn describe(&mut self, draft: &mut Draft, qp: &verbs::Qp) -> Option<Ep> {
        Some(Ep {
            ia: self.contexts.get(&qp.context)?.ia,
            qp_num: qp.qp_num,
            kind: qp.qp_type.into(),
            state: qp.state.into(),
            visible: true,
            send_cq: self.adopt_queue(draft, Key::CQ, qp.context, qp.send_cq, None),
            recv_cq: self.adopt_queue(draft, Key::CQ, qp.context, qp.recv_cq, None),
            srq: self.adopt_queue(draft, Key::SRQ, qp.context, qp.srq, None),
            ..Ep::default()
        })
    }

    /// Lists the QP at `address`, whose creation began at `created_ns`.
    pub fn add_qp(&mut self, draft: &mut Draft, address: u64, qp: &verbs::Qp, created_ns: u64) -> Option<Id> {
        let life = Life { created_ns: Some(draft.moment(created_ns)), destroyed_ns: None };
        let ep = Ep { life, ..self.describe(draft, qp)? };
        let id = draft.add_ep(ep);
        let queue =
            Queue { id, context: qp.context, address, created_ns, destroyed_ns: None, connected: false };
        self.bind(draft, Key::of_qp(self.pid, qp), queue);
        Some(id)
    }

    /// The QP at `address`, which is listed if we did not see it created. It is `in_use`, or else only found in memory.
    pub fn adopt_qp(&mut self, draft: &mut Draft, address: u64, qp: &verbs::Qp, in_use: bool) -> Option<Id> {
        let key = Key::of_qp(self.pid, qp);
        let known = self.live(key).copied().filter(|queue| draft.world.eps.contains_key(&queue.id));
        // A scan that runs long can find the remains of a QP that we saw destroyed.
        let settled =
            |queue: &Queue| queue.address != 0 && !(in_use && draft.world.eps[&queue.id].unconfirmed);
        if known.is_some_and(|queue| settled(&queue))
            || (!in_use && known.is_none() && self.queues.contains_key(&key))
        {
            return known.map(|queue| queue.id);
        }
        let found = self.describe(draft, qp)?;
        let listed = draft.ep(found.ia, found.qp_num).filter(|ep| ep.life == Life::default()).map(|ep| ep.id);
        let id = known
            .map(|queue| queue.id)
            .or(listed)
            .unwrap_or_else(|| draft.add_ep(Ep { unconfirmed: true, ..found.clone() }));
        let ep = edit(&mut draft.world.eps, id)?;
        (ep.kind, ep.send_cq, ep.recv_cq, ep.srq) = (found.kind, found.send_cq, found.recv_cq, found.srq);
        ep.unconfirmed &= !in_use;
        let connected = ep.kind.is_connected() && (2..=5).contains(&qp.state);
        if known.is_none() {
            ep.visible = true;
            let counters = &mut edit(&mut draft.world.activity, id)?.counters;
            // Another source may have listed it as unseen. Its functions are hooked, so no call has gone by.
            for (counter, blank) in draft.blank_ep.iter() {
                counters.set(
                    counter,
                    Some(counters.known(counter)).filter(|it| *it != Known::UNKNOWN).unwrap_or(blank),
                );
            }
            use EpCounter::*;
            [SendWindow, SendWindowMax, RecvDepth, RecvDepthMax]
                .into_iter()
                .for_each(|level| counters.set(level, None));
        }
        let queues = self.queues.entry(key).or_default();
        queues.retain(|queue| queue.destroyed_ns.is_some());
        queues.push(Queue { id, context: qp.context, address, created_ns: 0, destroyed_ns: None, connected });
        Some(id)
    }

    /// Marks the queue `key` as destroyed, and returns it.
    pub fn destroy(&mut self, draft: &mut Draft, key: Key, time_ns: u64) -> Option<Queue> {
        (self.destroyed, self.has_destroyed) = (self.destroyed + 1, true);
        let queue = self.live(key)?;
        queue.destroyed_ns = Some(time_ns);
        draft.end(draft.moment(time_ns), queue.id);
        Some(*queue)
    }

    /// The context at `address` is closed, and the kernel has destroyed what was left on it.
    pub fn close(&mut self, draft: &mut Draft, address: u64, time_ns: u64) {
        let left: Vec<Key> = self
            .all()
            .filter(|(_, queue)| queue.context == address && queue.destroyed_ns.is_none())
            .map(|(key, _)| key)
            .collect();
        left.into_iter().for_each(|key| _ = self.destroy(draft, key, time_ns));
        self.counted.retain(|(context, _), _| *context != address);
        self.coverage.forget_context(address);
        let Some(Context { ia, .. }) = self.contexts.remove(&address) else { return };
        if self.contexts.values().all(|context| context.ia != ia) {
            let is_left = |id: &Id| draft.world.regions.get(id).is_none_or(|region| region.ia == ia);
            let left: Vec<Id> = self.regions.extract_if(|_, id| is_left(id)).map(|(_, id)| id).collect();
            left.into_iter().for_each(|id| draft.end(draft.moment(time_ns), id));
            if let Some(ia) = edit(&mut draft.world.ias, ia) {
                IaCounter::LIVE.into_iter().for_each(|level| ia.counters.set(level, Some(0)));
            }
        }
    }

    /// The address space is gone, and its objects are `destroyed` if the process lives on. Tells whether it had any.
    pub fn finish(&mut self, draft: &mut Draft, destroyed: bool) -> bool {
        let had_objects = !self.contexts.is_empty() || !self.queues.is_empty();
        if destroyed {
            self.contexts
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|address| self.close(draft, address, monotonic_ns()));
        }
        self.is_gone = true;
        had_objects
    }

    /// How many queues were destroyed since this was last asked.
    pub fn take_destroyed(&mut self) -> usize {
        std::mem::take(&mut self.destroyed)
    }

    /// Forgets the destroyed queues, whose slots have been read.
    pub fn forget_destroyed(&mut self) {
        if !std::mem::take(&mut self.has_destroyed) {
            return;
        }
        self.queues.retain(|_, queues| {
            queues.retain(|queue| queue.destroyed_ns.is_none());
            !queues.is_empty()
        });
    }
}
