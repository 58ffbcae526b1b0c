//! Sends that crawl for want of a receive, and the RNR NAKs that tell of it.

use std::collections::BTreeMap;

use rdmatrace_common::buckets::LATENCY;

use super::context::RuleContext;
use super::describe::{self, duration};
use super::store::{FindingBuilder, FindingStore, Kind};
use crate::model::*;

/// A send crawls if it takes longer than this while its port is told to wait.
pub const CRAWL_NS: u64 = 100_000_000;
/// This many of them make a finding.
pub const CRAWLING_SENDS: u64 = 3;
/// How long after a port was told to wait a slow send is put down to that.
const RNR_RECENT_NS: u64 = 3 * SECOND_NS;

/// The QPs that have been slow.
#[derive(Clone, Debug, Default)]
pub struct RnrDelays {
    /// For each QP, the slow sends that RNR NAKs account for.
    explained: BTreeMap<Id, u64>,
    /// Slow sends that no RNR NAK accounts for yet, since a port's reading may lag: since when, and how many.
    unexplained: BTreeMap<Id, (u64, u64)>,
    /// For each port: when it was last told to wait, and how often in that frame.
    naks: BTreeMap<Id, (u64, u64)>,
}

fn slow_sends(activity: &EpActivity) -> u64 {
    let sends = activity.latency.as_ref().and_then(|kinds| kinds.get(&Timed::Send));
    sends.filter(|sends| sends.max_ns > CRAWL_NS).map_or(0, |sends| {
        let slow = sends.buckets.0.iter().filter(|(index, _)| usize::from(*index) >= LATENCY.index(CRAWL_NS));
        slow.fold(0, |sum, (_, count)| sum.saturating_add(*count))
    })
}

impl RnrDelays {
    pub fn step(&mut self, context: &RuleContext, store: &mut FindingStore) {
        let now_ns = context.now_ns();
        for id in &context.changed.forgotten {
            self.explained.remove(id);
        }
        for port in &context.changed.ports {
            let before = context.previous.ports.get(&port.id).and_then(|port| port.gain(PortMetric::SqRnr));
            let naks = gained(port.gain(PortMetric::SqRnr), before).filter(|naks| *naks > 0);
            self.naks.extend(naks.map(|naks| (port.id, (now_ns, naks))));
        }
        for recent in [&mut self.naks, &mut self.unexplained] {
            recent.retain(|_, (time_ns, _)| now_ns.saturating_sub(*time_ns) <= RNR_RECENT_NS);
        }
        for activity in &context.changed.activity {
            self.crawl(context, store, activity);
        }
    }

    /// Whether the port of `ep` has had RNR NAKs of late.
    pub fn is_told_to_wait(&self, context: &RuleContext, ep: &Ep) -> bool {
        !self.naks.is_empty() && context.port_of(ep).is_some_and(|port| self.naks.contains_key(&port.id))
    }

    fn crawl(
        &mut self,
        context: &RuleContext,
        store: &mut FindingStore,
        activity: &EpActivity,
    ) -> Option<()> {
        let slow = Some(slow_sends(activity)).filter(|slow| *slow > 0)?;
        let before = context.previous.activity.get(&activity.id).map_or(0, |it| slow_sends(it));
        let (new, qp) = (slow.checked_sub(before).filter(|new| *new > 0)?, context.qp(activity.id)?);
        let (_, unexplained) = self.unexplained.entry(activity.id).or_insert((context.now_ns(), 0));
        *unexplained = unexplained.saturating_add(new);
        let (_, naks) = self.naks.get(&context.port_of(qp.ep)?.id)?;
        let peer = context.peer(qp.ep, context.now_ns());
        // The port's count is everybody's, so it must at least be enough to account for the delay.
        let delay_ns = peer.unwrap_or(qp).ep.settings.rnr_delay_ns();
        delay_ns.is_none_or(|delay_ns| delay_ns.saturating_mul(*naks) >= CRAWL_NS).then_some(())?;
        let (_, explained) = self.unexplained.remove(&activity.id)?;
        let count = self.explained.entry(activity.id).or_default();
        *count = count.saturating_add(explained);
        let (count, sends) = (*count, activity.latency.as_ref()?.get(&Timed::Send)?);
        (count >= CRAWLING_SENDS).then_some(())?;
        store.write(context.world, Kind::ReceiverNotReady.on(activity.id).about("crawl"), sends.last_ns, || {
            let summary = format!(
                "{count} sends to {} took over {} each while the port got RNR NAKs: likely the peer posts its receives late.",
                describe::peer(qp.ep),
                duration(CRAWL_NS)
            );
            let advice = "Keep more receives posted at the peer, and lower its min_rnr_timer, which each miss waits out: \
                          0 is the longest, 655 ms, and 12 is 0.64 ms. With rdma_cm, set it with ibv_modify_qp after connecting.";
            FindingBuilder::new(summary, advice)
                .severity(Severity::Warning)
                .proven(false)
                .with("slow_sends", count)
                .with("slowest", duration(sends.max_ns))
                .with_rnr(qp, peer)
                .with_peer(qp.ep)
        });
        Some(())
    }
}
