//! Answers a process's control calls with the hooks that they make necessary, and knows when those came too late.

use anyhow::Result;
use rdmatrace_common::calls::{Call, Point};
use rdmatrace_common::functions::{CQ_EX, Function, QP_EX, Role};
use rdmatrace_common::verbs;

use super::{Tracee, unwind};
use crate::model::{Engine, QpState};
use crate::source::draft::{Draft, monotonic_ns};
use crate::source::targets::Targets;
use crate::source::verbs::{Kit, arguments, control};

impl Tracee {
    /// Whether the thread of `call` runs no further until we let it. One that blocks SIGURG does not stop.
    fn is_waiting(&self, call: &Call) -> bool {
        let task =
            || procfs::process::Process::new(call.pid as i32)?.task_from_tid(call.tid as i32)?.status();
        call.held != 0 && task().is_ok_and(|status| status.sigblk >> (libc::SIGURG - 1) & 1 == 0)
    }

    /// Acts on one call: first the probes that it makes necessary, since the process may be about to need them.
    pub fn answer(
        &mut self,
        kit: &mut Kit,
        draft: &mut Draft,
        targets: &mut Targets,
        call: &Call,
    ) -> Result<()> {
        let Some(function) = Function::from_code(call.code) else { return Ok(()) };
        if function.role == Role::Unwind {
            return unwind::restore(&self.memory, draft, call);
        } else if function.role == Role::Loader {
            let had_library = self.hooks.has(Role::Open);
            let followed = self.follow_libraries(kit, draft);
            if self.hooks.has(Role::Open) != had_library {
                targets.survey(draft, self.id);
            }
            // Where probes carry no cookie, one at an address that we had not listed yet is taken for the loader's.
            let cookie = kit.programs.points.get(Point { pid: call.pid.into(), value: call.address });
            let was_unlisted = cookie.is_some_and(|cookie| cookie as u16 != call.code);
            // A process that is gone before we could look may have done anything with what it loaded.
            if was_unlisted || (!had_library && call.held == 0 && self.memory.is_gone()) {
                self.came_late(draft, "libibverbs");
            }
            return followed;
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
            self.objects.open(
                draft,
                call.address,
                &control::device_name(&call.object),
                self.provider(&call.pointers),
                false,
            );
        } else if role != Role::Open
            && role != Role::Close
            && !self.adopt_context(kit, draft, call.context)?
            && succeeded
        {
            self.came_late(draft, "libibverbs");
        }
        if let Some(qp) = qp.filter(|_| matches!(role, Role::CreateQp | Role::ModifyQp | Role::MetQp)) {
            self.adopt_cqs(kit, draft, &qp)?;
        }
        let was_unseen =
            self.hooks.has_pending() || (self.wrappers.is_some() && role != Role::Open && is_new_context);
        // The wrappers of a context see to the pointers of its new QPs and CQs themselves.
        let wanted = match function
            .pointers()
            .filter(|_| call.fingerprint != 0 && (kit.engine == Engine::Probe || role == Role::Open))
        {
            Some(pointers) => self.want(kit, call.address, pointers, &call.pointers)?,
            None => Vec::new(),
        };
        self.commit(kit)?;
        // What is left to wrap after any other call can wait for the rest of them.
        let wrapped_ns = if role == Role::Open && self.wrap(kit, &[])? && !self.is_waiting(call) {
            monotonic_ns()
        } else {
            0
        };
        if call.fingerprint != 0 && role != Role::Open {
            let _ =
                kit.programs.known.insert(Point { pid: call.pid.into(), value: call.fingerprint }, 0, true);
        }

        // When the last of the functions with these roles was probed, if that was after they could have been called.
        let gap_until = |has_role: fn(Role) -> bool| {
            let since_ns = wanted
                .iter()
                .filter(|(function, _)| has_role(function.role))
                .map(|(_, place)| self.hooks.since_ns(*place))
                .max();
            since_ns.filter(|since_ns| *since_ns > call.returned_ns && !self.is_waiting(call))
        };
        let (any_gap, builder_gap) = (gap_until(|_| true), gap_until(|role| role != Role::WrComplete));
        let Some(context) = self.objects.contexts.get_mut(&call.context).filter(|_| succeeded) else {
            return Ok(());
        };
        let evades_wrappers = function == Role::ModifyQp.with(1) && self.wrappers.is_some();
        if let Some((qp, wrappers)) = qp.zip(self.wrappers.as_mut())
            && matches!(role, Role::CreateQp | Role::ModifyQp)
            && (call.entered_ns < context.hooked_ns || evades_wrappers)
        {
            [(call.address, QP_EX), (qp.send_cq, CQ_EX), (qp.recv_cq, CQ_EX)]
                .into_iter()
                .for_each(|(object, pointers)| wrappers.want(object, pointers));
        }
        let missed = match role {
            Role::Open => {
                context.hooked_ns = any_gap.unwrap_or(0).max(wrapped_ns);
                false
            }
            Role::MetQp | Role::MetCq | Role::MetSrq => {
                any_gap.is_some() || (!context.late && kit.engine == Engine::Probe)
            }
            Role::CreateCq | Role::CreateSrq => any_gap.is_some() || call.returned_ns < context.hooked_ns,
            Role::CreateQp => call.returned_ns < context.hooked_ns,
            // A provider may change wr_complete at RTS. That was missed only if a builder, which we do see, ran first.
            Role::ModifyQp if qp.is_some_and(|qp| QpState::from(qp.state) == QpState::Rts) => {
                self.objects
                    .unhooked
                    .extend(qp.zip(any_gap).map(|(qp, until_ns)| ((qp.context, qp.qp_num), until_ns)));
                builder_gap.is_some()
            }
            _ => false,
        };
        if missed || was_unseen || evades_wrappers {
            self.came_late(draft, "its provider");
        }
        Ok(())
    }

    /// Notes a miss if the QP `key` began a request at `first_build_ns`, before its wr_complete was probed.
    pub fn check_first_build(&mut self, draft: &mut Draft, key: (u64, u32), first_build_ns: u64) {
        if first_build_ns != 0
            && self.objects.unhooked.remove(&key).is_some_and(|until_ns| first_build_ns < until_ns)
        {
            self.came_late(draft, "ibv_wr_complete");
        }
    }
}
