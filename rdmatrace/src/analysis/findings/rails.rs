//! A job that loads its like ports unevenly. Processes of one name are taken for the ranks of one job.

use std::collections::BTreeMap;

use super::STEP_NS;
use super::context::RuleContext;
use super::describe::{bytes, duration};
use super::store::{FindingBuilder, FindingStore, Kind};
use crate::analysis::Totals;
use crate::model::*;

/// One port must carry under half the load of another for this long.
pub const IMBALANCE_NS: u64 = 10 * SECOND_NS;
/// The busier one must carry this much.
pub const BUSY_BYTES_PER_S: u64 = 100_000;
/// A port with less than this part of the other's load is not in use as a rail.
pub const UNUSED_RATIO: u64 = 1000;

/// The load on one IA since counting began.
#[derive(Clone, Copy, Debug)]
struct Load {
    bytes: u64,
    /// Whether it is the process's own, and not that of all who use the port.
    is_own: bool,
    /// The packets that the process's QPs have sent.
    packets: u64,
}

/// What a job put on one port in one step.
#[derive(Clone, Copy)]
struct Rail<'a> {
    /// The job's first IA there.
    ia: Id,
    port: &'a Port,
    gain: u64,
    is_own: bool,
}

/// A run of steps in which one IA had less than half the load of another.
#[derive(Clone, Copy, Debug)]
struct Lag {
    since_ns: u64,
    bytes: u64,
    busiest_bytes: u64,
}

/// The loads at the latest step, and the IAs that lag.
#[derive(Clone, Debug, Default)]
pub struct Rails {
    time_ns: u64,
    loads: BTreeMap<Id, Load>,
    lags: BTreeMap<Id, Lag>,
}

impl Rails {
    pub fn step(&mut self, context: &RuleContext, store: &mut FindingStore) {
        let (world, span_ns) = (context.world, context.now_ns().saturating_sub(self.time_ns));
        if span_ns < STEP_NS || world.ports.len() < 2 {
            return;
        }
        let old = std::mem::replace(self, Self { time_ns: context.now_ns(), ..Self::default() });
        let mut jobs: BTreeMap<&str, Vec<&Ia>> = BTreeMap::new();
        for ia in world.ias.values().filter(|ia| ia.devx || ia.counters.get(IaCounter::QpLive) != Some(0)) {
            let process = world.process_of(ia.id).filter(|it| it.pid.is_some() && it.exited_ns.is_none());
            process.into_iter().for_each(|process| jobs.entry(&process.comm).or_default().push(ia));
        }
        jobs.retain(|_, ias| ias.iter().any(|ia| ia.device != ias[0].device));
        let totals = if jobs.is_empty() { BTreeMap::new() } else { Totals::by_ia(world) };
        for ias in jobs.values() {
            let mut rails: Vec<Rail> = Vec::new();
            for ia in ias {
                let Some((port, totals)) = context.port(ia.id, None).zip(totals.get(&ia.id)) else {
                    continue;
                };
                let both = |tx: Option<u64>, rx: Option<u64>| Some(tx?.saturating_add(rx.unwrap_or(0)));
                let own = both(totals.eps.tx_bytes().best(), totals.eps.rx_bytes().best());
                let Some(bytes) = own.or(both(port.tx_bytes, port.rx_bytes)) else { continue };
                let load = Load { bytes, is_own: own.is_some(), packets: totals.packets.sent().value };
                self.loads.insert(ia.id, load);
                // A port's traffic says nothing of a process that has merely opened its device.
                let is_telling = |before: &&Load| {
                    before.is_own == load.is_own && (load.is_own || load.packets > before.packets)
                };
                let Some(before) = old.loads.get(&ia.id).filter(is_telling) else { continue };
                let gain = bytes.saturating_sub(before.bytes);
                match rails.iter_mut().find(|rail| rail.port.id == port.id && rail.is_own == load.is_own) {
                    Some(rail) if load.is_own => rail.gain = rail.gain.saturating_add(gain),
                    Some(_) => {}
                    None => rails.push(Rail { ia: ia.id, port, gain, is_own: load.is_own }),
                }
            }
            let is_one_process = ias.iter().all(|ia| ia.process == ias[0].process);
            for &Rail { ia: id, port, gain, is_own } in &rails {
                let is_like = |other: &Port| {
                    (&other.link_layer, other.rate_bits_per_s) == (&port.link_layer, port.rate_bits_per_s)
                };
                let like = rails.iter().filter(|other| is_like(other.port) && other.is_own == is_own);
                let Some(&Rail { port: busiest, gain: most, .. }) = like.max_by_key(|rail| rail.gain) else {
                    continue;
                };
                if gain >= most / 2
                    || gain <= most / UNUSED_RATIO
                    || most < at_rate(BUSY_BYTES_PER_S, span_ns as f64 / 1e9)
                {
                    continue;
                }
                let lag = old.lags.get(&id).copied().unwrap_or(Lag {
                    since_ns: old.time_ns,
                    bytes: 0,
                    busiest_bytes: 0,
                });
                let lag = Lag {
                    bytes: lag.bytes.saturating_add(gain),
                    busiest_bytes: lag.busiest_bytes.saturating_add(most),
                    ..lag
                };
                self.lags.insert(id, lag);
                let for_ns = self.time_ns.saturating_sub(lag.since_ns);
                if for_ns >= IMBALANCE_NS {
                    store.write(world, Kind::RailImbalance.on(id), self.time_ns, || {
                        lag.note(port, busiest, for_ns).proven(is_own && is_one_process)
                    });
                }
            }
        }
    }
}

impl Lag {
    fn note(&self, port: &Port, busiest: &Port, for_ns: u64) -> FindingBuilder {
        let (light, heavy) = (&port.device, &busiest.device);
        let summary = format!(
            "Over {}, {light} carried {} while {heavy}, a port of the same speed, carried {}.",
            duration(for_ns),
            bytes(self.bytes),
            bytes(self.busiest_bytes)
        );
        let advice = "If the program should stripe evenly, check its choice of devices (NCCL_IB_HCA, UCX_NET_DEVICES, \
                      UCX_MAX_RNDV_RAILS), and the lighter port's errors, PCIe width and NUMA node.";
        FindingBuilder::new(summary, advice)
            .severity(Severity::Warning)
            .with(&format!("{light}_bytes"), self.bytes)
            .with(&format!("{heavy}_bytes"), self.busiest_bytes)
    }
}
