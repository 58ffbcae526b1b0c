//! Keeps the inline engine's wrappers, and the tripwires that lead to them, in step with a process's objects.

use anyhow::{Result, anyhow};
use rdmatrace_common::calls::Call;
use rdmatrace_common::inline::{BYTES, Table};

use super::{Tracee, tell_wrappers};
use crate::source::datapath::DataPath;
use crate::source::draft::Draft;
use crate::source::process::text::ProcessText;
use crate::source::tracer::Kit;

impl Tracee {
    /// `result`; but if that is the inline engine's refusal, the process runs on without it.
    pub(super) fn unless_refused<T>(&mut self, kit: &mut Kit, result: Result<T>) -> Result<T> {
        let Err(error) = &result else { return result };
        let pid = self.memory.pid;
        let refusal =
            format!("the inline engine cannot trace process {pid}: it {error:#}; use `--engine probe`");
        kit.linker.close(std::mem::take(&mut self.tripwires).0.links);
        if !self.memory.is_gone() {
            (self.data_path, self.refusal) = (DataPath::Refused, Some(refusal.clone()));
        }
        Err(anyhow!(refusal))
    }

    /// Whether some object waits for a thread to hit a tripwire.
    pub fn has_tripwires(&self) -> bool {
        !self.tripwires.0.links.is_empty()
    }

    /// Puts tripwires on the functions of the objects that have become due, and tells whether there were any.
    pub fn lay_tripwires(&mut self, kit: &mut Kit) -> Result<bool> {
        let Some(wrappers) =
            self.data_path.wrappers_mut().filter(|wrappers| wrappers.due() > self.tripwires.1)
        else {
            return Ok(false);
        };
        let laid = wrappers.functions_due(&mut self.memory).and_then(|functions| {
            let (text, (tripwires, covered)) =
                (ProcessText { memory: &self.memory, images: &kit.images }, &mut self.tripwires);
            *covered = wrappers.due();
            functions.iter().try_for_each(|address| tripwires.want_tripwire(text, *address, &self.hooks))?;
            tripwires.commit(&kit.programs, &mut kit.linker, text, false)?;
            Ok(!functions.is_empty())
        });
        // A wrapper's call counts as a trip too for now, or an idle object would keep the busy ones trapping.
        self.retarget(kit, |target| target.region_bytes = 0);
        self.unless_refused(kit, laid)
    }

    /// Wraps the context that `call` has opened, and tells whether its thread waited for that.
    pub(super) fn wrap_new_context(&mut self, kit: &mut Kit, call: &Call) -> Result<bool> {
        let Some(wrappers) = self.data_path.wrappers_mut() else { return Ok(true) };
        let wrapped = wrappers.wrap_new_context(&mut self.memory, &kit.images, &kit.holds, call);
        self.retarget(kit, |_| ());
        self.unless_refused(kit, wrapped)
    }

    /// Has the thread of `call`, which has hit a tripwire, wrap all that is due.
    pub(super) fn answer_tripwire(&mut self, kit: &mut Kit, draft: &mut Draft, call: &Call) -> Result<()> {
        let Some(wrappers) = self.data_path.wrappers_mut() else { return Ok(()) };
        let (target, targets, pid) = (&mut self.target, &kit.programs.targets, call.header.pid);
        let prepare = |base: u64, table: &Table| {
            tell_wrappers(table, target);
            (target.region, target.region_bytes) = (base, BYTES);
            let _ = targets.insert(pid, *target, true);
        };
        let answered = wrappers.answer_tripwire(&mut self.memory, &kit.images, &kit.holds, call, prepare);
        if wrappers.due() == 0 {
            kit.linker.close(std::mem::take(&mut self.tripwires).0.links);
        }
        if !self.unless_refused(kit, answered)? && self.counting_ns.is_some_and(|ns| ns < call.header.time_ns)
        {
            self.came_late(draft, "its provider");
        }
        Ok(())
    }
}
