//! Builds the report of a window from the worlds at its two ends.

use std::collections::BTreeMap;
use std::sync::Arc;

use rdmatrace_common::buckets::LATENCY;

use super::State;
use super::totals::Totals;
use crate::model::*;

/// The report of the window from `state`'s baseline to its latest frame.
pub fn report(state: &State) -> Report {
    let mut ias = ias(state);
    add_objects(state, &mut ias);
    Report { events: state.events.iter().cloned().collect(), ..assemble(state, ias) }
}

/// The same without the lists of EPs, EVDs, SRQs and events.
pub fn summary(state: &State) -> Report {
    assemble(state, ias(state))
}

fn assemble(state: &State, mut ias: BTreeMap<Id, IaReport>) -> Report {
    let State { origin, world, previous, baseline, .. } = state;
    let seconds = |from: &World| world.time_ns.saturating_sub(from.time_ns) as f64 / 1e9;
    let mut processes: BTreeMap<Id, ProcessReport> =
        world.processes.iter().map(|(id, process)| (*id, process_report(origin, process))).collect();
    for ia in world.ias.values() {
        if let (Some(process), Some(report)) = (processes.get_mut(&ia.process), ias.remove(&ia.id)) {
            process.ias.push(report);
        }
    }
    Report {
        format: REPORT_FORMAT,
        version: REPORT_VERSION,
        engine: origin.engine,
        host: origin.host.clone(),
        kernel: origin.kernel.clone(),
        tracer: origin.tracer.clone(),
        started_unix_ns: origin.started_unix_ns,
        from_s: baseline.time_ns as f64 / 1e9,
        elapsed_s: seconds(baseline),
        recent_s: recent_s(state),
        recent_cost_ns: gained(world.health.cost_ns, previous.health.cost_ns),
        findings: state.findings(),
        processes: processes.into_values().collect(),
        ports: world.ports.values().map(|port| port_report(state, port, seconds(baseline))).collect(),
        events: Vec::new(),
        events_omitted: state.events_omitted,
        health: world.health.clone(),
        fleet: None,
    }
}

/// What `now` gained since the object `id` of the table `then`, which may not have existed yet.
fn gain<T, C: Counter, const N: usize>(
    now: &Values<C, N>,
    then: &Table<T>,
    id: Id,
    counters: fn(&T) -> &Values<C, N>,
) -> Values<C, N> {
    then.get(&id).map_or(*now, |object| now.since(counters(object)))
}

fn ias(state: &State) -> BTreeMap<Id, IaReport> {
    let State { world, previous, baseline, .. } = state;
    let [all_now, all_before, all_at_start] = [world, previous, baseline].map(Totals::by_ia);
    let report = |ia: &Ia| {
        let [now, before, start] =
            [&all_now, &all_before, &all_at_start].map(|totals| totals.get(&ia.id).unwrap_or(&Totals::NONE));
        // An IA that stands for those of processes no longer listed also has what they had counted before.
        let with_folded = |totals: &Totals, all: &BTreeMap<Id, Totals>, then: &World| {
            let (mut totals, mut own) =
                (*totals, then.ias.get(&ia.id).map_or(IaValues::ZERO, |ia| ia.counters));
            if world.processes.get(&ia.process).is_some_and(|process| process.stands_for.is_some()) {
                for gone in
                    then.ias.values().filter(|it| it.device == ia.device && !world.ias.contains_key(&it.id))
                {
                    totals.add(&all[&gone.id]);
                    own.absorb(&gone.counters);
                }
            }
            (totals, ia.counters.since(&own))
        };
        let (before, recent) = with_folded(before, &all_before, previous);
        let (start, counters) = with_folded(start, &all_at_start, baseline);
        let totals = now.eps.since(&start.eps);
        let (mut inexact, own) = (totals.inexact(), counters.inexact());
        inexact.at_least.extend(own.at_least);
        IaReport {
            id: ia.id,
            device: ia.device.clone(),
            provider: ia.provider.clone(),
            counters,
            recent,
            totals,
            inexact,
            evd_totals: now.evds.since(&start.evds),
            srq_totals: now.srqs.since(&start.srqs),
            recent_totals: now.eps.since(&before.eps),
            recent_evd_totals: now.evds.since(&before.evds),
            send_windows: now.send_windows.ends(),
            recv_depths: now.recv_depths.ends(),
            packets: packets(Some(now.packets), Some(start.packets)),
            recent_packets: packets(Some(now.packets), Some(before.packets)).steadied(recent_s(state)),
            checks: now.checks(world, ia),
            ..IaReport::default()
        }
    };
    world.ias.iter().map(|(id, ia)| (*id, report(ia))).collect()
}

fn add_objects(state: &State, ias: &mut BTreeMap<Id, IaReport>) {
    let State { world, previous, baseline, .. } = state;
    for ep in world.eps.values() {
        ias.entry(ep.ia).and_modify(|ia| ia.eps.push(ep_report(state, ep)));
    }
    for evd in world.evds.values() {
        let [counters, recent] =
            [baseline, previous].map(|then| gain(&evd.counters, &then.evds, evd.id, |evd| &evd.counters));
        let report = EvdReport {
            id: evd.id,
            number: evd.number,
            size: evd.size,
            life: evd.life,
            counters,
            inexact: counters.inexact(),
            recent,
        };
        ias.entry(evd.ia).and_modify(|ia| ia.evds.push(report));
    }
    for srq in world.srqs.values() {
        let [counters, recent] =
            [baseline, previous].map(|then| gain(&srq.counters, &then.srqs, srq.id, |srq| &srq.counters));
        let report = SrqReport {
            id: srq.id,
            number: srq.number,
            life: srq.life,
            counters,
            inexact: counters.inexact(),
            recent,
        };
        ias.entry(srq.ia).and_modify(|ia| ia.srqs.push(report));
    }
}

fn process_report(origin: &Origin, process: &Process) -> ProcessReport {
    ProcessReport {
        run: None,
        id: process.id,
        host: origin.host.clone(),
        pid: process.pid,
        comm: process.comm.clone(),
        named: process.named,
        stands_for: process.stands_for,
        exited: process.exited_ns.is_some(),
        verbs_library: process.surroundings.as_ref().and_then(|around| around.verbs_library.clone()),
        ias: Vec::new(),
    }
}

fn ep_report(state: &State, ep: &Arc<Ep>) -> EpReport {
    let Some(now) = state.world.activity.get(&ep.id) else {
        return EpReport { ep: Arc::clone(ep), ..EpReport::default() };
    };
    let [counters, recent] = [&state.baseline, &state.previous]
        .map(|then| gain(&now.counters, &then.activity, ep.id, |activity| &activity.counters));
    let [start, before] = [&state.baseline, &state.previous].map(|then| then.activity.get(&ep.id));
    let [packets, recent_packets] =
        [start, before].map(|then| packets(now.packets, then.and_then(|then| then.packets)));
    let latencies = |kinds: &BTreeMap<Timed, Latency>| {
        let earlier = |kind| start.and_then(|start| start.latency.as_ref()?.get(kind));
        kinds
            .iter()
            .filter_map(|(kind, now)| Some((*kind, latency(now, earlier(kind), state.baseline.time_ns)?)))
            .collect()
    };
    let until_ns = state.world.gone_ns(ep).unwrap_or(state.world.time_ns);
    let mut inexact = counters.inexact();
    // By Little's law, the mean time in a queue is all the time spent there over the requests that went through.
    let queued_ns = gained(now.queued_ns, start.and_then(|start| start.queued_ns)).filter(|ns| *ns > 0);
    let posts =
        Some(counters.posts()).filter(|posts| posts.certainty != Certainty::AtLeast && posts.value > 0);
    if let (None, Some(queued_ns), Some(posts)) = (&now.latency, queued_ns, posts) {
        inexact.add(MEAN_LATENCY, Known::about(queued_ns / posts.value));
    }
    EpReport {
        ep: Arc::clone(ep),
        counters,
        inexact,
        open_requests: now.open_requests.clone(),
        recent,
        packets,
        recent_packets: recent_packets.steadied(recent_s(state)),
        latency: now.latency.as_ref().map(latencies),
        sizes: ep
            .visible
            .then(|| start.map_or_else(|| now.sizes.clone(), |start| now.sizes.since(&start.sizes))),
        oldest_age_ns: now.oldest_ns.map(|posted_ns| until_ns.saturating_sub(posted_ns)),
        waiting: now.waiting,
        trouble: now.trouble.clone(),
    }
}

/// The length of the last interval.
fn recent_s(state: &State) -> f64 {
    state.world.time_ns.saturating_sub(state.previous.time_ns) as f64 / 1e9
}

fn packets(now: Option<Packets>, then: Option<Packets>) -> Packets {
    let (now, then) = (now.unwrap_or_default(), then.unwrap_or_default());
    Packets { tx: gained(now.tx, then.tx), rx: gained(now.rx, then.rx), ..now }
}

fn latency(now: &Latency, start: Option<&Latency>, from_ns: u64) -> Option<LatencyReport> {
    let buckets = start.map_or_else(|| now.buckets.clone(), |start| now.buckets.since(&start.buckets));
    let min_ns = now.min_ns.max(*buckets.buckets(LATENCY).next()?.0.start());
    let max_ns = now.max_ns.min(*buckets.buckets(LATENCY).next_back()?.0.end()).max(min_ns);
    let count = buckets.total();
    let total_ns = now.total_ns.saturating_sub(start.map_or(0, |start| start.total_ns));
    let elapsed_ns = now.last_ns.saturating_sub(now.first_ns.max(from_ns));
    Some(LatencyReport {
        count,
        min_ns,
        max_ns,
        mean_ns: total_ns.checked_div(count)?,
        p50_ns: buckets.quantile(LATENCY, 0.5, &(min_ns..=max_ns))?,
        p99_ns: buckets.quantile(LATENCY, 0.99, &(min_ns..=max_ns))?,
        total_ns,
        elapsed_ns,
        elapsed_per_op_ns: (!now.sampled).then(|| elapsed_ns / count),
        sampled: now.sampled,
        buckets,
    })
}

fn port_report(state: &State, now: &Port, elapsed_s: f64) -> PortReport {
    let [port, recent] = [&state.baseline, &state.previous]
        .map(|then| then.ports.get(&now.id).map_or_else(|| now.clone(), |then| now.since(then)));
    let capacity_bits = now.rate_bits_per_s.map(|rate| rate as f64 * elapsed_s).filter(|bits| *bits > 0.0);
    let share = |bytes: Option<u64>| Some(bytes? as f64 * 8.0 / capacity_bits?);
    PortReport {
        run: None,
        host: state.origin.host.clone(),
        tx_utilisation: share(port.tx_bytes),
        rx_utilisation: share(port.rx_bytes),
        port,
        recent: recent.steadied(recent_s(state)),
    }
}
