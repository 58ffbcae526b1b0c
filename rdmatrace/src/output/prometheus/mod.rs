//! The metrics of a live run. They count from its start, whatever window a report has, and never fall.

mod families;

use std::collections::{BTreeMap, BTreeSet};

use rdmatrace_common::buckets::LATENCY;
use rdmatrace_common::catalogue::{Class, Concern};

use crate::analysis::{State, Totals};
use crate::model::*;
use families::{Families, Labels, with};

/// The media type of what [`Exporter::text`] gives.
pub const MEDIA_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// How long an exited process or a destroyed QP keeps its series, so that its last values are scraped.
const LINGER_NS: u64 = 300_000_000_000;
/// This many of our latency buckets make one that is exported: a factor of four.
const BUCKETS_JOINED: usize = 8;
const BUCKETS: usize = LATENCY.len.div_ceil(BUCKETS_JOINED);

/// The times of one kind of operation on one IA.
#[derive(Clone, Copy, Debug, Default)]
struct Times {
    buckets: [u64; BUCKETS],
    total_ns: u128,
}

/// What the metrics need beyond the latest state.
#[derive(Clone, Debug, Default)]
pub struct Exporter {
    /// The most QPs with series of their own.
    qps: usize,
    /// An IA keeps the counters of the QPs that it no longer lists, but not their times.
    times: BTreeMap<(Id, Timed), Times>,
}

fn number(value: Option<u64>) -> Option<f64> {
    value.map(|value| value as f64)
}

fn flag(value: bool) -> Option<f64> {
    Some(u8::from(value).into())
}

fn text(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn lingers(world: &World, ended_ns: Option<u64>) -> bool {
    ended_ns.is_none_or(|ended_ns| world.time_ns.saturating_sub(ended_ns) < LINGER_NS)
}

/// The labels of `ia`, while it has series. Its id tells it from an earlier one with the same pid.
fn ia_labels(world: &World, ia: &Ia) -> Option<Labels> {
    let process = world
        .processes
        .get(&ia.process)
        .filter(|process| process.stands_for.is_none() && lingers(world, process.exited_ns))?;
    let id = ia.id.0.to_string();
    Some(vec![
        ("pid", text(process.pid)),
        ("comm", process.comm.clone()),
        ("device", ia.device.clone()),
        ("ia", id),
    ])
}

impl Exporter {
    /// An exporter that gives up to `qps` QPs series of their own.
    pub fn new(qps: usize) -> Self {
        Self { qps, ..Self::default() }
    }

    /// Takes in `frame`, which `state` has just taken in.
    pub fn step(&mut self, state: &State, frame: &Frame) {
        for now in &frame.activity {
            let Some(ep) = state.world.eps.get(&now.id) else { continue };
            let before = state.previous.activity.get(&now.id).and_then(|before| before.latency.as_ref());
            for (kind, now) in now.latency.iter().flatten() {
                let none = Latency::default();
                let before = before.and_then(|kinds| kinds.get(kind)).unwrap_or(&none);
                let times = self.times.entry((ep.ia, *kind)).or_default();
                times.total_ns += u128::from(now.total_ns.saturating_sub(before.total_ns));
                for (index, count) in now.buckets.since(&before.buckets).0 {
                    let bucket = &mut times.buckets[(usize::from(index) / BUCKETS_JOINED).min(BUCKETS - 1)];
                    *bucket = bucket.saturating_add(count);
                }
            }
        }
        self.times.retain(|(ia, _), _| state.world.ias.contains_key(ia));
    }

    /// The page that Prometheus scrapes.
    pub fn text(&self, state: &State) -> prometheus::Result<Vec<u8>> {
        let all = &mut Families::default();
        add_tracer(all, state);
        add_findings(all, state);
        state.world.ports.values().for_each(|port| add_port(all, port));
        self.add_ias(all, &state.world);
        self.add_qps(all, &state.world);
        std::mem::take(all).encode()
    }

    fn add_ias(&self, all: &mut Families, world: &World) {
        for (ia, totals) in world.ias.values().zip(Totals::by_ia(world).values()) {
            let Some(labels) = &ia_labels(world, ia) else { continue };
            all.values("ia", labels, &ia.counters);
            all.values("ep", labels, &totals.eps);
            all.values("evd", labels, &totals.evds);
            all.values("srq", labels, &totals.srqs);
            let Packets { tx_per_s, rx_per_s, may_have_wrapped, .. } = totals.packets;
            let [tx, rx] = [tx_per_s, rx_per_s].map(|per_s| Known::from(per_s).whole_if(!may_have_wrapped));
            all.known(Class::Level, "ep_tx_packets_per_second", "Packets sent, from the PSNs.", labels, tx);
            all.known(
                Class::Level,
                "ep_rx_packets_per_second",
                "Packets received, from the PSNs.",
                labels,
                rx,
            );
            for (kind, name) in Timed::ALL {
                let Some(times) = self.times.get(&(ia.id, kind)) else { continue };
                let mut count: u64 = 0;
                let mut buckets = Vec::new();
                for (index, more) in times.buckets.iter().enumerate() {
                    count = count.saturating_add(*more);
                    buckets.push((*LATENCY.range((index + 1) * BUCKETS_JOINED).start() as f64 / 1e9, count));
                }
                // The last has no upper bound.
                buckets.pop();
                let (help, labels) = ("From post to polled completion.", with(labels, "operation", name));
                all.histogram(
                    "ep_latency_seconds",
                    help,
                    &labels,
                    &buckets,
                    (count, times.total_ns as f64 / 1e9),
                );
            }
        }
    }

    /// The oldest QPs that exist come first, so that a QP keeps its series for as long as it lives.
    fn add_qps(&self, all: &mut Families, world: &World) {
        if self.qps == 0 {
            return;
        }
        let ended = world.eps.values().map(|ep| (world.gone_ns(ep), ep));
        let mut eps: Vec<_> = ended.filter(|(ended_ns, _)| lingers(world, *ended_ns)).collect();
        eps.sort_by_key(|(ended_ns, _)| ended_ns.map(std::cmp::Reverse));
        let omitted = eps.iter().skip(self.qps).filter(|(ended_ns, _)| ended_ns.is_none()).count();
        all.gauge(
            "qps_omitted",
            "QPs that exist and are beyond --per-qp.",
            &Vec::new(),
            Some(omitted as f64),
        );
        for (_, ep) in eps.into_iter().take(self.qps) {
            let labels = world.ias.get(&ep.ia).and_then(|ia| ia_labels(world, ia));
            let (Some(labels), Some(activity)) = (labels, world.activity.get(&ep.id)) else { continue };
            let labels = &with(&with(&labels, "qp_num", ep.qp_num), "ep", ep.id.0);
            all.values("qp", labels, &activity.counters);
            let packets = activity.packets.unwrap_or_default();
            all.known(
                Class::Counter,
                "qp_tx_packets",
                "Packets sent, from the PSNs.",
                labels,
                packets.sent(),
            );
            all.known(
                Class::Counter,
                "qp_rx_packets",
                "Packets received, from the PSNs.",
                labels,
                packets.received(),
            );
            let about = with(&with(labels, "type", ep.kind), "state", ep.state);
            all.gauge(
                "qp_info",
                "What the QP is.",
                &with(&about, "peer", text(ep.settings.peer())),
                flag(true),
            );
        }
    }
}

fn add_tracer(all: &mut Families, State { origin, world, .. }: &State) {
    let none = &Vec::new();
    let about = vec![
        ("version", origin.tracer.clone()),
        ("engine", origin.engine.name().to_owned()),
        ("host", origin.host.clone()),
        ("kernel", origin.kernel.clone()),
    ];
    all.gauge("info", "What is tracing, and where.", &about, flag(true));
    let sampled_s = Some(world.time_ns as f64 / 1e9);
    all.counter(
        "sampled_seconds",
        "The time from the start of counting to the latest sample.",
        none,
        sampled_s,
    );
    all.gauge("complete", "Whether no verbs call was missed.", none, flag(world.health.complete));
    let cost_s = number(world.health.cost_ns).map(|cost_ns| cost_ns / 1e9);
    all.gauge("cost_seconds", "The estimated time that tracing has added to the targets.", none, cost_s);
    for id in world.health.gaps.iter().map(|gap| &gap.id).collect::<BTreeSet<_>>() {
        all.gauge("gap", "Something that was missed or cannot be seen.", &with(none, "id", id), flag(true));
    }
}

/// Findings outlive their cause and may be withdrawn, so alerts go by when one was last seen.
fn add_findings(all: &mut Families, state: &State) {
    let mut kinds: BTreeMap<Labels, (u64, u64)> = BTreeMap::new();
    for Finding { id, severity, subject, seen_ns, .. } in state.findings() {
        let labels =
            vec![("id", id), ("severity", severity.name().to_owned()), ("device", text(subject.device))];
        let (count, latest_ns) = kinds.entry(labels).or_default();
        (*count, *latest_ns) = (*count + 1, seen_ns.max(*latest_ns));
    }
    for (labels, (count, latest_ns)) in &kinds {
        all.gauge("findings", "The findings in the report.", labels, number(Some(*count)));
        let age_s = state.world.time_ns.saturating_sub(*latest_ns) as f64 / 1e9;
        all.gauge(
            "finding_age_seconds",
            "The time since one of them last arose or went on.",
            labels,
            Some(age_s),
        );
    }
}

fn concern(file: &str) -> &'static str {
    match PortMetric::of_file(file).map(PortMetric::concern) {
        Some(Concern::Traffic) => "traffic",
        Some(Concern::LinkError) => "link_error",
        Some(Concern::LinkDown) => "link_down",
        Some(Concern::Congestion) => "congestion",
        Some(Concern::Retransmission) => "retransmission",
        Some(Concern::Transport) => "transport",
        Some(Concern::Connection) => "connection",
        None => "other",
    }
}

fn add_port(all: &mut Families, port: &Port) {
    let labels = &vec![("device", port.device.clone()), ("port", port.port.to_string())];
    let about =
        with(&with(labels, "state", text(port.state.as_ref())), "firmware", text(port.firmware.as_ref()));
    all.gauge(
        "port_info",
        "What the port is.",
        &with(&about, "link_layer", text(port.link_layer.as_ref())),
        flag(true),
    );
    let active = port
        .state
        .as_ref()
        .filter(|state| *state != PORT_MOVED)
        .and_then(|state| flag(is_active_state(state)));
    all.gauge("port_active", "Whether the port's state is ACTIVE.", labels, active);
    all.gauge(
        "port_rate_bytes_per_second",
        "The link's rate.",
        labels,
        number(port.rate_bits_per_s.map(|bits| bits / 8)),
    );
    all.counter("port_tx_bytes", "Bytes sent by all users of the port.", labels, number(port.tx_bytes));
    all.counter("port_rx_bytes", "Bytes received by all users of the port.", labels, number(port.rx_bytes));
    for (file, counter) in &port.counters {
        let labels = &with(&with(labels, "file", file), "concern", concern(file));
        all.counter(
            "port_events",
            "What a counter file gained since counting began.",
            labels,
            number(counter.delta),
        );
        if counter.state == Reading::Saturated {
            all.gauge(
                "port_saturated",
                "A counter file that is stuck at its greatest value.",
                labels,
                flag(true),
            );
        }
    }
}
