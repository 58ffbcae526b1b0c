//! Says in `health` what the engines could not count, and what they cost.

use rdmatrace_common::inline::{QUEUES_MAX, Table};
use rdmatrace_common::tables::{MAX_QUEUES, Shared};

use super::Kit;
use super::tracee::Tracee;
use crate::model::GapKind;
use crate::source::datapath::inline;
use crate::source::draft::Draft;

/// Puts what an engine could not count in `health`.
fn shared_losses(shared: &Shared, max_queues: usize, pid: Option<u32>, draft: &mut Draft) {
    let (unread, unlisted) = (shared.unread_calls.get(), shared.unlisted_calls.get());
    if unread > 0 {
        draft.miss(GapKind::UnreadCalls, pid, format!("the arguments of {unread} calls could not be read"));
    }
    if unlisted > 0 {
        let detail = format!(
            "{unlisted} calls were not counted, because the tables are full: they hold {max_queues} QPs, \
             as many CQs, and 16384 threads"
        );
        draft.miss(GapKind::TablesFull, pid, detail);
    }
}

/// Puts what the probes could not count in `health`, with what they cost.
pub fn in_kernel(kit: &mut Kit, draft: &mut Draft) {
    let globals = &kit.programs.globals;
    shared_losses(&globals.shared, MAX_QUEUES as usize, None, draft);
    let is_closing = kit.linker.is_closing();
    if kit.cut_calls.leaves_some(globals.abandoned_calls.get(), is_closing) {
        super::abandoned(draft, None);
    }
    if globals.lost_calls.is_set() {
        let detail = format!(
            "{} control calls came faster than we could read them, and are not counted",
            globals.lost_calls.get()
        );
        draft.miss(GapKind::CallsLost, None, detail);
    }
    let in_probes = kit.cost.total_ns(&kit.programs, &mut kit.linker, &kit.images);
    draft.world.health.cost_ns = match kit.programs.settings.data_path {
        0 => Some(in_probes.unwrap_or(0).saturating_add(inline::cost_ns(&draft.world)))
            .max(draft.world.health.cost_ns),
        _ => in_probes,
    };
}

/// Says that the data path of process `pid` is no longer probed, as that took more than `share` of a core.
pub fn shed(pid: u32, share: f64, draft: &mut Draft) {
    let detail = format!(
        "probes would take over {}% of a core from process {pid}, so its queues are read instead; \
         --engine inline counts every call cheaply, and --engine probe at any cost",
        (share * 1e4).round() / 100.0
    );
    draft.world.health.complete = false;
    draft.world.health.note_of(GapKind::OverBudget, Some(pid), detail);
}

/// Puts what the wrappers inside `tracee` could not count in `health`.
pub fn inside(tracee: &Tracee, table: &Table, draft: &mut Draft) {
    shared_losses(&table.shared, QUEUES_MAX, Some(tracee.objects.pid), draft);
    let pid = tracee.objects.pid;
    if table.races.is_set() {
        draft.miss(
            GapKind::CountsRaced,
            Some(pid),
            format!(
                "in process {pid}, a thread stood still for too long while it counted, and counts may be lost"
            ),
        );
    }
    if table.forked_calls.is_set() && tracee.is_launched {
        draft.miss(
            GapKind::Forked,
            Some(pid),
            format!(
                "a child of process {pid} uses queues that it inherited, which only `--engine probe` counts"
            ),
        );
    }
}
