//! Answers a process's control calls with the hooks that they make necessary, and knows when those came too late.

use std::time::{Duration, Instant};

use anyhow::Result;
use rdmatrace_common::calls::{Call, Point};
use rdmatrace_common::functions::{CQ_EX, Function, QP_EX, Role};
use rdmatrace_common::verbs;

use super::Tracee;
use crate::model::QpState;
use crate::source::clock::monotonic_ns;
use crate::source::control::coverage::Hooked;
use crate::source::control::{self, arguments};
use crate::source::draft::{Draft, edit};
use crate::source::process::memory::device_name;
use crate::source::targets::Targets;
use crate::source::tracer::{Kit, abandoned};

/// How long the loader is given to map libibverbs, once it has opened the file.
const MAPPING_TIME: Duration = Duration::from_millis(5);

impl Tracee {
    /// The process opens a file of libibverbs or, if `is_device`, a verbs device.
    fn answer_gate(&mut self, kit: &mut Kit, draft: &mut Draft, call: &Call, is_device: bool) -> Result<()> {
        let (began, may_be_mapping) = (Instant::now(), !is_device && call.header.ticket == 0);
        let mut followed = self.follow_libraries(kit, draft);
        while may_be_mapping
            && followed.is_ok()
            && !self.hooks.has(Role::Open)
            && began.elapsed() < MAPPING_TIME
        {
            std::thread::sleep(MAPPING_TIME / 25);
            followed = self.follow_libraries(kit, draft);
        }
        if is_device
            && self.hooks.open_since_ns() > call.header.time_ns
            && !kit.holds.is_waiting(call.header.ticket)
        {
            self.objects.coverage.device_opened_early(call.header.tid);
        }
        followed
    }

    /// Acts on one call: first the probes that it makes necessary, since the process may be about to need them.
    pub fn answer(
        &mut self,
        kit: &mut Kit,
        draft: &mut Draft,
        targets: &mut Targets,
        call: &Call,
        function: Function,
    ) -> Result<()> {
        match function.role {
            Role::Gate => {
                let followed = self.answer_gate(kit, draft, call, function.detail == 1);
                targets.survey(draft, self.id);
                // It may be gone before the library is mapped, or before we look again.
                let process = edit(&mut draft.world.processes, self.id);
                if let Some(surroundings) = process.and_then(|process| process.surroundings.as_mut()) {
                    surroundings.verbs_library.get_or_insert_with(|| "libibverbs".to_owned());
                }
                return followed;
            }
            Role::Unlisted => {
                let followed = self.follow_libraries(kit, draft);
                let cookie =
                    kit.programs.points.get(Point { pid: call.header.pid.into(), value: call.address });
                // ibv_open_device is counted from its exit alone.
                if cookie.is_none_or(|cookie| cookie as u16 != Role::Open.with(0).code()) {
                    self.came_late(draft, "libibverbs");
                }
                return followed;
            }
            Role::Tripwire => return self.answer_tripwire(kit, draft, call),
            Role::Abandoned => {
                // The provider's own exits may not have been probed yet.
                match self.counting_ns.filter(|counting_ns| *counting_ns < call.entered_ns) {
                    Some(_) if call.entered_ns < self.hooks.changed_ns => {
                        self.came_late(draft, "its provider")
                    }
                    Some(_) => abandoned(draft, Some(call.header.pid)),
                    None => {}
                }
                return Ok(());
            }
            Role::Open => self.objects.coverage.open_returned(call.header.tid),
            _ => {}
        }
        let hooked = self.hook(kit, draft, call, function);
        if hooked.is_err() {
            self.came_late(draft, "its provider");
        }
        control::apply(
            &mut self.objects,
            &mut kit.connections,
            &mut kit.gids,
            draft,
            &self.memory,
            call,
            function,
        );
        if function.role == Role::Open || (call.errno != 0 && function.role.creates()) {
            targets.survey(draft, self.id);
        }
        hooked
    }

    fn hook(&mut self, kit: &mut Kit, draft: &mut Draft, call: &Call, function: Function) -> Result<()> {
        let (role, succeeded) = (function.role, call.errno == 0);
        let qp = succeeded.then(|| arguments::view::<verbs::Qp, _>(&call.object));
        let is_new_context = role != Role::Close && !self.objects.contexts.contains_key(&call.context);
        if role == Role::Open && succeeded {
            // Where there is no gate, nothing has told of the provider's library.
            if kit.programs.gate.is_none() {
                self.memory.refresh()?;
            }
            self.objects.open(
                draft,
                call.address,
                &device_name(&call.object),
                self.provider(&call.pointers),
                false,
            );
        } else if role != Role::Open
            && role != Role::Close
            && !self.adopt_context(kit, draft, call.context)?
            && succeeded
            && role != Role::QueryDevice
        {
            self.came_late(draft, "libibverbs");
        }
        if let Some(qp) = qp.filter(|_| matches!(role, Role::CreateQp | Role::ModifyQp | Role::FirstUseQp)) {
            self.adopt_cqs(kit, draft, &qp)?;
        }
        let was_unseen = self.hooks.has_pending()
            || (self.data_path.wrappers().is_some() && role != Role::Open && is_new_context);
        // The wrappers of a context see to the pointers of its new QPs and CQs themselves.
        let wanted = match function
            .pointers()
            .filter(|_| call.fingerprint != 0 && (self.data_path.is_probed() || role == Role::Open))
        {
            Some(pointers) => self.want(kit, call.address, pointers, &call.pointers)?,
            None => Vec::new(),
        };
        self.commit(kit)?;
        let is_waiting = kit.holds.is_waiting(call.header.ticket);
        let is_wrapped = role != Role::Open || !succeeded || self.wrap_new_context(kit, call)?;
        // Only a new context needs its tripwires at once. Other objects get theirs together, once the ring is drained.
        let wrapped_ns = if !is_wrapped && self.lay_tripwires(kit)? { monotonic_ns() } else { 0 };
        if call.fingerprint != 0 && role != Role::Open {
            let _ = kit.programs.known.insert(
                Point { pid: call.header.pid.into(), value: call.fingerprint },
                0,
                true,
            );
        }

        let Some(context) = self.objects.contexts.get(&call.context).filter(|_| succeeded) else {
            return Ok(());
        };
        let evades_wrappers = function == Role::ModifyQp.with(1) && self.data_path.wrappers().is_some();
        if let Some((qp, wrappers)) = qp.zip(self.data_path.wrappers_mut())
            && matches!(role, Role::CreateQp | Role::ModifyQp)
            && (call.entered_ns < self.objects.coverage.hooked_ns(call.context) || evades_wrappers)
        {
            for (object, pointers) in [(call.address, QP_EX), (qp.send_cq, CQ_EX), (qp.recv_cq, CQ_EX)] {
                wrappers.want(object, pointers);
            }
        }
        let probed_ns = |has_role: fn(Role) -> bool| {
            let places = wanted.iter().filter(|(function, _)| has_role(function.role));
            // What was hooked before counting began has missed nothing that counts.
            let times = places.map(|(_, place)| self.hooks.since_ns(*place));
            times
                .filter(|ns| self.counting_ns.is_some_and(|counting_ns| counting_ns < *ns))
                .max()
                .unwrap_or(0)
        };
        let hooked = Hooked {
            role,
            context: call.context,
            returned_ns: call.header.time_ns,
            has_waited: is_waiting,
            probed_ns: probed_ns(|_| true),
            builders_probed_ns: probed_ns(|role| role != Role::WrComplete),
            tripwires_ns: wrapped_ns,
            ready_qp: qp.filter(|qp| QpState::from(qp.state) == QpState::Rts).map(|qp| qp.qp_num),
            expects_creation: !context.late && self.data_path.is_probed(),
        };
        if self.objects.coverage.has_missed(hooked) || was_unseen || evades_wrappers {
            self.came_late(draft, "its provider");
        }
        Ok(())
    }
}
