//! Reads one slot into the object that it is for.

use std::sync::Arc;

use rdmatrace_common::request::Request;
use rdmatrace_common::tables::{Cq, Identity, Key, Qp, cell, matching, stage};
use rdmatrace_common::verbs;
use zerocopy::FromZeros;

use super::activity::{self, Clock};
use super::unknowns::Unknowns;
use crate::model::GapKind;
use crate::model::{
    Counter, EpActivity, EpCounter, EvdCounter, EventKind, Id, QpErrors, QpState, QpType, SrqCounter,
};
use crate::source::clock::monotonic_ns;
use crate::source::control::objects::{Objects, Reading};
use crate::source::draft::{Draft, edit};

/// How long a queue must stand still before its oldest request is looked up.
const STILL_NS: u64 = 50_000_000;
/// The completions after which a QP whose requests are still not matched is worth a word.
const PATIENCE: u64 = 4096;
/// How long after its wrapper gave a queue a slot the call that made it may take to return.
const RETURN_NS: u64 = 1_000_000_000;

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
        // Every call of a process that has gone is answered, and its slots get no further reading.
        None if born_ns > objects.answered_ns
            && !objects.is_gone
            && queue.is_none_or(|queue| queue.destroyed_ns.is_none()) =>
        {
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
pub fn cq(
    objects: &mut Objects,
    draft: &mut Draft,
    slot: &Cq,
    unknowns: &mut Unknowns,
    counters: &[EvdCounter],
) -> bool {
    use EvdCounter::*;
    let Some((mut reading, is_over)) = join(objects, draft, &slot.identity) else { return false };
    if objects.is_frozen {
        return remember(objects, &slot.identity, reading, is_over);
    }
    let cell = |counter: EvdCounter| slot.cells[counter as usize].get();
    // A program reads a completion's fields at once, so what it has not read by the next reading it never will.
    let is_left = is_over || objects.is_gone || reading.signature == cell(Completions);
    unknowns.is_unsettled |= !is_left && matches!(slot.current_cqe.stage.get(), stage::STRAY | stage::UNREAD);
    reading.signature = cell(Completions);
    if slot.strays.is_set() || (is_left && slot.current_cqe.stage.get() == stage::STRAY) {
        unknowns.strays.extend(reading.id);
    }
    if is_left && slot.current_cqe.stage.get() == stage::UNREAD {
        unknowns.unread.insert(slot.current_cqe.qp.get());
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
pub fn qp(
    objects: &mut Objects,
    draft: &mut Draft,
    slot: &Qp,
    unknowns: &Unknowns,
    ring: impl FnMut(u64, u64) -> Option<Request>,
) -> bool {
    let Some((mut reading, is_over)) = join(objects, draft, &slot.identity) else { return false };
    if objects.is_frozen {
        return remember(objects, &slot.identity, reading, is_over);
    }
    let key = slot.identity.key();
    objects.coverage.first_build(key.address, key.number, slot.first_build_ns.get());
    let is_unread = slot.recv_unread.is_set() || unknowns.unread.contains(&slot.identity.id.get());
    let is_gone = is_over || objects.is_gone;
    let moving = [
        &slot.head,
        &slot.tail,
        &slot.signaling,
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
        .fold(1 + u64::from(is_unread) + u64::from(slot.is_matched(is_gone)), |sum, word| {
            sum.wrapping_add(word.get())
        });
    let is_still =
        slot.head.get() != slot.tail.get() && monotonic_ns().saturating_sub(slot.oldest_ns.get()) > STILL_NS;
    if let Some(id) = reading.id.filter(|_| signature != reading.signature || (is_still && !reading.looked)) {
        (reading.signature, reading.looked) = (signature, is_still);
        let clock = Clock { start_ns: draft.start_ns };
        let waiting = is_still.then(|| activity::waiting(clock, slot, ring)).flatten();
        if key.number == Key::SRQ {
            srq(draft, id, slot);
        } else if let (Some(ep), Some(old)) = (draft.world.eps.get(&id), draft.world.activity.get_mut(&id))
            && (ep.visible || slot.posts() > 0)
        {
            let mut new = EpActivity { waiting, ..activity::read(clock, slot, ep, old, is_gone) };
            if is_unread {
                activity::forget_receive_kinds(&mut new);
            }
            if slot.identity.born_ns.get() < objects.coverage.hooked_ns(key.address) {
                activity::forget_receive_depth(&mut new);
            }
            let has_news = new.trouble.is_some() || ep.unconfirmed || !ep.visible;
            let old = std::mem::replace(old, Arc::new(new));
            if has_news {
                follow_up(draft, id, slot, old.trouble.as_deref().cloned().unwrap_or_default());
            }
        }
        notes(draft, objects.pid, slot, is_unread);
    }
    remember(objects, &slot.identity, reading, is_over)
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
fn follow_up(draft: &mut Draft, id: Id, slot: &Qp, old: QpErrors) -> Option<()> {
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
        draft.event(error.time_ns, id, EventKind::CompletionError { status: error.status });
    }
    // Only a reliable QP stops whole at any error. The program may also have reset it since.
    let failure = error
        .or(flush)
        .filter(|failure| kind == QpType::Rc && changed_ns.is_none_or(|ns| ns < failure.time_ns))?;
    draft.set_state(failure.time_ns, id, QpState::Err, false);
    None
}

fn notes(draft: &mut Draft, pid: u32, slot: &Qp, is_unread: bool) {
    if slot.cells[cell::UNREAD].is_set() {
        let detail = format!(
            "in process {pid}, some requests could not be read whole, or came in a list of more than 65,536"
        );
        draft.miss(GapKind::Unread, Some(pid), detail);
    }
    let mut note = |kind: GapKind, what: &str| {
        if !draft.world.health.has(kind, Some(pid)) {
            draft.world.health.note_of(
                kind,
                Some(pid),
                format!("in process {pid}, QP {} {what}", slot.identity.key().number),
            );
        }
    };
    if is_unread {
        note(
            GapKind::FieldsUnread,
            "has receives whose opcode, length and flags the program does not read after ibv_start_poll, so their \
             kinds and bytes are unknown; `--engine inline` can read them",
        );
    }
    match slot.matching.get() {
        matching::LOST => note(
            GapKind::TimingLost,
            "had more requests outstanding than its ring holds, or a completion that fitted none, so its latency is unknown",
        ),
        matching::UNSURE if slot.cell(EpCounter::SendCompletions).get() > PATIENCE => note(
            GapKind::TimingUnsure,
            "may have had requests in flight when we attached, and its queue has not shown which, so its latency is \
             unknown; launch the program with `--` to see it",
        ),
        _ => {}
    }
}
