//! What a port's state and counters say of its link and of the fabric.

use rdmatrace_common::catalogue::Concern;

use super::book::{Book, Kind, Note};
use super::scene::Scene;
use crate::model::*;

/// Some waiting for credit is normal under load. This many ticks a second is congestion.
pub const WAIT_TICKS_PER_S: u64 = 10_000_000;
/// So is this many ECN marks or congestion notices a second.
pub const NOTICES_PER_S: u64 = 1000;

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

pub fn step(scene: &Scene, book: &mut Book) {
    for Event { time_ns, subject, what } in scene.events {
        if let Happening::PortState { from: Some(from), to } = what
            && is_active_state(from) != is_active_state(to)
            && let Some(port) = subject.object.and_then(|id| scene.world.ports.get(&id))
            && (is_active_state(from) || book.has(Kind::LinkDown.on(port.id)))
        {
            book.write(scene.world, Kind::LinkDown.on(port.id), *time_ns, || graded(scene, port, down(port)));
        }
    }
    let seconds = scene.now_ns().saturating_sub(scene.previous.time_ns).max(SECOND_NS) as f64 / 1e9;
    for port in &scene.changed.ports {
        let before = scene.previous.ports.get(&port.id);
        let mut kinds = Vec::new();
        for (file, counter) in port.counters.iter().filter(|(_, it)| it.at_least > 0 && it.per_s.is_none()) {
            let gain = counter
                .at_least
                .saturating_sub(before.and_then(|it| it.counters.get(file)).map_or(0, |it| it.at_least));
            let Some(metric) = (gain > 0).then(|| PortMetric::of_file(file)).flatten() else { continue };
            kinds.extend(match metric.concern() {
                Concern::LinkError => Some(Kind::LinkErrors),
                Concern::LinkDown => Some(Kind::LinkDown),
                Concern::Congestion if gain >= at_rate(congestion_threshold(metric), seconds) => {
                    Some(Kind::Congestion)
                }
                _ => None,
            });
        }
        // A port that is down discards what it is given.
        let was_down = kinds.contains(&Kind::LinkDown)
            || [Some(port), before].into_iter().flatten().any(|it| !it.is_active());
        kinds.sort_unstable();
        kinds.dedup();
        for kind in kinds.into_iter().filter(|kind| *kind != Kind::Congestion || !was_down) {
            let note = match kind {
                Kind::LinkDown => down,
                Kind::LinkErrors => errors,
                _ => congestion,
            };
            book.write(scene.world, kind.on(port.id), scene.now_ns(), || graded(scene, port, note(port)));
        }
    }
}

/// Trouble on a port that the targets do not use is not theirs.
fn graded(scene: &Scene, port: &Port, note: Note) -> Note {
    let World { processes, ias, .. } = scene.world;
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
fn counted(port: &Port, concern: Concern, opening: &str, advice: &str) -> Note {
    let note = Note::new(opening, advice).severity(Severity::Warning);
    let note = moved(port, concern).into_iter().fold(note, |note, (file, metric, gain)| {
        let meaning = metric.definition().help.split(". ").next().unwrap_or_default().trim_end_matches('.');
        note.and(&format!("{file} rose by {gain} ({meaning}).")).with(file, gain)
    });
    moved(port, Concern::Retransmission).into_iter().fold(note, |note, (file, _, gain)| note.with(file, gain))
}

fn errors(port: &Port) -> Note {
    let advice = "Reseat, clean or replace the cable and transceivers of this link, and read the switch's end of it \
                  (mlxlink, ibqueryerrors). Constraint errors come from partition keys instead.";
    counted(port, Concern::LinkError, "The link damages or drops packets.", advice)
}

fn congestion(port: &Port) -> Note {
    let advice = "Look for many senders to one receiver, a slow receiver or a link that trained at a lower speed. On RoCE, \
                  check that PFC and ECN cover this traffic class on every hop.";
    counted(port, Concern::Congestion, "The fabric does not take traffic as fast as it is offered.", advice)
}

fn down(port: &Port) -> Note {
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
    Note::new(format!("The link went down, and {now}."), advice)
        .with("state", &port.state)
        .with("physical_state", &port.physical_state)
        .with("link_downed", port.gain(PortMetric::LinkDowned))
}
