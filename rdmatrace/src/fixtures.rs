//! Made-up runs, for the tests of the outputs and of the dashboard.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{env, fs};

use rdmatrace_common::buckets::{LATENCY, SIZE};

use crate::analysis::State;
use crate::model::*;
use crate::source::draft::edit;

/// The pid of the one process.
pub const PID: u32 = 0x1f3a;
/// Its id, and that of its IA, its CQ and its port.
pub const PROCESS: Id = Id(1);
pub const IA: Id = Id(2);
const CQ: Id = Id(3);
pub const PORT: Id = Id(4);
const MESSAGE_BYTES: u64 = 4096;

/// A process with some RC QPs, numbered from 256, which a test moves on a second at a time.
pub struct Fixture {
    pub world: World,
    pub state: State,
    pub events: Vec<Event>,
    /// What the reports say was found, whatever the rules would.
    pub findings: Vec<Finding>,
}

/// The id of the QP at `index`.
pub fn ep_id(index: u64) -> Id {
    Id(100 + index)
}

fn ep(index: u64) -> Ep {
    let settings = QpSettings {
        port: Some(1),
        peer_qp_num: Some(900 + index as u32),
        gid_index: Some(3),
        gid: "::ffff:192.0.2.1".parse().ok(),
        gid_type: Some("RoCE v2".to_owned()),
        peer_gid: "::ffff:192.0.2.2".parse().ok(),
        path_mtu_bytes: Some(4096),
        timeout: Some(14),
        retry_cnt: Some(6),
        rnr_retry: Some(7),
        min_rnr_timer: Some(12),
        access: Some(6),
        ..QpSettings::default()
    };
    Ep {
        id: ep_id(index),
        ia: IA,
        qp_num: 256 + index as u32,
        kind: QpType::Rc,
        state: QpState::Rts,
        visible: true,
        send_cq: Some(CQ),
        limits: Some(QpLimits {
            max_send_wr: 128,
            max_recv_wr: 512,
            max_send_sge: 1,
            max_recv_sge: 1,
            ..QpLimits::default()
        }),
        settings,
        ..Ep::default()
    }
}

fn port() -> Port {
    let counter = |group| PortCounter {
        group,
        value: Some(0),
        delta: Some(0),
        state: Reading::Ok,
        at_least: 0,
        per_s: None,
    };
    let files = [
        ("symbol_error", PortGroup::Link),
        ("port_xmit_wait", PortGroup::Link),
        ("packet_seq_err", PortGroup::Diag),
        ("cm_tx_retries/req", PortGroup::Cm),
    ];
    Port {
        id: PORT,
        device: "mlx5_0".to_owned(),
        port: 1,
        state: Some("ACTIVE".to_owned()),
        link_layer: Some("Ethernet".to_owned()),
        rate_bits_per_s: Some(100_000_000_000),
        firmware: Some("22.39.1002".to_owned()),
        tx_bytes: Some(0),
        rx_bytes: Some(0),
        counters: files.map(|(file, group)| (file.to_owned(), counter(group))).into(),
        ..Port::default()
    }
}

impl Fixture {
    /// A process that has opened no device, on a host without one.
    pub fn empty() -> Self {
        let origin = Origin {
            host: "node7".to_owned(),
            kernel: "6.12.0".to_owned(),
            tracer: "1.0.0".to_owned(),
            ..Origin::default()
        };
        let process = Process {
            id: PROCESS,
            pid: Some(PID),
            comm: "trainer".to_owned(),
            named: true,
            ..Process::default()
        };
        let world = World { processes: [(PROCESS, Arc::new(process))].into(), ..World::default() };
        Self { world, state: State::new(origin), events: Vec::new(), findings: Vec::new() }
    }

    /// A process with `qps` connected QPs that have done nothing.
    pub fn new(qps: u64) -> Self {
        let mut specimen = Self::empty();
        let mut ia = Ia {
            id: IA,
            process: PROCESS,
            device: "mlx5_0".to_owned(),
            provider: Some("libmlx5.so.1.24.44.0".to_owned()),
            counters: Values::ZERO,
            folded: Values::ZERO,
            folded_evds: Values::ZERO,
            folded_srqs: Values::ZERO,
            ..Ia::default()
        };
        [IaCounter::QpCreate, IaCounter::QpLive]
            .into_iter()
            .for_each(|counter| ia.counters.add(counter, qps));
        let world = &mut specimen.world;
        world.ias.insert(IA, Arc::new(ia));
        world.evds.insert(
            CQ,
            Arc::new(Evd { id: CQ, ia: IA, size: Some(1023), counters: Values::ZERO, ..Evd::default() }),
        );
        world.ports.insert(PORT, Arc::new(port()));
        for ep in (0..qps).map(ep) {
            let activity = EpActivity {
                id: ep.id,
                counters: Values::ZERO,
                latency: Some(BTreeMap::new()),
                ..EpActivity::default()
            };
            world.activity.insert(ep.id, Arc::new(activity));
            world.eps.insert(ep.id, Arc::new(ep));
        }
        specimen.event(IA, EventKind::DeviceOpened);
        specimen
    }

    /// Adds an event to the next frame.
    pub fn event(&mut self, id: Id, what: EventKind) {
        self.events.push(Event { time_ns: self.world.time_ns, subject: self.world.subject(id), what });
    }

    /// The activity of the QP at `index`, to change.
    pub fn activity(&mut self, index: u64) -> &mut EpActivity {
        edit(&mut self.world.activity, ep_id(index)).unwrap()
    }

    /// Has the QP at `index` complete `count` writes of 4 KiB, each in `time_ns`, and leave 16 outstanding.
    pub fn write(&mut self, index: u64, count: u64, time_ns: u64) {
        use EpCounter::*;
        let activity = self.activity(index);
        let counters = &mut activity.counters;
        [Posts, PostWrite, PostSignaled, SendCompletions]
            .into_iter()
            .for_each(|counter| counters.add(counter, count));
        counters.add(PostWriteBytes, count * MESSAGE_BYTES);
        [SendWindow, SendWindowMax].into_iter().for_each(|level| counters.set(level, Some(16)));
        let add = |histogram: &Histogram, at: usize| {
            Histogram::of(
                (0..128)
                    .map(|index| histogram.count(index) + if usize::from(index) == at { count } else { 0 }),
            )
        };
        activity.sizes = add(&activity.sizes, SIZE.index(MESSAGE_BYTES));
        let first = Latency { min_ns: time_ns, ..Latency::default() };
        let times = activity.latency.get_or_insert_default().entry(Timed::Write).or_insert(first);
        times.buckets = add(&times.buckets, LATENCY.index(time_ns));
        (times.min_ns, times.max_ns) = (times.min_ns.min(time_ns), times.max_ns.max(time_ns));
        times.total_ns += count * time_ns;
        let cq = &mut edit(&mut self.world.evds, CQ).unwrap().counters;
        [EvdCounter::Polls, EvdCounter::PollsFound, EvdCounter::Completions]
            .into_iter()
            .for_each(|counter| cq.add(counter, count));
        let port = edit(&mut self.world.ports, PORT).unwrap();
        port.tx_bytes = port.tx_bytes.map(|bytes| bytes + count * MESSAGE_BYTES);
    }

    /// Has the QP at `index` run out of retries, with the finding for that.
    pub fn lose_peer(&mut self, index: u64) {
        self.activity(index).counters.add(EpCounter::CompletionErrors, 1);
        edit(&mut self.world.evds, CQ).unwrap().counters.add(EvdCounter::CompletionErrors, 1);
        edit(&mut self.world.eps, ep_id(index)).unwrap().state = QpState::Err;
        self.event(ep_id(index), EventKind::CompletionError { status: Status(12) });
        self.findings.push(Finding { seen_ns: 0,
            id: "peer-lost".to_owned(),
            severity: Severity::Error,
            time_ns: self.world.time_ns,
            subject: self.world.subject(ep_id(index)),
            proven: true,
            summary: "The peer at 192.0.2.2 stopped answering: a write of 4096 bytes ran out of retries, after the QP had worked.".to_owned(),
            evidence: [("status", "RETRY_EXC_ERR (12)".into()), ("retry_cnt", 6.into())].map(|(name, value)| (name.to_owned(), value)).into(),
            advice: "Look at the peer first: whether its process exited, or its link went down.".to_owned(),
        });
    }

    /// Sets what a file of the port has gained.
    pub fn port_counter(&mut self, file: &str, delta: Option<u64>, state: Reading) {
        let counter = PortCounter {
            group: PortGroup::Link,
            value: delta,
            delta,
            state,
            at_least: delta.unwrap_or(0),
            per_s: None,
        };
        let counters = &mut edit(&mut self.world.ports, PORT).unwrap().counters;
        let group = counters.get(file).map_or(counter.group, |known| known.group);
        counters.insert(file.to_owned(), PortCounter { group, ..counter });
    }

    /// Lets a second pass, and gives the report.
    pub fn tick(&mut self) -> Report {
        self.world.time_ns += SECOND_NS;
        self.state.step(&Frame { events: std::mem::take(&mut self.events), ..self.world.keyframe() });
        Report { findings: self.findings.clone(), ..self.state.report() }
    }
}

/// Checks the generated end of a page of the manual. With `INSTA_UPDATE=always`, as for snapshots, it is rewritten.
pub fn assert_page_is_current(page: &str, generated: &str) {
    const MARK: &str = "<!-- The rest is generated: INSTA_UPDATE=always cargo test -->\n";
    let path = format!("{}/../docs/{page}", env!("CARGO_MANIFEST_DIR"));
    let text = fs::read_to_string(&path).unwrap();
    let (written, rest) = text.split_once(MARK).unwrap();
    if env::var("INSTA_UPDATE").is_ok_and(|when| when == "always") {
        fs::write(path, [written, MARK, generated].concat()).unwrap();
    } else {
        assert!(rest == generated, "docs/{page} is stale: run `INSTA_UPDATE=always cargo test`");
    }
}
