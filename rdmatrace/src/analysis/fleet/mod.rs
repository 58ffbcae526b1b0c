//! Joins the reports of several runs into one.

mod pairing;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::findings::STALLED_NS;
use crate::model::*;
use pairing::Peer;

/// How many of the slowest QPs are listed.
const SLOWEST_LISTED: usize = 10;
/// The findings that say that a QP was stuck, unless it has failed since.
const STALL_FINDINGS: [&str; 2] = ["stalled", "receiver-not-ready"];

/// One QP with its surroundings.
struct Qp<'a> {
    run: usize,
    report: &'a Report,
    process: &'a ProcessReport,
    ia: &'a IaReport,
    ep: &'a EpReport,
    findings: Vec<&'a Finding>,
}

impl Qp<'_> {
    fn peer_qp_num(&self) -> Option<u32> {
        self.ep.ep.settings.peer_qp_num.filter(|_| self.ep.ep.kind.is_connected())
    }

    fn party(&self) -> Party {
        let ProcessReport { host, pid, comm, .. } = self.process;
        Party {
            run: self.run,
            host: host.clone(),
            pid: *pid,
            comm: comm.clone(),
            device: self.ia.device.clone(),
        }
    }

    fn end(&self) -> End {
        End { party: self.party(), qp_num: self.ep.ep.qp_num, id: self.ep.ep.id }
    }

    fn waiting_ns(&self) -> Option<u64> {
        self.ep.waiting.and(self.ep.oldest_age_ns)
    }

    fn first_error(&self) -> Option<Failure> {
        self.ep.trouble.as_ref()?.first_error
    }

    fn has_failed(&self) -> bool {
        let failed = |finding: &&Finding| finding.severity == Severity::Error && !is_stall(finding);
        self.first_error().is_some() || self.findings.iter().any(failed)
    }

    fn is_stalled(&self) -> bool {
        // Where a post is followed by a long silence and then the end, nothing more was awaited.
        let waits = self.waiting_ns().is_some_and(|age_ns| age_ns > STALLED_NS)
            && self.ep.ep.life.destroyed_ns.is_none()
            && !self.process.exited;
        !self.has_failed() && (waits || self.findings.iter().copied().any(is_stall))
    }

    fn witness(&self) -> Witness {
        Witness {
            end: self.end(),
            state: self.ep.ep.state,
            destroyed_ns: self.ep.ep.life.destroyed_ns,
            exited: self.process.exited,
            recv_depth: self.ep.counters.get(EpCounter::RecvDepth).filter(|_| self.ep.ep.srq.is_none()),
            waiting_ns: self.waiting_ns(),
            first_error: self.first_error(),
            findings: self.findings.iter().map(|finding| finding.id.clone()).collect(),
        }
    }
}

fn is_stall(finding: &Finding) -> bool {
    STALL_FINDINGS.contains(&finding.id.as_str())
}

fn qps(reports: &[Report]) -> Vec<Qp<'_>> {
    let mut qps = Vec::new();
    for (run, report) in reports.iter().enumerate() {
        let mut findings: HashMap<Option<Id>, Vec<&Finding>> = HashMap::new();
        report.findings.iter().for_each(|it| findings.entry(it.subject.object).or_default().push(it));
        for (process, ia) in report.ias() {
            qps.extend(ia.eps.iter().map(|ep| {
                let findings = findings.remove(&Some(ep.ep.id)).unwrap_or_default();
                Qp { run, report, process, ia, ep, findings }
            }));
        }
    }
    qps
}

fn flows(qps: &[Qp], peers: &[Option<Peer>]) -> Vec<Flow> {
    let mut groups: BTreeMap<_, Vec<&EpReport>> = BTreeMap::new();
    for (qp, peer) in qps.iter().zip(peers) {
        let to = peer.map(|peer| qps[peer.place].party());
        // Without the port of the connection manager, which differs for each connection.
        let address = || QpSettings { peer_address: None, ..qp.ep.ep.settings.clone() }.peer();
        let to_address = if to.is_none() { address() } else { None };
        groups.entry((qp.party(), to, to_address)).or_default().push(qp.ep);
    }
    let flow = |((from, to, to_address), eps): (_, Vec<&EpReport>)| {
        let sum = |part: fn(&EpReport) -> Option<u64>| {
            eps.iter().try_fold(0, |sum: u64, ep| Some(sum.saturating_add(part(ep)?)))
        };
        Flow {
            from,
            to,
            to_address,
            qps: eps.len() as u64,
            requests: sum(|ep| ep.counters.posts().exact()),
            sent_bytes: sum(|ep| ep.counters.tx_bytes().exact()),
            read_bytes: sum(|ep| ep.counters.get(EpCounter::PostReadBytes)),
            packets: sum(|ep| ep.packets.tx),
        }
    };
    let mut flows: Vec<Flow> = groups.into_iter().map(flow).filter(|flow| flow.requests != Some(0)).collect();
    flows.sort_by_key(|flow| {
        Reverse((flow.sent_bytes.unwrap_or(0).saturating_add(flow.read_bytes.unwrap_or(0)), flow.packets))
    });
    flows
}

fn slowest(qps: &[Qp], peers: &[Option<Peer>]) -> Vec<Slow> {
    fn timed<'a>(qp: &Qp<'a>) -> impl Iterator<Item = (&'a Timed, &'a LatencyReport)> + use<'a> {
        // A transfer's time depends on how seldom the program signals.
        qp.ep.latency.iter().flatten().filter(|(kind, _)| **kind != Timed::Transfer)
    }
    let mut all: BTreeMap<Timed, Vec<u64>> = BTreeMap::new();
    qps.iter().flat_map(timed).for_each(|(kind, times)| all.entry(*kind).or_default().push(times.p99_ns));
    all.values_mut().for_each(|times| times.sort_unstable());
    let worst = |(place, qp)| Some((place, timed(qp).max_by_key(|(_, times)| times.p99_ns)?));
    let mut worst: Vec<_> = qps.iter().enumerate().filter_map(worst).collect();
    worst.sort_by_key(|(_, (_, times))| Reverse(times.p99_ns));
    let slow = |(place, (kind, times)): (usize, (&Timed, &LatencyReport))| Slow {
        end: qps[place].end(),
        peer: peers[place].map(|peer| qps[peer.place].end()),
        operation: *kind,
        count: times.count,
        p99_ns: times.p99_ns,
        typical_p99_ns: all[kind][(all[kind].len() - 1) / 2],
    };
    worst.into_iter().take(SLOWEST_LISTED).map(slow).collect()
}

fn run(report: &Report) -> FleetRun {
    FleetRun {
        host: report.host.clone(),
        kernel: report.kernel.clone(),
        engine: report.engine,
        started_unix_ns: report.started_unix_ns,
        from_s: report.from_s,
        elapsed_s: report.elapsed_s,
        qps: report.ias().map(|(_, ia)| ia.eps.len() as u64).sum(),
        findings: report.findings.len() as u64,
        complete: report.health.complete,
    }
}

fn fleet(reports: &[Report]) -> Fleet {
    let qps = qps(reports);
    let (peers, named) = (pairing::pair(&qps), pairing::named(&qps));
    let incidents = |is_one: fn(&Qp) -> bool| {
        let incident = |(place, qp): (usize, &Qp)| Incident {
            end: qp.witness(),
            peer_address: qp.ep.ep.settings.peer(),
            other_end: peers[place].map(|peer| peer.place).or(named[place]).map(|other| qps[other].witness()),
            mutual: peers[place].is_some(),
        };
        qps.iter().enumerate().filter(|(_, qp)| is_one(qp)).map(incident).collect()
    };
    let pair = |(place, peer): (usize, &Option<Peer>)| {
        let peer = peer.filter(|peer| peer.place > place)?;
        Some(Pair { ends: [qps[place].end(), qps[peer.place].end()], certain: peer.certain })
    };
    let unpaired = qps.iter().zip(&peers).filter(|(qp, peer)| qp.peer_qp_num().is_some() && peer.is_none());
    Fleet {
        runs: reports.iter().map(run).collect(),
        connections: peers.iter().enumerate().filter_map(pair).collect(),
        unpaired: unpaired.count() as u64,
        flows: flows(&qps, &peers),
        slowest: slowest(&qps, &peers),
        stalled: incidents(|qp| qp.is_stalled()),
        failures: incidents(|qp| qp.has_failed()),
    }
}

/// One report with all that `reports` list, each finding and event bearing its host, and with a `fleet`.
pub fn join(reports: Vec<Report>) -> Report {
    let distinct = |part: fn(&Report) -> &str| {
        reports.iter().map(part).collect::<BTreeSet<_>>().into_iter().collect::<Vec<_>>().join(",")
    };
    let mut all = Report {
        format: REPORT_FORMAT,
        version: REPORT_VERSION,
        engine: reports.iter().map(|report| report.engine).min().unwrap_or_default(),
        host: distinct(|report| &report.host),
        kernel: distinct(|report| &report.kernel),
        tracer: distinct(|report| &report.tracer),
        started_unix_ns: reports.iter().map(|report| report.started_unix_ns).min().unwrap_or(0),
        from_s: reports.iter().map(|report| report.from_s).reduce(f64::min).unwrap_or(0.0),
        elapsed_s: reports.iter().map(|report| report.elapsed_s).fold(0.0, f64::max),
        fleet: Some(fleet(&reports)),
        ..Report::default()
    };
    for (run, Report { host, findings, processes, ports, events, events_omitted, health, .. }) in
        (0..).map(Some).zip(reports)
    {
        let placed = |subject| Subject { host: Some(host.clone()), run, ..subject };
        all.findings.extend(findings.into_iter().map(|it| Finding { subject: placed(it.subject), ..it }));
        let events = events.into_iter().map(Arc::unwrap_or_clone);
        all.events.extend(events.map(|it| Arc::new(Event { subject: placed(it.subject), ..it })));
        all.events_omitted += events_omitted;
        all.processes.extend(processes.into_iter().map(|it| ProcessReport { run, ..it }));
        all.ports.extend(ports.into_iter().map(|it| PortReport { run, ..it }));
        all.health.complete &= health.complete;
        let gaps = health.gaps.into_iter();
        all.health.gaps.extend(gaps.map(|gap| Gap { detail: format!("{host}: {}", gap.detail), ..gap }));
    }
    all.findings.sort_by_key(|finding| Reverse(finding.severity));
    all
}
