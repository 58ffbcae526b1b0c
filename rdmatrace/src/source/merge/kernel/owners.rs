//! Finds the listed process, IA and EP that a record is about.

use std::collections::HashMap;
use std::ffi::CStr;

use rdmatrace_common::kernel::Record;

use crate::model::{Id, Process, World};
use crate::source::draft::Draft;
use crate::source::targets::{Scope, Targets};

fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}

/// The watched process that owns a record's object. It is listed if it is new, even if it has already exited.
pub fn process(draft: &mut Draft, targets: &mut Targets, record: &Record) -> Option<Id> {
    let (pid, comm) = ((!record.is_kernel).then_some(record.pid), text(&record.comm));
    if pid == Some(0) {
        return None;
    }
    // Ids rise, so of the processes that have had this pid, the first that was still alive is the one.
    let time_ns = draft.moment(record.time_ns);
    let listed = draft.world.processes.values().find(|process| {
        process.pid == pid
            && (pid.is_some() || process.comm == comm)
            && process.exited_ns.is_none_or(|exited_ns| exited_ns >= time_ns)
    });
    if let Some(process) = listed {
        return Some(process.id);
    }
    let is_watched = match targets.scope {
        Scope::Host => true,
        Scope::Named => false,
        Scope::Launched => record.is_descendant,
    };
    is_watched.then(|| {
        pid.and_then(|pid| targets.add(draft, pid, false).ok()).unwrap_or_else(|| {
            let id = draft.add_process(Process { pid, comm, ..Process::default() });
            if pid.is_some() {
                draft.end(draft.now(), id);
            }
            id
        })
    })
}

/// The IA of `process` on a record's device. An id that is not yet bound to a device has none.
pub fn ia(draft: &mut Draft, process: Id, record: &Record) -> Option<Id> {
    (record.device[0] != 0).then(|| draft.ia(process, &text(&record.device)))
}

/// A QP as the kernel names it. Numbers are reused, so it takes a moment at which the QP existed.
#[derive(Clone, Copy, Debug)]
pub struct QpRef {
    pub ia: Id,
    pub qp_num: u32,
    pub alive_ns: u64,
}

/// The EPs that have borne each number, oldest first. It holds for one frame, and is made when first asked.
#[derive(Default)]
pub struct Eps(Option<HashMap<(Id, u32), Vec<Id>>>);

impl Eps {
    /// The EP of `qp`, if some source has listed it.
    pub fn find(&mut self, world: &World, qp: QpRef) -> Option<Id> {
        let index = self.0.get_or_insert_with(|| {
            let mut index: HashMap<_, Vec<Id>> = HashMap::new();
            world.eps.values().for_each(|ep| index.entry((ep.ia, ep.qp_num)).or_default().push(ep.id));
            index
        });
        let bearers = index.get(&(qp.ia, qp.qp_num))?;
        let has_gone = |id: &Id| world.eps[id].life.destroyed_ns.is_some_and(|gone_ns| gone_ns < qp.alive_ns);
        bearers.get(bearers.partition_point(has_gone)).copied()
    }
}
