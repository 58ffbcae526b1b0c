//! Joins netlink's dumps with the listed objects.
//!
//! Where verbs calls are seen, those list the IAs and EPs, and a dump adds to them. Otherwise the dumps list them. A dump
//! is always older than its frame, so it yields to whatever has happened since.

mod psn;
#[cfg(test)]
mod tests;
mod track;
mod tracks;
mod users;

use std::collections::HashMap;
use std::time::Duration;

use self::psn::Load;
use self::track::Span;
use self::tracks::Tracks;
use self::users::{Arrival, Users, is_alive};
use crate::model::{Engine, GapKind, SECOND_NS};
use crate::source::draft::Draft;
use crate::source::netlink::{Device, Dump};
use crate::source::paced::{Readings, Taken};
use crate::source::targets::{Scope, Targets};

/// Turns dumps into changes of the draft.
#[derive(Debug, Default)]
pub struct View {
    engine: Engine,
    interval: Duration,
    has_baseline: bool,
    devices: HashMap<String, Tracks>,
    users: Users,
}

impl View {
    /// Before the first dump.
    pub fn new(engine: Engine, interval: Duration) -> Self {
        Self { engine, interval, ..Self::default() }
    }

    /// Takes in the dumps since the frame before.
    pub fn frame(&mut self, draft: &mut Draft, targets: &mut Targets, dumps: Readings<Dump>, last: bool) {
        let Readings { taken: dumps, is_stale } = dumps;
        if is_stale {
            let detail = "the card is slow to list its QPs, so their states and packets lag by more than 5 s";
            draft.world.health.note(GapKind::NetlinkSlow, detail);
        }
        for port in draft.world.ports.values() {
            let loads = &mut self.devices.entry(port.device.clone()).or_default().loads;
            loads.insert(port.port, Load::of(port, loads.get(&port.port)));
        }
        let has_news = last || !dumps.is_empty();
        for Taken { begun_ns, ended_ns, rest, value: dump } in dumps {
            let period_ns = ended_ns - begun_ns + rest.as_nanos() as u64;
            draft.world.health.listing_period_s =
                Some(period_ns.div_ceil(SECOND_NS)).filter(|period| *period > 1);
            let span = draft.moment(begun_ns)..draft.moment(ended_ns);
            for device in &dump.devices {
                self.take_in(draft, targets, device, &span);
            }
            let is_gone =
                |name: &String| dump.failure.is_none() && dump.devices.iter().all(|it| it.name != *name);
            for (_, tracks) in self.devices.iter_mut().filter(|(name, _)| is_gone(name)) {
                tracks.close_all(draft, &span);
            }
            note_gaps(draft, &dump);
            self.has_baseline = true;
        }
        self.users.publish(draft);
        if !has_news {
            return;
        }
        let bypassing: usize =
            self.devices.values_mut().map(|it| it.publish(draft, self.engine, self.interval, last)).sum();
        let orphans: usize = self.devices.values().map(|tracks| tracks.orphans).sum();
        let health = &mut draft.world.health;
        if !self.engine.sees_calls() {
            health.complete = false;
        } else if bypassing > 0 {
            health.note(
                GapKind::QpsNotVisible,
                "some QPs send without any verbs call that we see, so only their packets are counted",
            );
        } else if draft.world.eps.values().all(|ep| ep.visible || ep.queues_read) {
            health.withdraw(GapKind::QpsNotVisible);
        }
        if orphans > 0 && (targets.scope == Scope::Host || !self.engine.sees_calls()) {
            health.note(GapKind::QpsWithoutOwner, "some QPs are not listed: the threads that made them have exited, or /proc hides them from this user; --pid N with the probe engine finds a process's own");
        }
    }

    fn take_in(&mut self, draft: &mut Draft, targets: &mut Targets, device: &Device, span: &Span) {
        let is_passive = !self.engine.sees_calls();
        let arrival = if self.has_baseline { Arrival::Since } else { Arrival::Before };
        let mut listed = self.users.meet(draft, targets, device, span, is_passive.then_some(arrival));
        let tracks = self.devices.entry(device.name.clone()).or_default();
        tracks.take_in(draft, &mut listed, device, span, is_passive, self.has_baseline);
        self.users.count(device, &listed);
    }
}

fn note_gaps(draft: &mut Draft, dump: &Dump) {
    let lacks = |name: &&String| dump.devices.iter().all(|device| device.name != **name);
    let missing =
        draft.world.ias.values().filter(|ia| is_alive(draft, ia.process)).map(|ia| &ia.device).find(lacks);
    let missing = missing.map(|name| format!("it does not list {name} in this network namespace"));
    if let Some(cause) = dump.failure.clone().or(missing) {
        let detail = format!("RDMA netlink gives no QP states, packets or kernel users: {cause}");
        draft.world.health.note(GapKind::NoNetlink, detail);
    } else if draft.world.ias.values().map(|ia| &ia.device).find(lacks).is_none() {
        draft.world.health.withdraw(GapKind::NoNetlink);
    }
}
