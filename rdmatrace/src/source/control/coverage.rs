//! Decides whether a process could have called one of its provider's functions before that was hooked.
//!
//! A function is first known to us when a control call returns an object that points to it. Unless that call's thread
//! waits, the program runs on while the hook goes in. So each control call is judged by when it returned and when the
//! hooks that it called for went in. This is plain logic on times of the monotonic clock, and reads nothing.

use foldhash::HashMap;
use rdmatrace_common::functions::Role;

/// A control call that succeeded, once the hooks that it called for are in.
#[derive(Clone, Copy, Debug)]
pub struct Hooked {
    pub role: Role,
    /// The address of its `ibv_context`.
    pub context: u64,
    pub returned_ns: u64,
    /// Whether its thread has waited until now.
    pub has_waited: bool,
    /// When the last of the functions of its object was probed; zero if it has none.
    pub probed_ns: u64,
    /// The same without `wr_complete`.
    pub builders_probed_ns: u64,
    /// For an opened device that could not be wrapped at once: when its tripwires went in. Else zero.
    pub tripwires_ns: u64,
    /// The number of the QP, if the call has brought one to RTS.
    pub ready_qp: Option<u32>,
    /// Whether the creation of every queue on its context should have been seen.
    pub expects_creation: bool,
}

/// What could have been called unseen in one address space.
#[derive(Debug, Default)]
pub struct Coverage {
    /// Until when the functions of each context were not hooked, where that was after it had been opened.
    contexts: HashMap<u64, u64>,
    /// Likewise for the `wr_complete` of a QP, by its context and number.
    wr_completes: HashMap<(u64, u32), u64>,
    /// The threads that opened a device file before libibverbs was probed, and are not seen to leave `ibv_open_device`.
    opening: Vec<u32>,
    has_missed_wr_complete: bool,
}

impl Coverage {
    /// Whether a call may have been missed, by what `call` shows.
    pub fn has_missed(&mut self, call: Hooked) -> bool {
        let is_late = |probed_ns: u64| probed_ns > call.returned_ns && !call.has_waited;
        let precedes_hooks = call.returned_ns < self.hooked_ns(call.context);
        match (call.role, call.ready_qp) {
            // Nothing is posted or polled without a queue, so a late context is judged when it gets one.
            (Role::Open, _) => {
                let probed_ns = if is_late(call.probed_ns) { call.probed_ns } else { 0 };
                self.contexts.insert(call.context, probed_ns.max(call.tripwires_ns));
                false
            }
            (Role::FirstUseQp | Role::FirstUseCq | Role::FirstUseSrq, _) => {
                is_late(call.probed_ns) || call.expects_creation
            }
            (Role::CreateCq | Role::CreateSrq, _) => is_late(call.probed_ns) || precedes_hooks,
            // A QP's own functions are of no use before RTS.
            (Role::CreateQp, _) => precedes_hooks,
            // A provider may change wr_complete at RTS. That was missed only if a builder, which we do see, ran first.
            (Role::ModifyQp, Some(qp_num)) => {
                if is_late(call.probed_ns) {
                    self.wr_completes.insert((call.context, qp_num), call.probed_ns);
                }
                is_late(call.builders_probed_ns)
            }
            _ => false,
        }
    }

    /// Until when the functions of `context` could be called unseen; zero if never.
    pub fn hooked_ns(&self, context: u64) -> u64 {
        self.contexts.get(&context).copied().unwrap_or(0)
    }

    /// The context at that address is closed, or another has taken its place.
    pub fn forget_context(&mut self, context: u64) {
        self.contexts.remove(&context);
    }

    /// A QP's slot says that it began its first request since RTS at `time_ns`, or zero if it has not.
    pub fn first_build(&mut self, context: u64, qp_num: u32, time_ns: u64) {
        if time_ns != 0
            && let Some(probed_ns) = self.wr_completes.remove(&(context, qp_num))
        {
            self.has_missed_wr_complete |= time_ns < probed_ns;
        }
    }

    /// Whether [`Self::first_build`] has shown a miss since this was last asked.
    pub fn take_missed_wr_complete(&mut self) -> bool {
        std::mem::take(&mut self.has_missed_wr_complete)
    }

    /// Thread `tid` has opened a device file and run on, before libibverbs was probed.
    pub fn device_opened_early(&mut self, tid: u32) {
        self.opening.push(tid);
    }

    /// Thread `tid` is seen to leave `ibv_open_device`, so the probes were in time for it.
    pub fn open_returned(&mut self, tid: u32) {
        self.opening.retain(|opening| *opening != tid);
    }

    /// Whether some `ibv_open_device` has not been seen to return, since this was last asked.
    pub fn take_missed_open(&mut self) -> bool {
        !std::mem::take(&mut self.opening).is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTEXT: u64 = 0x1000;

    /// A call that returns at the first time, and whose functions are probed at the second.
    fn call(role: Role, returned_ns: u64, probed_ns: u64) -> Hooked {
        Hooked {
            role,
            context: CONTEXT,
            returned_ns,
            has_waited: false,
            probed_ns,
            builders_probed_ns: probed_ns,
            tripwires_ns: 0,
            ready_qp: (role == Role::ModifyQp).then_some(7),
            expects_creation: false,
        }
    }

    fn misses(script: &[Hooked]) -> Vec<bool> {
        let mut coverage = Coverage::default();
        script.iter().map(|call| coverage.has_missed(*call)).collect()
    }

    #[test]
    fn a_late_context_is_a_miss_only_if_a_queue_came_before_its_hooks() {
        let open = call(Role::Open, 10, 50);
        assert_eq!(
            misses(&[open, call(Role::CreateCq, 49, 0), call(Role::CreateQp, 51, 0)]),
            [false, true, false]
        );
        assert_eq!(
            misses(&[Hooked { has_waited: true, ..open }, call(Role::CreateCq, 49, 0)]),
            [false, false]
        );
        let wrapped_later = Hooked { tripwires_ns: 90, ..open };
        assert_eq!(misses(&[wrapped_later, call(Role::CreateQp, 70, 0)]), [false, true]);
    }

    #[test]
    fn a_context_does_not_inherit_the_lateness_of_an_earlier_one_at_its_address() {
        let script = [call(Role::Open, 10, 50), call(Role::Open, 60, 50), call(Role::CreateCq, 40, 0)];
        assert_eq!(misses(&script), [false; 3]);
    }

    #[test]
    fn a_cq_can_be_polled_at_once_but_a_qp_not_before_rts() {
        let script =
            [call(Role::CreateCq, 10, 20), call(Role::CreateQp, 10, 20), call(Role::ModifyQp, 30, 20)];
        assert_eq!(misses(&script), [true, false, false]);
        assert_eq!(misses(&[call(Role::ModifyQp, 15, 20)]), [true]);
    }

    #[test]
    fn a_late_wr_complete_is_a_miss_only_if_a_request_was_begun_first() {
        for (first_build_ns, is_miss) in [(19, true), (21, false)] {
            let mut coverage = Coverage::default();
            assert!(!coverage.has_missed(Hooked { builders_probed_ns: 5, ..call(Role::ModifyQp, 10, 20) }));
            coverage.first_build(CONTEXT, 7, 0);
            coverage.first_build(CONTEXT, 8, 19);
            assert!(!coverage.take_missed_wr_complete());
            coverage.first_build(CONTEXT, 7, first_build_ns);
            assert_eq!(coverage.take_missed_wr_complete(), is_miss);
        }
    }

    #[test]
    fn a_queue_that_is_first_seen_in_use_is_a_miss_only_where_its_creation_should_have_been_seen() {
        let used = call(Role::FirstUseQp, 10, 5);
        assert_eq!(misses(&[used, Hooked { expects_creation: true, ..used }]), [false, true]);
    }

    #[test]
    fn each_thread_that_opened_a_device_early_must_be_seen_to_return() {
        let mut coverage = Coverage::default();
        [1, 2].into_iter().for_each(|tid| coverage.device_opened_early(tid));
        coverage.open_returned(1);
        assert!(coverage.take_missed_open());
        coverage.device_opened_early(3);
        coverage.open_returned(3);
        assert!(!coverage.take_missed_open());
    }
}
