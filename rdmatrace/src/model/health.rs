//! What was not seen, and what seeing costs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The most processes for which one kind of gap is listed. One more gap stands for all the others.
const PROCESSES_LISTED: usize = 16;

macro_rules! gap_kinds {
    ($($kind:ident $id:literal $meaning:literal)*) => {
        /// A kind of thing that is missed or cannot be seen.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum GapKind { $(#[doc = $meaning] $kind,)* }

        impl GapKind {
            /// The stable name of each kind, with its meaning.
            pub const ALL: &[(&str, &str)] = &[$(($id, $meaning),)*];
        }
    };
}

gap_kinds! {
    CallsLost "calls-lost" "Control calls came faster than they could be read."
    CompletionsUnattributed "completions-unattributed" "Completions after `ibv_start_poll` could not be told apart by QP."
    CountsRaced "counts-raced" "Under `inline`, a thread stood still for too long while it counted."
    EventsDropped "events-dropped" "More events came in one interval than are listed. The counters include them."
    FieldsUnread "fields-unread" "After `ibv_start_poll`, the program does not read the kind and length of its receives."
    Forked "forked" "Under `inline`, a forked child uses queues that it inherited."
    ForksUnseen "forks-unseen" "The forks of a launched process cannot be followed."
    HookedLate "hooked-late" "A function may have been called before it was hooked."
    KernelEventsLost "kernel-events-lost" "Some connection or asynchronous events are missing."
    KernelProbes "kernel-probes" "Some or all of the kprobes for connections and asynchronous errors could not be placed."
    NetlinkSlow "netlink-slow" "The card takes more than 5 s to list its QPs."
    NoBtf "no-btf" "The kernel has no BTF."
    NoGate "no-gate" "The kernel gives BPF no hook on the opening of files."
    NoNetlink "no-netlink" "RDMA netlink does not answer, or does not list a device."
    NoProbes "no-probes" "The default engine could not load its probes, and only reads the queues."
    NoSymbols "no-symbols" "libibverbs is built into the program without its symbols."
    OverBudget "over-budget" "Probes would slow a process too much, so its queues are read instead."
    PortCountersReset "port-counters-reset" "Something else has reset the counters of a port."
    PortCountersSaturated "port-counters-saturated" "A counter of a port stands at its greatest value."
    PortCountersUnavailable "port-counters-unavailable" "A counter of a port cannot be read."
    PortsSlow "ports-slow" "The card takes more than 5 s to give its port counters."
    PostsUnseen "posts-unseen" "The queue of a QP has taken more requests than the calls that were counted."
    ProbeFailed "probe-failed" "A probe or a wrapper could not be put in place."
    QpsNotVisible "qps-not-visible" "Some QPs send packets with no verbs call that is seen."
    QpsWithoutOwner "qps-without-owner" "The kernel has QPs whose process cannot be told."
    QueuesUnread "queues-unread" "Some or all of the queues of a process cannot be read."
    RecordingBeginsLate "recording-begins-late" "The first files of a run were not given."
    RecordingDamaged "recording-damaged" "A part of a recording cannot be read."
    RecordingEmpty "recording-empty" "A file that was given holds nothing."
    RecordingGap "recording-gap" "Frames are missing from the middle of a recording."
    RecordingUnfinished "recording-unfinished" "A recording stops before the end of its run."
    Searching "searching" "The memory of a process is still being searched for its queues."
    TablesFull "tables-full" "There are more queues or threads than the tables hold."
    TimingLost "timing-lost" "The completions of a QP can no longer be matched with its requests."
    TimingUnsure "timing-unsure" "A QP had requests in flight at the attach, and its queue has not shown yet which."
    Unread "unread" "Some requests could not be read whole."
    UnreadCalls "unread-calls" "The arguments of some calls could not be read."
    Unwound "unwound" "A verbs call was left by an exception or by `longjmp`."
}

impl GapKind {
    /// Its stable name.
    pub fn id(self) -> &'static str {
        Self::ALL[self as usize].0
    }
}

/// How far the numbers can be trusted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Health {
    /// Whether no verbs call was missed since counting began.
    pub complete: bool,
    /// Each thing that was missed or cannot be seen.
    pub gaps: Vec<Gap>,
    /// The estimated time that tracing has added to the targets since counting began.
    pub cost_ns: Option<u64>,
    /// The seconds between two listings of the kernel's QPs, if they are more than one apart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listing_period_s: Option<u64>,
}

/// One kind of thing that was missed or cannot be seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Gap {
    /// The stable name of its kind, such as "hooked-late".
    pub id: String,
    /// The process that it is of; absent if it is of the whole run, or of more processes than are listed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// What is missing and, where there is one, the remedy.
    pub detail: String,
}

impl Default for Health {
    fn default() -> Self {
        Self { listing_period_s: None, complete: true, gaps: Vec::new(), cost_ns: None }
    }
}

impl Health {
    /// Records something that cannot be seen in the whole run, in place of what was said of that kind before.
    pub fn note(&mut self, kind: GapKind, detail: impl Into<String>) {
        self.note_of(kind, None, detail);
    }

    /// The same for process `pid`, if that is given. Tells whether it is news.
    pub fn note_of(&mut self, kind: GapKind, pid: Option<u32>, detail: impl Into<String>) -> bool {
        let (id, mut detail) = (kind.id(), detail.into());
        let others =
            self.gaps.iter().filter(|gap| gap.id == id && gap.pid.is_some() && gap.pid != pid).count();
        let is_listed = pid.is_none() || others < PROCESSES_LISTED;
        if !is_listed {
            detail.push_str("; so it may be in other processes that are not listed");
        }
        let pid = pid.filter(|_| is_listed);
        match self.gaps.iter_mut().find(|gap| gap.id == id && gap.pid == pid) {
            Some(gap) if gap.detail == detail => return false,
            Some(gap) => gap.detail = detail,
            None => self.gaps.push(Gap { id: id.to_owned(), pid, detail }),
        }
        true
    }

    /// Whether there is a gap of that kind, for process `pid` or for the whole run.
    pub fn has(&self, kind: GapKind, pid: Option<u32>) -> bool {
        self.gaps.iter().any(|gap| gap.id == kind.id() && (gap.pid.is_none() || gap.pid == pid))
    }

    /// Withdraws the notes of a kind that no longer holds.
    pub fn withdraw(&mut self, kind: GapKind) {
        self.gaps.retain(|gap| gap.id != kind.id());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_process_has_its_own_gap_until_there_are_too_many() {
        let mut health = Health::default();
        for pid in (1..=1000).chain([1]) {
            health.note_of(GapKind::HookedLate, Some(pid), format!("process {pid}"));
        }
        let pids: Vec<_> = health.gaps.iter().map(|gap| gap.pid).collect();
        assert_eq!(pids, (1..=16).map(Some).chain([None]).collect::<Vec<_>>());
    }
}
