//! Reads the slots of every queue into the draft, and frees those of queues that are gone.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use rdmatrace_common::count::life;
use rdmatrace_common::inline::{CqSlot, QUEUES_MAX, QpSlot, Slot, Table};
use rdmatrace_common::request::Request;
use rdmatrace_common::tables::{
    CHUNK_REQUESTS, Chunk, Cq, Identity, Key, MAX_QUEUES, Qp, Shared, cell, matching, stage,
};
use rdmatrace_common::verbs;
use zerocopy::FromZeros;

use super::activity::{self, Clock};
use super::objects::Objects;
use super::probes::programs::Programs;
use super::tracee::Tracee;
use super::{Kit, inline};
use crate::model::{
    Counter, Engine, EpCounter, EvdCounter, Happening, Id, QpState, QpType, SrqCounter, SrqValues,
};
use crate::source::draft::{Draft, edit, monotonic_ns};

/// How long a queue must stand still before its oldest request is looked up.
const STILL_NS: u64 = 50_000_000;

/// From here on, a CQ's counters come from the probes under either engine.
const WAITS: usize = EvdCounter::Waits as usize;
/// How long after its wrapper gave a queue a slot the call that made it may take to return.
const RETURN_NS: u64 = 1_000_000_000;

/// What is remembered of a slot between two readings.
#[derive(Clone, Copy, Default)]
pub struct Reading {
    /// The listed object; none if the slot is of one that is not listed.
    id: Option<Id>,
    /// Changes whenever the slot does.
    signature: u64,
    /// Whether the ring was looked at since then.
    looked: bool,
}

/// What the reading of all CQs tells the reading of the QPs.
#[derive(Default)]
struct Doubts {
    /// The EVDs that had a completion whose QP is unknown.
    strays: HashSet<Id>,
    /// The slots of the QPs whose latest receive was not read.
    unread: HashSet<u64>,
    /// Whether a program may just be reading the fields of a completion.
    is_unsettled: bool,
}

/// Reads every slot in the kernel. Those of the process `gone` are freed, as are those of destroyed queues.
///
/// Tells whether a completion was caught half read, which only another reading can tell from one that never will be.
pub fn all(kit: &Kit, tracees: &mut HashMap<u32, Tracee>, draft: &mut Draft, gone: Option<u32>) -> bool {
    let (programs, mut doubts) = (&kit.programs, Doubts::default());
    let in_kernel = if kit.engine == Engine::Probe { EvdCounter::ALL } else { &EvdCounter::ALL[WAITS..] };
    let free = |identity: &Identity, is_over: bool| {
        let (key, is_over) = (identity.key(), is_over || gone == Some(identity.key().pid));
        if is_over && programs.index.get(key) == Some(identity.id.get() as u32) {
            programs.index.remove(key);
        }
        is_over
    };
    programs.cqs.retain(|_, slot| {
        let tracee = tracees.get_mut(&slot.identity.key().pid);
        !slot.identity.born_ns.is_set()
            || !free(
                &slot.identity,
                tracee.is_none_or(|tracee| cq(&mut tracee.objects, draft, slot, &mut doubts, in_kernel)),
            )
    });
    programs.qps.retain(|id, slot| {
        let chunk_key = |index: u64| (u64::from(*id) << 32) | (index / CHUNK_REQUESTS);
        let mut chunk: Option<(u64, Option<Chunk>)> = None;
        let ring = |index: u64| {
            chunk.take_if(|(key, _)| *key != chunk_key(index));
            let (_, chunk) =
                chunk.get_or_insert_with(|| (chunk_key(index), programs.chunks.get(chunk_key(index))));
            Some(chunk.as_ref()?[(index % CHUNK_REQUESTS) as usize].get())
        };
        let tracee = tracees.get_mut(&slot.identity.key().pid);
        let is_over = slot.identity.born_ns.is_set()
            && free(&slot.identity, tracee.is_none_or(|tracee| qp(tracee, draft, slot, &doubts, ring)));
        if is_over {
            (0..slot.ring_len.get())
                .step_by(CHUNK_REQUESTS as usize)
                .for_each(|index| programs.chunks.remove(chunk_key(index)));
            programs.globals().shared.ring_requests.fetch_add(slot.ring_len.get().wrapping_neg());
        }
        !is_over
    });
    for tracee in tracees.values_mut() {
        doubts.unread.clear();
        if let Some(wrappers) = tracee.wrappers.take() {
            wrappers.table().into_iter().for_each(|table| inside(tracee, draft, table, &mut doubts));
            tracee.wrappers = Some(wrappers);
        }
        if tracee.objects.is_blind {
            blind(&tracee.objects, draft);
        }
        tracee.objects.forget_destroyed();
    }
    apply_doubts(draft, &doubts);
    doubts.is_unsettled
}

/// Reads every slot in the `table` that the wrappers inside `tracee` count in.
fn inside(tracee: &mut Tracee, draft: &mut Draft, table: &Table, doubts: &mut Doubts) {
    // A slot that is dead and was never born lost a race to be its queue's.
    fn each<T: Slot>(table: &Table, mut read: impl FnMut(&T) -> bool) {
        for (id, slot) in T::pool(table).used() {
            if if slot.identity().born_ns.is_set() { read(slot) } else { slot.identity().dead.is_set() } {
                table.release(slot);
                T::pool(table).free(id);
            }
        }
    }
    each(table, |slot: &CqSlot| cq(&mut tracee.objects, draft, &slot.cq, doubts, &EvdCounter::ALL[..WAITS]));
    each(table, |slot: &QpSlot| {
        let ring = |index| Some(table.place(slot, index, false)?.get());
        let is_over = qp(tracee, draft, &slot.qp, doubts, ring);
        if is_over {
            slot.chunks.iter().for_each(|id| table.chunks.free(id.get()));
            table.shared.ring_requests.fetch_add(slot.qp.ring_len.get().wrapping_neg());
        }
        is_over
    });
    shared_losses(&table.shared, QUEUES_MAX, draft);
    let (health, pid) = (&mut draft.world.health, tracee.objects.pid);
    if table.races.is_set() {
        health.miss(
            "counts-raced",
            format!(
                "in process {pid}, a thread stood still for too long while it counted, and counts may be lost"
            ),
        );
    }
    if table.forked_calls.is_set() && tracee.is_launched {
        health.miss(
            "forked",
            format!(
                "a child of process {pid} uses queues that it inherited, which only `--engine probe` counts"
            ),
        );
    }
}

/// Makes null what the data path of `objects` would have told.
fn blind(objects: &Objects, draft: &mut Draft) {
    for (_, queue) in objects.all() {
        let world = &mut draft.world;
        edit(&mut world.eps, queue.id).into_iter().for_each(|ep| ep.visible = false);
        edit(&mut world.srqs, queue.id).into_iter().for_each(|srq| srq.counters = SrqValues::UNKNOWN);
        edit(&mut world.evds, queue.id).into_iter().for_each(|evd| {
            EvdCounter::ALL[..WAITS].iter().for_each(|counter| evd.counters.set(*counter, None))
        });
    }
}

/// The reading of the slot `identity`, and whether its queue is gone, so that this one is the last.
///
/// None if the call that made the queue is still to be answered.
fn join(objects: &mut Objects, draft: &mut Draft, identity: &Identity) -> Option<(Reading, bool)> {
    let (key, born_ns) = (Key { pid: objects.pid, ..identity.key() }, identity.born_ns.get());
    let known = objects.readings.get(&(identity.id.get(), born_ns)).copied();
    if let Some(reading) = known.filter(|_| !objects.has_destroyed) {
        return Some((reading, false));
    }
    let queue = objects
        .at(key, born_ns)
        .filter(|queue| queue.destroyed_ns.is_none_or(|destroyed_ns| destroyed_ns >= born_ns));
    let reading = match known {
        Some(reading) => reading,
        None if born_ns > objects.answered_ns && queue.is_none_or(|queue| queue.destroyed_ns.is_none()) => {
            return None;
        }
        None if queue.is_none()
            && !identity.late.is_set()
            && !objects.is_gone
            && monotonic_ns() < born_ns.saturating_add(RETURN_NS) =>
        {
            return None;
        }
        None => {
            // A QP can be met as a bare number in a completion. If it was destroyed already, it stays unlisted.
            let bare = verbs::Qp {
                context: key.address,
                qp_num: key.number,
                state: u32::MAX,
                qp_type: u32::MAX,
                ..FromZeros::new_zeroed()
            };
            let is_bare = key.number < Key::CQ && objects.at(key, born_ns).is_none();
            let id = queue
                .map(|queue| queue.id)
                .filter(|id| key.number >= Key::CQ || draft.world.eps.contains_key(id));
            let id = id
                .or_else(|| (is_bare || queue.is_some()).then(|| objects.adopt_qp(draft, 0, &bare, true))?);
            Reading { id, ..Reading::default() }
        }
    };
    let is_over = reading.id.is_none() || queue.is_some_and(|queue| queue.destroyed_ns.is_some());
    Some((reading, is_over))
}

fn remember(objects: &mut Objects, identity: &Identity, reading: Reading, is_over: bool) -> bool {
    let slot = (identity.id.get(), identity.born_ns.get());
    match is_over {
        true => objects.readings.remove(&slot),
        false => objects.readings.insert(slot, reading),
    };
    is_over
}

/// Reads the `counters` of a CQ's slot, and tells whether the slot can be freed.
fn cq(
    objects: &mut Objects,
    draft: &mut Draft,
    slot: &Cq,
    doubts: &mut Doubts,
    counters: &[EvdCounter],
) -> bool {
    use EvdCounter::*;
    let Some((mut reading, is_over)) = join(objects, draft, &slot.identity) else { return false };
    let cell = |counter: EvdCounter| slot.cells[counter as usize].get();
    // A program reads a completion's fields at once, so what it has not read by the next reading it never will.
    let is_left = is_over || objects.is_gone || reading.signature == cell(Completions);
    doubts.is_unsettled |= !is_left && matches!(slot.present.stage.get(), stage::STRAY | stage::UNREAD);
    reading.signature = cell(Completions);
    if slot.strays.is_set() || (is_left && slot.present.stage.get() == stage::STRAY) {
        doubts.strays.extend(reading.id);
    }
    if is_left && slot.present.stage.get() == stage::UNREAD {
        doubts.unread.insert(slot.present.qp.get());
    }
    if let Some(evd) = reading.id.and_then(|id| draft.world.evds.get_mut(&id)) {
        let mut values = evd.counters;
        for &counter in
            counters.iter().filter(|counter| **counter != CmEvents && evd.counters.get(**counter).is_some())
        {
            let parts: &[EvdCounter] = match counter {
                Polls => &[PollsFound, PollsEmpty, PollsFailed],
                Events => &[Waits],
                _ => &[counter],
            };
            values.set(counter, Some(parts.iter().fold(0, |sum: u64, part| sum.wrapping_add(cell(*part)))));
        }
        if values != evd.counters {
            Arc::make_mut(evd).counters = values;
        }
    }
    remember(objects, &slot.identity, reading, is_over)
}

/// Reads the slot of a QP or an SRQ, whose ring `ring` reads, and tells whether the slot can be freed.
fn qp(
    tracee: &mut Tracee,
    draft: &mut Draft,
    slot: &Qp,
    doubts: &Doubts,
    ring: impl FnMut(u64) -> Option<Request>,
) -> bool {
    let Some((mut reading, is_over)) = join(&mut tracee.objects, draft, &slot.identity) else { return false };
    let key = slot.identity.key();
    tracee.check_first_build(draft, (key.address, key.number), slot.first_build_ns.get());
    let is_unread = slot.recv_unread.is_set() || doubts.unread.contains(&slot.identity.id.get());
    let moving = [
        &slot.head,
        &slot.tail,
        &slot.recv_dropped,
        &slot.failures[0].time_ns,
        &slot.failures[0].vendor_error,
        &slot.failures[1].time_ns,
    ];
    let times = slot.timings.iter().map(|timing| &timing.total_ns);
    let signature = slot
        .cells
        .iter()
        .chain(moving)
        .chain(times)
        .fold(1 + u64::from(is_unread), |sum, word| sum.wrapping_add(word.get()));
    let is_still =
        slot.head.get() != slot.tail.get() && monotonic_ns().saturating_sub(slot.oldest_ns.get()) > STILL_NS;
    if let Some(id) = reading.id.filter(|_| signature != reading.signature || (is_still && !reading.looked)) {
        (reading.signature, reading.looked) = (signature, is_still);
        let clock = Clock { start_ns: draft.start_ns };
        let waiting = is_still.then(|| activity::waiting(clock, slot, ring)).flatten();
        if key.number == Key::SRQ {
            srq(draft, id, slot);
        } else if let (Some(ep), Some(old)) = (draft.world.eps.get(&id), draft.world.activity.get_mut(&id)) {
            let mut new = crate::model::EpActivity { waiting, ..activity::read(clock, slot, ep, old) };
            if is_unread {
                activity::forget_receive_kinds(&mut new);
            }
            let has_news = new.trouble.is_some() || ep.unconfirmed || !ep.visible;
            let old = std::mem::replace(old, Arc::new(new));
            if has_news {
                follow_up(draft, id, slot, old.trouble.as_deref().cloned().unwrap_or_default());
            }
        }
        notes(draft, slot, is_unread);
    }
    remember(&mut tracee.objects, &slot.identity, reading, is_over)
}

fn srq(draft: &mut Draft, id: Id, slot: &Qp) {
    let Some(srq) = edit(&mut draft.world.srqs, id) else { return };
    let cells = [EpCounter::PostRecv, EpCounter::PostRecvBytes, EpCounter::PostRefused];
    SrqCounter::ALL
        .iter()
        .zip(cells)
        .for_each(|(counter, cell)| srq.counters.set(*counter, Some(slot.cell(cell).get())));
    srq.capacity_bytes = activity::capacity_bytes(slot);
}

/// Draws what follows for an EP from its new activity: that it is in use, and that it has failed since `old`.
fn follow_up(draft: &mut Draft, id: Id, slot: &Qp, old: crate::model::Trouble) -> Option<()> {
    let ep = draft.world.eps.get(&id)?;
    let (kind, changed_ns) = (ep.kind, ep.state_ns);
    if ep.unconfirmed || (!ep.visible && slot.posts() > 0) {
        let ep = edit(&mut draft.world.eps, id)?;
        (ep.unconfirmed, ep.visible) = (false, true);
    }
    let trouble = draft.world.activity.get(&id)?.trouble.as_deref()?;
    let error = trouble.first_error.filter(|_| old.first_error.is_none());
    let flush = trouble.first_flush.filter(|_| old.first_flush.is_none());
    if let Some(error) = error {
        draft.event(error.time_ns, id, Happening::CompletionError { status: error.status });
    }
    // Only a reliable QP stops whole at any error. The program may also have reset it since.
    let failure = error
        .or(flush)
        .filter(|failure| kind == QpType::Rc && changed_ns.is_none_or(|ns| ns < failure.time_ns))?;
    draft.set_state(failure.time_ns, id, QpState::Err, false);
    None
}

fn notes(draft: &mut Draft, slot: &Qp, is_unread: bool) {
    let health = &mut draft.world.health;
    if slot.cells[cell::UNREAD].is_set() {
        health.miss("unread", "some requests could not be read whole, or came in a list of more than 65,536");
    }
    if is_unread {
        health.note("fields-unread", "after ibv_start_poll the program does not read the opcode, length and flags of its receives, so their kinds and bytes are unknown; `--engine inline` can read them");
    }
    match slot.matching.get() {
        matching::LOST => health.note("timing-lost", "a QP had more requests outstanding than its ring holds, or a completion fitted none, so its latency and send window are unknown"),
        matching::UNSURE if slot.cell(EpCounter::SendCompletions).get() > 2 => health.note("timing-unsure", "a QP was busy when we attached and repeats one wr_id, so its latency and send window are unknown; launch the program with `--` to see them"),
        _ => {}
    }
}

/// Makes null what stray completions and unseen traffic leave unknown.
fn apply_doubts(draft: &mut Draft, doubts: &Doubts) {
    let world = &mut draft.world;
    if !doubts.strays.is_empty() {
        world.health.note("completions-unattributed", "after ibv_start_poll some completions could not be told apart by QP, so the completion counters, latency and windows of that CQ's QPs are unknown; the CQ's own are exact");
    }
    let is_stray = |cq: Option<Id>| cq.is_some_and(|cq| doubts.strays.contains(&cq));
    for ep in world.eps.values().filter(|ep| !ep.visible || is_stray(ep.send_cq) || is_stray(ep.recv_cq)) {
        let Some(known) = edit(&mut world.activity, ep.id) else { continue };
        // A queue to which nothing was ever posted has had no completion.
        let is_used = |posts: Option<u64>| posts != Some(0) || ep.life.created_ns.is_none();
        if !ep.visible {
            activity::forget_all(known);
        }
        if is_stray(ep.send_cq) && is_used(known.counters.posts()) {
            activity::forget_sends(known);
        }
        if is_stray(ep.recv_cq) && (ep.srq.is_some() || is_used(known.counters.get(EpCounter::PostRecv))) {
            activity::forget_receives(known);
        }
    }
}

/// The address, the context and the members of each CQ, from all the `qps` of a process.
pub fn cq_members(qps: &[(u64, verbs::Qp)]) -> impl Iterator<Item = (u64, u64, u64)> {
    let mut cqs: BTreeMap<u64, (u64, u64)> = BTreeMap::new();
    for (_, qp) in qps {
        for address in HashSet::from([qp.send_cq, qp.recv_cq]).into_iter().filter(|address| *address != 0) {
            cqs.entry(address).or_insert((qp.context, 0)).1 += life::membership(qp);
        }
    }
    cqs.into_iter().map(|(address, (context, members))| (address, context, members))
}

/// Fills in the slot of a CQ whose `members` a scan has found.
pub fn seed(slot: &Cq, context: u64, members: u64) {
    life::cq_began(slot, context, false);
    slot.qps.set(members);
    slot.counted.set(1);
}

/// Tells the probes which QPs each CQ has, from a scan of all of a process's memory.
pub fn seed_cqs(programs: &Programs, pid: u32, qps: &[(u64, verbs::Qp)]) {
    for (address, context, members) in cq_members(qps) {
        let (id, key, slot) = (
            programs.globals().last_id.fetch_add(1) + 1,
            Key { address, number: Key::CQ, pid },
            Cq::new_zeroed(),
        );
        slot.identity.begin(id, key, true);
        slot.identity.born_ns.set(monotonic_ns());
        seed(&slot, context, members);
        if programs.cqs.insert(id as u32, slot, false).is_ok()
            && programs.index.insert(key, id as u32, false).is_err()
        {
            programs.cqs.remove(id as u32);
        }
    }
}

/// Frees what the kernel keeps by address and by thread for process `pid`.
pub fn forget_process(kit: &mut Kit, pid: u32, had_objects: bool) {
    let programs = &kit.programs;
    kit.cost.retire(programs, u64::from(pid) << 32 | u64::from(pid));
    if programs.settings.cookies == 0 {
        programs.points.retain(|point, _| point.pid != u64::from(pid));
    }
    if had_objects {
        programs.known.retain(|point, _| point.pid != u64::from(pid));
    }
}

/// Puts what an engine could not count in `health`.
fn shared_losses(shared: &Shared, max_queues: usize, draft: &mut Draft) {
    let (unread, unlisted) = (shared.unread_calls.get(), shared.unlisted_calls.get());
    if unread > 0 {
        draft.world.health.miss("unread-calls", format!("the arguments of {unread} calls could not be read"));
    }
    if unlisted > 0 {
        let detail = format!(
            "{unlisted} calls were not counted, because the tables are full: they hold {max_queues} QPs, as many CQs, and 16384 threads"
        );
        draft.world.health.miss("tables-full", detail);
    }
}

/// Puts what the probes could not count in `health`, with what they cost.
pub fn losses(kit: &mut Kit, draft: &mut Draft) {
    let globals = kit.programs.globals();
    shared_losses(&globals.shared, MAX_QUEUES as usize, draft);
    if globals.lost_calls.is_set() {
        let detail = format!(
            "{} control calls came faster than we could read them, and are not counted",
            globals.lost_calls.get()
        );
        draft.world.health.miss("calls-lost", detail);
    }
    let in_probes = kit.cost.total_ns(&kit.programs, &mut kit.linker, &mut kit.images);
    draft.world.health.cost_ns = match kit.engine {
        Engine::Inline => Some(in_probes.unwrap_or(0).saturating_add(inline::cost_ns(&draft.world)))
            .max(draft.world.health.cost_ns),
        _ => in_probes,
    };
}
