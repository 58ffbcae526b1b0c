//! Finds the other end of a connection among the QPs of the same run.

use std::collections::BTreeSet;

use super::context::RuleContext;
use crate::model::{Ep, Frame, Id, World};

/// How many of the QPs that have borne a number are looked at, the latest first.
const CANDIDATES: usize = 64;

/// Every listed QP, by its number.
#[derive(Clone, Debug, Default)]
pub struct Peers(BTreeSet<(u32, Id)>);

impl Peers {
    pub fn step(&mut self, previous: &World, changed: &Frame) {
        for ep in changed.forgotten.iter().filter_map(|id| previous.eps.get(id)) {
            self.0.remove(&(ep.qp_num, ep.id));
        }
        self.0.extend(changed.eps.iter().map(|ep| (ep.qp_num, ep.id)));
    }

    /// The QP that `ep` named at `time_ns`. Like hosts use like numbers, so the address must agree too.
    pub fn find(&self, context: &RuleContext, ep: &Ep, time_ns: u64) -> Option<Id> {
        let (settings, world) = (&ep.settings, context.world);
        let number = settings.peer_qp_num.filter(|_| ep.kind.is_connected())?;
        let device = |ep: &Ep| world.ias.get(&ep.ia).map(|ia| &ia.device);
        let is_named = |other: &Ep| match (&settings.peer_address, settings.peer_gid, settings.peer_lid) {
            (Some(address), ..) if other.settings.address.as_ref() == Some(address) => true,
            // A QP that was never connected has no GID of its own.
            (_, Some(gid), _) => {
                other.settings.gid.or(settings.gid.filter(|_| device(ep) == device(other))) == Some(gid)
            }
            (.., Some(lid)) => other.settings.lid.or_else(|| context.port_of(other)?.lid) == Some(lid),
            _ => false,
        };
        let coexisted = |other: &Ep| {
            other.life.created_ns <= Some(time_ns)
                && context.world.gone_ns(other).is_none_or(|gone_ns| Some(gone_ns) >= ep.life.created_ns)
        };
        let bearers = self.0.range((number, Id(0))..=(number, Id(u64::MAX))).rev().take(CANDIDATES);
        let mut named =
            bearers.filter_map(|(_, id)| world.eps.get(id)).filter(|it| is_named(it) && coexisted(it));
        let latest = named.next()?;
        let is_mutual = |other: &Ep| other.settings.peer_qp_num == Some(ep.qp_num);
        Some(
            if is_mutual(latest) { latest } else { named.find(|other| is_mutual(other)).unwrap_or(latest) }
                .id,
        )
    }
}
