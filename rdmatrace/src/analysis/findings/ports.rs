//! What a port's state and counters say of its link and of the fabric.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rdmatrace_common::catalogue::Concern;

use super::STEP_NS;
use super::context::RuleContext;
use super::store::{FindingBuilder, FindingStore, Key, Kind};
use crate::model::*;

/// Some waiting for credit is normal under load. This many ticks a second is congestion.
pub const WAIT_TICKS_PER_S: u64 = 10_000_000;
/// So is this many ECN marks or congestion notices a second.
pub const NOTICES_PER_S: u64 = 1000;
/// Trouble that comes back after this long arises anew, so that `stat` and the alerts tell of it again.
pub const RECUR_NS: u64 = 60 * SECOND_NS;
/// A device takes at most this long to move to another network namespace.
const MOVE_NS: u64 = 10 * SECOND_NS;

/// The gain per second from which a counter of congestion is worth a finding.
fn congestion_threshold(metric: PortMetric) -> u64 {
    match metric {
        PortMetric::XmitWait => WAIT_TICKS_PER_S,
        PortMetric::EcnMarked | PortMetric::CnpSent | PortMetric::CnpHandled | PortMetric::VlXmitWait => {
            NOTICES_PER_S
        }
        // Management packets have no flow control, and are sent again.
        PortMetric::Vl15Dropped => u64::MAX,
        _ => 0,
    }
}

/// One kind of trouble on one port.
#[derive(Clone, Copy, Debug)]
struct History {
    first_ns: u64,
    latest_ns: u64,
    /// How often it has arisen.
    times: u64,
}

/// What is remembered of the ports.
#[derive(Clone, Debug, Default)]
pub struct Ports {
    /// When the present step began, and the ports at that time. Frames may be too short to tell a rate.
    step: (u64, Table<Port>),
    histories: BTreeMap<Key, History>,
}

impl Ports {
    pub fn step(&mut self, context: &RuleContext, store: &mut FindingStore) {
        for Event { time_ns, subject, what } in context.events {
            let EventKind::PortState { from: Some(from), to } = what else { continue };
            let Some(port) = subject.object.and_then(|id| context.world.ports.get(&id)) else { continue };
            if to == PORT_MOVED {
                // On its way there it may have been seen down or gone.
                let key = Kind::LinkDown.on(port.id);
                if self
                    .histories
                    .remove(&key)
                    .is_some_and(|it| time_ns.saturating_sub(it.first_ns) <= MOVE_NS)
                {
                    store.withdraw(key);
                }
                continue;
            }
            match (
                is_active_state(from),
                is_active_state(to),
                self.histories.get_mut(&Kind::LinkDown.on(port.id)),
            ) {
                (true, false, _) => {}
                // Coming back is part of the same trouble, however long that lasted.
                (false, true, Some(history)) => history.latest_ns = *time_ns,
                _ => continue,
            }
            self.write(context, store, Kind::LinkDown, port, *time_ns);
        }
        for port in &context.changed.ports {
            for kind in self.troubles(context, port) {
                self.write(context, store, kind, port, context.now_ns());
            }
        }
        if context.now_ns().saturating_sub(self.step.0) >= STEP_NS {
            self.step = (context.now_ns(), context.world.ports.clone());
        }
    }

    /// What the counters of `port` that moved in this frame tell of.
    fn troubles(&self, context: &RuleContext, port: &Port) -> BTreeSet<Kind> {
        let seconds = context.now_ns().saturating_sub(self.step.0).max(SECOND_NS) as f64 / 1e9;
        let [before, start] =
            [&context.previous.ports, &self.step.1].map(|then| then.get(&port.id).map(Arc::as_ref));
        let mut kinds = BTreeSet::new();
        for (file, counter) in port.counters.iter().filter(|(_, it)| it.at_least > 0 && it.per_s.is_none()) {
            let gain = |then: Option<&Port>| {
                counter
                    .at_least
                    .saturating_sub(then.and_then(|it| it.counters.get(file)).map_or(0, |it| it.at_least))
            };
            let Some(metric) = (gain(before) > 0).then(|| PortMetric::of_file(file)).flatten() else {
                continue;
            };
            kinds.extend(match metric.concern() {
                Concern::LinkError => Some(Kind::LinkErrors),
                Concern::LinkDown => Some(Kind::LinkDown),
                Concern::Congestion if gain(start) >= at_rate(congestion_threshold(metric), seconds) => {
                    Some(Kind::Congestion)
                }
                _ => None,
            });
        }
        // A port that is down discards what it is given.
        if kinds.contains(&Kind::LinkDown) || before.into_iter().chain([port]).any(|it| !it.is_active()) {
            kinds.remove(&Kind::Congestion);
        }
        kinds
    }

    fn write(
        &mut self,
        context: &RuleContext,
        store: &mut FindingStore,
        kind: Kind,
        port: &Port,
        time_ns: u64,
    ) {
        let key = kind.on(port.id);
        let history =
            self.histories.entry(key).or_insert(History { first_ns: time_ns, latest_ns: time_ns, times: 1 });
        if time_ns.saturating_sub(history.latest_ns) > RECUR_NS {
            history.times += 1;
            store.withdraw(key);
        }
        history.latest_ns = history.latest_ns.max(time_ns);
        store.write(context.world, key, time_ns, || {
            let note = match kind {
                Kind::LinkDown => down(port),
                Kind::LinkErrors => errors(port),
                _ => congestion(port),
            };
            let recurring = Some(*history).filter(|history| history.times > 1);
            graded(context, port, note)
                .with("times", recurring.map(|history| history.times))
                .with("first_s", recurring.map(|history| history.first_ns as f64 / 1e9))
        });
    }
}

/// Trouble on a port that the targets do not use is not theirs.
fn graded(context: &RuleContext, port: &Port, note: FindingBuilder) -> FindingBuilder {
    let World { processes, ias, .. } = context.world;
    let has_targets = !ias.is_empty() && processes.values().any(|process| process.named);
    match has_targets && ias.values().all(|ia| ia.device != port.device) {
        true => note.severity(Severity::Info).and("No traced process uses this device."),
        false => note,
    }
}

/// The counters of `port` with this concern that have moved.
fn moved(port: &Port, concern: Concern) -> Vec<(&str, PortMetric, u64)> {
    let moved = port.counters.iter().filter(|(_, counter)| counter.at_least > 0 && counter.per_s.is_none());
    let known = moved.filter_map(|(file, it)| Some((file.as_str(), PortMetric::of_file(file)?, it.at_least)));
    known.filter(|(_, metric, _)| metric.concern() == concern).collect()
}

/// A warning that says what each moved counter of `concern` means.
fn counted(port: &Port, concern: Concern, opening: &str, advice: &str) -> FindingBuilder {
    let note = FindingBuilder::new(opening, advice).severity(Severity::Warning);
    let note = moved(port, concern).into_iter().fold(note, |note, (file, metric, gain)| {
        let meaning = metric.definition().help.split(". ").next().unwrap_or_default().trim_end_matches('.');
        note.and(&format!("{file} rose by {gain} ({meaning}).")).with(file, gain)
    });
    moved(port, Concern::Retransmission).into_iter().fold(note, |note, (file, _, gain)| note.with(file, gain))
}

fn errors(port: &Port) -> FindingBuilder {
    let advice = "Reseat, clean or replace the cable and transceivers of this link, and read the switch's end of it \
                  (mlxlink, ibqueryerrors). Constraint errors come from partition keys instead.";
    counted(port, Concern::LinkError, "The link damages or drops packets.", advice)
}

fn congestion(port: &Port) -> FindingBuilder {
    let advice = "Look for many senders to one receiver, a slow receiver or a link that trained at a lower speed. On RoCE, \
                  check that PFC and ECN cover this traffic class on every hop.";
    counted(port, Concern::Congestion, "The fabric does not take traffic as fast as it is offered.", advice)
}

fn down(port: &Port) -> FindingBuilder {
    let (now, advice) = match port.state.as_deref() {
        _ if port.is_active() => (
            "is up again".to_owned(),
            "A link that flaps has a bad cable or transceiver. QPs whose retries ran out meanwhile must be connected anew.",
        ),
        Some(PORT_REMOVED) => (
            "its device is gone".to_owned(),
            "Read the kernel's log (dmesg) for a reset, a PCIe error or an unloaded driver.",
        ),
        Some(state @ ("INIT" | "ARMED")) => {
            (format!("waits in {state} for a subnet manager"), "Check that one runs (sminfo).")
        }
        state => (
            format!("is {}", state.unwrap_or("unreadable")),
            "Check the cable, the switch's port and, on RoCE, that the interface is up (ip link).",
        ),
    };
    FindingBuilder::new(format!("The link went down, and {now}."), advice)
        .with("state", &port.state)
        .with("physical_state", &port.physical_state)
        .with("link_downed", port.gain(PortMetric::LinkDowned))
}
