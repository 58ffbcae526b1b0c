//! Matches the QPs of one device with EPs: lists those that have none, and ends those that have gone.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::psn::Load;
use super::track::{Span, Track};
use super::users::{Listed, is_alive};
use crate::model::{Counter, Engine, Ep, EpCounter, EpValues, Id, QpType};
use crate::source::draft::{Draft, edit};
use crate::source::netlink::{Device, Qp};

/// A QP's number and, for the management QPs that each port has under the same number, its port.
type QpKey = (u32, Option<u8>);

/// What is remembered of one device.
#[derive(Debug, Default)]
pub struct Tracks {
    qps: HashMap<QpKey, Track>,
    /// How many dumps have had the device.
    dumps: u64,
    has_live_psns: bool,
    /// By port.
    pub loads: HashMap<u8, Load>,
    /// The EPs that a scan of memory found and no dump has had: when we met each, and how many dumps lacked it.
    unconfirmed: HashMap<Id, (u64, u32)>,
    /// The QPs of the latest dump that have no known owner.
    pub orphans: usize,
}

fn key(qp: &Qp) -> QpKey {
    (qp.qp_num, qp.port.filter(|_| matches!(qp.kind, QpType::Smi | QpType::Gsi)))
}

impl Tracks {
    /// Takes in one dump of the device. Unless `has_baseline`, it is the first.
    pub fn take_in(
        &mut self,
        draft: &mut Draft,
        listed: &mut Listed,
        device: &Device,
        span: &Span,
        is_passive: bool,
        has_baseline: bool,
    ) {
        self.dumps += 1;
        self.has_live_psns |= device.has_live_psns;
        self.orphans = 0;
        for qp in &device.qps {
            let Some(mut track) = self.follow(draft, listed, device, qp, span, is_passive) else { continue };
            let load = self.load(qp.port);
            track.update(draft, qp, span, has_baseline, &load);
            track.dump = self.dumps;
            self.has_live_psns |= track.psns.has_moved();
            self.qps.insert(key(qp), track);
        }
        self.retire(draft, device, span);
        if !is_passive {
            self.weed(draft, listed, device, span);
        }
    }

    /// Ends every track, because the device has gone.
    pub fn close_all(&mut self, draft: &mut Draft, span: &Span) {
        std::mem::take(&mut self.qps).into_values().for_each(|track| self.close(draft, track, span));
    }

    fn load(&self, port: Option<u8>) -> Load {
        port.and_then(|port| self.loads.get(&port)).copied().unwrap_or_default()
    }

    /// The track of `qp`, with its EP if it has one or should now get one. None if this dump has nothing to add to it.
    fn follow(
        &mut self,
        draft: &mut Draft,
        listed: &mut Listed,
        device: &Device,
        qp: &Qp,
        span: &Span,
        is_passive: bool,
    ) -> Option<Track> {
        let is_same = |track: &Track| track.pd == qp.pd && (qp.owner.is_none() || track.owner == qp.owner);
        let fresh = || Track::of(qp);
        let mut track = match self.qps.remove(&key(qp)) {
            Some(track) if is_same(&track) => track,
            other => {
                other.into_iter().for_each(|track| self.close(draft, track, span));
                fresh()
            }
        };
        let process = track.owner.as_ref().and_then(|owner| listed.processes.get(owner)).copied();
        if is_passive {
            if track.ep.is_none() {
                self.orphans += usize::from(qp.owner.is_none());
                track.list(draft, *listed.ias.get(&process?)?, qp);
            }
            return Some(track);
        }

        let existed = |ep: &&Ep| ep.life.destroyed_ns.is_none_or(|destroyed_ns| destroyed_ns >= span.start);
        let ep = match (&qp.owner, process) {
            (None, _) => listed
                .ias
                .iter()
                .filter(|(process, _)| is_alive(draft, **process))
                .find_map(|(_, ia)| draft.ep(*ia, qp.qp_num).filter(existed)),
            (_, Some(process)) => {
                listed.ias.get(&process).and_then(|ia| draft.ep(*ia, qp.qp_num)).filter(existed)
            }
            (_, None) => {
                self.close(draft, track, span);
                return None;
            }
        };
        let (id, is_younger) =
            (ep.map(|ep| ep.id), ep.is_some_and(|ep| ep.life.created_ns >= Some(span.start.max(1))));
        if track.ep.is_some() && track.ep != id {
            self.close(draft, std::mem::replace(&mut track, fresh()), span);
        }
        match (id, process, track.unlisted_ns) {
            // The dump may have had an earlier QP with this number.
            (Some(_), ..) if is_younger => return None,
            (Some(_), ..) => track.ep = id,
            (None, Some(process), Some(unlisted_ns)) if span.start > unlisted_ns => {
                let ia = *listed.ias.entry(process).or_insert_with(|| draft.ia(process, &device.name));
                track.list(draft, ia, qp);
            }
            (None, ..) => _ = track.unlisted_ns.get_or_insert(draft.now()),
        }
        Some(track)
    }

    /// Ends the tracks of QPs that are gone.
    fn retire(&mut self, draft: &mut Draft, device: &Device, span: &Span) {
        let latest_kept = self.dumps - u64::from(!device.is_whole);
        let gone: Vec<_> = self.qps.extract_if(|_, track| track.dump < latest_kept).collect();
        gone.into_iter().for_each(|(_, track)| self.close(draft, track, span));
    }

    fn close(&self, draft: &mut Draft, mut track: Track, span: &Span) {
        if self.has_live_psns {
            let packets = track.psns.finish(&self.load(track.port));
            track.publish(draft, packets);
        }
        let Some(ep) = track.ep.and_then(|id| draft.world.eps.get(&id)) else { return };
        let process = draft.world.ias.get(&ep.ia).and_then(|ia| draft.world.processes.get(&ia.process));
        if track.is_ours(ep)
            && process.is_some_and(|it| it.exited_ns.is_none_or(|exited_ns| exited_ns > span.end))
        {
            draft.end(span.end, ep.id);
        }
    }

    /// Forgets the idle EPs that the kernel never had: a scan of memory also finds QPs that were freed.
    fn weed(&mut self, draft: &mut Draft, listed: &Listed, device: &Device, span: &Span) {
        let world = &draft.world;
        let ias: HashSet<Id> =
            listed.ias.iter().filter(|(process, _)| is_alive(draft, **process)).map(|(_, ia)| *ia).collect();
        let numbers: HashSet<u32> = device.qps.iter().map(|qp| qp.qp_num).collect();
        let is_idle = |ep: &Ep| {
            let moved = |counters: &EpValues| EpCounter::ALL.iter().any(|it| counters.get(*it) > Some(0));
            ep.state_ns.is_none()
                && world.activity.get(&ep.id).is_none_or(|activity| !moved(&activity.counters))
        };
        let (mut unconfirmed, mut stale) = (HashMap::new(), Vec::new());
        for ep in world
            .eps
            .values()
            .filter(|ep| ep.unconfirmed && ep.life == Default::default() && ias.contains(&ep.ia))
        {
            // Some kernels list no QP of the other types.
            let is_listable = matches!(ep.kind, QpType::Rc | QpType::Uc | QpType::Ud | QpType::Raw);
            if numbers.contains(&ep.qp_num) || !is_listable {
                continue;
            }
            let (met_ns, mut lacked) = self.unconfirmed.get(&ep.id).copied().unwrap_or((draft.now(), 0));
            lacked += u32::from(span.start > met_ns);
            if lacked > u32::from(!device.is_whole) && is_idle(ep) {
                stale.push(ep.id);
            } else {
                unconfirmed.insert(ep.id, (met_ns, lacked));
            }
        }
        self.unconfirmed = unconfirmed;
        stale.into_iter().for_each(|id| draft.forget(id));
    }

    /// Gives each EP its packets, and tells how many send without a verbs call.
    pub fn publish(&mut self, draft: &mut Draft, engine: Engine, interval: Duration, last: bool) -> usize {
        let mut bypassing = 0;
        for track in self.qps.values_mut().filter(|_| self.has_live_psns) {
            let Some(id) = track.ep else { continue };
            let packets = track.psns.packets(interval, last);
            track.publish(draft, packets);
            if engine.sees_calls() && track.bypasses_verbs(draft) {
                bypassing += 1;
                if draft.world.eps[&id].visible {
                    edit(&mut draft.world.eps, id).into_iter().for_each(|ep| ep.visible = false);
                    draft.unsee(id);
                }
            }
        }
        bypassing
    }
}
