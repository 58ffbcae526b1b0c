//! Reads the slots of every queue into the draft, and frees those of queues that are gone.

use std::collections::HashMap;

use rdmatrace_common::functions::Role;
use rdmatrace_common::inline::{CqSlot, QpSlot, Slot, Table};
use rdmatrace_common::tables::{CHUNK_REQUESTS, Chunk, Identity};

use super::tracee::Tracee;
use super::{Kit, losses};
use crate::source::control::objects::Objects;
use crate::source::datapath::DataPath;
use crate::source::draft::Draft;
use crate::source::slots::read::{cq, qp};
use crate::source::slots::unknowns::{self, Unknowns};
use crate::source::slots::{CALL_COUNTERS, POLL_COUNTERS, WAIT_COUNTERS};

/// Reads every slot in the kernel. Those of the process `gone` are freed, as are those of destroyed queues.
///
/// Tells whether a completion was caught half read, which only another reading can tell from one that never will be.
pub fn all(kit: &Kit, tracees: &mut HashMap<u32, Tracee>, draft: &mut Draft, gone: Option<u32>) -> bool {
    let (programs, mut unknowns) = (&kit.programs, Unknowns::default());
    let in_kernel = if programs.settings.data_path != 0 { CALL_COUNTERS } else { WAIT_COUNTERS };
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
                tracee.is_none_or(|tracee| cq(&mut tracee.objects, draft, slot, &mut unknowns, in_kernel)),
            )
    });
    programs.qps.retain(|id, slot| {
        let chunk_key = |number: u64| (u64::from(*id) << 32) | number;
        let mut chunk: Option<(u64, Option<Chunk>)> = None;
        let ring = |number: u64, seq: u64| {
            chunk.take_if(|(known, _)| *known != number);
            let (_, chunk) = chunk.get_or_insert_with(|| (number, programs.chunks.get(chunk_key(number))));
            Some(chunk.as_ref()?.place(seq).get())
        };
        let tracee = tracees.get_mut(&slot.identity.key().pid);
        let is_over = slot.identity.born_ns.is_set()
            && free(
                &slot.identity,
                tracee.is_none_or(|tracee| qp(&mut tracee.objects, draft, slot, &unknowns, ring)),
            );
        if is_over {
            (0..slot.ring_len.get() / CHUNK_REQUESTS)
                .for_each(|number| programs.chunks.remove(chunk_key(number)));
            programs.globals.shared.ring_requests.fetch_add(slot.ring_len.get().wrapping_neg());
        }
        !is_over
    });
    for tracee in tracees.values_mut() {
        unknowns.unread.clear();
        if let Some(table) = tracee.data_path.wrappers().and_then(|wrappers| wrappers.table()) {
            inside(&mut tracee.objects, draft, table, &mut unknowns);
            losses::inside(tracee, table, draft);
        }
        if matches!(tracee.data_path, DataPath::Refused) {
            unknowns::blind(&tracee.objects, draft);
        }
        if let Some(budget) = kit.budget.as_ref().filter(|_| tracee.is_shed()) {
            tracee.objects.is_frozen = true;
            unknowns::cut_short(&tracee.objects, draft);
            losses::shed(tracee.objects.pid, budget.share, draft);
        }
        if tracee.objects.coverage.take_missed_wr_complete() {
            tracee.came_late(draft, "ibv_wr_complete");
        }
        tracee.objects.forget_destroyed();
    }
    unknowns.apply(draft);
    unknowns.is_unsettled
}

/// Reads every slot in the `table` that the wrappers inside a process count in.
fn inside(objects: &mut Objects, draft: &mut Draft, table: &Table, unknowns: &mut Unknowns) {
    // A slot that is dead and was never born lost a race to be its queue's.
    fn each<T: Slot>(table: &Table, mut read: impl FnMut(&T) -> bool) {
        for (id, slot) in T::pool(table).used() {
            if if slot.identity().born_ns.is_set() { read(slot) } else { slot.identity().dead.is_set() } {
                table.release(slot);
                T::pool(table).free(id);
            }
        }
    }
    each(table, |slot: &CqSlot| cq(objects, draft, &slot.cq, unknowns, POLL_COUNTERS));
    each(table, |slot: &QpSlot| {
        let ring = |number, seq| Some(table.chunk(slot, number, false)?.place(seq).get());
        let is_over = qp(objects, draft, &slot.qp, unknowns, ring);
        if is_over {
            slot.chunks.iter().for_each(|id| table.chunk_pool().free(id.get()));
            table.shared.ring_requests.fetch_add(slot.qp.ring_len.get().wrapping_neg());
        }
        is_over
    });
}

/// Frees what the kernel keeps by address and by thread for process `pid`, and tells whether a call never returned.
pub fn forget_process(kit: &mut Kit, pid: u32, had_objects: bool) -> bool {
    let (programs, mut has_abandoned) = (&kit.programs, false);
    kit.cost.retire(programs, u64::from(pid) << 32 | u64::from(pid));
    if programs.settings.cookies == 0 {
        programs.points.retain(|point, _| point.pid != u64::from(pid));
    }
    if had_objects {
        programs.parked.retain(|point, frame| {
            let is_left = point.pid == u64::from(pid);
            has_abandoned |= is_left && frame.call.header.code != u64::from(Role::Wait.with(0).code());
            !is_left
        });
        programs.known.retain(|point, _| point.pid != u64::from(pid));
    }
    has_abandoned
}
